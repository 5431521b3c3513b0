//! A node's incoming connections: how many there are, and how to wake them all.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Poll, Waker},
};

use parking_lot::Mutex;
use slab::Slab;

use crate::peer::MOST_SPARES;

#[derive(Default)]
pub(super) struct ConnectionRegistry(Mutex<Slots>);

#[derive(Default)]
struct Slots {
    taken: Slab<Option<Waker>>,
    ever_taken: u64,
    /// How many of `taken` are orphans.
    orphans: usize,
    being_screened: usize,
}

impl ConnectionRegistry {
    /// `None` if `limit` permits are out.
    pub(super) fn claim(self: &Arc<Self>, limit: usize) -> Option<ConnectionPermit> {
        let mut slots = self.0.lock();
        (slots.taken.len() - slots.orphans < limit).then(|| {
            slots.ever_taken += 1;
            let key = slots.taken.insert(None);
            ConnectionPermit {
                registry: self.clone(),
                serial: slots.ever_taken,
                key,
                is_orphan: false,
            }
        })
    }

    /// Counts a connection that has yet to show whether it needs a permit. As many may do so as
    /// there are permits, and more for the control connections and spares of a node's `ports`.
    pub(super) fn screen(self: &Arc<Self>, limit: usize, ports: usize) -> Option<Screening> {
        let mut slots = self.0.lock();
        let waiting = slots.being_screened;
        (waiting < limit.saturating_add(4 * ports + MOST_SPARES)).then(|| {
            slots.being_screened += 1;
            let had_room = slots.taken.len() - slots.orphans + waiting < limit;
            Screening { registry: self.clone(), had_room }
        })
    }

    /// Has every connection look at the node's state again.
    pub(super) fn wake_all(&self) {
        let wakers: Vec<_> =
            self.0.lock().taken.iter().filter_map(|(_, waker)| waker.clone()).collect();
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// A connection on a neighbour's port, before its first line.
pub(super) struct Screening {
    registry: Arc<ConnectionRegistry>,
    /// There was a permit for it, and for each that was being screened before it.
    pub(super) had_room: bool,
}

impl Drop for Screening {
    fn drop(&mut self) {
        self.registry.0.lock().being_screened -= 1;
    }
}

/// One connection's place under the `connections` limit, free again when this is dropped.
pub(super) struct ConnectionPermit {
    registry: Arc<ConnectionRegistry>,
    /// Lower for older connections.
    pub(super) serial: u64,
    key: usize,
    is_orphan: bool,
}

impl ConnectionPermit {
    /// Has [`ConnectionRegistry::wake_all`] wake the calling task. Once is enough,
    /// because a task keeps one waker for life.
    pub(super) async fn wake_this_task(&self) {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        self.registry.0.lock().taken[self.key] = Some(waker);
    }

    /// An orphan is a connection whose client has gone, and whose input is still being delivered.
    pub(super) fn is_orphan(&self) -> bool {
        self.is_orphan
    }

    /// Gives up the place to a new client, unless there are `limit` orphans already.
    pub(super) fn make_orphan(&mut self, limit: usize) {
        let mut slots = self.registry.0.lock();
        if !self.is_orphan && slots.orphans < limit {
            (self.is_orphan, slots.orphans) = (true, slots.orphans + 1);
        }
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let mut slots = self.registry.0.lock();
        slots.taken.remove(self.key);
        slots.orphans -= usize::from(self.is_orphan);
    }
}
