//! Making a new database of the sound records of a damaged one. It all blocks.
//!
//! The new one is whole before an old file moves, so a crash at any point loses nothing more.

use std::{io, path::Path};

use rusqlite::{
    Connection, ErrorCode, params_from_iter,
    types::{Value, ValueRef},
};

use super::{
    clock::Progress,
    damage::{list_damage, note_damage},
    error::StoreError,
    folder::{DATABASE, Folder, LOG, LOG_INDEX},
    format::{blank, create_tables, in_transaction, set_journal},
    pages::{Pages, Record},
    record::checksum,
    reports::expect_any_report,
    witness::Witness,
};
use crate::{engine::Usage, text::counted};

const UNFINISHED: &str = "salvaged.tmp";
const FINISHED: &str = "salvaged.db";

/// What a record is, by its shape.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Table {
    Store,
    Progress,
    Ids,
    Staged,
    HandedOn,
    Correspondents,
    Queues,
    Messages,
}

/// A record with its rowid in its place.
struct Row {
    table: Table,
    /// Those that its checksum covers.
    covered: Vec<Value>,
    /// Those after its checksum.
    rest: Vec<Value>,
    is_sound: bool,
}

impl Row {
    fn of(Record { rowid, mut values }: Record) -> Option<Self> {
        let (table, covered) = match (rowid, values.len()) {
            (Some(_), 3) => (Table::Store, 1),
            (Some(_), 5) => (Table::Progress, 4),
            (Some(_), 8) => (Table::Staged, 7),
            (Some(_), 12) => (Table::Queues, 5),
            (Some(_), 18) => (Table::Messages, 16),
            (None, 4) => (Table::Correspondents, 2),
            (None, 5) => (Table::HandedOn, 3),
            (None, 6) if matches!(values[0], Value::Integer(_)) => (Table::Ids, 5),
            // The index of the queues has the rowid last.
            (None, 6) => {
                values.rotate_right(1);
                (Table::Queues, 5)
            }
            _ => return None,
        };
        if let (Some(rowid), Table::Staged | Table::Queues | Table::Messages) = (rowid, table) {
            values[0] = Value::Integer(rowid);
        }
        let rest = values.split_off(covered + 1);
        let is_sound = values.pop() == Some(Value::Integer(sum_of(&values)));
        Some(Self { table, covered: values, rest, is_sound })
    }
}

fn sum_of(values: &[Value]) -> i64 {
    checksum(values.iter().map(ValueRef::from))
}

/// The database must be closed. `how` says what is wrong with it.
pub(super) fn salvage(folder: &Folder, how: &str) -> Result<(), StoreError> {
    let _alone = Witness::lock(folder)?;
    finish_salvage(folder)?;
    folder.remove(UNFINISHED)?;
    let built = build(folder);
    if built.is_err() {
        folder.remove(UNFINISHED)?;
    }
    note_damage(folder, &format!("store.db was damaged: {how}. {}", built?))?;
    folder.files.rename_into(&folder.join(UNFINISHED), &folder.path, Path::new(FINISHED))?;
    folder.files.sync_folder(&folder.path)?;
    Ok(finish_salvage(folder)?)
}

/// Puts a new database in the old one's place, if there is one.
pub(super) fn finish_salvage(folder: &Folder) -> io::Result<()> {
    if !folder.has(FINISHED)? {
        return Ok(());
    }
    let aside = match list_damage(folder)?.pop() {
        Some(damage) => damage.path,
        None => note_damage(folder, "store.db was damaged")?,
    };
    for name in [DATABASE, LOG] {
        if folder.has(name)? {
            folder.files.rename_into(&folder.join(name), &aside, Path::new(name))?;
        }
    }
    folder.remove(LOG_INDEX)?;
    folder.files.sync_folder(&aside)?;
    folder.files.sync_folder(&folder.path)?;
    folder.files.rename_into(&folder.join(FINISHED), &folder.path, Path::new(DATABASE))?;
    folder.files.sync_folder(&folder.path)
}

