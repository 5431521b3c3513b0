//! The record of the ids that have ended at this node.

use std::{cmp::Ordering, collections::HashSet, fmt, sync::Arc};

use blake3::Hash;
use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension};
use tokio::{sync::Notify, time::timeout};

use super::{Store, error::StoreError, publishing::staged, record::verify};
use crate::{
    engine::{Memory, Moment},
    protocol::{Code, MessageKind, Origin, Reply, Timestamp},
};

/// Stands for one id of one origin at one destination. It displays in hexadecimal.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Key {
    /// This alone says which id it is.
    pub(super) digest: [u8; 16],
    /// Ids that follow one another share it. It keeps their rows together, where digests alone would
    /// have a commit write a page for each. It is 0 in the rows from format 1.
    pub(super) cluster: u32,
}

impl Key {
    pub(crate) fn new(origin: &Origin, destination: &str, id: &[u8]) -> Self {
        // Neither of the first two can hold a line end.
        let mut hasher = blake3::Hasher::new();
        hasher.update(format!("{origin}\n{destination}\n").as_bytes());
        let (stem, rest) = id.split_at(stem_length(id));
        let (mut cluster, mut digest) = ([0; 4], [0; 16]);
        hasher.update(stem).finalize_xof().fill(&mut cluster);
        hasher.update(rest).finalize_xof().fill(&mut digest);
        Self { digest, cluster: u32::from_le_bytes(cluster).max(1) }
    }

    /// Stands for a whole queue of `origin`. No id has a zero byte.
    pub(crate) fn of_queue(origin: &Origin, destination: &str, kind: MessageKind) -> Self {
        Self::new(origin, destination, &[0, kind as u8])
    }

    /// Stands for one attempt at this id. No origin is empty, so it is the key of no message.
    pub(crate) fn of_attempt(self, attempt: i64) -> Self {
        let mut digest = [0; 16];
        let text = format!("\n{self}\n{attempt}");
        blake3::Hasher::new().update(text.as_bytes()).finalize_xof().fill(&mut digest);
        Self { digest, ..self }
    }

    pub(super) fn parse(hexadecimal: &str) -> Option<Self> {
        let digest = u128::from_str_radix(hexadecimal, 16).ok()?.to_be_bytes();
        Some(Self { digest, cluster: 0 })
    }
}

/// How much of an id its neighbours share: the time in a UUID, or else all but a counter's last
/// digits. A lookup depends on it, so it is part of the format.
fn stem_length(id: &[u8]) -> usize {
    let is_uuid = id.len() == 36 && id[8] == b'-' && id[13] == b'-';
    if is_uuid { 11 } else { id.len().saturating_sub(2) }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl Eq for Key {}

impl std::hash::Hash for Key {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.digest.hash(state);
    }
}

impl Ord for Key {
    fn cmp(&self, other: &Self) -> Ordering {
        self.digest.cmp(&other.digest)
    }
}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.digest))
    }
}

/// The keys whose messages are being delivered just now.
#[derive(Default)]
pub(super) struct Claims {
    taken: Mutex<HashSet<Key>>,
    released: Notify,
}

/// Keeps other copies of some messages waiting, until it is dropped.
pub(crate) struct Claim(Arc<Claims>, Vec<Key>);

impl Drop for Claim {
    fn drop(&mut self) {
        let mut taken = self.0.taken.lock();
        self.1.iter().for_each(|key| _ = taken.remove(key));
        self.0.released.notify_waiters();
    }
}

impl Store {
    /// Takes all the keys or none, so that two sessions cannot wait for each other.
    pub(crate) async fn claim(&self, keys: Vec<Key>) -> Result<Claim, Reply> {
        let claims = &self.claims;
        let claiming = async {
            loop {
                let released = claims.released.notified();
                {
                    let mut taken = claims.taken.lock();
                    if keys.iter().all(|key| !taken.contains(key)) {
                        taken.extend(&keys);
                        return Claim(claims.clone(), keys);
                    }
                }
                released.await;
            }
        };
        timeout(self.limits().delivery_timeout / 2, claiming).await.map_err(|_| {
            Reply::from(Code::Unconfirmed).because("another copy is still being delivered")
        })
    }

    /// A file that is still staged gets its name first, since only then is it delivered.
    pub(crate) async fn recall(self: &Arc<Self>, key: Key, hash: Hash) -> Result<Memory, Reply> {
        self.recover().await.map_err(|error| error.refusal())?;
        let claim = self.claim(vec![key]).await?;
        let found = self.transact(move |db| Ok((recall(db, key, hash)?, staged(db, key)?)));
        let (memory, staged) = found.await.map_err(|error| error.refusal())?;
        if let (Memory::Delivered, Some(staged)) = (memory, staged)
            && let Some((_, refusal)) = self.publish(vec![staged], Arc::new(claim)).await?.pop()
        {
            return Err(refusal);
        }
        Ok(memory)
    }

