//! A whole network, once its file has been checked.

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use super::{
    limits::Limits,
    spec::{NodeSpec, PortSpec},
};
use crate::{
    engine::{Dialect, FarEnd, Router, Topology},
    protocol::{Name, Port},
    routing::RouteSource,
    text::{FileError, Source, quoted, some_of},
};

/// A checked network file: nodes, the links between them, and their routes.
#[derive(Debug)]
pub struct Network {
    pub(crate) nodes: Vec<Arc<NodeSpec>>,
    pub(crate) limits: Limits,
    /// The folder of `[tls]`.
    pub(crate) certificates: Option<PathBuf>,
    pub(crate) source: Source,
    pub(super) positions: HashMap<Name, usize>,
}

impl Network {
    /// The node called `name`; the error lists the ones there are.
    pub(crate) fn node(&self, name: &str) -> Result<&Arc<NodeSpec>, FileError> {
        Ok(&self.nodes[self.position(name)?])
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

    /// A warning for each port of `node` that strangers on other machines could use.
    pub(crate) fn exposed_ports(&self, node: &NodeSpec) -> impl Iterator<Item = String> {
        node.ports.iter().filter_map(move |(&port, PortSpec { listen, .. })| {
            let has_tls = self.certificates.is_some() && node.neighbour(port).is_some();
            (!listen.host.is_loopback() && !has_tls && node.allow.is_none()).then(|| {
                format!("{} port {port} listens on {listen} with neither TLS nor `allow`, so anyone who reaches it can send", node.name)
            })
        })
    }

    pub(crate) fn position(&self, name: &str) -> Result<usize, FileError> {
        self.positions.get(name).copied().ok_or_else(|| {
            let known = some_of(self.nodes.iter().map(|node| &node.name));
            let cause = format!("there is no node {}; the nodes are {known}", quoted(name));
            FileError::whole_file(self.source.name(), cause)
        })
    }
}

impl Topology for Network {
    fn router(&self, node: usize) -> Router<'_> {
        self.nodes[node].router(&self.limits)
    }

    fn across(&self, node: usize, port: Port) -> Option<FarEnd> {
        // The far end of a plain link is not heard.
        let peer = self.nodes[node].peer(port).filter(|peer| peer.dialect == Dialect::Full)?;
        let far = peer.neighbour.as_ref()?;
        let node = self.positions[&far.node];
        Some(FarEnd {
            node,
            port: far.port,
            dialect: self.nodes[node].ports[&far.port].role.dialect(),
        })
    }
}
