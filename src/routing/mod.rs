//! Destinations of three kinds, and the table that picks a port for each.

mod ipv4;
mod reach;
mod subnets;
mod table;
#[cfg(test)]
mod tests;
mod x400;

use std::{fmt, net::Ipv4Addr};

pub(crate) use ipv4::Subnet;
pub(crate) use reach::{AddressRange, Reach, choose_exit};
pub(crate) use table::{Entry, NameIndex, RouteSource, Table};
pub(crate) use x400::{X400Address, X400Pattern};

use crate::{
    protocol::Name,
    text::{Unexpected, is_invisible, quoted},
};

/// What follows `TO:`, told apart by its form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Destination<'a> {
    Name(&'a str),
    X400(X400Address<'a>),
    Ipv4(Ipv4Addr),
}

/// Takes `NAME/APP` apart. Any other destination has no application.
pub(crate) fn split_application(destination: &str) -> (&str, Option<&str>) {
    let is_name = |text: &str| Name::is_valid(text.as_bytes());
    match destination.split_once('/') {
        Some((name, application)) if is_name(name) && is_name(application) => {
            (name, Some(application))
        }
        _ => (destination, None),
    }
}

impl<'a> Destination<'a> {
    /// [`Self::parse`] in a network file, where `NAME/APP` is routed as `NAME`.
    pub(crate) fn parse_in_network(text: &'a str) -> Option<Self> {
        Self::parse(split_application(text).0)
    }

    #[inline]
    pub(crate) fn parse(text: &'a str) -> Option<Self> {
        if Name::is_valid(text.as_bytes()) {
            Some(Self::Name(text))
        } else if let Ok(address) = text.parse() {
            Some(Self::Ipv4(address))
        } else {
            text.contains('=').then(|| X400Address::parse(text).ok().map(Self::X400))?
        }
    }
}

/// Why `destination` is no name, X.400 address or IPv4 address, in under 160 printable ASCII
/// characters. `None` if it is one of them.
pub(crate) fn why_malformed(destination: &str) -> Option<String> {
    if Destination::parse_in_network(destination).is_some() {
        return None;
    }
    const IN_A_NAME: &str = "a name is letters, digits, `-` and `_`";
    let is_in_ipv4 = |c: char| c.is_ascii_digit() || matches!(c, '.' | '/');
    let why = if let Some(invisible) = destination.chars().find(|&c| is_invisible(c)) {
        format!("the destination has {}", Unexpected::Character(invisible))
    } else if destination.contains('=') {
        X400Address::parse(destination).err()?
    } else if destination.trim_ascii() != destination {
        "the destination starts or ends with a blank".into()
    } else {
        match destination.chars().find(|&c| !Name::may_hold(c)) {
            None if destination.is_empty() => {
                "the destination is empty, or is not UTF-8 text".into()
            }
            None => "a name starts with a letter or a digit".into(),
            Some('.') if destination.chars().all(is_in_ipv4) => {
                "an IPv4 address is four numbers from 0 to 255, with no leading zeros and no mask"
                    .into()
            }
            Some(c @ ' '..='~') => format!("{IN_A_NAME}, and this has `{c}`"),
            Some(c) => format!("{IN_A_NAME}, and this has U+{:04X}", u32::from(c)),
        }
    };
    Some(why.chars().map(|c| if matches!(c, ' '..='~') { c } else { '?' }).collect())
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
            X400Pattern::parse(text).map(Self::X400)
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
        format!(
            "{} is no name: a name is 1 to {} letters, digits, `-` or `_`, and starts with a letter \
             or a digit",
            quoted(text),
            Name::LONGEST
        )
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
