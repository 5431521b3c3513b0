//! Nodes joined by streams that misbehave.

use std::{
    array, fmt, io,
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll},
    time::Duration,
};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::{
    io::{
        AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, Join, ReadHalf, WriteHalf, duplex,
        join, split,
    },
    sync::Notify,
    time::sleep,
};
use tokio_util::sync::CancellationToken;

use super::{Tally, edges::read_bodies};
use crate::{
    Hop, Mailbox, Network,
    app::{App, MailboxSender},
    engine::walk,
    network::{Dials, Limits},
    node::{Node, Setup, attach},
    protocol::Port,
    routing::Destination,
    transport::{BoxFuture, Dialler, Duplex, Stream},
};

pub(super) const NODES: usize = 5;

const TERMINAL: u16 = 50;
const PLAIN_LINK: u16 = 51;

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

/// A whole message, and where it was taken.
pub(super) type Arrival = (End, Vec<u8>);

pub(super) struct World {
    network: Arc<Network>,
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
    /// A tree with more links, some of them `outbound`.
    /// `LOOP` goes back and forth between the first two nodes.
    pub(super) fn new(mut random: Rng) -> Arc<Self> {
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
                 ports.{PLAIN_LINK} = {{ peer = 'p:1', plain = true }}\n\
                 routes = [{{ to = 'T{node}', port = {TERMINAL} }}, \
                 {{ to = 'P{node}', port = {PLAIN_LINK} }}, {}]\n",
                outbound[node],
                more.unwrap_or(&"")
            )
        };
        let file = format!(
            "links = [{links}]\n\
             limits = {{ answer_timeout = '8s', delivery_timeout = '12s', stall_timeout = '10s', \
             link_timeout = '6s' }}\n{}",
            (0..NODES).map(node).collect::<String>()
        );
        let state = State {
            random,
            lives: array::from_fn(|_| None),
            arrivals: Vec::new(),
            tally: Tally::new(),
            healed: false,
        };
        let world = Arc::new(Self {
            network: Network::parse(&file).unwrap().into(),
            held: Mutex::default(),
            released: Notify::new(),
            state: state.into(),
            over: CancellationToken::new(),
        });
        for node in 0..NODES {
            world.start(node);
            tokio::spawn(world.over.clone().run_until_cancelled_owned(world.clone().receive(node)));
        }
        world
    }

    fn random(&self) -> Rng {
        self.state.lock().random.fork()
    }

    fn life(&self, node: usize) -> Option<Life> {
        self.state.lock().lives[node].clone()
    }

    fn count(&self, what: &str) {
        *self.state.lock().tally.entry(what.into()).or_default() += 1;
    }

    pub(super) fn tally(&self) -> Tally {
        self.state.lock().tally.clone()
    }

    pub(super) fn arrivals(&self) -> Vec<Arrival> {
        self.state.lock().arrivals.clone()
    }

    /// Nodes differ in their limits, so that a body can be refused at any hop.
    fn setup(self: &Arc<Self>, node: usize) -> Setup {
        let (sender, mailbox) = MailboxSender::with_mailbox();
        tokio::spawn(self.clone().take_messages(node, mailbox));
        let limits =
            Limits { message: self.random().u64(300..3000), ..self.network.limits.clone() };
        Setup {
            spec: self.network.nodes[node].clone(),
            network: Some(self.network.clone()),
            limits,
            apps: App::Mailbox(sender).into(),
            credentials: None,
        }
    }

    fn start(self: &Arc<Self>, node: usize) {
        if self.life(node).is_none() {
            let crashed = CancellationToken::new();
            let dialler =
                FaultyDialler { world: Arc::downgrade(self), from: node, crashed: crashed.clone() };
            let running = Node::new(self.setup(node), dialler, None);
            self.state.lock().lives[node] =
                Some(Life { node: running, ended: crashed.child_token(), crashed });
        }
    }

    async fn take_messages(self: Arc<Self>, node: usize, mut mailbox: Mailbox) {
        let mut random = self.random();
        while let Some(delivery) = mailbox.recv().await {
            let healed = self.state.lock().healed;
            match random.u8(..200) {
                0..8 if !healed => {
                    delivery.reject("no");
                    continue;
                }
                8 if !healed => sleep(Duration::from_secs(15)).await,
                _ => sleep(Duration::from_millis(random.u64(..10))).await,
            }
            let origin = delivery.path().next().and_then(|first| self.network.position(first).ok());
            let by_tables =
                walk(&*self.network, origin.unwrap(), Destination::parse(delivery.destination()));
            if !delivery.path().eq(by_tables.path().iter().map(Hop::node)) {
                self.count("delivered on a detour");
            }
            self.state.lock().arrivals.push((End::Application(node), delivery.accept()));
        }
    }

    /// Is the receiver at a node's terminal, in each of the node's lives.
    async fn receive(self: Arc<Self>, node: usize) {
        loop {
            sleep(Duration::from_millis(self.random().u64(..500))).await;
            let Some(life) = self.life(node) else { continue };
            let (near, far) = duplex(1 << self.random().u32(5..13));
            attach(&life.node, Port::new(TERMINAL).unwrap(), mortal(far, life.crashed), None);
            self.clone().read_at(End::Terminal(node), near).await;
        }
    }

    async fn read_at(self: Arc<Self>, end: End, stream: DuplexStream) {
        let arrive = |body| self.state.lock().arrivals.push((end, body));
        read_bodies(stream, &end.to_string(), self.random(), arrive).await;
    }

    /// Ends a node's life, and starts its next a little later.
    fn end(self: &Arc<Self>, node: usize, crash: bool) {
        let Some(life) = self.state.lock().lives[node].take() else { return };
        self.count(if crash { "crashes" } else { "drains" });
        life.ended.cancel();
        if crash {
            life.crashed.cancel();
            life.node.stop();
        }
        let world = self.clone();
        tokio::spawn(async move {
            life.node.drain().await;
            sleep(Duration::from_millis(world.random().u64(..1500))).await;
            world.start(node);
        });
    }

    pub(super) async fn inject_faults(self: Arc<Self>) {
        let mut random = self.random();
        loop {
            sleep(Duration::from_millis(random.u64(..2500))).await;
            let [one, other] = [(); 2].map(|()| random.usize(..NODES));
            match random.u8(..8) {
                0 => self.end(one, true),
                1 => self.end(one, false),
                2 => self.reload(one),
                kind => {
                    let directions =
                        [(one, other), (other, one)].into_iter().take(if kind < 5 { 1 } else { 2 });
                    self.count(if kind < 5 { "one-way cuts" } else { "partitions" });
                    let length = Duration::from_millis(random.u64(..30_000));
                    directions.for_each(|direction| {
                        _ = tokio::spawn(self.clone().hold(direction, length))
                    });
                }
            }
        }
    }

    fn reload(self: &Arc<Self>, node: usize) {
        let Some(life) = self.life(node) else { return };
        self.count("reloads");
        life.node.reconfigure(self.setup(node));
    }

    async fn hold(self: Arc<Self>, (from, to): (usize, usize), length: Duration) {
        self.held.lock()[from][to] = true;
        sleep(length).await;
        self.held.lock()[from][to] = false;
        self.released.notify_waiters();
    }

    async fn until_clear(&self, directions: &[[usize; 2]]) {
        while directions.iter().any(|&[from, to]| from != to && self.held.lock()[from][to]) {
            self.released.notified().await;
        }
    }

    pub(super) async fn heal(&self) {
        self.state.lock().healed = true;
        sleep(Duration::from_secs(90)).await;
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

    /// A client's connection to port 0, and a token that is cancelled if a fault ends it.
    pub(super) fn call(self: &Arc<Self>, node: usize) -> Option<(DuplexStream, CancellationToken)> {
        let life = self.life(node)?;
        let harmed = life.ended.child_token();
        Some((self.connect([node, node], &life, Port::LOCAL, harmed.clone()), harmed))
    }

    /// Attaches a new connection to `port` of the second node, and gives the first node's end.
    fn connect(
        self: &Arc<Self>,
        [from, to]: [usize; 2],
        life: &Life,
        port: Port,
        harmed: CancellationToken,
    ) -> DuplexStream {
        let size = 1 << self.random().u32(3..13);
        let ((near, near_pipe), (far, far_pipe)) = (duplex(size), duplex(size));
        let ((from_near, to_near), (from_far, to_far)) = (split(near_pipe), split(far_pipe));
        let (there, back) = (
            self.clone().pump([from, to], from_near, to_far),
            self.clone().pump([to, from], from_far, to_near),
        );
        tokio::spawn(async move {
            if tokio::try_join!(biased; there, back).is_err() {
                harmed.cancel();
            }
        });
        attach(&life.node, port, mortal(far, life.crashed.clone()), None);
        near
    }

    /// Carries one direction in pieces of any size. At some byte it may fail, or crash either end.
    async fn pump(
        self: Arc<Self>,
        [from, to]: [usize; 2],
        mut source: ReadHalf<DuplexStream>,
        mut sink: WriteHalf<DuplexStream>,
    ) -> io::Result<()> {
        let (mut random, mut buffer) = (self.random(), [0; 1024]);
        let reach = 1 << random.u32(3..12);
        let mut fuse = if random.u8(..14) == 0 { random.usize(1..reach) } else { usize::MAX };
        loop {
            let most = fuse.min(1 << random.u32(..11));
            let length = source.read(&mut buffer[..most]).await?;
            if random.u8(..4) == 0 {
                sleep(Duration::from_millis(random.u64(..20))).await;
            }
            self.until_clear(&[[from, to]]).await;
            if length == 0 {
                return sink.shutdown().await;
            }
            sink.write_all(&buffer[..length]).await?;
            fuse -= length;
            if fuse == 0 {
                fuse = usize::MAX;
                let healed = self.state.lock().healed;
                match random.u8(..4) {
                    _ if healed => {}
                    0 => self.end(from, true),
                    1 => self.end(to, true),
                    _ => {
                        self.count("broken connections");
                        return Err(io::ErrorKind::ConnectionReset.into());
                    }
                }
            }
        }
    }
}

