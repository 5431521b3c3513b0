//! The next hops of a server under test. Each can misbehave, stop and start again.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tokio::{sync::mpsc, task::JoinSet};

use super::events::{Event, Events};
use crate::{
    lab::neighbour::{Answer, Heard, serve},
    protocol::Endpoint,
    text::describe,
    transport::{Listener, listen, tune},
};

/// More events than this, that nobody has waited for, are a flood.
pub(super) const MOST_EVENTS: usize = 256;
const MOST_CONNECTIONS: usize = 256;

/// How a next hop answers `TO`, and how a body.
#[derive(Clone, Copy, Default)]
pub(super) struct Manner {
    pub(super) to: Answer,
    pub(super) data: Answer,
}

pub(super) struct Neighbours {
    addresses: BTreeMap<u16, Endpoint>,
    running: HashMap<u16, JoinSet<()>>,
    shared: Arc<Shared>,
}

struct Shared {
    events: mpsc::Sender<(u16, Event)>,
    /// Counts the cases. A session that an earlier one has left open tells nothing of this one.
    case: AtomicU64,
    manners: Mutex<HashMap<u16, Manner>>,
    connections: AtomicUsize,
}

impl Neighbours {
    /// They listen once [`Self::begin_case`] is called.
    pub(super) fn new(addresses: BTreeMap<u16, Endpoint>) -> (Self, Events) {
        let (events, received) = mpsc::channel(MOST_EVENTS);
        let shared =
            Shared { events, case: 0.into(), manners: Mutex::default(), connections: 0.into() };
        (Self { addresses, running: HashMap::new(), shared: shared.into() }, received)
    }

    pub(super) fn sender(&self) -> mpsc::Sender<(u16, Event)> {
        self.shared.events.clone()
    }

    /// Has each of them listen, and accept everything.
    pub(super) async fn begin_case(&mut self) -> io::Result<()> {
        self.shared.case.fetch_add(1, Relaxed);
        self.shared.manners.lock().clear();
        for port in self.addresses.keys().copied().collect::<Vec<_>>() {
            self.start(port).await?;
        }
        Ok(())
    }

    pub(super) async fn start(&mut self, port: u16) -> io::Result<()> {
        if self.running.contains_key(&port) {
            return Ok(());
        }
        let address = &self.addresses[&port];
        let listeners = listen(address).await.map_err(|error| {
            let why = describe(&error);
            io::Error::other(format!(
                "cannot listen on {address} as the neighbour on port {port}: {why}; stop that node"
            ))
        })?;
        let accept = |listener| self.shared.clone().accept(port, listener);
        self.running.insert(port, listeners.into_iter().map(accept).collect());
        Ok(())
    }

    /// Closes its port and its connections.
    pub(super) async fn stop(&mut self, port: u16) {
        if let Some(mut tasks) = self.running.remove(&port) {
            tasks.shutdown().await;
        }
    }

    pub(super) fn set_manner(&self, port: u16, manner: Manner) {
        self.shared.manners.lock().insert(port, manner);
    }

    /// Those that the server has open to all of them.
    pub(super) fn connections(&self) -> usize {
        self.shared.connections.load(Relaxed)
    }
}

/// One of [`Shared::connections`].
struct Counted(Arc<Shared>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Relaxed);
    }
}

impl Shared {
    async fn accept(self: Arc<Self>, port: u16, listener: Listener) {
        let mut connections = JoinSet::new();
        while let Ok((stream, _)) = listener.accept().await {
            while connections.try_join_next().is_some() {}
            self.connections.fetch_add(1, Relaxed);
            let (counted, mut session_of) = (Counted(self.clone()), self.case.load(Relaxed));
            let hear = move |heard: Heard| counted.0.hear(port, heard, &mut session_of);
            if connections.len() < MOST_CONNECTIONS && tune(&stream).is_ok() {
                connections.spawn(serve(stream, hear));
            }
        }
    }

    /// `session_of` is the case in which the connection's session began.
    fn hear(&self, port: u16, heard: Heard, session_of: &mut u64) -> Answer {
        let (case, manner) = (self.case.load(Relaxed), self.manners.lock().get(&port).copied());
        let answer = match heard {
            Heard::To(_) => {
                *session_of = case;
                manner.unwrap_or_default().to
            }
            Heard::Data { .. } => manner.unwrap_or_default().data,
            _ => Answer::Usual,
        };
        if *session_of == case || matches!(heard, Heard::Data { .. }) {
            // With the queue full, the case has failed already.
            _ = self.events.try_send((port, Event::Heard(heard)));
        }
        answer
    }
}
