//! Waking the task of one queue, when that queue has gained or lost messages.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::queue::QueueId;

#[derive(Default)]
pub(crate) struct Watchers(Mutex<HashMap<QueueId, Arc<Notify>>>);

/// One task's watch on one queue.
pub(crate) struct Watch {
    watchers: Arc<Watchers>,
    queue: QueueId,
    pub(crate) changed: Arc<Notify>,
}

impl Watchers {
    pub(crate) fn watch(self: &Arc<Self>, queue: QueueId) -> Watch {
        let changed = self.0.lock().entry(queue).or_default().clone();
        Watch { watchers: self.clone(), queue, changed }
    }

    /// It may be called before a commit, since the task's next transaction comes after that.
    pub(super) fn wake(&self, queue: QueueId) {
        if let Some(changed) = self.0.lock().get(&queue) {
            changed.notify_one();
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.watchers.0.lock().remove(&self.queue);
    }
}
