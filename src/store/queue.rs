//! Taking messages and reports into the queue, within its limit, and keeping it tidy.

use std::{io, sync::Arc};

use rusqlite::{Connection, OptionalExtension, Row, types::Type};

use super::{
    Store,
    content::{Content, Digest},
    error::StoreError,
    ids::{self, Key},
    open::{BODIES, DATABASE},
    staging::forget_published,
};
use crate::{
    engine::{Memory, Usage, after},
    protocol::{Bounce, Code, History, Name, Origin, QueueSummary, Reply, Timestamp, Via},
};

/// Each has a task in the forwarder. One end node may have a quarter of them.
const MOST_QUEUES: i64 = 1024;
/// The rows that one transaction changes when there may be many, so that others get their turn.
pub(super) const STEP: i64 = 1000;

pub(crate) type QueueId = i64;

/// What the messages of one queue have in common. They are offered in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct QueueKey {
    pub(crate) destination: String,
    pub(crate) origin: Origin,
    pub(crate) end: Name,
    pub(crate) is_report: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Waiting = 0,
    Undeliverable = 1,
    /// Of a message that a later store has given up.
    Report = 2,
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
    fn cost(&self) -> u64 {
        let label = self.id.len() + self.name.as_ref().map_or(0, Vec::len);
        self.digest.size.saturating_add(Usage::OVERHEAD + label as u64)
    }
}

