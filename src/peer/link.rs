//! What a node knows of the peer on one port, from one reload to the next.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{context::NodeContext, loop_guard::LoopGuard, pool::PoolKey};
use crate::{
    engine::Failure,
    network::{Limits, PeerSpec},
    protocol::{Name, Port, Vocabulary},
    telemetry::Topic,
    transport::{BufferedStream, Credentials},
};

/// The settings of one link, in one version of the network file.
pub(crate) struct PeerConfig {
    pub(crate) spec: PeerSpec,
    pub(crate) limits: Arc<Limits>,
    /// With these, a link to another node of the file is TLS.
    pub(crate) credentials: Option<Arc<Credentials>>,
}

impl PeerConfig {
    /// The peer's name, if it is a node of the file.
    pub(crate) fn neighbour(&self) -> Option<&Name> {
        self.spec.neighbour.as_ref().map(|neighbour| &neighbour.node)
    }

    /// For a TLS link: this node's credentials, and the name that the other end must prove.
    pub(crate) fn tls(&self) -> Option<(&Credentials, &Name)> {
        Some((self.credentials.as_ref()?, self.neighbour()?))
    }

    /// Whether a handshake under the settings `before` proved what is asked now.
    pub(crate) fn keeps_proof(&self, before: &Self) -> bool {
        match (self.tls(), before.tls()) {
            (Some((new, name)), Some((old, proven))) => name == proven && new.trusts_all_of(old),
            (new, old) => new.is_none() && old.is_none(),
        }
    }

    /// Whether a connection that was dialled under the settings `before` may go on as it is.
    pub(crate) fn keeps_connections(&self, before: &Self) -> bool {
        self.spec == before.spec && self.keeps_proof(before)
    }
}

/// The far end of one link.
pub(crate) struct Peer {
    pub(super) port: Port,
    pub(super) node: Arc<NodeContext>,
    settings: Mutex<(Arc<PeerConfig>, PoolKey)>,
    pub(super) loop_guard: LoopGuard,
    /// On a plain link, by client: its last connection, while the peer may still be reading it.
    lingering: Mutex<HashMap<u64, CancellationToken>>,
    /// A plain peer was waited for in vain, and has closed no connection since.
    never_closes: AtomicBool,
}

impl Peer {
    pub(crate) fn new(node: Arc<NodeContext>, port: Port, config: Arc<PeerConfig>) -> Self {
        let settings = Mutex::new((config, node.pool.new_key()));
        Self {
            port,
            node,
            settings,
            loop_guard: LoopGuard::default(),
            lingering: Mutex::default(),
            never_closes: AtomicBool::new(false),
        }
    }

    pub(crate) fn reconfigure(&self, config: Arc<PeerConfig>) {
        let (current, key) = &mut *self.settings.lock();
        if !config.keeps_connections(current) {
            self.node.pool.forget(*key);
            *key = self.node.pool.new_key();
        }
        *current = config;
    }

    /// The settings, and the key of the idle connections that were dialled under them.
    pub(super) fn settings(&self) -> (Arc<PeerConfig>, PoolKey) {
        self.settings.lock().clone()
    }

    /// Notes how the latest session fared on the link.
    pub(super) fn note_use(&self, failure: Option<&Failure>) {
        if let Some(metrics) = self.node.metrics(self.port) {
            metrics.note_use(failure.map(Failure::to_string));
        }
    }

    /// Keeps a connection whose `QUIT` is queued for another session, once that is answered.
    pub(super) fn recycle(&self, stream: BufferedStream, vocabulary: Vocabulary, key: PoolKey) {
        let (node, (config, _)) = (self.node.clone(), self.settings());
        self.node.shutdown.background_close(stream, move |stream| async move {
            node.pool.put_after_quit(key, stream, vocabulary, &config.limits).await;
        });
    }

    /// Lets a plain peer read all that it was sent. Its next reply to a closed socket would bring a
    /// reset, and that would destroy messages which were answered 100.
    pub(super) fn linger_close(self: &Arc<Self>, mut stream: BufferedStream, client: Option<u64>) {
        const PAUSE: Duration = Duration::from_secs(1);
        stream.flush_now();
        let Ok(permit) = self.node.lingering.clone().try_acquire_owned() else {
            let event = "closed a plain link at once, because so many others are still open";
            return self.node.log.warn(Topic::Link, self.port, event);
        };
        let (peer, closed) = (self.clone(), CancellationToken::new());
        self.lingering.lock().extend(client.map(|client| (client, closed.clone())));
        self.node.shutdown.spawn(async move {
            let longest = peer.settings().0.limits.stall_timeout;
            if stream.linger_close(longest, PAUSE, || !peer.node.shutdown.is_draining()).await {
                peer.never_closes.store(false, Ordering::Relaxed);
            }
            closed.cancel();
            if let Some(client) = client {
                let mut lingering = peer.lingering.lock();
                if lingering.get(&client).is_some_and(CancellationToken::is_cancelled) {
                    lingering.remove(&client);
                }
            }
            drop(permit);
        });
    }

    /// Waits for a plain peer to close `client`'s last connection, so that a message on a new one
    /// cannot overtake it. Some peers never close, so after `longest` the session goes on, and
    /// later ones do not wait.
    pub(super) async fn wait_for_last_session(&self, client: u64, longest: Duration) {
        let Some(closed) = self.lingering.lock().remove(&client) else { return };
        if !self.never_closes.load(Ordering::Relaxed)
            && timeout(longest, closed.cancelled()).await.is_err()
        {
            self.never_closes.store(true, Ordering::Relaxed);
            let event = "the plain peer has not closed a session that has ended, so the messages of \
                         later sessions may overtake it";
            self.node.log.warn(Topic::Link, self.port, event);
        }
    }
}
