//! What `up` prints once it listens.

use std::{fmt::Write, net::Ipv4Addr, sync::Arc};

use crate::{
    Daemon, Network,
    engine::walk,
    network::{Dials, Listen, NodeSpec, PeerSpec, Role, SOCKET},
    protocol::{Origin, Port, With},
    routing::Destination,
};

/// Where each port listens, and something to try.
pub(super) fn banner(daemon: &Daemon, running: &[Arc<NodeSpec>]) -> String {
    let width = running.iter().map(|node| node.name.as_str().len()).max().unwrap_or(0);
    let mut text = String::new();
    for node in running {
        // A relay has a port for every member.
        for (port, details) in node.ports.iter().filter(|(_, port)| port.listen != Listen::Public) {
            let name = if port.is_local() { node.name.as_str() } else { "" };
            let listen = match details.listen.endpoint() {
                Some(listen) => listen.with_addresses(&daemon.bound(listen)),
                None => details.listen.to_string(),
            };
            let fault = node
                .faults
                .get(port)
                .map(|fault| format!(", with a fault: {fault}"))
                .unwrap_or_default();
            let (port, role) = (port.number(), role(node, &details.role));
            writeln!(text, "{name:width$}  port {port:<3} {listen:21} {role}{fault}")
                .expect("a String has room");
        }
        if let Some(fleet) = &daemon.network().fleet {
            text += &format!("{:width$}  socket   {}\n", "", fleet.home.join(SOCKET).display());
        }
        if let Some(public) = &node.public {
            text +=
                &format!("{:width$}  public   {}, on {}\n", "", public.address, public.listens[0]);
        }
        for (name, app) in &node.apps {
            text += &format!("{:width$}  {}/{name}: {app}\n", "", node.name);
        }
        if let Some(folder) = &node.store {
            text += &format!("{:width$}  store    {}\n", "", folder.display());
        }
        for forward in &node.forwards {
            let listen = forward.listen.with_addresses(&daemon.bound(&forward.listen));
            text += &format!("{:width$}  forward  {listen:21} to {}\n", "", forward.to);
        }
    }
    if let Some(fleet) = &daemon.network().fleet {
        text += &match running.iter().any(|node| node.name == fleet.owner) {
            true => "\nNext: `outernet invite NAME` adds a machine, and `outernet status` shows the fleet.\n".into(),
            false => format!("\nAfter a restart, `outernet up` runs this node. `outernet status` at {} shows it.\n", fleet.owner),
        };
    } else if let Some(first) = running.first()
        && let Some((port, destination)) = example_session(daemon.network(), first)
        && let Some(listen) = first.ports[&port].listen.endpoint()
    {
        let netcat = listen.netcat().replacen("nc", "nc -N", 1);
        text +=
            &format!("\nTry: printf 'TO:{destination}\\nDATA\\nHELLO\\n.\\nQUIT\\n' | {netcat}\n");
        text += "With ncat or BusyBox's nc, leave out -N.\n";
    }
    text
}

fn role(node: &NodeSpec, role: &Role) -> String {
    match role {
        Role::Application => match &node.app {
            Some(app) => format!("application: {app}"),
            None => "no main application".into(),
        },
        Role::Terminal => "terminal".into(),
        Role::Link(PeerSpec { address, capabilities, neighbour, dials, .. }) => {
            let kind = if capabilities.is_plain() { "plain link" } else { "link" };
            match neighbour {
                Some(far) if *dials == Dials::FarEnd => {
                    format!("{kind} to {}:{}, which dials in", far.node, far.port)
                }
                Some(far) => format!("{kind} to {}:{} at {address}", far.node, far.port),
                None => format!("{kind} to {address}"),
            }
        }
    }
}

/// A port of `node` to type into, and the farthest node that takes a message from there.
fn example_session<'a>(network: &'a Network, node: &'a NodeSpec) -> Option<(Port, &'a str)> {
    const MOST_TRIED: usize = 64;
    let is_open_terminal = |port: &Port| {
        node.ports[port].role == Role::Terminal && node.admits(*port, Ipv4Addr::LOCALHOST.into())
    };
    // Of equals the last wins, so the terminal is preferred.
    let ports = [Some(Port::LOCAL), node.ports.keys().copied().rfind(is_open_terminal)];
    let start = network.position(node.name.as_str()).ok()?;
    let mut sessions = Vec::new();
    for far in network.nodes.iter().take(MOST_TRIED).chain([&network.nodes[start]]) {
        let name = far.name.as_str();
        let reply = walk(network, start, Some(Destination::Name(name)));
        let Some(last) = reply.path.last().filter(|last| last.port == Some(Port::LOCAL)) else {
            continue;
        };
        let terms = network.node(last.node()).ok()?.terms(None).ok()?;
        for port in ports.into_iter().flatten() {
            let origin = Some(Origin { node: node.name.clone(), port });
            if terms.check(&With { origin, ..With::default() }).is_ok() {
                sessions.push((reply.path.len(), port, name));
            }
        }
    }
    let (_, port, name) = sessions.into_iter().max_by_key(|(hops, ..)| *hops)?;
    Some((port, name))
}
