//! Five nodes that crash, drain and reload, and what arrives at them.

mod applications;
mod dishonest;
mod faults;
mod keys;
mod streams;

use std::{array, fmt, io, sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use self::{
    keys::{CREDENTIALS, KEYRINGS, fleet},
    streams::FaultyDialler,
};
use super::{
    MOVED, Tally,
    disk::{INBOX, MemoryDisk, STORE, SyncOf},
    two_way::Heard,
};
use crate::{
    Network,
    app::{App, Apps, Inbox, MailboxSender},
    network::{Dials, Limits},
    node::{Node, Setup},
    protocol::{Name, Timestamp},
    store::{Entry, Operator, Store},
};

pub(super) const NODES: usize = 5;

const TERMINAL: u16 = 50;
const PLAIN_LINK: u16 = 51;

/// What a right clock shows when a world begins.
const TODAY: Timestamp = 1_000_000_000_000;

/// In most fleets, so that ids are forgotten before the end.
const REMEMBER: Duration = Duration::from_secs(120);

/// Where a message can end, at one of the nodes. It displays as its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum End {
    Application(usize),
    Terminal(usize),
    Plain(usize),
}

impl End {
    pub(super) fn all() -> impl Iterator<Item = Self> {
        (0..NODES).flat_map(|at| [Self::Application(at), Self::Terminal(at), Self::Plain(at)])
    }

    pub(super) fn random(random: &mut Rng) -> Self {
        let kinds = [Self::Application, Self::Application, Self::Terminal, Self::Plain];
        kinds[random.usize(..kinds.len())](random.usize(..NODES))
    }

    pub(super) fn kind(self) -> &'static str {
        match self {
            Self::Application(_) => "an application",
            Self::Terminal(_) => "a terminal",
            Self::Plain(_) => "a plain link",
        }
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Application(node) => write!(f, "N{node}"),
            Self::Terminal(node) => write!(f, "T{node}"),
            Self::Plain(node) => write!(f, "P{node}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sessions {
    Unsealed,
    Sealed,
    /// Sealed, in a fleet, where every node has a store and carries envelopes.
    Enveloped,
}

/// A whole message, and where it was taken.
pub(super) type Arrival = (End, Vec<u8>);

pub(super) struct World {
    network: Arc<Network>,
    /// Of the nodes that have a store.
    disks: [Option<Arc<MemoryDisk>>; NODES],
    /// Whether the links are TLS.
    has_tls: bool,
    /// Whether bytes from one node to another are held back.
    held: Mutex<[[bool; NODES]; NODES]>,
    /// A `watch` would wake its waiters in an order that no seed fixes.
    released: Notify,
    state: Mutex<State>,
    /// Sends the terminals' receivers away.
    over: CancellationToken,
}

struct State {
    random: Rng,
    lives: [Option<Life>; NODES],
    arrivals: Vec<Arrival>,
    /// For each stream that `echo` has taken. `None` until that ends.
    heard_at_targets: Vec<Option<Heard>>,
    tally: Tally,
    healed: bool,
}

/// One run of a node, from its start to its crash.
#[derive(Clone)]
struct Life {
    node: Arc<Node>,
    crashed: CancellationToken,
    /// Set by a crash or a drain, which excuse missing replies.
    ended: CancellationToken,
}

impl World {
    pub(super) async fn without_stores(random: Rng, sessions: Sessions) -> Arc<Self> {
        let world = Self::new(random, Default::default(), sessions, "").await;
        for node in 0..NODES {
            tokio::spawn(world.over.clone().run_until_cancelled_owned(world.clone().receive(node)));
        }
        world
    }

    /// Some nodes have a store, and an inbox `files` that a consumer empties.
    pub(super) async fn with_stores(
        mut random: Rng,
        sessions: Sessions,
        omitted: Option<SyncOf>,
    ) -> Arc<Self> {
        let (epoch, one_in) = (Instant::now(), random.u8(2..6));
        let is_fleet = sessions == Sessions::Enveloped;
        let disks = array::from_fn(|node| {
            (node == 2 || is_fleet || random.u8(..one_in) > 0).then(|| {
                let has_wrong_clock = is_fleet && random.u8(..4) == 0;
                let start = if has_wrong_clock { random.i64(0..2) * 2 * TODAY } else { TODAY };
                MemoryDisk::new(random.fork(), (epoch, start), omitted)
            })
        });
        let [hold, queue] = [["8s", "20s", "1h"], ["60KiB", "1MiB", "1GiB"]]
            .map(|values| random.choice(values).unwrap());
        let mut limits = format!(", hold = '{hold}', queue = '{queue}'");
        if is_fleet && hold != "1h" {
            limits += &format!(", remember = '{}s'", REMEMBER.as_secs());
        }
        let world = Self::new(random, disks, sessions, &limits).await;
        tokio::spawn(world.over.clone().run_until_cancelled_owned(world.clone().consume()));
        world
    }

