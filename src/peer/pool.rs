//! Onward connections with no session and no reply owed, kept for the next `TO`.

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use crate::transport::BufferedStream;

/// For the whole node.
const MOST_IDLE: usize = 64;
const LONGEST_IDLE: Duration = Duration::from_secs(10);
const BETWEEN_SWEEPS: Duration = Duration::from_secs(1);

/// What a connection was dialled for. A reload that gives a port another peer gives it a new key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PoolKey(u32);

struct Idle {
    key: PoolKey,
    stream: BufferedStream,
    since: Instant,
}

/// The idle connections of all of a node's peers, and its idle seals.
#[derive(Default)]
pub(crate) struct Pool {
    /// Oldest first.
    idle: Mutex<VecDeque<Idle>>,
    keys: AtomicU32,
    added: Notify,
}

impl Pool {
    pub(crate) fn new_key(&self) -> PoolKey {
        PoolKey(self.keys.fetch_add(1, Ordering::Relaxed))
    }

    pub(super) fn put(&self, key: PoolKey, stream: BufferedStream) {
        let mut idle = self.idle.lock();
        let evicted = if idle.len() == MOST_IDLE { idle.pop_front() } else { None };
        idle.push_back(Idle { key, stream, since: Instant::now() });
        drop(idle);
        drop(evicted);
        self.added.notify_one();
    }

    /// The newest connection for `key` that is not known to be dead.
    pub(crate) fn take(&self, key: PoolKey) -> Option<BufferedStream> {
        loop {
            let mut idle = self.idle.lock();
            let newest = idle.iter().rposition(|idle| idle.key == key)?;
            let mut found = idle.remove(newest)?;
            drop(idle);
            if found.is_usable() {
                return Some(found.stream);
            }
        }
    }

    /// Closes the connections of a peer that has failed, since they have probably failed too.
    pub(super) fn forget(&self, key: PoolKey) {
        self.idle.lock().retain(|idle| idle.key != key);
    }

    /// Closes what is old or dead. Never ends, and does not wake while the pool is empty.
    pub(crate) async fn tend(&self) {
        loop {
            self.expire();
            if self.idle.lock().is_empty() {
                self.added.notified().await;
            }
            sleep(BETWEEN_SWEEPS).await;
        }
    }

    pub(crate) fn expire(&self) {
        self.idle.lock().retain_mut(Idle::is_usable);
    }

    pub(crate) fn clear(&self) {
        self.idle.lock().clear();
    }
}

impl Idle {
    fn is_usable(&mut self) -> bool {
        self.since.elapsed() < LONGEST_IDLE && self.stream.is_quiet()
    }
}
