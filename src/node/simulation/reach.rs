//! Random networks with failures, in which a `TO` must be accepted exactly when a path is up.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::pending,
    io,
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use fastrand::Rng;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, split},
    time::sleep,
};
use tokio_util::sync::CancellationToken;

use super::{Tally, plan::Plan, released_node};
use crate::{
    Network,
    app::App,
    engine::walk_round,
    node::{Node, Running, Setup, attach},
    protocol::Port,
    transport::{BoxFuture, Dialler, MemoryStream, Stream},
};

/// The nodes of a [`Plan`], and the firewalls between them.
pub(super) struct World {
    plan: Plan,
    pub(super) network: Arc<Network>,
    /// A released node has none.
    nodes: OnceLock<BTreeMap<usize, Running>>,
    /// By caller and callee. Once cancelled, those connections carry nothing, and no dial ends.
    cuts: BTreeMap<(usize, usize), CancellationToken>,
    /// Once cancelled, the node's connections close, and it refuses dials.
    kills: Vec<CancellationToken>,
    offers: AtomicU64,
}

pub(super) async fn simulate(mut random: Rng) -> Tally {
    let plan = Plan::random(&mut random);
    let world = Arc::new(World {
        network: Arc::new(Network::parse(&plan.file()).unwrap()),
        nodes: OnceLock::new(),
        cuts: plan.directions().map(|pair| (pair, CancellationToken::new())).collect(),
        kills: (0..plan.size).map(|_| CancellationToken::new()).collect(),
        offers: AtomicU64::new(0),
        plan,
    });
    let (plan, mut tally) = (&world.plan, Tally::new());
    world.start();
    // The failures come before the first dial, or once every link is up.
    sleep(Duration::from_secs(random.u64(..2) * 3)).await;
    world.fail();
    // And the senders come before or after the heartbeats have found them.
    sleep(Duration::from_secs(random.u64(..2) * 8)).await;

    let senders: Vec<_> = (0..plan.size).filter(|&node| plan.is_alive(node)).collect();
    for _ in 0..12 {
        let (Some(&from), to) = (random.choice(&senders), random.usize(..plan.size)) else { break };
        let reply = world.trace(from, to).await;
        let (offers, is_accepted) = (world.offers.swap(0, Relaxed), reply.starts_with('1'));
        let context = format!("N{from} to N{to}: {reply}\n{plan:?}\n{}", plan.file());
        assert_eq!(is_accepted, plan.has_path(&world.network, from, to), "{context}");
        assert!(offers <= plan.directions().count() as u64, "{offers} offers for {context}");
        if plan.released.is_empty() {
            let failure = |node, port| {
                Plan::far_end(port).filter(|&far| !plan.is_up(node, far)).map(|_| "down".into())
            };
            let walked = walk_round(&*world.network, from, &format!("N{to}"), failure).to_string();
            assert_eq!(walked.split(" -- ").next(), reply.split(" -- ").next(), "{context}");
        }

        let is_detour = is_accepted && !plan.preferred_path_is_up(&world.network, from, to);
        let outcome = if is_detour { "accepted on a detour" } else { &reply[..3] };
        *tally.entry(format!("TO {outcome}")).or_default() += 1;
        *tally.entry(format!("TO with under {:2} offers", (offers / 5 + 1) * 5)).or_default() += 1;
        let passed: BTreeSet<_> = reply.split([' ', ':']).collect();
        if is_detour && plan.released.iter().any(|node| passed.contains(&*format!("N{node}"))) {
            *tally.entry("detours through a released node".into()).or_default() += 1;
        }
    }
    tally
}

impl World {
    fn start(self: &Arc<Self>) {
        let start = |node| {
            let setup = Setup {
                spec: Arc::clone(&self.network.nodes[node]),
                network: self.network.clone(),
                limits: self.network.limits.clone(),
                apps: App::Discard.into(),
                credentials: None,
                store: None,
            };
            (node, Running(Node::new(setup, PlanDialler(Arc::downgrade(self), node), None)))
        };
        let new = (0..self.plan.size).filter(|node| !self.plan.released.contains(node));
        self.nodes.get_or_init(|| new.map(start).collect());
    }

    fn fail(&self) {
        self.plan.killed.iter().for_each(|&node| self.kills[node].cancel());
        let cuts = self.cuts.iter().filter(|((from, to), _)| self.plan.is_cut(*from, *to));
        cuts.for_each(|(_, cut)| cut.cancel());
    }

    async fn trace(self: &Arc<Self>, from: usize, to: usize) -> String {
        let (near, far) = MemoryStream::pair(4096);
        self.accept(from, Port::LOCAL, far);
        let mut lines = BufReader::new(near).lines();
        lines.get_mut().write_all(format!("VIA:\nTO:N{to}\n").as_bytes()).await.unwrap();
        assert_eq!(lines.next_line().await.unwrap().unwrap(), "100");
        lines.next_line().await.unwrap().unwrap()
    }

    fn accept(self: &Arc<Self>, node: usize, port: Port, stream: MemoryStream) {
        match self.nodes.get().unwrap().get(&node) {
            Some(running) => attach(&running.0, port, Box::new(stream), None),
            None => _ = tokio::spawn(released_node::serve(self.clone(), node, port, stream)),
        }
    }

    pub(super) async fn dial(self: Arc<Self>, from: usize, to: usize) -> io::Result<MemoryStream> {
        assert!(!self.plan.outbound.contains(&(to, from)), "an outbound port was dialled");
        let (cut, kills) =
            (self.cuts[&(from, to)].clone(), [from, to].map(|end| self.kills[end].clone()));
        if cut.is_cancelled() {
            return pending().await;
        }
        if kills.iter().any(CancellationToken::is_cancelled) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let ((near, near_pipe), (far, far_pipe)) =
            (MemoryStream::pair(4096), MemoryStream::pair(4096));
        // A shared port reads its link from the connection.
        self.accept(to, Plan::port_to(from), far);
        tokio::spawn(async move {
            let ((from_near, to_near), (from_far, to_far)) = (split(near_pipe), split(far_pipe));
            let (mut there, mut back) =
                (Box::pin(self.pump(from_near, to_far)), Box::pin(self.pump(from_far, to_near)));
            tokio::select! {
                biased;
                () = cut.cancelled() => pending().await,
                () = kills[0].cancelled() => {}
                () = kills[1].cancelled() => {}
                _ = &mut there => {}
                _ = &mut back => {}
            }
        });
        Ok(near)
    }

    async fn pump(
        &self,
        mut source: impl AsyncRead + Unpin,
        mut sink: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let mut buffer = [0; 4096];
        while let length @ 1.. = source.read(&mut buffer).await? {
            let offers = memchr::memmem::find_iter(&buffer[..length], b"TO:").count();
            self.offers.fetch_add(offers as u64, Relaxed);
            sink.write_all(&buffer[..length]).await?;
        }
        Ok(())
    }
}

struct PlanDialler(std::sync::Weak<World>, usize);

impl Dialler for PlanDialler {
    fn dial(&self, port: Port, _: Vec<SocketAddr>) -> BoxFuture<io::Result<Stream>> {
        let (world, from) = (self.0.upgrade(), self.1);
        Box::pin(async move {
            let dial =
                world.ok_or(io::ErrorKind::NetworkDown)?.dial(from, Plan::far_end(port).unwrap());
            Ok(Box::new(dial.await?) as Stream)
        })
    }
}
