//! The links that one `TO` has found down, as they travel in `WITH` and come back in a refusal.

use std::fmt;

use super::{
    name::{Name, Port},
    reply::Hop,
};

/// Each link is named by the end that could not reach the other. It displays as `down=A:1,B:2`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct DownLinks(Vec<Hop>);

impl DownLinks {
    /// A `TO` that has met this many failures is given up.
    pub(crate) const MOST: usize = 200;

    /// The most bytes that a list takes on the wire.
    pub(super) const LONGEST: usize =
        "down=".len() + Self::MOST * (Name::LONGEST + ":32767,".len());

    /// Reads what follows `down=`.
    pub(super) fn parse(list: &[u8]) -> Option<Self> {
        let link = |word| Hop::parse(word).filter(|link| link.port.is_some());
        list.split(|&byte| byte == b',').take(Self::MOST).map(link).collect::<Option<_>>().map(Self)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.0.len() >= Self::MOST
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&Name, Port)> {
        self.0.iter().filter_map(|link| Some((&link.node, link.port?)))
    }

    pub(crate) fn add(&mut self, node: &Name, port: Port) {
        let link = Hop { node: node.clone(), port: Some(port) };
        if !self.is_full() && !self.0.contains(&link) {
            self.0.push(link);
        }
    }
}

impl fmt::Display for DownLinks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut before = "down=";
        self.0
            .iter()
            .try_for_each(|link| write!(f, "{}{link}", std::mem::replace(&mut before, ",")))
    }
}
