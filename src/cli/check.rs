//! `outernet check`: what is wrong with a network file, found without a socket.

use std::path::PathBuf;

use super::{Failure, output};
use crate::{
    Network,
    engine::{Verdict, walk},
    network::{Severity, check},
    routing::Destination,
    text::counted,
};

#[derive(clap::Args)]
pub(super) struct Check {
    /// A network file
    file: PathBuf,
    /// Also print the verdict for each node and destination
    #[arg(long)]
    all: bool,
}

impl Check {
    pub(super) fn run(self) -> Result<(), Failure> {
        let network = Network::load(&self.file)?;
        let report = check(&network);
        for (start, node) in network.nodes.iter().enumerate().filter(|_| self.all) {
            let verdict = |to: &String| {
                format!(
                    "{} -> {to}: {}\n",
                    node.name,
                    Verdict(&walk(&network, start, Destination::parse(to)))
                )
            };
            output::result(report.destinations.iter().map(verdict).collect::<String>())?;
        }
        let file = network.source.name();
        let mut text = String::new();
        for finding in &report.findings {
            let line = finding.line.map(|line| format!(":{line}")).unwrap_or_default();
            text += &format!("{file}{line}: {}: {}\n", finding.severity, finding.message);
        }
        let errors =
            report.findings.iter().filter(|finding| finding.severity == Severity::Error).count();
        text += &format!(
            "{file}: followed {} from {}: {}, {}\n",
            counted(report.destinations.len(), "destination"),
            counted(network.nodes.len(), "node"),
            counted(errors, "error"),
            counted(report.findings.len() - errors, "warning"),
        );
        output::result(text)?;
        if errors == 0 { Ok(()) } else { Err(Failure::Reported) }
    }
}
