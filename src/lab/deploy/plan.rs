//! What each container needs, and the network file as it must be inside them.

use std::{collections::HashMap, fmt::Display, path::PathBuf};

use toml::{Table, Value};

use super::{Platform, names::Names};
use crate::{
    FileError, Network,
    engine::Mesh,
    identity::{Credentials, Folder},
    network::{AppSpec, NodeSpec, Role},
    protocol::{Endpoint, Port},
    text::counted,
};

/// In its own container, every node has the address that the commands try by default.
const BASE: u16 = 7100;
/// Where a container's own addresses come from.
const PRIVATE_RANGES: [&str; 4] =
    ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"];

pub(super) struct Plan {
    pub(super) containers: Vec<Container>,
    pub(super) links: Vec<Link>,
    pub(super) network_file: String,
    pub(super) warnings: Vec<String>,
    /// How long a container has to stop.
    pub(super) grace_seconds: u64,
    /// The limit of that name.
    pub(super) queue: u64,
}

pub(super) struct Container {
    pub(super) node: String,
    /// Its service, and its host name.
    pub(super) name: String,
    /// It has an inbox or a store, in `/data`.
    pub(super) has_data: bool,
    /// Its host name on a network of its own that leads outside, if it needs that.
    pub(super) door: Option<String>,
    /// The TCP ports of terminals and forwards: as the file had them, and in the container.
    pub(super) published: Vec<(u16, u16)>,
    /// With TLS: the name and text of each file of `/certs`.
    pub(super) certificates: Vec<(String, String)>,
}

pub(super) struct Link {
    pub(super) name: String,
    pub(super) ends: [End; 2],
}

pub(super) struct End {
    pub(super) container: usize,
    /// `None` for an end that only dials.
    pub(super) tcp_port: Option<u16>,
}

impl Plan {
    pub(super) fn new(network: &Network, platform: Platform) -> Result<Self, FileError> {
        let unfit = |why: &dyn Display| {
            FileError::whole_file(network.source.name(), format_args!("cannot be deployed: {why}"))
        };
        if network.fleet.is_some() {
            return Err(unfit(&"each machine of a fleet gets its part with `outernet join`"));
        }
        let mut file: Table =
            toml::from_slice(network.source.bytes()).map_err(|error| unfit(&error))?;
        let mut hosts = Names::default();
        // A pod's own host name would hide a service of that name from it.
        let pod = if platform == Platform::Kubernetes { "-0" } else { "" };
        let names: Vec<_> =
            network.nodes.iter().map(|node| hosts.add_with_twin(node.name.as_str(), pod)).collect();
        let (mut containers, mut warnings) = (Vec::new(), Vec::new());
        for (spec, name) in network.nodes.iter().zip(names) {
            let door = (platform == Platform::Compose && needs_door(spec))
                .then(|| hosts.add(&format!("{name}-door")));
            let certificates = Folder::of(network, spec)
                .map(|folder| certificates(&folder, spec))
                .transpose()?
                .unwrap_or_default();
            let has_data = spec.store.is_some() || spec.inboxes().next().is_some();
            let mut container = Container {
                node: spec.name.to_string(),
                name,
                has_data,
                door,
                published: Vec::new(),
                certificates,
            };
            let mut table = network.table_of(&file, &spec.name);
            container.rewrite(spec, &mut table);
            inner(&mut file, "nodes").insert(spec.name.to_string(), table.into());
            warnings.extend(doubts(spec));
            containers.push(container);
        }
        // Each node's table has their settings now, and `from` needs only their names.
        for group in network.groups.keys() {
            inner(inner(&mut file, "groups"), group.as_str()).clear();
        }
        if network.certificates.is_some() {
            inner(&mut file, "tls").insert("dir".into(), "/certs".into());
        }
        let network_file = format!(
            "# Made by `outernet deploy`. Each host name is a service there.\n\n{}",
            toml::to_string(&file).map_err(|error| unfit(&error))?
        );
        let deployed = Network::parse(&network_file).map_err(|error| unfit(&error))?;
        let links = links(&deployed, &containers);
        let grace_seconds = network.limits.drain_timeout.as_secs() + 3;
        Ok(Self {
            containers,
            links,
            network_file,
            warnings,
            grace_seconds,
            queue: network.limits.queue,
        })
    }

    /// Changes with any file that `container` reads, so that a second deployment replaces it.
    pub(super) fn digest_for(&self, container: &Container) -> String {
        let mut hasher = blake3::Hasher::new();
        hasher.update(self.network_file.as_bytes());
        for (name, text) in container.certificates.iter().filter(|(name, _)| name.ends_with(".crt"))
        {
            hasher.update(name.as_bytes()).update(text.as_bytes());
        }
        format!("blake3-{}", &hasher.finalize().to_hex()[..32])
    }
}

/// The table at `key`, which is made if need be.
fn inner<'a>(table: &'a mut Table, key: &str) -> &'a mut Table {
    let value = table.entry(key).or_insert_with(|| Table::new().into());
    value.as_table_mut().expect("the file has been checked")
}

