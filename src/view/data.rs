//! What the live map shows, as JSON.

use std::{
    collections::{BTreeMap, HashMap},
    time::SystemTime,
};

use serde_json::{Value, json};

use super::outlook::Outlook;
use crate::{
    client::NodeStatus,
    engine::{Mesh, Verdict},
    network::{Dials, Network, NodeSpec, Role, ShownRoute},
    protocol::{Hop, Port},
    routing::{Destination, Entry, Pattern, split_application, why_malformed},
    telemetry::{PortMetrics, Snapshot, Telemetry},
};

const MOST_SESSIONS: usize = 100;
const MOST_ROUTES: usize = 2000;

/// Every node with its ports and counters, open sessions, and recent events.
pub(super) fn state(telemetry: &Telemetry, snapshot: &Snapshot) -> Value {
    let queues = telemetry.queues();
    let network = &*snapshot.network;
    let node = |position: usize| {
        let node = &*network.nodes[position];
        let metrics = |port| snapshot.metrics.get(&(node.name.clone(), port)).map(|it| &**it);
        // The links to a folded group are shown as that to its first member.
        let mut bundles = BTreeMap::<Port, Vec<&PortMetrics>>::new();
        let mut first_ports = HashMap::new();
        for &number in
            node.ports.keys().filter(|&&port| !node.peer(port).is_some_and(|link| link.is_standby))
        {
            let far = network.member(position).link(number).map(|link| link.far);
            let shown = match far.filter(|&far| network.fold_of(far).is_some()) {
                Some(far) => *first_ports.entry(network.shown_for(far)).or_insert_with(|| {
                    let mut back = network.member(network.shown_for(far)).links.iter();
                    back.find(|link| link.far == position).map_or(number, |link| link.far_port)
                }),
                None => number,
            };
            bundles.entry(shown).or_default().extend(metrics(number));
        }
        let ports: Vec<_> =
            bundles.iter().map(|(&number, metrics)| port(network, node, number, metrics)).collect();
        let apps = node
            .apps
            .iter()
            .map(|(name, app)| json!({ "name": name.as_str(), "does": app.to_string() }));
        json!({
            "name": network.label(position),
            "here": metrics(Port::LOCAL).is_some(),
            "queue": queues.get(&node.name).map(|queue| queue.to_json()),
            "ports": ports,
            "apps": apps.collect::<Vec<_>>(),
        })
    };
    let (open, sessions) = telemetry.sessions(MOST_SESSIONS);
    let sessions = sessions.iter().map(|session| {
        json!({
            "node": session.node.as_str(),
            "in": session.arrived_on.number(),
            "out": session.port.number(),
            "destination": session.destination,
            "since": time(session.since),
            "sealed": session.is_sealed,
            "mode": session.mode.word(),
            "origin": session.origin.as_ref().map(ToString::to_string),
        })
    });
    let events = telemetry.events().into_iter().rev().map(|event| {
        json!({
            "time": time(event.time),
            "node": event.node.as_str(),
            "port": event.port.number(),
            "warning": event.is_warning,
            "text": event.text,
        })
    });
    json!({
        "version": time(snapshot.since),
        "nodes": network.shown_nodes().map(node).collect::<Vec<_>>(),
        "open_sessions": open,
        "sessions": sessions.collect::<Vec<_>>(),
        "events": events.collect::<Vec<_>>(),
    })
}

/// What the nodes of other processes have last said.
pub(super) fn status(snapshot: &Snapshot, others: &[NodeStatus]) -> Value {
    let nodes: Vec<_> = others.iter().map(|node| node.to_json(snapshot.network.digest())).collect();
    json!({ "nodes": nodes })
}

fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

/// The name of a node as the map shows it.
fn label(network: &Network, name: &str) -> String {
    network.labelled(name).map_or_else(|| name.into(), |node| network.label(node))
}

