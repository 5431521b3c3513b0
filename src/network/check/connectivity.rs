//! Which nodes the links join, and the single nodes and links whose loss would part them.
//!
//! Nodes that carry transit make up *cores*, in which each reaches every other. A node with
//! `transit = false` is an *end*: it reaches its neighbours and the cores that it touches, and joins
//! nothing. Routes are not looked at here.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use petgraph::{
    algo::{articulation_points::articulation_points, bridges},
    graph::{NodeIndex, UnGraph},
    unionfind::UnionFind,
    visit::EdgeRef,
};

use crate::{
    engine::Link,
    network::model::Network,
    text::{counted, some_of},
};

pub(super) struct Connectivity<'a> {
    network: &'a Network,
    /// The links inside cores, with one edge for those that run side by side.
    graph: UnGraph<(), ()>,
    /// For each node, the cores that it is in or touches, and by how many links it touches each.
    /// A core goes by the position of one of its nodes.
    cores: Vec<BTreeMap<usize, usize>>,
    /// The nodes in each core.
    sizes: Vec<usize>,
    /// The number of links from one node to another.
    joined: HashMap<[usize; 2], usize>,
}

impl<'a> Connectivity<'a> {
    pub(super) fn of(network: &'a Network) -> Self {
        let (count, is_transit) =
            (network.nodes.len(), |node: usize| network.nodes[node].is_transit);
        let (mut graph, mut sets) = (UnGraph::default(), UnionFind::new(count));
        let mut joined = HashMap::default();
        (0..count).for_each(|_| _ = graph.add_node(()));
        for (near, &Link { far, .. }) in link_ends(network) {
            let links = joined.entry([near, far]).or_default();
            *links += 1;
            if *links == 1 && near < far && is_transit(near) && is_transit(far) {
                graph.add_edge(NodeIndex::new(near), NodeIndex::new(far), ());
                sets.union(near, far);
            }
        }
        let (mut cores, mut sizes) = (vec![BTreeMap::new(); count], vec![0; count]);
        for (node, core) in sets.into_labeling().into_iter().enumerate() {
            if is_transit(node) {
                sizes[core] += 1;
                cores[node].insert(core, 0);
                for end in network.links[node].iter().filter(|link| !is_transit(link.far)) {
                    *cores[end.far].entry(core).or_default() += 1;
                }
            }
        }
        Self { network, graph, cores, sizes, joined }
    }

    /// A warning, unless every node has a path to every other.
    pub(super) fn partition(&self) -> Option<String> {
        let all = 0..self.cores.len();
        let core_of = |node| self.core_of(node).map(|core| self.sizes[core]);
        let largest = self.core_of(all.clone().rev().max_by_key(|&node| core_of(node))?);
        let (main, rest): (Vec<_>, Vec<_>) = match largest {
            Some(core) => (
                all.clone().filter(|&node| self.core_of(node) == largest).collect(),
                all.filter(|&node| !self.cores[node].contains_key(&core)).collect(),
            ),
            None => self.ends_apart(all, None)?.map(|node| vec![node]).into(),
        };
        let has_end = self.network.nodes.iter().any(|node| !node.is_transit);
        let unless = if has_end { " without passing a node with transit = false" } else { "" };
        (!rest.is_empty()).then(|| {
            let (rest, main) = (self.names(&rest), self.names(&main));
            format!("partition: no path of links leads from {rest} to {main}{unless}")
        })
    }

    /// One note for all the nodes and links that some path cannot do without.
    pub(super) fn single_points(&self) -> Option<String> {
        let (nodes, links) = (self.vital_nodes(), self.vital_links());
        let name = |node: usize| &self.network.nodes[node].name;
        let link = |(near, link): &(usize, &Link)| {
            format!("{}:{} - {}:{}", name(*near), link.port, name(link.far), link.far_port)
        };
        let lists = [
            (nodes.len(), "node", self.names(&nodes)),
            (links.len(), "link", some_of(links.iter().map(link))),
        ];
        let lines: String = lists
            .iter()
            .filter(|(count, ..)| *count > 0)
            .map(|(count, noun, list)| format!("\n    {}: {list}", counted(*count, noun)))
            .collect();
        (!lines.is_empty()).then(|| {
            format!("single points of failure: losing any one would split the network{lines}")
        })
    }

