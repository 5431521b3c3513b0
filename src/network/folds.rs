//! A large group of a fleet is shown as one node, so that tables and drawings stay readable.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::{groups::Groups, model::Network, spec::NodeSpec};
use crate::{
    protocol::Name,
    routing::{Entry, Pattern},
};

/// A larger group is folded.
pub(crate) const MOST_UNFOLDED: usize = 8;

#[derive(Debug, Default)]
pub(super) struct Folds {
    /// By group. The first node stands for them all.
    members: BTreeMap<Name, Vec<usize>>,
    group_of: HashMap<usize, Name>,
}

impl Folds {
    /// Each node that `may_fold` goes into the first of its groups that is large.
    pub(super) fn new(
        groups: &Groups,
        positions: &HashMap<Name, usize>,
        may_fold: impl Fn(usize) -> bool,
    ) -> Self {
        let mut folds = Self::default();
        for (group, members) in groups {
            let is_free = |node: &usize| may_fold(*node) && !folds.group_of.contains_key(node);
            let fold: Vec<_> = members.iter().map(|name| positions[name]).filter(is_free).collect();
            if fold.len() > MOST_UNFOLDED {
                folds.group_of.extend(fold.iter().map(|&node| (node, group.clone())));
                folds.members.insert(group.clone(), fold);
            }
        }
        folds
    }

    pub(super) fn shown_for(&self, node: usize) -> usize {
        self.group_of.get(&node).map_or(node, |group| self.members[group][0])
    }
}

/// One route, or the like ones to the members of a folded group.
pub(crate) struct ShownRoute {
    pub(crate) to: String,
    pub(crate) entry: Entry,
    /// Each of those members is at a port of its own.
    pub(crate) is_to_each: bool,
}

impl Network {
    /// The node that stands for `node`: itself, or the first of its fold.
    pub(crate) fn shown_for(&self, node: usize) -> usize {
        self.folds.shown_for(node)
    }

    pub(crate) fn shown_nodes(&self) -> impl Iterator<Item = usize> {
        (0..self.nodes.len()).filter(|&node| self.shown_for(node) == node)
    }

    /// The nodes that are folded together with `node`, if it is.
    pub(crate) fn fold_of(&self, node: usize) -> Option<&[usize]> {
        Some(&self.folds.members[self.folds.group_of.get(&node)?])
    }

    /// The name of `node`, or `@GROUP` if it is folded.
    pub(crate) fn label(&self, node: usize) -> String {
        match self.folds.group_of.get(&node) {
            Some(group) => format!("@{group}"),
            None => self.nodes[node].name.to_string(),
        }
    }

    /// The node that a name or a [label](Self::label) stands for.
    pub(crate) fn labelled(&self, label: &str) -> Option<usize> {
        match label.strip_prefix('@') {
            Some(group) => Some(self.folds.members.get(group)?[0]),
            None => self.positions.get(label).copied(),
        }
    }

    /// The written routes of `node`, and then the automatic ones.
    pub(crate) fn shown_routes(&self, node: &NodeSpec) -> Vec<ShownRoute> {
        let alone =
            |entry: Entry| ShownRoute { to: entry.pattern.to_string(), entry, is_to_each: false };
        let mut routes: Vec<_> = node.table.entries().iter().cloned().map(alone).collect();
        let mut folded = BTreeMap::new();
        for entry in node.table.automatic_entries() {
            let Pattern::Name(name) = &entry.pattern else { continue };
            let Some(group) = self.positions.get(name).and_then(|far| self.folds.group_of.get(far))
            else {
                routes.push(alone(entry));
                continue;
            };
            let is_direct = node.neighbour(entry.port).is_some_and(|far| far.node == *name);
            let shared_port = (!is_direct).then_some(entry.port);
            folded.entry((group, shared_port)).or_insert((entry, 0)).1 += 1;
        }
        routes.extend(folded.into_iter().map(|((group, shared_port), (entry, count))| {
            ShownRoute {
                to: format!("@{group} ({count})"),
                entry,
                is_to_each: shared_port.is_none(),
            }
        }));
        routes
    }
}
