//! A whole network, once its file has been checked.

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use foldhash::HashMap;

use super::{
    fault::Fault, fleet::Fleet, folds::Folds, groups::Groups, limits::Limits, listeners::Machine,
    spec::NodeSpec,
};
use crate::{
    engine::{Ability, Applications, FarEnd, Link, Member, Mesh, Place, Router, Terms, Topology},
    protocol::{Hop, Mode, Name, Origin, Port, Reply, With},
    routing::{RouteSource, split_application},
    text::{FileError, Source, quoted, some_of},
};

/// A checked network file: nodes, the links between them, and their routes.
#[derive(Debug)]
pub struct Network {
    pub(crate) nodes: Vec<Arc<NodeSpec>>,
    /// For each node.
    pub(super) links: Vec<Vec<Link>>,
    pub(super) failover: bool,
    pub(super) digest: OnceLock<String>,
    pub(crate) limits: Limits,
    /// The folder of `[tls]`.
    pub(crate) certificates: Option<PathBuf>,
    /// Sessions between nodes are sealed from end to end.
    pub(crate) is_sealed: bool,
    pub(crate) groups: Groups,
    /// For a file with an `owner`.
    pub(crate) fleet: Option<Fleet>,
    pub(super) folds: Folds,
    pub(crate) source: Source,
    pub(super) positions: HashMap<Name, usize>,
    /// In the order of the file.
    pub(super) warnings: Vec<Fault>,
    pub(super) stores: Vec<StoreSite>,
}

/// Where a node keeps its store.
#[derive(Debug)]
pub(super) struct StoreSite {
    pub(super) node: usize,
    pub(super) machine: Machine,
    /// Where `store` stands in the file.
    pub(super) at: usize,
}

impl Network {
    /// One node, whose links all lead outside.
    pub(crate) fn of_one(node: Arc<NodeSpec>, limits: Limits) -> Self {
        Self {
            positions: [(node.name.clone(), 0)].into_iter().collect(),
            nodes: vec![node],
            links: vec![Vec::new()],
            failover: false,
            digest: OnceLock::new(),
            limits,
            certificates: None,
            is_sealed: false,
            groups: Groups::new(),
            fleet: None,
            folds: Folds::default(),
            source: Source::default(),
            warnings: Vec::new(),
            stores: Vec::new(),
        }
    }

    /// The node called `name`; the error lists the ones there are.
    pub(crate) fn node(&self, name: &str) -> Result<&Arc<NodeSpec>, FileError> {
        Ok(&self.nodes[self.position(name)?])
    }

    /// Whether the links between its nodes are TLS.
    pub(crate) fn has_tls(&self) -> bool {
        self.certificates.is_some() || self.fleet.is_some()
    }

    /// Tells this version of the file from others.
    pub(crate) fn digest(&self) -> &str {
        self.digest.get_or_init(|| {
            let digest = ring::digest::digest(&ring::digest::SHA256, self.source.bytes());
            digest.as_ref()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
        })
    }

    /// `reply` is where the routes take `to` from port 0 of `start`. Gives it as it is once the
    /// application there has had its say. With no `mode`, the session is one that would suit it.
    pub(crate) fn ask_application(
        &self,
        start: usize,
        to: &str,
        mode: Option<Mode>,
        reply: Reply,
    ) -> Reply {
        let arrives = |last: &&Hop| reply.code.is_accepted() && last.port == Some(Port::LOCAL);
        let Some(last) = reply.path.last().filter(arrives) else { return reply };
        let (node, (_, name)) = (&self.nodes[self.positions[&last.node]], split_application(to));
        if self.fleet.is_some() && name.is_none() && node.app.is_none() && mode.is_none() {
            // As for `trace`, the node itself is reached.
            return reply;
        }
        let taken = node.terms(name).and_then(|terms| {
            let suiting = match terms.ability {
                Ability::Streams | Ability::Folder { .. } => Mode::Stream,
                _ => Mode::Messages,
            };
            let origin = Some(Origin { node: self.nodes[start].name.clone(), port: Port::LOCAL });
            terms.check(&With { mode: mode.unwrap_or(suiting), origin, ..With::default() })
        });
        match taken {
            Ok(()) => reply,
            Err(mut refusal) => {
                refusal.path = reply.path;
                refusal
            }
        }
    }

    /// Where a route comes from, in a word or two.
    pub(crate) fn describe(&self, source: RouteSource) -> String {
        match source {
            RouteSource::Written(offset) => format!("line {}", self.source.indexed_line_of(offset)),
            RouteSource::OwnSubnet(offset) => {
                format!("own subnet, line {}", self.source.indexed_line_of(offset))
            }
            RouteSource::OwnName => "own name".into(),
            RouteSource::Automatic => "automatic".into(),
        }
    }

    pub(crate) fn position(&self, name: &str) -> Result<usize, FileError> {
        self.positions.get(name).copied().ok_or_else(|| {
            let known = some_of(self.nodes.iter().map(|node| &node.name));
            let cause = format!("there is no node {}; the nodes are {known}", quoted(name));
            FileError::whole_file(self.source.name(), cause)
        })
    }
}

impl Mesh for Network {
    fn position(&self, name: &str) -> Option<usize> {
        self.positions.get(name).copied()
    }

    fn has_port(&self, node: usize, port: Port) -> bool {
        self.nodes[node].ports.contains_key(&port)
    }

    fn member(&self, node: usize) -> Member<'_> {
        let NodeSpec { name, table, is_transit, store, .. } = &*self.nodes[node];
        Member {
            name,
            table,
            links: &self.links[node],
            is_transit: *is_transit,
            has_store: store.is_some(),
        }
    }

    fn has_failover(&self) -> bool {
        self.failover
    }
}

impl Applications for Network {
    fn terms(&self, node: usize, name: Option<&str>) -> Result<Terms<'_>, Reply> {
        self.nodes[node].terms(name)
    }
}

impl Topology for Network {
    fn router(&self, node: usize) -> Router<'_> {
        let NodeSpec { name, table, .. } = &*self.nodes[node];
        Router { name, table, hop_limit: self.limits.hops, place: Place { mesh: self, node } }
    }

    fn across(&self, node: usize, port: Port) -> Option<FarEnd> {
        // The far end of a plain link is not heard.
        let peer = self.nodes[node].peer(port).filter(|peer| !peer.capabilities.is_plain())?;
        let far = peer.neighbour.as_ref()?;
        let node = self.positions[&far.node];
        Some(FarEnd {
            node,
            port: far.port,
            capabilities: self.nodes[node].ports[&far.port].role.capabilities(),
        })
    }
}
