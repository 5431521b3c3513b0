//! The record of the ids that have ended at this node.

use std::{collections::HashSet, fmt, sync::Arc};

use blake3::Hash;
use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension};
use tokio::{sync::Notify, time::timeout};

use super::{Store, error::StoreError, publishing::staged, record::verify};
use crate::{
    engine::{Memory, Moment},
    protocol::{Code, Origin, Reply, Timestamp},
};

/// Stands for one id of one origin at one destination. It displays in hexadecimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key(pub(super) [u8; 16]);

impl Key {
    pub(crate) fn new(origin: &Origin, destination: &str, id: &[u8]) -> Self {
        // Neither of the first two can hold a line end.
        let (mut hasher, mut key) = (blake3::Hasher::new(), [0; 16]);
        hasher.update(format!("{origin}\n{destination}\n").as_bytes()).update(id);
        hasher.finalize_xof().fill(&mut key);
        Self(key)
    }

    pub(super) fn parse(hexadecimal: &str) -> Option<Self> {
        u128::from_str_radix(hexadecimal, 16).ok().map(|key| Self(key.to_be_bytes()))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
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

    /// An id whose message has failed is forgotten, so that it may be tried again.
    pub(crate) async fn note_outcome(
        &self,
        key: Key,
        is_delivered: bool,
    ) -> Result<(), StoreError> {
        let statement = match is_delivered {
            true => "UPDATE ids SET is_delivered = 1 WHERE key = ?",
            false => "DELETE FROM ids WHERE key = ?",
        };
        self.transact(move |db| db.prepare_cached(statement)?.execute([key.0]).map(drop)).await
    }
}

pub(super) fn recall(db: &Connection, key: Key, hash: Hash) -> rusqlite::Result<Memory> {
    let mut query = db.prepare_cached("SELECT * FROM ids WHERE key = ?")?;
    let found = query.query_row([key.0], |row| {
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
    let mut insert = db.prepare_cached("INSERT INTO ids VALUES (?, ?, ?, ?)")?;
    insert.execute((key.0, hash.as_bytes(), is_delivered, now.running)).map(drop)
}

/// Forgets at most `most` of the ids that were noted `before`, and gives their number.
pub(super) fn forget(db: &Connection, before: Timestamp, most: i64) -> rusqlite::Result<usize> {
    db.prepare_cached(
        "DELETE FROM ids WHERE key IN
         (SELECT key FROM ids WHERE noted < ? AND key NOT IN (SELECT key FROM staged) LIMIT ?)",
    )?
    .execute((before, most))
}
