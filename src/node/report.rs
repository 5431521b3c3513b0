//! A node's report on itself, for `outernet status`.

use std::{sync::atomic::Ordering, time::Duration};

use tokio::time::timeout;

use super::{config::RuntimeConfig, state::Node};
use crate::{
    engine::{LinkState, Route, gets_whole_report},
    identity::{Certified, unix_now},
    network::{AppSpec, Fleet},
    protocol::{LinkReport, Mode, Origin, Report, With},
    seal::Seals,
};

impl RuntimeConfig {
    /// The report that `route` asks for. One with no destination lists every node of the file too.
    pub(super) async fn report(&self, node: &Node, route: &Route) -> Report {
        let mut report = self.own_report(&node.seals).await;
        if let Some(Fleet { owner, .. }) = &self.network.fleet {
            report.owner = Some(owner.clone());
            if !gets_whole_report(route.with.origin.as_ref(), self.name(), owner) {
                let asker = route.with.origin.as_ref().map(|origin| &origin.node);
                report.links.retain(|link| Some(&link.neighbour) == asker);
                report.warnings.clear();
                return report;
            }
        }
        if let Some(reception) = node.reception.get() {
            (reception.annotate)(&mut report);
        }
        if route.destination.is_empty() {
            report.members = self.network.nodes.iter().map(|node| node.name.clone()).collect();
            report.groups = self.network.groups.clone();
            report.exits = self.exits_for(route.with.origin.clone());
        }
        report
    }

    fn exits_for(&self, origin: Option<Origin>) -> Vec<(String, String)> {
        let with = With { mode: Mode::Stream, origin, ..With::default() };
        let mut exits = Vec::new();
        for node in &self.network.nodes {
            for (name, app) in node.applications() {
                if let AppSpec::Exit(reach) = &app.spec
                    && app.terms().check(&with).is_ok()
                {
                    let application = name.map(|name| format!("/{name}")).unwrap_or_default();
                    exits.push((format!("{}{application}", node.name), reach.to_string()));
                }
            }
        }
        exits
    }

    async fn own_report(&self, seals: &Seals) -> Report {
        /// A hung disk must not keep the rest of the report back.
        const STORE: Duration = Duration::from_secs(1);
        let queue = match &self.store {
            Some(store) => timeout(STORE, store.summary()).await.ok().and_then(Result::ok),
            None => None,
        };
        let links = self.peers().filter_map(|peer| {
            let state = match peer.health.state() {
                state if state != LinkState::Up && peer.config().spec.is_standby => return None,
                LinkState::Unknown => None,
                state => Some(state.outage().map_or(Ok(()), |why| Err(why.into()))),
            };
            Some(LinkReport {
                port: peer.port,
                neighbour: peer.config().neighbour()?.clone(),
                state,
            })
        });
        Report {
            name: self.name().to_string(),
            version: env!("CARGO_PKG_VERSION").into(),
            file: self.network.digest().into(),
            certificate: self.certified().map(|certified| certified.expiry().0),
            queue,
            seals: self.is_sealed().then(|| seals.summary()),
            links: links.collect(),
            alarms: self.store.as_ref().map(|store| store.alarms()).unwrap_or_default(),
            warnings: self.warnings(),
            ..Report::default()
        }
    }

    fn certified(&self) -> Option<&Certified> {
        self.credentials.as_ref()?.certified()
    }

    /// Anyone may read a report, so paths and the text of files are left to the log.
    fn warnings(&self) -> Vec<String> {
        let (mut warnings, now) = (Vec::new(), unix_now());
        if let Some(credentials) = self.certified() {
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
