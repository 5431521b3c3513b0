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
    /// For each mask in use, the position of each of its targets.
    masks: HashMap<u32, HashMap<u32, usize>>,
    /// Made at the first lookup that needs it.
    sieve: OnceLock<Box<Sieve>>,
}

impl SubnetIndex {
    pub(super) fn insert(&mut self, subnet: Subnet, position: usize) {
        let targets = self.masks.entry(subnet.mask()).or_default();
        targets.entry(subnet.first().into()).or_insert(position);
        self.sieve.take();
    }

    /// The first route to exactly `subnet`.
    pub(super) fn get(&self, subnet: Subnet) -> Option<usize> {
        self.masks.get(&subnet.mask())?.get(&subnet.first().into()).copied()
    }

    /// Of the routes that match, the first with the most mask bits.
    pub(super) fn best(&self, address: u32) -> Option<usize> {
        let rank = |(&mask, targets): (&u32, &HashMap<u32, usize>)| {
            Some((mask.count_zeros(), *targets.get(&(address & mask))?))
        };
        let best = match self.sieve() {
            None => self.masks.iter().filter_map(rank).min(),
            Some(sieve) => {
                let crowded = sieve.crowded.iter().map(|mask| (mask, &self.masks[mask]));
                crowded.filter_map(rank).chain(sieve.best(address)).min()
            }
        };
        best.map(|(_, position)| position)
    }

    /// What one lookup costs beyond that in a table of prefixes, in hash lookups.
    pub(super) fn extra_cost(&self) -> usize {
        self.sieve().map_or(0, |sieve| sieve.crowded.len() + sieve.ranks.len() / ROUTES_FOR_A_HASH)
    }

    fn sieve(&self) -> Option<&Sieve> {
        let make = || Box::new(Sieve::new(&self.masks));
        (self.masks.len() > FEW_MASKS).then(|| &**self.sieve.get_or_init(make))
    }
}

/// Tries 64 routes at a time: the bit-vector scheme of packet classifiers.
#[derive(Clone, Debug)]
struct Sieve {
    /// The masks with so many targets that they are left to their hash maps.
    crowded: Vec<u32>,
    /// The other routes, best first.
    ranks: Vec<Rank>,
    /// For each value of each of the four octets, a bit for each route that lets it pass.
    passes: Vec<Vec<u64>>,
}

impl Sieve {
    fn new(masks: &HashMap<u32, HashMap<u32, usize>>) -> Self {
        let (mut crowded, mut routes) = (Vec::new(), Vec::new());
        for (&mask, targets) in masks {
            if targets.len() >= ROUTES_FOR_A_HASH {
                crowded.push(mask);
            } else {
                let route = |(&target, &at)| ((mask.count_zeros(), at), target, mask);
                routes.extend(targets.iter().map(route));
            }
        }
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
        Self { crowded, ranks: routes.into_iter().map(|(rank, ..)| rank).collect(), passes }
    }

    fn best(&self, address: u32) -> Option<Rank> {
        let octets = address.to_be_bytes();
        let [a, b, c, d] = [0, 1, 2, 3].map(|n| &self.passes[256 * n + usize::from(octets[n])]);
        let words = a.iter().zip(b).zip(c).zip(d).map(|(((a, b), c), d)| a & b & c & d);
        let (index, word) = words.enumerate().find(|(_, word)| *word != 0)?;
        Some(self.ranks[64 * index + word.trailing_zeros() as usize])
    }
}
