//! Where a `TO` goes from one node.

use super::mesh::{Place, Query};
use crate::{
    protocol::{Code, DownLinks, Name, Port, Reply, Via},
    routing::{Destination, Table, split_application, why_malformed},
};

/// All that one node knows when it routes.
#[derive(Clone, Copy)]
pub(crate) struct Router<'a> {
    pub(crate) name: &'a Name,
    pub(crate) table: &'a Table,
    /// The most links that a session may cross.
    pub(crate) hop_limit: usize,
    pub(crate) place: Place<'a>,
}

/// Why a node will not route a `TO`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    NoRoute,
    SamePort(Port),
    PassedBefore,
    TooManyHops,
    /// It would go straight back, through this port, to the node that it came from.
    StraightBack(Port, Name),
    /// It would go from one neighbour to another, through a node with `transit = false`.
    NoTransit,
    /// Every path that is left is known to be down.
    NoDetour,
}

/// What routing needs to know of a `VIA` list.
#[derive(Clone, Copy)]
pub(super) struct ViaSummary<'a> {
    pub(super) has_this_node: bool,
    pub(super) hops: usize,
    pub(super) last: Option<&'a str>,
}

impl Router<'_> {
    /// Picks the first port for a `TO`: by the table until it has met a failure, and else round
    /// the links that are `down`.
    #[inline]
    pub(crate) fn route(
        &self,
        arrived_on: Port,
        via: &Via,
        destination: Option<Destination<'_>>,
        down: &DownLinks,
    ) -> Result<Port, Refusal> {
        let by_table = self.decide(arrived_on, via.nodes(), destination);
        if down.is_empty() {
            return by_table;
        }
        match (by_table, destination) {
            (refusal @ Err(Refusal::PassedBefore | Refusal::TooManyHops), _) => refusal,
            (_, Some(destination)) => {
                self.detour(Query { arrived_on, via, destination }, down).ok_or(Refusal::NoDetour)
            }
            (by_table, _) => by_table,
        }
    }

    pub(super) fn detour(&self, query: Query<'_>, down: &DownLinks) -> Option<Port> {
        self.place.detour(query, down, self.hop_limit.saturating_sub(query.via.hops()))
    }

    /// Picks the table's port for `destination`, which is `None` when it is malformed.
    pub(crate) fn decide<'v>(
        &self,
        arrived_on: Port,
        mut via: impl DoubleEndedIterator<Item = &'v str> + Clone,
        destination: Option<Destination<'_>>,
    ) -> Result<Port, Refusal> {
        let has_this_node = via.clone().any(|node| node == self.name.as_str());
        let summary =
            ViaSummary { has_this_node, hops: via.clone().count(), last: via.next_back() };
        self.decide_after(arrived_on, summary, destination)
    }

    /// [`Self::decide`] for a caller that need not read the whole `VIA` list at each hop.
    #[inline]
    pub(super) fn decide_after(
        &self,
        arrived_on: Port,
        summary: ViaSummary<'_>,
        destination: Option<Destination<'_>>,
    ) -> Result<Port, Refusal> {
        if summary.has_this_node {
            return Err(Refusal::PassedBefore);
        }
        if summary.hops > self.hop_limit {
            return Err(Refusal::TooManyHops);
        }
        let (port, _) = destination.and_then(|to| self.table.lookup(to)).ok_or(Refusal::NoRoute)?;
        if port != arrived_on || port.is_local() {
            let is_forbidden = self.place.forbids_transit(arrived_on, port);
            return if is_forbidden { Err(Refusal::NoTransit) } else { Ok(port) };
        }
        Err(match summary.last.and_then(|last| Name::parse(last.as_bytes())) {
            Some(last) => Refusal::StraightBack(port, last),
            None => Refusal::SamePort(port),
        })
    }
}

impl Router<'_> {
    /// What is wrong with a `destination` that has no route, if that can be told.
    pub(super) fn hint(&self, destination: &str) -> Option<String> {
        let similar = || {
            Some(format!(
                "did you mean {}?",
                self.table.similar_name(split_application(destination).0)?
            ))
        };
        why_malformed(destination).or_else(similar)
    }
}

impl Refusal {
    pub(crate) fn code(&self) -> Code {
        match self {
            Self::NoRoute | Self::NoTransit => Code::NoRoute,
            Self::NoDetour => Code::Unreachable,
            Self::SamePort(_) => Code::SamePort,
            Self::PassedBefore | Self::TooManyHops | Self::StraightBack(..) => Code::Loop,
        }
    }

    /// The reply, with its path from `router`'s node on.
    pub(crate) fn reply(&self, router: &Router<'_>) -> Reply {
        let reply = Reply::from(self.code());
        let (reply, port) = match self {
            Self::NoRoute | Self::PassedBefore => (reply, None),
            Self::TooManyHops => {
                (reply.because(format_args!("over the limit of {} hops", router.hop_limit)), None)
            }
            Self::NoTransit => (reply.because("it has transit = false"), None),
            Self::NoDetour => (reply.because("every path that is left is down"), None),
            Self::SamePort(port) => (reply, Some(*port)),
            Self::StraightBack(port, last) => (reply.after(last, None), Some(*port)),
        };
        reply.after(router.name, port)
    }
}
