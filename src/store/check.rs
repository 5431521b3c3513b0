//! Reading all of a database, to find the damage that its everyday use would pass over.

use std::collections::HashMap;

use rusqlite::Connection;

use super::{
    error::StoreError,
    format::check_schema,
    record::{corrupt, verify},
};

/// Waiting, undeliverable, reports and bytes.
type Sums = [i64; 4];

/// It blocks, and sees the database as it was when it began.
pub(super) fn check(connection: &Connection) -> Result<(), StoreError> {
    let db = connection.unchecked_transaction()?;
    check_schema(&db)?;
    let finding: String = db.query_row("PRAGMA integrity_check(1)", (), |row| row.get(0))?;
    if finding != "ok" {
        return Err(StoreError::Damaged(finding.lines().last().unwrap_or_default().into()));
    }
    for table in
        ["store", "progress", "ids", "staged", "handed_on", "envelopes", "correspondents", "lapsed"]
    {
        let mut query = db.prepare(&format!("SELECT * FROM {table}"))?;
        query.query_map((), verify)?.collect::<Result<(), _>>()?;
    }
    if sums_of_messages(&db)? != sums_of_queues(&db)? {
        return Err(StoreError::Damaged("its queues do not add up".into()));
    }
    Ok(())
}

fn sums_of_messages(db: &Connection) -> rusqlite::Result<HashMap<i64, Sums>> {
    let mut sums = HashMap::<i64, Sums>::new();
    let mut query = db.prepare("SELECT * FROM messages")?;
    let mut rows = query.query(())?;
    while let Some(row) = rows.next()? {
        verify(row)?;
        let [counts @ .., bytes] = sums.entry(row.get("queue")?).or_default();
        let state: u8 = row.get("state")?;
        *counts.get_mut(usize::from(state)).ok_or_else(|| corrupt("a message has no state"))? += 1;
        *bytes = bytes.saturating_add(row.get("cost")?);
    }
    Ok(sums)
}

fn sums_of_queues(db: &Connection) -> rusqlite::Result<HashMap<i64, Sums>> {
    let mut query = db.prepare("SELECT * FROM queues")?;
    let sums = query.query_map((), |row| {
        verify(row)?;
        let sum = |column| row.get(column);
        let sums = [sum("waiting")?, sum("undeliverable")?, sum("reports")?, sum("bytes")?];
        Ok((row.get("queue")?, sums))
    })?;
    sums.collect()
}
