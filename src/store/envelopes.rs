//! The envelopes that a store has sealed for its own messages, and who carries each.

use std::{
    io::{self, Write},
    sync::Arc,
};

use rusqlite::{Connection, OptionalExtension, Row};

use super::{
    Store,
    content::{Digest, QueuedBody},
    database::FOR_EVER,
    error::StoreError,
    file_system::StoreFile,
    folder::BODIES,
    forwarding::{Head, Queued},
    record::verify,
};
use crate::protocol::{Name, PublicKey, Timestamp};

/// The envelope of the queue `?1` that has the message at `?2`, or else the next one.
const FROM_SEQ: &str =
    "SELECT * FROM envelopes WHERE queue = ?1 AND last_seq >= ?2 ORDER BY last_seq LIMIT 1";

/// Who carries the waiting message in a row of `messages`.
pub(super) const CARRIER: &str = "(
    SELECT iif(first_seq <= seq AND state = 0, carrier, NULL) FROM envelopes
    WHERE envelopes.queue = messages.queue AND last_seq >= seq ORDER BY last_seq LIMIT 1
)";

/// An envelope, as its origin keeps it until none of its messages waits any more.
pub(crate) struct SealedBatch {
    /// The place of its last message, by which it is known.
    pub(crate) last: i64,
    /// Of the message that expires last, by the store's clock.
    pub(crate) expires: Timestamp,
    pub(crate) carrier: Option<String>,
    pub(crate) body: QueuedBody,
}

/// What comes next in a queue.
pub(crate) enum Unsent {
    Sealed(SealedBatch),
    /// Messages in no envelope, up to the one at this place.
    Plain {
        before: i64,
    },
    Nothing,
}

impl Store {
    /// What follows the message at `seq`. An envelope for another key than the `recipient` is dropped.
    pub(crate) async fn unsent_after(
        self: &Arc<Self>,
        head: &Head,
        seq: i64,
        recipient: PublicKey,
    ) -> Result<Unsent, StoreError> {
        let (store, queue) = (self.clone(), head.queue);
        self.transact(move |db| {
            let mut next = db.prepare_cached(
                "SELECT seq FROM messages INDEXED BY messages_in_order
                 WHERE queue = ? AND state = 0 AND seq > ? ORDER BY seq LIMIT 1",
            )?;
            let Some(next) = next.query_row((queue, seq), |row| row.get::<_, i64>(0)).optional()?
            else {
                return Ok(Unsent::Nothing);
            };
            loop {
                let found = db.prepare_cached(FROM_SEQ)?.query_row((queue, next), |row| {
                    let batch = store.batch_in(row)?;
                    Ok((row.get("first_seq")?, PublicKey(row.get("recipient")?), batch))
                });
                match found.optional()? {
                    None => return Ok(Unsent::Plain { before: i64::MAX }),
                    Some((_, key, batch)) if key != recipient => {
                        store.discarded.lock().extend(drop_envelope(db, queue, batch.last)?);
                    }
                    Some((first, ..)) if first > next => {
                        return Ok(Unsent::Plain { before: first });
                    }
                    Some((.., batch)) => return Ok(Unsent::Sealed(batch)),
                }
            }
        })
        .await
    }

    fn batch_in(&self, row: &Row<'_>) -> rusqlite::Result<SealedBatch> {
        verify(row)?;
        Ok(SealedBatch {
            last: row.get("last_seq")?,
            expires: row.get("expires")?,
            carrier: row.get("carrier")?,
            body: QueuedBody::new(&self.folder, row.get("file")?, Digest::from_row(row)?),
        })
    }

    /// Keeps the envelope that `seal` writes for `messages`, of which there must be some. The inner
    /// error is that of `seal`.
    pub(crate) async fn keep_envelope(
        self: &Arc<Self>,
        head: &Head,
        messages: Vec<Queued>,
        recipient: PublicKey,
        seal: impl FnOnce(&[Queued], &mut dyn Write) -> io::Result<()> + Send + 'static,
    ) -> Result<io::Result<SealedBatch>, StoreError> {
        let (first, last) = (messages[0].seq, messages[messages.len() - 1].seq);
        let expires = messages.iter().map(|message| message.expires).max().unwrap_or_default();
        let (queue, count) = (head.queue, messages.len() as i64);
        let name = self.new_body_name();
        let (store, path) = (self.clone(), self.folder.join(BODIES).join(&name));
        let written = self.disk.run(FOR_EVER, move || {
            let file = store.folder.files.create(&path)?;
            let mut output = HashedFile { file, hasher: blake3::Hasher::new() };
            let sealed = seal(&messages, &mut output);
            Ok(sealed
                .map(|()| Digest { size: output.hasher.count(), hash: output.hasher.finalize() }))
        });
        let file = name.clone();
        let kept = match written.await? {
            Err(error) => Ok(Err(error)),
            Ok(digest @ Digest { size, hash }) => {
                let inserted = self.transact(move |db| {
                    let statement =
                        "INSERT INTO envelopes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, NULL)";
                    let (size, hash) = (size as i64, *hash.as_bytes());
                    let values =
                        (last, first, queue, count, recipient.0, expires, size, hash, file);
                    db.prepare_cached(statement)?.execute(values)
                });
                let body = QueuedBody::new(&self.folder, name.clone(), digest);
                inserted.await.map(|_| Ok(SealedBatch { last, expires, carrier: None, body }))
            }
        };
        if !matches!(kept, Ok(Ok(_))) {
            self.remove_bodies(vec![name]).await;
        }
        kept
    }