/// Says what it has saved.
fn build(folder: &Folder) -> Result<String, StoreError> {
    let pages = Pages::open(folder)?;
    let commits = Witness::read(folder)?;
    let connection = blank(folder, UNFINISHED)?;
    // Nothing reads the file before it is whole, and a journal would take as much space again.
    set_journal(&connection, "OFF")?;
    let (owner, account) = in_transaction(&connection, |db| {
        create_tables(db, folder)?;
        let (owner, held) = copy_queues(db, &pages)?;
        copy_records(db, &pages)?;
        let sound = count(db, "messages")?;
        keep_damaged_messages(db, &pages, folder)?;
        db.execute("DELETE FROM queues WHERE bytes = 0", ())?;
        let salvaged = Progress::read(db).ok();
        let progress = salvaged.map_or_else(|| Progress::first(db, folder.files.now()), Ok)?;
        Progress { commits, ..progress }.write(db)?;
        expect_any_report(db, progress.moment)?;
        let loss = match salvaged {
            Some(last) if last.commits < commits => format!(
                "The last {} of its commits are lost, with any number of messages and ids",
                commits - last.commits
            ),
            Some(_) if held >= count(db, "messages")? => format!(
                "By the store's own count it has lost {}, and it keeps no count of ids",
                counted(held - sound, "message")
            ),
            _ => "Nothing says how many are lost".into(),
        };
        let (messages, ids) = (counted(sound, "message"), counted(count(db, "ids")?, "id"));
        Ok((owner, format!("The salvage has {messages} and {ids}. {loss}")))
    })?;
    if let Some(owner) = owner.filter(|owner| owner != folder.node.as_str()) {
        return Err(StoreError::OtherNode(owner));
    }
    set_journal(&connection, "WAL")?;
    Ok(account)
}

fn count(db: &Connection, table: &str) -> rusqlite::Result<usize> {
    let rows: u32 = db.query_row(&format!("SELECT count(*) FROM {table}"), (), |row| row.get(0))?;
    Ok(rows as usize)
}

fn visit_rows(
    pages: &Pages,
    mut visit: impl FnMut(Row) -> rusqlite::Result<()>,
) -> rusqlite::Result<()> {
    pages.visit(|record| Row::of(record).map_or(Ok(()), &mut visit))
}

/// A record that is there already, or that has a value of the wrong type, is left out.
fn insert<'a>(
    db: &Connection,
    statement: &str,
    values: impl IntoIterator<Item = &'a Value>,
) -> rusqlite::Result<()> {
    match db.prepare_cached(statement)?.execute(params_from_iter(values)) {
        Err(error) if error.sqlite_error_code() == Some(ErrorCode::ConstraintViolation) => Ok(()),
        inserted => inserted.map(drop),
    }
}

/// Gives the store's owner, and how many messages the queues say that they held.
fn copy_queues(db: &Connection, pages: &Pages) -> rusqlite::Result<(Option<String>, usize)> {
    let mut owner = None;
    let mut held: usize = 0;
    visit_rows(pages, |row| {
        match (row.table, &row.covered[..]) {
            _ if !row.is_sound => {}
            (Table::Store, [Value::Text(node)]) => owner = Some(node.clone()),
            (Table::Queues, key) => {
                let statement = "INSERT OR IGNORE INTO queues
                    (queue, destination, origin, end_node, kind) VALUES (?, ?, ?, ?, ?)";
                insert(db, statement, key)?;
                for sum in row.rest.iter().take(3) {
                    if let Value::Integer(sum) = sum {
                        held = held.saturating_add(usize::try_from(*sum).unwrap_or(0));
                    }
                }
            }
            _ => {}
        }
        Ok(())
    })?;
    Ok((owner, held))
}

