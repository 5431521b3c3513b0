//! `outernet certs`: the authority, and a certificate for each node that has none.

use std::{collections::BTreeSet, path::PathBuf};

use super::{Failure, load_and_warn, output};
use crate::{
    FileError,
    identity::{Credentials, Folder, unix_now},
};

#[derive(clap::Args)]
pub(super) struct Certs {
    /// A network file with a `[tls]` table
    file: PathBuf,
    /// How long new node certificates last
    #[arg(long, default_value_t = 730, value_parser = clap::value_parser!(u32).range(1..=7000))]
    days: u32,
}

impl Certs {
    pub(super) fn run(self) -> Result<(), Failure> {
        let network = load_and_warn(&self.file)?;
        let no_tls = || {
            FileError::whole_file(
                network.source.name(),
                "has no [tls] table; add one, with dir = \"certs\"",
            )
        };
        let folder = Folder(network.certificates.clone().ok_or_else(no_tls)?);
        let nodes: Vec<_> = network.nodes.iter().map(|node| &node.name).collect();
        let made = folder.complete(&nodes, self.days)?;
        output::result(
            made.iter().map(|path| format!("made {}\n", path.display())).collect::<String>(),
        )?;
        if made.is_empty() {
            output::result("every node has a certificate already\n")?;
        }
        let mut expiring = BTreeSet::new();
        // A key that is not here has gone to its own host.
        for node in nodes.into_iter().filter(|node| folder.key(node).exists()) {
            let credentials = Credentials::load(&folder, node)?;
            expiring.extend(
                credentials.certified().into_iter().flat_map(|own| own.warnings(unix_now())),
            );
            if let Some(flaw) = credentials.flaw() {
                output::note(format_args!(
                    "warning: {node} will be refused: {flaw}; remove {node}.crt to get a new one"
                ));
            }
        }
        expiring.iter().for_each(|warning| output::note(format_args!("warning: {warning}")));
        Ok(())
    }
}
