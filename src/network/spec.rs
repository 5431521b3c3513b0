//! One node as the network file describes it.

use std::{collections::BTreeMap, fmt, mem, net::IpAddr, path::PathBuf, sync::Arc};

use ipnet::IpNet;

use super::{fleet::Public, link_faults::LinkFault};
use crate::{
    engine::{Ability, Terms},
    protocol::{Capabilities, Endpoint, Name, Origin, Port, Reply},
    routing::{Reach, Table},
};

#[derive(Clone, Debug)]
pub(crate) struct NodeSpec {
    pub(crate) name: Name,
    /// Port 0 is always there.
    pub(crate) ports: BTreeMap<Port, PortSpec>,
    pub(crate) table: Table,
    /// For a destination that names none. Only a node of a fleet can be without.
    pub(crate) app: Option<Application>,
    pub(crate) apps: BTreeMap<Name, Application>,
    pub(crate) forwards: Vec<Forward>,
    /// `None` lets anyone connect.
    pub(crate) allow: Option<Vec<IpNet>>,
    /// Whether it carries sessions from one neighbour to another.
    pub(crate) is_transit: bool,
    /// Those that name its own end of a link.
    pub(crate) faults: BTreeMap<Port, LinkFault>,
    /// The folder of its store.
    pub(crate) store: Option<PathBuf>,
    pub(crate) public: Option<Public>,
    /// The `public` nodes that it dials, in order of preference.
    pub(crate) dials: Vec<Name>,
    /// In another node's view: the applications that that node may use here, and nothing else of them.
    pub(crate) offers: Option<Vec<String>>,
}

impl NodeSpec {
    /// Port 0 on loopback stays open to the node's own machine, whatever `allow` says.
    pub(crate) fn admits(&self, port: Port, from: IpAddr) -> bool {
        let is_loopback = |listen: &Endpoint| listen.host.is_loopback();
        (port.is_local() && self.ports[&port].listen.endpoint().is_some_and(is_loopback))
            || self.allows(from)
    }

    pub(crate) fn allows(&self, from: IpAddr) -> bool {
        let lists =
            |ranges: &Vec<IpNet>| ranges.iter().any(|range| range.contains(&from.to_canonical()));
        self.allow.as_ref().is_none_or(lists)
    }

    /// Each address that the node listens on.
    pub(crate) fn listeners(&self) -> impl Iterator<Item = (Entrance, &Endpoint)> {
        let mut has_shared = false;
        let ports = self.ports.iter().filter_map(move |(&port, details)| match &details.listen {
            Listen::Shared(_) if mem::replace(&mut has_shared, true) => None,
            listen => Some((Entrance::Port(port), listen.endpoint()?)),
        });
        let public = self.public.iter().flat_map(|public| &public.listens);
        ports.chain(public.map(|listen| (Entrance::Public, listen))).chain(
            self.forwards
                .iter()
                .map(|forward| (Entrance::Forward(forward.to.clone()), &forward.listen)),
        )
    }

