//! What a transfer has done, or would do.

use std::{
    fmt,
    io::{self, Read, Write},
    path::Path,
};

use bytesize::ByteSize;

use super::wire::{Get, Put, unexpected};
use crate::text::printable;

const MOST_NOTES: usize = 100;

pub(super) const NOT_ALL_COPIED: &str = "not everything could be copied";

const UPDATE: u8 = b'+';
const DELETE: u8 = b'-';
const REPORT: u8 = b'R';

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Report {
    /// Files, links and folders that are new or differ.
    pub(crate) changed: u64,
    pub(crate) deleted: u64,
    pub(crate) unchanged: u64,
    /// Of the contents that were sent.
    pub(crate) bytes: u64,
    /// With any of these, the target is not like the source.
    pub(crate) failures: u64,
    /// The first failures, and the first files of kinds that are not copied.
    pub(crate) notes: Vec<String>,
}

/// One line of a dry run. The path is made harmless.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    Update(String),
    Delete(String),
}

pub(super) fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_encoded_bytes(), 800)
}

impl Report {
    pub(super) fn note(&mut self, path: &Path, what: impl fmt::Display) {
        // Half of the room is kept for failures.
        if self.notes.len() < MOST_NOTES / 2 {
            self.notes.push(format!("{}: {what}", shown(path)));
        }
    }

    pub(super) fn fail(&mut self, path: &Path, why: impl fmt::Display) {
        self.failures += 1;
        if self.notes.len() < MOST_NOTES {
            self.notes.push(format!("{}: {why}", shown(path)));
        }
    }

    /// Notes that the deletions which were counted are not made.
    pub(super) fn spare(&mut self, why: &str) {
        self.deleted = 0;
        self.fail(Path::new("."), format_args!("nothing is deleted, since {why}"));
    }

    pub(super) fn put(&self, output: &mut dyn Write) -> io::Result<()> {
        let Self { changed, deleted, unchanged, bytes, failures, notes } = self;
        output.put_tag(REPORT)?;
        for count in [*changed, *deleted, *unchanged, *bytes, *failures, notes.len() as u64] {
            output.put_number(count)?;
        }
        notes.iter().try_for_each(|note| output.put_text(note))?;
        output.flush()
    }

    /// Gives `watch` each change that comes before the report.
    pub(super) fn get(
        input: &mut (impl Read + ?Sized),
        watch: &mut dyn FnMut(Change),
    ) -> io::Result<Self> {
        loop {
            match input.get_tag()? {
                UPDATE => watch(Change::Update(input.get_text()?)),
                DELETE => watch(Change::Delete(input.get_text()?)),
                REPORT => break,
                _ => return Err(unexpected()),
            }
        }
        Ok(Self {
            changed: input.get_number()?,
            deleted: input.get_number()?,
            unchanged: input.get_number()?,
            bytes: input.get_number()?,
            failures: input.get_number()?,
            notes: (0..input.get_at_most(MOST_NOTES as u64)?)
                .map(|_| input.get_text())
                .collect::<io::Result<_>>()?,
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { changed, deleted, unchanged, bytes, failures, .. } = self;
        write!(
            f,
            "{changed} changed, {deleted} deleted, {unchanged} unchanged, {} sent",
            ByteSize(*bytes)
        )?;
        if *failures > 0 {
            write!(f, ", {failures} failed")?;
        }
        Ok(())
    }
}

impl Change {
    pub(super) fn put(&self, output: &mut dyn Write) -> io::Result<()> {
        let (tag, path) = match self {
            Self::Update(path) => (UPDATE, path),
            Self::Delete(path) => (DELETE, path),
        };
        output.put_tag(tag)?;
        output.put_text(path)
    }
}
