//! What the forwarder asks of a store: the next messages of a queue, and what became of them.

use std::{
    io::{self, Read},
    path::Path,
    sync::Arc,
};

use rusqlite::{OptionalExtension, Row};

use super::{
    Store,
    content::{Digest, QueuedBody, damaged},
    correspondents::count_confirmed,
    error::StoreError,
    folder::{DATABASE, Folder},
    queue::{QueueId, QueueKey, parsed},
    record::{corrupt, verify},
    reports::{note_handed_on, pair_of},
};
use crate::{
    engine::Moment,
    protocol::{History, Label, Manifest, MessageKind, Name, Origin, Timestamp, Via},
};

/// The bodies in one call of [`Store::next_messages`] stop at this size.
const BATCH_BYTES: usize = 256 * 1024;
const BATCH_MESSAGES: i64 = Manifest::MOST_ITEMS as i64;

/// Whether the waiting message in a row of `messages JOIN queues` may have arrived.
pub(super) const MAY_HAVE_ARRIVED: &str =
    "(is_repeat OR handover IS NOT NULL OR (state = 0 AND seq <= offered))";

/// A queue that has waiting messages, before a try.
#[derive(Clone)]
pub(crate) struct Head {
    pub(super) queue: QueueId,
    pub(crate) key: QueueKey,
    /// Of the oldest message. One session carries only those that came the same way.
    pub(crate) via: Via,
    /// The messages up to this one may have arrived in an earlier try.
    offered: i64,
    /// When the oldest message was queued.
    pub(crate) since: Timestamp,
    pub(crate) next_expiry: Timestamp,
    /// The times of one session are all by the machine's clock as it was set at this moment.
    pub(crate) moment: Moment,
}

/// A waiting message that the network has taken.
#[derive(Clone, Copy)]
pub(crate) struct Confirmed {
    pub(crate) seq: i64,
    /// A later store has it, or may have it from an earlier try.
    pub(crate) is_handed_on: bool,
    pub(crate) has_file: bool,
}

/// A waiting message.
pub(crate) struct Queued {
    /// Its place in the queue.
    pub(crate) seq: i64,
    /// By the store's clock.
    pub(crate) expires: Timestamp,
    pub(crate) label: Label,
    pub(crate) body: Body,
}

/// What some messages of a queue are to share.
#[derive(Clone, Copy)]
pub(crate) enum Batch {
    Session,
    /// With none from the place `before` on. A large message has an envelope to itself.
    Envelope {
        before: i64,
    },
}

pub(crate) enum Body {
    Bytes(Vec<u8>),
    File(QueuedBody),
}

impl Body {
    pub(crate) fn digest(&self) -> Digest {
        match self {
            Self::Bytes(bytes) => Digest::of(bytes),
            Self::File(file) => file.digest,
        }
    }

