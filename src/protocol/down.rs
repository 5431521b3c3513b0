//! The links that one `TO` has found down, as they travel in `WITH` and come back in a refusal.

use std::{fmt, sync::Arc};

use super::{
    name::{Name, Port},
    reply::Hop,
};

/// Each link is named by the end that could not reach the other. It displays as `down=A:1,B:2`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct DownLinks(
    /// Nearly every session and reply has none, so that costs one word.
    Option<Arc<Vec<Hop>>>,
);

impl DownLinks {
    /// A `TO` that has met this many failures is given up.
    pub(crate) const MOST: usize = 200;

    /// The most bytes that a list takes on the wire.
    pub(super) const LONGEST: usize =
        "down=".len() + Self::MOST * (Name::LONGEST + ":32767,".len());

    /// Reads what follows `down=`.
    pub(super) fn parse(list: &[u8]) -> Option<Self> {
        let link = |word| Hop::parse(word).filter(|link| link.port.is_some());
        let links = list.split(|&byte| byte == b',').take(Self::MOST).map(link);
        Some(Self(Some(Arc::new(links.collect::<Option<_>>()?))))
    }

    fn links(&self) -> &[Hop] {
        self.0.as_deref().map_or(&[], Vec::as_slice)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.links().len() >= Self::MOST
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&Name, Port)> {
        self.links().iter().filter_map(|link| Some((&link.node, link.port?)))
    }

    pub(crate) fn add(&mut self, node: &Name, port: Port) {
        let link = Hop { node: node.clone(), port: Some(port) };
        if !self.is_full() && !self.links().contains(&link) {
            Arc::make_mut(self.0.get_or_insert_default()).push(link);
        }
    }
}

impl fmt::Display for DownLinks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut before = "down=";
        self.links()
            .iter()
            .try_for_each(|link| write!(f, "{}{link}", std::mem::replace(&mut before, ",")))
    }
}
