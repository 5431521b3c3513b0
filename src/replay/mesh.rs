//! The MTAs of one scenario as nodes: port `n` of each leads to the `n`th.

use std::{
    collections::{BTreeSet, HashMap},
    future::poll_fn,
    io,
    net::SocketAddr,
    sync::{Arc, OnceLock, Weak},
};

use super::loopback::{LONGEST_LINE, Loopback, MOST_IDLE, TIMEOUT};
use crate::{
    engine::{Dialect, FarEnd, Router, Topology},
    node::{Node, Running, attach},
    peer::poll_reply,
    protocol::{Command, Name, Port, Reply, Vocabulary, write_command},
    routing::{Table, X400Address},
    transport::{BoxFuture, BufferedStream, Dialler, Stream, within},
};

#[derive(Clone)]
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
        Router { name, table, hop_limit: self.0.len(), place: None }
    }

    fn across(&self, node: usize, port: Port) -> Option<FarEnd> {
        Some(FarEnd {
            node: Self::node_behind(port)?,
            port: Self::port_to(node),
            dialect: Dialect::Full,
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
    pub(super) async fn start(Mesh(mtas): Mesh) -> io::Result<Self> {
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
            Running(loopback.node(name, table, links.into_iter(), Dialect::Full, dialler))
        };
        let nodes: Vec<_> = mtas.into_iter().zip(links).enumerate().map(start).collect();
        directory.get_or_init(|| nodes.iter().map(|node| Arc::downgrade(&node.0)).collect());
        Ok(Self { nodes, loopback, clients: HashMap::new() })
    }

    /// The reply of node `start` to a `TO` at its port 0.
    pub(super) async fn trace(
        &mut self,
        start: usize,
        address: X400Address<'_>,
    ) -> io::Result<Reply> {
        let mut stream = match self.clients.remove(&start) {
            Some(stream) => stream,
            None => {
                let (theirs, ours) = self.loopback.pair().await?;
                attach(&self.nodes[start].0, Port::LOCAL, Box::new(theirs), None);
                BufferedStream::new(Box::new(ours))
            }
        };
        for command in [Command::Via(""), Command::To(&address.to_string()), Command::Quit] {
            write_command(command, stream.queue());
        }
        let exchange = async {
            stream.flush().await?;
            let limit = 16 * LONGEST_LINE;
            let mut reply =
                async || poll_fn(|cx| poll_reply(&mut stream, cx, Vocabulary::Via, limit)).await;
            Ok([reply().await?, reply().await?, reply().await?])
        };
        let [_via, to, _quit] = within(TIMEOUT, "no answer", exchange).await?;
        if self.clients.len() < MOST_IDLE {
            self.clients.insert(start, stream);
        }
        self.loopback.expect_no_fault(to)
    }
}
