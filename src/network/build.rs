//! Checks the parts of a network file against each other, and makes the [`Network`].

use std::{
    collections::{BTreeMap, btree_map},
    path::{self, Path, PathBuf},
    sync::{Arc, OnceLock},
};

use foldhash::HashMap;
use ipnet::IpNet;
use toml::Spanned;

use super::{
    applications::forward,
    auto_routes,
    fault::{Fault, fault},
    file::{LinkEnd, NetworkFile, NodeFile, port_number},
    fleet::{Fleet, STORE},
    folds::Folds,
    groups::{self, Groups},
    link_faults::ambiguous_rates,
    listeners::check_listeners,
    members::{FIRST_MEMBER_PORT, Members, is_of_member},
    model::{Network, StoreSite},
    parse::{invisible_characters, placed, read_toml},
    paths,
    port_lists::Ports,
    roster::{Own, Roster, check_with_owner, check_without_owner, keep_members, with_stand_ins},
    spec::{Dials, Neighbour, NodeSpec, PeerSpec, PortSpec, Role, Senders},
};
use crate::{
    engine::Link,
    protocol::{Capabilities, Endpoint, Name, Port},
    routing::{Destination, Entry, Pattern, RouteSource, Table, short_name},
    text::{FileError, Source, describe, some_of},
};

pub(crate) const MOST_NODES: usize = 10_000;

/// What the authority's files are called in the folder of `[tls]`, where each node's have its name.
pub(crate) const AUTHORITY: &str = "outernet-ca";

/// A file with an `owner` gets its members from `members.toml` in its `folder`.
pub(super) fn network(source: Source, folder: &Path) -> Result<Network, FileError> {
    let file: NetworkFile = read_toml(&source)?;
    let Some(owner) = &file.owner else { return assemble(source, file, folder, None) };
    let members = with_stand_ins(&Members::load(folder)?, [(owner.get_ref().clone(), Vec::new())]);
    assemble(source, file, folder, Some(Roster { members: &members, own: None }))
}

/// A file with an `owner` needs a `roster`, and no other file takes one.
pub(super) fn assemble(
    source: Source,
    mut file: NetworkFile,
    folder: &Path,
    roster: Option<Roster<'_>>,
) -> Result<Network, FileError> {
    let folder = path::absolute(folder.join("."))
        .map(|folder| folder.components().collect::<PathBuf>())
        .map_err(|error| {
            FileError::whole_file(source.name(), format!("has no folder: {}", describe(&error)))
        })?;
    let placed = |fault| placed(&source, fault);
    let fleet = match (file.owner.clone(), roster) {
        (Some(owner), Some(roster)) => {
            check_with_owner(&file, &owner, roster.members).map_err(placed)?;
            let absent = keep_members(&mut file, roster.members);
            Some(Fleet::new(owner.into_inner(), folder.clone(), roster, absent))
        }
        (None, Some(_)) => return Err(placed(fault(0, "a fleet's file needs its `owner`"))),
        (_, None) => check_without_owner(&file).map(|()| None).map_err(placed)?,
    };
    let groups = groups::merge(&mut file, roster.map(|roster| roster.members)).map_err(placed)?;
    let drafts = Drafts::new(&file, &groups, roster).map_err(placed)?;
    let mut warnings = invisible_characters(&source);
    warnings.extend(ambiguous_rates(&file.faults));
    let mut context = Context { folder, warnings, origins: HashMap::default() };
    let finished = drafts.nodes.iter().map(|draft| drafts.finish(draft, &mut context));
    let mut nodes = finished.collect::<Result<Vec<_>, _>>().map_err(placed)?;
    let faults = drafts.link_faults(&file.faults).map_err(placed)?;
    nodes.iter_mut().zip(faults).for_each(|(node, faults)| node.faults = faults);
    check_listeners(&drafts.nodes, &nodes).map_err(placed)?;
    if file.tls.is_some() {
        drafts.check_for_tls().map_err(placed)?;
    }
    let stores = drafts.store_sites();
    let own = drafts.own.map(|own| own.name);
    let positions = drafts.positions;
    let links = links(&nodes, &positions);
    let folds = Folds::new(&groups, &positions, |node| {
        let NodeSpec { name, public, .. } = &nodes[node];
        fleet
            .as_ref()
            .is_some_and(|fleet| public.is_none() && *name != fleet.owner && Some(name) != own)
    });
    if file.auto_routes.unwrap_or(true) {
        let added = match &fleet {
            // A node that runs follows no path from a member that it shows folded.
            Some(_) => auto_routes::add_in_fleet(&mut nodes, &links, |node| {
                own.is_none() || folds.shown_for(node) == node
            }),
            None => auto_routes::add(&mut nodes, &links),
        };
        added.map_err(placed)?;
    }
    let is_sealed = fleet.is_some() || file.tls.as_ref().is_some_and(|tls| tls.sealed);
    let certificates = file.tls.as_ref().map(|tls| context.locate(tls.dir.get_ref(), at(&tls.dir)));
    let mut warnings = context.warnings;
    warnings.sort_by_key(|warning| warning.at);
    // The members of a group share its lines.
    warnings.dedup();
    Ok(Network {
        nodes: nodes.into_iter().map(Arc::new).collect(),
        links,
        failover: file.failover.unwrap_or(true),
        limits: if fleet.is_some() { file.limits.for_fleet() } else { file.limits },
        certificates,
        is_sealed,
        source,
        positions,
        warnings,
        stores,
        groups,
        fleet,
        folds,
        digest: OnceLock::new(),
    })
}

