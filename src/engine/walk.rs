//! A `TO` followed from node to node, as if every link and terminal worked.

use std::collections::HashSet;

use foldhash::fast::FixedState;

use super::{
    routing::{Router, ViaSummary},
    session::Session,
};
use crate::{
    protocol::{Capabilities, Code, Hop, Port, Reply},
    routing::Destination,
};

/// Reading a `VIA` list this short is quicker than hashing it.
const SHORT_LIST: usize = 16;

/// Numbered nodes, and the links between them.
pub(crate) trait Topology {
    fn router(&self, node: usize) -> Router<'_>;

    /// What answers the `TO` that `node` sends out of `port`, if `node` listens to an answer.
    fn across(&self, node: usize, port: Port) -> Option<FarEnd>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FarEnd {
    pub(crate) node: usize,
    pub(crate) port: Port,
    pub(crate) capabilities: Capabilities,
}

/// The reply, with its path, that a client at port 0 of `start` would get.
pub(crate) fn walk(network: &impl Topology, start: usize, to: Option<Destination<'_>>) -> Reply {
    let mut passed = Vec::<Hop>::with_capacity(8);
    // A plain port drops `VIA` and answers with three digits, so the client's path ends before
    // the first of them, and the list that finds loops starts afresh at each.
    let (mut plain_ports, mut shown, mut via_start) =
        (HashSet::with_hasher(FixedState::default()), None, 0);
    // The nodes after the first few of each list, so that a walk does not grow with its length squared.
    let mut later_nodes = HashSet::with_hasher(FixedState::default());
    let mut first_nodes = [0; SHORT_LIST];
    let (mut node, mut arrived_on) = (start, Port::LOCAL);
    let mut reply = loop {
        let router = network.router(node);
        let via = &passed[via_start..];
        let has_this_node = first_nodes[..via.len().min(SHORT_LIST)].contains(&node)
            || later_nodes.contains(&(via_start, node));
        let summary =
            ViaSummary { has_this_node, hops: via.len(), last: via.last().map(Hop::node) };
        match first_nodes.get_mut(via.len()) {
            Some(free) => *free = node,
            None => _ = later_nodes.insert((via_start, node)),
        }
        let port = match router.decide_after(arrived_on, summary, to) {
            Ok(port) => port,
            Err(refusal) if shown.is_some() => break refusal.code().into(),
            Err(refusal) => break refusal.reply(&router),
        };
        passed.push(Hop { node: router.name.clone(), port: Some(port) });
        let Some(far) = network.across(node, port) else {
            break Session::confirmation(passed[0].port.unwrap_or(port)).into();
        };
        if far.capabilities.is_plain() {
            if !plain_ports.insert((far.node, far.port)) {
                break Code::Loop.into();
            }
            (shown, via_start) = (shown.or(Some(passed.len())), passed.len());
        }
        (node, arrived_on) = (far.node, far.port);
    };
    passed.truncate(shown.unwrap_or(passed.len()));
    passed.append(&mut reply.path);
    reply.path = passed;
    reply
}