/// Messages keep their numbers, by which a session that is under way knows them.
fn copy_records(db: &Connection, pages: &Pages) -> rusqlite::Result<()> {
    visit_rows(pages, |Row { table, covered, rest, is_sound }| {
        let statement = match table {
            _ if !is_sound => return Ok(()),
            Table::Store | Table::Queues => return Ok(()),
            Table::Progress => {
                "REPLACE INTO progress (rowid, commits, running, elapsed, wall) VALUES (1, ?, ?, ?, ?)"
            }
            Table::Ids => "INSERT OR IGNORE INTO ids VALUES (?, ?, ?, ?, ?)",
            Table::Staged => "INSERT OR IGNORE INTO staged VALUES (?, ?, ?, ?, ?, ?, ?)",
            Table::HandedOn => "INSERT OR IGNORE INTO handed_on (pair, id, expires) VALUES (?, ?, ?)",
            Table::Correspondents => "INSERT OR IGNORE INTO correspondents VALUES (?, ?, ?)",
            // Nothing says any more how far a queue was offered.
            Table::Messages => {
                "INSERT OR IGNORE INTO messages
                 SELECT ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10 OR ?3 = 0, ?11, ?12, ?13, ?14, ?15, ?16,
                        CAST(?17 AS BLOB)
                 FROM queues WHERE queue = ?2"
            }
        };
        let more =
            rest.first().filter(|_| matches!(table, Table::Messages | Table::Correspondents));
        insert(db, statement, covered.iter().chain(more))
    })?;
    // Nor may a new message or queue get the number of one that is lost.
    db.execute_batch(
        "DELETE FROM sqlite_sequence;
         INSERT INTO sqlite_sequence SELECT 'messages', coalesce(max(seq), 0) + (1 << 40) FROM messages;
         INSERT INTO sqlite_sequence SELECT 'queues', coalesce(max(queue), 0) + (1 << 40) FROM queues",
    )
}

/// What can be read of a damaged message is listed. With no first store, it can never be sent.
fn keep_damaged_messages(db: &Connection, pages: &Pages, folder: &Folder) -> rusqlite::Result<()> {
    let statement = "INSERT INTO messages
        SELECT NULL, ?2, 1, ?4, ?5, '', '', ?8, ?9, 1, NULL, ?18, ?19 + coalesce(length(?17), 0), ?14,
               ?15, NULL, ?17
        FROM queues WHERE queue = ?2 AND length(?15) = 32";
    let verdict =
        format!("damaged at {}: store.db is damaged: this record has changed", folder.node);
    let more = [Value::Text(verdict), Value::Integer(Usage::OVERHEAD as i64)];
    visit_rows(pages, |row| {
        if row.table != Table::Messages || row.is_sound {
            return Ok(());
        }
        insert(db, statement, row.covered.iter().chain(&row.rest).chain(&more))
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{
        protocol::Name,
        store::{Os, check::check, format},
    };

    /// A record is known by its shape, so this fails when a table changes and [`Row::of`] does not.
    #[test]
    fn every_table_of_a_sound_database_is_salvaged() {
        let path = tempfile::tempdir().unwrap();
        let node = Name::parse(b"A").unwrap();
        let folder = Folder { files: Arc::new(Os), path: path.path().into(), node };
        let (db, _) = format::create(&folder).unwrap();
        db.execute_batch(
            "WITH n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n WHERE i < 3000)
             INSERT INTO ids SELECT i / 9, randomblob(16), randomblob(32), i % 2, (i - 1500) << (i % 50) FROM n;
             INSERT INTO staged VALUES (7, x'01', x'02', 'file', x'03', NULL, 4);
             INSERT INTO handed_on (pair, id, expires) VALUES (x'', x'', 0), (x'01', randomblob(1280), 5);
             INSERT INTO correspondents VALUES ('B', -5, 7);
             INSERT INTO queues (destination, origin, end_node, kind) VALUES ('B', 'A', 'B', 0);
             INSERT INTO messages SELECT NULL, 1, 1, key, NULL, '', 'A', 1, 2, 0, NULL, 'why', 256, 0, hash,
                 NULL, randomblob(abs(random()) % 20000) FROM ids LIMIT 200",
        )
        .unwrap();
        let records = |db: &Connection| {
            [
                "store",
                "ids",
                "staged",
                "handed_on WHERE pair != x''",
                "correspondents",
                "queues",
                "messages",
            ]
            .map(|table| {
                let mut query = db.prepare(&format!("SELECT * FROM {table}")).unwrap();
                let columns = query.column_count();
                let values =
                    |row: &rusqlite::Row<'_>| (0..columns).map(|column| row.get(column)).collect();
                let rows = query.query_map((), values).unwrap();
                rows.collect::<Result<Vec<Vec<Value>>, _>>().unwrap()
            })
        };
        let before = records(&db);
        drop(db);

        salvage(&folder, "a test").unwrap();
        let db = format::configured(&folder, DATABASE).unwrap();
        check(&db).unwrap();
        assert!(records(&db) == before);
    }
}
