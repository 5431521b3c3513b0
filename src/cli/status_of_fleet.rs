//! `outernet status` for a fleet: one line for each node, with those in trouble first.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    client::NodeStatus,
    fleet::listed,
    protocol::{FarSummary, Name, QueueSummary, Report, SealSummary},
    text::{counted, some_of},
};

/// If more of a group's members are in one state, they share a line.
const MOST_LINES: usize = 32;

/// In the order in which they are shown.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Down,
    Ailing,
    Up,
}

struct Line<'a> {
    name: &'a Name,
    state: State,
    text: String,
}

/// `own` is the report of the node that has asked.
pub(super) fn in_words(own: &Report, nodes: &[NodeStatus]) -> String {
    let down: BTreeSet<_> =
        nodes.iter().filter(|node| node.found.is_err()).map(|node| &node.name).collect();
    let mut sets = BTreeMap::<_, Vec<_>>::new();
    for line in nodes.iter().map(|node| line(own, node, &down)) {
        let group = own.groups.iter().find(|(_, members)| members.binary_search(line.name).is_ok());
        sets.entry((line.state, group.map(|(group, _)| group))).or_default().push(line);
    }
    let mut rows = Vec::new();
    for ((state, group), lines) in &sets {
        let word = if *state == State::Down { "down" } else { "up" };
        let Some(group) = group.filter(|_| lines.len() > MOST_LINES) else {
            rows.extend(lines.iter().map(|line| (line.name.to_string(), word, line.text.clone())));
            continue;
        };
        let mut text = format!("{} of {} members", lines.len(), own.groups[group].len());
        if *state != State::Up {
            let names = some_of(lines.iter().map(|line| line.name));
            text += &format!(": {names}; at {}: {}", lines[0].name, lines[0].text);
        }
        rows.push((format!("@{group}"), word, text));
    }
    let width = rows.iter().map(|(name, ..)| name.len()).max().unwrap_or(0);
    let mut text = String::new();
    for (name, word, rest) in rows {
        text += &format!("{name:width$}  {word:4}  {rest}\n");
    }
    let behind: Vec<_> =
        down.iter().copied().filter(|name| own.behind.contains_key(*name)).collect();
    if !behind.is_empty() {
        text += &format!("down, and yet to apply a change: {}\n", listed(behind, &own.groups));
    }
    if !own.invited.is_empty() {
        text += &format!("invited, and yet to join: {}\n", listed(&own.invited, &own.groups));
    }
    text + &format!("from {}: {} of {} down\n", own.name, down.len(), counted(nodes.len(), "node"))
}

fn line<'a>(own: &Report, node: &'a NodeStatus, down: &BTreeSet<&Name>) -> Line<'a> {
    let name = &node.name;
    let reached = match &node.found {
        Ok(reached) => reached,
        Err(why) => {
            let view = own.behind.get(name).map(|behind| format!("; {behind}")).unwrap_or_default();
            return Line { name, state: State::Down, text: format!("{why}{view}") };
        }
    };
    let mut troubles = Vec::new();
    let mut text = format!("{:7.1} ms", reached.time.as_secs_f64() * 1e3);
    if let Some(report) = &reached.report {
        text += &format!("  {}", report.version);
        troubles.extend(report.alarms.iter().chain(&report.warnings).cloned());
        // A neighbour that is down has a line of its own.
        let links = report.links.iter().filter(|link| !down.contains(&link.neighbour));
        let outages: Vec<_> =
            links.filter_map(|link| Some((&link.neighbour, link.outage()?))).collect();
        match outages[..] {
            [] => {}
            [(neighbour, why)] => troubles.push(format!("its link to {neighbour} is down: {why}")),
            _ => troubles.push(format!(
                "its links to {} are down",
                some_of(outages.iter().map(|(name, _)| name))
            )),
        }
        let QueueSummary { waiting, undeliverable, far, .. } = report.queue.unwrap_or_default();
        if waiting > 0 {
            text += &format!("  {waiting} queued");
        }
        let FarSummary { carried, confirmed, answers } = far.unwrap_or_default();
        if carried > 0 {
            text += &format!(", {carried} of them with a relay");
        }
        if confirmed > 0 {
            text += &format!("  {confirmed} confirmed");
        }
        if answers > 0 {
            text += &format!("  {}", counted(answers as usize, "answer"));
        }
        if undeliverable > 0 {
            troubles
                .push(format!("{undeliverable} undeliverable, which `outernet queue` lists there"));
        }
        let SealSummary { waiting, moves, .. } = report.seals.unwrap_or_default();
        if moves > 0 {
            text += &format!("  {} of seals", counted(moves as usize, "move"));
        }
        if waiting > 0 {
            troubles.push(format!("{} waiting for a path", counted(waiting as usize, "seal")));
        }
    }
    troubles.extend(own.behind.get(name).filter(|why| !troubles.contains(why)).cloned());
    if troubles.is_empty() {
        return Line { name, state: State::Up, text };
    }
    Line { name, state: State::Ailing, text: format!("{text}  {}", troubles.join("; ")) }
}
