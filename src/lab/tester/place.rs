//! The place of one node in a network file, as far as the statement's proxy can fill it.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    io,
    net::{Ipv4Addr, SocketAddr, TcpListener},
};

use super::outernet::Routes;
use crate::{
    FileError, Network,
    network::{Dials, Listen, NodeSpec, Role},
    protocol::{Endpoint, Name, With},
    routing::Pattern,
};

/// Of a large node, so many ports are used.
const MOST_PORTS: usize = 8;

pub(crate) struct Place {
    pub(super) name: Name,
    pub(super) routes: Routes,
    /// The names that lead where we play nobody. No case asks for one.
    pub(super) unusable: HashSet<String>,
    /// Where it listens, by port.
    pub(super) inputs: BTreeMap<u16, Endpoint>,
    /// Where it dials, by port.
    pub(super) outputs: BTreeMap<u16, Endpoint>,
    /// The outputs on which it need not wait for replies.
    pub(super) plain: BTreeSet<u16>,
}

impl Place {
    pub(crate) fn of(network: &Network, spec: &NodeSpec) -> Result<Self, FileError> {
        let refuse = |why: &str| {
            Err(FileError::whole_file(
                network.source.name(),
                format_args!("{} cannot be tested: {why}", spec.name),
            ))
        };
        if network.has_tls() {
            return refuse("the statement's proxy has no TLS, so use a file without [tls]");
        }
        let is_ordinary = |port| {
            spec.peer(port).is_none_or(|peer| peer.dials == Dials::Both && !peer.shares_port)
        };
        let ports = spec
            .ports
            .iter()
            .filter(|&(&port, _)| !port.is_local() && is_ordinary(port))
            .take(MOST_PORTS);
        let (mut inputs, mut outputs) = (BTreeMap::new(), BTreeMap::new());
        for (port, details) in ports {
            if let Listen::Own(endpoint) = &details.listen {
                inputs.insert(port.number(), endpoint.seen_locally());
            }
            // A node with `transit = false` refuses what the statement passes on.
            if let Role::Link(peer) = &details.role
                && spec.is_transit
            {
                outputs.insert(port.number(), peer.address.clone());
            }
        }
        let plain = spec
            .ports
            .keys()
            .filter(|&&port| spec.peer(port).is_some_and(|peer| peer.capabilities.is_plain()));
        let plain = plain.map(|port| port.number()).collect();
        if inputs.is_empty() {
            return refuse("it has no link or terminal that listens on an address of its own");
        }
        let takes_anybody =
            spec.terms(None).is_ok_and(|terms| terms.check(&With::default()).is_ok());
        let automatic = spec.table.automatic_entries();
        let named = spec
            .table
            .entries()
            .iter()
            .chain(&automatic)
            .filter(|entry| matches!(entry.pattern, Pattern::Name(_)));
        let (mut routes, mut unusable, mut seen) = (Routes::new(), HashSet::new(), HashSet::new());
        for entry in named.filter(|entry| seen.insert(&entry.pattern)) {
            let port = entry.port.number();
            let is_usable = if port == 0 { takes_anybody } else { outputs.contains_key(&port) };
            match is_usable {
                true => routes.push((entry.pattern.to_string(), port)),
                false => _ = unusable.insert(entry.pattern.to_string()),
            }
        }
        Ok(Self { name: spec.name.clone(), routes, unusable, inputs, outputs, plain })
    }

    /// Moves every address to a free port on loopback. While the result lives, no other tester
    /// takes those.
    pub(super) fn move_to_free_ports(&mut self) -> io::Result<TcpListener> {
        const BLOCK: u16 = 100;
        let address = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        // Below the ephemeral range, where no dial is given a port that is closed for a moment.
        for base in (0..1000).map(|_| 10_000 + fastrand::u16(..200) * BLOCK) {
            let Ok(claim) = TcpListener::bind(address(base + BLOCK - 1)) else { continue };
            let ports = base..base + 2 * MOST_PORTS as u16;
            if ports.clone().all(|port| TcpListener::bind(address(port)).is_ok()) {
                let endpoints = self.inputs.values_mut().chain(self.outputs.values_mut());
                endpoints.zip(ports).for_each(|(endpoint, port)| *endpoint = address(port).into());
                return Ok(claim);
            }
        }
        Err(io::Error::other("no TCP ports from 10000 to 29999 are free"))
    }

    /// What a server needs to know, as lines of words.
    pub(crate) fn table(&self) -> String {
        let mut text = format!("name {}\n", self.name);
        for (word, ports) in [("listen", &self.inputs), ("peer", &self.outputs)] {
            for (port, address) in ports {
                text += &format!("{word} {port} {} {}\n", address.host, address.port);
            }
        }
        for (name, port) in &self.routes {
            text += &format!("route {name} {port}\n");
        }
        text
    }
}
