//! The daemon: nodes, their connections, and where those connections' sessions lead.
//!
//! A [`Node`] is what its connections share. It takes streams through [`Node::attach`] and opens
//! them through its [`Dialler`]; listening is left to [`Daemon`].

mod app;
mod budget;
mod connection;
mod daemon;
mod dial;
mod door;
mod journal;
mod link;
mod listen;
mod observatory;
mod plan;
mod pool;
mod roster;
#[cfg(test)]
mod simulation;
mod terminal;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

pub(crate) use app::{App, write_to_stdout};
pub use app::{Delivery, Mailbox};
pub use daemon::{Daemon, DaemonBuilder, StartError};
pub(crate) use observatory::{Observatory, PortMeters, Scene};
use parking_lot::Mutex;
pub(crate) use plan::Setup;
use tokio::{sync::Semaphore, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{
    budget::Budget,
    journal::{Journal, Topic},
    plan::Plan,
    pool::Pool,
    roster::Roster,
};
use crate::{
    protocol::{Name, Port},
    transport::{Dialler, Meter, Stream, Wire},
};

/// How many connections may be winding down in the background. Any more are closed outright.
const MOST_FAREWELLS: usize = 256;

/// The same for plain links, whose peers may take long over what they were sent.
const MOST_SEEN_OFF: usize = 4096;

/// A client that has said nothing for this long has no input in flight to cause a reset.
const QUIET: Duration = Duration::from_millis(100);

pub(crate) struct Node {
    name: Name,
    plan: Mutex<Arc<Plan>>,
    /// The version of `plan`, so that a connection can look for a new one without a lock.
    plan_version: AtomicU64,
    draining: AtomicBool,
    stopping: AtomicBool,
    stopped: CancellationToken,
    dialler: Box<dyn Dialler>,
    roster: Roster,
    pool: Pool,
    held: Arc<Budget>,
    journal: Journal,
    observatory: Option<Arc<Observatory>>,
    farewells: Arc<Semaphore>,
    seen_off: Arc<Semaphore>,
    tasks: TaskTracker,
}

impl Node {
    pub(crate) fn new(
        setup: Setup,
        dialler: impl Dialler + 'static,
        observatory: Option<Arc<Observatory>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            name: setup.spec.name.clone(),
            journal: Journal::new(setup.spec.name.clone(), observatory.clone()),
            observatory,
            plan: Mutex::new(Arc::new(Plan::new(setup, None))),
            plan_version: AtomicU64::new(0),
            draining: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
            stopped: CancellationToken::new(),
            dialler: Box::new(dialler),
            roster: Roster::default(),
            pool: Pool::default(),
            held: Arc::default(),
            farewells: Arc::new(Semaphore::new(MOST_FAREWELLS)),
            seen_off: Arc::new(Semaphore::new(MOST_SEEN_OFF)),
            tasks: TaskTracker::new(),
        })
    }

    fn plan(&self) -> Arc<Plan> {
        self.plan.lock().clone()
    }

    fn meters(&self, port: Port) -> Option<Arc<PortMeters>> {
        self.observatory.as_ref()?.meters(&self.name, port)
    }

    /// A wire whose bytes are counted for `port`, if the node is observed.
    fn wire(&self, port: Port, stream: Stream) -> Wire {
        Wire::metered(stream, self.meters(port).map(|meters| meters as Arc<dyn Meter>))
    }

    /// Takes new routes, ports and limits. Each connection moves over between two commands.
    pub(crate) fn replan(&self, setup: Setup) {
        let mut plan = self.plan.lock();
        *plan = Arc::new(Plan::new(setup, Some(&plan)));
        self.plan_version.store(plan.version, Ordering::Release);
        drop(plan);
        self.pool.clear();
        self.roster.wake_all();
    }

    /// Lets bodies in flight finish and be answered, for at most `drain_timeout`, then stops.
    pub(crate) async fn drain(&self) {
        /// Time for the connections that are cut off to say so.
        const LAST_WORDS: Duration = Duration::from_millis(50);
        self.draining.store(true, Ordering::Release);
        self.roster.wake_all();
        self.tasks.close();
        let patience = self.plan().limits.drain_timeout.saturating_sub(LAST_WORDS);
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
        self.roster.wake_all();
        self.pool.clear();
    }

    /// Lets a plain peer read all that it was sent. Its next reply to a closed socket would bring a
    /// reset, and that would destroy messages which were answered 100.
    fn see_off(self: &Arc<Self>, mut wire: Wire, port: Port, longest: Duration) {
        const PAUSE: Duration = Duration::from_secs(1);
        wire.flush_now();
        let Ok(permit) = self.seen_off.clone().try_acquire_owned() else {
            return self.journal.warn(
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
    fn say_farewell<F>(&self, mut wire: Wire, farewell: impl FnOnce(Wire) -> F)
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
