//! Onward connections with no session and no reply owed, kept for the next `TO`.

use std::{collections::VecDeque, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{protocol::Port, transport::BufferedStream};

/// For the whole node.
const MOST_IDLE: usize = 64;
const LONGEST_IDLE: Duration = Duration::from_secs(10);

/// What a connection was dialled for. A reload may give a port another peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PoolKey {
    pub(super) port: Port,
    pub(super) config_version: u64,
}

struct Idle {
    key: PoolKey,
    wire: BufferedStream,
    since: Instant,
}

/// Oldest first.
#[derive(Default)]
pub(super) struct Pool(Mutex<VecDeque<Idle>>);

impl Pool {
    pub(super) fn put(&self, key: PoolKey, wire: BufferedStream) {
        let mut idle = self.0.lock();
        let evicted = if idle.len() == MOST_IDLE { idle.pop_front() } else { None };
        idle.push_back(Idle { key, wire, since: Instant::now() });
        drop(idle);
        drop(evicted);
    }

    /// The newest connection for `key` that is not known to be dead.
    pub(super) fn take(&self, key: PoolKey) -> Option<BufferedStream> {
        loop {
            let mut idle = self.0.lock();
            let newest = idle.iter().rposition(|idle| idle.key == key)?;
            let mut found = idle.remove(newest)?;
            drop(idle);
            if found.is_usable() {
                return Some(found.wire);
            }
        }
    }

    /// Closes the connections of a peer that has failed, since they probably share its outcome.
    pub(super) fn forget(&self, port: Port) {
        self.0.lock().retain(|idle| idle.key.port != port);
    }

    pub(super) fn expire(&self) {
        self.0.lock().retain_mut(Idle::is_usable);
    }

    pub(super) fn clear(&self) {
        self.0.lock().clear();
    }
}

impl Idle {
    fn is_usable(&mut self) -> bool {
        self.since.elapsed() < LONGEST_IDLE && self.wire.is_quiet()
    }
}
