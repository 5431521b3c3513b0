//! The network file, checked into a [`Network`].
//!
//! Nothing here opens a socket or looks up a host name.

mod auto_routes;
mod build;
mod check;
mod endpoint;
mod file;
mod limits;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytesize::ByteSize;
pub(crate) use check::{Severity, check};
pub(crate) use endpoint::{Endpoint, Host};
use ipnet::IpNet;
pub(crate) use limits::Limits;

use crate::{
    engine::{Dialect, Router, Topology},
    protocol::{Name, Port},
    routing::{RouteSource, Table},
    text::{FileError, Source, quoted},
};

/// A checked network file: nodes, the links between them, and their routes.
#[derive(Debug)]
pub struct Network {
    pub(crate) nodes: Vec<Arc<NodeSpec>>,
    pub(crate) limits: Limits,
    /// The folder of `[tls]`.
    pub(crate) certificates: Option<PathBuf>,
    pub(crate) source: Source,
    positions: HashMap<Name, usize>,
}

impl Network {
    const LARGEST_FILE: ByteSize = ByteSize::mib(64);

    /// Reads and checks a network file. Relative paths in it start at its folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, FileError> {
        let path = path.as_ref();
        let source = Source::open(path, Self::LARGEST_FILE)?;
        build::network(source, path.parent().unwrap_or(path))
    }

    /// Checks the text of a network file. Relative paths in it start at the current folder.
    pub fn parse(text: &str) -> Result<Self, FileError> {
        build::network(Source::read("network", text.as_bytes(), Self::LARGEST_FILE)?, Path::new(""))
    }

    /// The built-in copy of `config/demo.toml`.
    pub(crate) fn demo() -> Result<Self, FileError> {
        let text = include_bytes!("../../config/demo.toml");
        build::network(Source::new("demo.toml", text.to_vec())?, Path::new(""))
    }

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

    fn across(&self, node: usize, port: Port) -> Option<(usize, Port)> {
        // The far end of a plain link is not heard.
        let peer = self.nodes[node].peer(port).filter(|peer| peer.dialect == Dialect::WithVia)?;
        peer.neighbour.as_ref().map(|far| (self.positions[&far.node], far.port))
    }
}

#[derive(Debug)]
pub(crate) struct NodeSpec {
    pub(crate) name: Name,
    /// Port 0 is always there.
    pub(crate) ports: BTreeMap<Port, PortSpec>,
    pub(crate) table: Table,
    pub(crate) app: AppSpec,
    /// `None` lets anyone connect.
    pub(crate) allow: Option<Vec<IpNet>>,
}

impl NodeSpec {
    pub(crate) fn router(&self, limits: &Limits) -> Router<'_> {
        Router { name: &self.name, table: &self.table, hop_limit: limits.hops }
    }

    /// Port 0 on loopback stays open to the node's own machine, whatever `allow` says.
    pub(crate) fn admits(&self, port: Port, from: IpAddr) -> bool {
        let is_private = port.is_local() && self.ports[&port].listen.host.is_loopback();
        let lists =
            |ranges: &Vec<IpNet>| ranges.iter().any(|range| range.contains(&from.to_canonical()));
        is_private || self.allow.as_ref().is_none_or(lists)
    }

    pub(crate) fn peer(&self, port: Port) -> Option<&PeerSpec> {
        match &self.ports.get(&port)?.role {
            Role::Link(peer) => Some(peer),
            Role::Application | Role::Terminal => None,
        }
    }

    /// What is behind `port`, in a word or two.
    pub(crate) fn leads_to(&self, port: Port) -> String {
        match self.peer(port) {
            Some(PeerSpec { neighbour: Some(far), .. }) => far.node.to_string(),
            Some(PeerSpec { address, .. }) => address.to_string(),
            None if port.is_local() => "application".into(),
            None => "terminal".into(),
        }
    }

    /// The node of the same file that `port` leads to.
    pub(crate) fn neighbour(&self, port: Port) -> Option<&Neighbour> {
        self.peer(port)?.neighbour.as_ref()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PortSpec {
    pub(crate) listen: Endpoint,
    pub(crate) role: Role,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Application,
    Terminal,
    Link(PeerSpec),
}

impl Role {
    pub(crate) fn dialect(&self) -> Dialect {
        match self {
            Self::Link(peer) => peer.dialect,
            Self::Application | Self::Terminal => Dialect::WithVia,
        }
    }
}

/// What is at the other end of a link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PeerSpec {
    pub(crate) address: Endpoint,
    pub(crate) dialect: Dialect,
    /// `None` for a peer outside the file.
    pub(crate) neighbour: Option<Neighbour>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Neighbour {
    pub(crate) node: Name,
    pub(crate) port: Port,
}

/// What port 0 does with a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum AppSpec {
    Print,
    Discard,
    Inbox(PathBuf),
    Exec(Program),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Program {
    pub(crate) name: String,
    pub(crate) arguments: Vec<String>,
    pub(crate) folder: PathBuf,
}

/// The first few `items`, for an error message.
fn some_of(items: impl ExactSizeIterator<Item = impl ToString>) -> String {
    const SHOWN: usize = 12;
    let rest = if items.len() > SHOWN { ", …" } else { "" };
    items.take(SHOWN).map(|item| item.to_string()).collect::<Vec<_>>().join(", ") + rest
}
