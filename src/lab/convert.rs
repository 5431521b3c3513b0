//! A network file for one case of a batch file.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fmt::{Arguments, Write},
    net::Ipv4Addr,
};

use crate::{
    network::Limits,
    protocol::{Name, Port},
    replay::Case,
    routing::{Entry, RouteSource, Subnet, Table},
};

const FIRST_ADDRESS: u32 = 7100;
/// Further ports of one node become terminals, since a network file has a limit on its nodes.
const MOST_NEIGHBOURS: usize = 2000;

/// No text in it needs escaping: names, patterns and addresses have no quote or backslash.
#[derive(Default)]
struct Draft {
    /// What to try, with `{}` for the address of the port beside it.
    examples: Vec<(String, usize, u16)>,
    links: Vec<[(usize, u16); 2]>,
    nodes: Vec<Node>,
}

#[derive(Default)]
struct Node {
    name: String,
    subnet: Option<String>,
    terminals: Vec<u16>,
    routes: Vec<(String, u16)>,
}

pub(crate) fn network_file(case: Case) -> String {
    match case {
        Case::Outernet { table, inputs } => outernet(&table, &inputs),
        Case::Mta { mtas, messages } => mta(&mtas, messages),
        Case::Portal { table, hops, queries } => portal(&table, &hops, &queries),
    }
    .write()
}

/// The proxy, and behind each port a node that takes every name which is routed there.
fn outernet(table: &Table, inputs: &[Port]) -> Draft {
    let routes: Vec<_> = table
        .entries()
        .iter()
        .map(|entry| (entry.pattern.to_string(), entry.port.number()))
        .collect();
    let mut behind = BTreeMap::<u16, Vec<(String, u16)>>::new();
    routes.iter().for_each(|(name, port)| behind.entry(*port).or_default().push((name.clone(), 0)));
    // No name of the format has a hyphen.
    let name = behind.remove(&0).map_or("the-proxy".into(), |own| own[0].0.clone());
    let inputs: Vec<_> = inputs.iter().map(|port| port.number()).collect();
    let leads_on = |entry: u16| {
        routes.iter().find(|(_, port)| ![0, entry].contains(port)).map(|(to, _)| (to, entry))
    };
    let example =
        inputs.first().and_then(|&entry| leads_on(entry)).or_else(|| Some((&routes.first()?.0, 0)));
    let example = example.map(|(to, entry)| {
        (format!("printf 'TO:{to}\\nDATA\\nHELLO\\n.\\nQUIT\\n' | nc -N {{}}"), 0, entry)
    });

    let mut draft = Draft { examples: example.into_iter().collect(), ..Draft::default() };
    let linked: BTreeSet<_> = behind.keys().take(MOST_NEIGHBOURS).copied().collect();
    let others: BTreeSet<_> =
        behind.keys().chain(&inputs).filter(|port| !linked.contains(port)).copied().collect();
    draft.nodes.push(Node {
        name,
        terminals: others.into_iter().collect(),
        routes,
        ..Node::default()
    });
    for (port, routes) in behind.into_iter().take(MOST_NEIGHBOURS) {
        draft.add_neighbour(port, routes[0].0.clone(), routes);
    }
    draft
}

/// Each MTA numbers its ports from 1, in the order of the file's MTAs.
fn mta(mtas: &[(Name, Table)], messages: Vec<(usize, String)>) -> Draft {
    let far = |entry: &Entry| usize::from(entry.port.number()).checked_sub(1);
    let mut neighbours = vec![BTreeSet::new(); mtas.len()];
    for (near, (_, table)) in mtas.iter().enumerate() {
        for far in table.entries().iter().filter_map(far) {
            neighbours[near].insert(far);
            neighbours[far].insert(near);
        }
    }
    let ports: Vec<BTreeMap<usize, u16>> =
        neighbours.into_iter().map(|all| all.into_iter().zip(1..).collect()).collect();
    let mut draft = Draft::default();
    for (near, (name, table)) in mtas.iter().enumerate() {
        let route = |entry: &Entry| {
            (entry.pattern.to_string(), far(entry).map_or(0, |far| ports[near][&far]))
        };
        draft.nodes.push(Node {
            name: name.to_string(),
            routes: table.entries().iter().map(route).collect(),
            ..Node::default()
        });
        draft.links.extend(
            ports[near].range(near..).map(|(&far, &port)| [(near, port), (far, ports[far][&near])]),
        );
    }
    let example =
        |(start, address)| (format!("printf 'VIA:\\nTO:%s\\n' '{address}' | nc -N {{}}"), start, 0);
    Draft { examples: messages.into_iter().map(example).collect(), ..draft }
}