    fn vital_nodes(&self) -> Vec<usize> {
        let splits_its_core = articulation_points(&self.graph);
        let is_vital = |&node: &usize| {
            let Some(core) = self.core_of(node) else { return false };
            let neighbours = self.network.links[node].iter().map(|link| link.far);
            let mut ends = neighbours.filter(|&far| self.core_of(far).is_none());
            if self.sizes[core] == 1 {
                return self.ends_apart(ends, Some(core)).is_some();
            }
            splits_its_core.contains(&NodeIndex::new(node))
                || ends.any(|end| self.cores[end][&core] == self.joined[&[node, end]])
        };
        (0..self.cores.len()).filter(is_vital).collect()
    }

    /// Each from the end that comes first in the file.
    fn vital_links(&self) -> Vec<(usize, &'a Link)> {
        let bridges: HashSet<_> = bridges(&self.graph)
            .map(|edge| [edge.source().index(), edge.target().index()])
            .collect();
        let replaceable = self.replaceable_relays();
        let is_vital = |near, far| match (self.core_of(near), self.core_of(far)) {
            _ if replaceable.contains(&[near, far]) || replaceable.contains(&[far, near]) => false,
            (Some(_), Some(_)) => bridges.contains(&[near, far]),
            (Some(core), None) => self.cores[far][&core] == 1,
            (None, Some(core)) => self.cores[near][&core] == 1,
            (None, None) => !self.cores[near].keys().any(|core| self.cores[far].contains_key(core)),
        };
        link_ends(self.network)
            .filter(|&(near, &Link { far, .. })| {
                near < far && self.joined[&[near, far]] == 1 && is_vital(near, far)
            })
            .collect()
    }

    /// Each end with a relay that is a core by itself, where the end's other cores reach every
    /// other node behind that relay. The end would miss only the relay, and that only because the
    /// relays cannot reach each other, which [`Self::partition`] reports once.
    fn replaceable_relays(&self) -> HashSet<[usize; 2]> {
        let mut found = HashSet::default();
        for (relay, links) in self.network.links.iter().enumerate() {
            let Some(core) = self.core_of(relay).filter(|&core| self.sizes[core] == 1) else {
                continue;
            };
            let kinds = self.by_cores(links.iter().map(|link| link.far), Some(core));
            for (own, ends) in kinds.iter().filter(|(own, _)| !own.is_empty()) {
                let apart: Vec<_> =
                    kinds.iter().filter(|(other, _)| are_disjoint(own, other)).collect();
                for &end in ends {
                    let mut others = apart.iter().flat_map(|(_, others)| *others);
                    if others.all(|&other| self.joined.contains_key(&[end, other])) {
                        found.insert([end, relay]);
                    }
                }
            }
        }
        found
    }

    /// `ends`, grouped by the cores that they touch besides the `lost` one. A group is compared as
    /// one, so a thousand devices on two relays cost one comparison.
    fn by_cores(
        &self,
        ends: impl Iterator<Item = usize>,
        lost: Option<usize>,
    ) -> BTreeMap<Vec<usize>, Vec<usize>> {
        let mut kinds = BTreeMap::<Vec<_>, Vec<_>>::new();
        for end in ends {
            let cores = self.cores[end].keys().copied().filter(|&core| Some(core) != lost);
            kinds.entry(cores.collect()).or_default().push(end);
        }
        kinds
    }

    /// Two of `ends` that have no link and share no core but the `lost` one.
    fn ends_apart(
        &self,
        ends: impl Iterator<Item = usize>,
        lost: Option<usize>,
    ) -> Option<[usize; 2]> {
        let kinds = self.by_cores(ends, lost);
        let pairs = kinds.iter().flat_map(|one| kinds.iter().map(move |other| (one, other)));
        pairs
            .filter(|((one, _), (other, _))| are_disjoint(one, other))
            .flat_map(|((_, these), (_, those))| {
                these.iter().flat_map(move |&one| those.iter().map(move |&other| [one, other]))
            })
            .find(|pair @ [one, other]| one != other && !self.joined.contains_key(pair))
    }

    /// `None` for an end.
    fn core_of(&self, node: usize) -> Option<usize> {
        self.cores[node].keys().next().copied().filter(|_| self.network.nodes[node].is_transit)
    }

    fn names(&self, nodes: &[usize]) -> String {
        some_of(nodes.iter().map(|&node| &self.network.nodes[node].name))
    }
}

/// For sorted lists.
fn are_disjoint(one: &[usize], other: &[usize]) -> bool {
    one.iter().all(|core| other.binary_search(core).is_err())
}

