//! Finding out which of its former links a node still needs.

use std::sync::Arc;

use crate::{
    engine::LinkState,
    network::{Former, Relay},
    node::Node,
};

/// What is known to work without them.
#[derive(Clone, Copy)]
pub(super) struct Proof {
    /// A link that `dials` asks for leads to the owner.
    pub(super) has_new_link: bool,
    /// No node dials a former address any more.
    pub(super) is_settled: bool,
}

pub(super) async fn still_needed(node: &Arc<Node>, former: &Former, proof: Proof) -> Former {
    let mut needed = Former::default();
    for relay in &former.dials {
        let is_needless = match node.config().spec.dials.contains(&relay.name) {
            true => answers_at_new_address(node, relay).await,
            false => proof.has_new_link,
        };
        if !is_needless {
            needed.dials.push(relay.clone());
        }
    }
    if !proof.is_settled {
        needed.listens = former.listens.clone();
    }
    needed
}

async fn answers_at_new_address(node: &Node, relay: &Relay) -> bool {
    let config = node.config();
    let Some(peer) = config.port_to(&relay.name).and_then(|port| config.peer(port)) else {
        return true;
    };
    let link = peer.config();
    peer.dial_at(&link.spec.address, &link, link.limits.connect_timeout).await.is_ok()
}

/// Whether any link of `node` is up. Without `standbys`, only those count that `dials` asks for.
pub(super) fn has_link(node: &Node, standbys: bool) -> bool {
    let config = node.config();
    let mut up = config.peers().filter(|peer| peer.health.state() == LinkState::Up);
    up.any(|peer| standbys || !peer.config().spec.is_standby)
}
