//! Finds nodes on one machine that have the same store, which only one of them can open.

use std::path::{Path, PathBuf};

use foldhash::HashMap;

use super::Severity;
use crate::{
    network::{listeners::Machine, model::Network, spec::NodeSpec},
    text::printable,
};

/// Each finding, with where it stands in the file.
pub(super) fn findings(network: &Network) -> Vec<(Severity, usize, String)> {
    let (mut owners, mut findings) = (HashMap::default(), Vec::new());
    for site in &network.stores {
        let node = &network.nodes[site.node];
        let Some(folder) = &node.store else { continue };
        let owner = *owners.entry((&site.machine, resolved(folder))).or_insert(node);
        if owner.name == node.name {
            continue;
        }
        let may_be_apart = site.machine == Machine::Loopback
            && (has_distant_neighbour(owner) || has_distant_neighbour(node));
        let (severity, unless) = match may_be_apart {
            true => (Severity::Warning, ", unless they run on different machines"),
            false => (Severity::Error, ""),
        };
        let message = format!(
            "shared store: {} and {} both have {}, so only one of them can start{unless}; give \
             each a folder of its own",
            owner.name,
            node.name,
            printable(folder.as_os_str().as_encoded_bytes(), 400)
        );
        findings.push((severity, site.at, message));
    }
    findings
}

/// A device that dials another machine may have a loopback address just for its own clients.
fn has_distant_neighbour(node: &NodeSpec) -> bool {
    let mut peers = node.ports.keys().filter_map(|&port| node.peer(port));
    peers.any(|peer| peer.neighbour.is_some() && !peer.address.host.is_loopback())
}

/// `folder` without `..` and symbolic links, as far as it exists here.
fn resolved(folder: &Path) -> PathBuf {
    for start in folder.ancestors() {
        if let (Ok(real), Ok(rest)) = (start.canonicalize(), folder.strip_prefix(start)) {
            return real.join(rest);
        }
    }
    folder.into()
}
