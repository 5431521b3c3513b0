//! Where one destination goes from every node. Each node is asked once.

use std::iter;

use crate::{
    engine::Topology,
    network::model::Network,
    protocol::{Code, Port},
    routing::{Destination, RouteSource},
};

/// What one node does with the destination.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub(super) port: Port,
    pub(super) source: RouteSource,
    /// `None` where it leaves the file's links: port 0, a terminal or an outside peer.
    pub(super) next: Option<usize>,
    /// The next node has a route, and its `transit = false` forbids it.
    pub(super) is_barred: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    /// After crossing so many links.
    Arrives(usize),
    Lost,
}

pub(super) struct Survey {
    /// For each node; `None` if it has no route.
    pub(super) steps: Vec<Option<Step>>,
    pub(super) outcomes: Vec<Outcome>,
    /// The nodes of each loop, in order from the first in the file.
    pub(super) loops: Vec<Vec<usize>>,
}

impl Survey {
    pub(super) fn new(network: &Network, destination: Destination<'_>) -> Self {
        let step = |node| {
            let router = network.router(node);
            let port = router.decide(Port::LOCAL, iter::empty(), Some(destination)).ok()?;
            let (_, source) = router.table.lookup(destination)?;
            let far = network.nodes[node].neighbour(port);
            let next = far.map(|far| network.positions[&far.node]);
            let is_barred = far
                .zip(next)
                .is_some_and(|(far, next)| !carries_on(network, next, far.port, destination));
            Some(Step { port, source, next, is_barred })
        };
        let steps: Vec<_> = (0..network.nodes.len()).map(step).collect();

        let (mut outcomes, mut loops) = (vec![None; steps.len()], Vec::new());
        let mut trail = Vec::new();
        for start in 0..steps.len() {
            let mut node = start;
            // Nodes on the trail count as lost until its end is known, which also closes a loop.
            let mut outcome = loop {
                if let Some(outcome) = outcomes[node] {
                    if let Some(entry) = trail.iter().position(|&passed| passed == node) {
                        loops.push(from_lowest(&trail[entry..]));
                    }
                    break outcome;
                }
                outcomes[node] = Some(Outcome::Lost);
                match steps[node] {
                    None | Some(Step { is_barred: true, .. }) => break Outcome::Lost,
                    Some(Step { next: None, .. }) => {
                        break *outcomes[node].insert(Outcome::Arrives(0));
                    }
                    Some(Step { next: Some(next), .. }) => {
                        trail.push(node);
                        node = next;
                    }
                }
            };
            while let Some(passed) = trail.pop() {
                if let Outcome::Arrives(links) = &mut outcome {
                    *links += 1;
                }
                outcomes[passed] = Some(outcome);
            }
        }
        Self { steps, outcomes: outcomes.into_iter().flatten().collect(), loops }
    }
}

/// Whether `node` does with a session from `port` what it does with one of its own. Only a node
/// with `transit = false` may not, so the others are spared a second lookup.
pub(super) fn carries_on(network: &Network, node: usize, port: Port, to: Destination<'_>) -> bool {
    let has_no_route = |arrived_on| {
        let decision = network.router(node).decide(arrived_on, iter::empty(), Some(to));
        decision.is_err_and(|refusal| refusal.code() == Code::NoRoute)
    };
    network.nodes[node].is_transit || !has_no_route(port) || has_no_route(Port::LOCAL)
}

fn from_lowest(ring: &[usize]) -> Vec<usize> {
    let mut ring = ring.to_vec();
    let lowest = (0..ring.len()).min_by_key(|&index| ring[index]).unwrap_or(0);
    ring.rotate_left(lowest);
    ring
}
