//! A random network with its failures, and which paths it has left, worked out without the engine.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use crate::{Network, protocol::Port, routing::Destination};

/// Node `n` is called `Nn`, and port `n + 1` of each of its neighbours leads to it.
#[derive(Debug, Default)]
pub(super) struct Plan {
    pub(super) size: usize,
    /// The lower end first.
    links: BTreeSet<(usize, usize)>,
    /// The end that dials out first.
    pub(super) outbound: BTreeSet<(usize, usize)>,
    pub(super) released: BTreeSet<usize>,
    no_transit: BTreeSet<usize>,
    single_port: BTreeSet<usize>,
    /// By node and destination: the neighbours to try.
    written: BTreeMap<(usize, usize), Vec<usize>>,
    pub(super) killed: BTreeSet<usize>,
    silent: BTreeSet<usize>,
    /// The first cannot dial the second.
    cuts: BTreeSet<(usize, usize)>,
}

fn some<T: Ord>(all: impl IntoIterator<Item = T>, one_in: u8, random: &mut Rng) -> BTreeSet<T> {
    all.into_iter().filter(|_| random.u8(..one_in) == 0).collect()
}

impl Plan {
    pub(super) fn random(random: &mut Rng) -> Self {
        let size = random.usize(3..=16);
        let mut links: BTreeSet<_> = (1..size).map(|far| (random.usize(..far), far)).collect();
        for _ in 0..random.usize(..2 * size) {
            let far = random.usize(1..size);
            links.insert((random.usize(..far), far));
        }
        let mut plan = Self { size, links, ..Self::default() };
        if random.bool() {
            plan.released = some(0..size, 4, random);
        }
        let is_new = |node: &usize| !plan.released.contains(node);
        let has_new_neighbours = |node: &usize| plan.neighbours(*node).all(|far| is_new(&far));
        let between_new = plan.links.iter().copied().filter(|(a, b)| is_new(a) && is_new(b));
        let outbound = some(between_new, 4, random).into_iter();
        let outbound = outbound.map(|(a, b)| if random.bool() { (a, b) } else { (b, a) }).collect();
        let single_port = some((0..size).filter(is_new).filter(has_new_neighbours), 4, random);
        let no_transit = some((0..size).filter(is_new), 8, random);
        let mut written = BTreeMap::new();
        for (node, to) in
            some((0..size).flat_map(|node| (0..size).map(move |to| (node, to))), 16, random)
        {
            let mut ports: Vec<_> = plan.neighbours(node).collect();
            random.shuffle(&mut ports);
            ports.truncate(if is_new(&node) { random.usize(1..4) } else { 1 });
            written.extend((node != to).then_some(((node, to), ports)));
        }
        let (killed, silent) = (some(0..size, 10, random), some(0..size, 10, random));
        let cuts = some(plan.directions(), 6, random);
        Self { outbound, single_port, no_transit, written, killed, silent, cuts, ..plan }
    }

    pub(super) fn port_to(node: usize) -> Port {
        Port::new(node + 1).unwrap()
    }

    pub(super) fn far_end(port: Port) -> Option<usize> {
        usize::from(port.number()).checked_sub(1)
    }

    pub(super) fn directions(&self) -> impl Iterator<Item = (usize, usize)> {
        self.links.iter().flat_map(|&(a, b)| [(a, b), (b, a)])
    }

    fn neighbours(&self, node: usize) -> impl Iterator<Item = usize> {
        self.directions().filter(move |&(near, _)| near == node).map(|(_, far)| far)
    }

    pub(super) fn file(&self) -> String {
        let link = |(a, b): &(usize, usize)| format!("['N{a}:{}', 'N{b}:{}'],", b + 1, a + 1);
        let node = |node: usize| {
            let outbound = self.outbound.iter().filter(|(near, _)| *near == node);
            let outbound: Vec<_> = outbound.map(|(_, far)| far + 1).collect();
            let route = |((_, to), ports): (&(usize, usize), &Vec<usize>)| {
                let ports: Vec<_> = ports.iter().map(|far| far + 1).collect();
                format!("{{ to = 'N{to}', port = {ports:?} }},")
            };
            format!(
                "nodes.N{node} = {{ address = 'n{node}:100', outbound = {outbound:?}, transit = {}, \
                 single_port = {}, routes = [{}] }}\n",
                !self.no_transit.contains(&node),
                self.single_port.contains(&node),
                self.written.range((node, 0)..(node + 1, 0)).map(route).collect::<String>(),
            )
        };
        // Time enough for every dial that a released node lets run out.
        format!(
            "limits.answer_timeout = '1h'\nlinks = [{}]\n{}",
            self.links.iter().map(link).collect::<String>(),
            (0..self.size).map(node).collect::<String>()
        )
    }

    pub(super) fn is_alive(&self, node: usize) -> bool {
        !self.killed.contains(&node) && !self.silent.contains(&node)
    }

    pub(super) fn is_cut(&self, from: usize, to: usize) -> bool {
        self.cuts.contains(&(from, to)) || self.silent.contains(&from) || self.silent.contains(&to)
    }

    /// Whether a session can go from one neighbour to the other.
    pub(super) fn is_up(&self, from: usize, to: usize) -> bool {
        let (caller, callee) =
            if self.outbound.contains(&(to, from)) { (to, from) } else { (from, to) };
        self.is_alive(from) && self.is_alive(to) && !self.is_cut(caller, callee)
    }

    /// The neighbour in the table of `node`.
    fn preferred(network: &Network, node: usize, to: usize) -> Option<usize> {
        Self::far_end(network.nodes[node].table.lookup(Destination::Name(&format!("N{to}")))?.0)
    }

    /// Whether the tables lead there, or `None` if they meet a failure before that is known.
    fn follow_tables(&self, network: &Network, from: usize, to: usize) -> Option<bool> {
        let mut passed = vec![from];
        while let Some(&node) = passed.last().filter(|&&node| node != to) {
            let may_pass = node == from || !self.no_transit.contains(&node);
            let came_from = passed.iter().rev().nth(1).copied();
            let next = Self::preferred(network, node, to)
                .filter(|&next| may_pass && Some(next) != came_from);
            match next {
                Some(next) if !self.is_up(node, next) => return None,
                Some(next) if !passed.contains(&next) => passed.push(next),
                _ => return Some(false),
            }
        }
        Some(true)
    }

    pub(super) fn preferred_path_is_up(&self, network: &Network, from: usize, to: usize) -> bool {
        self.follow_tables(network, from, to) == Some(true)
    }

    /// A mistake in the tables is final. After a failure, any path that the file allows will do.
    pub(super) fn has_path(&self, network: &Network, from: usize, to: usize) -> bool {
        self.follow_tables(network, from, to).unwrap_or_else(|| {
            let (mut reached, mut open) = (BTreeSet::from([from]), vec![from]);
            while let Some(node) = open.pop() {
                let preferred = Self::preferred(network, node, to);
                let allowed = match self.written.get(&(node, to)) {
                    _ if node != from && self.no_transit.contains(&node) => Vec::new(),
                    Some(written) => written.clone(),
                    None if self.released.contains(&node) => preferred.into_iter().collect(),
                    None => self.neighbours(node).filter(|_| preferred.is_some()).collect(),
                };
                open.extend(
                    allowed.into_iter().filter(|&far| self.is_up(node, far) && reached.insert(far)),
                );
            }
            reached.contains(&to)
        })
    }
}