struct FaultyDialler {
    world: Weak<World>,
    from: usize,
    crashed: CancellationToken,
}

impl Dialler for FaultyDialler {
    fn dial(&self, port: Port, _: Vec<SocketAddr>) -> BoxFuture<io::Result<Stream>> {
        let (world, from, crashed) =
            (self.world.upgrade().unwrap(), self.from, self.crashed.clone());
        let to = usize::from(port.number()) - 1;
        Box::pin(async move {
            if port.number() == PLAIN_LINK {
                let (near, far) = duplex(1 << world.random().u32(5..13));
                tokio::spawn(world.read_at(End::Plain(from), far));
                return Ok(mortal(near, crashed));
            }
            world.until_clear(&[[from, to], [to, from]]).await;
            let life = world.life(to).ok_or(io::ErrorKind::ConnectionRefused)?;
            let stream = world.connect(
                [from, to],
                &life,
                Port::new(from + 1).unwrap(),
                CancellationToken::new(),
            );
            Ok(mortal(stream, crashed))
        })
    }
}

/// A node's end of a stream. A node that has crashed gets no last words out.
fn mortal(stream: DuplexStream, crashed: CancellationToken) -> Stream {
    let (reader, writer) = split(stream);
    Box::new(join(reader, MortalWriter { writer, crashed }))
}

impl Duplex for Join<ReadHalf<DuplexStream>, MortalWriter> {}

struct MortalWriter {
    writer: WriteHalf<DuplexStream>,
    crashed: CancellationToken,
}

impl AsyncWrite for MortalWriter {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        match self.crashed.is_cancelled() {
            true => Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())),
            false => Pin::new(&mut self.writer).poll_write(cx, bytes),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_shutdown(cx)
    }
}
