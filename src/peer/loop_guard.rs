//! Stops a loop through a peer that does not know `VIA`.
//!
//! Such a peer drops the list of nodes, so each turn of the loop looks like a new sender. What
//! gives it away is that offers for one destination pile up, and none of them is answered.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};

use crate::protocol::{Code, Reply};

/// Counts the unanswered offers to one peer, by destination.
#[derive(Default)]
pub(super) struct LoopGuard {
    /// `None` until the peer has answered a `VIA`.
    peer_hides_loops: Mutex<Option<bool>>,
    /// The value is the count, and its watchers are told only when it falls.
    pending: Mutex<HashMap<Box<str>, watch::Sender<usize>>>,
}

/// One unanswered offer.
pub(super) struct PendingOffer<'a> {
    guard: &'a LoopGuard,
    destination: &'a str,
}

impl LoopGuard {
    pub(super) fn set_peer_hides_loops(&self, hides: bool) {
        *self.peer_hides_loops.lock() = Some(hides);
    }

    /// Counts an offer. With `most` unanswered already, one of them must be answered within
    /// `wait`, or the error is this one's refusal. That is a 400, which ends the old session,
    /// because a peer that is only stuck looks just the same.
    pub(super) async fn enter<'a>(
        &'a self,
        destination: &'a str,
        most: usize,
        wait: Duration,
    ) -> Result<Option<PendingOffer<'a>>, Reply> {
        let hides_loops = *self.peer_hides_loops.lock();
        if hides_loops == Some(false) {
            return Ok(None);
        }
        let answers = (self.pending.lock().get(destination))
            .filter(|count| hides_loops.is_some() && *count.borrow() >= most)
            .map(watch::Sender::subscribe);
        if let Some(mut answers) = answers
            && timeout(wait, answers.changed()).await.is_err()
        {
            return Err(Reply::from(Code::Unreachable).because(format_args!(
                "likely a loop: {most} sessions for it are unanswered at a peer that does not know VIA"
            )));
        }
        self.pending.lock().entry(destination.into()).or_default().send_if_modified(|count| {
            *count += 1;
            false
        });
        Ok(Some(PendingOffer { guard: self, destination }))
    }
}

impl Drop for PendingOffer<'_> {
    fn drop(&mut self) {
        let mut pending = self.guard.pending.lock();
        let Some(count) = pending.get(self.destination) else { return };
        count.send_modify(|count| *count -= 1);
        if *count.borrow() == 0 {
            pending.remove(self.destination);
        }
    }
}