/// The addresses outside the file that a node dials.
fn outside(spec: &NodeSpec) -> impl Iterator<Item = &Endpoint> {
    let peers = spec
        .ports
        .keys()
        .filter_map(|&port| spec.peer(port))
        .filter(|peer| peer.neighbour.is_none());
    let targets = spec.applications().filter_map(|(_, app)| {
        if let AppSpec::Tcp(target) = &app.spec { Some(target) } else { None }
    });
    peers.map(|peer| &peer.address).chain(targets)
}

fn needs_door(spec: &NodeSpec) -> bool {
    spec.ports.values().any(|port| port.role == Role::Terminal)
        || !spec.forwards.is_empty()
        || outside(spec).next().is_some()
        || spec.applications().any(|(_, app)| matches!(app.spec, AppSpec::Exit(_)))
}

/// What will not work in a container as it does in the file.
fn doubts(spec: &NodeSpec) -> impl Iterator<Item = String> {
    let name = &spec.name;
    let programs =
        spec.applications().filter(|(_, app)| matches!(app.spec, AppSpec::Exec(_))).count();
    let programs = (programs > 0).then(|| {
        format!(
            "{name} runs {}, so it needs an --image that has more than outernet",
            counted(programs, "program")
        )
    });
    let allow = spec.allow.is_some().then(|| format!("the `allow` of {name} is replaced by the private ranges, where containers have their addresses"));
    let has_folder = spec.applications().any(|(_, app)| matches!(app.spec, AppSpec::Folder { .. }));
    let folders =
        has_folder.then(|| format!("{name} has a `folder`, which needs a volume at its path"));
    let local = outside(spec).filter(|address| address.host.is_loopback());
    local
        .map(move |address| format!("{name} dials {address}, which will be its own container"))
        .chain(programs)
        .chain(folders)
        .chain(allow)
}

/// The authority's certificate, and the node's own with its key. Never the authority's key.
fn certificates(
    folder: &Folder,
    NodeSpec { name, .. }: &NodeSpec,
) -> Result<Vec<(String, String)>, FileError> {
    Credentials::load(folder, name)?;
    folder.files_of(name)
}

impl Container {
    /// Gives the node's table the addresses and folders of its container.
    fn rewrite(&mut self, spec: &NodeSpec, node: &mut Table) {
        node.insert("address".into(), format!("{}:{BASE}", self.name).into());
        node.insert("bind".into(), "0.0.0.0".into());
        node.insert("allow".into(), PRIVATE_RANGES.to_vec().into());
        if spec.store.is_some() {
            node.insert("store".into(), "/data/store".into());
        }
        let mut inboxes = HashMap::<&PathBuf, String>::new();
        for (name, app) in spec.applications() {
            let AppSpec::Inbox { folder, .. } = &app.spec else { continue };
            let own = name.map_or("/data/inbox".into(), |name| format!("/data/inbox-{name}"));
            let table = match name {
                Some(name) => inner(inner(node, "apps"), name.as_str()),
                None => inner(node, "app"),
            };
            table.insert("inbox".into(), inboxes.entry(folder).or_insert(own).clone().into());
        }

        // Kubernetes reaches a pod's loopback with `kubectl port-forward`.
        let host = self.door.clone().unwrap_or("127.0.0.1".into());
        for (port, details) in &spec.ports {
            let table = inner(inner(node, "ports"), &port.to_string());
            table.remove("listen");
            if spec.neighbour(*port).is_some() {
                table.remove("peer");
            }
            if let (Role::Terminal, Some(listen)) = (&details.role, details.listen.endpoint()) {
                self.published.push((listen.port, BASE + port.number()));
                table.insert("listen".into(), format!("{host}:{}", BASE + port.number()).into());
            }
        }
        inner(node, "ports").retain(|_, port| port.as_table().is_some_and(|port| !port.is_empty()));
        node.retain(|key, value| {
            key != "ports" || value.as_table().is_some_and(|ports| !ports.is_empty())
        });
        let written = node
            .get_mut("forwards")
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten()
            .filter_map(Value::as_table_mut);
        // Above every port that a link or a terminal can have.
        for ((table, forward), inside) in
            written.zip(&spec.forwards).zip(BASE + Port::MAX + 1..=u16::MAX)
        {
            self.published.push((forward.listen.port, inside));
            table.insert("listen".into(), format!("{host}:{inside}").into());
        }
    }
}

fn links(deployed: &Network, containers: &[Container]) -> Vec<Link> {
    let (mut names, mut links) = (Names::default(), Vec::new());
    containers
        .iter()
        .filter_map(|container| container.door.as_ref())
        .for_each(|door| _ = names.add(door));
    let end = |container: usize, port| {
        let listen = &deployed.nodes[container].ports[&port].listen;
        End { container, tcp_port: listen.endpoint().map(|endpoint| endpoint.port) }
    };
    for near in 0..containers.len() {
        for link in deployed.member(near).links.iter().filter(|link| link.far > near) {
            let name =
                names.add(&format!("{}-{}", containers[near].name, containers[link.far].name));
            links.push(Link { name, ends: [end(near, link.port), end(link.far, link.far_port)] });
        }
    }
    links
}
