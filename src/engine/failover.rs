//! The tries that one node makes for one `TO`: which refusals are final, and what comes next.

use std::{mem, ops::ControlFlow};

use super::{
    mesh::Query,
    routing::Router,
    session::{Route, as_unreachable},
};
use crate::{
    protocol::{DownLinks, Port, Reply},
    routing::Destination,
};

/// What a `TO` has met, while its route is offered to one port after another.
#[derive(Debug, Default)]
pub(crate) struct Failover {
    /// The first failure, and the links that were known to be down before it.
    first: Option<Box<(Port, Reply, DownLinks)>>,
}

impl Failover {
    /// Takes the port's answer. `Break` has the answer to the `TO`; else `route` has
    /// another port to try.
    pub(crate) fn answered(
        &mut self,
        route: &mut Route,
        router: &Router<'_>,
        arrived_on: Port,
        mut answer: Reply,
    ) -> ControlFlow<Reply> {
        let Route { destination, via, with, port } = route;
        let learnt = mem::take(&mut answer.down);
        let is_routing_error = !answer.code.is_fault();
        let is_from_the_end =
            port.is_local() || answer.path.last().is_some_and(|hop| router.place.is_end(hop));
        if answer.code.is_accepted()
            || is_from_the_end
            || (is_routing_error && with.down.is_empty())
        {
            return ControlFlow::Break(answer);
        }

        self.first.get_or_insert_with(|| Box::new((*port, answer, with.down.clone())));
        learnt.iter().for_each(|(node, port)| with.down.add(node, port));
        // The neighbour has tried all that it can, so its link is of no more use either.
        with.down.add(router.name, *port);
        let destination =
            Destination::parse_in_network(destination).filter(|_| !with.down.is_full());
        let query = destination.map(|destination| Query { arrived_on, via, destination });
        if let Some(next) = query.and_then(|query| router.detour(query, &with.down)) {
            *port = next;
            return ControlFlow::Continue(());
        }
        ControlFlow::Break(self.give_up(route))
    }

    /// The answer when there is no other port, or no time for it. A try must have failed first.
    pub(crate) fn give_up(&self, route: &mut Route) -> Reply {
        let (port, failure, _) = &**self.first.as_ref().expect("`answered` has kept the failure");
        route.port = *port;
        // A dead end on a detour is no mistake of the sender's, so it is told as an outage.
        let failure = failure.clone();
        let mut reply = if failure.code.is_fault() { failure } else { as_unreachable(failure) };
        reply.down = route.with.down.clone();
        reply
    }

    /// Has `route` forget the failures that were met here, so that the session tries those links
    /// again if it is ever routed afresh.
    pub(crate) fn finish(self, route: &mut Route) {
        if let Some(first) = self.first {
            route.with.down = first.2;
        }
    }
}
