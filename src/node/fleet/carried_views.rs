//! The views of members that are off. Each waits in the owner's store, and travels as an envelope.

use super::{owner::Office, talk::Refusal};
use crate::{
    protocol::{Fate, Finding, MessageKind, Name, Port},
    store::QueueKey,
    telemetry::Topic,
    text::printable,
};

impl Office {
    fn view_queue(&self, name: &Name) -> QueueKey {
        QueueKey::between(&self.own.name, name, MessageKind::View)
    }

    /// Queues the newest view of `name` in place of any older one, unless it needs none. Its id is
    /// its digest. After a failure, the courier's next try does it.
    pub(super) async fn queue_view(&self, name: &Name) {
        let (plan, config) = (self.plan(), self.node.config());
        let (Some(store), Some(key), Some(digest)) =
            (&config.store, plan.key_of(name), plan.digest(name))
        else {
            return;
        };
        let is_needed = {
            let ledger = self.ledger.borrow();
            let has_it = ledger.entry(&plan, name).is_some_and(|entry| {
                [&entry.runs, &entry.welcomed_with]
                    .iter()
                    .any(|known| known.as_deref() == Some(digest))
            });
            ledger.has_merged && !has_it && ledger.refusal(&plan, name).is_none()
        };
        let queue = self.view_queue(name);
        if !is_needed || !matches!(store.waiting_hash(queue.clone(), digest.into()).await, Ok(None))
        {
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
        if let Err(refusal) = store.enqueue_own(queue, digest.into(), view.into()).await {
            let event = format!("cannot queue the view of {name}: {refusal}");
            self.node.context.log.warn(Topic::Store, Port::LOCAL, event);
        }
    }

    pub(super) async fn has_queued_view(&self, name: &Name) -> bool {
        let Some(store) = self.node.config().store.clone() else { return false };
        store.has_waiting(self.view_queue(name)).await.unwrap_or(true)
    }

    /// One that stays is only refused as an old one.
    pub(super) async fn drop_queued_view(&self, name: &Name) {
        if let Some(store) = self.node.config().store.clone() {
            _ = store.drop_queue(self.view_queue(name)).await;
        }
    }

    pub(super) fn note_view_receipt(&self, name: &Name, Finding { id, fate, .. }: Finding) {
        let Some(key) = self.plan().key_of(name) else { return };
        let digest = printable(&id, 64);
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
