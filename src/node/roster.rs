//! A node's incoming connections: how many there are, and how to wake them all.

use std::{net::IpAddr, sync::Arc, task::Waker};

use parking_lot::Mutex;
use slab::Slab;

use super::Node;

#[derive(Default)]
pub(super) struct Roster(Mutex<Seats>);

#[derive(Default)]
struct Seats {
    taken: Slab<Option<Waker>>,
    ever_taken: u64,
}

impl Roster {
    /// Has every connection look at the node's state again.
    pub(super) fn wake_all(&self) {
        let wakers: Vec<_> =
            self.0.lock().taken.iter().filter_map(|(_, seat)| seat.clone()).collect();
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// One connection's place under the `connections` limit, free again when this is dropped.
pub(super) struct Seat {
    pub(super) node: Arc<Node>,
    /// Lower for older connections.
    pub(super) serial: u64,
    pub(super) from: Option<IpAddr>,
    key: usize,
}

impl Seat {
    pub(super) fn claim(node: &Arc<Node>, limit: usize, from: Option<IpAddr>) -> Option<Self> {
        let mut seats = node.roster.0.lock();
        (seats.taken.len() < limit).then(|| {
            seats.ever_taken += 1;
            Self {
                node: node.clone(),
                serial: seats.ever_taken,
                from,
                key: seats.taken.insert(None),
            }
        })
    }

    /// Once is enough, because a task keeps one waker for life.
    pub(super) fn set_waker(&self, waker: Waker) {
        self.node.roster.0.lock().taken[self.key] = Some(waker);
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.node.roster.0.lock().taken.remove(self.key);
    }
}
