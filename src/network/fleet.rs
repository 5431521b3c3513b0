//! The links and keys of a file with an `owner`.

use std::{ffi::OsStr, net::Ipv6Addr, path::PathBuf};

use foldhash::{HashMap, HashSet};
use toml::Spanned;

use super::{
    build::{Draft, Drafts, PortDraft},
    listeners::DEFAULT_ADDRESS,
    model::Network,
    roster::{Own, Roster},
    spec::{Dials, Neighbour, PeerSpec},
};
use crate::protocol::{Capabilities, Endpoint, Host, Name, Port, PublicKey};

/// The folder of the store, in a home.
pub(crate) const STORE: &str = "store";

/// The Unix socket that is port 0, in a home.
pub(crate) const SOCKET: &str = "socket";

/// Whether `name` is one that a node keeps for itself in its home. Its drafts start with a dot.
pub(crate) fn is_file_of_home(name: &OsStr) -> bool {
    const OWN: [&str; 11] = [
        "key",
        "proxy",
        "view",
        "lock",
        "control",
        SOCKET,
        STORE,
        "node.toml",
        "network.toml",
        "applied.toml",
        "members.toml",
    ];
    let name = name.to_string_lossy().to_lowercase();
    OWN.contains(&&*name)
        || name.starts_with("key-for-")
        || (name.starts_with('.') && name.ends_with(".new"))
}

/// What a network with an owner has beyond its nodes.
#[derive(Debug)]
pub(crate) struct Fleet {
    pub(crate) owner: Name,
    pub(crate) home: PathBuf,
    pub(crate) keys: HashMap<Name, PublicKey>,
    /// The one-use keys that a `public` node lets ask the owner.
    pub(crate) guests: HashSet<PublicKey>,
    /// The nodes that have a table and no key.
    pub(crate) absent: Vec<Name>,
}

impl Fleet {
    pub(super) fn new(owner: Name, home: PathBuf, roster: Roster<'_>, absent: Vec<Name>) -> Self {
        let members = &roster.members.members;
        Self {
            owner,
            home,
            keys: members.iter().map(|(name, member)| (name.clone(), member.key)).collect(),
            guests: roster.members.invitations.keys().copied().collect(),
            absent,
        }
    }
}

impl Network {
    /// The members that `dials` give a path to the owner.
    pub(crate) fn joined_to_owner(&self) -> HashSet<&Name> {
        let mut found: HashSet<_> = self.fleet.iter().map(|fleet| &fleet.owner).collect();
        let mut open: Vec<_> = found.iter().map(|owner| self.positions[*owner]).collect();
        while let Some(node) = open.pop() {
            for link in &self.links[node] {
                let is_dialled = self.nodes[node].peer(link.port).is_some_and(|it| !it.is_standby);
                let far = &self.nodes[link.far];
                if is_dialled && found.insert(&far.name) && far.is_transit {
                    open.push(link.far);
                }
            }
        }
        found
    }
}

/// The `public` address of a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Public {
    pub(crate) address: Endpoint,
    /// Where it listens for that, and then where it did before.
    pub(crate) listens: Vec<Endpoint>,
}

impl Draft<'_> {
    fn public_address(&self) -> Option<&Endpoint> {
        self.file.public.as_ref().map(Spanned::get_ref)
    }

    pub(super) fn dials(&self) -> impl Iterator<Item = &Name> {
        self.file.dials.iter().flat_map(Spanned::get_ref).map(Spanned::get_ref)
    }

    pub(super) fn public(&self, own: Option<Own<'_>>) -> Option<Public> {
        let address = self.public_address()?.clone();
        let host = match &self.file.bind {
            Some(bind) => bind.clone(),
            None if address.host.is_loopback() => address.host.clone(),
            None => Host::Ip(Ipv6Addr::UNSPECIFIED.into()),
        };
        let mut listens = vec![Endpoint { host, port: address.port }];
        let former = own.filter(|own| *own.name == self.name).map(|own| &own.former.listens);
        for old in former.into_iter().flatten() {
            if !listens.iter().any(|new| new.port == old.port && new.host.overlaps(&old.host)) {
                listens.push(old.clone());
            }
        }
        Some(Public { address, listens })
    }
}

impl Drafts<'_> {
    /// Links each member to the `public` nodes that it dials. In a network that runs, it has a
    /// standby link to each of the others, which it may have dialled under an earlier view.
    pub(super) fn link_members(&mut self, roster: Roster<'_>) {
        let is_public = |node: &usize| self.nodes[*node].file.public.is_some();
        let relays: Vec<_> = (0..self.nodes.len()).filter(is_public).collect();
        for &relay in &relays {
            for node in 0..self.nodes.len() {
                // Two public nodes are met twice.
                if node >= relay && relays.contains(&node) {
                    continue;
                }
                let Some((dials, is_standby)) = self.how_linked(node, relay, roster.own) else {
                    continue;
                };
                self.add_end(node, relay, dials, is_standby, roster);
                self.add_end(relay, node, dials.at_far_end(), is_standby, roster);
            }
        }
    }

    /// Who dials, as `node` sees it, and whether the link is a standby.
    fn how_linked(&self, node: usize, relay: usize, own: Option<Own<'_>>) -> Option<(Dials, bool)> {
        let (node, relay) = (&self.nodes[node], &self.nodes[relay]);
        let dials = |from: &Draft<'_>, to: &Draft<'_>| from.dials().any(|name| *name == to.name);
        match (dials(node, relay), dials(relay, node)) {
            (true, true) => return Some((Dials::Both, false)),
            (true, false) => return Some((Dials::ThisEnd, false)),
            (false, true) => return Some((Dials::FarEnd, false)),
            (false, false) => {}
        }
        let own = own?;
        let has_dialled = |far: &Draft<'_>| own.former.dials.iter().any(|old| old.name == far.name);
        let is_public = node.file.public.is_some();
        let dials = if *own.name == node.name && !has_dialled(relay) {
            is_public.then_some(Dials::FarEnd)?
        } else if *own.name == relay.name && has_dialled(node) && is_public {
            Dials::FarEnd
        } else {
            Dials::ThisEnd
        };
        Some((dials, true))
    }

    fn add_end(
        &mut self,
        near: usize,
        far: usize,
        dials: Dials,
        is_standby: bool,
        roster: Roster<'_>,
    ) {
        let port_to = |node: usize| -> Port { roster.members.members[&self.nodes[node].name].port };
        let (port, far_port) = (port_to(far), port_to(near));
        let far = &self.nodes[far];
        // An end that is not public is never dialled, so its `address` is no part of the link.
        let address = far.public_address().unwrap_or(DEFAULT_ADDRESS).clone();
        let own = roster.own.filter(|own| *own.name == self.nodes[near].name);
        let former = own.iter().flat_map(|own| &own.former.dials);
        let former = former.filter(|old| old.name == far.name && old.address != address);
        let neighbour = Some(Neighbour { node: far.name.clone(), port: far_port });
        let member = PeerSpec {
            former_addresses: former.map(|old| old.address.clone()).collect(),
            address,
            capabilities: Capabilities::ALL,
            neighbour: neighbour.clone(),
            dials,
            shares_port: false,
            is_standby,
        };
        let near = &mut self.nodes[near];
        let draft =
            PortDraft { at: near.at, neighbour, member: Some(member), ..PortDraft::default() };
        near.ports.insert(port, draft);
    }
}
