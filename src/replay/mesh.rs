//! The MTAs of one scenario as nodes: port `n` of each leads to the `n`th.

use std::{
    collections::{BTreeSet, HashMap},
    future::poll_fn,
    io,
    net::SocketAddr,
    sync::{Arc, OnceLock, Weak},
};

use rustix::process::{Resource, getrlimit};
use tokio::task::JoinSet;

use super::{
    loopback::{LONGEST_LINE, Loopback, MOST_IDLE, TIMEOUT},
    no_file,
};
use crate::{
    engine::{FarEnd, Router, Topology},
    node::{Node, Running, attach},
    peer::poll_reply,
    protocol::{Capabilities, Command, Name, Port, Reply, write_command},
    routing::Table,
    transport::{BoxFuture, BufferedStream, Dialler, Stream, within},
};

pub(super) struct Mesh(pub(super) Vec<(Name, Table)>);

impl Mesh {
    pub(super) fn port_to(node: usize) -> Port {
        Port::new(node + 1).expect("a scenario has no more MTAs than there are ports")
    }

    pub(super) fn node_behind(port: Port) -> Option<usize> {
        usize::from(port.number()).checked_sub(1)
    }
}

impl Topology for Mesh {
    fn router(&self, node: usize) -> Router<'_> {
        let (name, table) = &self.0[node];
        no_file::router(name, table, self.0.len())
    }

    fn across(&self, node: usize, port: Port) -> Option<FarEnd> {
        Some(FarEnd {
            node: Self::node_behind(port)?,
            port: Self::port_to(node),
            capabilities: Capabilities::ALL,
        })
    }
}

/// A running node for each MTA, joined by real sockets.
pub(super) struct LiveMesh {
    nodes: Vec<Running>,
    loopback: Arc<Loopback>,
    /// Connections to port 0, by node.
    clients: HashMap<usize, BufferedStream>,
}

/// A `TO` for port 0 of a node: that node, and the address.
type Trace = (usize, String);

/// The replies that are held at once have at most so many hops, which bounds their memory.
const MOST_HOPS_HELD: usize = 64 * 1024;

/// The most hops that the sessions which are open at once may have, unless there is only one.
///
/// A hop takes two descriptors, and each node keeps the connections that it has had open at once.
fn most_hops_open() -> usize {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (descriptors / 32).min(128) as usize
}

#[derive(Clone)]
struct MeshDialler {
    from: usize,
    nodes: Arc<OnceLock<Vec<Weak<Node>>>>,
    loopback: Arc<Loopback>,
}

impl Dialler for MeshDialler {
    fn dial(&self, port: Port, _: Vec<SocketAddr>) -> BoxFuture<io::Result<Stream>> {
        let Self { from, nodes, loopback } = self.clone();
        Box::pin(async move {
            let far = Mesh::node_behind(port).and_then(|far| nodes.get()?.get(far)?.upgrade());
            let far = far.ok_or(io::ErrorKind::ConnectionRefused)?;
            let (theirs, ours) = loopback.pair_for_node().await?;
            attach(&far, Mesh::port_to(from), Box::new(theirs), None);
            Ok(Box::new(ours) as Stream)
        })
    }
}

impl LiveMesh {
    pub(super) async fn start(Mesh(mtas): &Mesh) -> io::Result<Self> {
        let mut links = vec![BTreeSet::new(); mtas.len()];
        for (near, (_, table)) in mtas.iter().enumerate() {
            for far in table.entries().iter().filter_map(|entry| Mesh::node_behind(entry.port)) {
                links[near].insert(Mesh::port_to(far));
                links[far].insert(Mesh::port_to(near));
            }
        }
        let (loopback, directory) = (Loopback::new().await?, Arc::<OnceLock<_>>::default());
        let start = |(from, ((name, table), links)): (usize, (_, BTreeSet<_>))| {
            let dialler =
                MeshDialler { from, nodes: directory.clone(), loopback: loopback.clone() };
            Running(loopback.node(name, table, links.into_iter(), Capabilities::ALL, dialler))
        };
        let nodes: Vec<_> = mtas.iter().cloned().zip(links).enumerate().map(start).collect();
        directory.get_or_init(|| nodes.iter().map(|node| Arc::downgrade(&node.0)).collect());
        Ok(Self { nodes, loopback, clients: HashMap::new() })
    }

    /// How many traces [`Self::trace_all`] may be given.
    pub(super) fn most_at_once(&self) -> usize {
        MOST_HOPS_HELD / self.nodes.len().max(1)
    }

    /// The reply to each of the `traces` that is there.
    ///
    /// Several nodes are asked at once. Each gets its addresses in sorted order, since like ones take
    /// like paths, and a `TO` is cheapest where it can follow the last.
    pub(super) async fn trace_all(
        &mut self,
        traces: &[Option<Trace>],
    ) -> io::Result<Vec<Option<Reply>>> {
        let mut sorted: Vec<_> =
            traces.iter().zip(0..).filter_map(|(trace, at)| Some((trace.as_ref()?, at))).collect();
        sorted.sort_unstable();
        let mut by_node = sorted.chunk_by(|((a, _), _), ((b, _), _)| a == b);
        let (mut replies, mut exchanges) = (vec![None; traces.len()], JoinSet::new());
        let at_once = (most_hops_open() / self.nodes.len()).max(1);
        loop {
            while exchanges.len() < at_once
                && let Some(group @ &[(&(node, _), _), ..]) = by_node.next()
            {
                let mut stream = self.client(node).await?;
                write_command(Command::Via(""), stream.queue());
                for ((_, address), _) in group {
                    write_command(Command::To(address), stream.queue());
                }
                write_command(Command::Quit, stream.queue());
                let places: Vec<usize> = group.iter().map(|&(_, at)| at).collect();
                exchanges.spawn(async move {
                    let replies = exchange(&mut stream, places.len() + 2).await;
                    (node, stream, places, replies)
                });
            }
            let Some(done) = exchanges.join_next().await else { return Ok(replies) };
            let (node, stream, places, heard) = done?;
            for (at, reply) in places.into_iter().zip(heard?.into_iter().skip(1)) {
                replies[at] = Some(self.loopback.expect_no_fault(reply)?);
            }
            if self.clients.len() < MOST_IDLE {
                self.clients.insert(node, stream);
            }
        }
    }

    async fn client(&mut self, node: usize) -> io::Result<BufferedStream> {
        if let Some(stream) = self.clients.remove(&node) {
            return Ok(stream);
        }
        let (theirs, ours) = self.loopback.pair().await?;
        attach(&self.nodes[node].0, Port::LOCAL, Box::new(theirs), None);
        Ok(BufferedStream::new(Box::new(ours)))
    }
}

/// Sends the `count` commands that are queued on `stream`, and gives their replies.
async fn exchange(stream: &mut BufferedStream, count: usize) -> io::Result<Vec<Reply>> {
    let mut replies = Vec::with_capacity(count);
    while replies.len() < count {
        let reply = poll_fn(|cx| {
            _ = stream.poll_flush(cx)?;
            poll_reply(stream, cx, Capabilities::VIA, 16 * LONGEST_LINE)
        });
        replies.push(within(TIMEOUT, "no answer", reply).await?);
    }
    Ok(replies)
}