    /// A tree with more links, some of them `outbound`.
    /// `LOOP` goes back and forth between the first two nodes.
    async fn new(
        mut random: Rng,
        disks: [Option<Arc<MemoryDisk>>; NODES],
        sessions: Sessions,
        limits: &str,
    ) -> Arc<Self> {
        let mut pairs: Vec<_> =
            (1..NODES).map(|far| (random.usize(far.saturating_sub(2)..far), far)).collect();
        pairs.extend([(0, 3), (1, 4), (0, 4)].into_iter().filter(|_| random.u8(..3) > 0));
        let mut outbound: [Vec<usize>; NODES] = Default::default();
        for &(a, b) in &pairs {
            match random.u8(..8) {
                0 => outbound[a].push(b + 1),
                1 => outbound[b].push(a + 1),
                _ => {}
            }
        }
        let links: String =
            pairs.iter().map(|(a, b)| format!("['N{a}:{}', 'N{b}:{}'],", b + 1, a + 1)).collect();
        let node = |node: usize| {
            let more = ["{ to = 'LOOP', port = 2 }", "{ to = 'LOOP', port = 1 }"].get(node);
            format!(
                "[nodes.N{node}]\naddress = 'n{node}:1'\nterminals = [{TERMINAL}]\noutbound = {:?}\n\
                 ports.{PLAIN_LINK} = {{ peer = 'p:1', plain = true }}\napps.echo.tcp = 'echo:1'\n\
                 routes = [{{ to = 'T{node}', port = {TERMINAL} }}, \
                 {{ to = 'P{node}', port = {PLAIN_LINK} }}, {}]\n{}",
                outbound[node],
                more.unwrap_or(&""),
                disks[node]
                    .as_ref()
                    .map(|_| format!("store = '{STORE}'\napps.files.inbox = '{INBOX}'\n"))
                    .unwrap_or_default()
            )
        };
        let is_sealed = sessions != Sessions::Unsealed;
        let tls = if is_sealed { "tls = { dir = 'certs', sealed = true }\n" } else { "" };
        // An idle link or seal then rests within a run.
        let limits = if is_sealed && random.bool() {
            format!("{limits}, idle_heartbeat = '5s'")
        } else {
            limits.into()
        };
        let file = format!(
            "links = [{links}]\n{tls}\
             limits = {{ answer_timeout = '8s', delivery_timeout = '12s', stall_timeout = '10s', \
             link_timeout = '6s', resume_timeout = '25s'{limits} }}\n{}",
            (0..NODES).map(node).collect::<String>()
        );
        let has_tls = is_sealed || (disks.iter().all(Option::is_none) && random.u8(..4) == 0);
        let state = State {
            random,
            lives: array::from_fn(|_| None),
            arrivals: Vec::new(),
            heard_at_targets: Vec::new(),
            tally: Tally::new(),
            healed: false,
        };
        let mut network = Network::parse(&file).unwrap();
        network.fleet = (sessions == Sessions::Enveloped).then(fleet);
        let world = Arc::new(Self {
            network: network.into(),
            disks,
            has_tls,
            held: Mutex::default(),
            released: Notify::new(),
            state: state.into(),
            over: CancellationToken::new(),
        });
        world.count_if("worlds with TLS", has_tls);
        for node in 0..NODES {
            world.start(node).await;
        }
        world
    }

    fn random(&self) -> Rng {
        self.state.lock().random.fork()
    }

    fn life(&self, node: usize) -> Option<Life> {
        self.state.lock().lives[node].clone()
    }

    pub(super) fn is_sealed(&self) -> bool {
        self.network.is_sealed
    }

    pub(super) fn is_fleet(&self) -> bool {
        self.network.fleet.is_some()
    }

    pub(super) fn has_store(&self, node: usize) -> bool {
        self.disks[node].is_some()
    }

    pub(super) fn has_reordered_inbox(&self, node: usize) -> bool {
        self.disks[node].as_ref().is_some_and(|disk| disk.has_reordered())
    }

    fn has_stores(&self) -> bool {
        self.disks.iter().any(Option::is_some)
    }

    pub(super) fn count_if(&self, what: &str, has_happened: bool) {
        if has_happened {
            self.count(what);
        }
    }

    pub(super) fn count(&self, what: &str) {
        *self.state.lock().tally.entry(what.into()).or_default() += 1;
    }

    pub(super) fn tally(&self) -> Tally {
        self.state.lock().tally.clone()
    }

    pub(super) fn arrivals(&self) -> Vec<Arrival> {
        self.state.lock().arrivals.clone()
    }

    pub(super) fn heard_at_targets(&self) -> Vec<Option<Heard>> {
        self.state.lock().heard_at_targets.clone()
    }

    /// Nodes differ in their limits, so that a body can be refused at any hop.
    fn setup(self: &Arc<Self>, node: usize, store: Option<Arc<Store>>) -> Setup {
        let (sender, mailbox) = MailboxSender::with_mailbox();
        tokio::spawn(self.clone().take_messages(node, mailbox));
        let message = if self.has_stores() { u64::MAX } else { self.random().u64(300..3000) };
        let limits = Limits { message, ..self.network.limits.clone() };
        let inbox = Arc::new(Inbox::new(INBOX.into(), self.network.nodes[node].name.clone()));
        let named = [
            (Name::parse(b"files").unwrap(), App::Inbox { inbox, keeps_names: true }),
            (Name::parse(b"echo").unwrap(), App::Tcp("echo:1".parse().unwrap())),
        ]
        .into();
        Setup {
            spec: self.network.nodes[node].clone(),
            network: self.network.clone(),
            limits,
            apps: Apps { unnamed: App::Mailbox(sender), named },
            credentials: self
                .has_tls
                .then(|| if self.is_fleet() { &KEYRINGS } else { &CREDENTIALS }[node].clone()),
            store,
        }
    }

