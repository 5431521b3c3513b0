//! One node as the network file describes it.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf};

use ipnet::IpNet;

use super::{endpoint::Endpoint, limits::Limits};
use crate::{
    engine::{Dialect, Router},
    protocol::{Name, Port},
    routing::Table,
};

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
            Self::Application | Self::Terminal => Dialect::Full,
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