/// Each link, once from either end.
fn link_ends(network: &Network) -> impl Iterator<Item = (usize, &Link)> {
    let nodes = network.links.iter().enumerate();
    nodes.flat_map(|(near, links)| links.iter().map(move |link| (near, link)))
}

#[cfg(test)]
mod tests {
    use std::fmt::Write;

    use fastrand::Rng;

    use super::*;

    /// Link `n` has port `n + 1` at both ends.
    fn network(is_transit: &[bool], links: &[[usize; 2]]) -> Network {
        let link = |([a, b], port): (&[usize; 2], u16)| format!("['N{a}:{port}', 'N{b}:{port}'],");
        let links: String = links.iter().zip(1..).map(link).collect();
        let mut file = format!("auto_routes = false\nlinks = [{links}]\n");
        for (node, transit) in is_transit.iter().enumerate() {
            writeln!(file, "nodes.N{node} = {{ address = 'n{node}:1', transit = {transit} }}")
                .unwrap();
        }
        Network::parse(&file).unwrap()
    }

    /// The pairs that have a path, found the slow way.
    fn pairs(is_transit: &[bool], links: &[[usize; 2]]) -> HashSet<[usize; 2]> {
        let mut pairs: HashSet<_> = links.iter().flat_map(|&[a, b]| [[a, b], [b, a]]).collect();
        let all = 0..is_transit.len();
        for via in all.clone().filter(|&via| is_transit[via]) {
            for (a, b) in all.clone().flat_map(|a| all.clone().map(move |b| (a, b))) {
                if a != b && pairs.contains(&[a, via]) && pairs.contains(&[via, b]) {
                    pairs.insert([a, b]);
                }
            }
        }
        pairs
    }

    #[test]
    fn the_findings_are_those_of_removing_each_node_and_link_in_turn() {
        for seed in 0..1500 {
            let mut random = Rng::with_seed(seed);
            let (count, ends) = (random.usize(1..8), random.f32());
            let is_transit: Vec<_> = (0..count).map(|_| random.f32() > ends).collect();
            let mut links: Vec<_> =
                (0..random.usize(..14)).map(|_| [(); 2].map(|()| random.usize(..count))).collect();
            links.retain(|[a, b]| a != b);
            let (network, whole) = (network(&is_transit, &links), pairs(&is_transit, &links));
            let found = Connectivity::of(&network);
            assert_eq!(found.partition().is_none(), whole.len() == count * (count - 1), "{seed}");

            let splits = |node: &usize| {
                let left: Vec<_> =
                    links.iter().copied().filter(|link| !link.contains(node)).collect();
                whole.difference(&pairs(&is_transit, &left)).any(|pair| !pair.contains(node))
            };
            assert_eq!(
                found.vital_nodes(),
                (0..count).filter(splits).collect::<Vec<_>>(),
                "{seed}"
            );

            let splits = |&n: &usize| {
                let left = [&links[..n], &links[n + 1..]].concat();
                let has_relay = |node| {
                    let mut both_ways = left.iter().flat_map(|&[a, b]| [[a, b], [b, a]]);
                    both_ways.any(|[near, far]| near == node && is_transit[far])
                };
                let is_spare_relay = |end: usize, relay: usize| {
                    !is_transit[end] && has_relay(end) && is_transit[relay] && !has_relay(relay)
                };
                let [a, b] = links[n];
                // A pair is there once in each direction.
                match whole.difference(&pairs(&is_transit, &left)).count() {
                    0 => false,
                    2 => !is_spare_relay(a, b) && !is_spare_relay(b, a),
                    _ => true,
                }
            };
            let number = |(_, link): &(usize, &Link)| usize::from(link.port.number() - 1);
            let mut vital: Vec<_> = found.vital_links().iter().map(number).collect();
            vital.sort_unstable();
            assert_eq!(vital, (0..links.len()).filter(splits).collect::<Vec<_>>(), "{seed}");
        }
    }

    #[test]
    fn the_longest_chain_gets_one_short_note() {
        let links: Vec<_> = (1..10_000).map(|far| [far - 1, far]).collect();
        let note = Connectivity::of(&network(&[true; 10_000], &links)).single_points().unwrap();
        assert!(note.contains("9998 nodes: N1, N2,") && note.contains("9999 links: N0:1 - N1:1,"));
        assert!(note.len() < 500, "{note}");
    }
}