/// The portal, and a node for each next hop, named after it.
fn portal(table: &Table, hops: &[Ipv4Addr], queries: &[Ipv4Addr]) -> Draft {
    let example = |query| (format!("printf 'VIA:\\nTO:{query}\\n' | nc -N {{}}"), 0, 0);
    let portal = Node { name: "PORTAL".into(), ..Node::default() };
    let mut draft = Draft {
        examples: queries.iter().map(example).collect(),
        nodes: vec![portal],
        ..Draft::default()
    };
    let mut ports = BTreeMap::new();
    for Entry { pattern, port, source, .. } in table.entries() {
        if let RouteSource::OwnSubnet(_) = source {
            draft.nodes[0].subnet = Some(pattern.to_string());
            continue;
        }
        // Rows with one next hop share the port of the first.
        let hop = hops[usize::from(port.number()) - 1];
        let port = *ports.entry(hop).or_insert_with(|| {
            match draft.links.len() < MOST_NEIGHBOURS {
                true => {
                    let everything = (Subnet::EVERYTHING.to_string(), 0);
                    draft.add_neighbour(
                        port.number(),
                        format!("hop-{hop}").replace('.', "-"),
                        vec![everything],
                    );
                }
                false => draft.nodes[0].terminals.push(port.number()),
            }
            port.number()
        });
        draft.nodes[0].routes.push((pattern.to_string(), port));
    }
    draft
}

impl Draft {
    /// Of the first node.
    fn add_neighbour(&mut self, port: u16, name: String, routes: Vec<(String, u16)>) {
        self.links.push([(0, port), (self.nodes.len(), 1)]);
        self.nodes.push(Node { name, routes, ..Node::default() });
    }

    /// For each node, the first TCP port from which all its own are free: a round one if there is room.
    fn addresses(&self) -> Vec<u32> {
        let mut ports: Vec<Vec<u32>> = self
            .nodes
            .iter()
            .map(|node| node.terminals.iter().map(|&port| port.into()).chain([0]).collect())
            .collect();
        self.links.iter().flatten().for_each(|&(node, port)| ports[node].push(port.into()));
        let (step, mut taken, mut next) =
            (if self.nodes.len() <= 100 { 100 } else { 1 }, HashSet::new(), FIRST_ADDRESS);
        let place = |ports: &Vec<u32>| {
            while ports.iter().any(|port| taken.contains(&(next + port))) {
                next += step;
            }
            taken.extend(ports.iter().map(|port| next + port));
            next
        };
        ports.iter().map(place).collect()
    }

    fn write(&self) -> String {
        let (addresses, mut text) = (
            self.addresses(),
            String::from("# One case of a batch file. Run it with `outernet up`, and then try:\n"),
        );
        let mut line = |line: Arguments<'_>| writeln!(text, "{line}").expect("a String has room");
        for (example, node, port) in &self.examples {
            line(format_args!(
                "#   {}",
                example
                    .replace("{}", &format!("127.0.0.1 {}", addresses[*node] + u32::from(*port)))
            ));
        }
        line(format_args!("\n# Only the case's own routes count.\nauto_routes = false"));
        if self.nodes.len() > Limits::default().hops {
            line(format_args!("limits.hops = {}", self.nodes.len()));
        }
        line(format_args!("\nlinks = ["));
        for [(a, near), (b, far)] in &self.links {
            line(format_args!(
                "  [\"{}:{near}\", \"{}:{far}\"],",
                self.nodes[*a].name, self.nodes[*b].name
            ));
        }
        line(format_args!("]"));
        for (Node { name, subnet, terminals, routes }, address) in self.nodes.iter().zip(addresses)
        {
            line(format_args!("\n[nodes.{name}]\naddress = \"127.0.0.1:{address}\""));
            subnet.iter().for_each(|subnet| line(format_args!("subnet = \"{subnet}\"")));
            if !terminals.is_empty() {
                line(format_args!("terminals = {terminals:?}"));
            }
            line(format_args!("routes = ["));
            routes
                .iter()
                .for_each(|(to, port)| line(format_args!("  {{ to = \"{to}\", port = {port} }},")));
            line(format_args!("]"));
        }
        text
    }
}