    /// Notes that `carrier` has the envelopes of the queue whose last messages are at `lasts`.
    pub(crate) async fn note_carried(
        &self,
        lasts: Vec<i64>,
        carrier: &Name,
    ) -> Result<(), StoreError> {
        let carrier = carrier.clone();
        let noted = self.transact(move |db| {
            let mut update =
                db.prepare_cached("UPDATE envelopes SET carrier = ? WHERE last_seq = ?")?;
            for last in lasts {
                update.execute((carrier.as_str(), last))?;
            }
            Ok(())
        });
        noted.await?;
        self.changed.notify_one();
        Ok(())
    }

    /// The place of the last message of the queue that is being carried.
    pub(crate) async fn last_carried(&self, head: &Head) -> Result<i64, StoreError> {
        let queue = head.queue;
        let query =
            "SELECT coalesce(max(last_seq), 0) FROM envelopes WHERE queue = ? AND carrier NOT NULL";
        self.transact(move |db| db.prepare_cached(query)?.query_row([queue], |row| row.get(0)))
            .await
    }

    /// The envelopes of the queue count as waiting here, until they are handed over again.
    pub(crate) async fn forget_carrier(&self, head: &Head) -> Result<(), StoreError> {
        let queue = head.queue;
        let statement = "UPDATE envelopes SET carrier = NULL WHERE queue = ? AND carrier NOT NULL";
        self.transact(move |db| db.prepare_cached(statement)?.execute([queue]).map(drop)).await
    }

    /// For one whose file is damaged. Its messages are sealed again.
    pub(crate) async fn drop_envelope(
        self: &Arc<Self>,
        head: &Head,
        last: i64,
    ) -> Result<(), StoreError> {
        let queue = head.queue;
        let file = self.transact(move |db| drop_envelope(db, queue, last)).await?;
        self.remove_bodies(file.into_iter().collect()).await;
        Ok(())
    }
}

/// Drops the envelope that has the message at `seq`, if one has, and gives its file.
pub(super) fn drop_envelope(
    db: &Connection,
    queue: i64,
    seq: i64,
) -> rusqlite::Result<Option<String>> {
    let statement = format!(
        "DELETE FROM envelopes WHERE last_seq = (SELECT last_seq FROM ({FROM_SEQ})) AND first_seq <= ?2 RETURNING *"
    );
    db.prepare_cached(&statement)?.query_row((queue, seq), file_in).optional()
}

/// Drops all the envelopes for the node `end`, and gives their files.
pub(super) fn drop_envelopes_for(db: &Connection, end: &Name) -> rusqlite::Result<Vec<String>> {
    let statement = "DELETE FROM envelopes WHERE queue IN (SELECT queue FROM queues WHERE end_node = ?) RETURNING *";
    db.prepare_cached(statement)?.query_map([end.as_str()], file_in)?.collect()
}

/// Drops at most `most` envelopes of which no message waits any more, and gives their files.
pub(super) fn drop_spent_envelopes(db: &Connection, most: i64) -> rusqlite::Result<Vec<String>> {
    db.prepare_cached(
        "DELETE FROM envelopes WHERE last_seq IN (
            SELECT last_seq FROM envelopes WHERE NOT EXISTS (
                SELECT 1 FROM messages INDEXED BY messages_in_order
                WHERE queue = envelopes.queue AND state = 0 AND seq BETWEEN first_seq AND last_seq
            ) LIMIT ?
         ) RETURNING *",
    )?
    .query_map([most], file_in)?
    .collect()
}

fn file_in(row: &Row<'_>) -> rusqlite::Result<String> {
    verify(row)?;
    row.get("file")
}

/// It needs no sync: one that a crash has damaged fails its hash, and is sealed again.
struct HashedFile {
    file: Box<dyn StoreFile>,
    hasher: blake3::Hasher,
}

impl Write for HashedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write_to_cache(self.hasher.count(), bytes)?;
        self.hasher.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
