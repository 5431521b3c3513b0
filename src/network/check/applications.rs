//! Follows each forward to its application, and looks at the `from` lists.

use super::Severity;
use crate::{
    engine::{Mesh, Verdict, walk},
    network::{model::Network, spec::NodeSpec},
    protocol::{Mode, Name},
    routing::Destination,
};

/// Each finding, with where it stands in the file.
pub(super) fn findings(network: &Network) -> Vec<(Severity, usize, String)> {
    let mut findings = Vec::new();
    for (start, node) in network.nodes.iter().enumerate() {
        for forward in &node.forwards {
            let routed = walk(network, start, Destination::parse_in_network(&forward.to));
            let reply = network.ask_application(start, &forward.to, Some(Mode::Stream), routed);
            let why = match reply
                .path
                .last()
                .and_then(|last| Some((network.node(last.node()).ok()?, last.port?)))
            {
                _ if !reply.code.is_accepted() => Verdict(&reply).to_string(),
                Some((last, port))
                    if !port.is_local()
                        && last.peer(port).is_none_or(|peer| peer.capabilities.is_plain()) =>
                {
                    format!("port {port} of {} carries only messages", last.name)
                }
                _ => continue,
            };
            let message =
                format!("forward to nowhere: from {} to {}, {why}", node.name, forward.to);
            // A member may yet join, and one that leaves must not make the file wrong.
            let is_absent =
                network.fleet.is_some() && reply.path.len() == 1 && reply.path[0].port.is_none();
            let severity = if is_absent { Severity::Warning } else { Severity::Error };
            findings.push((severity, forward.at, message));
        }
        findings.extend(unproven_origins(network, node));
    }
    findings
}

fn unproven_origins(network: &Network, node: &NodeSpec) -> Option<(Severity, usize, String)> {
    let has_neighbours = node.ports.keys().any(|&port| node.neighbour(port).is_some());
    let (_, guarded) = node.applications().find(|(_, app)| app.from.is_some())?;
    let name = &node.name;
    let message = match (network.has_tls(), network.is_sealed) {
        (false, _) if has_neighbours => format!(
            "{name} uses `from` without [tls], so an origin is only a claim by whoever reaches a link's port"
        ),
        (true, false) => format!(
            "{name} uses `from` without `sealed = true` in [tls], so the relay {} can pass for any node behind it",
            relay_of(network, node)?
        ),
        _ => return None,
    };
    Some((Severity::Warning, guarded.at, message))
}

/// A neighbour of `node` that carries sessions from other nodes.
fn relay_of<'a>(network: &Network, node: &'a NodeSpec) -> Option<&'a Name> {
    let mut neighbours = node.ports.keys().filter_map(|&port| Some(&node.neighbour(port)?.node));
    neighbours.find(|name| {
        let relay = network.member(network.positions[*name]);
        relay.is_transit && relay.links.iter().any(|link| network.nodes[link.far].name != node.name)
    })
}
