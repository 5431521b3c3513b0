//! Destinations of three kinds, and the table that picks a port for each.

mod ipv4;
mod table;
#[cfg(test)]
mod tests;
mod x400;

use std::{fmt, net::Ipv4Addr};

pub(crate) use ipv4::Subnet;
pub(crate) use table::{Entry, NameIndex, RouteSource, Table};
pub(crate) use x400::{X400Address, X400Pattern};

use crate::{protocol::Name, text::quoted};

/// What follows `TO:`, told apart by its form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Destination<'a> {
    Name(&'a str),
    X400(X400Address<'a>),
    Ipv4(Ipv4Addr),
}

impl<'a> Destination<'a> {
    pub(crate) fn parse(text: &'a str) -> Option<Self> {
        if Name::is_valid(text.as_bytes()) {
            Some(Self::Name(text))
        } else if text.contains('=') {
            X400Address::parse(text).ok().map(Self::X400)
        } else {
            text.parse().ok().map(Self::Ipv4)
        }
    }
}

/// The destinations that one route stands for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pattern {
    Name(Name),
    X400(X400Pattern),
    Ipv4(Subnet),
}

impl Pattern {
    /// Reads the `to` of a route in a network file.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        if text.contains('=') {
            X400Address::parse(text).map(|address| Self::X400(X400Pattern::new(address)))
        } else if text.contains('.') {
            Subnet::parse(text).map(Self::Ipv4)
        } else {
            short_name(text).map(Self::Name)
        }
    }
}

/// A name as the protocol bounds it.
pub(crate) fn short_name(text: &str) -> Result<Name, String> {
    Name::parse(text.as_bytes()).filter(|_| text.len() <= Name::LONGEST).ok_or_else(|| {
        format!("{} is no name: a name is 1 to {} letters or digits", quoted(text), Name::LONGEST)
    })
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::X400(pattern) => pattern.fmt(f),
            Self::Ipv4(subnet) => subnet.fmt(f),
        }
    }
}
