//! A store as `outernet queue` uses it, beside a running node or without one. It all blocks.

use std::{
    io::{self, Read},
    path::PathBuf,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use rusqlite::{Connection, Row};

use super::{
    check::check,
    damage::{Damage, list_damage},
    envelopes::{CARRIER, drop_envelope},
    error::StoreError,
    file_system::{FileId, FileSystem},
    folder::{BODIES, DATABASE, Folder, LOCK, LOG, LOG_INDEX, PARTS},
    format::{Found, connect},
    forwarding::{Body, MAY_HAVE_ARRIVED},
    parts::parse_name,
    queue::{IS_SHOWN, QueueId, QueueKey, State},
    reserve::Reserve,
    summary::far_summary,
    witness::Witness,
};
use crate::{
    engine::{Moment, after},
    network::Limits,
    protocol::{FarSummary, MessageKind, Name, Timestamp},
};

/// The entries that are read at a time.
const PAGE: i64 = 1000;

/// A second connection to a store's database. It takes no lock on the store, and migrates nothing.
/// The times that it gives and takes are by the machine's clock.
pub(crate) struct Operator {
    folder: Folder,
    reserve: Reserve,
    /// `None` if the node has never run.
    connection: Option<Connection>,
    database_id: Option<FileId>,
    /// It has the current format, with checksums and envelopes.
    is_current: bool,
    now: Moment,
}

/// A large body that has arrived in part. Only its sender knows its id.
pub(crate) struct PartEntry {
    path: PathBuf,
    pub(crate) size: u64,
}

/// A message or a report in a store.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    queue: QueueId,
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
    /// The node that has a waiting message in an envelope.
    pub(crate) carrier: Option<String>,
    /// Of an answer.
    pub(crate) status: Option<u8>,
}

/// The entries with this id, or all.
pub(crate) type Selection<'a> = Option<&'a [u8]>;

impl Entry {
    fn from_row(row: &Row<'_>, now: Moment) -> rusqlite::Result<Self> {
        let key = QueueKey::from_row(row)?;
        let state = match row.get("state")? {
            0 => State::Waiting,
            1 => State::Undeliverable,
            _ if key.kind == MessageKind::Call => State::Answer,
            _ => State::Report,
        };
        Ok(Self {
            queue: row.get("queue")?,
            seq: row.get("seq")?,
            file: row.get("file")?,
            state,
            key,
            id: row.get("id")?,
            name: row.get("name")?,
            size: row.get::<_, i64>("size")? as u64,
            hash: row.get("hash")?,
            since: now.on_wall(row.get("since")?),
            expires: now.on_wall(row.get("expires")?),
            verdict: row.get(if state == State::Waiting { "last_failure" } else { "verdict" })?,
            may_have_arrived: row.get("doubt")?,
            carrier: row.get("carrier")?,
            status: row
                .get::<_, Option<Vec<u8>>>("status")?
                .and_then(|bytes| bytes.first().copied()),
        })
    }

    /// When the destination may forget a copy that has arrived.
    pub(crate) fn safe_until(&self, limits: &Limits) -> Option<Timestamp> {
        self.may_have_arrived.then(|| after(self.since, limits.remember))
    }
}

impl Operator {
    /// Every error of an operator's names the store's folder.
    pub(crate) fn open(files: Arc<dyn FileSystem>, path: PathBuf, node: &Name) -> io::Result<Self> {
        let folder = Folder { files, path, node: node.clone() };
        Self::connect(folder.clone()).map_err(|error| folder.unusable(&error))
    }

    fn connect(folder: Folder) -> Result<Self, StoreError> {
        check_files(&folder)?;
        let _no_salvage = Witness::lock(&folder)?;
        let reserve = Reserve::new(folder.clone());
        let had_reserve = reserve.is_held();
        let wall = folder.files.now();
        let (connection, progress) = match reserve.spend_on(|| connect(&folder))? {
            Found::Nothing => (None, None),
            Found::Version1(connection) => (Some(connection), None),
            Found::Current(connection, progress) => (Some(connection), Some(progress)),
        };
        if let Some(connection) = &connection {
            if had_reserve && !reserve.is_held() {
                reserve.release(connection);
            }
            reserve.configure(connection)?;
        }
        Ok(Self {
            database_id: folder.files.file_id(&folder.join(DATABASE))?,
            folder,
            reserve,
            connection,
            is_current: progress.is_some(),
            now: progress.map_or(Moment::first(wall, wall), |last| last.moment.resumed(wall)),
        })
    }

    fn failed(&self, error: impl Into<StoreError>) -> io::Error {
        self.folder.unusable(&error.into())
    }

    /// Looks for damage, unless a running node does that.
    pub(crate) fn check(&self) -> io::Result<()> {
        let Some(db) = self.connection.as_ref().filter(|_| self.is_current) else {
            return Ok(());
        };
        if is_running(&self.folder)? {
            Ok(())
        } else {
            check(db).map_err(|error| self.failed(error))
        }
    }

    pub(crate) fn far_summary(&self) -> io::Result<Option<FarSummary>> {
        let db = self.connection.as_ref().filter(|_| self.is_current);
        db.map_or(Ok(None), far_summary).map_err(|error| self.failed(error))
    }

    pub(crate) fn damages(&self) -> io::Result<Vec<Damage>> {
        if self.connection.is_none() {
            return Ok(Vec::new());
        }
        list_damage(&self.folder).map_err(|error| self.failed(error))
    }

