//! A node's incoming connections: how many there are, and how to wake them all.

use std::{net::IpAddr, sync::Arc, task::Waker};

use parking_lot::Mutex;
use slab::Slab;

use super::Node;

#[derive(Default)]
pub(super) struct ConnectionRegistry(Mutex<Slots>);

#[derive(Default)]
struct Slots {
    taken: Slab<Option<Waker>>,
    ever_taken: u64,
}

impl ConnectionRegistry {
    /// Has every connection look at the node's state again.
    pub(super) fn wake_all(&self) {
        let wakers: Vec<_> =
            self.0.lock().taken.iter().filter_map(|(_, permit)| permit.clone()).collect();
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// One connection's place under the `connections` limit, free again when this is dropped.
pub(super) struct ConnectionPermit {
    pub(super) node: Arc<Node>,
    /// Lower for older connections.
    pub(super) serial: u64,
    pub(super) from: Option<IpAddr>,
    key: usize,
}

impl ConnectionPermit {
    pub(super) fn claim(node: &Arc<Node>, limit: usize, from: Option<IpAddr>) -> Option<Self> {
        let mut permits = node.registry.0.lock();
        (permits.taken.len() < limit).then(|| {
            permits.ever_taken += 1;
            Self {
                node: node.clone(),
                serial: permits.ever_taken,
                from,
                key: permits.taken.insert(None),
            }
        })
    }

    /// Once is enough, because a task keeps one waker for life.
    pub(super) fn set_waker(&self, waker: Waker) {
        self.node.registry.0.lock().taken[self.key] = Some(waker);
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.node.registry.0.lock().taken.remove(self.key);
    }
}
