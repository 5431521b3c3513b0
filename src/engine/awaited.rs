//! Who waits for which node beyond a link, so that a queue is tried as soon as its path heals.
//!
//! A node that cannot pass a queue's session on notes where that came from. When the link comes up,
//! or its far end says that the node is back, the news goes the same way in reverse. It is only a
//! hint: a queue that does not get it still tries after its pause.

use std::{collections::BTreeSet, mem};

use super::Route;
use crate::{
    protocol::{Code, Name, Port, Reply},
    routing::split_application,
};

/// Of one link. A neighbour can name any node.
const MOST: usize = 1024;

/// The nodes that could not be reached over one link, each with the port that asked for it.
#[derive(Debug, Default)]
pub(crate) struct Awaited(BTreeSet<(Name, Port)>);

impl Awaited {
    /// Notes the `refusal` of a session that has come in on `port`.
    pub(crate) fn on_refusal(&mut self, route: &Route, port: Port, refusal: &Reply) {
        if refusal.code == Code::Unreachable
            && self.0.len() < MOST
            && let Some(node) = awaited_node(route)
        {
            self.0.insert((node, port));
        }
    }

    /// Gives all who are to be told, since the link itself is up again.
    pub(crate) fn on_link_up(&mut self) -> BTreeSet<(Name, Port)> {
        mem::take(&mut self.0)
    }

    /// Gives those who are to be told that `node` is back.
    pub(crate) fn on_back(&mut self, node: &Name) -> BTreeSet<(Name, Port)> {
        let (told, rest) = mem::take(&mut self.0).into_iter().partition(|(name, _)| name == node);
        self.0 = rest;
        told
    }
}

/// A relay cannot see into a seal, so any may carry a queue.
fn awaited_node(route: &Route) -> Option<Name> {
    if route.is_seal_path() {
        return Name::parse(split_application(&route.destination).0.as_bytes());
    }
    let custody = route.with.custody();
    custody.end.clone().filter(|_| custody.holder.is_some())
}
