//! Giving messages up: at their expiry or after a refusal, with a report to their first store.

use std::sync::Arc;

use rusqlite::{Connection, OptionalExtension};

use super::{
    Store,
    content::Digest,
    error::StoreError,
    forwarding::{Head, MAY_HAVE_ARRIVED, history_in},
    queue::{Filing, NewMessage, Place, QueueId, QueueKey, find_or_add, insert},
    record::{corrupt, verify},
    reports::{note_handed_on, pair_of},
};
use crate::{
    engine::history,
    protocol::{Bounce, MessageKind, Name, Port, Timestamp},
    telemetry::Topic,
    text::quoted,
};

impl Store {
    pub(super) async fn expire(self: &Arc<Self>, queue: QueueId) -> Result<(), StoreError> {
        loop {
            let store = self.clone();
            let expired = self.transact_at(move |db, now| {
                let mut query = db.prepare_cached(
                    "SELECT seq, last_failure FROM messages INDEXED BY messages_by_expiry JOIN queues USING (queue)
                     WHERE queue = ? AND state = 0 AND expires <= ? LIMIT ?",
                )?;
                let values = (queue, now.elapsed, store.reserve.step());
                let expired = query.query_map(values, |row| row.try_into())?;
                let expired: Vec<(i64, Option<String>)> = expired.collect::<Result<_, _>>()?;
                for (seq, failure) in &expired {
                    let cause = failure.as_ref().map(|why| format!("; last try: {why}"));
                    let node = &store.folder.node;
                    let verdict = format!("expired at {node}{}", cause.unwrap_or_default());
                    if !store.set_aside(db, *seq, &verdict)? {
                        return Err(corrupt("an index has a message that is not there"));
                    }
                }
                Ok(expired.len())
            });
            match expired.await? {
                0 => return Ok(()),
                _ => self.changed.notify_one(),
            }
        }
    }

    /// Moves the message at `seq` to the undeliverable queue. With none, it moves the oldest ones
    /// that the head's session would have carried.
    pub(crate) async fn give_up(
        self: &Arc<Self>,
        head: &Head,
        seq: Option<i64>,
        verdict: String,
    ) -> Result<(), StoreError> {
        let (store, Head { queue, via, .. }) = (self.clone(), head.clone());
        let moved = self.transact(move |db| {
            let mut oldest = db.prepare_cached(
                "SELECT seq FROM messages INDEXED BY messages_in_order
                 WHERE queue = ? AND state = 0 AND via = ? ORDER BY seq LIMIT ?",
            )?;
            let all: Vec<i64> = match seq {
                Some(seq) => vec![seq],
                None => oldest
                    .query_map((queue, via.as_str(), store.reserve.step()), |row| row.get(0))?
                    .collect::<Result<_, _>>()?,
            };
            for seq in all {
                store.set_aside(db, seq, &verdict)?;
            }
            Ok(())
        });
        moved.await.inspect(|()| self.changed.notify_one())
    }

    /// Makes a message undeliverable, and queues the report to its first store. One that is
    /// expendable is dropped. Tells whether it was still waiting.
    pub(super) fn set_aside(
        &self,
        db: &Connection,
        seq: i64,
        verdict: &str,
    ) -> rusqlite::Result<bool> {
        let now = self.clock.now();
        let mut query = db.prepare_cached(&format!(
            "SELECT queues.*, id, name, first_store, since, expires, {MAY_HAVE_ARRIVED} AS doubt
             FROM messages JOIN queues USING (queue) WHERE seq = ? AND state = 0"
        ))?;
        let found = query.query_row([seq], |row| {
            verify(row)?;
            let key = QueueKey::from_row(row)?;
            let first_store = history_in(row, now).ok().map(|history| history.first_store);
            let bounce = Bounce {
                id: row.get("id")?,
                name: row.get("name")?,
                destination: key.destination.clone(),
                origin: key.origin.clone(),
                end: key.end.clone(),
                since: now.on_wall(row.get("since")?),
                verdict: verdict.into(),
                may_have_arrived: row.get("doubt")?,
            };
            let expires: Timestamp = row.get("expires")?;
            Ok((bounce, first_store.filter(|_| key.kind != MessageKind::Report), key, expires))
        });
        let Some((bounce, first_store, key, expires)) = found.optional()? else {
            return Ok(false);
        };
        if key.kind.is_expendable() {
            let mut delete =
                db.prepare_cached("DELETE FROM messages WHERE seq = ? RETURNING file")?;
            let file: Option<String> = delete.query_row([seq], |row| row.get(0))?;
            self.discarded.lock().extend(file);
            if key.kind == MessageKind::Envelope {
                let event =
                    format!("dropped an envelope from {} for {}: {verdict}", key.origin, key.end);
                self.log.warn(Topic::Undeliverable, Port::LOCAL, event);
            }
            return Ok(true);
        }
        db.prepare_cached(
            "UPDATE messages SET state = 1, verdict = ?, is_repeat = ? WHERE seq = ?",
        )?
        .execute((verdict, bounce.may_have_arrived, seq))?;
        let (id, destination) = (quoted(&bounce.id), quoted(&bounce.destination));
        let event = format!("the message {id} for {destination} is undeliverable: {verdict}");
        self.log.warn(Topic::Undeliverable, Port::LOCAL, event);
        match first_store {
            Some(first) if first != self.folder.node => self.queue_report(db, first, &bounce)?,
            Some(_) if bounce.may_have_arrived => {
                note_handed_on(db, pair_of(&key), &bounce.id, expires.max(now.elapsed))?;
            }
            _ => {}
        }
        Ok(true)
    }

    /// A report is taken even by a full queue. Its message's own cost bounds their number.
    fn queue_report(&self, db: &Connection, end: Name, bounce: &Bounce) -> rusqlite::Result<()> {
        let key = QueueKey::between(&self.folder.node, &end, MessageKind::Report);
        let body = bounce.to_string().into_bytes();
        let report = NewMessage {
            id: format!("report-{}", super::new_id()).into(),
            name: None,
            history: history(&self.folder.node, self.now(), [self.limits().hold; 2], None),
            is_repeat: false,
            digest: Digest::of(&body),
            body: Place::Database(body),
        };
        insert(
            db,
            &Filing { queue: find_or_add(db, &key)?, via: "", handover: None, verdict: None },
            &report,
        )
    }
}
