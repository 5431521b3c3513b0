//! What a node knows of one link's health, and how it tells the log, the metrics and its sessions.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{link::Peer, returns::Returns};
use crate::{
    engine::{Awaited, Failure, LinkState, Twins},
    network::Dials,
    protocol::Capabilities,
    telemetry::{PortMetrics, Topic},
    transport::{BufferedStream, Meter},
};

/// A time that many tasks set, without a lock.
pub(crate) struct LastHeard {
    origin: Instant,
    nanoseconds: AtomicU64,
}

impl LastHeard {
    fn new() -> Self {
        Self { origin: Instant::now(), nanoseconds: AtomicU64::new(0) }
    }

    pub(crate) fn set_to_now(&self) {
        self.set(Instant::now());
    }

    pub(crate) fn set(&self, time: Instant) {
        self.nanoseconds.store((time - self.origin).as_nanos() as u64, Relaxed);
    }

    fn advance_to(&self, ago: Duration) {
        let since_origin = self.origin.elapsed().saturating_sub(ago);
        self.nanoseconds.fetch_max(since_origin.as_nanos() as u64, Relaxed);
    }

    pub(crate) fn get(&self) -> Instant {
        self.origin + Duration::from_nanos(self.nanoseconds.load(Relaxed))
    }
}

/// The health of this node's direction of a link.
pub(crate) struct Health {
    state: Mutex<LinkState>,
    changed: Notify,
    /// Counts the events after which the link's older connections are suspect.
    breaks: AtomicU32,
    /// The neighbour has shown itself, so a dial need not wait for its turn.
    pub(crate) redial: Notify,
    /// Bytes of any session, in either direction.
    pub(crate) data: LastHeard,
    /// A line on either control connection, or while the link rests, when the next is due.
    pub(crate) control: LastHeard,
    /// A session that needs quick beats, on a link that may rest.
    pub(crate) used: LastHeard,
    pub(crate) use_begins: Notify,
    /// Why the last handshake that the neighbour dialled failed, if a certificate was the cause.
    refused_certificate: Mutex<Option<Box<str>>>,
    twins: Mutex<Twins>,
    pub(crate) awaited: Mutex<Awaited>,
    pub(crate) returns: Returns,
}

impl Health {
    pub(super) fn new() -> Self {
        Self {
            state: Mutex::new(LinkState::Unknown),
            changed: Notify::new(),
            breaks: AtomicU32::new(0),
            redial: Notify::new(),
            data: LastHeard::new(),
            control: LastHeard::new(),
            used: LastHeard::new(),
            use_begins: Notify::new(),
            refused_certificate: Mutex::default(),
            twins: Mutex::default(),
            awaited: Mutex::default(),
            returns: Returns::default(),
        }
    }

    pub(crate) fn state(&self) -> LinkState {
        self.state.lock().clone()
    }

    pub(super) fn refused_certificate(&self) -> Option<Box<str>> {
        self.refused_certificate.lock().clone()
    }

    /// Wakes the link if it rests.
    pub(super) fn wake(&self) {
        self.used.set_to_now();
        self.use_begins.notify_waiters();
    }

    pub(super) fn breaks(&self) -> u32 {
        self.breaks.load(Relaxed)
    }

    /// For how long nothing at all has come from the neighbour.
    pub(crate) fn silence(&self) -> Duration {
        self.data.get().max(self.control.get()).elapsed()
    }

    /// Waits for a state in which `find` finds something.
    pub(crate) async fn until<T>(&self, find: impl Fn(&LinkState) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = find(&self.state.lock()) {
                return found;
            }
            changed.await;
        }
    }
}

/// Takes the bytes of a session for a sign of life, and counts them.
struct LinkMeter {
    health: Arc<Health>,
    metrics: Option<Arc<PortMetrics>>,
    /// The link may rest, and only its beats would show that these bytes go nowhere.
    wakes_link: bool,
}

impl Meter for LinkMeter {
    fn received(&self, bytes: u64) {
        if bytes > 0 {
            self.health.data.set_to_now();
            self.metrics.iter().for_each(|metrics| metrics.received(bytes));
        }
    }

    fn arrived(&self, ago: Duration) {
        self.health.data.advance_to(ago);
    }

    fn sent(&self, bytes: u64) {
        if self.wakes_link && bytes > 0 {
            self.health.wake();
        }
        self.metrics.iter().for_each(|metrics| metrics.sent(bytes));
    }
}

impl Peer {
    /// `stream`, as a session's connection on this link.
    pub(crate) fn metered(&self, stream: BufferedStream) -> BufferedStream {
        let config = self.config();
        if !config.spec.has_heartbeat() {
            return self.node.metered(self.port, stream);
        }
        stream.metered(Some(Arc::new(LinkMeter {
            health: self.health.clone(),
            metrics: self.node.metrics(self.port),
            wakes_link: config.limits.idle_beat().is_some() && !config.is_sealed,
        })))
    }

