//! Taking messages into the queue, within its limits.

use std::{io, sync::Arc};

use blake3::Hash;
use rusqlite::{Connection, OptionalExtension, Row, types::Type};

use super::{
    Store,
    content::{Content, Digest},
    error::StoreError,
    folder::BODIES,
    record::{corrupt, verify},
    reserve::space_for_row,
};
use crate::{
    engine::{Moment, QueueCount, Usage, history},
    protocol::{History, MessageKind, Name, Origin, Port, Reply, Timestamp, Via},
};

/// Whether the origin in a row of `queues` is the node `?2`, or one of its ports.
const IS_FROM: &str = "(instr(origin || ':', ?2 || ':') = 1)";

/// Whether the kind in a row of `queues` is not [hidden](MessageKind::is_hidden).
pub(super) const IS_SHOWN: &str = "(kind < 5)";

pub(crate) type QueueId = i64;

/// What the messages of one queue have in common. They are offered in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct QueueKey {
    pub(crate) destination: String,
    pub(crate) origin: Origin,
    pub(crate) end: Name,
    pub(crate) kind: MessageKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Waiting = 0,
    Undeliverable = 1,
    /// Of a message that a later store has given up.
    Report = 2,
    /// To a call. Its row has the number of a report.
    Answer = 3,
}

/// A message for the queue.
pub(crate) struct NewMessage<B = Content> {
    pub(crate) id: Vec<u8>,
    pub(crate) name: Option<Vec<u8>>,
    pub(crate) history: History,
    pub(crate) is_repeat: bool,
    pub(crate) digest: Digest,
    pub(crate) body: B,
}

/// Where a queued body is.
pub(super) enum Place {
    Database(Vec<u8>),
    /// In `bodies`.
    File(String),
}

/// What a row of `messages` has beside its [`NewMessage`].
pub(super) struct Filing<'a> {
    pub(super) queue: QueueId,
    pub(super) via: &'a str,
    pub(super) handover: Option<i64>,
    /// Makes it a report.
    pub(super) verdict: Option<&'a str>,
}

impl<B> NewMessage<B> {
    pub(super) fn cost(&self) -> u64 {
        let label = self.id.len() + self.name.as_ref().map_or(0, Vec::len);
        self.digest.size.saturating_add(Usage::OVERHEAD + label as u64)
    }
}

impl Store {
    /// Gives the outcomes in order. The messages after the last outcome were not tried.
    /// `handover` stands for the session, if the messages come from another store. Their histories
    /// are by a clock that shows `wall` now.
    pub(crate) async fn enqueue(
        self: &Arc<Self>,
        key: QueueKey,
        via: Via,
        handover: Option<i64>,
        wall: Timestamp,
        messages: Vec<NewMessage>,
    ) -> Vec<Result<(), Reply>> {
        let messages = self.disk.guard(messages);
        let (placed, unplaced) =
            match self.on_disk(|store| store.place(messages.into_inner())).await {
                Ok(placed) => placed,
                Err(error) => return vec![Err(StoreError::from(error).refusal())],
            };
        let (files, count) = (files_of(&placed), placed.len());
        let (limit, watchers) = (self.limits().queue, self.watchers.clone());
        // A node's own senders have the whole queue. Those of another node have a share.
        let guest = Some(key.origin.node.clone()).filter(|origin| *origin != self.folder.node);
        let committed = self.promise(move |db, now| {
            let now = Moment { wall, ..now };
            let mut usage = usage(db, &key, guest.as_ref())?;
            let mut queue = None;
            for (taken, mut message) in placed.into_iter().enumerate() {
                if let Err(full) = usage.add(message.cost(), limit) {
                    return Ok((taken, Some(full), usage));
                }
                let queue = match queue {
                    Some(queue) => queue,
                    None => match admit(db, &key, guest.as_ref())? {
                        Ok(admitted) => {
                            watchers.wake(admitted);
                            *queue.insert(admitted)
                        }
                        Err(too_many) => return Ok((taken, Some(too_many), usage)),
                    },
                };
                message.history.since = now.in_store(message.history.since);
                message.history.expires = now.in_store(message.history.expires);
                insert(
                    db,
                    &Filing { queue, via: via.as_str(), handover, verdict: None },
                    &message,
                )?;
            }
            Ok((count, None, usage))
        });
        match committed.await {
            Ok((taken, refusal, usage)) => {
                self.parts.set_queued(usage.total);
                self.changed.notify_one();
                self.remove_bodies(files.into_iter().skip(taken).flatten().collect()).await;
                vec![Ok(()); taken].into_iter().chain(refusal.or(unplaced).map(Err)).collect()
            }
            Err(error) => {
                if error.has_rolled_back() {
                    self.remove_bodies(files.into_iter().flatten().collect()).await;
                }
                vec![Err(error.after_commit()); count.max(1)]
            }
        }
    }