    /// The terms of the application that `NAME/APP` names, or else of the node's `app`.
    pub(crate) fn terms(&self, name: Option<&str>) -> Result<Terms<'_>, Reply> {
        match (&self.offers, name) {
            (Some(offers), _) => Terms::offered(offers, name),
            (None, None) => self.app.as_ref().map(Application::terms).ok_or_else(Terms::no_main),
            (None, Some(name)) => {
                self.apps.get(name).map(Application::terms).ok_or_else(|| Terms::missing(name))
            }
        }
    }

    /// The main one has no name.
    pub(crate) fn applications(&self) -> impl Iterator<Item = (Option<&Name>, &Application)> {
        let named = self.apps.iter().map(|(name, app)| (Some(name), app));
        self.app.iter().map(|app| (None, app)).chain(named)
    }

    pub(crate) fn inboxes(&self) -> impl Iterator<Item = &PathBuf> {
        self.apps.values().chain(&self.app).filter_map(|app| match &app.spec {
            AppSpec::Inbox { folder, .. } => Some(folder),
            _ => None,
        })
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

    /// [`Self::leads_to`], with a mark on a link that only one end dials.
    pub(crate) fn describe_port(&self, port: Port) -> String {
        let mark = match self.peer(port).map(|peer| peer.dials) {
            _ if self.peer(port).is_some_and(|peer| peer.is_standby) => " (standby)",
            Some(Dials::ThisEnd) => " (outbound)",
            Some(Dials::FarEnd) => " (dials in)",
            Some(Dials::Both) | None => "",
        };
        self.leads_to(port) + mark
    }

    /// The node of the same file that `port` leads to.
    pub(crate) fn neighbour(&self, port: Port) -> Option<&Neighbour> {
        self.peer(port)?.neighbour.as_ref()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PortSpec {
    pub(crate) listen: Listen,
    pub(crate) role: Role,
}

/// Where a port takes connections.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Listen {
    Own(Endpoint),
    /// With the node's other links, under `single_port`.
    Shared(Endpoint),
    /// Nowhere: the port is `outbound`.
    Never,
    /// At the node's `public` address, where a caller's key says which link it is for.
    Public,
    /// Port 0, only at the Unix socket in the node's home.
    Home,
}

impl Listen {
    pub(crate) fn endpoint(&self) -> Option<&Endpoint> {
        match self {
            Self::Own(endpoint) | Self::Shared(endpoint) => Some(endpoint),
            Self::Never | Self::Public | Self::Home => None,
        }
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own(endpoint) | Self::Shared(endpoint) => endpoint.fmt(f),
            Self::Never => f.write_str("outbound"),
            Self::Public => f.write_str("public"),
            Self::Home => f.write_str("socket"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Application,
    Terminal,
    Link(PeerSpec),
}

impl Role {
    pub(crate) fn capabilities(&self) -> Capabilities {
        match self {
            Self::Link(peer) => peer.capabilities,
            Self::Application | Self::Terminal => Capabilities::ALL,
        }
    }
}

/// What is at the other end of a link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PeerSpec {
    pub(crate) address: Endpoint,
    pub(crate) capabilities: Capabilities,
    /// `None` for a peer outside the file.
    pub(crate) neighbour: Option<Neighbour>,
    pub(crate) dials: Dials,
    /// The neighbour's links share one TCP port, so each connection must pick this one.
    pub(crate) shares_port: bool,
    /// No `dials` asks for this link of a fleet, so routes avoid it, and it may well be down.
    pub(crate) is_standby: bool,
    /// Where the neighbour was in earlier views. They are dialled when `address` fails.
    pub(crate) former_addresses: Vec<Endpoint>,
}

impl PeerSpec {
    /// A link with no more than an address.
    pub(crate) fn at(address: Endpoint, capabilities: Capabilities) -> Self {
        Self {
            address,
            capabilities,
            neighbour: None,
            dials: Dials::Both,
            shares_port: false,
            is_standby: false,
            former_addresses: Vec::new(),
        }
    }

    /// Whether the connections of the `other` are connections of this one.
    pub(crate) fn is_same_link(&self, other: &Self) -> bool {
        self.address == other.address
            && self.capabilities == other.capabilities
            && self.neighbour == other.neighbour
            && self.dials == other.dials
            && self.shares_port == other.shares_port
    }

    /// Whether the link keeps a control connection.
    pub(crate) fn has_heartbeat(&self) -> bool {
        self.neighbour.is_some() && !self.capabilities.is_plain()
    }
}

/// Which end of a link opens its connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dials {
    /// Each, for its own sessions.
    Both,
    /// This one, which is `outbound`.
    ThisEnd,
    /// The other, so its address is not used.
    FarEnd,
}

impl Dials {
    pub(super) fn at_far_end(self) -> Self {
        match self {
            Self::Both => Self::Both,
            Self::ThisEnd => Self::FarEnd,
            Self::FarEnd => Self::ThisEnd,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Neighbour {
    pub(crate) node: Name,
    pub(crate) port: Port,
}

/// One application, and who may use it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Application {
    pub(crate) spec: AppSpec,
    /// `None` takes any origin.
    pub(crate) from: Option<Arc<Senders>>,
    /// Where it stands in the file.
    pub(crate) at: usize,
}

/// A `from` list, which all the members of a group share.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Senders {
    pub(crate) origins: Vec<Origin>,
    /// As the file has them, with a group as one.
    pub(super) shown: String,
}

impl Application {
    pub(crate) fn terms(&self) -> Terms<'_> {
        let ability = match &self.spec {
            AppSpec::Exec(program) if program.answers => Ability::Answers,
            AppSpec::Tcp(_) | AppSpec::Exit(_) => Ability::Streams,
            &AppSpec::Folder { is_writable, .. } => Ability::Folder { is_writable },
            _ => Ability::Messages,
        };
        Terms { ability, from: self.from.as_ref().map(|from| &from.origins[..]) }
    }
}

impl fmt::Display for Application {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.spec {
            AppSpec::Print => f.write_str("print"),
            AppSpec::Discard => f.write_str("discard"),
            AppSpec::Inbox { folder, keeps_names } => write!(
                f,
                "inbox {}{}",
                folder.display(),
                if *keeps_names { ", keeps names" } else { "" }
            ),
            AppSpec::Exec(Program { name, answers: true, .. }) => write!(f, "exec {name}, answers"),
            AppSpec::Exec(Program { name, .. }) => write!(f, "exec {name}"),
            AppSpec::Tcp(target) => write!(f, "tcp {target}"),
            AppSpec::Exit(reach) => {
                write!(f, "exit to {}", reach.to_string().replace(' ', ", ports "))
            }
            AppSpec::Folder { root, is_writable } => {
                write!(
                    f,
                    "folder {}{}",
                    root.display(),
                    if *is_writable { ", writable" } else { "" }
                )
            }
        }?;
        match self.from.as_deref() {
            None => Ok(()),
            Some(from) if from.shown.is_empty() => f.write_str(", from nobody"),
            Some(from) => write!(f, ", from {}", from.shown),
        }
    }
}

