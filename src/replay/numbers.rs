//! The portal format's numbers and addresses, read and written quickly.

use std::{fmt, net::Ipv4Addr};

use super::reader::Reader;
use crate::text::{FileError, counted};

/// Numbers split by any blanks, line ends or dots.
#[derive(Clone, Copy)]
pub(super) struct Numbers<'a>(pub(super) Reader<'a>);

impl<'a> Numbers<'a> {
    pub(super) fn expect_end(mut self, cases: usize) -> Result<(), FileError> {
        let promised = counted(cases, "case");
        match self.word() {
            None => Ok(()),
            Some(_) => {
                Err(self.0.error(format_args!("the file promises {promised}, but more follows")))
            }
        }
    }

    #[inline]
    fn word(&mut self) -> Option<&'a [u8]> {
        let splits = |byte: &u8| byte.is_ascii_whitespace() || *byte == b'.';
        let Self(reader) = self;
        reader.rest = &reader.rest[reader.rest.iter().position(|byte| !splits(byte))?..];
        reader.mark = reader.offset();
        let (word, rest) =
            reader.rest.split_at(reader.rest.iter().position(splits).unwrap_or(reader.rest.len()));
        reader.rest = rest;
        Some(word)
    }

    #[inline]
    pub(super) fn next(&mut self, wanted: impl fmt::Display) -> Result<usize, FileError> {
        let word = self.word().ok_or_else(|| self.0.ends_early(&wanted))?;
        self.0.number(word, wanted)
    }

    /// The quick way for four octets of up to three digits, with one separator around each.
    #[inline(always)]
    fn usual_address(&mut self) -> Option<Ipv4Addr> {
        let (Self(reader), is_gap) = (self, |byte| matches!(byte, b' ' | b'\n' | b'.'));
        let text: &[u8; 17] = reader.rest.first_chunk().filter(|text| is_gap(text[0]))?;
        let (mut octets, mut start, mut end) = ([0; 4], 0, 0);
        for octet in &mut octets {
            start = end + 1;
            let [a, b, c] = [0, 1, 2].map(|n| u16::from(text[start + n].wrapping_sub(b'0')));
            let (number, length) = match (a, b, c) {
                (0..10, 0..10, 0..10) => (100 * a + 10 * b + c, 3),
                (0..10, 0..10, _) => (10 * a + b, 2),
                (0..10, ..) => (a, 1),
                _ => return None,
            };
            end = start + length;
            *octet = number.try_into().ok().filter(|_| is_gap(text[end]))?;
        }
        (reader.mark, reader.rest) = (reader.offset() + start, &reader.rest[end..]);
        Some(octets.into())
    }

    #[inline(always)]
    pub(super) fn address(&mut self, what: &str) -> Result<Ipv4Addr, FileError> {
        self.usual_address().map_or_else(|| self.any_address(what), Ok)
    }

    fn any_address(&mut self, what: &str) -> Result<Ipv4Addr, FileError> {
        let mut octet = || self.any_octet(what);
        Ok([octet()?, octet()?, octet()?, octet()?].into())
    }

    fn any_octet(&mut self, what: &str) -> Result<u8, FileError> {
        let number = self.next(format_args!("an octet of {what}"))?;
        number.try_into().map_err(|_| {
            self.0.error(format_args!("{number} in {what} is no octet: they run from 0 to 255"))
        })
    }
}

/// A line that ends in an address. It is much quicker to make than with `write!`.
#[derive(Clone, Copy, Default)]
pub(super) struct Line {
    bytes: [u8; 20],
    length: usize,
}

/// The digits of each octet, and their number.
const DIGITS: [([u8; 3], u8); 256] = {
    let (mut all, mut octet) = ([([0; 3], 0); 256], 0);
    while octet < all.len() {
        let number = octet as u8;
        let [a, b, c] = [b'0' + number / 100, b'0' + number / 10 % 10, b'0' + number % 10];
        all[octet] = match octet {
            0..10 => ([c, 0, 0], 1),
            10..100 => ([b, c, 0], 2),
            _ => ([a, b, c], 3),
        };
        octet += 1;
    }
    all
};

impl Line {
    /// `start` has at most three bytes, and `gap` stands between the octets.
    #[inline(always)]
    pub(super) fn set(&mut self, start: &[u8], address: Ipv4Addr, gap: u8) -> &Self {
        let mut length = start.len();
        self.bytes[..length].copy_from_slice(start);
        for (octet, after) in address.octets().into_iter().zip([gap, gap, gap, b'\n']) {
            let (digits, count) = DIGITS[usize::from(octet)];
            self.bytes[length..][..3].copy_from_slice(&digits);
            length += usize::from(count) + 1;
            self.bytes[length - 1] = after;
        }
        self.length = length;
        self
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}
