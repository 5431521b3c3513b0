//! Follows each forward to its application, and looks at the `from` lists.

use super::Severity;
use crate::{
    engine::{Verdict, walk},
    network::{model::Network, spec::NodeSpec},
    protocol::Mode,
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
            findings.push((Severity::Error, forward.at, message));
        }
        findings.extend(unproven_origins(network, node));
    }
    findings
}

fn unproven_origins(network: &Network, node: &NodeSpec) -> Option<(Severity, usize, String)> {
    let has_neighbours = node.ports.keys().any(|&port| node.neighbour(port).is_some());
    let guarded =
        [&node.app].into_iter().chain(node.apps.values()).find(|app| app.from.is_some())?;
    let message = format!(
        "{} uses `from` without [tls], so an origin is only a claim by whoever reaches a link's port",
        node.name
    );
    (has_neighbours && network.certificates.is_none()).then_some((
        Severity::Warning,
        guarded.at,
        message,
    ))
}
