//! A node's report on itself, for `outernet status`.

use std::{sync::atomic::Ordering, time::Duration};

use tokio::time::timeout;

use super::config::RuntimeConfig;
use crate::{
    engine::LinkState,
    identity::unix_now,
    protocol::{LinkReport, Report},
    seal::Seals,
};

impl RuntimeConfig {
    /// `with_members`: it lists every node of the file too.
    pub(super) async fn report(&self, seals: &Seals, with_members: bool) -> Report {
        /// A hung disk must not keep the rest of the report back.
        const STORE: Duration = Duration::from_secs(1);
        let queue = match &self.store {
            Some(store) => timeout(STORE, store.summary()).await.ok().and_then(Result::ok),
            None => None,
        };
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
        let members = if with_members { &self.network.nodes[..] } else { &[] };
        Report {
            name: self.name().to_string(),
            version: env!("CARGO_PKG_VERSION").into(),
            file: self.network.digest().into(),
            certificate: self.credentials.as_ref().map(|credentials| credentials.expiry().0),
            queue,
            seals: self.is_sealed().then(|| seals.summary()),
            links: links.collect(),
            alarms: self.store.as_ref().map(|store| store.alarms()).unwrap_or_default(),
            warnings: self.warnings(),
            members: members.iter().map(|node| node.name.clone()).collect(),
        }
    }

    /// Anyone may read a report, so paths and the text of files are left to the log.
    fn warnings(&self) -> Vec<String> {
        let (mut warnings, now) = (Vec::new(), unix_now());
        if let Some(credentials) = &self.credentials {
            let own = [("its certificate", credentials.expiry())];
            let authorities = credentials.authority_expiries().map(|end| ("its authority", end));
            for (what, expiry) in own.into_iter().chain(authorities) {
                if expiry.is_near(now) {
                    warnings.push(format!("{what} {}", expiry.describe(now)));
                }
            }
        }
        if self.has_refused_reload.load(Ordering::Relaxed) {
            warnings.push("its last reload was refused, and its log says why".into());
        }
        warnings.extend(self.peers().filter_map(|peer| peer.twins_warning()));
        warnings
    }
}
