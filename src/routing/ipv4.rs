//! IPv4 patterns. A mask may have any bits set, which is why `ipnet` does not serve here.

use std::{fmt, net::Ipv4Addr};

use crate::text::quoted;

/// The addresses that equal `target` in the bits of `mask`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Subnet {
    target: u32,
    mask: u32,
}

impl Subnet {
    pub(crate) const EVERYTHING: Self = Self { target: 0, mask: 0 };

    /// `None` if `target` has bits outside `mask`, because then no address would match.
    pub(crate) fn new(target: Ipv4Addr, mask: Ipv4Addr) -> Option<Self> {
        (target & mask == target).then_some(Self { target: target.into(), mask: mask.into() })
    }

    /// The one with this `mask` that has `address` in it.
    pub(super) fn around(address: u32, mask: u32) -> Self {
        Self { target: address & mask, mask }
    }

    /// Reads `a.b.c.d/bits`, `a.b.c.d/m.m.m.m`, or one address.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let (target, mask) = text.split_once('/').unwrap_or((text, "32"));
        let target: Ipv4Addr =
            target.parse().map_err(|_| format!("{} is no IPv4 address", quoted(target)))?;
        let mask = match (mask.parse::<u32>(), mask.parse::<Ipv4Addr>()) {
            (Ok(bits @ 0..=32), _) => u32::MAX.checked_shl(32 - bits).unwrap_or(0).into(),
            (_, Ok(mask)) => mask,
            _ => return Err(format!("{} is no mask: give 0 to 32, or four octets", quoted(mask))),
        };
        Self::new(target, mask).ok_or_else(|| {
            let meant = Self { target: (target & mask).into(), mask: mask.into() };
            format!("{text} has bits outside its mask, so it never matches; did you mean {meant}?")
        })
    }

    pub(crate) fn contains(self, address: Ipv4Addr) -> bool {
        u32::from(address) & self.mask == self.target
    }

    pub(crate) fn mask(self) -> u32 {
        self.mask
    }

    pub(crate) fn first(self) -> Ipv4Addr {
        self.target.into()
    }

    pub(crate) fn covers(self, other: Self) -> bool {
        self.intersection(other) == Some(other)
    }

    pub(crate) fn intersection(self, other: Self) -> Option<Self> {
        ((self.target ^ other.target) & self.mask & other.mask == 0)
            .then_some(Self { target: self.target | other.target, mask: self.mask | other.mask })
    }

    /// The two halves of `self`, split at the highest bit that only `other` fixes.
    pub(crate) fn split_along(self, other: Self) -> Option<[Self; 2]> {
        let bit = 1 << (other.mask & !self.mask).checked_ilog2()?;
        Some([0, bit].map(|value| Self { target: self.target | value, mask: self.mask | bit }))
    }
}

impl fmt::Display for Subnet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.mask.leading_ones() {
            bits if bits == self.mask.count_ones() => write!(f, "{}/{bits}", self.first()),
            _ => write!(f, "{}/{}", self.first(), Ipv4Addr::from(self.mask)),
        }
    }
}