/// For each node, its ports that lead to another.
fn links(nodes: &[NodeSpec], positions: &HashMap<Name, usize>) -> Vec<Vec<Link>> {
    let link = |node: &NodeSpec, port| {
        let neighbour = node.neighbour(port)?;
        let (far, far_port) = (positions[&neighbour.node], neighbour.port);
        let ends = [&node.ports[&port], &nodes[far].ports[&far_port]];
        let is_plain = ends.iter().any(|end| end.role.capabilities().is_plain());
        Some(Link { port, far, far_port, is_plain })
    };
    nodes
        .iter()
        .map(|node| node.ports.keys().filter_map(|&port| link(node, port)).collect())
        .collect()
}

/// The folder where relative paths start, and the warnings so far.
pub(super) struct Context {
    pub(super) folder: PathBuf,
    warnings: Vec<Fault>,
    /// Each `from` list, by where its application stands.
    pub(super) origins: HashMap<usize, Arc<Senders>>,
}

impl Context {
    pub(super) fn warn(&mut self, offset: usize, cause: String) {
        self.warnings.push(fault(offset, cause));
    }

    /// `path`, which stands at `offset` of the file, with its `~` expanded.
    pub(super) fn expand(&mut self, path: &Path, offset: usize) -> PathBuf {
        let (path, warning) = paths::expand(path, &self.folder);
        self.warnings.extend(warning.map(|cause| fault(offset, cause)));
        path
    }

    pub(super) fn locate(&mut self, path: &Path, offset: usize) -> PathBuf {
        let path = self.expand(path, offset);
        self.folder.join(path)
    }
}

pub(super) fn at<T>(value: &Spanned<T>) -> usize {
    value.span().start
}

/// The nodes in the order of the file, with what is known of their ports.
pub(super) struct Drafts<'a> {
    pub(super) nodes: Vec<Draft<'a>>,
    pub(super) positions: HashMap<Name, usize>,
    pub(super) groups: &'a Groups,
    pub(super) owner: Option<&'a Name>,
    pub(super) own: Option<Own<'a>>,
}

pub(super) struct Draft<'a> {
    pub(super) name: Name,
    /// Where its `address` stands, or else its name.
    pub(super) at: usize,
    pub(super) file: &'a NodeFile,
    pub(super) ports: BTreeMap<Port, PortDraft>,
    /// Of a fleet.
    pub(super) is_member: bool,
}

