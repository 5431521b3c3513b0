//! The path that a session would take now, as far as one process can tell.

use std::collections::HashMap;

use crate::{
    client::NodeStatus,
    engine::{Failure, Mesh, walk_round},
    protocol::{Code, Hop, Name, Port, Reply, Report},
    telemetry::{PortMetrics, Snapshot},
};

/// A process knows the health of its own nodes' links, and what other nodes have reported.
pub(super) struct Outlook<'a> {
    snapshot: &'a Snapshot,
    reports: HashMap<&'a Name, &'a Report>,
}

impl<'a> Outlook<'a> {
    pub(super) fn of(snapshot: &'a Snapshot, others: &'a [NodeStatus]) -> Self {
        let reports = others.iter().filter_map(|node| Some((&node.name, node.report()?)));
        Self { snapshot, reports: reports.collect() }
    }

    /// The reply that a client at node `start` would get, if all that is out of sight works.
    pub(super) fn walk(&self, start: usize, to: &str) -> Reply {
        let network = &*self.snapshot.network;
        if self.seems_down(start) {
            let reply = Reply::from(Code::Unreachable).because(self.why_down(start));
            return reply.after(&network.nodes[start].name, None);
        }
        walk_round(network, start, to, |node, port| {
            let far = network.member(node).link(port).map(|link| link.far);
            let why = match self.metrics(node, port) {
                Some(metrics) => metrics.failure()?,
                None => match self.reported_outage(node, port) {
                    Some(why) => why.into(),
                    None => self.why_down(far.filter(|&far| self.seems_down(far))?),
                },
            };
            let neighbour = far.map(|far| &network.nodes[far].name);
            Failure::Down(why.into()).reply(Code::Unreachable, neighbour).reason().map(String::from)
        })
    }

    /// The nodes of `reply` whose step was taken on trust: each runs elsewhere, has not reported, and either
    /// sends
    /// the session on or is where it starts.
    pub(super) fn unseen<'r>(&self, reply: &'r Reply) -> Vec<&'r str> {
        let is_unseen = |(index, hop): &(usize, &Hop)| {
            let is_elsewhere =
                !self.snapshot.metrics.contains_key(&(hop.node.clone(), Port::LOCAL));
            is_elsewhere
                && !self.reports.contains_key(&hop.node)
                && hop.port.is_some_and(|port| *index == 0 || !port.is_local())
        };
        reply.path().iter().enumerate().filter(is_unseen).map(|(_, hop)| hop.node()).collect()
    }

    fn reported_outage(&self, node: usize, port: Port) -> Option<&str> {
        let report = self.reports.get(&self.snapshot.network.nodes[node].name)?;
        report.links.iter().find(|link| link.port == port)?.outage()
    }

    fn metrics(&self, node: usize, port: Port) -> Option<&PortMetrics> {
        let name = self.snapshot.network.nodes[node].name.clone();
        self.snapshot.metrics.get(&(name, port)).map(|metrics| &**metrics)
    }

    /// Whether `node` runs elsewhere, has links from this process, and is reached by none of them.
    fn seems_down(&self, node: usize) -> bool {
        let links = self.snapshot.network.member(node).links.iter();
        let mut seen = links.filter_map(|link| self.metrics(link.far, link.far_port)).peekable();
        self.metrics(node, Port::LOCAL).is_none()
            && seen.peek().is_some()
            && seen.all(|metrics| metrics.failure().is_some())
    }

    fn why_down(&self, node: usize) -> String {
        format!(
            "every link from this process to {} is down",
            self.snapshot.network.nodes[node].name
        )
    }
}
