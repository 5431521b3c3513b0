//! A file as holes and data, and the chunks by which two versions of it are compared.
//!
//! Chunks end where their content says (FastCDC), so an insertion changes only those round it.

use std::{
    fs::File,
    io::{self, Read, Write},
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    thread,
};

use fastcdc::v2020::FastCDC;
use foldhash::HashMap;
use rustix::{
    fs::{SeekFrom, seek},
    io::Errno,
};

use super::wire::{Get, Put};

/// A smaller file is quicker sent whole than asked about.
pub(super) const WORTH_COMPARING: u64 = 256 * 1024;

/// The least and the greatest average size of a chunk, as powers of two.
const AVERAGES: [u32; 2] = [15, 20];

/// A chunk is at most so many times the average, or so many times less.
const SPREAD: usize = 4;

pub(super) const LARGEST_PIECE: usize = SPREAD << AVERAGES[1];

/// Bounds the memory at both sides. What lies beyond so many chunks is not compared.
const MOST_CHUNKS: usize = 1 << 18;

const WORTH_TWO_THREADS: u64 = 4 << 20;

const READ_SIZE: usize = 1 << 20;

const SIGNATURE: u8 = b'S';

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
    /// With this, each piece of data is one chunk.
    average: Option<usize>,
    buffer: &'a mut Vec<u8>,
    unused: Range<usize>,
}

impl<'a> Pieces<'a> {
    pub(super) fn new(
        file: &'a File,
        range: Range<u64>,
        average: Option<usize>,
        buffer: &'a mut Vec<u8>,
    ) -> io::Result<Self> {
        let details = file.metadata()?;
        let has_holes = details.blocks().saturating_mul(512) < details.len();
        let data_end = if has_holes { range.start } else { range.end };
        let wanted = READ_SIZE.max(2 * SPREAD * average.unwrap_or(0));
        let size = (range.end - range.start).min(wanted as u64) as usize;
        buffer.resize(size.max(buffer.len()), 0);
        Ok(Self { file, range, data_end, average, buffer, unused: 0..0 })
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
        if self.unused.len() < self.average.map_or(1, |average| SPREAD * average) {
            self.refill()?;
        }
        let bytes = &self.buffer[self.unused.clone()];
        let length = match self.average {
            Some(average) => {
                FastCDC::new(bytes, average / SPREAD, average, average * SPREAD)
                    .cut(0, bytes.len())
                    .1
            }
            None => bytes.len().min(READ_SIZE),
        };
        self.unused.start += length;
        Ok(Some(Piece::Data(&bytes[..length])))
    }

    /// The next piece, if it is this chunk of the old version. That spares the search for its end.
    pub(super) fn next_if(&mut self, chunk: &KnownChunk) -> io::Result<Option<Piece<'_>>> {
        if self.unused.len() < chunk.length {
            self.refill()?;
        }
        let start = self.buffer[self.unused.clone()].get(..chunk.length);
        let found = start.filter(|bytes| !bytes.is_empty() && id_of(bytes) == chunk.id);
        self.unused.start += found.map_or(0, <[u8]>::len);
        Ok(found.map(Piece::Data))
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

type ChunkId = [u8; 16];

fn id_of(chunk: &[u8]) -> ChunkId {
    *blake3::hash(chunk).as_bytes().first_chunk().expect("a hash has 32 bytes")
}

/// The chunks in `range`, as far as they can be read, and at most half of all that are allowed.
fn chunks_in(
    file: &File,
    range: Range<u64>,
    average: usize,
    buffer: &mut Vec<u8>,
) -> Vec<(Range<u64>, ChunkId)> {
    let (mut chunks, mut place) = (Vec::new(), range.start);
    let Ok(mut pieces) = Pieces::new(file, range, Some(average), buffer) else { return chunks };
    while chunks.len() < MOST_CHUNKS / 2
        && let Ok(Some(piece)) = pieces.next()
    {
        if let Piece::Data(chunk) = piece {
            chunks.push((place..place + piece.length(), id_of(chunk)));
        }
        place += piece.length();
    }
    chunks
}

/// The receiver's old version of a file, and where each chunk that it has told of is.
pub(super) struct Base {
    file: Option<File>,
    chunks: Vec<Range<u64>>,
}

impl Base {
    /// Tells the sender the chunks of `file`, as far as that can be read.
    pub(super) fn offer(
        file: Option<File>,
        output: &mut dyn Write,
        buffer: &mut Vec<u8>,
    ) -> io::Result<Self> {
        let size =
            file.as_ref().and_then(|file| file.metadata().ok()).map_or(0, |details| details.len());
        let power = (size >> 16).next_power_of_two().ilog2().clamp(AVERAGES[0], AVERAGES[1]);
        let chunks = match &file {
            None => Vec::new(),
            Some(file) if size < WORTH_TWO_THREADS => chunks_in(file, 0..size, 1 << power, buffer),
            // The sender waits meanwhile. A few chunks after the middle, both cut at the same places again.
            Some(file) => thread::scope(|scope| {
                let back = thread::Builder::new().spawn_scoped(scope, || {
                    chunks_in(file, size / 2..size, 1 << power, &mut Vec::new())
                })?;
                let front = chunks_in(file, 0..size / 2, 1 << power, buffer);
                io::Result::Ok([front, back.join().unwrap_or_default()].concat())
            })?,
        };
        output.put_tag(SIGNATURE)?;
        output.put_number(power.into())?;
        output.put_number(chunks.len() as u64)?;
        for (place, id) in &chunks {
            output.put_number(place.end - place.start)?;
            output.write_all(id)?;
        }
        output.flush()?;
        Ok(Self { file, chunks: chunks.into_iter().map(|(place, _)| place).collect() })
    }

    /// `None` if there is no such chunk, or it can no longer be read.
    pub(super) fn chunk<'a>(&self, number: u64, buffer: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        let place = self.chunks.get(usize::try_from(number).ok()?)?;
        let length = (place.end - place.start) as usize;
        buffer.resize(length.max(buffer.len()), 0);
        self.file.as_ref()?.read_exact_at(&mut buffer[..length], place.start).ok()?;
        Some(&buffer[..length])
    }
}

/// What the sender has been told of a [`Base`].
pub(super) struct Signature {
    pub(super) average: usize,
    chunks: Vec<KnownChunk>,
    numbers: HashMap<ChunkId, u32>,
}

pub(super) struct KnownChunk {
    length: usize,
    id: ChunkId,
}

impl Signature {
    pub(super) fn get(input: &mut (impl Read + ?Sized)) -> io::Result<Self> {
        input.expect_tag(SIGNATURE)?;
        let average = 1 << input.get_at_most(AVERAGES[1].into())?.max(AVERAGES[0].into());
        let count = input.get_at_most(MOST_CHUNKS as u64)? as u32;
        let mut chunks = Vec::new();
        for _ in 0..count {
            let length = input.get_at_most(LARGEST_PIECE as u64)? as usize;
            chunks.push(KnownChunk { length, id: input.get_array()? });
        }
        let numbers = chunks.iter().map(|chunk| chunk.id).zip(0..).collect();
        Ok(Self { average, chunks, numbers })
    }

    pub(super) fn chunk(&self, number: u32) -> Option<&KnownChunk> {
        self.chunks.get(number as usize)
    }

    pub(super) fn number_of(&self, piece: Piece<'_>) -> Option<u32> {
        let Piece::Data(bytes) = piece else { return None };
        self.numbers.get(&id_of(bytes)).copied()
    }
}
