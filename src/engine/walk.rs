//! A `TO` followed from node to node, as if every link and terminal worked.

use super::{Router, Session};
use crate::{
    protocol::{Hop, Port, Reply},
    routing::Destination,
};

/// Numbered nodes, and the links between them.
pub(crate) trait Topology {
    fn router(&self, node: usize) -> Router<'_>;

    /// The node, and its port, that answers what `node` sends out of `port`.
    fn across(&self, node: usize, port: Port) -> Option<(usize, Port)>;
}

/// The reply, with its path, that a client at port 0 of `start` would get.
pub(crate) fn walk(network: &impl Topology, start: usize, to: Option<Destination<'_>>) -> Reply {
    let mut passed = Vec::<Hop>::new();
    let (mut node, mut arrived_on) = (start, Port::LOCAL);
    loop {
        let router = network.router(node);
        let port = match router.decide(arrived_on, passed.iter().map(Hop::node), to) {
            Ok(port) => port,
            Err(refusal) => {
                let mut reply = refusal.reply(&router);
                reply.path.splice(..0, passed);
                return reply;
            }
        };
        passed.push(Hop { node: router.name.clone(), port: Some(port) });
        let Some(next) = network.across(node, port) else {
            let mut reply = Reply::from(Session::confirmation(passed[0].port.unwrap_or(port)));
            reply.path = passed;
            return reply;
        };
        (node, arrived_on) = next;
    }
}
