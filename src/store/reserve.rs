//! The file `reserve`: disk space that is kept for the day that the disk is full.
//!
//! Even dropping a message takes a write. On a full disk the file is given up, and part of its
//! space goes to the log, which is used over and over. The store takes no new message until it
//! has the file back.

use std::{io, time::Duration};

use rusqlite::{Connection, config::DbConfig, ffi};

use super::{
    content::Content,
    error::StoreError,
    folder::{DATABASE, Folder, LOG},
    format::{BUSY, PAGE, in_transaction},
};
use crate::engine::Usage;

const NAME: &str = "reserve";
const LARGEST: u64 = 16 << 20;

#[derive(Clone)]
pub(super) struct Reserve {
    folder: Folder,
    size: u64,
}

impl Reserve {
    /// A folder that is yet to be made has no size to go by.
    pub(super) fn new(folder: Folder) -> Self {
        let total = folder.files.space(&folder.path).map_or(u64::MAX, |space| space.total);
        Self { folder, size: (total / 8).clamp(PAGE as u64, LARGEST) }
    }

    /// The pages of log after which it is moved into the database. As many again fit the reserve.
    fn log_pages(&self) -> i64 {
        (self.size / 4 / PAGE as u64).clamp(1, 1000) as i64
    }

    /// The rows that one transaction changes when there may be many. Each can take two pages.
    pub(super) fn step(&self) -> i64 {
        (self.log_pages() / 2).max(4)
    }

    pub(super) fn is_held(&self) -> bool {
        self.folder.size(NAME).is_ok_and(|size| size > 0)
    }

    /// Whether the disk has so little left that the database should give back all it can.
    pub(super) fn is_short(&self) -> bool {
        !self.is_held() || self.folder.free_space().is_ok_and(|free| free < 2 * self.size)
    }

    /// New messages leave the space that it takes to move the log into the database, so that the
    /// store's own growth does not cost it its reserve.
    pub(super) fn room_for_rows(&self) -> io::Result<u64> {
        const SPARE: u64 = 128 * 1024;
        Ok(self.folder.free_space()?.saturating_sub(self.folder.size(LOG)? + SPARE))
    }

    /// Whether a message may be refused for want of space, however it is stored.
    pub(super) fn is_nearly_full(&self) -> bool {
        let largest = space_for_row(Content::LARGEST_IN_MEMORY as u64);
        self.room_for_rows().is_ok_and(|room| room < largest)
    }

    /// Takes the space, if it is not held already.
    pub(super) fn hold(&self) -> Result<(), StoreError> {
        if self.is_held() {
            return Ok(());
        }
        if self.folder.free_space()? < self.size {
            return Err(StoreError::Full);
        }
        Ok(self.allocate(NAME, self.size)?)
    }

    fn allocate(&self, name: &str, size: u64) -> io::Result<()> {
        self.folder.remove(name)?;
        let allocated = self.folder.files.create(&self.folder.join(name))?.allocate(size);
        if allocated.is_err() {
            self.folder.remove(name)?;
        }
        allocated
    }

    /// Sets how a sound database uses its log. Without the reserve, the log keeps its space.
    pub(super) fn configure(&self, connection: &Connection) -> rusqlite::Result<()> {
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, !self.is_held())?;
        connection.pragma_update(None, "wal_autocheckpoint", self.log_pages())
    }

    /// SQLite reports a quota as it does a broken disk, so a small write tells them apart.
    pub(super) fn classify(&self, error: StoreError) -> StoreError {
        const PROBE: &str = "probe";
        if !matches!(error, StoreError::NotWritten(_)) {
            return error;
        }
        let probed = self.allocate(PROBE, 64 * 1024).and_then(|()| self.folder.remove(PROBE));
        match probed.map_err(StoreError::from) {
            Err(StoreError::Full) => StoreError::Full,
            _ => error,
        }
    }

    /// Runs `open`, and if the disk is too full for it, once more in the reserve's space.
    pub(super) fn spend_on<T>(
        &self,
        mut open: impl FnMut() -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        match open().map_err(|error| self.classify(error)) {
            Err(StoreError::Full) if self.is_held() => {
                self.folder.remove(NAME)?;
                open().map_err(|error| self.classify(error))
            }
            opened => opened,
        }
    }

    /// Makes room for the next transactions, as far as it can, after one has found the disk full.
    pub(super) fn release(&self, connection: &Connection) {
        _ = self.folder.remove(NAME);
        checkpoint(connection, "RESTART");
        if let Ok(log) = self.folder.files.open(&self.folder.join(LOG), true) {
            _ = log.allocate(self.size / 2);
        }
        _ = self.configure(connection);
    }

    /// A transaction that commits only if the database has room for it too. One that stayed in the
    /// log would keep the log from being used again.
    pub(super) fn transact<T>(
        &self,
        connection: &Connection,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T, StoreError> {
        let committed = in_transaction(connection, |db| {
            let before = database_size(db)?;
            let result = work(db)?;
            let after = database_size(db)?;
            if after > before && !self.has_room(before, after).unwrap_or(true) {
                return Err(rusqlite::Error::SqliteFailure(
                    ffi::Error::new(ffi::SQLITE_FULL),
                    None,
                ));
            }
            Ok(result)
        });
        committed.map_err(|error| self.classify(error))
    }

    /// New pages go to the log first, and then to the file with those that wait there.
    fn has_room(&self, before: u64, after: u64) -> io::Result<bool> {
        let for_file = after.saturating_sub(self.folder.size(DATABASE)?);
        let for_log = (after - before).saturating_sub(self.folder.size(LOG)?);
        Ok(for_file + for_log <= self.folder.free_space()?)
    }
}

/// A row can leave half a page empty, and is written to the log and then to the database.
pub(super) fn space_for_row(bytes: u64) -> u64 {
    4 * (bytes + Usage::OVERHEAD)
}

fn database_size(db: &Connection) -> rusqlite::Result<u64> {
    let pages: u32 = db.prepare_cached("PRAGMA page_count")?.query_row((), |row| row.get(0))?;
    Ok(u64::from(pages) * PAGE as u64)
}

/// Moves the log into the database as far as its readers allow, and waits for none of them.
pub(super) fn checkpoint(connection: &Connection, mode: &str) {
    _ = connection.busy_timeout(Duration::ZERO);
    _ = connection.execute_batch(&format!("PRAGMA wal_checkpoint({mode})"));
    _ = connection.busy_timeout(BUSY);
}
