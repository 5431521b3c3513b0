//! Which nodes a file with an `owner` has: those that have a key, with or without a table.

use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::{
    build::at,
    fault::{Fault, fault},
    file::NetworkFile,
    members::{Member, Members, Relay},
};
use crate::{
    protocol::{Endpoint, Name, PublicKey},
    routing::short_name,
};

/// What a fleet's network is built from, beside its file.
#[derive(Clone, Copy)]
pub(crate) struct Roster<'a> {
    pub(crate) members: &'a Members,
    /// `None` for a network that is only looked at.
    pub(crate) own: Option<Own<'a>>,
}

/// The node that will run a network.
#[derive(Clone, Copy)]
pub(crate) struct Own<'a> {
    pub(crate) name: &'a Name,
    pub(crate) former: &'a Former,
    /// `None` at the owner, which knows every node's applications.
    pub(crate) offers: Option<&'a Offers>,
}

/// By node: the applications there that one member may use. The main one is the empty name.
pub(crate) type Offers = BTreeMap<Name, Vec<String>>;

/// What a node keeps of its earlier views, until it has seen the new one work.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Former {
    pub(crate) dials: Vec<Relay>,
    pub(crate) listens: Vec<Endpoint>,
}

/// Refuses the keys that only a fleet has.
pub(super) fn check_without_owner(file: &NetworkFile) -> Result<(), Fault> {
    for table in file.nodes.values().chain(file.groups.values()) {
        let keys =
            [("public", table.public.as_ref().map(at)), ("dials", table.dials.as_ref().map(at))];
        if let Some((key, Some(offset))) = keys.into_iter().find(|(_, found)| found.is_some()) {
            let cause = format!("`{key}` needs an `owner`; `outernet init` writes such a file");
            return Err(fault(offset, cause));
        }
    }
    Ok(())
}

/// Refuses the keys that an owner makes needless, and `dials` that lead to no `public` node.
pub(super) fn check_with_owner(
    file: &NetworkFile,
    owner: &Spanned<Name>,
    members: &Members,
) -> Result<(), Fault> {
    let needless = |offset, key: &str, why: &str| {
        Err(fault(offset, format!("a file with an `owner` has no {key}, since {why}")))
    };
    const LINKS: &str = "`public` and `dials` make its links";
    if let Some(link) = file.links.first() {
        return needless(at(link), "`links`", LINKS);
    }
    if let Some(tls) = &file.tls {
        return needless(at(&tls.dir), "[tls]", "each node has a key, and every session is sealed");
    }
    let name = owner.get_ref();
    if !file.nodes.contains_key(name.as_str()) {
        return Err(fault(
            at(owner),
            format!("the owner is {name}, but there is no [nodes.{name}]"),
        ));
    }
    if !members.members.contains_key(name) {
        return Err(fault(at(owner), format!("the owner is {name}, which is no member")));
    }
    for name in file.nodes.keys() {
        short_name(name.get_ref()).map_err(|cause| fault(at(name), cause))?;
    }
    let mut publics = HashMap::default();
    for (name, public) in
        file.nodes.iter().filter_map(|(name, it)| Some((name, it.public.as_ref()?)))
    {
        if let Some(other) = publics.insert(public.get_ref(), name.get_ref()) {
            return Err(fault(at(public), format!("{other} has this `public` address too")));
        }
    }
    let nodes = file.nodes.iter().map(|(name, table)| (at(name), table));
    for (offset, table) in nodes.chain(file.groups.iter().map(|(name, table)| (at(name), table))) {
        if let Some(outbound) = &table.outbound {
            return needless(at(outbound), "`outbound`", LINKS);
        }
        if table.single_port.is_some() {
            return needless(offset, "`single_port`", LINKS);
        }
        if let Some(store) = &table.store {
            return needless(at(store), "`store`", "each home has one");
        }
        if table.transit == Some(true) && table.public.is_none() {
            return Err(fault(offset, "in a fleet, only a `public` node carries transit"));
        }
        for relay in table.dials.iter().flat_map(Spanned::get_ref) {
            let name = relay.get_ref();
            if file.nodes.get(name.as_str()).is_none_or(|far| far.public.is_none()) {
                let cause = format!("`dials` names {name}, but no [nodes.{name}] has `public`");
                return Err(fault(at(relay), cause));
            }
        }
    }
    Ok(())
}

/// Drops the table of each node that has no key, and gives an empty one to each member without.
/// Gives the names that were dropped.
pub(super) fn keep_members(file: &mut NetworkFile, members: &Members) -> Vec<Name> {
    let mut absent = Vec::new();
    file.nodes.retain(|name, _| {
        let is_member = members.members.contains_key(name.get_ref().as_str());
        if !is_member {
            absent.extend(Name::parse(name.get_ref().as_bytes()));
        }
        is_member
    });
    for (name, member) in &members.members {
        // Its errors point at its first group.
        let group = member
            .groups
            .iter()
            .find_map(|group| file.groups.get_key_value(&Spanned::new(0..0, group.clone())));
        let span = group.map_or(usize::MAX..usize::MAX, |(group, _)| group.span());
        file.nodes.entry(Spanned::new(span, name.to_string())).or_default();
    }
    absent
}

/// `members`, and a stand-in for each of `names` that has yet to join.
pub(super) fn with_stand_ins(
    members: &Members,
    names: impl IntoIterator<Item = (Name, Vec<Name>)>,
) -> Members {
    let mut all = members.clone();
    for ((name, groups), port) in names.into_iter().zip(members.free_ports()) {
        let stand_in = Member::new(PublicKey::default(), port, groups);
        all.members.entry(name).or_insert(stand_in);
    }
    all
}

/// Everyone that `file` provides for: each node with a table, each that is invited, and a member
/// of each group.
pub(super) fn everyone(file: &NetworkFile, members: &Members) -> Vec<(Name, Vec<Name>)> {
    let invited = members.invitations.values().map(|it| (it.name.clone(), it.groups.clone()));
    let tables = file.nodes.keys().filter_map(|name| Name::parse(name.get_ref().as_bytes()));
    let groups =
        file.groups.keys().map(|group| (group.get_ref().clone(), vec![group.get_ref().clone()]));
    let all = invited.chain(tables.map(|name| (name, Vec::new()))).chain(groups);
    all.filter(|(name, _)| !members.members.contains_key(name)).collect()
}
