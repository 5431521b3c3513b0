//! Reports from later stores, and the record of the messages that they may be about.

use std::time::Duration;

use rusqlite::{Connection, OptionalExtension};

use super::{
    Store,
    content::Digest,
    ids::{self, Key},
    queue::{Filing, NewMessage, Place, QueueKey, find, find_or_add, insert, usage},
};
use crate::{
    engine::{Memory, Moment, QueueCount, Usage, after, check_report},
    protocol::{Bounce, History, Reply, Timestamp},
};

/// Stands for the origin and the destination of a queue.
pub(super) fn pair_of(key: &QueueKey) -> [u8; 8] {
    let Key { digest, .. } = Key::new(&key.origin, &key.destination, b"");
    std::array::from_fn(|index| digest[index])
}

/// Notes that a later store may have a message that this one was the first to take.
pub(super) fn note_handed_on(
    db: &Connection,
    pair: [u8; 8],
    id: &[u8],
    expires: Timestamp,
) -> rusqlite::Result<()> {
    db.prepare_cached("REPLACE INTO handed_on (pair, id, expires) VALUES (?, ?, ?)")?
        .execute((pair, id, expires))?;
    Ok(())
}

/// For a database that lacks its record of what it has handed on. This ends as any such record does.
pub(super) fn expect_any_report(db: &Connection, now: Moment) -> rusqlite::Result<()> {
    let statement = "REPLACE INTO handed_on (pair, id, expires) VALUES (x'', x'', ?)";
    db.execute(statement, [now.elapsed])?;
    Ok(())
}

/// Forgets at most `most` messages whose reports can be on their way no longer.
pub(super) fn forget_handed_on(
    db: &Connection,
    now: Moment,
    remember: Duration,
    most: i64,
) -> rusqlite::Result<usize> {
    db.prepare_cached(
        "DELETE FROM handed_on WHERE (pair, id) IN
         (SELECT pair, id FROM handed_on WHERE expires < ? LIMIT ?)",
    )?
    .execute((now.elapsed.saturating_sub(after(0, remember)), most))
}

/// How many reports have come on a message. `None` if it cannot have been handed on.
fn reports_on(db: &Connection, key: &QueueKey, id: &[u8]) -> rusqlite::Result<Option<i64>> {
    let reports: Option<i64> = db
        .prepare_cached("SELECT reports FROM handed_on WHERE pair = ? AND id = ?")?
        .query_row((pair_of(key), id), |row| row.get(0))
        .optional()?;
    if reports.is_some() {
        return Ok(reports);
    }
    // A report can overtake the answer that lets this store drop its own copy.
    let mut on_offer = db.prepare_cached(
        "SELECT 1 FROM queues CROSS JOIN messages INDEXED BY messages_in_order USING (queue)
         WHERE destination = ? AND origin = ? AND state = 0 AND seq <= offered AND id = ?",
    )?;
    let may_be_handed_on = on_offer.exists((&key.destination, key.origin.to_string(), id))?
        || db.prepare_cached("SELECT 1 FROM handed_on WHERE pair = x''")?.exists(())?;
    Ok(may_be_handed_on.then_some(0))
}

impl Store {
    /// Keeps a later store's report for `remember`, unless its `key` shows it to be a copy.
    pub(crate) async fn take_report(
        &self,
        key: Key,
        digest: Digest,
        bounce: Bounce,
    ) -> Result<(), Reply> {
        let Bounce { id, name, destination, origin, end, since, verdict, may_have_arrived } =
            bounce;
        let queue = QueueKey { destination, origin, end, is_report: false };
        let limits = self.limits();
        let first_store = self.folder.node.clone();
        let taken = self.promise(move |db, now| {
            let memory = ids::recall(db, key, digest.hash)?;
            if memory != Memory::Nothing {
                return Ok(memory.outcome().unwrap_or(Ok(())));
            }
            if let Err(refusal) = check_report(reports_on(db, &queue, &id)?) {
                return Ok(Err(refusal));
            }
            let expires = after(now.elapsed, limits.remember);
            let report = NewMessage {
                id,
                name,
                history: History { first_store, since: now.in_store(since), expires },
                is_repeat: may_have_arrived,
                digest: Digest::of(b""),
                body: Place::Database(Vec::new()),
            };
            // Its destination may have used up its own share, as a dead one does.
            let total = usage(db, &queue, None)?.total;
            let room = Usage { total, ..Usage::default() }.add(report.cost(), limits.queue);
            if let Err(full) = room.and(has_room_for_report(db, &queue)?) {
                return Ok(Err(full));
            }
            db.prepare_cached(
                "UPDATE handed_on SET reports = reports + 1 WHERE pair = ? AND id = ?",
            )?
            .execute((pair_of(&queue), &report.id))?;
            ids::remember(db, key, digest.hash, true, now)?;
            let queue = find_or_add(db, &queue)?;
            insert(
                db,
                &Filing { queue, via: "", handover: None, verdict: Some(&verdict) },
                &report,
            )?;
            Ok(Ok(()))
        });
        let taken = taken.await.map_err(|error| error.after_commit())?;
        self.changed.notify_one();
        taken
    }
}

/// The queues that have only reports are counted apart from those that have messages.
fn has_room_for_report(db: &Connection, key: &QueueKey) -> rusqlite::Result<Result<(), Reply>> {
    if find(db, key)?.is_some() {
        return Ok(Ok(()));
    }
    let mut count =
        db.prepare_cached("SELECT count(*) FROM queues WHERE waiting + undeliverable = 0")?;
    let total: u32 = count.query_row((), |row| row.get(0))?;
    Ok(QueueCount { total: total.into(), ..QueueCount::default() }.admit())
}
