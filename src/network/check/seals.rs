//! Finds what a sealed network cannot seal.

use std::collections::BTreeMap;

use super::{
    Severity,
    survey::{Outcome, Survey},
};
use crate::{network::model::Network, routing::Destination};

/// A seal goes to the name of its last node, whatever its session's destination is.
pub(super) struct Seals<'a> {
    network: &'a Network,
    /// By last node: for each first node, a destination that ends there.
    wanted: BTreeMap<usize, Vec<Option<&'a str>>>,
}

impl<'a> Seals<'a> {
    pub(super) fn new(network: &'a Network) -> Self {
        Self { network, wanted: BTreeMap::new() }
    }

    pub(super) fn follow(&mut self, destination: &'a str, survey: &Survey) {
        if !self.network.is_sealed {
            return;
        }
        let nodes = self.network.nodes.len();
        for (first, last) in last_nodes(survey).into_iter().enumerate() {
            if let Some(last) = last.filter(|&last| last != first) {
                let from = self.wanted.entry(last).or_insert_with(|| vec![None; nodes]);
                from[first].get_or_insert(destination);
            }
        }
    }

    pub(super) fn findings(&self) -> Vec<(Severity, String)> {
        let unreachable = self.wanted.iter().filter_map(|(&last, from)| self.no_path(last, from));
        let errors = unreachable.map(|message| (Severity::Error, message));
        errors.chain(self.outside_peers().map(|message| (Severity::Warning, message))).collect()
    }

    fn no_path(&self, last: usize, from: &[Option<&str>]) -> Option<String> {
        let name = &self.network.nodes[last].name;
        let survey = Survey::new(self.network, Destination::Name(name.as_str()));
        let takes_it = survey.steps[last].is_some_and(|step| step.port.is_local());
        let ends = last_nodes(&survey);
        let is_lost = |first: usize| !takes_it || ends[first] != Some(last);
        let (first, destination) = (0..from.len())
            .find_map(|first| Some((first, from[first].filter(|_| is_lost(first))?)))?;
        Some(format!(
            "no path for a seal: {destination} goes from {} to {name}, and the name {name} does \
             not lead from there to its port 0; add routes for that name",
            self.network.nodes[first].name
        ))
    }

    fn outside_peers(&self) -> impl Iterator<Item = String> {
        let nodes = self.network.nodes.iter().filter(|_| self.network.is_sealed);
        nodes.flat_map(|node| {
            node.ports.keys().filter_map(|&port| {
                let peer = node.peer(port).filter(|peer| peer.neighbour.is_none())?;
                Some(format!(
                    "not sealed: {}:{port} leads out of this file, so the peer at {} can read and \
                     change what passes there",
                    node.name, peer.address
                ))
            })
        })
    }
}

/// For each node, the one where the destination leaves the file's links.
fn last_nodes(survey: &Survey) -> Vec<Option<usize>> {
    let distance = |(node, outcome): (usize, &Outcome)| match *outcome {
        Outcome::Arrives(links) => Some((links, node)),
        Outcome::Lost => None,
    };
    let mut nearest_first: Vec<_> =
        survey.outcomes.iter().enumerate().filter_map(distance).collect();
    nearest_first.sort_unstable();
    let mut last = vec![None; survey.steps.len()];
    for (_, node) in nearest_first {
        last[node] = match survey.steps[node].and_then(|step| step.next) {
            Some(next) => last[next],
            None => Some(node),
        };
    }
    last
}
