//! One node's routes, indexed so that a lookup does not grow with their number.

use std::{hash::BuildHasher, iter, net::Ipv4Addr, sync::Arc};

use foldhash::{HashMap, fast::RandomState};

use super::{Destination, Pattern, Subnet, X400Address, subnets::SubnetIndex};
use crate::protocol::{Name, Port};

/// Numbers the names that have automatic routes. A network's tables share one.
pub(crate) type NameIndex = HashMap<Name, usize>;

/// Why a route is in a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum RouteSource {
    /// Someone wrote it, at this byte offset of its file.
    Written(usize),
    /// The node's `subnet`, at this byte offset of its file.
    OwnSubnet(usize),
    OwnName,
    Automatic,
}

impl RouteSource {
    /// Where in its file the route was written.
    pub(crate) fn offset(self) -> Option<usize> {
        match self {
            Self::Written(offset) | Self::OwnSubnet(offset) => Some(offset),
            Self::OwnName | Self::Automatic => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) pattern: Pattern,
    pub(crate) port: Port,
    /// The ports to try if `port` fails, in order.
    pub(crate) fallbacks: Box<[Port]>,
    pub(crate) source: RouteSource,
}

impl Entry {
    pub(crate) fn new(pattern: Pattern, port: Port, source: RouteSource) -> Self {
        Self { pattern, port, fallbacks: Box::default(), source }
    }

    /// In order of preference.
    pub(crate) fn ports(&self) -> impl Iterator<Item = Port> {
        [self.port].into_iter().chain(self.fallbacks.iter().copied())
    }
}

/// The indexes hold positions in `entries`; the earliest wins a tie.
#[derive(Clone, Debug, Default)]
pub(crate) struct Table {
    entries: Vec<Entry>,
    names: HashMap<Name, usize>,
    x400: X400Index,
    own_subnet: Option<(Subnet, usize)>,
    ipv4: SubnetIndex,
    automatic: Option<(Arc<NameIndex>, Vec<Option<Port>>)>,
}

impl Table {
    pub(crate) fn push(&mut self, pattern: Pattern, port: Port, source: RouteSource) {
        self.push_entry(Entry::new(pattern, port, source));
    }

    pub(crate) fn push_entry(&mut self, entry: Entry) {
        let position = self.entries.len();
        match (&entry.pattern, entry.source) {
            (Pattern::Name(name), _) => _ = self.names.entry(name.clone()).or_insert(position),
            (Pattern::X400(pattern), _) => self.x400.insert(pattern.example(), position),
            (Pattern::Ipv4(subnet), RouteSource::OwnSubnet(_)) => {
                self.own_subnet = Some((*subnet, position));
            }
            (Pattern::Ipv4(subnet), _) => self.ipv4.insert(*subnet, position),
        }
        self.entries.push(entry);
    }

    /// Gives the table a port for each name of `index` that it has no route of its own for.
    pub(crate) fn set_automatic(&mut self, index: Arc<NameIndex>, ports: Vec<Option<Port>>) {
        self.automatic = Some((index, ports));
    }

    #[inline]
    pub(crate) fn lookup(&self, destination: Destination<'_>) -> Option<(Port, RouteSource)> {
        match (self.entry_for(destination), destination) {
            (Some(entry), _) => Some((entry.port, entry.source)),
            (None, Destination::Name(name)) => {
                let (index, ports) = self.automatic.as_ref()?;
                Some((ports[*index.get(name)?]?, RouteSource::Automatic))
            }
            (None, _) => None,
        }
    }

    /// A name with a route that differs from `name` only in case.
    pub(crate) fn similar_name(&self, name: &str) -> Option<&Name> {
        let automatic = self.automatic.iter().flat_map(|(index, _)| index.keys());
        let similar = self.names.keys().chain(automatic);
        let similar = similar.filter(|known| known.as_str().eq_ignore_ascii_case(name));
        similar.filter(|known| self.lookup(Destination::Name(known.as_str())).is_some()).min()
    }

    /// The winning route, unless it is an automatic one.
    #[inline]
    pub(crate) fn entry_for(&self, destination: Destination<'_>) -> Option<&Entry> {
        let position = match destination {
            Destination::Name(name) => self.names.get(name).copied(),
            Destination::X400(address) => self.first_x400(address),
            Destination::Ipv4(address) => self.best_ipv4(address),
        };
        position.map(|position| &self.entries[position])
    }

    /// What the lookup of an IPv4 address costs, where that of a name costs 1.
    pub(crate) fn ipv4_cost(&self) -> usize {
        1 + self.ipv4.extra_cost()
    }