    pub(super) fn hold_time(&self) -> Duration {
        self.network.limits.hold
    }

    /// Drains a node, which stays off until it is started.
    pub(super) async fn stop(&self, node: usize) {
        let life = self.state.lock().lives[node].take();
        life.expect("it is running").node.drain().await;
    }

    pub(super) async fn start(self: &Arc<Self>, node: usize) {
        let (store, crashed) = (self.open_store(node).await, CancellationToken::new());
        let dialler =
            FaultyDialler { world: Arc::downgrade(self), from: node, crashed: crashed.clone() };
        let running = Node::new(self.setup(node, store), dialler, None);
        self.state.lock().lives[node] =
            Some(Life { node: running, ended: crashed.child_token(), crashed });
    }

    /// The disk can fail, or crash the node, in the middle of this too.
    async fn open_store(self: &Arc<Self>, node: usize) -> Option<Arc<Store>> {
        let disk = self.disks[node].as_ref()?;
        loop {
            let world = Arc::downgrade(self);
            let files = disk.mount(move || match world.upgrade() {
                Some(world) if world.life(node).is_some() => world.end(node, true),
                world => {
                    world.iter().flat_map(|world| &world.disks[node]).for_each(|disk| disk.crash())
                }
            });
            let (name, limits) =
                (self.network.nodes[node].name.clone(), Arc::new(self.network.limits.clone()));
            let opened =
                Store::open(files.clone(), STORE.into(), name, limits, vec![INBOX.into()]).await;
            match opened {
                Ok(store) if files.size(STORE.as_ref()).is_ok() => return Some(store),
                Err(error) => assert!(!error.to_string().contains("damaged"), "{error}"),
                Ok(_has_crashed) => {}
            }
        }
    }

    /// Stops every node, and gives what their stores hold.
    pub(super) async fn stop_stores(&self) -> Vec<(usize, Entry)> {
        // Time enough for a message and its report to sit out the longest pause at each store.
        let (deadline, mut quiet_rounds) = (Instant::now() + Duration::from_secs(300), 0);
        while quiet_rounds < 4 && Instant::now() < deadline {
            sleep(Duration::from_secs(5)).await;
            quiet_rounds = if self.is_quiet().await { quiet_rounds + 1 } else { 0 };
        }
        self.over.cancel();
        let lives = std::mem::take(&mut self.state.lock().lives);
        for life in lives {
            life.expect("every node is back").node.drain().await;
        }
        self.empty_inboxes();
        let mut held = Vec::new();
        for (node, disk) in self.disks.iter().enumerate() {
            let Some(disk) = disk else { continue };
            let store =
                Operator::open(disk.mount(|| {}), STORE.into(), &self.network.nodes[node].name)
                    .unwrap();
            let add = |page: &[Entry]| {
                held.extend(page.iter().map(|entry| (node, entry.clone())));
                io::Result::Ok(())
            };
            store.visit(None, add).unwrap();
        }
        held
    }

    /// Whether every node runs, and has nothing waiting.
    async fn is_quiet(&self) -> bool {
        for node in 0..NODES {
            let Some(life) = self.life(node) else { return false };
            if let Some(store) = life.node.config().store.clone()
                && store.summary().await.unwrap().waiting > 0
            {
                return false;
            }
        }
        true
    }

    pub(super) async fn expect_idle(&self) {
        let nodes: Vec<_> = (0..NODES).map(|node| self.life(node).unwrap().node).collect();
        let pause = || sleep(Duration::from_secs(15));
        pause().await;
        self.over.cancel();
        pause().await;
        nodes.iter().for_each(|node| node.context.pool.expire());
        pause().await;
        for (node, spec) in nodes.iter().zip(&self.network.nodes) {
            let seals = node.seals.summary();
            assert_eq!((seals.open, seals.waiting), (0, 0), "a seal outlives its session");
            self.count_if(MOVED, seals.moves > 0);
            let links = spec.ports.keys().filter_map(|&port| spec.peer(port));
            let control_tasks =
                links.filter(|link| link.has_heartbeat()).map(|link| match link.dials {
                    Dials::Both => 2,
                    Dials::ThisEnd | Dials::FarEnd => 1,
                });
            let tasks = node.context.shutdown.tasks.len();
            assert_eq!(tasks, control_tasks.sum::<usize>(), "a task outlives its connection");
        }
        // A node that drains has closed its listeners.
        self.state.lock().lives = Default::default();
        for node in &nodes {
            node.drain().await;
            assert!(node.context.shutdown.tasks.is_empty(), "a task outlives its node");
        }
    }
}
