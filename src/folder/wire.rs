//! Numbers and short strings on a stream, each with a bound.

use std::io::{self, BufRead, Read, Write};

use crate::text::printable;

/// In place of any other tag: the other side gives up, and says why.
const GIVES_UP: u8 = b'!';

/// For each direction of a stream.
pub(crate) const BUFFER: usize = 256 * 1024;

const LONGEST_TEXT: usize = 1000;

/// The two directions of a stream.
pub(crate) struct Wire<'a> {
    pub(crate) input: &'a mut dyn BufRead,
    pub(crate) output: &'a mut dyn Write,
}

/// What the other side said as it gave up.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct GaveUp(String);

pub(crate) fn is_given_up(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<GaveUp>())
}

pub(super) fn malformed(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the other side sent {what}"))
}

pub(super) fn unexpected() -> io::Error {
    malformed("something that is no part of a push or a pull")
}

pub(super) trait Put: Write {
    fn put_tag(&mut self, tag: u8) -> io::Result<()> {
        self.write_all(&[tag])
    }

    /// Seven bits to a byte, the lowest first.
    fn put_number(&mut self, mut number: u64) -> io::Result<()> {
        let (mut bytes, mut length) = ([0; 10], 0);
        while number >= 0x80 {
            bytes[length] = number as u8 | 0x80;
            number >>= 7;
            length += 1;
        }
        bytes[length] = number as u8;
        self.write_all(&bytes[..=length])
    }

    fn put_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.put_number(bytes.len() as u64)?;
        self.write_all(bytes)
    }

    fn put_text(&mut self, text: &str) -> io::Result<()> {
        self.put_bytes(printable(text.as_bytes(), LONGEST_TEXT).as_bytes())
    }

    fn give_up(&mut self, why: &str) -> io::Result<()> {
        self.put_tag(GIVES_UP)?;
        self.put_text(why)?;
        self.flush()
    }
}

impl<W: Write + ?Sized> Put for W {}

pub(super) trait Get: Read {
    fn get_array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes).map(|()| bytes)
    }

    fn get_tag(&mut self) -> io::Result<u8> {
        match self.get_array()? {
            [GIVES_UP] => Err(io::Error::other(GaveUp(self.get_text()?))),
            [tag] => Ok(tag),
        }
    }

    fn expect_tag(&mut self, wanted: u8) -> io::Result<()> {
        if self.get_tag()? == wanted { Ok(()) } else { Err(unexpected()) }
    }

    fn get_number(&mut self) -> io::Result<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let [byte] = self.get_array()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(malformed("a number that is too long"))
    }

    fn get_at_most(&mut self, most: u64) -> io::Result<u64> {
        Some(self.get_number()?)
            .filter(|number| *number <= most)
            .ok_or_else(|| malformed("a number that is too large"))
    }

    fn get_flag(&mut self) -> io::Result<bool> {
        Ok(self.get_at_most(1)? == 1)
    }

    fn get_bytes(&mut self, longest: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.get_at_most(longest as u64)? as usize];
        self.read_exact(&mut bytes).map(|()| bytes)
    }

    /// It is made harmless.
    fn get_text(&mut self) -> io::Result<String> {
        Ok(printable(&self.get_bytes(4 * LONGEST_TEXT)?, LONGEST_TEXT))
    }
}

impl<R: Read + ?Sized> Get for R {}
