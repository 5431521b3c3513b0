//! What loads, and is probably not what its writer meant. `check` and `up` both tell it.

use std::net::SocketAddr;

use super::{
    fault::Fault,
    model::Network,
    spec::{Dials, Entrance, NodeSpec},
};
use crate::{
    protocol::{Endpoint, Port},
    text::some_of,
};

impl Network {
    /// The warnings about the file's text, each with its line.
    pub(crate) fn warnings(&self) -> impl Iterator<Item = (usize, &str)> {
        self.warnings.iter().map(|Fault { at, cause }| (self.source.indexed_line_of(*at), &**cause))
    }

    /// A warning for each port of `node` that strangers on other machines could use.
    pub(crate) fn exposed_ports(&self, node: &NodeSpec) -> impl Iterator<Item = String> {
        let open = node
            .listeners()
            .filter_map(|(entrance, listen)| self.exposure(node, &entrance, listen));
        open.chain(self.unproven_callers(node))
    }

    /// [`Self::exposed_ports`] for a node that listens, where `bound` gives a port's real addresses.
    /// Debian's hosts file gives a machine's own name a loopback address, which shuts others out.
    pub(crate) fn listener_warnings(
        &self,
        node: &NodeSpec,
        bound: impl Fn(&Endpoint) -> Vec<SocketAddr>,
    ) -> impl Iterator<Item = String> {
        let of_ports = node.listeners().filter_map(move |(entrance, listen)| {
            let port = entrance.port();
            let bound = bound(listen);
            let is_loopback = |address: &SocketAddr| address.ip().to_canonical().is_loopback();
            match bound.first() {
                Some(real) if !listen.host.is_loopback() && bound.iter().all(is_loopback) => {
                    Some(format!(
                        "{} {entrance} listens on {real}, which other machines cannot reach, \
                         because {} is a loopback address here; set `bind`, as in \
                         bind = \"0.0.0.0\", or `ports.{port}.listen`",
                        node.name, listen.host
                    ))
                }
                _ => self.exposure(node, &entrance, listen),
            }
        });
        // The other end may run on another machine, so each end warns for itself.
        of_ports.chain(self.unproven_callers(node)).chain(self.unproven_calls(node))
    }

    /// One warning for all the `outbound` neighbours that a stranger could pass for at `node`.
    fn unproven_callers(&self, node: &NodeSpec) -> Option<String> {
        Some(format!(
            "{} has outbound links from {} beyond loopback without [tls], so whoever passes for \
             such a neighbour receives its messages",
            node.name,
            self.open_outbound_links(node, Dials::FarEnd)?
        ))
    }

    fn unproven_calls(&self, node: &NodeSpec) -> Option<String> {
        Some(format!(
            "{name} has outbound links to {} beyond loopback without [tls], so whoever passes for \
             {name} receives its messages",
            self.open_outbound_links(node, Dials::ThisEnd)?,
            name = node.name,
        ))
    }

    /// The far ends of the links of `node` that `dials` opens, beyond loopback and with no TLS.
    fn open_outbound_links(&self, node: &NodeSpec, dials: Dials) -> Option<String> {
        // Whether this end of a link listens, or dials, beyond loopback.
        let is_open = |node: &NodeSpec, port| {
            let dialled = || Some(&node.peer(port)?.address);
            let address = node.ports[&port].listen.endpoint().or_else(dialled);
            address.is_some_and(|address| !address.host.is_loopback())
        };
        let far_end = |&port: &Port| {
            let far = node.peer(port).filter(|peer| peer.dials == dials)?.neighbour.as_ref()?;
            (is_open(node, port) || is_open(&self.nodes[self.positions[&far.node]], far.port))
                .then(|| format!("{}:{}", far.node, far.port))
        };
        let ends: Vec<_> = node.ports.keys().filter_map(far_end).collect();
        (!self.has_tls() && !ends.is_empty()).then(|| some_of(ends.iter()))
    }

    fn exposure(&self, node: &NodeSpec, entrance: &Entrance, listen: &Endpoint) -> Option<String> {
        let is_link = *entrance == Entrance::Public || node.neighbour(entrance.port()).is_some();
        let has_tls = self.has_tls() && is_link;
        (!listen.host.is_loopback() && !has_tls && node.allow.is_none()).then(|| {
            format!(
                "{} {entrance} listens on {listen} with neither TLS nor `allow`, so anyone who \
                 reaches it can send",
                node.name
            )
        })
    }
}
