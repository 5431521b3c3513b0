//! One version of a node's configuration, ready to use.

use std::{
    net::IpAddr,
    sync::{Arc, atomic::AtomicBool},
};

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::{
    app::{App, Apps, Budget, Terminal},
    engine::{Ability, Custodian, Ingress, Mesh, Route, Router, Terms, Topology},
    identity::{Credentials, Keyring},
    network::{Limits, Network, NodeSpec, PortSpec, Role},
    peer::{NodeContext, Peer, PeerConfig, PoolKey},
    protocol::{Caller, Capabilities, Code, Mode, Name, Port, Reply, With},
    routing::{Destination, split_application},
    store::{QueueKey, Store},
    transport::{BufferedStream, ReadBudget},
};

/// All that a node is started or reloaded with.
#[derive(Clone)]
pub(crate) struct Setup {
    pub(crate) spec: Arc<NodeSpec>,
    /// The file that `spec` is a node of, for finding detours.
    pub(crate) network: Arc<Network>,
    pub(crate) limits: Limits,
    pub(crate) apps: Apps,
    /// With these, every link to another node of the file is TLS.
    pub(crate) credentials: Option<Arc<Credentials>>,
    pub(crate) store: Option<Arc<Store>>,
}

/// Routes, ports, limits, application and certificates, as one value that a reload swaps.
pub(super) struct RuntimeConfig {
    pub(super) version: u64,
    pub(super) spec: Arc<NodeSpec>,
    pub(super) network: Arc<Network>,
    /// This node's, in `network`.
    position: usize,
    pub(super) limits: Arc<Limits>,
    pub(super) apps: Apps,
    pub(super) credentials: Option<Arc<Credentials>>,
    pub(super) store: Option<Arc<Store>>,
    /// A reload has failed to replace this version.
    pub(super) has_refused_reload: AtomicBool,
    ports: HashMap<Port, PortTarget>,
    budgets: HashMap<Port, PortBudgets>,
    /// Of the idle seals that were opened under this version, by last node.
    seal_keys: Mutex<HashMap<Name, PoolKey>>,
}

/// The memory that waits for one port. Each port has its own, so that a slow one harms no other.
#[derive(Clone, Default)]
pub(super) struct PortBudgets {
    pub(super) reads: Arc<ReadBudget>,
    pub(super) held: Arc<Budget>,
}

/// What is behind a port other than 0.
pub(super) enum PortTarget {
    Terminal(Arc<Terminal>),
    Link(Arc<Peer>, Arc<PeerConfig>),
}

impl RuntimeConfig {
    /// A port that keeps its kind from `before` keeps its peer, or its receivers.
    pub(super) fn new(setup: Setup, node: &Arc<NodeContext>, before: Option<&Self>) -> Self {
        let Setup { spec, network, limits, apps, credentials, store } = setup;
        let position = network.position(spec.name.as_str()).expect("it is a node of that file");
        let allow_changed = before.is_some_and(|before| before.spec.allow != spec.allow);
        let limits = Arc::new(limits);
        store.iter().for_each(|store| store.set_limits(limits.clone()));
        let port = |(&port, PortSpec { listen, role }): (&Port, &PortSpec)| {
            let before = before.and_then(|before| before.behind(port));
            let behind = match (role, before) {
                (Role::Application, _) => return None,
                (Role::Terminal, Some(PortTarget::Terminal(terminal))) => {
                    terminal.set_address(listen.endpoint()?.clone());
                    PortTarget::Terminal(terminal.clone())
                }
                (Role::Terminal, _) => {
                    PortTarget::Terminal(Arc::new(Terminal::new(listen.endpoint()?.clone())))
                }
                (Role::Link(link), before) => {
                    let (limits, credentials) = (limits.clone(), credentials.clone());
                    let config = Arc::new(PeerConfig {
                        spec: link.clone(),
                        limits,
                        fault: spec.faults.get(&port).copied(),
                        is_sealed: network.is_sealed,
                        credentials,
                    });
                    let peer = match before {
                        Some(PortTarget::Link(peer, _)) => {
                            peer.reconfigure(config.clone(), allow_changed);
                            peer.clone()
                        }
                        _ => Arc::new(Peer::new(node.clone(), port, config.clone())),
                    };
                    PortTarget::Link(peer, config)
                }
            };
            Some((port, behind))
        };
        let ports = spec.ports.iter().filter_map(port).collect();
        let budgets = |&port| (port, before.map(|before| before.budgets(port)).unwrap_or_default());
        let budgets = spec.ports.keys().map(budgets).collect();
        let version = before.map_or(0, |before| before.version + 1);
        let has_refused_reload = AtomicBool::new(false);
        Self {
            version,
            spec,
            network,
            position,
            limits,
            apps,
            credentials,
            store,
            has_refused_reload,
            ports,
            budgets,
            seal_keys: Mutex::default(),
        }
    }

    pub(super) fn budgets(&self, port: Port) -> PortBudgets {
        self.budgets.get(&port).cloned().unwrap_or_default()
    }

    pub(super) fn name(&self) -> &Name {
        &self.spec.name
    }

