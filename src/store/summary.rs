//! Adding up what a store holds, for `status`, the map and the metrics.

use rusqlite::Connection;

use super::{Store, error::StoreError, queue::IS_SHOWN};
use crate::protocol::{FarSummary, MessageKind, QueueSummary, Timestamp};

impl Store {
    pub(crate) async fn summary(&self) -> Result<QueueSummary, StoreError> {
        let sums = self.transact(|db| {
            let mut query = db.prepare_cached(&format!(
                "SELECT total(waiting), total(undeliverable), total(reports), total(bytes), min((
                    SELECT since FROM messages WHERE queue = queues.queue AND state = 0 ORDER BY seq LIMIT 1
                 )), (
                    SELECT count(*) FROM messages WHERE state = 1 AND verdict GLOB 'damaged at *'
                 ) FROM queues WHERE {IS_SHOWN}",
            ))?;
            let sums = query.query_row((), |row| <(f64, f64, f64, f64, Option<Timestamp>, u32)>::try_from(row))?;
            Ok((sums, far_summary(db)?))
        });
        let ((waiting, undeliverable, reports, bytes, oldest, damaged), far) = sums.await?;
        self.parts.set_queued(bytes as u64);
        let summary = QueueSummary {
            waiting: waiting as u64,
            undeliverable: undeliverable as u64,
            reports: (reports as u64).saturating_sub(far.map_or(0, |far| far.answers)),
            bytes: bytes as u64 + self.parts.kept_bytes(),
            age: oldest.map_or(0, |since| (self.now().saturating_sub(since).max(0) / 1000) as u64),
            far,
        };
        let mut condition = self.condition.lock();
        condition.damaged_messages = damaged;
        condition.summary = Some(summary);
        Ok(summary)
    }

    /// What [`Self::summary`] last gave. A store that has opened has been counted.
    pub(crate) fn last_summary(&self) -> Option<QueueSummary> {
        self.condition.lock().summary
    }
}

pub(super) fn far_summary(db: &Connection) -> rusqlite::Result<Option<FarSummary>> {
    let mut query = db.prepare_cached(&format!(
        "SELECT total(min(waiting, (
            SELECT total(messages) FROM envelopes WHERE queue = queues.queue AND carrier NOT NULL
         ))), (SELECT sum(confirmed) FROM correspondents), total(reports * (kind = ?))
         FROM queues WHERE {IS_SHOWN}",
    ))?;
    let (carried, confirmed, answers) = query
        .query_row([MessageKind::Call as u8], |row| <(f64, Option<f64>, f64)>::try_from(row))?;
    Ok((confirmed.is_some() || answers > 0.0).then(|| FarSummary {
        carried: carried as u64,
        confirmed: confirmed.unwrap_or_default() as u64,
        answers: answers as u64,
    }))
}
