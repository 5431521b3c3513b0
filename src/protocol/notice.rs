//! Lines that a node sends its neighbour between replies, and that answer no command.

use memchr::memchr;

/// A line that starts with `+`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Notice {
    /// The node is at work on the session, and its own timeouts watch whatever it waits for.
    Busy,
}

impl Notice {
    pub(crate) fn line(self) -> &'static [u8] {
        match self {
            Self::Busy => b"+busy\n",
        }
    }

    /// Takes a whole notice off `input`. One from a later version counts as `Busy`.
    pub(crate) fn decode(input: &mut &[u8]) -> Option<Self> {
        let lf = memchr(b'\n', input.strip_prefix(b"+")?)?;
        *input = &input[lf + 2..];
        Some(Self::Busy)
    }
}
