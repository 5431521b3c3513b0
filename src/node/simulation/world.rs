//! Nodes joined by streams that misbehave.

use std::{
    array, io,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll},
    time::Duration,
};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::{
    io::{
        AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf, duplex, join,
        split,
    },
    sync::watch,
    time::sleep,
};
use tokio_util::sync::CancellationToken;

use super::Tally;
use crate::{
    Mailbox, Network,
    network::{Endpoint, Limits},
    node::{App, Node, Setup, app::MailboxSender},
    protocol::Port,
    transport::{BoxFuture, Dialler, Stream},
};

pub(super) const NODES: usize = 5;

/// A message that an application took, and the node where it did.
pub(super) type Arrival = (usize, Vec<u8>);

pub(super) struct World {
    network: Network,
    /// Whether bytes from one node to another are held back.
    held: watch::Sender<[[bool; NODES]; NODES]>,
    state: Mutex<State>,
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
    /// A tree with one more link. `LOOP` goes back and forth between the first two nodes.
    pub(super) fn new(mut random: Rng) -> Arc<Self> {
        let mut pairs: Vec<_> =
            (1..NODES).map(|far| (random.usize(far.saturating_sub(2)..far), far)).collect();
        pairs.extend(random.bool().then_some((0, NODES - 1)));
        let links: String =
            pairs.iter().map(|(a, b)| format!("['N{a}:{}', 'N{b}:{}'],", b + 1, a + 1)).collect();
        let nodes: String =
            (0..NODES).map(|node| format!("nodes.N{node}.address = 'n{node}:1'\n")).collect();
        let file = format!(
            "links = [{links}]\n{nodes}\
             nodes.N0.routes = [{{ to = 'LOOP', port = 2 }}]\nnodes.N1.routes = [{{ to = 'LOOP', port = 1 }}]\n\
             limits = {{ answer_timeout = '8s', delivery_timeout = '12s', stall_timeout = '10s' }}"
        );
        let state = State {
            random,
            lives: array::from_fn(|_| None),
            arrivals: Vec::new(),
            tally: Tally::new(),
            healed: false,
        };
        let world = Arc::new(Self {
            network: Network::parse(&file).unwrap(),
            held: watch::Sender::default(),
            state: state.into(),
        });
        (0..NODES).for_each(|node| world.start(node));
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
            limits,
            app: App::Mailbox(sender),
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
            self.state.lock().arrivals.push((node, delivery.accept()));
        }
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
        self.held.send_modify(|held| held[from][to] = true);
        sleep(length).await;
        self.held.send_modify(|held| held[from][to] = false);
    }

    pub(super) async fn heal(&self) {
        self.state.lock().healed = true;
        sleep(Duration::from_secs(600)).await;
    }

    pub(super) async fn expect_idle(&self) {
        let nodes: Vec<_> = (0..NODES).map(|node| self.life(node).unwrap().node).collect();
        sleep(Duration::from_secs(60)).await;
        nodes.iter().for_each(|node| node.pool.expire());
        sleep(Duration::from_secs(60)).await;
        assert!(nodes.iter().all(|node| node.tasks.is_empty()), "a task outlives its connection");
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
        life.node.attach(port, mortal(far, life.crashed.clone()), None);
        near
    }

    /// Carries one direction in pieces of any size. At some byte it may fail, or crash either end.
    async fn pump(
        self: Arc<Self>,
        [from, to]: [usize; 2],
        mut source: ReadHalf<DuplexStream>,
        mut sink: WriteHalf<DuplexStream>,
    ) -> io::Result<()> {
        let (mut random, mut held, mut buffer) = (self.random(), self.held.subscribe(), [0; 1024]);
        let reach = 1 << random.u32(3..12);
        let mut fuse = if random.u8(..14) == 0 { random.usize(1..reach) } else { usize::MAX };
        loop {
            let most = fuse.min(1 << random.u32(..11));
            let length = source.read(&mut buffer[..most]).await?;
            if random.u8(..4) == 0 {
                sleep(Duration::from_millis(random.u64(..20))).await;
            }
            _ = held.wait_for(|held| from == to || !held[from][to]).await;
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
    fn dial(&self, port: Port, _: &Endpoint) -> BoxFuture<io::Result<Stream>> {
        let (world, from, crashed) =
            (self.world.upgrade().unwrap(), self.from, self.crashed.clone());
        let to = usize::from(port.number()) - 1;
        Box::pin(async move {
            _ = world.held.subscribe().wait_for(|held| !held[from][to] && !held[to][from]).await;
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
