//! What the live map shows, as JSON.

use std::time::SystemTime;

use serde_json::{Value, json};

use super::outlook::Outlook;
use crate::{
    client::NodeStatus,
    engine::Verdict,
    network::{Dials, NodeSpec, Role},
    protocol::{Hop, Port},
    routing::{Destination, Entry, Pattern, split_application, why_malformed},
    telemetry::{PortMetrics, Snapshot, Telemetry},
};

const MOST_SESSIONS: usize = 100;
const MOST_ROUTES: usize = 2000;

/// Every node with its ports and counters, open sessions, and recent events.
pub(super) fn state(telemetry: &Telemetry, snapshot: &Snapshot) -> Value {
    let queues = telemetry.queues();
    let node = |node: &NodeSpec| {
        let metrics = |port| snapshot.metrics.get(&(node.name.clone(), port));
        let ports: Vec<_> = node
            .ports
            .keys()
            .map(|&number| port(node, number, metrics(number).map(|metrics| &**metrics)))
            .collect();
        let apps = node
            .apps
            .iter()
            .map(|(name, app)| json!({ "name": name.as_str(), "does": app.to_string() }));
        json!({
            "name": node.name.as_str(),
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
        "nodes": snapshot.network.nodes.iter().map(|spec| node(spec)).collect::<Vec<_>>(),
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

fn port(node: &NodeSpec, port: Port, metrics: Option<&PortMetrics>) -> Value {
    let details = &node.ports[&port];
    let kind = match details.role {
        Role::Application => "application",
        Role::Terminal => "terminal",
        Role::Link(_) => "link",
    };
    let counters = metrics.map(|metrics| {
        json!({
            "messages_in": metrics.bodies_received(),
            "messages_out": metrics.confirmed.get(),
            "refusals": metrics.refusals(),
            "bytes_in": metrics.bytes_received.get(),
            "bytes_out": metrics.bytes_sent.get(),
            "sessions": metrics.sessions.get(),
            "streams": metrics.streams.get(),
        })
    });
    json!({
        "port": port.number(),
        "kind": kind,
        "listen": details.listen.to_string(),
        "leads_to": node.leads_to(port),
        "failure": metrics.and_then(PortMetrics::failure),
        "fault": node.faults.get(&port).map(ToString::to_string),
        "counters": counters,
    })
}

pub(super) fn routes(snapshot: &Snapshot, node: &NodeSpec) -> Value {
    let automatic = node.table.automatic_entries();
    let entries = node.table.entries().iter().chain(&automatic);
    let routes: Vec<_> = entries
        .clone()
        .take(MOST_ROUTES)
        .map(|entry| route(snapshot, node, entry, entry.port))
        .collect();
    json!({ "node": node.name.as_str(), "total": entries.count(), "routes": routes })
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
    let hops = reply.path().iter().map(|hop| json!({ "node": hop.node(), "route": winner(hop) }));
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
