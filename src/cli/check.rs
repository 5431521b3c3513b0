//! `outernet check`: what is wrong with a network file or its certificates, found without a socket.

use std::path::PathBuf;

use super::{Failure, home_option::HomeOption, output};
use crate::{
    Network,
    engine::{Verdict, walk},
    identity::audit,
    network::{Members, Severity, check},
    routing::Destination,
    text::counted,
};

#[derive(clap::Args)]
pub(super) struct Check {
    /// A network file [default: the owner's, or else the view of the home's node]
    file: Option<PathBuf>,
    #[command(flatten)]
    home: HomeOption,
    /// Also print the verdict for each node and destination
    #[arg(long)]
    all: bool,
    /// Check only this node's certificate and key, which must be here; may be repeated
    #[arg(long = "node", value_name = "NAME")]
    nodes: Vec<String>,
}

impl Check {
    fn load(&self) -> Result<Network, Failure> {
        let network = match &self.file {
            Some(file) => Network::load(file)?,
            None => {
                let home = self.home.instead_of_file()?;
                if !home.membership()?.is_owner() {
                    return Ok(home.network()?);
                }
                Network::load(home.network_file())?
            }
        };
        if let Some(fleet) = &network.fleet {
            Network::rehearse(network.source.clone(), &fleet.home, &Members::load(&fleet.home)?)?;
        }
        Ok(network)
    }

    pub(super) fn run(self) -> Result<(), Failure> {
        let network = self.load()?;
        let only = self.nodes.iter().map(|name| network.node(name).map(|node| &node.name));
        let only = only.collect::<Result<Vec<_>, _>>()?;
        let report = check(&network);
        let applications = network
            .shown_nodes()
            .map(|node| &network.nodes[node])
            .flat_map(|node| node.apps.keys().map(|app| format!("{}/{app}", node.name)));
        let is_shown =
            |to: &&String| network.labelled(to).is_none_or(|node| network.shown_for(node) == node);
        let destinations: Vec<_> =
            report.destinations.iter().filter(is_shown).cloned().chain(applications).collect();
        for start in network.shown_nodes().filter(|_| self.all) {
            let node = &network.nodes[start];
            let verdict = |to: &String| {
                let routed = walk(&network, start, Destination::parse_in_network(to));
                let reply = network.ask_application(start, to, None, routed);
                format!("{} -> {to}: {}\n", node.name, Verdict(&reply))
            };
            output::result(destinations.iter().map(verdict).collect::<String>())?;
        }
        let file = network.source.name();
        let of_routes =
            report.findings.into_iter().map(|found| (found.severity, found.line, found.message));
        let of_certificates =
            audit(&network, &only).into_iter().map(|(severity, message)| (severity, None, message));
        let mut findings: Vec<_> = of_routes.chain(of_certificates).collect();
        findings.sort_by_key(|(severity, ..)| *severity);
        let mut text = String::new();
        for (severity, line, message) in &findings {
            let line = line.map(|line| format!(":{line}")).unwrap_or_default();
            text += &format!("{file}{line}: {severity}: {message}\n");
        }
        let count = |wanted| findings.iter().filter(|(severity, ..)| *severity == wanted).count();
        let errors = count(Severity::Error);
        text += &format!(
            "{file}: followed {} from {}: {}, {}\n",
            counted(report.destinations.len(), "destination"),
            counted(network.nodes.len(), "node"),
            counted(errors, "error"),
            counted(count(Severity::Warning), "warning"),
        );
        output::result(text)?;
        if errors == 0 { Ok(()) } else { Err(Failure::Reported) }
    }
}
