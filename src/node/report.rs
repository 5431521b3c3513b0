//! A node's report on itself, for `outernet status`.

use super::config::RuntimeConfig;
use crate::{
    engine::LinkState,
    protocol::{LinkReport, Report},
};

impl RuntimeConfig {
    /// `with_members`: it lists every node of the file too.
    pub(super) fn report(&self, with_members: bool) -> Report {
        let network = self.network.as_ref().map(|(network, _)| network);
        let links = self.peers().filter_map(|peer| {
            let state = match peer.health.state() {
                LinkState::Unknown => None,
                state => Some(state.outage().map_or(Ok(()), |why| Err(why.into()))),
            };
            Some(LinkReport {
                port: peer.port,
                neighbour: peer.config().neighbour()?.clone(),
                state,
            })
        });
        let members =
            network.filter(|_| with_members).into_iter().flat_map(|network| &network.nodes);
        Report {
            name: self.name().to_string(),
            version: env!("CARGO_PKG_VERSION").into(),
            file: network.map(|network| network.digest().into()).unwrap_or_default(),
            certificate: self.credentials.as_ref().map(|credentials| credentials.expiry().0),
            links: links.collect(),
            members: members.map(|node| node.name.clone()).collect(),
        }
    }
}
