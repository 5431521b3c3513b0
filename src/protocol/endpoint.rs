//! A TCP address as it is written: a host, which may be a name, and a port.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    str::FromStr,
    sync::Arc,
};

use crate::text::{quoted, some_of};

/// A name is kept as a name, so that each dial finds where it points now.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Host {
    Ip(IpAddr),
    /// Also an IPv6 address with a zone, such as `fe80::2%eth0`. The system's resolver turns the
    /// zone into a scope id, which changes when the interface is made anew.
    Name(Arc<str>),
}

impl Host {
    pub(crate) const LOOPBACK: Self = Self::Ip(IpAddr::V4(Ipv4Addr::LOCALHOST));

    pub(crate) fn is_loopback(&self) -> bool {
        match self {
            Self::Ip(ip) => ip.to_canonical().is_loopback(),
            Self::Name(name) => &**name == "localhost",
        }
    }

    /// Whether it can overlap a host other than itself.
    pub(crate) fn is_wide(&self) -> bool {
        match self {
            Self::Ip(ip) => ip.is_unspecified(),
            Self::Name(_) => self.is_loopback(),
        }
    }

    /// Whether listeners on the two would compete for one TCP port of one machine.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let takes_in = |wide: &Self, narrow: &Self| match (wide, narrow) {
            (Self::Ip(IpAddr::V4(_)), Self::Ip(IpAddr::V6(_))) => false,
            (Self::Ip(wide), _) => wide.is_unspecified(),
            (Self::Name(_), _) => wide.is_loopback() && *narrow == Self::LOOPBACK,
        };
        self == other || takes_in(self, other) || takes_in(other, self)
    }
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        if let Ok(ip) = bare.parse() {
            return Ok(Self::Ip(ip));
        }
        let in_names = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_');
        if let Some((ip, zone)) = bare.split_once('%')
            && let Ok(ip) = ip.parse::<Ipv6Addr>()
            && !zone.is_empty()
            && zone.chars().all(in_names)
        {
            return Ok(Self::Name(format!("{ip}%{zone}").into()));
        }
        let mistyped_ip = text.chars().all(|c| c.is_ascii_digit() || c == '.');
        if mistyped_ip || text.starts_with('-') || !text.chars().all(in_names) {
            return Err(format!("{} is no IP address or host name", quoted(text)));
        }
        Ok(Self::Name(text.to_ascii_lowercase().into()))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Endpoint {
    pub(crate) host: Host,
    pub(crate) port: u16,
}

impl Endpoint {
    /// The address to dial, from the same machine, to reach a listener on this one.
    pub(crate) fn seen_locally(&self) -> Self {
        match self.host {
            Host::Ip(ip) if ip.is_unspecified() => Self { host: Host::LOOPBACK, port: self.port },
            _ => self.clone(),
        }
    }

    /// This address, followed by the real ones that it is `bound` to if a name hides them.
    pub(crate) fn with_addresses(&self, bound: &[SocketAddr]) -> String {
        let is_hidden = matches!(&self.host, Host::Name(name) if !name.contains(':'));
        if !is_hidden || self.host.is_loopback() || bound.is_empty() {
            return self.to_string();
        }
        format!("{self} ({})", some_of(bound.iter().map(SocketAddr::ip)))
    }

    /// The command that connects a person to this listener.
    pub(crate) fn netcat(&self) -> String {
        let Self { host, port } = self.seen_locally();
        format!("nc {host} {port}")
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self { host: Host::Ip(address.ip()), port: address.port() }
    }
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let split =
            text.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.ends_with(']'));
        let (host, port) = split.ok_or_else(|| {
            format!(
                "{} is no address: write HOST:PORT, as in 127.0.0.1:7100 or [::1]:7100",
                quoted(text)
            )
        })?;
        match port.parse() {
            Ok(port @ 1..) => Ok(Self { host: host.parse()?, port }),
            _ => Err(format!("{} is no TCP port: they run from 1 to 65535", quoted(port))),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Ip(IpAddr::V6(ip)) => write!(f, "[{ip}]:{}", self.port),
            Host::Name(zoned) if zoned.contains(':') => write!(f, "[{zoned}]:{}", self.port),
            host => write!(f, "{host}:{}", self.port),
        }
    }
}
