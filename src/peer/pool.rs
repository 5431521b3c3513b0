//! Onward connections with no session and no reply owed, kept for the next `TO`.

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::{
    network::Limits,
    protocol::{Capabilities, Code, Reply},
    transport::BufferedStream,
};

/// For the whole node.
const MOST_IDLE: usize = 64;
const LONGEST_IDLE: Duration = Duration::from_secs(10);

/// What a connection was dialled for. A reload that gives a port another peer gives it a new key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PoolKey(u32);

struct Idle {
    key: PoolKey,
    stream: BufferedStream,
    since: Instant,
}

/// The idle connections of all of a node's peers.
#[derive(Default)]
pub(crate) struct Pool {
    /// Oldest first.
    idle: Mutex<VecDeque<Idle>>,
    keys: AtomicU32,
}

impl Pool {
    pub(super) fn new_key(&self) -> PoolKey {
        PoolKey(self.keys.fetch_add(1, Ordering::Relaxed))
    }

    pub(super) fn put(&self, key: PoolKey, stream: BufferedStream) {
        let mut idle = self.idle.lock();
        let evicted = if idle.len() == MOST_IDLE { idle.pop_front() } else { None };
        idle.push_back(Idle { key, stream, since: Instant::now() });
        drop(idle);
        drop(evicted);
    }

    /// [`Self::put`], once the peer has answered the `QUIT` that is queued on `stream`.
    pub(super) async fn put_after_quit(
        &self,
        key: PoolKey,
        mut stream: BufferedStream,
        capabilities: Capabilities,
        limits: &Limits,
    ) {
        let answer = async {
            stream.flush().await?;
            stream.decode(|input| capabilities.decode(input, limits.reply_line()).transpose()).await
        };
        // A refused `TO` may have ended the session already.
        if let Ok(Ok(Ok(Reply { code: Code::SessionEnded | Code::NoSession, .. }))) =
            timeout(limits.answer_timeout, answer).await
        {
            self.put(key, stream);
        }
    }

    /// The newest connection for `key` that is not known to be dead.
    pub(super) fn take(&self, key: PoolKey) -> Option<BufferedStream> {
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
