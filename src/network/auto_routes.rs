//! Shortest-path routes for every name that ends at some node.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use super::{
    fault::{Fault, fault},
    spec::NodeSpec,
};
use crate::{
    engine::Link,
    protocol::{Name, Port},
    routing::{Destination, NameIndex, Pattern},
};

/// Nodes times names. Each costs four bytes.
const MOST_ROUTES: usize = 100_000_000;

/// One breadth-first search for each name, outward from the nodes where it ends.
pub(super) fn add(nodes: &mut [NodeSpec], links: &[Vec<Link>]) -> Result<(), Fault> {
    let is_transit: Vec<_> = nodes.iter().map(|node| node.is_transit).collect();
    let all: Vec<_> = (0..nodes.len()).collect();
    fill_tables(nodes, &all, |sources| first_steps(links, &is_transit, sources, Tie::LowestPort))
}

/// The same, for the nodes that `need_routes`. Routes follow each node's `dials` in their order,
/// and take a standby link only where there is no other way.
pub(super) fn add_in_fleet(
    nodes: &mut [NodeSpec],
    links: &[Vec<Link>],
    need_routes: impl Fn(usize) -> bool,
) -> Result<(), Fault> {
    let is_transit: Vec<_> = nodes.iter().map(|node| node.is_transit).collect();
    let is_needed: Vec<_> = (0..nodes.len()).map(need_routes).collect();
    let (mut all, mut dialled) = (Vec::new(), Vec::new());
    for (node, links) in nodes.iter().zip(links) {
        let mut links: Vec<_> = links.iter().copied().filter(|link| is_needed[link.far]).collect();
        let rank = |link: &Link| node.dials.iter().position(|name| *name == nodes[link.far].name);
        links.sort_by_key(|link| rank(link).unwrap_or(usize::MAX));
        let is_dialled = |link: &Link| node.peer(link.port).is_some_and(|peer| !peer.is_standby);
        dialled.push(links.iter().copied().filter(is_dialled).collect());
        all.push(links);
    }
    let needy: Vec<_> = (0..nodes.len()).filter(|&node| is_needed[node]).collect();
    fill_tables(nodes, &needy, |sources| {
        let mut steps = first_steps(&dialled, &is_transit, sources, Tie::FirstLink);
        if needy.iter().any(|node| steps[*node].is_none() && !sources.contains(node)) {
            let others = first_steps(&all, &is_transit, sources, Tie::FirstLink);
            for &node in &needy {
                steps[node] = steps[node].or(others[node]);
            }
        }
        steps
    })
}

/// Gives each of the `needy` nodes its port from `steps_to` the ends of each name.
fn fill_tables(
    nodes: &mut [NodeSpec],
    needy: &[usize],
    steps_to: impl Fn(&[usize]) -> Vec<Option<Port>>,
) -> Result<(), Fault> {
    let ends = names_and_their_ends(nodes);
    if ends.len().saturating_mul(needy.len()) > MOST_ROUTES {
        let cause =
            format!("this needs over {MOST_ROUTES} automatic routes; set auto_routes = false");
        return Err(fault(0, cause));
    }
    let mut chosen = vec![vec![None; ends.len()]; needy.len()];
    for (number, sources) in ends.values().enumerate() {
        let steps = steps_to(sources);
        for (ports, &node) in chosen.iter_mut().zip(needy) {
            ports[number] = steps[node];
        }
    }
    let index = Arc::new(ends.into_keys().zip(0..).collect::<NameIndex>());
    for (&node, mut ports) in needy.iter().zip(chosen) {
        let table = &mut nodes[node].table;
        for entry in table.entries() {
            if let Pattern::Name(name) = &entry.pattern
                && let Some(&number) = index.get(name)
            {
                ports[number] = None;
            }
        }
        table.set_automatic(index.clone(), ports);
    }
    Ok(())
}

fn names_and_their_ends(nodes: &[NodeSpec]) -> BTreeMap<Name, Vec<usize>> {
    let mut ends = BTreeMap::<_, Vec<_>>::new();
    for (position, node) in nodes.iter().enumerate() {
        for entry in node.table.entries() {
            if let Pattern::Name(name) = &entry.pattern
                && node.table.entry_for(Destination::Name(name.as_str())) == Some(entry)
                && node.neighbour(entry.port).is_none()
            {
                ends.entry(name.clone()).or_default().push(position);
            }
        }
    }
    ends
}

/// Which of two paths of one length is taken.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Tie {
    LowestPort,
    /// The one that ends on the earlier link of its destination.
    FirstLink,
}

/// For each node, the port that starts a shortest path to one of `sources`.
fn first_steps(
    links: &[Vec<Link>],
    is_transit: &[bool],
    sources: &[usize],
    tie: Tie,
) -> Vec<Option<Port>> {
    let mut steps = vec![None; links.len()];
    let mut distances = vec![usize::MAX; links.len()];
    sources.iter().for_each(|&source| distances[source] = 0);
    let mut queue: VecDeque<_> = sources.iter().copied().collect();
    while let Some(node) = queue.pop_front() {
        let distance = distances[node] + 1;
        if distance > 1 && !is_transit[node] {
            continue;
        }
        for &Link { far: neighbour, far_port: port, .. } in &links[node] {
            if distance < distances[neighbour] {
                (distances[neighbour], steps[neighbour]) = (distance, Some(port));
                queue.push_back(neighbour);
            } else if distance == distances[neighbour] && tie == Tie::LowestPort {
                steps[neighbour] = steps[neighbour].min(Some(port));
            }
        }
    }
    steps
}
