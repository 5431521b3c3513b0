//! Reports from later stores and answers to calls, and the record of the messages that they may be about.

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
    protocol::{Bounce, CallAnswer, History, MessageKind, Name, Reply, Timestamp, to_postcard},
};

/// Stands for the origin and the destination of a queue.
pub(super) fn pair_of(key: &QueueKey) -> [u8; 8] {
    // Only the node that has run a call may answer it.
    let end = if key.kind == MessageKind::Call { key.end.as_str() } else { "" };
    let Key { digest, .. } = Key::new(&key.origin, &key.destination, end.as_bytes());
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
         WHERE destination = ? AND origin = ? AND state = 0 AND seq <= offered AND id = ?
            AND kind = ? AND (kind = 0 OR end_node = ?)",
    )?;
    let may_be_handed_on =
        on_offer.exists((
            &key.destination,
            key.origin.to_string(),
            id,
            key.kind as u8,
            key.end.as_str(),
        ))? || db.prepare_cached("SELECT 1 FROM handed_on WHERE pair = x''")?.exists(())?;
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
        self.take_news(key, digest, bounce, None).await
    }

    /// The same for the answer that the node `end` gives to a call. One to a call that has been
    /// dropped is dropped too.
    pub(crate) async fn take_answer(
        &self,
        key: Key,
        digest: Digest,
        end: Name,
        answer: CallAnswer,
    ) -> Result<(), Reply> {
        let CallAnswer { origin, destination, id, output } = answer;
        let cut = if output.is_cut { ", and only the first MiB of its output is kept" } else { "" };
        let news = Bounce {
            id,
            name: None,
            destination,
            origin,
            end,
            since: self.wall_time(),
            verdict: format!("exit status {}{cut}", output.status),
            may_have_arrived: true,
        };
        self.take_news(key, digest, news, Some(to_postcard(&output))).await
    }

    /// `output` is that of a call.
    async fn take_news(
        &self,
        key: Key,
        digest: Digest,
        news: Bounce,
        output: Option<Vec<u8>>,
    ) -> Result<(), Reply> {
        let Bounce { id, name, destination, origin, end, since, verdict, may_have_arrived } = news;
        let kind = if output.is_some() { MessageKind::Call } else { MessageKind::Message };
        let queue = QueueKey { destination, origin, end, kind };
        let body = output.unwrap_or_default();
        let limits = self.limits();
        let first_store = self.folder.node.clone();
        let taken = self.promise(move |db, now| {
            let memory = ids::recall(db, key, digest.hash)?;
            if memory != Memory::Nothing {
                return Ok(memory.outcome().unwrap_or(Ok(())));
            }
            if let Err(refusal) = check_report(reports_on(db, &queue, &id)?) {
                return Ok(if kind == MessageKind::Call { Ok(()) } else { Err(refusal) });
            }
            let expires = after(now.elapsed, limits.remember);
            let report = NewMessage {
                id,
                name,
                history: History { first_store, since: now.in_store(since), expires },
                is_repeat: may_have_arrived,
                digest: Digest::of(&body),
                body: Place::Database(body),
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
