//! What the forwarder asks of a store: the next messages of a queue, and what became of them.

use std::{io, path::Path, sync::Arc};

use rusqlite::{Connection, OptionalExtension, Row};

use super::{
    Store,
    content::{Digest, QueuedBody, damaged},
    error::StoreError,
    file_system::FileSystem,
    open::{BODIES, DATABASE},
    queue::{Filing, NewMessage, Place, QueueId, QueueKey, STEP, find_or_add, insert, parsed},
};
use crate::{
    engine::history,
    protocol::{Bounce, History, Label, Name, Origin, Port, Timestamp, Via},
    telemetry::Topic,
    text::quoted,
};

/// The bodies in one call of [`Store::next_messages`] stop at this size.
const BATCH_BYTES: usize = 256 * 1024;

/// Whether the waiting message in a row of `messages JOIN queues` may have arrived.
pub(super) const MAY_HAVE_ARRIVED: &str =
    "(is_repeat OR handover IS NOT NULL OR (state = 0 AND seq <= offered))";

/// A queue that has waiting messages, before a try.
#[derive(Clone)]
pub(crate) struct Head {
    queue: QueueId,
    pub(crate) key: QueueKey,
    /// Of the oldest message. One session carries only those that came the same way.
    pub(crate) via: Via,
    /// The messages up to this one may have arrived in an earlier try.
    offered: i64,
    pub(crate) next_expiry: Timestamp,
}

/// A waiting message.
pub(crate) struct Queued {
    /// Its place in the queue.
    pub(crate) seq: i64,
    pub(crate) label: Label,
    pub(crate) body: Body,
}

pub(crate) enum Body {
    Bytes(Vec<u8>),
    File(QueuedBody),
}

impl Body {
    /// The error is damage, and says where.
    pub(super) fn from_row(
        row: &Row<'_>,
        files: &Arc<dyn FileSystem>,
        store: &Path,
    ) -> rusqlite::Result<io::Result<Self>> {
        let digest = Digest {
            size: row.get::<_, i64>("size")? as u64,
            hash: row.get::<_, [u8; 32]>("hash")?.into(),
        };
        Ok(match (row.get::<_, Option<String>>("file")?, row.get::<_, Option<Vec<u8>>>("body")?) {
            (Some(file), _) => Ok(Self::File(QueuedBody {
                files: files.clone(),
                path: store.join(BODIES).join(file),
                digest,
            })),
            (None, Some(bytes)) if Digest::of(&bytes) == digest => Ok(Self::Bytes(bytes)),
            (None, _) => Err(damaged(Path::new(DATABASE), "this body is not what was queued")),
        })
    }
}

impl Store {
    /// The queues with waiting messages, and a number that `outernet queue` changes when it acts.
    pub(crate) async fn waiting_queues(&self) -> Result<(Vec<QueueId>, i64), StoreError> {
        self.transact(|db| {
            let mut query = db.prepare_cached("SELECT queue FROM queues WHERE waiting > 0")?;
            let queues = query.query_map((), |row| row.get(0))?.collect::<Result<_, _>>()?;
            Ok((
                queues,
                db.prepare_cached("SELECT edits FROM store")?.query_row((), |row| row.get(0))?,
            ))
        })
        .await
    }

    /// `None` if nothing waits in `queue`, once what has expired is given up.
    pub(crate) async fn head(self: &Arc<Self>, queue: QueueId) -> Result<Option<Head>, StoreError> {
        self.expire(queue).await?;
        self.transact(move |db| {
            db.prepare_cached(
                "SELECT queues.*, via, (SELECT min(expires) FROM messages WHERE queue = ?1 AND state = 0) AS expiry
                 FROM messages JOIN queues USING (queue)
                 WHERE seq = (SELECT min(seq) FROM messages WHERE queue = ?1 AND state = 0)",
            )?
            .query_row([queue], |row| {
                Ok(Head {
                    queue,
                    key: QueueKey::from_row(row)?,
                    // A damaged one is set aside in its turn.
                    via: via_in(row).unwrap_or_default(),
                    offered: row.get("offered")?,
                    next_expiry: row.get("expiry")?,
                })
            })
            .optional()
        })
        .await
    }

