//! The hash of a file's content. It is the same wherever the holes are, and a hole costs no time.

use std::{fs::File, io};

use super::chunks::{Piece, Pieces};

pub(super) type Digest = [u8; 32];

const BLOCK: usize = 64 * 1024;

/// Hashes the length, and each block that is not all zeros with its place.
#[derive(Default)]
pub(super) struct Digester {
    blocks: blake3::Hasher,
    /// The bytes of the block that is not yet whole.
    partial: Vec<u8>,
    whole_blocks: u64,
}

impl Digester {
    /// That of the first `length` bytes of `file`.
    pub(super) fn of_file(file: &File, length: u64, buffer: &mut Vec<u8>) -> io::Result<Self> {
        let (mut digester, mut pieces) =
            (Self::default(), Pieces::new(file, 0..length, None, buffer)?);
        while let Some(piece) = pieces.next()? {
            digester.add(piece);
        }
        Ok(digester)
    }

    pub(super) fn length(&self) -> u64 {
        self.whole_blocks * BLOCK as u64 + self.partial.len() as u64
    }

    pub(super) fn add(&mut self, piece: Piece<'_>) {
        match piece {
            Piece::Data(bytes) => self.add_data(bytes),
            Piece::Hole(length) => self.add_hole(length),
        }
    }

    fn add_data(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (part, rest) = bytes.split_at(bytes.len().min(BLOCK - self.partial.len()));
            bytes = rest;
            if part.len() == BLOCK {
                add_block(&mut self.blocks, self.whole_blocks, part);
                self.whole_blocks += 1;
            } else {
                self.partial.extend_from_slice(part);
                self.end_block_if_whole();
            }
        }
    }

    fn add_hole(&mut self, length: u64) {
        let filling = length.min((BLOCK - self.partial.len()) as u64);
        self.partial.resize(self.partial.len() + filling as usize, 0);
        self.end_block_if_whole();
        let rest = length - filling;
        self.whole_blocks += rest / BLOCK as u64;
        self.partial.resize(self.partial.len() + (rest % BLOCK as u64) as usize, 0);
    }

    fn end_block_if_whole(&mut self) {
        if self.partial.len() == BLOCK {
            add_block(&mut self.blocks, self.whole_blocks, &self.partial);
            self.whole_blocks += 1;
            self.partial.clear();
        }
    }

    pub(super) fn digest(&self) -> Digest {
        let mut all = self.blocks.clone();
        add_block(&mut all, self.whole_blocks, &self.partial);
        all.update(&self.length().to_be_bytes()).finalize().into()
    }
}

fn add_block(blocks: &mut blake3::Hasher, place: u64, bytes: &[u8]) {
    if bytes.iter().any(|&byte| byte != 0) {
        blocks.update(&place.to_be_bytes()).update(blake3::hash(bytes).as_bytes());
    }
}