    pub(super) fn router(&self) -> Router<'_> {
        self.network.router(self.position)
    }

    pub(super) fn custodian(&self) -> Custodian<'_, Network> {
        Custodian { network: &self.network, node: self.position }
    }

    /// Whether this node seals its own sessions, and demands that of others.
    pub(super) fn is_sealed(&self) -> bool {
        // The replay of a recording has no keys.
        self.network.is_sealed && self.credentials.is_some()
    }

    /// Only a fleet's nodes have one, and only they know envelopes.
    pub(super) fn keyring(&self) -> Option<&Keyring> {
        self.credentials.as_ref()?.keyring()
    }

    pub(super) fn last_node(&self, route: &Route) -> Result<Name, Reply> {
        route.last_node(&*self.network, self.position)
    }

    pub(super) fn seal_key(&self, node: &NodeContext, last: &Name) -> PoolKey {
        *self.seal_keys.lock().entry(last.clone()).or_insert_with(|| node.pool.new_key())
    }

    /// Whether a seal with the node `far`, made under the configuration `before`, may go on.
    pub(super) fn keeps_seal(&self, before: &Self, far: &Name) -> bool {
        let credentials = self.credentials.as_ref().zip(before.credentials.as_ref());
        let has_links = |node| !self.network.member(node).links.is_empty();
        credentials.is_some_and(|(new, old)| new.keeps_proof(old, far))
            && self.network.position(far.as_str()).is_ok_and(has_links)
    }

    /// Whether a connection of the link at `port`, made under the configuration `before`, may go on.
    pub(super) fn keeps_link(&self, before: &Self, port: Port) -> bool {
        self.link(port).zip(before.link(port)).is_some_and(|(new, old)| new.keeps_connections(old))
    }

    /// The application at port 0 that takes `route`, or else the refusal.
    pub(super) fn application(&self, route: &Route) -> Result<&App, Reply> {
        let (_, name) = split_application(&route.destination);
        let terms = self.spec.terms(name)?;
        let app = self.apps.get(name).ok_or(Code::ApplicationFailed)?;
        let terms = match app {
            // It answers with only what its program chooses to send.
            App::Mailbox(_) => Terms { ability: Ability::Answers, ..terms },
            _ => terms,
        };
        terms.check(&route.with).map(|()| app)
    }

    /// Whether this is a fleet, and its view says that the node `last` takes `route`.
    pub(super) fn view_allows(&self, last: &Name, route: &Route) -> bool {
        let (_, name) = split_application(&route.destination);
        let last = self.network.fleet.as_ref().and_then(|_| self.network.node(last.as_str()).ok());
        last.is_some_and(|last| last.terms(name).and_then(|terms| terms.check(&route.with)).is_ok())
    }

    /// The refusal that this node's file has in store for a queue, at the node where that ends.
    pub(super) fn check_terms_at(&self, queue: &QueueKey) -> Result<(), Reply> {
        let Ok(end) = self.network.node(queue.end.as_str()) else { return Ok(()) };
        let mut with =
            With { mode: Mode::Once, origin: Some(queue.origin.clone()), ..With::default() };
        with.custody_mut().kind = queue.kind;
        end.terms(split_application(&queue.destination).1)?.check(&with)
    }

    /// The port that the table has for the node `name`.
    pub(super) fn first_port_to(&self, name: &Name) -> Option<Port> {
        self.spec.table.lookup(Destination::Name(name.as_str())).map(|(port, _)| port)
    }

    pub(super) fn behind(&self, port: Port) -> Option<&PortTarget> {
        self.ports.get(&port)
    }

    fn link(&self, port: Port) -> Option<&PeerConfig> {
        match self.behind(port)? {
            PortTarget::Link(_, config) => Some(config),
            PortTarget::Terminal(_) => None,
        }
    }

    pub(super) fn peer(&self, port: Port) -> Option<&Arc<Peer>> {
        match self.behind(port)? {
            PortTarget::Link(peer, _) => Some(peer),
            PortTarget::Terminal(_) => None,
        }
    }

    /// The port that leads to the member `name` of a fleet.
    pub(super) fn port_to(&self, name: &Name) -> Option<Port> {
        let far = self.network.position(name.as_str()).ok()?;
        let links = self.network.member(far).links;
        links.iter().find(|link| link.far == self.position).map(|link| link.far_port)
    }

    /// Puts a connection of `port` under that link's fault, if it has one.
    pub(super) fn apply_fault(&self, port: Port, stream: &mut BufferedStream) {
        if let Some(peer) = self.spec.faults.get(&port).and_then(|_| self.peer(port))
            && !stream.duplex().is_end_to_end()
        {
            peer.fault.apply(stream);
        }
    }

    pub(super) fn peers(&self) -> impl Iterator<Item = &Arc<Peer>> {
        self.spec.ports.keys().filter_map(|&port| self.peer(port))
    }

    pub(super) fn ingress(&self, port: Port) -> Ingress {
        let capabilities =
            self.spec.ports.get(&port).map_or(Capabilities::PLAIN, |port| port.role.capabilities());
        let caller = self.spec.neighbour(port).map_or(Caller::Client, |_| Caller::Neighbour);
        Ingress { port, capabilities, caller }
    }

    /// For a TLS link: this node's credentials, and the name that the other end must prove.
    pub(super) fn tls(&self, port: Port) -> Option<(&Credentials, &Name)> {
        self.link(port)?.tls()
    }

    /// Whether a session that went out of `port` under the configuration `before` may go on as it
    /// is. One at port 0 never does, since it costs nothing to open again.
    pub(super) fn keeps_outlet(&self, before: &Self, port: Port) -> bool {
        let is_terminal =
            |config: &Self| matches!(config.behind(port), Some(PortTarget::Terminal(_)));
        self.keeps_link(before, port) || (is_terminal(self) && is_terminal(before))
    }

    /// Whether a connection that came in on `port` under the configuration `before` would get in
    /// now, as the same kind of caller.
    pub(super) fn keeps_caller(&self, before: &Self, port: Port, from: Option<IpAddr>) -> bool {
        let same_kind = match (self.link(port), before.link(port)) {
            (Some(new), Some(old)) => new.keeps_proof(old),
            (None, None) => self.spec.ports.contains_key(&port),
            _ => false,
        };
        same_kind
            && self.ingress(port) == before.ingress(port)
            && from.is_none_or(|from| self.spec.admits(port, from))
    }
}
