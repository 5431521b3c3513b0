//! The receiver tells the chunks of its old version, and the sender finds those in the new one.

use std::{
    fs::File,
    io::{self, Read, Write},
    ops::Range,
    os::unix::fs::FileExt,
    thread,
};

use foldhash::HashMap;

use super::{
    chunks::{LARGEST_PIECE, LEAST_SIZES, Piece, Pieces},
    wire::{Get, Put},
};

/// A smaller file is quicker sent whole than asked about.
pub(super) const WORTH_COMPARING: u64 = 256 * 1024;

/// Bounds the memory at both sides. What lies beyond so many chunks is not compared.
const MOST_CHUNKS: usize = 1 << 18;

const WORTH_TWO_THREADS: u64 = 4 << 20;

const SIGNATURE: u8 = b'S';

type ChunkId = [u8; 16];

fn id_of(chunk: &[u8]) -> ChunkId {
    *blake3::hash(chunk).as_bytes().first_chunk().expect("a hash has 32 bytes")
}

/// The chunks in `range`, as far as they can be read, and at most half of all that are allowed.
fn chunks_in(
    file: &File,
    range: Range<u64>,
    least_chunk: usize,
    buffer: &mut Vec<u8>,
) -> Vec<(Range<u64>, ChunkId)> {
    let (mut chunks, mut place) = (Vec::new(), range.start);
    let Ok(mut pieces) = Pieces::new(file, range, Some(least_chunk), buffer) else { return chunks };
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
        let power = (size >> 16).next_power_of_two().ilog2().clamp(LEAST_SIZES[0], LEAST_SIZES[1]);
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

    pub(super) fn place_of(&self, chunk: u64) -> Option<Range<u64>> {
        self.chunks.get(usize::try_from(chunk).ok()?).cloned()
    }

    /// `None` if that can no longer be read.
    pub(super) fn read<'a>(&self, place: Range<u64>, buffer: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        let length = (place.end - place.start) as usize;
        buffer.resize(length.max(buffer.len()), 0);
        self.file.as_ref()?.read_exact_at(&mut buffer[..length], place.start).ok()?;
        Some(&buffer[..length])
    }
}

/// What the sender has been told of a [`Base`].
pub(super) struct Signature {
    least_chunk: usize,
    chunks: Vec<KnownChunk>,
    numbers: HashMap<ChunkId, u32>,
}

struct KnownChunk {
    length: usize,
    id: ChunkId,
}

impl Signature {
    pub(super) fn get(input: &mut (impl Read + ?Sized)) -> io::Result<Self> {
        input.expect_tag(SIGNATURE)?;
        let least_chunk = 1 << input.get_at_most(LEAST_SIZES[1].into())?.max(LEAST_SIZES[0].into());
        let count = input.get_at_most(MOST_CHUNKS as u64)? as u32;
        let mut chunks = Vec::new();
        for _ in 0..count {
            let length = input.get_at_most(LARGEST_PIECE as u64)? as usize;
            chunks.push(KnownChunk { length, id: input.get_array()? });
        }
        let numbers = chunks.iter().map(|chunk| chunk.id).zip(0..).collect();
        Ok(Self { least_chunk, chunks, numbers })
    }

    fn number_of(&self, piece: Piece<'_>) -> Option<u32> {
        let Piece::Data(bytes) = piece else { return None };
        self.numbers.get(&id_of(bytes)).copied()
    }
}

/// The pieces of a file, each with its number if it is a chunk that the receiver has.
pub(super) struct Delta<'a> {
    pieces: Pieces<'a>,
    signature: Option<&'a Signature>,
    /// A chunk is most often followed by the same one as in the old version.
    likely: Option<u32>,
}

impl<'a> Delta<'a> {
    pub(super) fn new(
        file: &'a File,
        range: Range<u64>,
        signature: Option<&'a Signature>,
        buffer: &'a mut Vec<u8>,
    ) -> io::Result<Self> {
        let least_chunk = signature.map(|signature| signature.least_chunk);
        let pieces = Pieces::new(file, range, least_chunk, buffer)?;
        Ok(Self { pieces, signature, likely: Some(0) })
    }

    pub(super) fn next(&mut self) -> io::Result<Option<(Piece<'_>, Option<u32>)>> {
        let (piece, number) = if let Some(length) = self.length_of_likely()? {
            (self.pieces.take(length), self.likely)
        } else {
            let Some(piece) = self.pieces.next()? else { return Ok(None) };
            (piece, self.signature.and_then(|signature| signature.number_of(piece)))
        };
        self.likely = number.map(|number| number + 1);
        Ok(Some((piece, number)))
    }

    /// If the likely chunk does come next, nothing has to search for its end.
    fn length_of_likely(&mut self) -> io::Result<Option<usize>> {
        let (Some(signature), Some(likely)) = (self.signature, self.likely) else {
            return Ok(None);
        };
        let Some(chunk) = signature.chunks.get(likely as usize) else { return Ok(None) };
        let next = self.pieces.peek(chunk.length)?;
        let is_next = next.is_some_and(|bytes| !bytes.is_empty() && id_of(bytes) == chunk.id);
        Ok(is_next.then_some(chunk.length))
    }
}
