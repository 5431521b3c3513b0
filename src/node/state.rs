//! One running node: its current configuration, its connections, and its shutdown.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::timeout;

use super::{
    bursts::Bursts,
    config::{RuntimeConfig, Setup},
    control,
    forwarder::Forwarder,
    reception::{Reception, Visitor},
    registry::ConnectionRegistry,
};
use crate::{
    app::Budget, peer::NodeContext, seal::Seals, telemetry::Telemetry, transport::Dialler,
};

pub(crate) struct Node {
    pub(super) context: Arc<NodeContext>,
    pub(super) registry: Arc<ConnectionRegistry>,
    /// Held bodies that are not yet whole.
    pub(super) arriving: Arc<Budget>,
    /// Whole ones that wait for a batch.
    pub(super) batched: Arc<Budget>,
    /// Large ones on their way into the queue.
    pub(super) queueing: Arc<Budget>,
    pub(super) bursts: Bursts,
    pub(super) seals: Seals,
    pub(super) forwarder: Forwarder,
    /// Of a fleet's node, once it has started.
    pub(super) reception: OnceLock<Reception>,
    /// The number of the last view that a member has run or refused.
    pub(super) newest_view: AtomicU64,
    config: Mutex<Arc<RuntimeConfig>>,
    /// The version of `config`, so that a connection can look for a new one without a lock.
    version: AtomicU64,
}

impl Node {
    pub(crate) fn new(
        setup: Setup,
        dialler: impl Dialler + 'static,
        telemetry: Option<Arc<Telemetry>>,
    ) -> Arc<Self> {
        let context = Arc::new(NodeContext::new(setup.spec.name.clone(), dialler, telemetry));
        let node = Arc::new(Self {
            config: Mutex::new(Arc::new(RuntimeConfig::new(setup, &context, None))),
            context,
            registry: Arc::default(),
            arriving: Arc::default(),
            batched: Arc::default(),
            queueing: Arc::default(),
            bursts: Bursts::default(),
            seals: Seals::default(),
            forwarder: Forwarder::default(),
            reception: OnceLock::new(),
            newest_view: AtomicU64::new(0),
            version: AtomicU64::new(0),
        });
        control::start(&node);
        Forwarder::follow_config(&node);
        node
    }

    pub(super) fn config(&self) -> Arc<RuntimeConfig> {
        self.config.lock().clone()
    }

    /// The configuration, if a reload has replaced `known`.
    #[inline]
    pub(super) fn config_after(&self, known: &RuntimeConfig) -> Option<Arc<RuntimeConfig>> {
        (self.version.load(Ordering::Acquire) != known.version).then(|| self.config())
    }

    /// Fails if the node is of no fleet, or too many visitors wait.
    pub(super) fn receive(&self, visitor: Visitor) -> bool {
        self.reception.get().is_some_and(|reception| reception.visitors.try_send(visitor).is_ok())
    }

    /// Takes new routes, ports and limits. Each connection moves over between two commands.
    pub(crate) fn reconfigure(self: &Arc<Self>, setup: Setup) {
        let mut config = self.config.lock();
        let new = Arc::new(RuntimeConfig::new(setup, &self.context, Some(&config)));
        for gone in config.peers().filter(|peer| new.peer(peer.port).is_none()) {
            gone.control_token().cancel();
        }
        *config = new;
        self.version.store(config.version, Ordering::Release);
        drop(config);
        control::start(self);
        Forwarder::follow_config(self);
        self.seals.wake_all();
        self.registry.wake_all();
    }

    /// Lets bodies in flight finish and be answered, for at most `drain_timeout`, then stops.
    pub(crate) async fn drain(&self) {
        /// Time for the connections that are aborted to say so.
        const ABORT_TIME: Duration = Duration::from_millis(50);
        let NodeContext { name, shutdown, .. } = &*self.context;
        shutdown.drain();
        self.context.pool.clear();
        self.seals.wake_all();
        self.context.retry.notify_waiters();
        self.config().peers().for_each(|peer| peer.control_token().cancel());
        self.registry.wake_all();
        let wait = self.config().limits.drain_timeout.saturating_sub(ABORT_TIME);
        if timeout(wait, shutdown.tasks.wait()).await.is_err() {
            tracing::warn!(node = %name, "drain_timeout is over: closing the connections that remain");
        }
        self.stop();
        _ = timeout(ABORT_TIME, shutdown.tasks.wait()).await;
    }

    /// Ends every connection now.
    pub(crate) fn stop(&self) {
        self.context.shutdown.stop();
        self.registry.wake_all();
        self.context.pool.clear();
    }
}

/// Stops its node when dropped.
pub(crate) struct Running(pub(crate) Arc<Node>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.stop();
    }
}
