//! What the step from one plan to the next does to each member.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashSet;
use toml::{Table, Value};

use super::plan::Plan;
use crate::{
    network::{Groups, MOST_UNFOLDED, Members, Relay},
    protocol::Name,
};

/// `names`, with `@GROUP` for each group that is among them whole, unless they are few.
pub(crate) fn listed<'a>(names: impl IntoIterator<Item = &'a Name>, groups: &Groups) -> String {
    const MOST: usize = 100;
    let all: BTreeSet<_> = names.into_iter().collect();
    let (mut rest, mut words) = (all.clone(), Vec::new());
    for (group, members) in groups {
        if members.len() > MOST_UNFOLDED && members.iter().all(|name| all.contains(name)) {
            members.iter().for_each(|name| _ = rest.remove(name));
            words.push(format!("@{group} ({})", members.len()));
        }
    }
    let mut names: Vec<_> = rest.iter().take(MOST).map(ToString::to_string).chain(words).collect();
    if rest.len() > MOST {
        names.push(format!("and {} more", rest.len() - MOST));
    }
    names.join(", ")
}

/// A line for each change, with the members that it is for.
pub(crate) fn describe_changes(old: &Plan, new: &Plan) -> Vec<String> {
    let mut changes = BTreeMap::<String, Vec<&Name>>::new();
    for name in new.members.members.keys() {
        let (before, after) = (settings(old, name), settings(new, name));
        let keys: BTreeSet<_> = before.keys().chain(after.keys()).collect();
        let describe = |key: &String| match (before.get(key), after.get(key)) {
            (None, _) => Some(format!("{key} is added")),
            (_, None) => Some(format!("{key} is removed")),
            (was, is) => (was != is).then(|| format!("{key} changes")),
        };
        let mut own: Vec<_> = keys.into_iter().filter_map(describe).collect();
        if own.is_empty() && old.digest(name) != new.digest(name) {
            own.push("what it knows of other nodes changes".into());
        }
        for change in own {
            changes.entry(change).or_default().push(name);
        }
    }
    let line = |(change, names)| format!("{}: {change}", listed(names, &new.network.groups));
    changes.into_iter().map(line).collect()
}

/// Each setting of `name`, by its dotted key.
fn settings(plan: &Plan, name: &Name) -> Table {
    let mut settings = Table::new();
    for (key, value) in plan.settings_for(name).into_iter().chain(plan.table_of(name)) {
        match value {
            Value::Table(entries) if key != "app" => {
                settings.extend(
                    entries.into_iter().map(|(entry, value)| (format!("{key}.{entry}"), value)),
                );
            }
            value => _ = settings.insert(key, value),
        }
    }
    settings
}

/// Why the step from `old` to `new` needs force, if it does.
pub(crate) fn check_stranding(old: &Plan, new: &Plan, members: &Members) -> Result<(), String> {
    let stranded = stranded(old, new, members);
    if stranded.is_empty() {
        return Ok(());
    }
    let mut groups = stranded.iter().flat_map(|name| &new.members.members[*name].groups);
    let advice = match groups.find(|group| !new.applied.rehearsal.groups.contains_key(*group)) {
        Some(group) => {
            format!("It was invited into [groups.{group}], which the file no longer has.")
        }
        None => {
            "Add or move one relay at a time, and take an old one away when every node has that."
                .into()
        }
    };
    Err(format!(
        "this would strand {}, by taking away every relay that it knows, or its path to {}\n\
         {advice} Or give --force.",
        listed(stranded, &old.network.groups),
        old.owner
    ))
}

/// The members that `new` would cut off: it gives them no path to the owner, or takes away every
/// relay that they are known to dial, as `members` has that.
pub(super) fn stranded<'a>(old: &Plan, new: &'a Plan, members: &Members) -> Vec<&'a Name> {
    let (before, after) = (old.network.joined_to_owner(), new.network.joined_to_owner());
    let leads_to_owner = |plan: &Plan, joined: &HashSet<&Name>, known: &Relay| {
        joined.contains(&known.name) && plan.applied.relays().any(|relay| relay == *known)
    };
    let is_stranded = |name: &&Name| {
        let knows = members.members.get(*name).map_or(&[][..], |member| &member.knows);
        let loses_relays = knows.iter().any(|known| leads_to_owner(old, &before, known))
            && !knows.iter().any(|known| leads_to_owner(new, &after, known));
        before.contains(name) && (!after.contains(name) || loses_relays)
    };
    new.others().filter(is_stranded).collect()
}
