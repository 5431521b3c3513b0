//! What `check` finds in the folder that `[tls]` names.
//!
//! A machine often holds only its own node's key. So a fault is an error only for a node that is
//! meant to run here: one that was asked for by name, or whose key this user can read.

use std::{fs::File, path::Path};

use super::{
    certificates::{Folder, shown},
    expiry::unix_now,
    own::Identity,
    trust::Authorities,
};
use crate::{
    network::{Network, NodeSpec, Severity},
    protocol::Name,
    text::some_of,
};

impl Folder {
    /// Where `node` finds its certificates. `None` if it has no TLS link.
    pub(crate) fn of(network: &Network, node: &NodeSpec) -> Option<Self> {
        let has_neighbour = node.ports.keys().any(|&port| node.neighbour(port).is_some());
        network.certificates.clone().filter(|_| has_neighbour).map(Self)
    }
}

/// The findings for the nodes in `only`, or for all if that is empty.
pub(crate) fn audit(network: &Network, only: &[&Name]) -> Vec<(Severity, String)> {
    let chosen = network.nodes.iter().filter(|node| only.is_empty() || only.contains(&&node.name));
    let (folders, nodes): (Vec<_>, Vec<_>) =
        chosen.filter_map(|node| Some((Folder::of(network, node)?, &node.name))).unzip();
    let Some(folder) = folders.first() else { return Vec::new() };
    let runs_here = |node: &Name| !only.is_empty() || is_readable(&folder.key(node));
    let error_if = |is_error| if is_error { Severity::Error } else { Severity::Warning };

    let authorities = match Authorities::load(folder) {
        Ok(authorities) => authorities,
        Err(error) => {
            let is_junk = is_readable(&folder.authority_certificate());
            let severity = error_if(is_junk || nodes.into_iter().any(runs_here));
            return vec![(severity, error.to_string())];
        }
    };
    let now = unix_now();
    let all_expired = authorities.all.iter().all(|authority| authority.expiry.has_passed(now));
    let mut findings: Vec<_> =
        authorities.warnings(now).map(|text| (error_if(all_expired), text)).collect();
    let (mut uncertified, mut keyless) = (Vec::new(), Vec::new());
    for node in nodes {
        let runs_here = runs_here(node);
        if !runs_here && is_missing(&folder.certificate(node)) {
            uncertified.push(node);
            continue;
        }
        let mut fault = |text: String| findings.push((error_if(runs_here), text));
        let identity = match Identity::load(folder, node) {
            Ok(identity) => identity,
            Err(error) => {
                fault(error.to_string());
                continue;
            }
        };
        if !runs_here && is_missing(&folder.key(node)) {
            keyless.push(node);
        } else if let Err(error) = identity.load_key(folder, &authorities.provider) {
            fault(error.to_string());
        }
        if let Some(flaw) = identity.flaw(&authorities) {
            fault(format!("neighbours will refuse {node}: {flaw}"));
        }
        findings.extend(identity.warning(now).map(|text| (Severity::Warning, text)));
    }
    for (file, nodes) in [("certificate", uncertified), ("key", keyless)] {
        if !nodes.is_empty() {
            let (folder, nodes) = (shown(&folder.0), some_of(nodes.iter()));
            let text = format!(
                "the {file} of {nodes} is missing from {folder}; if other machines hold those, \
                 name this machine's node with --node"
            );
            findings.push((Severity::Warning, text));
        }
    }
    findings
}

fn is_readable(path: &Path) -> bool {
    File::open(path).is_ok()
}

fn is_missing(path: &Path) -> bool {
    matches!(path.try_exists(), Ok(false))
}
