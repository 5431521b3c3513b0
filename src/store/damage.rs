//! The folders `damaged-N`, which keep what a salvage has left. Each is an alarm until it is removed.

use std::{io, path::PathBuf};

use super::folder::Folder;
use crate::text::printable;

const PREFIX: &str = "damaged-";
const NOTE: &str = "note.txt";

/// One such folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Damage {
    pub(crate) path: PathBuf,
    /// What was wrong, and what is lost.
    pub(crate) note: String,
}

impl std::fmt::Display for Damage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let path = self.path.display();
        write!(f, "{}. The old files are in {path}; remove that folder to clear this", self.note)
    }
}

fn numbers(folder: &Folder) -> io::Result<Vec<u32>> {
    let mut numbers = Vec::new();
    folder.files.list(&folder.path, &mut |name| {
        let number = name.to_str().and_then(|name| name.strip_prefix(PREFIX));
        numbers.extend(number.and_then(|number| number.parse::<u32>().ok()));
        Ok(())
    })?;
    numbers.sort_unstable();
    Ok(numbers)
}

fn path_of(folder: &Folder, number: u32) -> PathBuf {
    folder.join(&format!("{PREFIX}{number}"))
}

/// Oldest first.
pub(super) fn list_damage(folder: &Folder) -> io::Result<Vec<Damage>> {
    let read = |number| {
        let path = path_of(folder, number);
        let mut note = [0; 1024];
        let file = folder.files.open(&path.join(NOTE), false);
        let note = match file.and_then(|file| file.read_from(0, &mut note)) {
            Ok(length @ 1..) => printable(note[..length].trim_ascii_end(), note.len()),
            _ => "store.db was damaged".into(),
        };
        Damage { path, note }
    };
    Ok(numbers(folder)?.into_iter().map(read).collect())
}

/// Makes the next folder, with `note` in it.
pub(super) fn note_damage(folder: &Folder, note: &str) -> io::Result<PathBuf> {
    let path = path_of(folder, numbers(folder)?.last().map_or(1, |last| last.saturating_add(1)));
    folder.files.make_folder(&path, false)?;
    let file = folder.files.create(&path.join(NOTE))?;
    file.write_from(0, format!("{note}\n").as_bytes())?;
    file.sync()?;
    Ok(path)
}