    async fn expire(self: &Arc<Self>, queue: QueueId) -> Result<(), StoreError> {
        loop {
            let (store, now) = (self.clone(), self.now());
            let expired = self.transact(move |db| {
                let mut query = db.prepare_cached(
                    "SELECT seq, last_failure FROM messages INDEXED BY messages_by_expiry JOIN queues USING (queue)
                     WHERE queue = ? AND state = 0 AND expires <= ? LIMIT ?",
                )?;
                let expired = query.query_map((queue, now, STEP), |row| row.try_into())?;
                let expired: Vec<(i64, Option<String>)> = expired.collect::<Result<_, _>>()?;
                for (seq, failure) in &expired {
                    let cause = failure.as_ref().map(|why| format!("; last try: {why}"));
                    let verdict = format!("expired at {}{}", store.node, cause.unwrap_or_default());
                    store.set_aside(db, *seq, &verdict)?;
                }
                Ok(expired.len())
            });
            match expired.await? {
                0 => return Ok(()),
                _ => self.changed.notify_one(),
            }
        }
    }

    /// The messages after the one at `seq`, as far as they can share a session. From here on they
    /// count as perhaps arrived, until [`Self::end_try`] knows better.
    pub(crate) async fn next_messages(
        self: &Arc<Self>,
        head: &Head,
        seq: i64,
    ) -> Result<Vec<Queued>, StoreError> {
        let (store, head, now) = (self.clone(), head.clone(), self.now());
        self.transact(move |db| {
            let mut query = db.prepare_cached(
                "SELECT * FROM messages INDEXED BY messages_in_order
                 WHERE queue = ? AND state = 0 AND seq > ? ORDER BY seq LIMIT ?",
            )?;
            let (mut rows, mut batch) = (query.query((head.queue, seq, STEP))?, Vec::new());
            let (mut bytes, mut damage) = (0, None);
            while bytes < BATCH_BYTES
                && let Some(row) = rows.next()?
            {
                let seq = row.get("seq")?;
                let (label, body) = match (via_in(row), store.message_in(row, seq <= head.offered))
                {
                    (Ok(via), _) if via != head.via => break,
                    (Ok(_), Ok(Ok(message))) => message,
                    (_, Ok(Err(error))) => {
                        damage = Some((seq, error));
                        break;
                    }
                    _ => {
                        damage = Some((
                            seq,
                            damaged(Path::new(DATABASE), "this message's row cannot be read"),
                        ));
                        break;
                    }
                };
                if label.history.as_ref().is_some_and(|history| history.expires <= now) {
                    break;
                }
                bytes += if let Body::Bytes(bytes) = &body { bytes.len() } else { 0 };
                batch.push(Queued { seq, label, body });
            }
            drop(rows);
            if let Some((seq, error)) = damage {
                store.set_aside(db, seq, &format!("damaged at {}: {error}", store.node))?;
            }
            if let Some(last) = batch.last() {
                db.prepare_cached(
                    "UPDATE queues SET offered = ?1 WHERE queue = ?2 AND offered < ?1",
                )?
                .execute((last.seq, head.queue))?;
            }
            Ok(batch)
        })
        .await
    }

    fn message_in(
        &self,
        row: &Row<'_>,
        was_offered: bool,
    ) -> rusqlite::Result<io::Result<(Label, Body)>> {
        let has_other_copy =
            row.get("is_repeat")? || row.get::<_, Option<i64>>("handover")?.is_some();
        let label = Label {
            id: Some(row.get("id")?),
            name: row.get("name")?,
            is_repeat: has_other_copy || was_offered,
            history: Some(history_in(row)?),
            ..Label::default()
        };
        label.check().map_err(|_| rusqlite::Error::InvalidQuery)?;
        Ok(Body::from_row(row, &self.files, &self.folder)?.map(|body| (label, body)))
    }

