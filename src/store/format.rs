//! The database's format: making one, telling which one it is, and migrating the first.

use std::time::Duration;

use rusqlite::{Connection, OpenFlags, Transaction, TransactionBehavior, config::DbConfig};

use super::{
    clock::Progress,
    error::StoreError,
    folder::{BODIES, DATABASE, Folder},
    record::{define_checksum, verify},
    reports::expect_any_report,
    witness::Witness,
};
use crate::protocol::Timestamp;

const VERSION: i64 = 2;
/// A higher number is damage, and no format that is yet to come.
const HIGHEST_VERSION: i64 = 999;
/// "OUTN", which tells a store from any other SQLite file.
const APPLICATION_ID: i64 = 0x4f55_544e;
pub(super) const PAGE: usize = 4096;
const SCHEMA: &str = include_str!("schema.sql");

/// How long a transaction waits for one of `outernet queue`, or that for the node's.
pub(super) const BUSY: Duration = Duration::from_secs(30);

/// What a folder has.
pub(super) enum Found {
    Nothing,
    /// It has no checksums, and its times are the machine's.
    Version1(Connection),
    Current(Connection, Progress),
}

/// Changes nothing. The process must have no other connection to this database.
pub(super) fn connect(folder: &Folder) -> Result<Found, StoreError> {
    match inspect(folder) {
        Err(StoreError::Damaged(how)) if !Witness::exists(folder)? => {
            Err(StoreError::BeyondSalvage(how))
        }
        found => found,
    }
}

fn inspect(folder: &Folder) -> Result<Found, StoreError> {
    // That folder is made after the database, so it shows that one was there.
    let nothing = || {
        if folder.has(BODIES)? || Witness::exists(folder)? {
            Err(StoreError::Damaged("it is missing or empty".into()))
        } else {
            Ok(Found::Nothing)
        }
    };
    if folder.size(DATABASE)? == 0 {
        return nothing();
    }
    // A node may commit between the two reads, so the witness comes first.
    let witnessed = Witness::read(folder)?;
    if Witness::exists(folder)? {
        check_header(folder)?;
    }
    let connection = configured(folder, DATABASE)?;
    let pragma = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i64>(0));
    let version = match (pragma("application_id")?, pragma("user_version")?) {
        (0, 0) if pragma("schema_version")? == 0 => return nothing(),
        (APPLICATION_ID, version @ 1..=HIGHEST_VERSION) => version,
        _ => return Err(StoreError::Damaged("it is no database of outernet's".into())),
    };
    if version > VERSION {
        return Err(StoreError::Newer(version));
    }
    if version == VERSION {
        check_schema(&connection)?;
        connection.query_row("SELECT * FROM store", (), verify)?;
    }
    let owner: String = connection.query_row("SELECT node FROM store", (), |row| row.get(0))?;
    if owner != folder.node.as_str() {
        return Err(StoreError::OtherNode(owner));
    }
    if version == 1 {
        return Ok(Found::Version1(connection));
    }
    let progress = Progress::read(&connection)?;
    if progress.commits < witnessed {
        let commits = progress.commits;
        return Err(StoreError::Damaged(format!(
            "its log breaks off after {commits} of {witnessed} commits"
        )));
    }
    Ok(Found::Current(connection, progress))
}

/// With another page size or file format in its header, SQLite would call it read-only, or leave
/// its log out. A file that cannot be read is for SQLite to report.
fn check_header(folder: &Folder) -> Result<(), StoreError> {
    const LAYOUT: [u8; 8] = [0x10, 0, 2, 2, 0, 64, 32, 32];
    let mut layout = LAYOUT;
    if let Ok(file) = folder.files.open(&folder.join(DATABASE), false) {
        file.read_from(16, &mut layout)?;
    }
    if layout == LAYOUT { Ok(()) } else { Err(StoreError::Damaged("its header is wrong".into())) }
}

pub(super) fn check_schema(db: &Connection) -> Result<(), StoreError> {
    let text_of = |db: &Connection| -> rusqlite::Result<Vec<(String, String, Option<String>)>> {
        let query = "SELECT name, tbl_name, sql FROM sqlite_schema
                     WHERE name NOT GLOB 'sqlite_stat*' ORDER BY name";
        db.prepare(query)?.query_map((), |row| row.try_into())?.collect()
    };
    let model = Connection::open_in_memory()?;
    define_checksum(&model)?;
    model.execute_batch(SCHEMA)?;
    if text_of(db)? == text_of(&model)? {
        Ok(())
    } else {
        Err(StoreError::Damaged("its schema has changed".into()))
    }
}