    /// Moves the large bodies to `bodies`, up to the first message that the disk has no room for.
    fn place(
        &self,
        messages: Vec<NewMessage>,
    ) -> io::Result<(Vec<NewMessage<Place>>, Option<Reply>)> {
        let (folder, mut room) = (self.folder.join(BODIES), self.reserve.room_for_rows()?);
        let (mut placed, mut refusal) = (Vec::with_capacity(messages.len()), None);
        for NewMessage { id, name, history, is_repeat, digest, body } in messages {
            let in_row = if let Content::Bytes(bytes) = &body { bytes.len() } else { 0 };
            let row = (in_row + id.len() + name.as_ref().map_or(0, Vec::len)) as u64;
            let Some(left) = room.checked_sub(space_for_row(row)) else {
                refusal = Some(StoreError::Full.refusal());
                self.condition.lock().empties_log = true;
                { body }.discard();
                break;
            };
            let body = match body {
                Content::Bytes(bytes) => Place::Database(bytes),
                Content::File(mut part) => {
                    let file = self.new_body_name();
                    if let Err(error) = part.move_to(&folder, &file) {
                        refusal = Some(StoreError::from(error).refusal());
                        break;
                    }
                    Place::File(file)
                }
            };
            room = left;
            placed.push(NewMessage { id, name, history, is_repeat, digest, body });
        }
        if files_of(&placed).iter().any(Option::is_some) {
            self.folder.files.sync_folder(&folder)?;
        }
        Ok((placed, refusal))
    }

    pub(super) fn new_body_name(&self) -> String {
        format!("{}-{:016x}", self.run, fastrand::u64(..))
    }

    /// A file that stays by mischance is found at the next start.
    pub(super) async fn remove_bodies(self: &Arc<Self>, files: Vec<String>) {
        if files.is_empty() {
            return;
        }
        let removed = self.on_disk(move |store| {
            for file in files {
                _ = store.folder.files.remove(&store.folder.join(BODIES).join(file));
            }
            Ok(())
        });
        _ = removed.await;
    }

    /// The holder before this one has dropped what it handed over in that session.
    pub(crate) async fn end_handover(&self, handover: i64) -> Result<(), StoreError> {
        let statement = "UPDATE messages SET handover = NULL WHERE seq IN
                         (SELECT seq FROM messages WHERE handover = ? LIMIT ?)";
        let step = self.reserve.step();
        loop {
            let ended =
                self.transact(move |db| db.prepare_cached(statement)?.execute((handover, step)));
            if ended.await? < step as usize {
                return Ok(());
            }
        }
    }

    /// Takes note of what `outernet queue` has done to the files.
    pub(crate) async fn notice_edits(self: &Arc<Self>) -> Result<(), StoreError> {
        self.condition.lock().changes += 1;
        let noticed = self.on_disk(|store| {
            store.parts.forget_missing();
            Ok(())
        });
        Ok(noticed.await?)
    }