#[derive(Default)]
pub(super) struct PortDraft {
    pub(super) at: usize,
    pub(super) terminal: bool,
    /// The link to another member of a fleet.
    pub(super) member: Option<PeerSpec>,
    pub(super) neighbour: Option<Neighbour>,
    pub(super) listen: Option<Endpoint>,
    pub(super) peer: Option<Endpoint>,
    pub(super) plain: bool,
    /// Where the file makes it `outbound`.
    pub(super) outbound_at: Option<usize>,
}

impl<'a> Drafts<'a> {
    fn new(
        file: &'a NetworkFile,
        groups: &'a Groups,
        roster: Option<Roster<'a>>,
    ) -> Result<Self, Fault> {
        let mut in_order: Vec<_> = file.nodes.iter().collect();
        in_order.sort_by_key(|(name, _)| at(name));
        if in_order.is_empty() {
            return Err(fault(0, "there is no node: add a table such as [nodes.RED]"));
        }
        if let Some((name, _)) = in_order.get(MOST_NODES) {
            return Err(fault(at(name), format!("a file may hold at most {MOST_NODES} nodes")));
        }
        let mut drafts = Self {
            nodes: Vec::new(),
            positions: HashMap::default(),
            groups,
            owner: file.owner.as_ref().map(Spanned::get_ref),
            own: roster.and_then(|roster| roster.own),
        };
        for (name, file) in in_order {
            let place = file.address.as_ref().map_or(at(name), at);
            let name = short_name(name.get_ref()).map_err(|cause| fault(at(name), cause))?;
            let local = PortDraft { at: place, ..PortDraft::default() };
            drafts.positions.insert(name.clone(), drafts.nodes.len());
            drafts.nodes.push(Draft {
                name,
                at: place,
                file,
                ports: [(Port::LOCAL, local)].into(),
                is_member: roster.is_some(),
            });
        }
        for link in &file.links {
            let [one, other] = &link.get_ref()[..] else {
                return Err(fault(at(link), "a link has two ends, as in [\"RED:2\", \"GREEN:1\"]"));
            };
            drafts.join(one, other.get_ref())?;
            drafts.join(other, one.get_ref())?;
        }
        drafts.nodes.iter_mut().try_for_each(Draft::add_own_ports)?;
        match roster {
            Some(roster) => drafts.link_members(roster),
            None => drafts.nodes.iter_mut().try_for_each(Draft::mark_outbound)?,
        }
        Ok(drafts)
    }

    fn join(&mut self, near: &Spanned<LinkEnd>, far: &LinkEnd) -> Result<(), Fault> {
        let LinkEnd { node, port } = near.get_ref();
        let refuse = |cause| Err(fault(at(near), cause));
        let Some(&position) = self.positions.get(node) else {
            return refuse(format!("this link names {node}, but there is no [nodes.{node}]"));
        };
        if *node == far.node {
            return refuse(format!("this link joins {node} to itself"));
        }
        if port.is_local() {
            return refuse(format!("port 0 is {node}'s own application, and cannot be linked"));
        }
        let btree_map::Entry::Vacant(free) = self.nodes[position].ports.entry(*port) else {
            return refuse(format!("{node}:{port} is in two links; a port has one neighbour"));
        };
        let neighbour = Some(Neighbour { node: far.node.clone(), port: far.port });
        free.insert(PortDraft { at: at(near), neighbour, ..PortDraft::default() });
        Ok(())
    }

    fn finish(&self, draft: &Draft<'_>, context: &mut Context) -> Result<NodeSpec, Fault> {
        let mut ports = BTreeMap::new();
        for &port in draft.ports.keys() {
            let role = match self.peer(draft, port)? {
                Some(peer) => Role::Link(peer),
                None if port.is_local() => Role::Application,
                None => Role::Terminal,
            };
            ports.insert(port, PortSpec { listen: draft.listens_at(port, &role)?, role });
        }
        let offers = self.own.filter(|own| *own.name != draft.name).and_then(|own| own.offers);
        Ok(NodeSpec {
            name: draft.name.clone(),
            table: draft.table()?,
            app: self.main_application(draft, context)?,
            apps: self.named_applications(draft, context)?,
            forwards: draft
                .file
                .forwards
                .iter()
                .flatten()
                .map(forward)
                .collect::<Result<_, _>>()?,
            allow: draft.allow(context),
            faults: BTreeMap::new(),
            store: draft.store(context)?,
            is_transit: draft
                .file
                .transit
                .unwrap_or(!draft.is_member || draft.file.public.is_some()),
            public: draft.public(self.own),
            dials: draft.dials().cloned().collect(),
            offers: offers.map(|offers| offers.get(&draft.name).cloned().unwrap_or_default()),
            ports,
        })
    }

