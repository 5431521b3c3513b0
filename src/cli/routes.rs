//! `outernet routes`: the routing tables of a network file.

use std::{path::PathBuf, slice};

use super::{Failure, output};
use crate::{
    Network,
    network::NodeSpec,
    routing::{Entry, RouteSource},
};

#[derive(clap::Args)]
pub(super) struct Routes {
    /// A network file
    file: PathBuf,
    /// Print only this node's table
    node: Option<String>,
}

impl Routes {
    pub(super) fn run(self) -> Result<(), Failure> {
        let network = Network::load(&self.file)?;
        let nodes = match &self.node {
            Some(name) => slice::from_ref(network.node(name)?),
            None => &network.nodes,
        };

        for (index, node) in nodes.iter().enumerate() {
            let gap = if index == 0 { "" } else { "\n" };
            output::result(format!("{gap}{}\n{}", node.name, table(&network, node)))?;
        }
        Ok(())
    }
}

fn table(network: &Network, node: &NodeSpec) -> String {
    let row = |entry: &Entry| {
        let (ports, next): (Vec<_>, Vec<_>) =
            entry.ports().map(|port| (port.to_string(), node.describe_port(port))).unzip();
        [
            entry.pattern.to_string(),
            ports.join(", "),
            next.join(", "),
            network.describe(entry.source),
        ]
    };
    let mut rows = vec![["destination", "port", "leads to", "from"].map(String::from)];
    rows.extend(node.table.entries().iter().chain(&node.table.automatic_entries()).map(row));
    let line = |offset| network.describe(RouteSource::Written(offset));
    rows.extend(node.apps.iter().map(|(name, app)| {
        [format!("{}/{name}", node.name), "0".into(), app.to_string(), line(app.at)]
    }));
    // A wider cell runs over, rather than pushing every row apart.
    let width = |column: usize| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(60)
    };
    let [a, b, c] = [0, 1, 2].map(width);
    rows.iter()
        .map(|[to, port, next, source]| format!("  {to:a$}  {port:>b$}  {next:c$}  {source}\n"))
        .collect()
}
