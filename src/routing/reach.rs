//! The addresses that an exit may dial, and the choice of an exit by address.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    num::NonZeroU16,
};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use super::ipv4::Subnet;
use crate::text::quoted;

/// Addresses that lead to the exit's own machine or link, or that stand for IPv4 addresses. A wider
/// range does not take them in.
const GUARDED: [IpNet; 13] = [
    v4([0, 0], 8),
    v4([127, 0], 8),
    v4([169, 254], 16),
    v4([224, 0], 4),
    v6(Ipv6Addr::UNSPECIFIED, 128),
    v6(Ipv6Addr::LOCALHOST, 128),
    v6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), 10),
    v6(Ipv6Addr::new(0xff00, 0, 0, 0, 0, 0, 0, 0), 8),
    // IPv4-compatible, NAT64 in its two forms, 6to4 and Teredo.
    v6(Ipv6Addr::UNSPECIFIED, 96),
    v6(Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0), 96),
    v6(Ipv6Addr::new(0x64, 0xff9b, 1, 0, 0, 0, 0, 0), 48),
    v6(Ipv6Addr::new(0x2002, 0, 0, 0, 0, 0, 0, 0), 16),
    v6(Ipv6Addr::new(0x2001, 0, 0, 0, 0, 0, 0, 0), 32),
];

const fn v4([first, second]: [u8; 2], bits: u8) -> IpNet {
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(first, second, 0, 0), bits))
}

const fn v6(first: Ipv6Addr, bits: u8) -> IpNet {
    IpNet::V6(Ipv6Net::new_assert(first, bits))
}

/// One entry of `reach`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AddressRange {
    V4(Subnet),
    V6(Ipv6Net),
}

impl AddressRange {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        if !text.contains(':') {
            return Subnet::parse(text).map(Self::V4);
        }
        let range =
            text.parse::<Ipv6Net>().ok().or_else(|| Some(text.parse::<Ipv6Addr>().ok()?.into()));
        let range = range.ok_or_else(|| {
            format!("{} is no IPv6 address or range, and ports go in `ports`", quoted(text))
        })?;
        if range != range.trunc() {
            return Err(format!(
                "{range} has bits outside its mask; did you mean {}?",
                range.trunc()
            ));
        }
        if range.addr().to_ipv4_mapped().is_some() {
            return Err(format!("{range} is a range of IPv4 addresses, so write it as one"));
        }
        Ok(Self::V6(range))
    }

    fn contains(self, address: IpAddr) -> bool {
        match (self, address) {
            (Self::V4(subnet), IpAddr::V4(address)) => subnet.contains(address),
            (Self::V6(range), IpAddr::V6(address)) => range.contains(&address),
            _ => false,
        }
    }

    fn is_inside(self, wider: IpNet) -> bool {
        match (self, wider) {
            (Self::V4(subnet), IpNet::V4(wider)) => Subnet::new(wider.network(), wider.netmask())
                .is_some_and(|wider| wider.covers(subnet)),
            (Self::V6(range), IpNet::V6(wider)) => wider.contains(&range),
            _ => false,
        }
    }

    fn mask_bits(self) -> u32 {
        match self {
            Self::V4(subnet) => subnet.mask().count_ones(),
            Self::V6(range) => range.prefix_len().into(),
        }
    }
}

impl fmt::Display for AddressRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::V4(subnet) => subnet.fmt(f),
            Self::V6(range) => range.fmt(f),
        }
    }
}

/// What one exit may dial. It displays as its ranges, and then any ports, each with commas between.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Reach {
    pub(crate) ranges: Vec<AddressRange>,
    /// `None` allows every port.
    pub(crate) ports: Option<Vec<NonZeroU16>>,
}

impl Reach {
    /// Reads what it displays as.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let mut lists = text.split(' ').map(|list| list.split(','));
        let ranges =
            lists.next()?.map(|range| AddressRange::parse(range).ok()).collect::<Option<_>>()?;
        let ports = match lists.next() {
            Some(ports) => Some(ports.map(|port| port.parse().ok()).collect::<Option<_>>()?),
            None => None,
        };
        Some(Self { ranges, ports })
    }

    pub(crate) fn allows(&self, target: SocketAddr) -> bool {
        self.allows_port(target.port()) && self.mask_bits(target.ip()).is_some()
    }

    pub(crate) fn allows_port(&self, port: u16) -> bool {
        self.ports.as_ref().is_none_or(|ports| ports.iter().any(|allowed| allowed.get() == port))
    }

    /// Of the narrowest range that takes in `address`.
    fn mask_bits(&self, address: IpAddr) -> Option<u32> {
        let address = address.to_canonical();
        let takes_in = |range: &&AddressRange| {
            let mut guards = GUARDED.into_iter().filter(|guard| guard.contains(&address));
            range.contains(address) && guards.all(|guard| range.is_inside(guard))
        };
        self.ranges.iter().filter(takes_in).map(|range| range.mask_bits()).max()
    }
}

