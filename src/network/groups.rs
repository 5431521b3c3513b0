//! Gives each node the settings of its groups.

use std::{collections::BTreeMap, fmt};

use toml::{Spanned, Table, Value};

use super::{
    build::at,
    fault::{Fault, fault},
    file::{NetworkFile, NodeFile},
    members::Members,
    model::Network,
};
use crate::protocol::Name;

/// Each group, with its members by name.
pub(crate) type Groups = BTreeMap<Name, Vec<Name>>;

/// A node of a fleet whose table names no `groups` has those that it was invited to.
pub(super) fn merge(file: &mut NetworkFile, members: Option<&Members>) -> Result<Groups, Fault> {
    let NetworkFile { nodes, groups: tables, .. } = file;
    for (name, table) in &*tables {
        let own = [("groups", table.groups.is_some()), ("public", table.public.is_some())];
        if let Some((key, _)) = own.iter().find(|(_, is_there)| *is_there) {
            return Err(fault(at(name), format!("`{key}` is for one node, and not for a group")));
        }
    }
    let mut groups: Groups = tables.keys().map(|name| (name.get_ref().clone(), vec![])).collect();
    for (node, table) in nodes {
        let Some(name) = Name::parse(node.get_ref().as_bytes()) else { continue };
        let invited = members.and_then(|members| members.members.get(&name));
        let own = match (&table.groups, invited) {
            (Some(written), _) => known(written.get_ref(), tables)?,
            (None, Some(member)) => member.groups.clone(),
            (None, None) => continue,
        };
        let layers = own
            .iter()
            .filter_map(|group| tables.get_key_value(&Spanned::new(0..0, group.clone())))
            .collect();
        Layers { node: &name, layers }.fill(table)?;
        for group in own {
            let members = groups.entry(group).or_default();
            if members.last() != Some(&name) {
                members.push(name.clone());
            }
        }
    }
    Ok(groups)
}

impl Network {
    pub(crate) fn groups_of(&self, node: &Name) -> impl Iterator<Item = &Name> {
        let own = self.groups.iter().filter(|(_, members)| members.binary_search(node).is_ok());
        own.map(|(group, _)| group)
    }

    /// The table of `node` with the settings of its groups. `file` is this network's own text.
    pub(crate) fn table_of(&self, file: &Table, node: &Name) -> Table {
        let inside = |key: &str, name: &Name| file.get(key)?.get(name.as_str())?.as_table();
        let groups = self.groups_of(node).filter_map(|group| inside("groups", group));
        let mut merged = Table::new();
        for (key, value) in groups.chain(inside("nodes", node)).flatten() {
            match (merged.get_mut(key), value) {
                (Some(Value::Table(entries)), Value::Table(more)) if key != "app" => {
                    entries.extend(more.clone());
                }
                _ => _ = merged.insert(key.clone(), value.clone()),
            }
        }
        merged
    }
}

fn known(
    written: &[Spanned<Name>],
    tables: &BTreeMap<Spanned<Name>, NodeFile>,
) -> Result<Vec<Name>, Fault> {
    match written.iter().find(|group| !tables.contains_key(*group)) {
        Some(unknown) => Err(no_group(at(unknown), unknown.get_ref())),
        None => Ok(written.iter().map(|group| group.get_ref().clone()).collect()),
    }
}

pub(super) fn no_group(offset: usize, group: &Name) -> Fault {
    fault(offset, format!("this names the group {group}, but there is no [groups.{group}]"))
}

/// The groups of one node.
struct Layers<'a> {
    node: &'a Name,
    layers: Vec<(&'a Spanned<Name>, &'a NodeFile)>,
}

impl Layers<'_> {
    fn fill(&self, own: &mut NodeFile) -> Result<(), Fault> {
        macro_rules! inherit {
            ($($key:ident),*) => {$(
                if own.$key.is_none() {
                    own.$key = self.agreed(stringify!($key), |group| group.$key.as_ref())?;
                }
            )*};
        }
        inherit!(address, bind, allow, terminals, routes, subnet, app, forwards);
        inherit!(outbound, transit, store, single_port, dials);
        self.fill_table("apps", &mut own.apps, |group| &group.apps)?;
        self.fill_table("ports", &mut own.ports, |group| &group.ports)
    }

    /// Each entry of such a table is a setting of its own.
    fn fill_table<T: Clone + PartialEq>(
        &self,
        table: &str,
        own: &mut BTreeMap<Spanned<String>, T>,
        of: fn(&NodeFile) -> &BTreeMap<Spanned<String>, T>,
    ) -> Result<(), Fault> {
        for key in self.layers.iter().flat_map(|(_, group)| of(group).keys()) {
            if !own.contains_key(key) {
                let shown = format!("{table}.{}", key.get_ref().escape_debug());
                let value = self.agreed(shown, |group| of(group).get(key))?;
                own.extend(value.map(|value| (key.clone(), value)));
            }
        }
        Ok(())
    }

    /// The value of the groups that have one.
    fn agreed<T: Clone + PartialEq>(
        &self,
        key: impl fmt::Display,
        of: impl Fn(&NodeFile) -> Option<&T>,
    ) -> Result<Option<T>, Fault> {
        let mut values = self.layers.iter().filter_map(|(name, group)| Some((name, of(group)?)));
        let Some((first, value)) = values.next() else { return Ok(None) };
        let Some((second, _)) = values.find(|(_, other)| *other != value) else {
            return Ok(Some(value.clone()));
        };
        let cause = format!(
            "{node} is in the groups {} and {}, which disagree on `{key}`; make them alike, or \
             set it in [nodes.{node}]",
            first.get_ref(),
            second.get_ref(),
            node = self.node,
        );
        Err(fault(at(second), cause))
    }
}
