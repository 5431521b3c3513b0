//! The messages that had expired when their envelope came, and that must not follow later ones.
//!
//! An origin whose clock is behind still offers such a message. It is taken until a later one is.

use blake3::Hash;
use rusqlite::{Connection, OptionalExtension};

use super::{
    Store,
    error::StoreError,
    ids::{Key, recall},
    record::verify,
};
use crate::{
    engine::{Memory, earliest_overtaken},
    protocol::{Item, Manifest, Timestamp},
};

/// Any more are not noted, so that no member can fill the disk with them.
const MOST_LAPSED: i64 = 100_000;

/// One attempt at a message that an envelope may have carried.
pub(crate) struct Attempt {
    pub(crate) key: Key,
    pub(crate) number: i64,
    pub(crate) hash: Hash,
}

impl Store {
    /// Comes before the live messages of an envelope are delivered.
    pub(crate) async fn note_lapses(
        &self,
        manifest: &Manifest,
        is_live: impl Fn(&Item) -> bool,
    ) -> Result<(), StoreError> {
        let Manifest { origin, destination, kind, items, .. } = manifest;
        let queue = Key::of_queue(origin, destination, *kind).digest;
        let key_of = |item: &Item| Key::new(origin, destination, &item.id).of_attempt(item.attempt);
        let (live, lapsed): (Vec<_>, Vec<_>) = items.iter().partition(|item| is_live(item));
        for some in lapsed.chunks(self.reserve.step() as usize) {
            let rows: Vec<_> =
                some.iter().map(|item| (key_of(item), item.attempt, item.expires)).collect();
            let noted = self.promise(move |db, now| {
                let mut count = db.prepare_cached("SELECT count(*) FROM lapsed")?;
                if count.query_row((), |row| row.get::<_, i64>(0))? >= MOST_LAPSED {
                    return Ok(());
                }
                let mut insert = db.prepare_cached(
                    "INSERT INTO lapsed VALUES (?1, ?2, ?3, ?4, ?5, FALSE)
                     ON CONFLICT DO UPDATE SET expires = ?4, noted = ?5 WHERE expires < ?4",
                )?;
                for (key, attempt, expires) in rows {
                    insert.execute((key.digest, queue, attempt, expires, now.running))?;
                }
                Ok(())
            });
            noted.await?;
        }

        let Some(last_live) = live.last().map(|item| item.attempt) else { return Ok(()) };
        let live: Vec<_> = live.into_iter().map(key_of).collect();
        let earliest = earliest_overtaken(manifest, self.limits().hold);
        self.transact(move |db| {
            if is_empty(db)? {
                return Ok(());
            }
            let mut revive =
                db.prepare_cached("DELETE FROM lapsed WHERE key = ? AND NOT is_overtaken")?;
            for key in live {
                revive.execute([key.digest])?;
            }
            db.prepare_cached(
                "UPDATE lapsed SET is_overtaken = TRUE
                 WHERE queue = ? AND attempt < ? AND NOT is_overtaken AND expires > ?",
            )?
            .execute((queue, last_live, earliest))?;
            Ok(())
        })
        .await
    }

    /// The place of the first of `attempts` that would be delivered after a later message.
    pub(crate) async fn first_overtaken(
        &self,
        attempts: Vec<(usize, Attempt)>,
    ) -> Result<Option<usize>, StoreError> {
        self.transact(move |db| {
            if is_empty(db)? {
                return Ok(None);
            }
            let mut query = db.prepare_cached("SELECT * FROM lapsed WHERE key = ?")?;
            for (place, Attempt { key, number, hash }) in attempts {
                let is_overtaken = query.query_row([key.of_attempt(number).digest], |row| {
                    verify(row)?;
                    row.get("is_overtaken")
                });
                if is_overtaken.optional()? == Some(true)
                    && recall(db, key, hash)? == Memory::Nothing
                {
                    return Ok(Some(place));
                }
            }
            Ok(None)
        })
        .await
    }
}

/// It nearly always is, which spares a lookup for each message.
fn is_empty(db: &Connection) -> rusqlite::Result<bool> {
    Ok(!db.prepare_cached("SELECT 1 FROM lapsed")?.exists(())?)
}

/// Forgets at most `most` of those that were noted `before`, and gives their number.
pub(super) fn forget_lapses(
    db: &Connection,
    before: Timestamp,
    most: i64,
) -> rusqlite::Result<usize> {
    db.prepare_cached(
        "DELETE FROM lapsed WHERE rowid IN (SELECT rowid FROM lapsed WHERE noted < ? LIMIT ?)",
    )?
    .execute((before, most))
}

#[cfg(test)]
mod tests {
    use std::{sync::Arc, time::Duration};

    use super::*;
    use crate::{network::Limits, protocol::Name, seal::envelope::tests::manifest_for, store::Os};

    const HOLD: Timestamp = 1000;

    /// Notes envelopes, each with its time and the attempts and expiries of its messages, and gives
    /// the attempts that are then refused. The destination's clock shows 5,000.
    async fn overtaken_after(envelopes: &[(Timestamp, &[(i64, Timestamp)])]) -> Vec<i64> {
        let folder = tempfile::tempdir().unwrap();
        let limits = Limits { hold: Duration::from_millis(HOLD as u64), ..Limits::default() };
        let (path, node) = (folder.path().join("store"), Name::parse(b"B").unwrap());
        let store = Store::open(Arc::new(Os), path, node, limits.into(), Vec::new()).await.unwrap();
        let model = manifest_for(b"");
        let item = |&(attempt, expires): &(i64, Timestamp)| Item {
            attempt,
            expires,
            id: attempt.to_string().into(),
            ..model.items[0].clone()
        };
        for &(time, items) in envelopes {
            let manifest =
                Manifest { time, items: items.iter().map(item).collect(), ..model.clone() };
            store.note_lapses(&manifest, |item| item.expires > 5000).await.unwrap();
        }
        let mut overtaken = Vec::new();
        for number in 1..=3 {
            let key = Key::new(&model.origin, &model.destination, number.to_string().as_bytes());
            let attempt = Attempt { key, number, hash: blake3::hash(b"") };
            if store.first_overtaken(vec![(0, attempt)]).await.unwrap().is_some() {
                overtaken.push(number);
            }
        }
        overtaken
    }

    #[tokio::test]
    async fn an_expired_message_is_refused_only_once_a_later_one_has_gone_ahead() {
        assert_eq!(overtaken_after(&[(3900, &[(1, 4900), (2, 4900)])]).await, [0; 0]);
        assert_eq!(overtaken_after(&[(3900, &[(1, 4900)]), (4100, &[(2, 5100)])]).await, [1]);
        assert_eq!(overtaken_after(&[(4100, &[(1, 4900), (2, 5100), (3, 4900)])]).await, [1]);
    }

    #[tokio::test]
    async fn one_that_is_sealed_again_by_a_better_clock_is_taken() {
        let again: &[_] = &[(1, 5800), (2, 5900)];
        assert_eq!(overtaken_after(&[(3900, &[(1, 4900)]), (4900, again)]).await, [0; 0]);
        // Even if a relay withholds it: its first copy says nothing of today's clock.
        assert_eq!(overtaken_after(&[(0, &[(1, HOLD)]), (4900, &[(2, 5900)])]).await, [0; 0]);
    }
}