impl fmt::Display for Reach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn list(items: &[impl ToString]) -> String {
            items.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
        }
        f.write_str(&list(&self.ranges))?;
        self.ports.as_ref().map_or(Ok(()), |ports| write!(f, " {}", list(ports)))
    }
}

/// The destination among `exits` whose range has the most mask bits for `target`. Ports decide only
/// between the exits of one node, since another node's range is another site.
pub(crate) fn choose_exit(exits: &[(String, Reach)], target: SocketAddr) -> Result<&str, String> {
    let address = target.ip();
    let most = exits.iter().filter_map(|(_, reach)| reach.mask_bits(address)).max();
    let best: Vec<_> = exits
        .iter()
        .filter(|(_, reach)| most.is_some() && reach.mask_bits(address) == most)
        .collect();
    let Some((first, _)) = best.first() else {
        return Err(format!("no exit that this node may use reaches {address}"));
    };
    let node_of = |destination| super::split_application(destination).0;
    if let Some((other, _)) = best.iter().find(|(other, _)| node_of(other) != node_of(first)) {
        return Err(format!("both {first} and {other} reach {address}, so name the exit"));
    }
    let fitting = best.iter().find(|(_, reach)| reach.allows_port(target.port()));
    Ok(fitting.map_or(first, |(destination, _)| destination))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(reach: &str, address: &str) -> bool {
        Reach::parse(reach).unwrap().allows(SocketAddr::new(address.parse().unwrap(), 80))
    }

    #[test]
    fn a_wide_range_takes_in_no_address_of_the_machine_or_its_link() {
        for address in [
            "127.0.0.1",
            "127.9.9.9",
            "0.0.0.0",
            "169.254.1.1",
            "224.0.0.1",
            "::",
            "::1",
            "fe80::1",
            "ff02::1",
            "::ffff:127.0.0.1",
            "::127.0.0.1",
            "64:ff9b::7f00:1",
            "2002:7f00:1::",
        ] {
            assert!(!allows("0.0.0.0/0,::/0,0.0.0.1/0.0.0.255", address), "{address}");
            assert!(address.contains("ffff") || allows(address, address), "{address}");
        }
        assert!(allows("0.0.0.0/0", "10.0.0.1") && allows("10.0.0.0/8", "::ffff:10.0.0.1"));
        assert!(allows("::/0", "fd00::1") && !allows("::/0", "::ffff:10.0.0.1"));
        assert!(allows("127.0.0.0/8", "127.0.0.2") && !allows("::/96", "::1"));
        assert!(allows("10.0.0.1 80,443", "10.0.0.1") && !allows("10.0.0.1 443", "10.0.0.1"));
    }

    #[test]
    fn the_most_mask_bits_win_and_two_nodes_that_tie_are_named() {
        let exits = [
            ("A/wide", "10.0.0.0/8"),
            ("B/gaps", "10.0.0.7/255.0.0.255 22"),
            ("B/web", "10.0.0.7/255.0.0.255 80"),
            ("C/lan", "192.168.1.0/24"),
            ("D/lan", "192.168.1.0/24"),
        ];
        let exits = exits.map(|(name, reach)| (name.to_owned(), Reach::parse(reach).unwrap()));
        let chosen = |target: &str| choose_exit(&exits, target.parse().unwrap());
        assert_eq!(chosen("10.1.1.1:80"), Ok("A/wide"));
        assert_eq!(chosen("10.1.1.7:80"), Ok("B/web"));
        assert_eq!(chosen("10.1.1.7:81"), Ok("B/gaps"));
        assert!(chosen("192.168.1.1:80").unwrap_err().starts_with("both C/lan and D/lan"));
        assert!(chosen("172.16.0.1:80").unwrap_err().starts_with("no exit"));
    }
}