    pub(crate) async fn has_waiting(&self, key: QueueKey) -> Result<bool, StoreError> {
        self.transact(move |db| Ok(find(db, &key)?.is_some_and(|found| found.waiting > 0))).await
    }

    /// The hash of the oldest message with this `id` that waits in a queue.
    pub(crate) async fn waiting_hash(
        &self,
        key: QueueKey,
        id: Vec<u8>,
    ) -> Result<Option<Hash>, StoreError> {
        self.transact(move |db| {
            let Some(found) = find(db, &key)? else { return Ok(None) };
            let mut query = db.prepare_cached(
                "SELECT hash FROM messages INDEXED BY messages_in_order
                 WHERE queue = ? AND state = 0 AND id = ? ORDER BY seq LIMIT 1",
            )?;
            query
                .query_row((found.queue, id), |row| row.get::<_, [u8; 32]>(0).map(Hash::from))
                .optional()
        })
        .await
    }

    /// Empties a queue that has only a few messages.
    pub(crate) async fn drop_queue(self: &Arc<Self>, key: QueueKey) -> Result<(), StoreError> {
        let dropped = self.transact(move |db| {
            let Some(found) = find(db, &key)? else { return Ok(Vec::new()) };
            db.prepare_cached("DELETE FROM messages WHERE queue = ? AND state = 0 RETURNING file")?
                .query_map([found.queue], |row| row.get::<_, Option<String>>(0))?
                .collect()
        });
        self.remove_bodies(dropped.await?.into_iter().flatten().collect()).await;
        Ok(())
    }

    /// Queues a message that this node has made, for as long as `hold`.
    pub(crate) async fn enqueue_own(
        self: &Arc<Self>,
        key: QueueKey,
        id: Vec<u8>,
        body: Vec<u8>,
    ) -> Result<(), Reply> {
        let now = self.wall_time();
        let message = NewMessage {
            id,
            name: None,
            history: history(&self.folder.node, now, [self.limits().hold; 2], None),
            is_repeat: false,
            digest: Digest::of(&body),
            body: Content::Bytes(body),
        };
        self.enqueue(key, Via::default(), None, now, vec![message]).await.into_iter().collect()
    }
}

fn files_of(messages: &[NewMessage<Place>]) -> Vec<Option<String>> {
    let file = |message: &NewMessage<Place>| match &message.body {
        Place::File(file) => Some(file.clone()),
        Place::Database(_) => None,
    };
    messages.iter().map(file).collect()
}

/// `guest` is the origin's node, if its share is limited.
pub(super) fn usage(
    db: &Connection,
    key: &QueueKey,
    guest: Option<&Name>,
) -> rusqlite::Result<Usage> {
    db.prepare_cached(&format!(
        "SELECT total(bytes), total(bytes * (end_node = ?1)),
                total(bytes * (end_node = ?1 AND destination = ?3)),
                total(bytes * {IS_FROM}) FROM queues"
    ))?
    .query_row((key.end.as_str(), guest.map(Name::as_str), &key.destination), |row| {
        let sum = |column| row.get(column).map(|sum: f64| sum as u64);
        let origin = if guest.is_some() { Some(sum(3)?) } else { None };
        Ok(Usage { total: sum(0)?, end: sum(1)?, destination: sum(2)?, origin })
    })
}

impl QueueKey {
    /// For what the node `from` itself has to say to the node `end`.
    pub(crate) fn between(from: &Name, end: &Name, kind: MessageKind) -> Self {
        let origin = Origin { node: from.clone(), port: Port::LOCAL };
        Self { destination: end.to_string(), origin, end: end.clone(), kind }
    }

    fn columns(&self) -> (&str, String, &str, u8) {
        (&self.destination, self.origin.to_string(), self.end.as_str(), self.kind as u8)
    }