    pub(crate) fn parts(&self) -> io::Result<Vec<PartEntry>> {
        let mut parts = Vec::new();
        if self.folder.has(PARTS)? {
            let folder = self.folder.join(PARTS);
            let listed = self.folder.files.list(&folder, &mut |name| {
                let path = folder.join(name);
                if let (Some(_), Some(size)) = (parse_name(name), self.folder.files.size(&path)?) {
                    parts.push(PartEntry { path, size });
                }
                Ok(())
            });
            listed.map_err(|error| self.failed(error))?;
        }
        Ok(parts)
    }

    pub(crate) fn remove_parts(&self, parts: &[PartEntry]) -> io::Result<()> {
        for part in parts {
            match self.folder.files.remove(&part.path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    return Err(self.failed(error));
                }
                _ => {}
            }
        }
        self.retry(&[])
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
        let (carrier, is_shown) =
            if self.is_current { (CARRIER, IS_SHOWN) } else { ("NULL", "true") };
        let query = format!(
            "SELECT queues.*, seq, file, state, id, name, size, hash, since, expires, verdict,
                    {MAY_HAVE_ARRIVED} AS doubt,
                {carrier} AS carrier, iif(state = 2, substr(body, 1, 1), NULL) AS status
             FROM messages CROSS JOIN queues USING (queue)
             WHERE seq > ?1 AND seq <= ?2 AND (?3 IS NULL OR id = ?3) AND {is_shown} ORDER BY seq LIMIT ?4"
        );
        loop {
            let page = db.prepare_cached(&query).and_then(|mut query| {
                query
                    .query_map((seq, newest, selection, PAGE), |row| {
                        Entry::from_row(row, self.now)
                    })?
                    .collect()
            });
            let page: Vec<_> = page.map_err(|error| self.failed(error))?;
            let Some(last) = page.last() else { return Ok(()) };
            seq = last.seq;
            visit(&page)?;
        }
    }

    /// Runs `change` on each of `items`, in transactions that fit a full disk's log. A running node
    /// notices, even if there are no items.
    fn edit<T>(
        &self,
        items: &[T],
        mut change: impl FnMut(&Connection, &T) -> rusqlite::Result<()>,
    ) -> io::Result<()> {
        let Some(db) = &self.connection else { return Ok(()) };
        let mut commit = |items: &[T]| {
            self.reserve.transact(db, |db| {
                items.iter().try_for_each(|item| change(db, item))?;
                db.execute("UPDATE store SET edits = edits + 1", ())
            })
        };
        let steps = items.chunks(self.reserve.step() as usize);
        for items in steps.chain(items.is_empty().then_some(items)) {
            let mut committed = commit(items);
            if let Err(StoreError::Full) = committed {
                self.reserve.release(db);
                committed = commit(items);
            }
            committed.map_err(|error| self.failed(error))?;
        }
        if self.folder.files.file_id(&self.folder.join(DATABASE))? != self.database_id {
            return Err(self.failed(StoreError::Deleted(DATABASE)));
        }
        Ok(())
    }

    /// Puts each undeliverable message at the end of its queue, to expire at the time beside it.
    /// The waiting messages are tried at once too.
    pub(crate) fn retry(&self, messages: &[(&Entry, Timestamp)]) -> io::Result<()> {
        self.edit(messages, |db, (entry, expires)| {
            let next = "UPDATE sqlite_sequence SET seq = seq + 1 WHERE name = 'messages' RETURNING seq";
            let seq: i64 = db.prepare_cached(next)?.query_row((), |row| row.get(0))?;
            db.prepare_cached(
                "UPDATE messages SET seq = ?, state = 0, verdict = NULL, expires = ? WHERE seq = ? AND state = 1",
            )?
            .execute((seq, self.now.in_store(*expires), entry.seq))?;
            Ok(())
        })
    }

    pub(crate) fn remove(&self, entries: &[Entry]) -> io::Result<()> {
        let mut files = Vec::new();
        self.edit(entries, |db, entry| {
            if db.prepare_cached("DELETE FROM messages WHERE seq = ?")?.execute([entry.seq])? > 0 {
                files.extend(entry.file.clone());
            }
            // Its envelope must not be handed over again.
            if self.is_current {
                files.extend(drop_envelope(db, entry.queue, entry.seq)?);
            }
            Ok(())
        })?;
        // A file that stays is found at the node's next start.
        for file in files {
            _ = self.folder.files.remove(&self.folder.join(BODIES).join(file));
        }
        Ok(())
    }

    /// Reading it ends in an error if the body is damaged.
    pub(crate) fn body(&self, entry: &Entry) -> io::Result<Box<dyn Read>> {
        let query = "SELECT size, hash, file, body FROM messages WHERE seq = ?";
        let db = self.connection.as_ref().ok_or(io::ErrorKind::NotFound)?;
        let body = match db.query_row(query, [entry.seq], |row| Body::from_row(row, &self.folder)) {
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

fn is_running(folder: &Folder) -> io::Result<bool> {
    Ok(folder.has(LOCK)? && folder.files.lock(&folder.join(LOCK))?.is_none())
}

/// SQLite would make a deleted file anew, and two processes with different logs ruin a database.
fn check_files(folder: &Folder) -> Result<(), StoreError> {
    // A node that is starting needs a moment to make them.
    let deadline = Instant::now() + Duration::from_secs(3);
    for name in [DATABASE, LOG, LOG_INDEX] {
        while Witness::exists(folder)? && !folder.has(name)? && is_running(folder)? {
            if Instant::now() > deadline {
                return Err(StoreError::Deleted(name));
            }
            thread::sleep(Duration::from_millis(20));
        }
    }
    Ok(())
}
