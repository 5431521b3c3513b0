//! What the nodes of one process tell about themselves: counters, open sessions and recent events.
//!
//! Nodes write here and never wait for a reader. Without telemetry they count nothing.

mod connection;
mod log;
mod metrics;
mod recording;
mod tap;

use std::{
    collections::{HashMap, VecDeque},
    fmt,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

pub(crate) use connection::ConnectionMetrics;
pub(crate) use log::{DELIVERY_LOG, RateLimitedLog, Topic, log_delivery};
pub(crate) use metrics::PortMetrics;
use parking_lot::Mutex;
pub(crate) use recording::{
    BODY_LIMIT, Body, ConnectionRecorder, Happening, Record, Recorder, Records,
};
use slab::Slab;

use self::metrics::Families;
use crate::{
    identity::Credentials,
    network::LinkFault,
    network::{Network, NodeSpec},
    protocol::{Mode, Name, Origin, Port, QueueSummary},
    text::printable,
    transport::BufferedStream,
};

const MOST_EVENTS: usize = 100;
const LONGEST_TEXT: usize = 300;

/// Routine events are sampled: so many in each second, for the whole process.
const EVENTS_IN_A_SECOND: u32 = 20;

pub(crate) struct Telemetry {
    families: Families,
    recorder: Option<Recorder>,
    snapshot: Mutex<Option<Arc<Snapshot>>>,
    sessions: Mutex<Slab<OpenSession>>,
    queues: Mutex<HashMap<Name, QueueSummary>>,
    store_alarms: Mutex<HashMap<Name, usize>>,
    events: Mutex<VecDeque<Event>>,
    /// When the current second began, and the routine events in it.
    sampled: Mutex<(Instant, u32)>,
    /// Held while the metrics that are worked out at each reading are.
    encoding: Mutex<()>,
}

/// One version of the network.
pub(crate) struct Snapshot {
    pub(crate) since: SystemTime,
    pub(crate) network: Arc<Network>,
    /// For the nodes that this process runs.
    pub(crate) metrics: HashMap<(Name, Port), Arc<PortMetrics>>,
}

impl Snapshot {
    fn fault_at(&self, node: &Name, port: Port) -> Option<LinkFault> {
        let fault = self.network.node(node.as_str()).ok()?.faults.get(&port)?;
        Some(LinkFault { at: 0, ..*fault })
    }
}

#[derive(Clone)]
pub(crate) struct OpenSession {
    pub(crate) node: Name,
    pub(crate) arrived_on: Port,
    pub(crate) port: Port,
    pub(crate) destination: String,
    pub(crate) mode: Mode,
    pub(crate) origin: Option<Origin>,
    /// It comes out of a seal at this node, goes into one, or is the path of one.
    pub(crate) is_sealed: bool,
    pub(crate) since: SystemTime,
}

#[derive(Clone)]
pub(crate) struct Event {
    pub(crate) time: SystemTime,
    pub(crate) node: Name,
    pub(crate) port: Port,
    pub(crate) is_warning: bool,
    pub(crate) text: String,
}

impl Telemetry {
    pub(crate) fn new(recorder: Option<Recorder>) -> Self {
        Self {
            recorder,
            families: Families::new(),
            snapshot: Mutex::default(),
            sessions: Mutex::default(),
            queues: Mutex::default(),
            store_alarms: Mutex::default(),
            events: Mutex::default(),
            sampled: Mutex::new((Instant::now(), 0)),
            encoding: Mutex::default(),
        }
    }

    /// Moves to a version of the network. A port that stays keeps its metrics, and the others
    /// lose theirs, even while connections that still count there are draining.
    pub(crate) fn show<'a>(
        &self,
        network: Arc<Network>,
        running: impl Iterator<Item = &'a NodeSpec>,
    ) {
        let before = self.snapshot();
        let ports =
            running.flat_map(|node| node.ports.keys().map(|&port| (node.name.clone(), port)));
        let metrics = ports.map(|key| {
            let kept = before.as_ref().and_then(|before| before.metrics.get(&key)).cloned();
            let metrics = kept.unwrap_or_else(|| Arc::new(self.families.for_port(&key.0, key.1)));
            (key, metrics)
        });
        let snapshot = Snapshot { since: SystemTime::now(), metrics: metrics.collect(), network };
        let known = before.iter().flat_map(|before| before.metrics.keys());
        for (node, port) in known.filter(|key| !snapshot.metrics.contains_key(key)) {
            self.families.remove_port(node, *port);
        }
        if let (Some(recorder), Some(before)) = (&self.recorder, &before) {
            for (node, port) in snapshot.metrics.keys() {
                let change = [&**before, &snapshot].map(|it| it.fault_at(node, *port));
                if change[0] != change[1] {
                    recorder.add_fault(node.clone(), *port, change);
                }
            }
        }
        *self.snapshot.lock() = Some(Arc::new(snapshot));
    }

    /// Records what passes on a `stream` that `node` has made, unless its other end runs here.
    pub(crate) fn tap(&self, node: &Name, port: Port, stream: &mut BufferedStream) {
        let Some(recorder) = &self.recorder else { return };
        let Some(snapshot) = self.snapshot() else { return };
        let far = snapshot.network.node(node.as_str()).ok().and_then(|spec| spec.neighbour(port));
        if far.is_none_or(|far| !snapshot.metrics.contains_key(&(far.node.clone(), far.port))) {
            stream
                .wrap(|real| Box::new(tap::Tap::new(real, recorder.outgoing(node.clone(), port))));
        }
    }

    /// Replaces the certificates whose expiry the metrics give.
    pub(crate) fn show_certificates(&self, nodes: &HashMap<Name, Arc<Credentials>>) {
        let nodes = nodes.iter().filter_map(|(node, own)| Some((node, own.certified()?)));
        let expiries = nodes.flat_map(|(node, credentials)| {
            let authority =
                credentials.authority_expiries().min().map(|first| ("authority", first));
            let both = authority.into_iter().chain([("node", credentials.expiry())]);
            both.map(|(kind, expiry)| (node.clone(), kind, expiry))
        });
        self.families.set_certificates(expiries.collect());
    }

    pub(crate) fn set_queue(&self, node: &Name, summary: QueueSummary) {
        self.queues.lock().insert(node.clone(), summary);
    }

    pub(crate) fn set_store_alarms(&self, node: &Name, alarms: usize) {
        self.store_alarms.lock().insert(node.clone(), alarms);
    }

    pub(crate) fn queues(&self) -> HashMap<Name, QueueSummary> {
        self.of_stores(&self.queues)
    }

    /// Keeps and gives the values of the nodes with a store that this process runs.
    fn of_stores<T: Clone>(&self, values: &Mutex<HashMap<Name, T>>) -> HashMap<Name, T> {
        let (snapshot, mut values) = (self.snapshot(), values.lock());
        let has_store = |node: &Name| {
            let Snapshot { network, metrics, .. } = snapshot.as_deref()?;
            metrics.get(&(node.clone(), Port::LOCAL))?;
            network.node(node.as_str()).ok()?.store.as_ref()
        };
        values.retain(|node, _| has_store(node).is_some());
        values.clone()
    }

    pub(crate) fn count_failed_reload(&self) {
        self.families.reload_failures.inc();
    }

    pub(crate) fn snapshot(&self) -> Option<Arc<Snapshot>> {
        self.snapshot.lock().clone()
    }

    pub(crate) fn metrics(&self, node: &Name, port: Port) -> Option<Arc<PortMetrics>> {
        self.snapshot.lock().as_ref()?.metrics.get(&(node.clone(), port)).cloned()
    }

    /// In Prometheus's text format.
    pub(crate) fn encode_metrics(&self) -> String {
        let _alone = self.encoding.lock();
        if let Some(Snapshot { network, metrics, .. }) = self.snapshot().as_deref() {
            let has_heartbeat = |(node, port): &(Name, Port)| {
                let peer = network.node(node.as_str()).ok().and_then(|node| node.peer(*port));
                peer.is_some_and(|peer| peer.has_heartbeat() && !peer.is_standby)
            };
            let links = metrics.iter().filter(|(key, _)| has_heartbeat(key));
            self.families.set_links(links.map(|(key, metrics)| (key, &**metrics)));
        }
        self.families.set_queues(&self.queues());
        self.families.set_store_alarms(&self.of_stores(&self.store_alarms));
        self.families.encode()
    }

    /// How many are open, and the first `most` of them.
    pub(crate) fn sessions(&self, most: usize) -> (usize, Vec<OpenSession>) {
        let sessions = self.sessions.lock();
        (
            sessions.len(),
            sessions
                .iter()
                .take(most.min(sessions.len()))
                .map(|(_, session)| session.clone())
                .collect(),
        )
    }

    /// Oldest first.
    pub(crate) fn events(&self) -> Vec<Event> {
        self.events.lock().iter().cloned().collect()
    }

    pub(crate) fn record(
        &self,
        node: &Name,
        port: Port,
        is_warning: bool,
        text: impl fmt::Display,
    ) {
        let text = printable(text.to_string().as_bytes(), LONGEST_TEXT);
        let mut events = self.events.lock();
        if events.len() == MOST_EVENTS {
            events.pop_front();
        }
        events.push_back(Event {
            time: SystemTime::now(),
            node: node.clone(),
            port,
            is_warning,
            text,
        });
    }

    fn wants_sample(&self) -> bool {
        let (now, (since, count)) = (Instant::now(), &mut *self.sampled.lock());
        if now - *since >= Duration::from_secs(1) {
            (*since, *count) = (now, 0);
        }
        *count = count.saturating_add(1);
        *count <= EVENTS_IN_A_SECOND
    }
}

impl fmt::Debug for Telemetry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Telemetry").finish_non_exhaustive()
    }
}
