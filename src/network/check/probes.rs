//! One destination for each set of routes that can match together.
//!
//! Patterns stand for more destinations than anyone could try. But two destinations that match the
//! same patterns go the same way everywhere, so one of each kind is enough.

use std::{
    collections::{BTreeSet, HashSet},
    hash::Hash,
    net::Ipv4Addr,
};

use crate::{
    network::model::Network,
    routing::{Pattern, Subnet, X400Pattern},
};

/// Comparisons of patterns, for each kind. Odd masks can overlap in exponentially many ways.
const MOST_WORK: usize = 20_000_000;
const MOST_OVERLAPS: usize = 50_000;

pub(super) struct Probes {
    pub(super) destinations: Vec<String>,
    /// Whether every overlap of patterns is among them. Each pattern alone always is.
    pub(super) complete: bool,
}

pub(super) fn probes(network: &Network) -> Probes {
    let (mut names, mut x400, mut ipv4) = (BTreeSet::new(), Vec::new(), Vec::new());
    for entry in network.nodes.iter().flat_map(|node| node.table.entries()) {
        match &entry.pattern {
            Pattern::Name(name) => _ = names.insert(name),
            Pattern::X400(pattern) => x400.push(pattern.clone()),
            Pattern::Ipv4(subnet) => ipv4.push(*subnet),
        }
    }
    let (x400, all_x400) = x400_overlaps(distinct(x400));
    let (ipv4, all_ipv4) = ipv4_regions(&distinct(ipv4));
    let destinations = (names.iter().map(ToString::to_string))
        .chain(x400.iter().map(ToString::to_string))
        .chain(ipv4.iter().map(ToString::to_string));
    Probes { destinations: destinations.collect(), complete: all_x400 && all_ipv4 }
}

fn distinct<T: Clone + Eq + Hash>(mut items: Vec<T>) -> Vec<T> {
    let mut seen = HashSet::new();
    items.retain(|item| seen.insert(item.clone()));
    items
}

fn x400_overlaps(mut patterns: Vec<X400Pattern>) -> (Vec<X400Pattern>, bool) {
    let written = patterns.len();
    let mut seen: HashSet<_> = patterns.iter().cloned().collect();
    let mut next = 0;
    while next < patterns.len() {
        if next * written > MOST_WORK || patterns.len() > written + MOST_OVERLAPS {
            return (patterns, false);
        }
        for other in 0..written.min(next) {
            let overlap = patterns[next].intersection(&patterns[other]);
            patterns.extend(overlap.filter(|overlap| seen.insert(overlap.clone())));
        }
        next += 1;
    }
    (patterns, true)
}

/// Halves the address space until each part is wholly inside or outside every subnet.
fn ipv4_regions(subnets: &[Subnet]) -> (Vec<Ipv4Addr>, bool) {
    let (mut found, mut kinds, mut work) = (Vec::new(), HashSet::new(), 0);
    let mut regions = vec![(Subnet::EVERYTHING, subnets.to_vec())];
    while let Some((region, mut touching)) = regions.pop() {
        work += touching.len();
        if work > MOST_WORK || found.len() > subnets.len() + MOST_OVERLAPS {
            found.extend(subnets.iter().map(|subnet| subnet.first()));
            return (distinct(found), false);
        }
        touching.retain(|subnet| subnet.intersection(region).is_some());
        match touching.iter().find_map(|subnet| region.split_along(*subnet)) {
            Some([low, high]) => regions.extend([(high, touching.clone()), (low, touching)]),
            None if !touching.is_empty() && kinds.insert(touching) => found.push(region.first()),
            None => {}
        }
    }
    (found, true)
}
