//! A node's report on itself, for `outernet status`.

use std::time::Duration;

use tokio::time::timeout;

use super::config::RuntimeConfig;
use crate::{
    engine::LinkState,
    protocol::{LinkReport, Report},
};

impl RuntimeConfig {
    /// `with_members`: it lists every node of the file too.
    pub(super) async fn report(&self, with_members: bool) -> Report {
        /// A hung disk must not keep the rest of the report back.
        const STORE: Duration = Duration::from_secs(1);
        let queue = match &self.store {
            Some(store) => timeout(STORE, store.summary()).await.ok().and_then(Result::ok),
            None => None,
        };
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
            queue,
            links: links.collect(),
            members: members.map(|node| node.name.clone()).collect(),
        }
    }
}