impl From<AppSpec> for Application {
    fn from(spec: AppSpec) -> Self {
        Self { spec, from: None, at: 0 }
    }
}

/// A TCP address whose connections each become a stream to one destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Forward {
    pub(crate) listen: Endpoint,
    pub(crate) to: Arc<str>,
    /// Where it stands in the file.
    pub(crate) at: usize,
}

/// What one listening address of a node is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Entrance {
    /// The lowest port that is reached there.
    Port(Port),
    Forward(Arc<str>),
    /// The links of a fleet's members.
    Public,
}

impl Entrance {
    /// The port that its sessions come in on.
    pub(crate) fn port(&self) -> Port {
        if let Self::Port(port) = self { *port } else { Port::LOCAL }
    }
}

impl fmt::Display for Entrance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(port) => write!(f, "port {port}"),
            Self::Forward(to) => write!(f, "forward to {to}"),
            Self::Public => f.write_str("`public`"),
        }
    }
}

/// What an application does with a session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum AppSpec {
    Print,
    Discard,
    Inbox {
        folder: PathBuf,
        keeps_names: bool,
    },
    Exec(Program),
    /// Joins each stream to a new connection to this address.
    Tcp(Endpoint),
    /// Joins each stream to a new connection to the address that its caller names.
    Exit(Arc<Reach>),
    /// For `push` and `pull`.
    Folder {
        root: PathBuf,
        is_writable: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Program {
    pub(crate) name: String,
    pub(crate) arguments: Vec<String>,
    pub(crate) folder: PathBuf,
    /// Its output goes to a sender who asks for it.
    pub(crate) answers: bool,
}
