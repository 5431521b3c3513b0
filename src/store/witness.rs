//! The file `commits`, which says how far the database had come.
//!
//! SQLite takes damage in its log for a write that a crash has cut short, and drops the rest in
//! silence. This file is written after each commit, so a database that is behind it has lost some.

use std::{io, thread, time::Duration};

use super::{
    error::StoreError,
    file_system::{FileId, Lock, StoreFile},
    folder::Folder,
};

const NAME: &str = "commits";

pub(super) struct Witness {
    file: Box<dyn StoreFile>,
    id: Option<FileId>,
    is_synced: bool,
}

impl Witness {
    /// It is made once the database has checksums.
    pub(super) fn exists(folder: &Folder) -> io::Result<bool> {
        folder.has(NAME)
    }

    /// 0 if the file is missing or damaged itself.
    pub(super) fn read(folder: &Folder) -> io::Result<i64> {
        if !Self::exists(folder)? {
            return Ok(0);
        }
        let mut bytes = [0; 12];
        folder.files.open(&folder.join(NAME), false)?.read_from(0, &mut bytes)?;
        let commits = bytes.first_chunk().map_or(0, |number| i64::from_le_bytes(*number));
        Ok(if encode(commits) == bytes { commits } else { 0 })
    }

    pub(super) fn open(folder: &Folder, commits: i64) -> io::Result<Self> {
        let path = folder.join(NAME);
        let file = if Self::exists(folder)? {
            folder.files.open(&path, true)?
        } else {
            let file = folder.files.create(&path)?;
            file.write_from(0, &encode(commits))?;
            file.sync()?;
            folder.files.sync_folder(&folder.path)?;
            file
        };
        Ok(Self { file, id: folder.files.file_id(&path)?, is_synced: true })
    }

    /// Makes the file again if it has been deleted. A failure leaves that for the next call.
    pub(super) fn restore(&mut self, folder: &Folder, commits: i64) {
        if folder.files.file_id(&folder.join(NAME)).is_ok_and(|id| id != self.id)
            && let Ok(restored) = Self::open(folder, commits)
        {
            *self = restored;
        }
    }

    /// The commit stands even if this fails: a witness that is behind accuses nobody.
    pub(super) fn note(&mut self, commits: i64) {
        _ = self.file.write_from(0, &encode(commits));
        self.is_synced = false;
    }

    pub(super) fn sync(&mut self) {
        if !self.is_synced {
            self.is_synced = self.file.sync().is_ok();
        }
    }

    /// Keeps a salvage and an operator who opens the database apart.
    pub(super) fn lock(folder: &Folder) -> Result<Option<Lock>, StoreError> {
        const TRIES: u32 = 1500;
        if !Self::exists(folder)? {
            return Ok(None);
        }
        for _ in 0..TRIES {
            if let Some(lock) = folder.files.lock(&folder.join(NAME))? {
                return Ok(Some(lock));
            }
            thread::sleep(Duration::from_millis(20));
        }
        Err(StoreError::Failed("it is being salvaged; try again later".into()))
    }
}

fn encode(commits: i64) -> Vec<u8> {
    let number = commits.to_le_bytes();
    [&number[..], &crc32fast::hash(&number).to_le_bytes()].concat()
}
