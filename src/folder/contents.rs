//! The contents of files as they arrive: data, holes, and chunks to copy from the old version.

use std::{
    fs::File,
    io::{self, Read},
    ops::Range,
    os::unix::fs::FileExt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use super::{
    chunks::{LARGEST_PIECE, Piece},
    delta::Base,
    digest::Digester,
    dir::{Attributes, Dir, start_writing_back},
    sender::{BEGIN, CHUNK, DATA, FAILED, FINISH, HOLE},
    wire::{Get, malformed, unexpected},
};

/// So much of a large file gathers in memory, before the disk starts on it.
const WRITE_BEHIND: u64 = 8 << 20;

/// Chunks are copied in pieces that end at multiples of this, which the page cache takes fastest.
const COPY_SIZE: u64 = 512 * 1024;

/// Where one file is staged.
pub(super) struct Place<'a> {
    pub(super) folder: &'a Dir,
    pub(super) name: &'a str,
    /// The bytes that an earlier try has left there.
    pub(super) start: u64,
}

/// Reads the contents of one file after another.
pub(super) struct Contents<'a> {
    pub(super) progress: &'a AtomicU64,
    pub(super) bytes: u64,
    pub(super) buffer: Vec<u8>,
}

/// One try of one file.
struct Arriving {
    file: Option<File>,
    attributes: Attributes,
    size: u64,
    digester: Digester,
    ends_in_hole: bool,
    has_lost_base: bool,
    /// Chunks that follow one another in the old version, and have yet to be copied.
    run: Range<u64>,
}

impl Arriving {
    fn add(&mut self, piece: Piece<'_>) -> io::Result<()> {
        let (place, length) = (self.digester.length(), piece.length());
        if length > self.size - place {
            return Err(malformed("more of a file than its size"));
        }
        if let (Some(file), Piece::Data(bytes)) = (&self.file, piece) {
            file.write_all_at(bytes, place)?;
            if place / WRITE_BEHIND != (place + length) / WRITE_BEHIND {
                start_writing_back(file);
            }
        }
        self.ends_in_hole = matches!(piece, Piece::Hole(_));
        self.digester.add(piece);
        Ok(())
    }

    fn add_chunk(&mut self, base: &Base, number: u64, buffer: &mut Vec<u8>) -> io::Result<()> {
        let Some(chunk) = base.place_of(number) else {
            self.has_lost_base = true;
            return Ok(());
        };
        if chunk.start != self.run.end {
            self.end_run(base, buffer)?;
            self.run.start = chunk.start;
        }
        self.run.end = chunk.end;
        while !self.has_lost_base {
            let end = self.run.start + COPY_SIZE - self.digester.length() % COPY_SIZE;
            if end > self.run.end {
                break;
            }
            self.copy_up_to(end, base, buffer)?;
        }
        Ok(())
    }

    fn end_run(&mut self, base: &Base, buffer: &mut Vec<u8>) -> io::Result<()> {
        if self.run.is_empty() || self.has_lost_base {
            return Ok(());
        }
        self.copy_up_to(self.run.end, base, buffer)
    }

    fn copy_up_to(&mut self, end: u64, base: &Base, buffer: &mut Vec<u8>) -> io::Result<()> {
        match base.read(self.run.start..end, buffer) {
            Some(bytes) => self.add(Piece::Data(bytes))?,
            None => self.has_lost_base = true,
        }
        self.run.start = end;
        Ok(())
    }
}

impl Contents<'_> {
    /// With no `place`, the file is read and dropped. The inner error says why this one has failed.
    pub(super) fn read(
        &mut self,
        input: &mut dyn Read,
        place: Option<&Place<'_>>,
        base: Option<&Base>,
    ) -> io::Result<Result<(), String>> {
        let mut arriving = None::<Arriving>;
        loop {
            let tag = input.get_tag()?;
            if let (DATA | HOLE | FINISH, Some(arriving), Some(base)) = (tag, &mut arriving, base) {
                arriving.end_run(base, &mut self.buffer)?;
            }
            match (tag, &mut arriving) {
                (FAILED, _) => return Ok(Err(input.get_text()?)),
                (BEGIN, _) => arriving = Some(self.begin(input, place)?),
                (HOLE, Some(arriving)) => arriving.add(Piece::Hole(input.get_number()?))?,
                (DATA, Some(arriving)) => {
                    let length = input.get_at_most(LARGEST_PIECE as u64)? as usize;
                    self.buffer.resize(length.max(self.buffer.len()), 0);
                    input.read_exact(&mut self.buffer[..length])?;
                    arriving.add(Piece::Data(&self.buffer[..length]))?;
                    self.bytes += length as u64;
                    self.progress.fetch_add(length as u64, Relaxed);
                }
                (CHUNK, Some(arriving)) => {
                    let base = base.ok_or_else(unexpected)?;
                    arriving.add_chunk(base, input.get_number()?, &mut self.buffer)?;
                }
                (FINISH, Some(Arriving { file, attributes, size, digester, ends_in_hole, .. })) => {
                    if input.get_array()? != digester.digest() || digester.length() != *size {
                        return Ok(Err("did not arrive as it was sent; its old version may have changed meanwhile".into()));
                    }
                    if let Some(file) = file {
                        if *ends_in_hole {
                            file.set_len(*size)?;
                        }
                        attributes.give_to(file)?;
                    }
                    return Ok(Ok(()));
                }
                _ => return Err(unexpected()),
            }
        }
    }

    fn begin(&mut self, input: &mut dyn Read, place: Option<&Place<'_>>) -> io::Result<Arriving> {
        let (attributes, size) = (Attributes::get(input)?, input.get_at_most(i64::MAX as u64)?);
        let (file, digester) = match (input.get_at_most(size)?, place) {
            (0, place) => {
                let create = |place: &Place<'_>| {
                    place.folder.create_file(place.name, attributes.mode & 0o600)
                };
                (place.map(create).transpose()?, Digester::default())
            }
            (start, Some(place)) if start == place.start => {
                let file = place.folder.open_for_update(place.name)?;
                file.set_len(start)?;
                let digester = Digester::of_file(&file, start, &mut self.buffer)?;
                (Some(file), digester)
            }
            _ => return Err(malformed("the rest of a file whose start is not here")),
        };
        Ok(Arriving {
            file,
            attributes,
            size,
            digester,
            ends_in_hole: false,
            has_lost_base: false,
            run: 0..0,
        })
    }
}
