//! All the seals of one node: their memory, and those that another node may come back to.

use std::{
    collections::VecDeque,
    mem,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use slab::Slab;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

use super::{path::Path, stream::Seal};
use crate::{
    engine::{Resumable, SealSide, Suspects, WindowBudget},
    protocol::{Hello, Name, SealSummary, Segment},
};

/// What the buffers of all a node's seals may hold beyond their free windows.
const BUDGET: usize = 64 * 1024 * 1024;

/// So many seals may go on sending after their sessions have gone. Any more are cut.
const MOST_LINGERING: usize = 1024;

/// So many finished seals are remembered for each node.
const MOST_FINISHED: usize = 1024;

pub(crate) struct Seals {
    /// Tells this run of the node from others.
    run: u64,
    budget: WindowBudget,
    lingering: Arc<Semaphore>,
    /// By first node. The network file bounds them.
    first_nodes: Mutex<HashMap<Name, FirstNode>>,
    /// By last node.
    pub(crate) suspects: Mutex<HashMap<Name, Suspects>>,
    /// Each that has a carrier.
    open: Mutex<Slab<Arc<Seal>>>,
    pub(crate) waiting: AtomicU64,
    pub(crate) moves: AtomicU64,
}

/// The seals that one first node has opened here, by its run and their id.
#[derive(Default)]
struct FirstNode {
    latest_run: u64,
    /// A hello from this one is late, and says nothing about the latest.
    run_before: u64,
    /// Each with the generation of its latest path.
    open: HashMap<(u64, u64), (Arc<Seal>, u64)>,
    /// Oldest first, with the time until which a resume may still come.
    finished: VecDeque<((u64, u64), Instant)>,
}

/// What becomes of a path that has said its [`Hello`].
pub(crate) enum Welcome {
    New(Arc<Seal>, Box<Path>),
    /// Its seal has it now, or a later one.
    Resumed,
    /// There is no such seal, and this is the answer.
    Over(Segment, Box<Path>),
}

impl Default for Seals {
    fn default() -> Self {
        Self {
            run: fastrand::u64(..),
            budget: WindowBudget::new(BUDGET),
            lingering: Arc::new(Semaphore::new(MOST_LINGERING)),
            first_nodes: Mutex::default(),
            suspects: Mutex::default(),
            open: Mutex::default(),
            waiting: 0.into(),
            moves: 0.into(),
        }
    }
}

impl Seals {
    /// The hello of a new seal from this node.
    pub(crate) fn hello(&self, heartbeat: Duration, idle: Option<Duration>) -> Hello {
        Hello { run: self.run, id: fastrand::u64(..), generation: 0, heartbeat, idle }
    }

    /// This end of a new seal to `last`. Until it has a session, it waits for no new path.
    pub(crate) fn open_to(&self, last: Name) -> Arc<Seal> {
        Seal::new(last, Resumable::new(SealSide::First, &self.budget), Duration::ZERO)
    }

    /// Takes a `path` from the node `first`. A new seal has this `patience`.
    pub(crate) fn admit(
        &self,
        first: &Name,
        hello: Hello,
        path: Box<Path>,
        patience: Duration,
    ) -> Welcome {
        let mut first_nodes = self.first_nodes.lock();
        let node = first_nodes.entry(first.clone()).or_default();
        if ![node.latest_run, node.run_before].contains(&hello.run) {
            node.run_before = mem::replace(&mut node.latest_run, hello.run);
            for (_, (seal, _)) in node.open.iter().filter(|((run, _), _)| *run != hello.run) {
                seal.make_orphan();
            }
        }
        let key = (hello.run, hello.id);
        match node.open.get_mut(&key) {
            Some((seal, generation)) => {
                if hello.generation > *generation {
                    *generation = hello.generation;
                    seal.offer_path(path);
                }
                Welcome::Resumed
            }
            None if hello.generation == 0 => {
                let machine = Resumable::new(SealSide::Last, &self.budget);
                let seal = Seal::new(first.clone(), machine, patience);
                node.open.insert(key, (seal.clone(), 0));
                Welcome::New(seal, path)
            }
            None => {
                let is_it = |&(known, until): &(_, Instant)| known == key && Instant::now() < until;
                let has_finished = node.finished.iter().any(is_it);
                Welcome::Over(if has_finished { Segment::Done } else { Segment::Reset }, path)
            }
        }
    }

    /// Forgets a seal that [`Self::admit`] has made. That it has finished is kept for `remember`.
    pub(crate) fn remove(&self, seal: &Seal, hello: Hello, remember: Duration) {
        let has_finished = seal.with_machine(|machine| machine.cut().is_none());
        let mut first_nodes = self.first_nodes.lock();
        let Some(FirstNode { open, finished, .. }) = first_nodes.get_mut(&seal.far) else { return };
        let (key, now) = ((hello.run, hello.id), Instant::now());
        open.remove(&key);
        while finished.len() >= MOST_FINISHED || finished.front().is_some_and(|old| old.1 <= now) {
            finished.pop_front();
        }
        if has_finished {
            finished.push_back((key, now + remember));
        }
    }

    /// Counts `seal` as open, and gives the key for [`Self::unlist`].
    pub(crate) fn list(&self, seal: Arc<Seal>) -> usize {
        self.open.lock().insert(seal)
    }

    pub(crate) fn unlist(&self, key: usize) {
        self.open.lock().remove(key);
    }

    /// Has every carrier look at the node's state again.
    pub(crate) fn wake_all(&self) {
        for (_, seal) in &*self.open.lock() {
            seal.wake_carrier();
        }
    }

    pub(crate) fn linger(&self) -> Option<OwnedSemaphorePermit> {
        self.lingering.clone().try_acquire_owned().ok()
    }

    pub(crate) fn summary(&self) -> SealSummary {
        SealSummary {
            open: self.open.lock().len() as u64,
            waiting: self.waiting.load(Relaxed),
            moves: self.moves.load(Relaxed),
        }
    }
}
