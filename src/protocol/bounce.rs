//! The body of a report that a queued message is undeliverable: one fact on each line.

use std::fmt;

use super::{
    label::{Label, Timestamp, decode, encode},
    name::Name,
    origin::Origin,
};
use crate::text::printable;

/// What a later store tells the first one about a message that it has given up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Bounce {
    pub(crate) id: Vec<u8>,
    pub(crate) name: Option<Vec<u8>>,
    pub(crate) destination: String,
    pub(crate) origin: Origin,
    pub(crate) end: Name,
    pub(crate) since: Timestamp,
    pub(crate) verdict: String,
    pub(crate) may_have_arrived: bool,
}

impl Bounce {
    /// Lines from a later version are ignored, and all text is made safe.
    pub(crate) fn parse(body: &[u8]) -> Option<Self> {
        let text = str::from_utf8(body).ok()?;
        let field = |key: &str| {
            text.lines().find_map(|line| decode(line.strip_prefix(key)?.strip_prefix(' ')?))
        };
        let word = |key| String::from_utf8(field(key)?).ok();
        let label = Label { id: field("id"), name: field("name"), ..Label::default() };
        label.check().ok()?;
        Some(Self {
            id: label.id?,
            name: label.name,
            destination: printable(&field("to")?, 8192),
            origin: Origin::parse(&word("from")?)?,
            end: Name::parse(&field("end")?)?,
            since: word("since")?.parse().ok()?,
            verdict: printable(&field("verdict")?, 500),
            may_have_arrived: word("may_have_arrived")?.parse().ok()?,
        })
    }
}

impl fmt::Display for Bounce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, name, destination, origin, end, since, verdict, may_have_arrived } = self;
        writeln!(f, "id {}", encode(id))?;
        name.iter().try_for_each(|name| writeln!(f, "name {}", encode(name)))?;
        writeln!(f, "to {}\nfrom {origin}\nend {end}", encode(destination.as_bytes()))?;
        writeln!(f, "since {since}\nverdict {}", encode(verdict.as_bytes()))?;
        writeln!(f, "may_have_arrived {may_have_arrived}")
    }
}