    /// Drops the waiting messages up to the one at `seq`, which have all been confirmed.
    pub(crate) async fn drop_through(
        self: &Arc<Self>,
        head: &Head,
        seq: i64,
    ) -> Result<(), StoreError> {
        let queue = head.queue;
        let dropped = self.transact(move |db| {
            db.prepare_cached(
                "DELETE FROM messages INDEXED BY messages_in_order
                 WHERE queue = ? AND state = 0 AND seq <= ? RETURNING file",
            )?
            .query_map((queue, seq), |row| row.get::<_, Option<String>>(0))?
            .filter_map(Result::transpose)
            .collect()
        });
        self.remove_bodies(dropped.await?).await;
        self.changed.notify_one();
        Ok(())
    }

    /// Notes why a try has failed, and that in it nothing after the message at `in_doubt` can have
    /// arrived.
    pub(crate) async fn end_try(
        &self,
        head: &Head,
        in_doubt: i64,
        failure: Option<String>,
    ) -> Result<(), StoreError> {
        let values = (in_doubt.max(head.offered), failure, head.queue);
        let statement = "UPDATE queues SET offered = ?1, last_failure = coalesce(?2, last_failure)
                         WHERE queue = ?3 AND (offered != ?1 OR last_failure IS NOT ?2)";
        self.transact(move |db| db.prepare_cached(statement)?.execute(values).map(drop)).await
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
                    .query_map((queue, via.as_str(), STEP), |row| row.get(0))?
                    .collect::<Result<_, _>>()?,
            };
            all.into_iter().try_for_each(|seq| store.set_aside(db, seq, &verdict))
        });
        moved.await.inspect(|()| self.changed.notify_one())
    }

    /// Makes a waiting message undeliverable, and queues the report to its first store.
    fn set_aside(&self, db: &Connection, seq: i64, verdict: &str) -> rusqlite::Result<()> {
        let mut query = db.prepare_cached(&format!(
            "SELECT queues.*, id, name, first_store, since, expires, {MAY_HAVE_ARRIVED} AS doubt
             FROM messages JOIN queues USING (queue) WHERE seq = ? AND state = 0"
        ))?;
        let found = query.query_row([seq], |row| {
            let QueueKey { destination, origin, end, is_report } = QueueKey::from_row(row)?;
            let (first_store, since) =
                (history_in(row).ok().map(|history| history.first_store), row.get("since")?);
            let (id, name, may_have_arrived) =
                (row.get("id")?, row.get("name")?, row.get("doubt")?);
            let verdict = verdict.into();
            let bounce =
                Bounce { id, name, destination, origin, end, since, verdict, may_have_arrived };
            Ok((bounce, first_store.filter(|first| !is_report && *first != self.node)))
        });
        let Some((bounce, report_to)) = found.optional()? else { return Ok(()) };
        db.prepare_cached(
            "UPDATE messages SET state = 1, verdict = ?, is_repeat = ? WHERE seq = ?",
        )?
        .execute((verdict, bounce.may_have_arrived, seq))?;
        let (id, destination) = (quoted(&bounce.id), quoted(&bounce.destination));
        let event = format!("the message {id} for {destination} is undeliverable: {verdict}");
        self.log.warn(Topic::Undeliverable, Port::LOCAL, event);
        report_to.map_or(Ok(()), |first_store| self.queue_report(db, first_store, &bounce))
    }

    /// A report is taken even by a full queue. Its message's own cost bounds their number.
    fn queue_report(&self, db: &Connection, end: Name, bounce: &Bounce) -> rusqlite::Result<()> {
        let origin = Origin { node: self.node.clone(), port: Port::LOCAL };
        let key = QueueKey { destination: end.to_string(), origin, end, is_report: true };
        let body = bounce.to_string().into_bytes();
        let report = NewMessage {
            id: format!("report-{}", super::new_id()).into(),
            name: None,
            history: history(&self.node, self.now(), [self.limits().hold; 2], None),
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

fn via_in(row: &Row<'_>) -> rusqlite::Result<Via> {
    parsed(row, "via", |via| Via::parse(via.as_bytes()))
}

fn history_in(row: &Row<'_>) -> rusqlite::Result<History> {
    Ok(History {
        first_store: parsed(row, "first_store", |name| Name::parse(name.as_bytes()))?,
        since: row.get("since")?,
        expires: row.get("expires")?,
    })
}
