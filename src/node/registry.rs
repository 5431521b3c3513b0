//! A node's incoming connections: how many there are, and how to wake them all.

use std::{sync::Arc, task::Waker};

use parking_lot::Mutex;
use slab::Slab;

#[derive(Default)]
pub(super) struct ConnectionRegistry(Mutex<Slots>);

#[derive(Default)]
struct Slots {
    taken: Slab<Option<Waker>>,
    ever_taken: u64,
}

impl ConnectionRegistry {
    /// `None` if `limit` permits are out.
    pub(super) fn claim(self: &Arc<Self>, limit: usize) -> Option<ConnectionPermit> {
        let mut slots = self.0.lock();
        (slots.taken.len() < limit).then(|| {
            slots.ever_taken += 1;
            let key = slots.taken.insert(None);
            ConnectionPermit { registry: self.clone(), serial: slots.ever_taken, key }
        })
    }

    /// Has every connection look at the node's state again.
    pub(super) fn wake_all(&self) {
        let wakers: Vec<_> =
            self.0.lock().taken.iter().filter_map(|(_, waker)| waker.clone()).collect();
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// One connection's place under the `connections` limit, free again when this is dropped.
pub(super) struct ConnectionPermit {
    registry: Arc<ConnectionRegistry>,
    /// Lower for older connections.
    pub(super) serial: u64,
    key: usize,
}

impl ConnectionPermit {
    /// Once is enough, because a task keeps one waker for life.
    pub(super) fn set_waker(&self, waker: Waker) {
        self.registry.0.lock().taken[self.key] = Some(waker);
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.registry.0.lock().taken.remove(self.key);
    }
}
