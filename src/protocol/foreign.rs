//! The protocols that a web page can make a browser speak to any port.
//!
//! A page chooses part of what is sent, such as a request's body, and could put commands there.

use std::fmt;

use memchr::{memchr, memmem};

/// Any target may follow these, such as a proxy's `http://host/` or `host:443`.
const METHODS: [&[u8]; 9] =
    [b"GET", b"HEAD", b"POST", b"PUT", b"DELETE", b"CONNECT", b"OPTIONS", b"TRACE", b"PATCH"];

/// Another protocol, with which a connection has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Foreign {
    Http,
    Tls,
}

impl Foreign {
    /// Judges a connection's first bytes. It needs no whole line, since a request line may be over
    /// any limit, and a TLS handshake need have no line end.
    pub(crate) fn recognise(start: &[u8]) -> Option<Self> {
        if start.starts_with(b"\x16\x03") {
            return Some(Self::Tls);
        }
        let line = &start[..memchr(b'\n', start).unwrap_or(start.len())];
        let (method, rest) = line.split_at(memchr(b' ', line)?);
        let is_word = |letter: fn(&u8) -> bool| {
            !method.is_empty() && method.iter().all(|byte| letter(byte) || b"-_".contains(byte))
        };
        let is_request = METHODS.contains(&method)
            || (is_word(u8::is_ascii_uppercase) && rest.starts_with(b" /"))
            || (is_word(u8::is_ascii_alphanumeric) && memmem::find(rest, b" HTTP/").is_some());
        is_request.then_some(Self::Http)
    }
}

impl fmt::Display for Foreign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Http => {
                "it started as an HTTP request, which any web page can have a browser send"
            }
            Self::Tls => "it started as TLS, where plain text was due",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_are_told_from_commands_and_from_slips_of_the_hand() {
        for request in [
            "POST /aaaaaaaaaa",
            "OPTIONS * HTTP/1.1\r\n",
            "CONNECT host:443",
            "PRI * HTTP/2.0\r\n",
            "VERSION-CONTROL /",
            "post / HTTP/1.1\r\n",
        ] {
            assert_eq!(Foreign::recognise(request.as_bytes()), Some(Foreign::Http), "{request}");
        }
        for other in ["", "GET", "TO:GET / HTTP/1.1\n", "TO WHITE\n", "to /C=US/\n", "\nGET /"] {
            assert_eq!(Foreign::recognise(other.as_bytes()), None, "{other}");
        }
    }
}
