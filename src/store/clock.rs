//! A store's clocks, and the row that keeps them and counts its commits.

use std::sync::Arc;

use parking_lot::Mutex;
use rusqlite::Connection;

use super::{file_system::FileSystem, record::verify};
use crate::{engine::Moment, protocol::Timestamp};

/// Until the database is open it follows the machine's clock, so read it inside a transaction.
pub(super) struct Clock {
    files: Arc<dyn FileSystem>,
    /// When it was last set, and the machine's uptime then.
    start: Mutex<(Moment, Timestamp)>,
}

impl Clock {
    pub(super) fn new(files: Arc<dyn FileSystem>) -> Self {
        let start = (Moment::first(files.now(), 0), files.uptime());
        Self { files, start: Mutex::new(start) }
    }

    pub(super) fn resume(&self, stopped: Moment) {
        *self.start.lock() = (stopped.resumed(self.files.now()), self.files.uptime());
    }

    pub(super) fn now(&self) -> Moment {
        let (start, uptime) = *self.start.lock();
        start.advanced(self.files.uptime() - uptime, self.files.now())
    }
}

/// The row of the table `progress`.
#[derive(Clone, Copy)]
pub(super) struct Progress {
    pub(super) commits: i64,
    pub(super) moment: Moment,
}

impl Progress {
    /// Starts the clocks of a database that has records and no such row.
    pub(super) fn first(db: &Connection, wall: Timestamp) -> rusqlite::Result<Self> {
        let query = "SELECT max(coalesce((SELECT max(noted) FROM ids), 0),
                                coalesce((SELECT max(since) FROM messages WHERE state = 0), 0))";
        let latest = db.query_row(query, (), |row| row.get(0))?;
        Ok(Self { commits: 0, moment: Moment::first(wall, latest) })
    }

    pub(super) fn read(db: &Connection) -> rusqlite::Result<Self> {
        db.query_row("SELECT * FROM progress", (), |row| {
            verify(row)?;
            let (commits, running, elapsed, wall, _): (_, _, _, _, i64) = row.try_into()?;
            Ok(Self { commits, moment: Moment { running, elapsed, wall } })
        })
    }

    pub(super) fn write(self, db: &Connection) -> rusqlite::Result<()> {
        let Moment { running, elapsed, wall } = self.moment;
        db.prepare_cached(
            "REPLACE INTO progress (rowid, commits, running, elapsed, wall) VALUES (1, ?, ?, ?, ?)",
        )?
        .execute((self.commits, running, elapsed, wall))?;
        Ok(())
    }
}
