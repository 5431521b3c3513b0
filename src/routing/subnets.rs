//! A table's IPv4 routes, indexed so that a lookup stays quick however many masks they have.

use std::sync::OnceLock;

use foldhash::HashMap;

use super::Subnet;

/// Prefixes have no more masks than this. Only odd masks go past it.
const FEW_MASKS: usize = 33;

/// One hash lookup costs about as much as sifting this many routes.
const ROUTES_FOR_A_HASH: usize = 256;

/// The bits that a mask leaves open, and the route's position. The lowest wins.
type Rank = (u32, usize);

#[derive(Clone, Debug, Default)]
pub(super) struct SubnetIndex {
    positions: HashMap<Subnet, usize>,
    /// Made at the first lookup.
    search: OnceLock<Box<Search>>,
}

/// How an address is looked up.
#[derive(Clone, Debug)]
struct Search {
    /// The masks that get a hash lookup each, those with the most bits first.
    hashed: Vec<u32>,
    /// The other routes.
    sieve: Option<Sieve>,
}

impl SubnetIndex {
    pub(super) fn insert(&mut self, subnet: Subnet, position: usize) {
        self.positions.entry(subnet).or_insert(position);
        self.search.take();
    }

    /// The first route to exactly `subnet`.
    #[inline]
    pub(super) fn get(&self, subnet: Subnet) -> Option<usize> {
        self.positions.get(&subnet).copied()
    }

    /// Of the routes that match, the first with the most mask bits.
    pub(super) fn best(&self, address: u32) -> Option<usize> {
        let Search { hashed, sieve } = self.search();
        let mut best = sieve.as_ref().and_then(|sieve| sieve.best(address));
        for &mask in hashed {
            if best.is_some_and(|(open_bits, _)| open_bits < mask.count_zeros()) {
                break;
            }
            if let Some(position) = self.get(Subnet::around(address, mask)) {
                let rank = (mask.count_zeros(), position);
                best = Some(best.map_or(rank, |best| best.min(rank)));
            }
        }
        best.map(|(_, position)| position)
    }

    /// What one lookup costs beyond that in a table of prefixes, in hash lookups.
    pub(super) fn extra_cost(&self) -> usize {
        let Search { hashed, sieve } = self.search();
        sieve.as_ref().map_or(0, |sieve| hashed.len() + sieve.ranks.len() / ROUTES_FOR_A_HASH)
    }

    fn search(&self) -> &Search {
        self.search.get_or_init(|| Box::new(Search::new(&self.positions)))
    }
}

impl Search {
    fn new(positions: &HashMap<Subnet, usize>) -> Self {
        let mut targets = HashMap::<u32, usize>::default();
        positions.keys().for_each(|subnet| *targets.entry(subnet.mask()).or_default() += 1);
        let is_hashed = |mask| targets.len() <= FEW_MASKS || targets[&mask] >= ROUTES_FOR_A_HASH;
        let mut hashed: Vec<_> = targets.keys().copied().filter(|&mask| is_hashed(mask)).collect();
        hashed.sort_unstable_by_key(|mask| mask.count_zeros());
        let sifted = positions.iter().filter(|(subnet, _)| !is_hashed(subnet.mask()));
        Self { hashed, sieve: (targets.len() > FEW_MASKS).then(|| Sieve::new(sifted)) }
    }
}

/// Tries 64 routes at a time: the bit-vector scheme of packet classifiers.
#[derive(Clone, Debug)]
struct Sieve {
    /// Its routes, best first.
    ranks: Vec<Rank>,
    /// For each value of each of the four octets, a bit for each route that lets it pass.
    passes: Vec<Vec<u64>>,
}

impl Sieve {
    fn new<'a>(routes: impl Iterator<Item = (&'a Subnet, &'a usize)>) -> Self {
        let route = |(subnet, &position): (&Subnet, _)| {
            ((subnet.mask().count_zeros(), position), u32::from(subnet.first()), subnet.mask())
        };
        let mut routes: Vec<_> = routes.map(route).collect();
        routes.sort_unstable();
        let mut passes = vec![vec![0_u64; routes.len().div_ceil(64)]; 4 * 256];
        for (number, (_, target, mask)) in routes.iter().enumerate() {
            let octets = target.to_be_bytes().into_iter().zip(mask.to_be_bytes());
            for (passes, (target, mask)) in passes.chunks_mut(256).zip(octets) {
                // Counts down through every setting of the bits that the mask leaves open.
                let mut open = Some(!mask);
                while let Some(bits) = open {
                    passes[usize::from(target | bits)][number / 64] |= 1 << (number % 64);
                    open = bits.checked_sub(1).map(|lower| lower & !mask);
                }
            }
        }
        Self { ranks: routes.into_iter().map(|(rank, ..)| rank).collect(), passes }
    }

    fn best(&self, address: u32) -> Option<Rank> {
        let octets = address.to_be_bytes();
        let [a, b, c, d] = [0, 1, 2, 3].map(|n| &self.passes[256 * n + usize::from(octets[n])]);
        let words = a.iter().zip(b).zip(c).zip(d).map(|(((a, b), c), d)| a & b & c & d);
        let (index, word) = words.enumerate().find(|(_, word)| *word != 0)?;
        Some(self.ranks[64 * index + word.trailing_zeros() as usize])
    }
}
