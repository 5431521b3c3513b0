//! What a node keeps when a view changes its links, so that a mistake cannot strand it.

use crate::{
    engine::Mesh,
    network::{Former, Network, NodeSpec, Relay},
    protocol::Name,
};

/// Of each kind. The oldest are kept, since a run of mistakes follows the last that worked.
const MOST_KEPT: usize = 8;

/// The relays that the `dials` of `name` lead to in `network`.
pub(crate) fn relays_dialled(network: &Network, name: &Name) -> Vec<Relay> {
    let dials = network.node(name.as_str()).into_iter().flat_map(|node| &node.dials);
    let relay = |far: &Name| {
        let address = public_node(network, far)?.public.as_ref()?.address.clone();
        Some(Relay { name: far.clone(), address })
    };
    dials.filter_map(relay).collect()
}

fn public_node<'a>(network: &'a Network, name: &Name) -> Option<&'a NodeSpec> {
    let position = Mesh::position(network, name.as_str())?;
    Some(&*network.nodes[position]).filter(|node| node.public.is_some())
}

impl Former {
    /// What `name` keeps as it goes from the network `old`, which has these, to `new`.
    pub(crate) fn after(&self, old: &Network, new: &Network, name: &Name) -> Self {
        let (mut kept, dialled) = (Self::default(), relays_dialled(new, name));
        for relay in self.dials.iter().cloned().chain(relays_dialled(old, name)) {
            let is_known = dialled.contains(&relay) || kept.dials.contains(&relay);
            if !is_known && public_node(new, &relay.name).is_some() {
                kept.dials.push(relay);
            }
        }
        let listens = |network| Some(&public_node(network, name)?.public.as_ref()?.listens);
        if let (Some(old), Some(new)) = (listens(old), listens(new)) {
            let oldest_first = old[1..].iter().chain(&old[..1]);
            kept.listens.extend(oldest_first.filter(|listen| **listen != new[0]).cloned());
        }
        kept.dials.truncate(MOST_KEPT);
        kept.listens.truncate(MOST_KEPT);
        kept
    }
}