    /// For messages whose delivery is nothing but this. Gives the outcomes up to the first refusal.
    pub(crate) async fn note_delivered(&self, ids: Vec<(Key, Hash)>) -> Vec<Result<(), Reply>> {
        let count = ids.len();
        let noted = self.promise(move |db, now| {
            let mut outcomes = Vec::with_capacity(count);
            for (key, hash) in ids {
                match recall(db, key, hash)?.outcome() {
                    None => outcomes.push(Ok(remember(db, key, hash, true, now)?)),
                    Some(outcome) => outcomes.push(outcome),
                }
                if outcomes.last().is_some_and(Result::is_err) {
                    break;
                }
            }
            Ok(outcomes)
        });
        noted.await.unwrap_or_else(|error| vec![Err(error.after_commit()); count])
    }

    /// Notes that an application is about to get the message, unless its id is known.
    pub(crate) async fn note_start(&self, key: Key, hash: Hash) -> Result<Memory, StoreError> {
        self.promise(move |db, now| {
            let memory = recall(db, key, hash)?;
            if memory == Memory::Nothing {
                remember(db, key, hash, false, now)?;
            }
            Ok(memory)
        })
        .await
    }

    /// Forgets the id of a message that was refused for good, and remembers that `attempt` instead.
    pub(crate) async fn note_refusal(
        &self,
        key: Key,
        attempt: Key,
        hash: Hash,
    ) -> Result<(), StoreError> {
        self.transact_at(move |db, now| {
            forget_one(db, key)?;
            forget_one(db, attempt)?;
            remember(db, attempt, hash, true, now)
        })
        .await
    }

    /// For a key that the caller has claimed, and that no inbox has.
    pub(crate) async fn memory_of(&self, key: Key, hash: Hash) -> Result<Memory, StoreError> {
        self.transact(move |db| recall(db, key, hash)).await
    }

    /// An id whose message has failed is forgotten, so that it may be tried again.
    pub(crate) async fn note_outcome(
        &self,
        key: Key,
        is_delivered: bool,
    ) -> Result<(), StoreError> {
        self.transact(move |db| {
            if !is_delivered {
                return forget_one(db, key);
            }
            db.prepare_cached("UPDATE ids SET is_delivered = 1 WHERE cluster = ? AND key = ?")?
                .execute((key.cluster, key.digest))?;
            Ok(())
        })
        .await
    }
}

pub(super) fn recall(db: &Connection, key: Key, hash: Hash) -> rusqlite::Result<Memory> {
    let mut query = db.prepare_cached(
        "SELECT * FROM ids WHERE cluster = ?1 AND key = ?2
         UNION ALL SELECT * FROM ids WHERE cluster = 0 AND key = ?2",
    )?;
    let found = query.query_row((key.cluster, key.digest), |row| {
        verify(row)?;
        Ok((hash == row.get::<_, [u8; 32]>("hash")?, row.get("is_delivered")?))
    });
    Ok(match found.optional()? {
        None => Memory::Nothing,
        Some((false, _)) => Memory::OtherContent,
        Some((true, true)) => Memory::Delivered,
        Some((true, false)) => Memory::Started,
    })
}

pub(super) fn remember(
    db: &Connection,
    key: Key,
    hash: Hash,
    is_delivered: bool,
    now: Moment,
) -> rusqlite::Result<()> {
    let mut insert = db.prepare_cached("INSERT INTO ids VALUES (?, ?, ?, ?, ?)")?;
    insert.execute((key.cluster, key.digest, hash.as_bytes(), is_delivered, now.running)).map(drop)
}

pub(super) fn forget_one(db: &Connection, key: Key) -> rusqlite::Result<()> {
    db.prepare_cached("DELETE FROM ids WHERE cluster IN (?, 0) AND key = ?")?
        .execute((key.cluster, key.digest))?;
    Ok(())
}

/// Forgets at most `most` of the ids that were noted `before`, and gives their number.
pub(super) fn forget(db: &Connection, before: Timestamp, most: i64) -> rusqlite::Result<usize> {
    db.prepare_cached(
        "DELETE FROM ids WHERE (cluster, key) IN
         (SELECT cluster, key FROM ids WHERE noted < ? AND key NOT IN (SELECT key FROM staged) LIMIT ?)",
    )?
    .execute((before, most))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::new_id;

    fn key(id: &str) -> Key {
        Key::new(&Origin::parse("A").unwrap(), "B", id.as_bytes())
    }

    #[test]
    fn ids_that_follow_one_another_share_a_cluster() {
        let clusters =
            |ids: Vec<String>| ids.iter().map(|id| key(id).cluster).collect::<HashSet<_>>();
        assert_eq!(clusters((1000..2000).map(|line| format!("job/{line}")).collect()).len(), 10);
        assert!(clusters((0..1000).map(|_| new_id()).collect()).len() < 100);
    }

    #[test]
    fn the_digest_is_that_of_format_1() {
        assert_eq!(key("job/1234").digest, blake3::hash(b"A\nB\njob/1234").as_bytes()[..16]);
    }
}
