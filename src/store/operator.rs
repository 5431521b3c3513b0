//! A store as `outernet queue` uses it, beside a running node or without one. It all blocks.

use std::{
    io::{self, Read},
    path::PathBuf,
    sync::Arc,
};

use rusqlite::{Connection, Row};

use super::{
    database::in_transaction,
    error::StoreError,
    file_system::FileSystem,
    forwarding::{Body, MAY_HAVE_ARRIVED},
    open::{BODIES, connect, unusable},
    queue::{QueueKey, STEP, State},
};
use crate::{
    engine::after,
    network::Limits,
    protocol::{Name, Timestamp},
};

/// A second connection to a store's database. It takes no lock on the store.
pub(crate) struct Operator {
    files: Arc<dyn FileSystem>,
    folder: PathBuf,
    /// `None` if the node has never run.
    connection: Option<Connection>,
}

/// A message or a report in a store.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    seq: i64,
    file: Option<String>,
    pub(crate) state: State,
    pub(crate) key: QueueKey,
    pub(crate) id: Vec<u8>,
    pub(crate) name: Option<Vec<u8>>,
    pub(crate) size: u64,
    pub(crate) hash: [u8; 32],
    pub(crate) since: Timestamp,
    pub(crate) expires: Timestamp,
    /// For a waiting message, why the last try has failed.
    pub(crate) verdict: Option<String>,
    pub(crate) may_have_arrived: bool,
}

/// The entries with this id, or all.
pub(crate) type Selection<'a> = Option<&'a [u8]>;

impl Entry {
    fn from_row(row: &Row<'_>) -> rusqlite::Result<Self> {
        let state = match row.get("state")? {
            0 => State::Waiting,
            1 => State::Undeliverable,
            _ => State::Report,
        };
        Ok(Self {
            seq: row.get("seq")?,
            file: row.get("file")?,
            state,
            key: QueueKey::from_row(row)?,
            id: row.get("id")?,
            name: row.get("name")?,
            size: row.get::<_, i64>("size")? as u64,
            hash: row.get("hash")?,
            since: row.get("since")?,
            expires: row.get("expires")?,
            verdict: row.get(if state == State::Waiting { "last_failure" } else { "verdict" })?,
            may_have_arrived: row.get("doubt")?,
        })
    }

    /// When the destination may forget a copy that has arrived.
    pub(crate) fn safe_until(&self, limits: &Limits) -> Option<Timestamp> {
        self.may_have_arrived.then(|| after(self.since, limits.remember))
    }
}

impl Operator {
    /// Every error of an operator's names the store's folder.
    pub(crate) fn open(
        files: Arc<dyn FileSystem>,
        folder: PathBuf,
        node: &Name,
    ) -> io::Result<Self> {
        match connect(&*files, &folder, node) {
            Ok(connection) => Ok(Self { files, folder, connection }),
            Err(error) => Err(io::Error::other(unusable(&folder, &error))),
        }
    }

    fn failed(&self, error: impl Into<StoreError>) -> io::Error {
        io::Error::other(unusable(&self.folder, &error.into()))
    }

    /// Gives `visit` the selected entries that are there now, oldest first and a page at a time.
    /// No transaction is open meanwhile, so a slow reader does not hold up the node.
    pub(crate) fn visit<E: From<io::Error>>(
        &self,
        selection: Selection<'_>,
        mut visit: impl FnMut(&[Entry]) -> Result<(), E>,
    ) -> Result<(), E> {
        let Some(db) = &self.connection else { return Ok(()) };
        let newest =
            db.query_row("SELECT coalesce(max(seq), 0) FROM messages", (), |row| row.get(0));
        let (mut seq, newest): (i64, i64) = (0, newest.map_err(|error| self.failed(error))?);
        let query = format!(
            "SELECT queues.*, seq, file, state, id, name, size, hash, since, expires, verdict,
                    {MAY_HAVE_ARRIVED} AS doubt
             FROM messages CROSS JOIN queues USING (queue)
             WHERE seq > ?1 AND seq <= ?2 AND (?3 IS NULL OR id = ?3) ORDER BY seq LIMIT ?4"
        );
        loop {
            let page = db.prepare_cached(&query).and_then(|mut query| {
                query.query_map((seq, newest, selection, STEP), Entry::from_row)?.collect()
            });
            let page: Vec<_> = page.map_err(|error| self.failed(error))?;
            let Some(last) = page.last() else { return Ok(()) };
            seq = last.seq;
            visit(&page)?;
        }
    }

    /// Runs `change` in a transaction, which a running node notices.
    fn edit(&self, change: impl FnOnce(&Connection) -> rusqlite::Result<()>) -> io::Result<()> {
        let Some(db) = &self.connection else { return Ok(()) };
        let edited = in_transaction(db, |db| {
            change(db)?;
            db.execute("UPDATE store SET edits = edits + 1", ())
        });
        edited.map(drop).map_err(|error| self.failed(error))
    }

    /// Puts each undeliverable message at the end of its queue, to expire at the time beside it.
    /// The waiting messages are tried at once too.
    pub(crate) fn retry(&self, messages: &[(&Entry, Timestamp)]) -> io::Result<()> {
        self.edit(|db| {
            for (entry, expires) in messages {
                let next = "UPDATE sqlite_sequence SET seq = seq + 1 WHERE name = 'messages' RETURNING seq";
                let seq: i64 = db.prepare_cached(next)?.query_row((), |row| row.get(0))?;
                db.prepare_cached(
                    "UPDATE messages SET seq = ?, state = 0, verdict = NULL, expires = ? WHERE seq = ? AND state = 1",
                )?
                .execute((seq, expires, entry.seq))?;
            }
            Ok(())
        })
    }

    pub(crate) fn remove(&self, entries: &[Entry]) -> io::Result<()> {
        let mut files = Vec::new();
        self.edit(|db| {
            let mut delete = db.prepare_cached("DELETE FROM messages WHERE seq = ?")?;
            for entry in entries {
                if delete.execute([entry.seq])? > 0 {
                    files.extend(&entry.file);
                }
            }
            Ok(())
        })?;
        // A file that stays is found at the node's next start.
        for file in files {
            _ = self.files.remove(&self.folder.join(BODIES).join(file));
        }
        Ok(())
    }

    /// Reading it ends in an error if the body is damaged.
    pub(crate) fn body(&self, entry: &Entry) -> io::Result<Box<dyn Read>> {
        let query = "SELECT size, hash, file, body FROM messages WHERE seq = ?";
        let db = self.connection.as_ref().ok_or(io::ErrorKind::NotFound)?;
        let body = match db
            .query_row(query, [entry.seq], |row| Body::from_row(row, &self.files, &self.folder))
        {
            Err(rusqlite::Error::QueryReturnedNoRows) => {
                Err(io::Error::other("it has just left the queue"))
            }
            body => body.map_err(|error| self.failed(error))?,
        };
        Ok(match body? {
            Body::Bytes(bytes) => Box::new(io::Cursor::new(bytes)),
            Body::File(file) => Box::new(file.read_from(0)?),
        })
    }
}