impl Store {
    /// Gives the outcomes in order. The messages after the last outcome were not tried.
    /// `handover` stands for the session, if the messages come from another store.
    pub(crate) async fn enqueue(
        self: &Arc<Self>,
        key: QueueKey,
        via: Via,
        handover: Option<i64>,
        messages: Vec<NewMessage>,
    ) -> Vec<Result<(), Reply>> {
        let messages = self.disk.guard(messages);
        let (placed, unplaced) =
            match self.on_disk(|store| store.place(messages.into_inner())).await {
                Ok(placed) => placed,
                Err(error) => return vec![Err(StoreError::from(error).refusal())],
            };
        let (files, count) = (files_of(&placed), placed.len());
        let limit = self.limits().queue;
        let committed = self.transact(move |db| {
            let (mut usage, mut queue, mut taken) = (usage(db, &key)?, None, 0);
            for message in &placed {
                if let Err(full) = usage.add(message.cost(), limit) {
                    return Ok((taken, Some(full), usage));
                }
                queue = queue.map_or_else(|| admit(db, &key), |queue| Ok(Some(queue)))?;
                let Some(queue) = queue else { return Ok((taken, Some(too_many_queues()), usage)) };
                insert(db, &Filing { queue, via: via.as_str(), handover, verdict: None }, message)?;
                taken += 1;
            }
            Ok((taken, None, usage))
        });
        match committed.await {
            Ok((taken, refusal, usage)) => {
                self.parts.set_queued(usage.total);
                self.changed.notify_one();
                self.remove_bodies(files.into_iter().skip(taken).flatten().collect()).await;
                vec![Ok(()); taken].into_iter().chain(refusal.or(unplaced).map(Err)).collect()
            }
            Err(error) => {
                if let StoreError::Full = error {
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
        let (folder, mut room) = (self.folder.join(BODIES), self.room_for_rows()?);
        let (mut placed, mut refusal) = (Vec::with_capacity(messages.len()), None);
        for NewMessage { id, name, history, is_repeat, digest, body } in messages {
            let in_row = if let Content::Bytes(bytes) = &body { bytes.len() } else { 0 };
            let Some(left) = room.checked_sub(2 * (in_row + id.len()) as u64 + 2 * Usage::OVERHEAD)
            else {
                refusal = Some(StoreError::Full.refusal());
                self.database.empty_log();
                { body }.discard();
                break;
            };
            let body = match body {
                Content::Bytes(bytes) => Place::Database(bytes),
                Content::File(mut part) => {
                    let file = format!("{}-{:016x}", self.start, fastrand::u64(..));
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
            self.files.sync_folder(&folder)?;
        }
        Ok((placed, refusal))
    }

    /// Dropping a message takes a write too. So new ones leave the space that it takes to move the
    /// log into the database, and a queue on a full disk can still run empty.
    fn room_for_rows(&self) -> io::Result<u64> {
        const SPARE: u64 = 256 * 1024;
        let log = self.files.size(&self.folder.join(format!("{DATABASE}-wal")))?;
        Ok(self.files.free_space(&self.folder)?.saturating_sub(log.unwrap_or(0) + SPARE))
    }

    /// A file that stays by mischance is found at the next start.
    pub(super) async fn remove_bodies(self: &Arc<Self>, files: Vec<String>) {
        if !files.is_empty() {
            let folder = self.folder.join(BODIES);
            let remove = move |store: &Self| {
                files.iter().for_each(|file| _ = store.files.remove(&folder.join(file)))
            };
            _ = self
                .on_disk(move |store| {
                    remove(store);
                    Ok(())
                })
                .await;
        }
    }

    /// Keeps a later store's report for `remember`, unless its `key` shows it to be a copy.
    pub(crate) async fn take_report(
        &self,
        key: Key,
        digest: Digest,
        bounce: Bounce,
    ) -> Result<(), Reply> {
        let Bounce { id, name, destination, origin, end, since, verdict, may_have_arrived } =
            bounce;
        let (now, limits) = (self.now(), self.limits());
        let history =
            History { first_store: self.node.clone(), since, expires: after(now, limits.remember) };
        let body = Place::Database(Vec::new());
        let report = NewMessage {
            id,
            name,
            history,
            is_repeat: may_have_arrived,
            digest: Digest::of(b""),
            body,
        };
        let queue = QueueKey { destination, origin, end, is_report: false };
        let taken = self.transact(move |db| {
            let memory = ids::recall(db, key, digest.hash)?;
            if memory != Memory::Nothing {
                return Ok(memory.outcome().unwrap_or(Ok(())));
            }
            // Its destination may have used up its own share, as a dead one does.
            let total = usage(db, &queue)?.total;
            if let Err(full) =
                (Usage { total, ..Usage::default() }).add(report.cost(), limits.queue)
            {
                return Ok(Err(full));
            }
            let Some(queue) = admit(db, &queue)? else { return Ok(Err(too_many_queues())) };
            ids::remember(db, key, digest.hash, true, now)?;
            insert(db, &Filing { queue, via: "", handover: None, verdict: Some(&verdict) }, &report)
                .map(Ok)
        });
        let taken = taken.await.map_err(|error| error.after_commit())?;
        self.changed.notify_one();
        taken
    }

    /// The holder before this one has dropped what it handed over in that session.
    pub(crate) async fn end_handover(&self, handover: i64) -> Result<(), StoreError> {
        let statement = "UPDATE messages SET handover = NULL WHERE seq IN
                         (SELECT seq FROM messages WHERE handover = ? LIMIT ?)";
        while self
            .transact(move |db| db.prepare_cached(statement)?.execute((handover, STEP)))
            .await?
            == STEP as usize
        {}
        Ok(())
    }

    pub(crate) async fn has_waiting(&self, key: QueueKey) -> Result<bool, StoreError> {
        self.transact(move |db| Ok(find(db, &key)?.is_some_and(|(_, waiting)| waiting > 0))).await
    }

    pub(crate) async fn summary(&self) -> Result<QueueSummary, StoreError> {
        let sums = self.transact(|db| {
            db.prepare_cached(
                "SELECT total(waiting), total(undeliverable), total(reports), total(bytes), min((
                     SELECT since FROM messages WHERE queue = queues.queue AND state = 0 ORDER BY seq LIMIT 1
                 )) FROM queues",
            )?
            .query_row((), |row| <(f64, f64, f64, f64, Option<Timestamp>)>::try_from(row))
        });
        let (waiting, undeliverable, reports, bytes, oldest) = sums.await?;
        self.parts.set_queued(bytes as u64);
        Ok(QueueSummary {
            waiting: waiting as u64,
            undeliverable: undeliverable as u64,
            reports: reports as u64,
            bytes: bytes as u64 + self.parts.kept_bytes(),
            age: oldest.map_or(0, |since| (self.now().saturating_sub(since).max(0) / 1000) as u64),
        })
    }

    /// Forgets the ids, parts and reports that have had their time.
    pub(crate) async fn tidy(self: &Arc<Self>) -> Result<(), StoreError> {
        let now = self.now();
        let before = now.saturating_sub(after(0, self.limits().remember));
        self.on_disk(move |store| {
            store.parts.trim(before);
            Ok(())
        })
        .await?;
        loop {
            let published = self.take_published();
            let forgotten = self.transact(move |db| {
                forget_published(db, published)?;
                let mut delete = db.prepare_cached(
                    "DELETE FROM messages WHERE seq IN
                     (SELECT seq FROM messages WHERE state = 2 AND expires < ? LIMIT ?)",
                )?;
                Ok(delete.execute((now, STEP))?.max(ids::forget(db, before, STEP)?))
            });
            if forgotten.await? < STEP as usize {
                return self.shrink().await;
            }
        }
    }

    /// Gives the disk back some of the pages that dropped messages have left.
    async fn shrink(&self) -> Result<(), StoreError> {
        let shrunk = self.transact(|db| {
            let free: i64 =
                db.prepare_cached("PRAGMA freelist_count")?.query_row((), |row| row.get(0))?;
            // A busy queue uses a few again at once.
            let has_many = free > 64;
            if has_many {
                db.prepare_cached("PRAGMA incremental_vacuum(4096)")?
                    .query(())?
                    .mapped(|_| Ok(()))
                    .try_for_each(|step| step)?;
            }
            Ok(has_many)
        });
        shrunk.await.map(|has_shrunk| {
            if has_shrunk {
                self.database.empty_log()
            }
        })
    }

    /// Removes the bodies of earlier starts that no message has.
    pub(crate) async fn sweep_bodies(self: &Arc<Self>) -> Result<(), StoreError> {
        let listed = self.on_disk(|store| {
            let mut files = Vec::new();
            store.files.list(&store.folder.join(BODIES), &mut |name| {
                let file = name.to_str().and_then(|name| name.split_once('-'));
                let numbers = file.and_then(|(start, rest)| {
                    start.parse::<i64>().ok().zip(u64::from_str_radix(rest, 16).ok())
                });
                files.extend(numbers.filter(|(start, _)| *start < store.start));
                Ok(())
            })?;
            Ok(files)
        });
        for files in listed.await?.chunks(STEP as usize) {
            let files: Vec<_> =
                files.iter().map(|(start, rest)| format!("{start}-{rest:016x}")).collect();
            let unused = self.transact(|db| {
                let mut query = db.prepare_cached("SELECT 1 FROM messages WHERE file = ?")?;
                let if_unused = |file| {
                    query.exists([&file]).map(|is_used| (!is_used).then_some(file)).transpose()
                };
                files.into_iter().filter_map(if_unused).collect()
            });
            self.remove_bodies(unused.await?).await;
        }
        Ok(())
    }
}

fn files_of(messages: &[NewMessage<Place>]) -> Vec<Option<String>> {
    let file = |message: &NewMessage<Place>| match &message.body {
        Place::File(file) => Some(file.clone()),
        Place::Database(_) => None,
    };
    messages.iter().map(file).collect()
}

fn too_many_queues() -> Reply {
    Reply::from(Code::OverLimit).because("the queue holds messages for too many destinations")
}

fn usage(db: &Connection, key: &QueueKey) -> rusqlite::Result<Usage> {
    db.prepare_cached(
        "SELECT total(bytes), total(bytes * (end_node = ?1)),
                total(bytes * (end_node = ?1 AND destination = ?2)) FROM queues",
    )?
    .query_row((key.end.as_str(), &key.destination), |row| {
        let sum = |column| row.get(column).map(|sum: f64| sum as u64);
        Ok(Usage { total: sum(0)?, end: sum(1)?, destination: sum(2)? })
    })
}

impl QueueKey {
    fn columns(&self) -> (&str, String, &str, bool) {
        (&self.destination, self.origin.to_string(), self.end.as_str(), self.is_report)
    }

    pub(super) fn from_row(row: &Row<'_>) -> rusqlite::Result<Self> {
        Ok(Self {
            destination: row.get("destination")?,
            origin: parsed(row, "origin", Origin::parse)?,
            end: parsed(row, "end_node", |name| Name::parse(name.as_bytes()))?,
            is_report: row.get("is_report")?,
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

/// The queue, and how many wait in it.
fn find(db: &Connection, key: &QueueKey) -> rusqlite::Result<Option<(QueueId, i64)>> {
    db.prepare_cached(
        "SELECT queue, waiting FROM queues
         WHERE destination = ? AND origin = ? AND end_node = ? AND is_report = ?",
    )?
    .query_row(key.columns(), |row| row.try_into())
    .optional()
}

/// [`find_or_add`], unless that would make too many queues.
fn admit(db: &Connection, key: &QueueKey) -> rusqlite::Result<Option<QueueId>> {
    let mut count =
        db.prepare_cached("SELECT count(*) < ?1 AND total(end_node = ?2) < ?1 / 4 FROM queues")?;
    let has_room = find(db, key)?.is_some()
        || count.query_row((MOST_QUEUES, key.end.as_str()), |row| row.get(0))?;
    has_room.then(|| find_or_add(db, key)).transpose()
}

pub(super) fn find_or_add(db: &Connection, key: &QueueKey) -> rusqlite::Result<QueueId> {
    match find(db, key)? {
        Some((queue, _)) => Ok(queue),
        None => db
            .prepare_cached(
                "INSERT INTO queues (destination, origin, end_node, is_report) VALUES (?, ?, ?, ?)",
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