/// `metrics` are those of each port that this one stands for, if the node runs here.
fn port(network: &Network, node: &NodeSpec, port: Port, metrics: &[&PortMetrics]) -> Value {
    let details = &node.ports[&port];
    let kind = match details.role {
        Role::Application => "application",
        Role::Terminal => "terminal",
        Role::Link(_) => "link",
    };
    let total =
        |count: fn(&PortMetrics) -> u64| metrics.iter().map(|port| count(port)).sum::<u64>();
    let counters = (!metrics.is_empty()).then(|| {
        json!({
            "messages_in": total(PortMetrics::bodies_received),
            "messages_out": total(|port| port.confirmed.get()),
            "refusals": total(PortMetrics::refusals),
            "bytes_in": total(|port| port.bytes_received.get()),
            "bytes_out": total(|port| port.bytes_sent.get()),
            "sessions": metrics.iter().map(|port| port.sessions.get()).sum::<i64>(),
            "streams": metrics.iter().map(|port| port.streams.get()).sum::<i64>(),
        })
    });
    let mut failures = metrics.iter().filter_map(|port| port.failure());
    let failure = failures.next().map(|first| match metrics.len() {
        1 => first,
        links => format!("{} of {links} links are down", 1 + failures.count()),
    });
    let leads_to = node
        .neighbour(port)
        .map_or_else(|| node.leads_to(port), |far| label(network, far.node.as_str()));
    json!({
        "port": port.number(),
        "kind": kind,
        "listen": details.listen.to_string(),
        "leads_to": leads_to,
        "failure": failure,
        "fault": node.faults.get(&port).map(ToString::to_string),
        "counters": counters,
    })
}

pub(super) fn routes(snapshot: &Snapshot, node: &NodeSpec) -> Value {
    let all = snapshot.network.shown_routes(node);
    let shown = |ShownRoute { to, entry, is_to_each }: &ShownRoute| {
        let mut route = route(snapshot, node, entry, entry.port);
        route["to"] = to.as_str().into();
        if *is_to_each {
            route["ports"] = json!([{ "port": entry.port.number(), "label": "each member" }]);
        }
        route
    };
    let routes: Vec<_> = all.iter().take(MOST_ROUTES).map(shown).collect();
    json!({ "node": node.name.as_str(), "total": all.len(), "routes": routes })
}

/// `entry`, with `port` as the one that is taken.
fn route(snapshot: &Snapshot, node: &NodeSpec, entry: &Entry, port: Port) -> Value {
    let mut route = json!({
        "to": entry.pattern.to_string(),
        "port": port.number(),
        "leads_to": node.leads_to(port),
        "origin": snapshot.network.describe(entry.source),
    });
    // Only where `port` and `leads_to` do not say it all.
    if !entry.fallbacks.is_empty()
        || node.peer(entry.port).is_some_and(|peer| peer.dials != Dials::Both)
    {
        let choice =
            |port: Port| json!({ "port": port.number(), "label": node.describe_port(port) });
        route["ports"] = entry.ports().map(choice).collect();
    }
    if port != entry.port {
        route["detour"] = true.into();
    }
    route
}

/// Where `to` would go now from node `start`, and the route that wins at each hop.
pub(super) fn path(snapshot: &Snapshot, others: &[NodeStatus], start: usize, to: &str) -> Value {
    let outlook = Outlook::of(snapshot, others);
    let mut reply = snapshot.network.ask_application(start, to, None, outlook.walk(start, to));
    if let Some(why) = why_malformed(to) {
        reply = reply.because(why);
    }
    let winner = |hop: &Hop| {
        let (node, destination) =
            (snapshot.network.node(hop.node()).ok()?, Destination::parse_in_network(to)?);
        let automatic = || {
            let (port, source) = node.table.lookup(destination)?;
            Some(Entry::new(Pattern::parse(split_application(to).0).ok()?, port, source))
        };
        let entry = node.table.entry_for(destination).cloned().or_else(automatic)?;
        Some(route(snapshot, node, &entry, hop.port?))
    };
    let hops = reply
        .path()
        .iter()
        .map(|hop| json!({ "node": label(&snapshot.network, hop.node()), "route": winner(hop) }));
    let mut path = json!({
        "hops": hops.collect::<Vec<_>>(),
        "arrives": reply.code().is_accepted(),
        "verdict": Verdict(&reply).to_string(),
    });
    let unseen = outlook.unseen(&reply);
    if !unseen.is_empty() {
        path["unseen"] = unseen.into();
    }
    path
}