/// A database that exists. SQLite would make a deleted one anew, and then delete its log.
pub(super) fn configured(folder: &Folder, name: &str) -> rusqlite::Result<Connection> {
    open_with(folder, name, OpenFlags::default() - OpenFlags::SQLITE_OPEN_CREATE)
}

/// It leaves the log as it is when it closes, since that may be all that there is to salvage.
fn open_with(folder: &Folder, name: &str, flags: OpenFlags) -> rusqlite::Result<Connection> {
    let connection = folder.files.connect(&folder.join(name), flags)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    define_checksum(&connection)?;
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
    // A damaged page is then an error, and is not made worse by a write.
    connection.pragma_update(None, "cell_size_check", true)?;
    Ok(connection)
}

pub(super) fn set_journal(connection: &Connection, mode: &str) -> rusqlite::Result<()> {
    connection.pragma_update_and_check(None, "journal_mode", mode, |_| Ok(()))
}

/// A database with no tables yet.
pub(super) fn blank(folder: &Folder, name: &str) -> rusqlite::Result<Connection> {
    let connection = open_with(folder, name, OpenFlags::default())?;
    connection.pragma_update(None, "page_size", PAGE as i64)?;
    connection.pragma_update(None, "auto_vacuum", "INCREMENTAL")?;
    Ok(connection)
}

pub(super) fn create_tables(db: &Connection, folder: &Folder) -> rusqlite::Result<()> {
    db.execute_batch(SCHEMA)?;
    db.execute("INSERT INTO store VALUES (?, 0)", [folder.node.as_str()])?;
    db.pragma_update(None, "application_id", APPLICATION_ID)?;
    db.pragma_update(None, "user_version", VERSION)
}

pub(super) fn create(folder: &Folder) -> Result<(Connection, Progress), StoreError> {
    let connection = blank(folder, DATABASE)?;
    set_journal(&connection, "WAL")?;
    let progress = in_transaction(&connection, |db| {
        create_tables(db, folder)?;
        start_clocks(db, folder.files.now())
    })?;
    folder.files.sync_folder(&folder.path)?;
    Ok((connection, progress))
}

/// It is to run in one transaction, so that a crash leaves version 1 as it was.
pub(super) fn migrate(db: &Connection, folder: &Folder) -> rusqlite::Result<Progress> {
    db.execute_batch(include_str!("version_1/set_aside.sql"))?;
    create_tables(db, folder)?;
    db.execute_batch(include_str!("version_1/copy.sql"))?;
    let progress = start_clocks(db, folder.files.now())?;
    if db.prepare("SELECT 1 FROM sqlite_sequence WHERE name = 'messages' AND seq > 0")?.exists(())?
    {
        expect_any_report(db, progress.moment)?;
    }
    Ok(progress)
}

fn start_clocks(db: &Connection, wall: Timestamp) -> rusqlite::Result<Progress> {
    let progress = Progress::first(db, wall)?;
    progress.write(db)?;
    Ok(progress)
}

/// Takes the write lock first, so that it waits for another process and does not fail halfway.
pub(super) fn in_transaction<T>(
    connection: &Connection,
    work: impl FnOnce(&Connection) -> rusqlite::Result<T>,
) -> Result<T, StoreError> {
    let transaction = Transaction::new_unchecked(connection, TransactionBehavior::Immediate)?;
    let result = work(&transaction)?;
    transaction.commit()?;
    Ok(result)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{protocol::Name, store::Os};

    #[test]
    fn a_connection_to_a_deleted_database_leaves_its_log_alone() {
        let path = tempfile::tempdir().unwrap();
        let node = Name::parse(b"A").unwrap();
        let folder = Folder { files: Arc::new(Os), path: path.path().into(), node };
        let _running = create(&folder).unwrap();
        folder.remove(DATABASE).unwrap();
        assert!(configured(&folder, DATABASE).is_err());
        assert!(!folder.has(DATABASE).unwrap() && folder.has("store.db-wal").unwrap());
    }

    /// The simulation takes a commit for durable, which rests on these.
    #[test]
    fn every_connection_syncs_its_log_at_each_commit() {
        let path = tempfile::tempdir().unwrap();
        let node = Name::parse(b"A").unwrap();
        let folder = Folder { files: Arc::new(Os), path: path.path().into(), node };
        let assert_syncs = |connection: Connection| {
            let query = "SELECT * FROM pragma_journal_mode, pragma_synchronous, pragma_fullfsync";
            let found = connection.query_row(query, (), |row| <(String, i64, bool)>::try_from(row));
            assert_eq!(found.unwrap(), ("wal".into(), 2, true));
        };
        assert_syncs(create(&folder).unwrap().0);
        let Ok(Found::Current(connection, _)) = connect(&folder) else { panic!("no database") };
        assert_syncs(connection);
    }
}
