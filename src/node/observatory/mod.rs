//! What the nodes of one process tell about themselves: counters, open sessions and recent events.
//!
//! Nodes write here and never wait for a reader. Without an observatory they count nothing.

mod meters;
mod witness;

use std::{
    collections::{HashMap, VecDeque},
    fmt,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

pub(crate) use meters::PortMeters;
use parking_lot::Mutex;
use slab::Slab;
pub(super) use witness::Witness;

use self::meters::Families;
use crate::{
    network::{Network, NodeSpec},
    protocol::{Name, Port},
    text::printable,
};

const MOST_EVENTS: usize = 100;
const LONGEST_TEXT: usize = 300;

/// Routine events are sampled: so many in each second, for the whole process.
const EVENTS_IN_A_SECOND: u32 = 20;

/// For how long after a request someone is taken to be looking at the map.
const ATTENTION: Duration = Duration::from_secs(5);

pub(crate) struct Observatory {
    families: Families,
    scene: Mutex<Option<Arc<Scene>>>,
    sessions: Mutex<Slab<OpenSession>>,
    events: Mutex<VecDeque<Event>>,
    /// When the current second began, and the routine events in it.
    sampled: Mutex<(Instant, u32)>,
    last_visit: Mutex<Option<Instant>>,
}

/// One version of the network.
pub(crate) struct Scene {
    pub(crate) since: SystemTime,
    pub(crate) network: Arc<Network>,
    /// For the nodes that this process runs.
    pub(crate) meters: HashMap<(Name, Port), Arc<PortMeters>>,
}

#[derive(Clone)]
pub(crate) struct OpenSession {
    pub(crate) node: Name,
    pub(crate) arrived_on: Port,
    pub(crate) port: Port,
    pub(crate) destination: String,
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

impl Observatory {
    pub(crate) fn new() -> Self {
        Self {
            families: Families::new(),
            scene: Mutex::default(),
            sessions: Mutex::default(),
            events: Mutex::default(),
            sampled: Mutex::new((Instant::now(), 0)),
            last_visit: Mutex::default(),
        }
    }

    /// Moves to a version of the network. A port that stays keeps its meters.
    pub(super) fn show<'a>(
        &self,
        network: Arc<Network>,
        running: impl Iterator<Item = &'a NodeSpec>,
    ) {
        let before = self.scene();
        let ports =
            running.flat_map(|node| node.ports.keys().map(|&port| (node.name.clone(), port)));
        let meters = ports.map(|key| {
            let kept = before.as_ref().and_then(|before| before.meters.get(&key)).cloned();
            let meters = kept.unwrap_or_else(|| Arc::new(self.families.for_port(&key.0, key.1)));
            (key, meters)
        });
        let scene = Scene { since: SystemTime::now(), meters: meters.collect(), network };
        *self.scene.lock() = Some(Arc::new(scene));
    }

    pub(crate) fn scene(&self) -> Option<Arc<Scene>> {
        self.scene.lock().clone()
    }

    pub(super) fn meters(&self, node: &Name, port: Port) -> Option<Arc<PortMeters>> {
        self.scene.lock().as_ref()?.meters.get(&(node.clone(), port)).cloned()
    }

    /// In Prometheus's text format.
    pub(crate) fn metrics(&self) -> String {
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

    pub(super) fn record(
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

    pub(crate) fn note_visit(&self) {
        *self.last_visit.lock() = Some(Instant::now());
    }

    pub(super) fn has_visitor(&self) -> bool {
        self.last_visit.lock().is_some_and(|visit| visit.elapsed() < ATTENTION)
    }
}

impl fmt::Debug for Observatory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Observatory").finish_non_exhaustive()
    }
}
