//! A `TO` followed from node to node while some links are down, as the nodes would pass it on.

use std::ops::ControlFlow;

use super::{
    failover::Failover,
    session::{Route, Session},
    walk::{Topology, walk},
};
use crate::{
    protocol::{Code, Hop, Port, Reply, With},
    routing::Destination,
};

/// The reply that a client at port 0 of `start` would get. `failure` says why a node cannot reach
/// one of its ports, and is asked once for each offer.
pub(crate) fn walk_round(
    network: &impl Topology,
    start: usize,
    to: &str,
    mut failure: impl FnMut(usize, Port) -> Option<String>,
) -> Reply {
    let destination = Destination::parse_in_network(to);
    let preferred = walk(network, start, destination);
    let mesh = network.router(start).place.mesh;
    let mut is_down = |hop: &Hop| failure(mesh.position(hop.node())?, hop.port?);
    if preferred.path.iter().all(|hop| is_down(hop).is_none()) {
        return preferred;
    }

    // Each node that is waiting for an answer, with the port that the `TO` came in on.
    let mut waiting = Vec::<(usize, Port, Route, Failover)>::new();
    let first = Route {
        destination: to.into(),
        via: Default::default(),
        with: With::default(),
        port: Port::LOCAL,
    };
    let mut step = ControlFlow::Continue((start, first));
    loop {
        step = match step {
            ControlFlow::Continue((
                node,
                Route { destination: to, via, with, port: arrived_on },
            )) => {
                let router = network.router(node);
                match router.route(arrived_on, &via, destination, &with.down) {
                    Ok(port) => {
                        let route = Route { destination: to, via, with, port };
                        let step = offer(network, node, &route, &mut failure);
                        waiting.push((node, arrived_on, route, Failover::default()));
                        step
                    }
                    Err(refusal) => ControlFlow::Break(refusal.reply(&router)),
                }
            }
            ControlFlow::Break(answer) => {
                let Some((node, arrived_on, mut route, mut tries)) = waiting.pop() else {
                    return answer.without_down();
                };
                let router = network.router(node);
                match tries.answered(&mut route, &router, arrived_on, answer) {
                    ControlFlow::Break(mut reply) => {
                        let port = route.port;
                        if reply.code.is_accepted() {
                            reply.code = Session::confirmation(port);
                        }
                        ControlFlow::Break(reply.after(router.name, Some(port)))
                    }
                    ControlFlow::Continue(()) => {
                        let step = offer(network, node, &route, &mut failure);
                        waiting.push((node, arrived_on, route, tries));
                        step
                    }
                }
            }
        };
    }
}

/// The port's answer, or else the next node and the `TO` as it arrives there, on its `port`.
fn offer(
    network: &impl Topology,
    node: usize,
    route: &Route,
    failure: &mut impl FnMut(usize, Port) -> Option<String>,
) -> ControlFlow<Reply, (usize, Route)> {
    match (failure(node, route.port), network.across(node, route.port)) {
        (Some(why), _) => ControlFlow::Break(Reply::from(Code::Unreachable).because(why)),
        (None, None) => ControlFlow::Break(Code::Forwarded.into()),
        (None, Some(far)) => {
            let via = route.via.through(network.router(node).name);
            ControlFlow::Continue((far.node, Route { via, port: far.port, ..route.clone() }))
        }
    }
}
