//! The whole network as each node knows it from the file, and the way round links that are down.
//!
//! Nothing is flooded and nothing converges. A `TO` carries the links that it has found down, and
//! each node takes the shortest path that avoids them.

use std::collections::VecDeque;

use foldhash::HashSet;

use crate::{
    protocol::{DownLinks, Hop, Name, Origin, Port, Via},
    routing::{Destination, Table},
};

/// The numbered nodes of one network file.
pub(crate) trait Mesh: Sync {
    fn position(&self, name: &str) -> Option<usize>;
    fn member(&self, node: usize) -> Member<'_>;
    fn has_port(&self, node: usize, port: Port) -> bool;
    /// Whether a session may leave its automatic route.
    fn has_failover(&self) -> bool;
}

/// One node of a [`Mesh`].
#[derive(Clone, Copy)]
pub(crate) struct Member<'a> {
    pub(crate) name: &'a Name,
    pub(crate) table: &'a Table,
    /// By port.
    pub(crate) links: &'a [Link],
    /// Whether it carries sessions from one neighbour to another.
    pub(crate) is_transit: bool,
    pub(crate) has_store: bool,
}

/// A port that leads to another node of the file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Link {
    pub(crate) port: Port,
    pub(crate) far: usize,
    pub(crate) far_port: Port,
    /// At either end. Nothing is confirmed across it, so no detour takes it unasked.
    pub(crate) is_plain: bool,
}

impl Member<'_> {
    pub(crate) fn link(&self, port: Port) -> Option<&Link> {
        self.links.binary_search_by_key(&port, |link| link.port).ok().map(|at| &self.links[at])
    }

    /// The ports that the file allows for `destination`, and whether their order is fixed.
    fn ports(&self, destination: Destination<'_>, has_failover: bool) -> (Vec<Port>, bool) {
        if let Some(written) = self.table.entry_for(destination) {
            return (written.ports().collect(), true);
        }
        match self.table.lookup(destination) {
            Some((automatic, _)) if has_failover => {
                let links = self.links.iter();
                let links = links.filter(|link| !link.is_plain || link.port == automatic);
                (links.map(|link| link.port).collect(), false)
            }
            automatic => (automatic.map(|(port, _)| port).into_iter().collect(), true),
        }
    }
}

/// A node's own place in its [`Mesh`].
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub(crate) mesh: &'a dyn Mesh,
    pub(crate) node: usize,
}

/// A `TO` as one node sees it.
#[derive(Clone, Copy)]
pub(crate) struct Query<'a> {
    pub(crate) arrived_on: Port,
    pub(crate) via: &'a Via,
    pub(crate) destination: Destination<'a>,
}

impl Place<'_> {
    /// Whether `transit = false` forbids a session to come in on one port and leave by the other.
    pub(super) fn forbids_transit(&self, arrived_on: Port, port: Port) -> bool {
        let own = self.mesh.member(self.node);
        !own.is_transit && own.link(arrived_on).is_some() && own.link(port).is_some()
    }

    /// Whether `hop` leaves the file's links: to an application, a terminal or an outside peer.
    pub(super) fn is_end(&self, hop: &Hop) -> bool {
        let end = self.mesh.position(hop.node()).zip(hop.port);
        end.is_some_and(|(node, port)| self.mesh.member(node).link(port).is_none())
    }

    /// The origin of a session that came in on `arrived_on`, if it can be known.
    ///
    /// A neighbour's `claim` is believed only if `via` is a path that the file allows, from that
    /// origin to that neighbour. So a node can pass only for those whose sessions it could carry.
    pub(super) fn origin(
        &self,
        arrived_on: Port,
        via: &Via,
        claim: Option<Origin>,
    ) -> Option<Origin> {
        let (mesh, own) = (self.mesh, self.mesh.member(self.node));
        let Some(link) = own.link(arrived_on) else {
            return Some(Origin { node: own.name.clone(), port: arrived_on });
        };
        let (claim, mut passed) = (claim?, via.nodes().rev().map(|name| mesh.position(name)));
        let mut node = passed.next()?.filter(|&last| last == link.far)?;
        while *mesh.member(node).name != claim.node {
            let before = passed.next()?.filter(|&before| before != self.node)?;
            if !mesh.member(node).is_transit || !self.are_linked(before, node) {
                return None;
            }
            node = before;
        }
        // A session starts at a port of that node's own, and never at one of its links.
        let is_own_port =
            mesh.has_port(node, claim.port) && mesh.member(node).link(claim.port).is_none();
        is_own_port.then_some(claim)
    }

    fn are_linked(&self, one: usize, other: usize) -> bool {
        let [(fewer, far), _] = {
            let mut ends =
                [(self.mesh.member(one).links, other), (self.mesh.member(other).links, one)];
            ends.sort_by_key(|(links, _)| links.len());
            ends
        };
        fewer.iter().any(|link| link.far == far)
    }

    /// The next port for a `TO` that has met the failures in `down`, and may cross `hops` more links.
    pub(crate) fn detour(&self, query: Query<'_>, down: &DownLinks, hops: usize) -> Option<Port> {
        let (mesh, Query { arrived_on, via, destination }) = (self.mesh, query);
        let position = |(name, port): (&Name, Port)| Some((mesh.position(name.as_str())?, port));
        let down: HashSet<_> = down.iter().filter_map(position).collect();
        let mut seen: HashSet<_> = via.nodes().filter_map(|name| mesh.position(name)).collect();
        seen.insert(self.node);

        // Breadth first, and by port, so that the lowest port wins among paths of one length.
        let mut queue = VecDeque::from([(self.node, None, 0)]);
        while let Some((node, first_port, distance)) = queue.pop_front() {
            let (member, is_own) = (mesh.member(node), first_port.is_none());
            let (ports, is_fixed) = member.ports(destination, mesh.has_failover());
            for port in ports {
                let goes_back = is_own && port == arrived_on && !port.is_local();
                if goes_back || down.contains(&(node, port)) {
                    continue;
                }
                let first_port = first_port.unwrap_or(port);
                let Some(link) = member.link(port) else { return Some(first_port) };
                let may_pass = if is_own {
                    !self.forbids_transit(arrived_on, port)
                } else {
                    member.is_transit
                };
                if may_pass && distance < hops && seen.insert(link.far) {
                    if is_own && is_fixed {
                        return Some(port);
                    }
                    queue.push_back((link.far, Some(first_port), distance + 1));
                }
            }
        }
        None
    }

    /// What a `TO` must have found down, to have come as it did.
    ///
    /// A released node drops the list. But a node in `VIA` that did not send the session where its
    /// table says had found that link down.
    pub(super) fn infer_down(&self, query: Query<'_>, down: &mut DownLinks) {
        let passed = query.via.nodes().map(|name| self.mesh.position(name));
        let mut infer = |node: usize, next: usize| {
            let member = self.mesh.member(node);
            let (preferred, _) = member.table.lookup(query.destination)?;
            let went_elsewhere = member.link(preferred).is_none_or(|link| link.far != next);
            (went_elsewhere && self.are_linked(node, next))
                .then(|| down.add(member.name, preferred))
        };
        for pair in passed.clone().zip(passed.skip(1)) {
            if let (Some(node), Some(next)) = pair {
                infer(node, next);
            }
        }
    }
}
