//! The views of members that are off. Each waits in the owner's store, and travels as an envelope.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{former::has_link, owner::Office, talk::Refusal};
use crate::{
    protocol::{Fate, Finding, Name, Port},
    store::{Claim, ViewId},
    telemetry::Topic,
    text::printable,
};

/// If no relay has taken a view for so long, none is likely to.
const FOR_A_CARRIER: Duration = Duration::from_secs(3);

impl Office {
    /// Queues the newest view of `name` in place of any older one, unless it needs none. After a
    /// failure, the courier's next try does it.
    pub(super) async fn queue_view(&self, name: &Name) {
        let (plan, config) = (self.plan(), self.node.config());
        let (Some(store), Some(key), Some(digest)) =
            (&config.store, plan.key_of(name), plan.digest(name))
        else {
            return;
        };
        let Some(_claim) = self.claim_view_queue(name).await else { return };
        let is_needed = {
            let ledger = self.ledger.borrow();
            let has_it = ledger.entry(&plan, name).is_some_and(|entry| {
                [&entry.runs, &entry.welcomed_with]
                    .iter()
                    .any(|known| known.as_deref() == Some(digest))
            });
            ledger.has_merged && !has_it && ledger.refusal(&plan, name).is_none()
        };
        if !is_needed {
            return;
        }
        let Ok(waiting) = store.waiting_view(name).await else { return };
        if waiting.is_some_and(|view| view.id.digest == digest) {
            return;
        }
        // From here on it may run this view or an earlier one, until it says which.
        self.note(key, |entry| {
            entry.state = None;
            entry.runs = None;
            entry.welcomed_with = None;
        });
        self.drop_queued_view(name).await;
        let view = plan.signed_view(name, &self.own.key);
        let id = ViewId { number: plan.members.serial, digest: digest.into() };
        let queue = store.view_queue(name);
        if let Err(refusal) = store.enqueue_own(queue, id.to_bytes(), view.into()).await {
            let event = format!("cannot queue the view of {name}: {refusal}");
            self.node.context.log.warn(Topic::Store, Port::LOCAL, event);
        }
    }

    pub(super) async fn claim_view_queue(&self, name: &Name) -> Option<Claim> {
        self.node.config().store.clone()?.claim_view_queue(name).await.ok()
    }

    pub(super) async fn has_queued_view(&self, name: &Name) -> bool {
        let Some(store) = self.node.config().store.clone() else { return false };
        store.has_waiting(store.view_queue(name)).await.unwrap_or(true)
    }

    /// Waits for relays to take the views of those that are `off`, and gives those that are left.
    pub(super) async fn await_carriers(&self, off: &[Name], deadline: Instant) -> Vec<Name> {
        let Some(store) = self.node.config().store.clone() else { return off.to_vec() };
        let (mut left, mut last_news) = (off.to_vec(), Instant::now());
        loop {
            let count = left.len();
            for name in std::mem::take(&mut left) {
                // One that does not wait is not needed, unless the store has said why it has no room.
                if !store
                    .waiting_view(&name)
                    .await
                    .is_ok_and(|view| view.is_none_or(|it| it.is_carried))
                {
                    left.push(name);
                }
            }
            let now = Instant::now();
            if left.len() < count {
                last_news = now;
            }
            let has_link = has_link(&self.node, true);
            if left.is_empty() || !has_link || now > deadline.min(last_news + FOR_A_CARRIER) {
                return left;
            }
            sleep(Duration::from_millis(20)).await;
        }
    }

    /// One that stays is only refused as an old one.
    pub(super) async fn drop_queued_view(&self, name: &Name) {
        if let Some(store) = self.node.config().store.clone() {
            _ = store.drop_queue(store.view_queue(name)).await;
        }
    }

    pub(super) fn note_view_receipt(&self, name: &Name, Finding { id, fate, .. }: Finding) {
        let Some(key) = self.plan().key_of(name) else { return };
        let Some(ViewId { digest, .. }) = ViewId::parse(&id) else { return };
        match fate {
            Fate::Delivered => {
                tracing::info!(node = %self.own.name, "{name} runs the view that was carried to it");
                self.note(key, |entry| entry.runs = Some(digest));
            }
            Fate::Refused(why) => {
                let reason = printable(why.as_bytes(), 400);
                self.note(key, |entry| entry.refusal = Some(Refusal { digest, reason }));
            }
            Fate::Expired => {}
        }
    }
}