    /// This blocks, and so does reading it.
    pub(crate) fn reader(&self) -> io::Result<Box<dyn Read + '_>> {
        Ok(match self {
            Self::Bytes(bytes) => Box::new(&bytes[..]),
            Self::File(file) => Box::new(file.read_from(0)?),
        })
    }

    fn is_large(&self) -> bool {
        !matches!(self, Self::Bytes(bytes) if bytes.len() as u64 <= Manifest::LARGEST_IN_BATCH)
    }

    /// The error is damage, and says where.
    pub(super) fn from_row(row: &Row<'_>, folder: &Folder) -> rusqlite::Result<io::Result<Self>> {
        let digest = Digest::from_row(row)?;
        Ok(match (row.get::<_, Option<String>>("file")?, row.get::<_, Option<Vec<u8>>>("body")?) {
            (Some(file), _) => Ok(Self::File(QueuedBody::new(folder, file, digest))),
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
        self.transact_at(move |db, moment| {
            let mut query = db.prepare_cached(
                "SELECT *,
                    (SELECT via FROM messages INDEXED BY messages_in_order
                     WHERE queue = ?1 AND state = 0 ORDER BY seq LIMIT 1) AS via,
                    (SELECT since FROM messages INDEXED BY messages_in_order
                        WHERE queue = ?1 AND state = 0 ORDER BY seq LIMIT 1) AS since,
                    (SELECT min(expires) FROM messages WHERE queue = ?1 AND state = 0) AS expiry
                 FROM queues WHERE queue = ?1 AND waiting > 0",
            )?;
            let head = query.query_row([queue], |row| {
                verify(row)?;
                let next_expiry: Option<_> = row.get("expiry")?;
                Ok(Head {
                    queue,
                    key: QueueKey::from_row(row)?,
                    // One that cannot be read is set aside in its turn.
                    via: via_in(row).unwrap_or_default(),
                    offered: row.get("offered")?,
                    since: row.get("since").unwrap_or_default(),
                    next_expiry: next_expiry.ok_or_else(|| corrupt("its queues do not add up"))?,
                    moment,
                })
            });
            head.optional()
        })
        .await
    }

    /// The messages after the one at `seq`, as far as they can go together. From here on they
    /// count as perhaps arrived, until [`Self::end_try`] knows better.
    pub(crate) async fn next_messages(
        self: &Arc<Self>,
        head: &Head,
        seq: i64,
        purpose: Batch,
    ) -> Result<Vec<Queued>, StoreError> {
        let (store, head) = (self.clone(), head.clone());
        self.transact_at(move |db, now| {
            let mut query = db.prepare_cached(
                "SELECT * FROM messages INDEXED BY messages_in_order
                 WHERE queue = ? AND state = 0 AND seq > ? ORDER BY seq LIMIT ?",
            )?;
            let (mut rows, mut batch) =
                (query.query((head.queue, seq, BATCH_MESSAGES))?, Vec::new());
            let (mut bytes, mut damage) = (0, None);
            while bytes < BATCH_BYTES
                && let Some(row) = rows.next()?
            {
                if verify(row).is_err() {
                    // A salvage deals with it. The others need not wait for that.
                    store.condition.lock().is_suspect = true;
                    continue;
                }
                let seq = row.get("seq")?;
                let (label, body) = match (via_in(row), store.message_in(row, seq, &head)) {
                    (Ok(via), _) if via != head.via && matches!(purpose, Batch::Session) => break,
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
                let expires = row.get("expires")?;
                if expires <= now.elapsed {
                    break;
                }
                bytes += match (purpose, &body) {
                    (Batch::Envelope { before }, _) if seq >= before => break,
                    (Batch::Envelope { .. }, _) if body.is_large() && !batch.is_empty() => break,
                    (Batch::Envelope { .. }, _) if body.is_large() => BATCH_BYTES,
                    (_, Body::Bytes(bytes)) => bytes.len(),
                    (_, Body::File(_)) => 0,
                };
                batch.push(Queued { seq, expires, label, body });
            }
            drop(rows);
            if let Some((seq, error)) = damage {
                store.set_aside(db, seq, &format!("damaged at {}: {error}", store.folder.node))?;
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
        seq: i64,
        head: &Head,
    ) -> rusqlite::Result<io::Result<(Label, Body)>> {
        let has_other_copy =
            row.get("is_repeat")? || row.get::<_, Option<i64>>("handover")?.is_some();
        let label = Label {
            id: Some(row.get("id")?),
            name: row.get("name")?,
            is_repeat: has_other_copy || seq <= head.offered,
            history: Some(history_in(row, head.moment)?),
            ..Label::default()
        };
        label.check().map_err(|_| rusqlite::Error::InvalidQuery)?;
        Ok(Body::from_row(row, &self.folder)?.map(|body| (label, body)))
    }

    /// Drops each message by its own number, so that not even a damaged index can take another.
    pub(crate) async fn drop_confirmed(
        self: &Arc<Self>,
        head: &Head,
        confirmed: &[Confirmed],
    ) -> Result<(), StoreError> {
        let pair = pair_of(&head.key);
        for some in confirmed.chunks(self.rows_in_a_drop()) {
            let (some, node) = (some.to_vec(), self.folder.node.clone());
            let QueueKey { kind, end, .. } = head.key.clone();
            let dropped = self.transact_at(move |db, now| {
                let mut find = db.prepare_cached(
                    "SELECT file, id, expires, first_store = ? FROM messages WHERE seq = ? AND state = 0",
                )?;
                let mut delete = db.prepare_cached("DELETE FROM messages WHERE seq = ? AND state = 0")?;
                let (mut files, mut count) = (Vec::new(), 0);
                for Confirmed { seq, is_handed_on, has_file } in some {
                    let expects_news = kind == MessageKind::Call || (kind == MessageKind::Message && is_handed_on);
                    if !expects_news && !has_file {
                        count += delete.execute([seq])?;
                        continue;
                    }
                    let found = find.query_row((node.as_str(), seq), |row| {
                        <(Option<String>, Vec<u8>, Timestamp, bool)>::try_from(row)
                    });
                    let Some((file, id, expires, is_first)) = found.optional()? else { continue };
                    count += delete.execute([seq])?;
                    files.extend(file);
                    if expects_news && is_first {
                        note_handed_on(db, pair, &id, expires.max(now.elapsed))?;
                    }
                }
                if !kind.is_expendable() {
                    count_confirmed(db, &end, count)?;
                }
                Ok(files)
            });
            self.remove_bodies(dropped.await?).await;
            self.changed.notify_one();
        }
        Ok(())
    }

    /// Of the waiting messages whose ids start with `series`, leaves only the one with the highest
    /// id in each queue of `origin`. Gives the number that it has dropped.
    pub(crate) async fn drop_replaced(
        self: &Arc<Self>,
        origin: &Origin,
        series: &str,
    ) -> Result<u64, StoreError> {
        let mut count = 0;
        loop {
            let values = (origin.to_string(), series.as_bytes().to_vec(), self.reserve.step());
            let dropped = self.transact(move |db| {
                let mut delete = db.prepare_cached(
                    "DELETE FROM messages WHERE seq IN (
                         SELECT seq FROM (
                             SELECT seq, row_number() OVER (PARTITION BY queue ORDER BY id DESC) AS place
                             FROM queues CROSS JOIN messages USING (queue)
                             WHERE origin = ?1 AND state = 0 AND substr(id, 1, length(?2)) = ?2
                         ) WHERE place > 1 LIMIT ?3
                     ) RETURNING file",
                )?;
                delete.query_map(values.clone(), |row| row.get(0))?.collect::<Result<Vec<Option<String>>, _>>()
            });
            let files = dropped.await?;
            if files.is_empty() {
                return Ok(count);
            }
            count += files.len() as u64;
            self.remove_bodies(files.into_iter().flatten().collect()).await;
            self.changed.notify_one();
        }
    }

    /// Many share a commit, unless the log of a full disk has to hold it.
    pub(super) fn rows_in_a_drop(&self) -> usize {
        let is_sound = self.condition.lock().obstacle.is_none();
        self.reserve.step() as usize * if is_sound { 16 } else { 1 }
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

    /// Notes why a queue does not move, after a try in which its messages may have gone out.
    pub(crate) async fn note_failure(
        &self,
        head: &Head,
        failure: String,
    ) -> Result<(), StoreError> {
        let values = (failure, head.queue);
        let statement =
            "UPDATE queues SET last_failure = ?1 WHERE queue = ?2 AND last_failure IS NOT ?1";
        self.transact(move |db| db.prepare_cached(statement)?.execute(values).map(drop)).await
    }
}

fn via_in(row: &Row<'_>) -> rusqlite::Result<Via> {
    parsed(row, "via", |via| Via::parse(via.as_bytes()))
}

/// By the machine's clock as it was set at `moment`.
pub(super) fn history_in(row: &Row<'_>, moment: Moment) -> rusqlite::Result<History> {
    Ok(History {
        first_store: parsed(row, "first_store", |name| Name::parse(name.as_bytes()))?,
        since: moment.on_wall(row.get("since")?),
        expires: moment.on_wall(row.get("expires")?),
    })
}