    /// What is behind `port`, if it is a link.
    fn peer(&self, draft: &Draft<'_>, port: Port) -> Result<Option<PeerSpec>, Fault> {
        let near = &draft.ports[&port];
        if near.member.is_some() {
            return Ok(near.member.clone());
        }
        let capabilities = if near.plain { Capabilities::PLAIN } else { Capabilities::ALL };
        let spec = |address, dials, shares_port| PeerSpec {
            neighbour: near.neighbour.clone(),
            dials,
            shares_port,
            ..PeerSpec::at(address, capabilities)
        };
        let Some(Neighbour { node: far_name, port: far_port }) = &near.neighbour else {
            return Ok(near.peer.clone().map(|address| spec(address, Dials::Both, false)));
        };
        let far_node = &self.nodes[self.positions[far_name]];
        let refuse = |at, what| {
            let link = format!("{}:{port} to {far_name}:{far_port}", draft.name);
            Err(fault(at, format!("the link from {link} {what}")))
        };
        let dials = match (near.outbound_at, far_node.ports[far_port].outbound_at) {
            (Some(at), Some(_)) => {
                return refuse(at, "is `outbound` at both ends, so neither would listen");
            }
            (None, Some(at)) if near.plain => {
                return refuse(at, "cannot be both `plain` and `outbound`");
            }
            (None, Some(at)) if near.peer.is_some() => {
                return refuse(
                    at,
                    "has a `peer` address for an end that is `outbound`, and is never dialled",
                );
            }
            (Some(_), None) => Dials::ThisEnd,
            (None, Some(_)) => Dials::FarEnd,
            (None, None) => Dials::Both,
        };
        let address = near.peer.clone().map_or_else(|| far_node.reached_at(*far_port), Ok)?;
        Ok(Some(spec(address, dials, far_node.shares_port(*far_port))))
    }

    fn store_sites(&self) -> Vec<StoreSite> {
        let site = |(node, draft): (usize, &Draft<'_>)| {
            Some(StoreSite { node, machine: draft.machine(), at: at(draft.file.store.as_ref()?) })
        };
        self.nodes.iter().enumerate().filter_map(site).collect()
    }

    fn check_for_tls(&self) -> Result<(), Fault> {
        let mut names = HashMap::default();
        for Draft { name, at, ports, .. } in &self.nodes {
            if name.as_str().eq_ignore_ascii_case(AUTHORITY) {
                let cause =
                    format!("with [tls], {name}.key is the authority's key; rename this node");
                return Err(fault(*at, cause));
            }
            if let Some(twin) = names.insert(name.as_str().to_ascii_lowercase(), name) {
                let cause = format!(
                    "certificates ignore case, so with [tls] {name} could pass for {twin}; rename one"
                );
                return Err(fault(*at, cause));
            }
            if let Some(port) = ports.values().find(|port| port.plain && port.neighbour.is_some()) {
                return Err(fault(
                    port.at,
                    "with [tls], a link between this file's nodes cannot be `plain`",
                ));
            }
        }
        Ok(())
    }
}

