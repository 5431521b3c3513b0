//! What a destination's receipt does to the messages that their origin has kept.

use std::sync::Arc;

use rusqlite::OptionalExtension;

use super::{
    Store,
    correspondents::count_confirmed,
    error::StoreError,
    queue::{QueueKey, find},
    reports::{note_handed_on, pair_of},
};
use crate::{
    engine::is_refused_before,
    protocol::{Fate, Finding, MessageKind, Timestamp},
    text::printable,
};

impl Store {
    /// Follows the `findings` on messages of the queue `key`, and gives those that were news.
    pub(crate) async fn settle(
        self: &Arc<Self>,
        key: QueueKey,
        findings: Vec<Finding>,
    ) -> Result<Vec<Finding>, StoreError> {
        let mut news = Vec::new();
        for some in findings.chunks(self.rows_in_a_drop()) {
            let (store, key, some) = (self.clone(), key.clone(), some.to_vec());
            let settled = self.transact_at(move |db, now| {
                let (mut news, mut files) = (Vec::new(), Vec::new());
                let Some(queue) = find(db, &key)?.map(|found| found.queue) else {
                    return Ok((news, files));
                };
                // One that has expired here may still be confirmed.
                let mut query = db.prepare_cached(
                    "SELECT file, expires, state = 0 FROM messages
                     WHERE seq = ? AND queue = ? AND state < 2 AND id = ? AND hash = ?",
                )?;
                let mut delete = db.prepare_cached("DELETE FROM messages WHERE seq = ?")?;
                for finding in some {
                    let seq = finding.attempt;
                    let found = query.query_row((seq, queue, &finding.id, finding.hash), |row| {
                        <(Option<String>, Timestamp, bool)>::try_from(row)
                    });
                    let Some((file, expires, is_waiting)) = found.optional()? else { continue };
                    match &finding.fate {
                        Fate::Delivered => {
                            delete.execute([seq])?;
                            files.extend(file);
                            if key.kind == MessageKind::Call {
                                let until = expires.max(now.elapsed);
                                note_handed_on(db, pair_of(&key), &finding.id, until)?;
                            }
                        }
                        // If its time is not over here, the receipt has set the shared clock.
                        Fate::Expired => {}
                        Fate::Refused(verdict) if is_waiting => {
                            store.set_aside(db, seq, &printable(verdict.as_bytes(), 500))?;
                        }
                        Fate::Refused(verdict) if is_refused_before(verdict) => continue,
                        Fate::Refused(verdict) => {
                            db.prepare_cached("UPDATE messages SET verdict = ? WHERE seq = ?")?
                                .execute((printable(verdict.as_bytes(), 500), seq))?;
                        }
                    }
                    news.push(finding);
                }
                if !key.kind.is_hidden() {
                    let delivered = news.iter().filter(|finding| finding.fate == Fate::Delivered);
                    count_confirmed(db, &key.end, delivered.count())?;
                }
                if !news.is_empty() {
                    store.watchers.wake(queue);
                }
                Ok((news, files))
            });
            let (more, files) = settled.await?;
            news.extend(more);
            self.remove_bodies(files).await;
            self.changed.notify_one();
        }
        Ok(news)
    }
}