    /// The routes that are not automatic, from the top.
    pub(crate) fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The automatic routes, by name.
    pub(crate) fn automatic_entries(&self) -> Vec<Entry> {
        let Some((index, ports)) = &self.automatic else { return Vec::new() };
        let mut routes: Vec<_> =
            index.iter().filter_map(|(name, &number)| Some((name, ports[number]?))).collect();
        routes.sort_unstable();
        let source = RouteSource::Automatic;
        let entry =
            |(name, port): (&Name, _)| Entry::new(Pattern::Name(name.clone()), port, source);
        routes.into_iter().map(entry).collect()
    }

    /// The route that takes every destination of `entry`, so that `entry` is never used.
    pub(crate) fn shadowed_by(&self, entry: &Entry) -> Option<&Entry> {
        let position = match (&entry.pattern, self.own_subnet) {
            (Pattern::Name(name), _) => *self.names.get(name)?,
            (Pattern::X400(pattern), _) => self.first_x400(pattern.example())?,
            (Pattern::Ipv4(subnet), Some((own, position))) if own.covers(*subnet) => position,
            (Pattern::Ipv4(subnet), _) => self.ipv4.get(*subnet)?,
        };
        Some(&self.entries[position]).filter(|winner| *winner != entry)
    }

    fn first_x400(&self, address: X400Address<'_>) -> Option<usize> {
        let matches = |&position: &usize| match &self.entries[position].pattern {
            Pattern::X400(pattern) => pattern.matches(address),
            _ => false,
        };
        if let Some(mut candidates) = self.x400.few_candidates(address) {
            return candidates.find(matches);
        }
        self.x400.candidates(address).filter_map(|found| found.iter().copied().find(matches)).min()
    }

    fn best_ipv4(&self, address: Ipv4Addr) -> Option<usize> {
        if let Some((_, position)) = self.own_subnet.filter(|(own, _)| own.contains(address)) {
            return Some(position);
        }
        self.ipv4.best(address.into())
    }
}

/// X.400 routes by a hash of their pattern. An address can match only the sixteen patterns that
/// put `*` for some of its values.
#[derive(Clone, Debug, Default)]
struct X400Index {
    hasher: RandomState,
    positions: HashMap<u64, Vec<usize>>,
    /// The first routes, up to one more than [`Self::WORTH_IT`].
    first: Vec<Filter>,
}

/// Rules out most of the addresses that one route does not match, with no look at their text.
#[derive(Clone, Copy, Debug)]
struct Filter {
    position: usize,
    fingerprint: u64,
    /// The bits of the values that are not `*`.
    mask: u64,
}

/// Sixteen bits for each value.
#[inline(always)]
fn fingerprint(address: X400Address<'_>, of_value: impl Fn(&str) -> u16) -> u64 {
    let [a, b, c, d] = address.0;
    let bits = |value, shift: u32| u64::from(of_value(value)) << shift;
    bits(a, 0) | bits(b, 16) | bits(c, 32) | bits(d, 48)
}

#[inline(always)]
fn ends_and_length(value: &str) -> u16 {
    let ends = match *value.as_bytes() {
        [first, .., last] | [first @ last] => [first, last],
        [] => [0, 0],
    };
    u16::from_le_bytes(ends) ^ value.len() as u16
}

// `few_candidates` has one bit for each route.
const _: () = assert!(X400Index::WORTH_IT <= u64::BITS as usize);

impl X400Index {
    /// Up to this many routes, trying each is quicker than sixteen hashes.
    const WORTH_IT: usize = 64;

    fn insert(&mut self, pattern: X400Address<'_>, position: usize) {
        self.positions.entry(self.hasher.hash_one(pattern.0)).or_default().push(position);
        if self.first.len() <= Self::WORTH_IT {
            let mask = fingerprint(pattern, |value| if value == "*" { 0 } else { u16::MAX });
            let fingerprint = fingerprint(pattern, ends_and_length) & mask;
            self.first.push(Filter { position, fingerprint, mask });
        }
    }

    /// The routes that may match, from the top, unless there are too many to try each.
    #[inline]
    fn few_candidates(&self, address: X400Address<'_>) -> Option<impl Iterator<Item = usize>> {
        let few = Some(&self.first).filter(|first| first.len() <= Self::WORTH_IT)?;
        let address = fingerprint(address, ends_and_length);
        // All are tried at once, since a branch for each would be mispredicted.
        let passes = |filter: &Filter| u64::from(address & filter.mask == filter.fingerprint);
        let mut left = few.iter().rfold(0, |bits, filter| bits << 1 | passes(filter));
        Some(iter::from_fn(move || {
            let next = few.get(left.trailing_zeros() as usize)?;
            left &= left - 1;
            Some(next.position)
        }))
    }

    fn candidates(&self, address: X400Address<'_>) -> impl Iterator<Item = &Vec<usize>> {
        (0..16).filter_map(move |wildcards| {
            let value = |field| if wildcards >> field & 1 == 1 { "*" } else { address.0[field] };
            self.positions.get(&self.hasher.hash_one([0, 1, 2, 3].map(value)))
        })
    }
}