    /// Moves to `new`, and gives the state before it.
    pub(crate) fn set_state(&self, new: LinkState) -> LinkState {
        let config = self.config();
        let mut state = self.health.state.lock();
        let old = mem::replace(&mut *state, new.clone());
        if old == new {
            return old;
        }
        if new != LinkState::Unknown {
            let outage = new.outage().filter(|_| !config.spec.is_standby).map(String::from);
            self.node.metrics(self.port).inspect(|metrics| metrics.set_link(outage));
        }
        drop(state);

        let (log, topic) = (&self.node.log, Topic::Health(self.port));
        match (old.outage(), new.outage(), config.neighbour()) {
            _ if self.node.shutdown.is_draining() => {}
            (None, Some(_), Some(_)) if config.spec.is_standby => self.distrust_connections(),
            (None, Some(why), Some(name)) => {
                self.distrust_connections();
                log.warn(topic, self.port, format_args!("the link to {name} is down: {why}"));
            }
            (Some(_), None, Some(name)) if new != LinkState::Unknown => {
                log.info(topic, self.port, format_args!("the link to {name} is up"));
            }
            _ => {}
        }
        if new == LinkState::Up {
            self.node.retry.notify_waiters();
        } else if old == LinkState::Up {
            self.node.link_lost.notify_waiters();
        }
        self.health.changed.notify_waiters();
        old
    }

    /// Notes how a handshake on the link's port has ended. For an `outbound` neighbour, nothing
    /// else shows why the link stays down. A caller that is refused has proved nothing, so it
    /// cannot bring the link down.
    pub(crate) fn on_handshake(&self, refused_certificate: Option<&str>) {
        if self.config().spec.dials != Dials::FarEnd {
            return;
        }
        *self.health.refused_certificate.lock() = refused_certificate.map(Box::from);
        let Some(why) = refused_certificate else { return };
        if let LinkState::Silent(reason) = &mut *self.health.state.lock() {
            *reason = why.into();
            if let Some(metrics) = self.node.metrics(self.port) {
                metrics.set_link(Some(why.into()));
            }
        }
    }

    /// Notes the greeting of a control connection.
    pub(crate) fn on_greeting(&self, run: Option<u64>) {
        let is_news = self.health.twins.lock().on_greeting(run, Instant::now().into());
        if is_news && let Some(warning) = self.twins_warning() {
            self.node.log.warn(Topic::Health(self.port), self.port, warning);
        }
    }

    /// What to say while two processes run as the neighbour.
    pub(crate) fn twins_warning(&self) -> Option<String> {
        if !self.health.twins.lock().are_seen(Instant::now().into()) {
            return None;
        }
        let name = self.config().neighbour()?.clone();
        Some(format!("two processes run as {name}, and take its link from each other; stop one"))
    }

    /// Closes the idle connections, and has each open session use another for its next body.
    pub(crate) fn distrust_connections(&self) {
        self.health.breaks.fetch_add(1, Relaxed);
        self.close_idle();
    }

    /// The neighbour has dialled in, or answered a session, so it is worth a dial at once.
    pub(crate) fn on_sign_of_life(&self) {
        match self.health.state() {
            LinkState::Unknown | LinkState::Up => return,
            LinkState::Unwatched => _ = self.set_state(LinkState::Unknown),
            LinkState::Silent(why) => _ = self.set_state(LinkState::Refused(why)),
            LinkState::Refused(_) => {}
        }
        self.health.redial.notify_one();
    }

    /// Notes that a session has got an answer, from a peer with these `capabilities`.
    pub(super) fn on_answer(&self, capabilities: Capabilities) {
        let config = self.config();
        let is_own_dial = config.spec.has_heartbeat() && config.spec.dials == Dials::Both;
        if is_own_dial && capabilities.with {
            self.on_sign_of_life();
        } else if is_own_dial && self.health.state() != LinkState::Up {
            self.set_state(LinkState::Unwatched);
        }
        self.note_use(None);
    }

    /// Notes how a session fared. That counts only on a link with no heartbeat to say more.
    pub(super) fn note_use(&self, failure: Option<&Failure>) {
        let is_unwatched = self.health.state() == LinkState::Unwatched;
        if is_unwatched || !self.config().spec.has_heartbeat() {
            let failure = failure.map(Failure::to_string);
            self.node.metrics(self.port).inspect(|metrics| metrics.set_link(failure));
        }
        if is_unwatched && matches!(failure, Some(Failure::Connect(_))) {
            // Dialling for a control connection shows when it is back, whatever it then answers.
            self.set_state(LinkState::Unknown);
        }
    }
}
