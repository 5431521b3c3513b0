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
    let ends = names_and_their_ends(nodes);
    if ends.len().saturating_mul(nodes.len()) > MOST_ROUTES {
        let cause =
            format!("this needs over {MOST_ROUTES} automatic routes; set auto_routes = false");
        return Err(fault(0, cause));
    }
    let is_transit: Vec<_> = nodes.iter().map(|node| node.is_transit).collect();

    let mut chosen = vec![vec![None; ends.len()]; nodes.len()];
    for (number, sources) in ends.values().enumerate() {
        for (node, port) in first_steps(links, &is_transit, sources).into_iter().enumerate() {
            chosen[node][number] = port;
        }
    }
    let index = Arc::new(ends.into_keys().zip(0..).collect::<NameIndex>());
    for (node, mut ports) in nodes.iter_mut().zip(chosen) {
        for entry in node.table.entries() {
            if let Pattern::Name(name) = &entry.pattern
                && let Some(&number) = index.get(name)
            {
                ports[number] = None;
            }
        }
        node.table.set_automatic(index.clone(), ports);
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

/// For each node, the lowest port that starts a shortest path to one of `sources`.
fn first_steps(links: &[Vec<Link>], is_transit: &[bool], sources: &[usize]) -> Vec<Option<Port>> {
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
            } else if distance == distances[neighbour] {
                steps[neighbour] = steps[neighbour].min(Some(port));
            }
        }
    }
    steps
}
