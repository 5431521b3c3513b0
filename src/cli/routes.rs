//! `outernet routes`: the routing tables of a network file.

use std::path::PathBuf;

use super::{Failure, home_option::HomeOption, output};
use crate::{
    Network,
    network::{NodeSpec, ShownRoute},
    routing::RouteSource,
};

#[derive(clap::Args)]
pub(super) struct Routes {
    /// A network file [default: what the home's node runs]
    file: Option<PathBuf>,
    #[command(flatten)]
    home: HomeOption,
    /// Print only this node's table
    node: Option<String>,
    /// The same as NODE
    #[arg(long = "node", value_name = "NAME", conflicts_with = "node")]
    node_flag: Option<String>,
}

impl Routes {
    pub(super) fn run(self) -> Result<(), Failure> {
        let network = self.home.network_or(self.file.as_ref())?;
        let nodes: Vec<_> = match self.node.as_ref().or(self.node_flag.as_ref()) {
            Some(name) => vec![(network.position(name)?, name.clone())],
            None => network.shown_nodes().map(|node| (node, network.label(node))).collect(),
        };
        for (index, (node, label)) in nodes.iter().enumerate() {
            let gap = if index == 0 { "" } else { "\n" };
            output::result(format!("{gap}{label}\n{}", table(&network, &network.nodes[*node])))?;
        }
        Ok(())
    }
}

fn table(network: &Network, node: &NodeSpec) -> String {
    let row = |ShownRoute { to, entry, is_to_each }| {
        let (ports, next): (Vec<_>, Vec<_>) = match is_to_each {
            true => (vec![format!("{}…", entry.port)], vec!["each member".into()]),
            false => entry.ports().map(|port| (port.to_string(), node.describe_port(port))).unzip(),
        };
        [to, ports.join(", "), next.join(", "), network.describe(entry.source)]
    };
    let mut rows = vec![["destination", "port", "leads to", "from"].map(String::from)];
    rows.extend(network.shown_routes(node).into_iter().map(row));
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
