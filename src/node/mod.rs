//! The daemon: nodes, their connections, and where those connections' sessions lead.
//!
//! A [`Node`] is what its connections share. It takes streams through [`Node::attach`] and opens
//! them through its [`Dialler`]; listening is left to [`Daemon`].

mod app;
mod budget;
mod connection;
mod daemon;
mod dial;
mod journal;
mod link;
mod listen;
mod plan;
mod pool;
mod roster;
#[cfg(test)]
mod simulation;
mod terminal;

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

pub(crate) use app::{App, write_to_stdout};
pub use app::{Delivery, Mailbox};
pub use daemon::{Daemon, DaemonBuilder, StartError};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{
    budget::Budget,
    journal::{Journal, Topic},
    plan::Plan,
    pool::Pool,
    roster::{Roster, Seat},
};
use crate::{
    network::{Limits, NodeSpec},
    protocol::{Code, Name, Port},
    transport::{Dialler, Stream, Wire},
};

/// How many connections may be winding down in the background. Any more are closed outright.
const MOST_FAREWELLS: usize = 256;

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
    farewells: Arc<Semaphore>,
    tasks: TaskTracker,
}

impl Node {
    pub(crate) fn new(
        spec: Arc<NodeSpec>,
        limits: Limits,
        app: App,
        dialler: impl Dialler + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            name: spec.name.clone(),
            journal: Journal::new(spec.name.clone()),
            plan: Mutex::new(Arc::new(Plan::new(spec, limits, app, None))),
            plan_version: AtomicU64::new(0),
            draining: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
            stopped: CancellationToken::new(),
            dialler: Box::new(dialler),
            roster: Roster::default(),
            pool: Pool::default(),
            held: Arc::default(),
            farewells: Arc::new(Semaphore::new(MOST_FAREWELLS)),
            tasks: TaskTracker::new(),
        })
    }

    /// Serves `stream` as a connection to `port`, on a task of its own.
    pub(crate) fn attach(self: &Arc<Self>, port: Port, stream: Stream, from: Option<SocketAddr>) {
        let plan = self.plan();
        let limit = plan.limits.connections;
        let Some(seat) = Seat::claim(self, limit) else {
            let from = from.map(|from| format!(" from {from}")).unwrap_or_default();
            let event =
                format_args!("refused a connection{from}: over the limit of {limit} connections");
            self.journal.warn(Topic::Crowded, port, event);
            let mut wire = Wire::new(stream);
            wire.queue().extend_from_slice(&Code::OverLimit.line());
            return self.say_farewell(wire, |wire| wire.close(QUIET));
        };
        self.tasks.spawn(connection::serve(seat, plan, port, stream));
    }

    fn plan(&self) -> Arc<Plan> {
        self.plan.lock().clone()
    }

    /// Takes new routes, ports and limits. Each connection moves over between two commands.
    pub(crate) fn replan(&self, spec: Arc<NodeSpec>, limits: Limits, app: App) {
        let mut plan = self.plan.lock();
        *plan = Arc::new(Plan::new(spec, limits, app, Some(&plan)));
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
