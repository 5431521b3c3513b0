//! Passes on the news that a node is within reach again.

use std::collections::BTreeSet;

use crate::{
    node::{config::PortTarget, state::Node},
    protocol::{Name, Port},
};

/// Tells each port of `waiting` that its node is back.
pub(super) fn announce(node: &Node, waiting: BTreeSet<(Name, Port)>) {
    for (name, port) in waiting {
        match node.config().behind(port) {
            Some(PortTarget::Link(peer, _)) => peer.health.returns.add(name),
            Some(PortTarget::Terminal(_)) | None => node.forwarder.on_back(&name),
        }
    }
}
