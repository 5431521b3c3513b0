//! The unanswered offers to one peer, counted for its [`LoopGuard`].

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};

use super::link::Peer;
use crate::{engine::LoopGuard, network::Limits, protocol::Reply, telemetry::Topic};

#[derive(Default)]
pub(super) struct PendingOffers {
    pub(super) guard: Mutex<LoopGuard>,
    /// By destination. The watchers of a count are told only when it falls.
    counts: Mutex<HashMap<Box<str>, watch::Sender<usize>>>,
}

/// One unanswered offer.
pub(super) struct PendingOffer<'a> {
    all: &'a PendingOffers,
    destination: &'a str,
}

impl Peer {
    /// Counts an offer, unless the guard holds it back for longer than `wait`.
    pub(super) async fn count_offer<'a>(
        &'a self,
        destination: &'a str,
        limits: &Limits,
        wait: Duration,
    ) -> Result<Option<PendingOffer<'a>>, Reply> {
        let all = &self.pending;
        let guard = *all.guard.lock();
        if !guard.counts_offers() {
            return Ok(None);
        }
        let held = all.counts.lock().get(destination).and_then(|count| {
            let refusal = guard.holds_back(*count.borrow(), limits.hops, limits.connections)?;
            Some((refusal, count.subscribe()))
        });
        if let Some((refusal, mut answers)) = held
            && timeout(wait, answers.changed()).await.is_err()
        {
            self.node.log.warn(Topic::Loop, self.port, refusal.reason().unwrap_or_default());
            return Err(refusal);
        }
        all.counts.lock().entry(destination.into()).or_default().send_if_modified(|count| {
            *count += 1;
            false
        });
        Ok(Some(PendingOffer { all, destination }))
    }
}

impl Drop for PendingOffer<'_> {
    fn drop(&mut self) {
        let mut pending = self.all.counts.lock();
        let Some(count) = pending.get(self.destination) else { return };
        count.send_modify(|count| *count -= 1);
        if *count.borrow() == 0 {
            pending.remove(self.destination);
        }
    }
}
