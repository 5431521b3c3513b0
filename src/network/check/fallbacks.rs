//! The later ports of `port = [1, 2]`, each followed as if the others were down.

use std::iter;

use foldhash::HashSet;

use super::{
    Severity,
    survey::{Outcome, Survey, carries_on},
};
use crate::{
    engine::walk_round,
    network::model::Network,
    protocol::Port,
    routing::{Destination, Entry, RouteSource},
};

/// Nodes and links that the searches for detours may visit, all told.
const MOST_WORK: usize = 200_000_000;

/// One port of one route of one node.
type Fallback = (usize, RouteSource, Port);

pub(super) struct Fallbacks<'a> {
    network: &'a Network,
    /// The nodes that have any.
    nodes: Vec<usize>,
    /// What one search can cost.
    size: usize,
    work: usize,
    /// Those by which something arrives.
    useful: HashSet<Fallback>,
    failed: HashSet<Fallback>,
    /// An example for each that has failed.
    dead_ends: Vec<(Fallback, String)>,
}

impl<'a> Fallbacks<'a> {
    pub(super) fn new(network: &'a Network) -> Self {
        let has_any = |&node: &usize| {
            network.nodes[node].table.entries().iter().any(|entry| !entry.fallbacks.is_empty())
        };
        Self {
            network,
            nodes: (0..network.nodes.len()).filter(has_any).collect(),
            size: network.links.iter().map(|links| 1 + links.len()).sum(),
            work: 0,
            useful: HashSet::default(),
            failed: HashSet::default(),
            dead_ends: Vec::new(),
        }
    }

    /// A destination that is lost by its first port has been reported for that.
    pub(super) fn follow(&mut self, text: &str, destination: Destination<'_>, survey: &Survey) {
        let network = self.network;
        for index in 0..self.nodes.len() {
            let node = self.nodes[index];
            let entry = network.nodes[node].table.entry_for(destination);
            let Some(entry) = entry.filter(|_| survey.outcomes[node] != Outcome::Lost) else {
                continue;
            };
            for &port in &entry.fallbacks {
                let fallback = (node, entry.source, port);
                if self.useful.contains(&fallback) && self.failed.contains(&fallback) {
                    continue;
                }
                let arrives = match self.arrives_by_tables(node, port, destination, survey) {
                    true => true,
                    false if self.work > MOST_WORK => continue,
                    false => self.arrives_by_detour(node, entry, port, text),
                };
                if arrives {
                    self.useful.insert(fallback);
                } else if self.failed.insert(fallback) {
                    let spec = &network.nodes[node];
                    let message = format!(
                        "dead end: {} falls back on port {port} for {text}, and no path leads on from {}",
                        spec.name,
                        spec.leads_to(port)
                    );
                    self.dead_ends.push((fallback, message));
                }
            }
        }
    }

    /// The usual case, which needs no search: the neighbour's own path does not come back.
    fn arrives_by_tables(
        &self,
        node: usize,
        port: Port,
        destination: Destination<'_>,
        survey: &Survey,
    ) -> bool {
        let Some(far) = self.network.nodes[node].neighbour(port) else { return true };
        let next = self.network.positions[&far.node];
        let mut path = iter::successors(Some(next), |&passed| survey.steps[passed]?.next);
        matches!(survey.outcomes[next], Outcome::Arrives(links) if links < self.network.limits.hops)
            && carries_on(self.network, next, far.port, destination)
            && path.all(|passed| passed != node)
    }

    fn arrives_by_detour(&mut self, node: usize, entry: &Entry, port: Port, to: &str) -> bool {
        let reply = walk_round(self.network, node, to, |at, tried| {
            self.work += self.size;
            (at == node && tried != port && entry.ports().any(|own| own == tried)).then(String::new)
        });
        reply.code().is_accepted()
    }

    /// Each with the offset of its route. As for a first port, it is an error if nothing arrives.
    pub(super) fn findings(self) -> Vec<(Severity, Option<usize>, String)> {
        let is_cut_short = self.work > MOST_WORK;
        let finding = |(fallback @ (_, source, _), message): (Fallback, String)| {
            let (severity, rest) = match self.useful.contains(&fallback) {
                true => (Severity::Warning, "; other destinations do arrive that way"),
                false if is_cut_short => (Severity::Warning, ""),
                false => (Severity::Error, ""),
            };
            (severity, source.offset(), message + rest)
        };
        let mut findings: Vec<_> = self.dead_ends.into_iter().map(finding).collect();
        if is_cut_short {
            let message = "too many fallback ports need a detour, so not all were followed";
            findings.push((Severity::Warning, None, message.into()));
        }
        findings
    }
}
