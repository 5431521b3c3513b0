//! A file as holes and data, and the chunks by which two versions of it are compared.
//!
//! Chunks end where their content says (FastCDC), so an insertion changes only those round it.

use std::{
    fs::File,
    io,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
};

use fastcdc::v2020::FastCDC;
use rustix::{
    fs::{SeekFrom, seek},
    io::Errno,
};

/// The least and the greatest size that a chunk must have, as powers of two.
pub(super) const LEAST_SIZES: [u32; 2] = [15, 20];

/// A chunk is at most so many times its least size, and on average one and a half.
const SPREAD: usize = 4;

pub(super) const LARGEST_PIECE: usize = SPREAD << LEAST_SIZES[1];

const READ_SIZE: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(super) enum Piece<'a> {
    Data(&'a [u8]),
    Hole(u64),
}

impl Piece<'_> {
    pub(super) fn length(self) -> u64 {
        match self {
            Self::Data(bytes) => bytes.len() as u64,
            Self::Hole(length) => length,
        }
    }
}

/// Reads a part of a file from front to back.
pub(super) struct Pieces<'a> {
    file: &'a File,
    /// What has yet to be read.
    range: Range<u64>,
    /// Where the next hole starts.
    data_end: u64,
    /// With this, each piece of data is one chunk of that size or more.
    least_chunk: Option<usize>,
    buffer: &'a mut Vec<u8>,
    unused: Range<usize>,
}

impl<'a> Pieces<'a> {
    pub(super) fn new(
        file: &'a File,
        range: Range<u64>,
        least_chunk: Option<usize>,
        buffer: &'a mut Vec<u8>,
    ) -> io::Result<Self> {
        let details = file.metadata()?;
        let has_holes = details.blocks().saturating_mul(512) < details.len();
        let data_end = if has_holes { range.start } else { range.end };
        let wanted = READ_SIZE.max(2 * SPREAD * least_chunk.unwrap_or(0));
        let size = (range.end - range.start).min(wanted as u64) as usize;
        buffer.resize(size.max(buffer.len()), 0);
        Ok(Self { file, range, data_end, least_chunk, buffer, unused: 0..0 })
    }

    /// A file that has become shorter gives `UnexpectedEof`.
    pub(super) fn next(&mut self) -> io::Result<Option<Piece<'_>>> {
        if self.unused.is_empty() && self.range.start == self.data_end {
            if self.range.is_empty() {
                return Ok(None);
            }
            if let length @ 1.. = self.skip_hole()? {
                return Ok(Some(Piece::Hole(length)));
            }
        }
        if self.unused.len() < self.least_chunk.map_or(1, |least| SPREAD * least) {
            self.refill()?;
        }
        let bytes = &self.buffer[self.unused.clone()];
        let length = match self.least_chunk {
            // The search starts after the least size, so it looks at only a third of the bytes.
            Some(least) => FastCDC::new(bytes, least, least, least * SPREAD).cut(0, bytes.len()).1,
            None => bytes.len().min(READ_SIZE),
        };
        self.unused.start += length;
        Ok(Some(Piece::Data(&bytes[..length])))
    }

    /// The next `length` bytes, unless a hole or the end comes first.
    pub(super) fn peek(&mut self, length: usize) -> io::Result<Option<&[u8]>> {
        if self.unused.len() < length {
            self.refill()?;
        }
        Ok(self.buffer[self.unused.clone()].get(..length))
    }

    /// Takes what [`Self::peek`] has shown as the next piece.
    pub(super) fn take(&mut self, length: usize) -> Piece<'_> {
        let start = self.unused.start;
        self.unused.start += length;
        Piece::Data(&self.buffer[start..start + length])
    }

    fn skip_hole(&mut self) -> io::Result<u64> {
        let Range { start, end } = self.range;
        let find = |whence| match seek(self.file, whence) {
            Err(Errno::NXIO) => Ok(end),
            found => found.map(|place| place.min(end)),
        };
        self.range.start = find(SeekFrom::Data(start))?;
        // A hole that is being punched just now must not stop the reading.
        self.data_end = find(SeekFrom::Hole(self.range.start))?.max(self.range.start + 1).min(end);
        Ok(self.range.start - start)
    }

    fn refill(&mut self) -> io::Result<()> {
        let kept = self.unused.len();
        let length =
            (self.data_end - self.range.start).min((self.buffer.len() - kept) as u64) as usize;
        if length > 0 {
            self.buffer.copy_within(self.unused.clone(), 0);
            self.file.read_exact_at(&mut self.buffer[kept..kept + length], self.range.start)?;
            self.range.start += length as u64;
            self.unused = 0..kept + length;
        }
        Ok(())
    }
}
