//! The daemon: nodes, their connections, and where those connections' sessions lead.
//!
//! A [`Node`] is what its connections share. It takes streams through [`Node::attach`] and opens
//! them through its [`Dialler`]; listening is left to [`Daemon`].

mod admission;
mod config;
mod connection;
mod daemon;
mod dial;
mod listen;
mod pool;
mod registry;
#[cfg(test)]
mod simulation;
mod upstream;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use crate::app::{self, App, Mailbox, budget, terminal};
use crate::telemetry::{self, self as log, PortMetrics, Telemetry};
pub(crate) use config::Setup;
pub use daemon::{Daemon, DaemonBuilder, StartError};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{
    budget::Budget,
    config::RuntimeConfig,
    log::{RateLimitedLog, Topic},
    pool::Pool,
    registry::ConnectionRegistry,
};
use crate::{
    protocol::{Name, Port},
    transport::{BufferedStream, Dialler, Meter, Stream},
};

/// How many connections may be winding down in the background. Any more are closed outright.
const MOST_FAREWELLS: usize = 256;

/// The same for plain links, whose peers may take long over what they were sent.
const MOST_SEEN_OFF: usize = 4096;

/// A client that has said nothing for this long has no input in flight to cause a reset.
const QUIET: Duration = Duration::from_millis(100);

pub(crate) struct Node {
    name: Name,
    config: Mutex<Arc<RuntimeConfig>>,
    /// The version of `config`, so that a connection can look for a new one without a lock.
    config_version: AtomicU64,
    draining: AtomicBool,
    stopping: AtomicBool,
    stopped: CancellationToken,
    dialler: Box<dyn Dialler>,
    registry: ConnectionRegistry,
    pool: Pool,
    held: Arc<Budget>,
    log: RateLimitedLog,
    telemetry: Option<Arc<Telemetry>>,
    farewells: Arc<Semaphore>,
    seen_off: Arc<Semaphore>,
    tasks: TaskTracker,
}

impl Node {
    pub(crate) fn new(
        setup: Setup,
        dialler: impl Dialler + 'static,
        telemetry: Option<Arc<Telemetry>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            name: setup.spec.name.clone(),
            log: RateLimitedLog::new(setup.spec.name.clone(), telemetry.clone()),
            telemetry,
            config: Mutex::new(Arc::new(RuntimeConfig::new(setup, None))),
            config_version: AtomicU64::new(0),
            draining: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
            stopped: CancellationToken::new(),
            dialler: Box::new(dialler),
            registry: ConnectionRegistry::default(),
            pool: Pool::default(),
            held: Arc::default(),
            farewells: Arc::new(Semaphore::new(MOST_FAREWELLS)),
            seen_off: Arc::new(Semaphore::new(MOST_SEEN_OFF)),
            tasks: TaskTracker::new(),
        })
    }

    fn config(&self) -> Arc<RuntimeConfig> {
        self.config.lock().clone()
    }

    fn metrics(&self, port: Port) -> Option<Arc<PortMetrics>> {
        self.telemetry.as_ref()?.metrics(&self.name, port)
    }

    /// A wire whose bytes are counted for `port`, if the node is observed.
    fn wire(&self, port: Port, stream: Stream) -> BufferedStream {
        BufferedStream::metered(stream, self.metrics(port).map(|metrics| metrics as Arc<dyn Meter>))
    }

    /// Takes new routes, ports and limits. Each connection moves over between two commands.
    pub(crate) fn reconfigure(&self, setup: Setup) {
        let mut config = self.config.lock();
        *config = Arc::new(RuntimeConfig::new(setup, Some(&config)));
        self.config_version.store(config.version, Ordering::Release);
        drop(config);
        self.pool.clear();
        self.registry.wake_all();
    }

    /// Lets bodies in flight finish and be answered, for at most `drain_timeout`, then stops.
    pub(crate) async fn drain(&self) {
        /// Time for the connections that are cut off to say so.
        const LAST_WORDS: Duration = Duration::from_millis(50);
        self.draining.store(true, Ordering::Release);
        self.registry.wake_all();
        self.tasks.close();
        let patience = self.config().limits.drain_timeout.saturating_sub(LAST_WORDS);
        if timeout(patience, self.tasks.wait()).await.is_err() {
            tracing::warn!(node = %self.name, "drain_timeout is over: closing the connections that remain");
        }
        self.stop();
        _ = timeout(LAST_WORDS, self.tasks.wait()).await;
    }

    /// Ends every connection now.
    pub(crate) fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.stopped.cancel();
        self.registry.wake_all();
        self.pool.clear();
    }

    /// Lets a plain peer read all that it was sent. Its next reply to a closed socket would bring a
    /// reset, and that would destroy messages which were answered 100.
    fn see_off(self: &Arc<Self>, mut wire: BufferedStream, port: Port, longest: Duration) {
        const PAUSE: Duration = Duration::from_secs(1);
        wire.flush_now();
        let Ok(permit) = self.seen_off.clone().try_acquire_owned() else {
            return self.log.warn(
                Topic::Link,
                port,
                "closed a plain link at once, because so many others are still open",
            );
        };
        let node = self.clone();
        self.tasks.spawn(async move {
            let linger = wire.linger(longest, PAUSE, || !node.draining.load(Ordering::Acquire));
            (node.stopped.run_until_cancelled(linger).await, permit)
        });
    }

    /// Finishes with `wire` in the background, so that no client waits for it.
    fn say_farewell<F>(&self, mut wire: BufferedStream, farewell: impl FnOnce(BufferedStream) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        wire.flush_now();
        if let Ok(permit) = self.farewells.clone().try_acquire_owned() {
            let farewell = self.stopped.clone().run_until_cancelled_owned(farewell(wire));
            self.tasks.spawn(async move { (farewell.await, permit) });
        }
    }
}

/// Stops its node when dropped.
pub(crate) struct Running(pub(crate) Arc<Node>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.stop();
    }
}
