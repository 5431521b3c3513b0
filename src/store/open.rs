//! Opening a store: its lock, its format, and what a crash has left unfinished.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rusqlite::{Connection, config::DbConfig};
use tokio::{sync::Notify, time::sleep};

use super::{
    Store,
    database::{Database, in_transaction},
    error::StoreError,
    file_system::{FileSystem, Lock},
    parts::Parts,
};
use crate::{network::Limits, protocol::Name, telemetry::RateLimitedLog};

pub(super) const DATABASE: &str = "store.db";
pub(super) const BODIES: &str = "bodies";

const FORMAT_VERSION: i64 = 1;
/// "OUTN", which tells a store from any other SQLite file.
const APPLICATION_ID: i64 = 0x4f55_544e;

/// How long each step of opening may take.
const OPENING: Duration = Duration::from_secs(60);
/// How long a transaction waits for one of `outernet queue`, or that for the node's.
const BUSY: Duration = Duration::from_secs(30);

impl Store {
    /// Makes the store if there is none. The error names its folder.
    pub(crate) async fn open(
        files: Arc<dyn FileSystem>,
        folder: PathBuf,
        node: Name,
        limits: Arc<Limits>,
        inboxes: Vec<PathBuf>,
    ) -> io::Result<Arc<Self>> {
        let opening = async {
            let store = Arc::new(Self::start(files, folder.clone(), node, limits).await?);
            store.recover(inboxes).await?;
            store.summary().await.map(|_| store)
        };
        opening.await.map_err(|error| io::Error::other(unusable(&folder, &error)))
    }

    async fn start(
        files: Arc<dyn FileSystem>,
        folder: PathBuf,
        node: Name,
        limits: Arc<Limits>,
    ) -> Result<Self, StoreError> {
        let lock = lock(&files, &folder).await?;
        let (disk, own) = (files.disk(), (files.clone(), folder.clone(), node.clone()));
        let opened = disk.run(OPENING, move || {
            let (files, folder, node) = own;
            Ok(begin(&*files, &folder, &node).and_then(|(connection, start)| {
                Ok((connection, start, Parts::open(files, folder.join("parts"))?))
            }))
        });
        let (connection, start, parts) = opened.await??;
        parts.set_limit(limits.queue);
        Ok(Self {
            database: Database::start(connection, lock, files.disk()),
            log: RateLimitedLog::new(node.clone(), None),
            node,
            folder,
            files,
            disk,
            parts: Arc::new(parts),
            claims: Arc::default(),
            limits: Mutex::new(limits),
            start,
            published: Mutex::default(),
            changed: Notify::new(),
        })
    }
}

pub(super) fn unusable(folder: &Path, error: &StoreError) -> String {
    let advice = match error {
        StoreError::Damaged(_) => "; restore the folder, or move it aside to start an empty store",
        StoreError::Locked | StoreError::OtherNode(_) => "; each node needs a folder of its own",
        _ => "",
    };
    format!("cannot use the store {}: {error}{advice}", folder.display())
}

/// A node that has just been stopped may take a moment to let go.
async fn lock(files: &Arc<dyn FileSystem>, folder: &Path) -> Result<Lock, StoreError> {
    const TRIES: u32 = 40;
    for _ in 0..TRIES {
        let (own, folder) = (files.clone(), folder.to_owned());
        let locking =
            move || own.make_folder(&folder, true).and_then(|()| own.lock(&folder.join("lock")));
        match files.disk().run(OPENING, locking).await? {
            Some(lock) => return Ok(lock),
            None => sleep(Duration::from_millis(50)).await,
        }
    }
    Err(StoreError::Locked)
}

/// Connects, and counts this start.
fn begin(
    files: &dyn FileSystem,
    folder: &Path,
    node: &Name,
) -> Result<(Connection, i64), StoreError> {
    let connection = match connect(files, folder, node)? {
        Some(connection) => connection,
        None => create(files, folder, node)?,
    };
    files.make_folder(&folder.join(BODIES), false)?;
    let start = in_transaction(&connection, |db| {
        db.query_row("UPDATE store SET starts = starts + 1 RETURNING starts", (), |row| row.get(0))
    })?;
    Ok((connection, start))
}

/// The database of `node`, or `None` if it has yet to be made. A bad one is left as it is.
pub(super) fn connect(
    files: &dyn FileSystem,
    folder: &Path,
    node: &Name,
) -> Result<Option<Connection>, StoreError> {
    // That folder is made after the database, so it shows that one was there.
    let none = || match files.size(&folder.join(BODIES))? {
        Some(_) => Err(StoreError::Damaged("it is missing or empty".into())),
        None => Ok(None),
    };
    if files.size(&folder.join(DATABASE))?.is_none_or(|size| size == 0) {
        return none();
    }
    let connection = configured(files, folder)?;
    let pragma = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i64>(0));
    match (pragma("application_id")?, pragma("user_version")?) {
        (0, 0) if pragma("schema_version")? == 0 => return none(),
        (APPLICATION_ID, FORMAT_VERSION) => {}
        (APPLICATION_ID, newer) if newer > FORMAT_VERSION => return Err(StoreError::Newer(newer)),
        _ => return Err(StoreError::Damaged("it is no database of outernet's".into())),
    }
    let owner: String = connection.query_row("SELECT node FROM store", (), |row| row.get(0))?;
    if owner == node.as_str() { Ok(Some(connection)) } else { Err(StoreError::OtherNode(owner)) }
}

fn create(files: &dyn FileSystem, folder: &Path, node: &Name) -> Result<Connection, StoreError> {
    let connection = configured(files, folder)?;
    connection.pragma_update(None, "auto_vacuum", "INCREMENTAL")?;
    connection.pragma_update_and_check(None, "journal_mode", "WAL", |_| Ok(()))?;
    in_transaction(&connection, |db| {
        db.execute_batch(include_str!("schema.sql"))?;
        db.execute("INSERT INTO store VALUES (?, 0, 0)", [node.as_str()])?;
        db.pragma_update(None, "application_id", APPLICATION_ID)?;
        db.pragma_update(None, "user_version", FORMAT_VERSION)
    })?;
    files.sync_folder(folder)?;
    Ok(connection)
}

fn configured(files: &dyn FileSystem, folder: &Path) -> rusqlite::Result<Connection> {
    let connection = files.connect(&folder.join(DATABASE))?;
    connection.busy_timeout(BUSY)?;
    connection.set_prepared_statement_cache_capacity(64);
    // Or else each new value of a LIMIT has its statement prepared again.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    // A node may have no writable folder but its store's, so temporary tables stay in memory.
    connection.pragma_update(None, "temp_store", "MEMORY")?;
    connection.pragma_update(None, "synchronous", "FULL")?;
    // On macOS, a plain fsync leaves the data in the drive's cache.
    connection.pragma_update(None, "fullfsync", true)?;
    connection.pragma_update(None, "journal_size_limit", 8 << 20)?;
    Ok(connection)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Os;

    /// The simulation takes a commit for durable, which rests on these.
    #[test]
    fn every_connection_syncs_its_log_at_each_commit() {
        let (folder, node) = (tempfile::tempdir().unwrap(), Name::parse(b"A").unwrap());
        for start in [1, 2] {
            let (connection, counted) = begin(&Os, folder.path(), &node).unwrap();
            let query = "SELECT * FROM pragma_journal_mode, pragma_synchronous, pragma_fullfsync";
            let found = connection.query_row(query, (), |row| <(String, i64, bool)>::try_from(row));
            assert_eq!((found.unwrap(), counted), (("wal".into(), 2, true), start));
        }
    }
}