impl Draft<'_> {
    fn add_own_ports(&mut self) -> Result<(), Fault> {
        let name = &self.name;
        let check_number = |port: Port, offset| {
            if self.is_member && is_of_member(port) {
                let cause =
                    format!("in a fleet, the ports from {FIRST_MEMBER_PORT} on lead to members");
                return Err(fault(offset, cause));
            }
            Ok(())
        };
        for terminal in self.file.terminals.iter().flatten() {
            let port = *terminal.get_ref();
            check_number(port, at(terminal))?;
            let draft = PortDraft { at: at(terminal), terminal: true, ..PortDraft::default() };
            if let Some(earlier) = self.ports.insert(port, draft) {
                let what = match earlier {
                    PortDraft { terminal: true, .. } => "is listed twice",
                    PortDraft { neighbour: Some(_), .. } => {
                        "is in a link, so it cannot be a terminal"
                    }
                    _ => "is its own application, so it cannot be a terminal",
                };
                return Err(fault(at(terminal), format!("port {port} of {name} {what}")));
            }
        }
        for (key, details) in &self.file.ports {
            let port = port_number(key.get_ref()).map_err(|cause| fault(at(key), cause))?;
            check_number(port, at(key))?;
            let refuse = |what| Err(fault(at(key), format!("port {port} of {name} {what}")));
            if *key.get_ref() != port.to_string() {
                return refuse("is written with a leading zero");
            }
            let draft = self.ports.entry(port).or_default();
            if details.peer.is_some() && port.is_local() {
                return refuse("is its own application, so it cannot have a `peer`");
            }
            if details.peer.is_some() && draft.terminal {
                return refuse("is a terminal, so it cannot have a `peer`");
            }
            if details.plain && details.peer.is_none() && draft.neighbour.is_none() {
                return refuse("is no link, so it cannot be `plain`; give it a `peer`");
            }
            draft.at = at(key);
            (draft.listen, draft.peer) = (details.listen.clone(), details.peer.clone());
            draft.plain = details.plain;
        }
        Ok(())
    }

    /// Whether `port` would lead to a member that is absent.
    pub(super) fn lacks_member(&self, port: Port) -> bool {
        self.is_member && is_of_member(port) && !self.ports.contains_key(&port)
    }

    fn table(&self) -> Result<Table, Fault> {
        let mut table = Table::default();
        if let Some(subnet) = &self.file.subnet {
            table.push(
                Pattern::Ipv4(*subnet.get_ref()),
                Port::LOCAL,
                RouteSource::OwnSubnet(at(subnet)),
            );
        }
        for route in self.file.routes.iter().flatten() {
            let (pattern, Ports { first, fallbacks }) = (route.to.get_ref(), route.port.get_ref());
            let ports = [first].into_iter().chain(fallbacks).copied();
            let mut ports = ports.filter(|&port| !self.lacks_member(port));
            let Some(first) = ports.next() else { continue };
            let entry = Entry::new(pattern.clone(), first, RouteSource::Written(at(&route.to)));
            let entry = Entry { fallbacks: ports.collect(), ..entry };
            if let Some(port) = entry.ports().find(|port| !self.ports.contains_key(port)) {
                let (name, known) = (&self.name, some_of(self.ports.keys()));
                let cause = format!(
                    "the route to {pattern} uses port {port}, which {name} does not have \
                     (it has {known}); add a link, a terminal or a peer"
                );
                return Err(fault(at(&route.port), cause));
            }
            table.push_entry(entry);
        }
        if table.lookup(Destination::Name(self.name.as_str())).is_none() {
            table.push(Pattern::Name(self.name.clone()), Port::LOCAL, RouteSource::OwnName);
        }
        Ok(table)
    }

    fn store(&self, context: &mut Context) -> Result<Option<PathBuf>, Fault> {
        match &self.file.store {
            _ if self.is_member => Ok(Some(context.folder.join(STORE))),
            Some(path) if path.get_ref().as_os_str().is_empty() => {
                Err(fault(at(path), "`store` needs a folder"))
            }
            path => Ok(path.as_ref().map(|path| context.locate(path.get_ref(), at(path)))),
        }
    }

    fn allow(&self, context: &mut Context) -> Option<Vec<IpNet>> {
        let ranges = self.file.allow.as_ref()?;
        let warnings =
            ranges.iter().filter_map(|range| Some(fault(at(range), range.get_ref().host_bits()?)));
        context.warnings.extend(warnings);
        Some(ranges.iter().map(|range| range.get_ref().0).collect())
    }
}
