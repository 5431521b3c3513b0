//! What loads, and is probably not what its writer meant. `check` and `up` both tell it.

use std::net::SocketAddr;

use super::{endpoint::Endpoint, fault::Fault, model::Network, spec::NodeSpec};
use crate::protocol::Port;

impl Network {
    /// The warnings about the file's text, each with its line.
    pub(crate) fn warnings(&self) -> impl Iterator<Item = (usize, &str)> {
        self.warnings.iter().map(|Fault { at, cause }| (self.source.indexed_line_of(*at), &**cause))
    }

    /// A warning for each port of `node` that strangers on other machines could use.
    pub(crate) fn exposed_ports(&self, node: &NodeSpec) -> impl Iterator<Item = String> {
        node.listeners().filter_map(|(port, listen)| self.exposure(node, port, listen))
    }

    /// [`Self::exposed_ports`] for a node that listens, where `bound` gives a port's real addresses.
    /// Debian's hosts file gives a machine's own name a loopback address, which shuts others out.
    pub(crate) fn listener_warnings(
        &self,
        node: &NodeSpec,
        bound: impl Fn(&Endpoint) -> Vec<SocketAddr>,
    ) -> impl Iterator<Item = String> {
        node.listeners().filter_map(move |(port, listen)| {
            let bound = bound(listen);
            let is_loopback = |address: &SocketAddr| address.ip().to_canonical().is_loopback();
            match bound.first() {
                Some(real) if !listen.host.is_loopback() && bound.iter().all(is_loopback) => {
                    Some(format!(
                        "{} port {port} listens on {real}, which other machines cannot reach, \
                         because {} is a loopback address here; set `bind`, as in \
                         bind = \"0.0.0.0\", or `ports.{port}.listen`",
                        node.name, listen.host
                    ))
                }
                _ => self.exposure(node, port, listen),
            }
        })
    }

    fn exposure(&self, node: &NodeSpec, port: Port, listen: &Endpoint) -> Option<String> {
        let has_tls = self.certificates.is_some() && node.neighbour(port).is_some();
        (!listen.host.is_loopback() && !has_tls && node.allow.is_none()).then(|| {
            format!(
                "{} port {port} listens on {listen} with neither TLS nor `allow`, so anyone who \
                 reaches it can send",
                node.name
            )
        })
    }
}
