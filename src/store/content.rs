//! A whole body, in memory or in a file, and the check that it is what was stored.

use std::{
    io::{self, BufRead, Read, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use blake3::{Hash, Hasher};
use rusqlite::Row;

use super::{
    file_system::{FileSystem, StoreFile},
    folder::{BODIES, Folder},
    parts::{PartFile, Parts},
};
use crate::{protocol::Manifest, text::describe};

const PIECE: usize = 256 * 1024;

/// The size and the BLAKE3 hash of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Digest {
    pub(crate) size: u64,
    pub(crate) hash: Hash,
}

impl Digest {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self { size: bytes.len() as u64, hash: blake3::hash(bytes) }
    }

    /// The id of an envelope.
    pub(crate) fn short_hash(&self) -> String {
        self.hash.to_hex()[..32].into()
    }

    pub(super) fn from_row(row: &Row<'_>) -> rusqlite::Result<Self> {
        let size = row.get::<_, i64>("size")? as u64;
        Ok(Self { size, hash: row.get::<_, [u8; 32]>("hash")?.into() })
    }
}

/// A body that has arrived. Dropping one that is in a file blocks, and keeps it as a part.
pub(crate) enum Content {
    Bytes(Vec<u8>),
    File(PartFile),
}

const _: () = assert!(Manifest::LARGEST_IN_BATCH <= Content::LARGEST_IN_MEMORY as u64);

impl Content {
    /// A larger body is kept in a file.
    pub(crate) const LARGEST_IN_MEMORY: usize = 64 * 1024;

    /// Takes all of `input`, which has at most `size` bytes. This blocks.
    pub(crate) fn read(
        parts: &Arc<Parts>,
        size: u64,
        input: &mut dyn BufRead,
    ) -> io::Result<(Self, Digest)> {
        if size <= Self::LARGEST_IN_MEMORY as u64 {
            let mut bytes = Vec::with_capacity(size as usize);
            input.read_to_end(&mut bytes)?;
            let digest = Digest::of(&bytes);
            return Ok((Self::Bytes(bytes), digest));
        }
        let mut part = parts.create(None)?;
        while let bytes @ [_, ..] = input.fill_buf()? {
            let length = part.write(bytes)?;
            input.consume(length);
        }
        part.finish()
    }

    /// Its first bytes, up to `limit`. This blocks.
    pub(crate) fn to_bytes(&self, limit: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.reader().take(limit).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Its message will not be sent again as it is, so no part need stay.
    pub(crate) fn discard(&mut self) {
        if let Self::File(file) = self {
            file.discard();
        }
    }

    /// Some of its bytes from `offset` on, and none at its end. This blocks.
    pub(crate) fn piece(&self, offset: u64) -> io::Result<Vec<u8>> {
        match self {
            Self::Bytes(bytes) => Ok(bytes.get(offset as usize..).unwrap_or_default().into()),
            Self::File(part) => {
                let mut piece = vec![0; PIECE];
                let length = part.file().read_from(offset, &mut piece)?;
                piece.truncate(length);
                Ok(piece)
            }
        }
    }

    /// Reading it blocks.
    pub(crate) fn reader(&self) -> Box<dyn BufRead + '_> {
        match self {
            Self::Bytes(bytes) => Box::new(&bytes[..]),
            Self::File(part) => Box::new(io::BufReader::with_capacity(
                PIECE,
                InOrder { file: part.file(), offset: 0 },
            )),
        }
    }
}

struct InOrder<'a> {
    file: &'a dyn StoreFile,
    offset: u64,
}

impl io::Read for InOrder<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_from(self.offset, buffer).inspect(|length| self.offset += *length as u64)
    }
}

pub(super) fn read_in_pieces(
    file: &dyn StoreFile,
    mut take: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let (mut piece, mut offset) = (vec![0; PIECE], 0);
    while let length @ 1.. = file.read_from(offset, &mut piece)? {
        take(&piece[..length])?;
        offset += length as u64;
    }
    Ok(())
}

/// A file in `bodies`.
pub(crate) struct QueuedBody {
    files: Arc<dyn FileSystem>,
    path: PathBuf,
    pub(crate) digest: Digest,
}

impl QueuedBody {
    pub(super) fn new(folder: &Folder, file: String, digest: Digest) -> Self {
        Self { files: folder.files.clone(), path: folder.join(BODIES).join(file), digest }
    }

    /// Reading blocks. Damage is an error of the kind `InvalidData`, at the latest at the end, and
    /// names the file. Only a reader that starts at 0 can check the hash.
    pub(crate) fn read_from(&self, offset: u64) -> io::Result<impl Read + Send + use<>> {
        let name = Path::new(BODIES).join(self.path.file_name().unwrap_or_default());
        let file = self.files.open(&self.path, false).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => damaged(&name, "it is missing"),
            _ => error,
        })?;
        let hasher = (offset == 0).then(Hasher::new);
        Ok(Checked { file, name, offset, hasher, digest: self.digest })
    }
}

struct Checked {
    file: Box<dyn StoreFile>,
    name: PathBuf,
    offset: u64,
    hasher: Option<Hasher>,
    digest: Digest,
}

impl Read for Checked {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.file.read_from(self.offset, buffer);
        let length = read.map_err(|error| damaged(&self.name, &describe(&error)))?;
        self.offset += length as u64;
        self.hasher.iter_mut().for_each(|hasher| _ = hasher.update(&buffer[..length]));
        let differs = |hasher: &Hasher| hasher.finalize() != self.digest.hash;
        let is_end = length == 0 && !buffer.is_empty();
        if is_end && (self.offset != self.digest.size || self.hasher.as_ref().is_some_and(differs))
        {
            return Err(damaged(&self.name, "it is not what was queued"));
        }
        Ok(length)
    }
}

pub(super) fn damaged(name: &Path, how: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("{} is damaged: {how}", name.display()))
}