    /// `row` starts with the columns of `queues`.
    pub(super) fn from_row(row: &Row<'_>) -> rusqlite::Result<Self> {
        // In version 1 that column has another name.
        let kind = MessageKind::ALL.get(usize::from(row.get::<_, u8>(4)?)).copied();
        Ok(Self {
            destination: row.get("destination")?,
            origin: parsed(row, "origin", Origin::parse)?,
            end: parsed(row, "end_node", |name| Name::parse(name.as_bytes()))?,
            kind: kind.ok_or_else(|| corrupt("a queue is of no known kind"))?,
        })
    }
}

/// A column of text that `parse` must accept.
pub(super) fn parsed<T>(
    row: &Row<'_>,
    column: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> rusqlite::Result<T> {
    let text = row.get_ref(column)?.as_str().ok();
    text.and_then(parse)
        .ok_or_else(|| rusqlite::Error::InvalidColumnType(0, column.into(), Type::Text))
}

/// A queue, and how many messages it has.
pub(super) struct Found {
    pub(super) queue: QueueId,
    waiting: i64,
    undeliverable: i64,
}

pub(super) fn find(db: &Connection, key: &QueueKey) -> rusqlite::Result<Option<Found>> {
    db.prepare_cached(
        "SELECT * FROM queues
         WHERE destination = ? AND origin = ? AND end_node = ? AND kind = ?",
    )?
    .query_row(key.columns(), |row| {
        verify(row)?;
        Ok(Found {
            queue: row.get("queue")?,
            waiting: row.get("waiting")?,
            undeliverable: row.get("undeliverable")?,
        })
    })
    .optional()
}

/// [`find_or_add`], unless that would make too many queues with messages.
fn admit(
    db: &Connection,
    key: &QueueKey,
    guest: Option<&Name>,
) -> rusqlite::Result<Result<QueueId, Reply>> {
    if let Some(found) = find(db, key)?.filter(|found| found.waiting > 0 || found.undeliverable > 0)
    {
        return Ok(Ok(found.queue));
    }
    // There are at most two of these for each member.
    if key.kind.is_hidden() {
        return find_or_add(db, key).map(Ok);
    }
    let mut query = db.prepare_cached(&format!(
        "SELECT count(*), total(end_node = ?1), total({IS_FROM}), total(end_node = ?1 AND {IS_FROM})
         FROM queues WHERE waiting + undeliverable > 0 AND {IS_SHOWN}"
    ))?;
    let count = query.query_row((key.end.as_str(), guest.map(Name::as_str)), |row| {
        let count = |column| row.get(column).map(|count: f64| count as u64);
        Ok(QueueCount {
            total: count(0)?,
            end: count(1)?,
            origin: count(2)?,
            origin_to_end: count(3)?,
        })
    })?;
    match count.admit() {
        Ok(()) => Ok(Ok(find_or_add(db, key)?)),
        Err(too_many) => Ok(Err(too_many)),
    }
}

pub(super) fn find_or_add(db: &Connection, key: &QueueKey) -> rusqlite::Result<QueueId> {
    match find(db, key)? {
        Some(found) => Ok(found.queue),
        None => db
            .prepare_cached(
                "INSERT INTO queues (destination, origin, end_node, kind) VALUES (?, ?, ?, ?)",
            )?
            .insert(key.columns()),
    }
}

pub(super) fn insert(
    db: &Connection,
    filing: &Filing<'_>,
    message: &NewMessage<Place>,
) -> rusqlite::Result<()> {
    let NewMessage { id, name, history, is_repeat, digest, body } = message;
    let (file, body) = match body {
        Place::File(file) => (Some(file), None),
        Place::Database(bytes) => (None, Some(bytes)),
    };
    let state = if filing.verdict.is_some() { State::Report } else { State::Waiting };
    db.prepare_cached(
        "INSERT INTO messages VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
    )?
    .execute((
        filing.queue,
        state as i64,
        id,
        name,
        filing.via,
        history.first_store.as_str(),
        history.since,
        history.expires,
        is_repeat,
        filing.handover,
        filing.verdict,
        message.cost() as i64,
        digest.size as i64,
        digest.hash.as_bytes(),
        file,
        body,
    ))
    .map(drop)
}
