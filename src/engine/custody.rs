//! Where a session with ids ends, and which store takes its messages on the way.

use super::{
    mesh::{Mesh, Query},
    session::Route,
    terms::Applications,
    walk::{Topology, walk},
};
use crate::{
    protocol::{Code, DownLinks, FailureKind, Hop, MessageKind, Mode, Name, Port, Reply, Via},
    routing::{Destination, split_application},
};

/// When a node's store takes the messages of a session that is on its way elsewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Takeover {
    Never,
    /// It is the first store on a client's way.
    AtOnce,
    /// Only so that these do not overtake earlier ones that it holds.
    BehindEarlier,
    /// The same, and also if it cannot get the session further.
    AsLastResort,
}

impl Takeover {
    /// Whether the store takes a session whose offers have ended in `refusal`.
    pub(crate) fn follows(self, refusal: &Reply) -> bool {
        self == Self::AsLastResort
            && refusal.code.is_fault()
            // The end demands a seal, which only the message's first node can give it.
            && refusal.code != Code::Forbidden
            && refusal.failure_kind() == FailureKind::Temporary
    }
}

/// One node of a network file, with the rules for sessions that have ids.
pub(crate) struct Custodian<'a, N> {
    pub(crate) network: &'a N,
    pub(crate) node: usize,
}

impl<N: Topology + Mesh + Applications> Custodian<'_, N> {
    fn walk_from(&self, node: usize, destination: &str) -> Reply {
        walk(self.network, node, Destination::parse_in_network(destination))
    }

    /// The node where the file's routes end for `destination`, and the path there. A refusal's path
    /// starts after this node.
    fn find_end(&self, destination: &str) -> Result<(Name, Vec<Hop>), Reply> {
        let mut walked = self.walk_from(self.node, destination);
        let last = walked.path.last().cloned();
        walked.path.drain(..walked.path.len().min(1));
        let Some(Hop { node, port }) = last.filter(|_| walked.code.is_accepted()) else {
            return Err(walked);
        };
        let has_store = |position| self.network.member(position).has_store;
        let mut refusal = match self.network.position(node.as_str()).filter(|&at| has_store(at)) {
            _ if port != Some(Port::LOCAL) => unsupported(format_args!(
                "ids need an application of a node with a store, and this leaves {node} for a terminal or a peer"
            )),
            None => no_store(&node),
            Some(_) => return Ok((node, walked.path)),
        };
        refusal.path = walked.path;
        Err(refusal)
    }

    /// The node where `route` must end. The session's first node fixes that.
    pub(crate) fn fix_end(&self, route: &mut Route) -> Result<Name, Reply> {
        if let Some(end) = &route.with.custody().end {
            return Ok(end.clone());
        }
        let (end, path) = self.find_end(&route.destination)?;
        // A queue must not take what the file shows that the end will refuse.
        if let Some(node) = self.network.position(end.as_str()).filter(|_| !path.is_empty()) {
            let terms = self.network.terms(node, split_application(&route.destination).1);
            if let Err(mut refusal) = terms.and_then(|terms| terms.check(&route.with)) {
                refusal.path = path;
                return Err(refusal);
            }
        }
        Ok(route.with.custody_mut().end.insert(end).clone())
    }

    /// Refuses a session that needs a queue, if that could only be here and there is none. A relay
    /// could read a message in its store, so a sealed one waits at its first node.
    pub(crate) fn check_sealed_queue(&self, route: &Route) -> Result<(), Reply> {
        let own = self.network.member(self.node);
        if route.with.mode != Mode::Hold || own.has_store || route.port.is_local() {
            return Ok(());
        }
        Err(unsupported(format_args!(
            "a sealed message is queued only at its first node, and {} has no store",
            own.name
        )))
    }

    pub(crate) fn takeover(&self, route: &Route, arrived_on: Port) -> Takeover {
        let (own, custody) = (self.network.member(self.node), route.with.custody());
        if !own.has_store || route.port.is_local() {
            return Takeover::Never;
        }
        match (route.with.mode, &custody.holder) {
            (Mode::Hold, None) => Takeover::AtOnce,
            (_, None) => Takeover::Never,
            (_, Some(holder)) if route.stays_with(holder) => Takeover::Never,
            (_, Some(holder)) if !self.may_follow(holder, route, arrived_on) => Takeover::Never,
            (Mode::Hold, Some(_)) => Takeover::AsLastResort,
            (_, Some(_)) => Takeover::BehindEarlier,
        }
    }

    /// A node that has held the message stands in its `VIA`, and so never sees it again.
    fn may_follow(&self, holder: &Name, route: &Route, arrived_on: Port) -> bool {
        let Route { destination, via, with, .. } = route;
        let distance = |node| {
            let walked = self.walk_from(node, destination);
            let ends_there = walked.path.last().map(|hop| &hop.node) == with.custody().end.as_ref();
            (walked.code.is_accepted() && ends_there).then_some(walked.path.len())
        };
        let has_way_on = Destination::parse_in_network(destination).is_some_and(|destination| {
            let query = Query { arrived_on, via, destination };
            self.network.router(self.node).detour(query, &DownLinks::default()).is_some()
        });
        let holder = self.network.position(holder.as_str()).filter(|&holder| holder != self.node);
        let distances = distance(self.node).zip(holder.and_then(distance));
        self.network.member(self.node).is_transit
            && has_way_on
            && distances.is_some_and(|(own, holder)| own <= holder)
    }

    /// The links that a forwarder's session starts out with as down.
    ///
    /// A message that came on a detour may find that the tables lead back the way it came. Any entry
    /// makes the nodes search for a path that avoids `via`, and this node's port 0 is a harmless one.
    pub(crate) fn first_down(&self, destination: &str, via: &Via) -> DownLinks {
        let (walked, mut down) = (self.walk_from(self.node, destination), DownLinks::default());
        if walked.path.iter().any(|hop| via.nodes().any(|passed| passed == hop.node())) {
            down.add(self.network.member(self.node).name, Port::LOCAL);
        }
        down
    }
}

/// Whether a session with ids may end at `node`.
pub(crate) fn check_end(node: &Name, route: &Route) -> Result<(), Reply> {
    match &route.with.custody().end {
        Some(end) if end == node => Ok(()),
        Some(end) => Err(Reply::from(Code::Unreachable).because(format_args!(
            "these messages must end at {end}, and the path leads to {node}"
        ))),
        None => Err(unsupported("no node has fixed where this session ends")),
    }
}

/// Refuses a client's `call` unless its node will queue it and can trust the answer.
pub(crate) fn check_call(route: &Route, is_sealed: bool) -> Result<(), Reply> {
    let custody = route.with.custody();
    if custody.kind != MessageKind::Call {
        return Ok(());
    }
    if !is_sealed {
        return Err(unsupported("a call is queued only in a fleet, or in a sealed network"));
    }
    if custody.holder.is_none() && (route.with.mode != Mode::Hold || route.port.is_local()) {
        return Err(unsupported("`call` needs `hold`, and a program at another node"));
    }
    Ok(())
}

pub(crate) fn no_store(node: &Name) -> Reply {
    unsupported(format_args!("{node} has no store, so it cannot take messages with ids"))
}

pub(crate) fn unknown_origin() -> Reply {
    unsupported("an id belongs to its origin, and the origin of this session is unknown")
}

fn unsupported(why: impl std::fmt::Display) -> Reply {
    Reply::from(Code::Unsupported).because(why)
}
