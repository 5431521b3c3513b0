//! Follows every route from every node, and reports the ones that lead astray.

mod applications;
mod connectivity;
mod fallbacks;
mod loops;
mod probes;
mod seals;
mod stores;
mod survey;

use std::fmt;

use foldhash::HashSet;

use self::{
    connectivity::Connectivity,
    fallbacks::Fallbacks,
    loops::Loops,
    seals::Seals,
    survey::{Outcome, Step, Survey},
};
use super::{fleet::Fleet, model::Network};
use crate::{
    routing::{Destination, RouteSource},
    text::{counted, some_of},
};

/// Room for the most nodes, with a name, a subnet and a few patterns each.
const MOST_LOOKUPS: u64 = 500_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Severity {
    Error,
    Warning,
    /// Worth knowing, and often meant.
    Note,
}

#[derive(Debug)]
pub(crate) struct Finding {
    pub(crate) severity: Severity,
    pub(crate) line: Option<usize>,
    pub(crate) message: String,
}

pub(crate) struct Report {
    /// Errors first, and then by line.
    pub(crate) findings: Vec<Finding>,
    /// The destinations that were followed.
    pub(crate) destinations: Vec<String>,
}

pub(crate) fn check(network: &Network) -> Report {
    let mut probes = probes::probes(network);
    let too_large = too_large(network, &probes.destinations);
    if too_large.is_some() {
        probes.destinations.clear();
    }
    let mut checker = Checker {
        network,
        loops: Loops::default(),
        findings: Vec::new(),
        reported: HashSet::default(),
        dead_ends: Vec::new(),
        useful: HashSet::default(),
        too_far: None,
    };
    let mut fallbacks = Fallbacks::new(network);
    let mut seals = Seals::new(network);
    for text in &probes.destinations {
        if let Some(destination) = Destination::parse(text) {
            let survey = Survey::new(network, destination);
            fallbacks.follow(text, destination, &survey);
            seals.follow(text, &survey);
            checker.follow(text, survey);
        }
    }
    too_large.into_iter().for_each(|message| checker.report(Severity::Error, None, message));
    checker.report_dead_ends();
    for (severity, offset, message) in fallbacks.findings() {
        checker.report(severity, offset, message);
    }
    for (severity, offset, message) in
        applications::findings(network).into_iter().chain(stores::findings(network))
    {
        checker.report(severity, Some(offset), message);
    }
    for (severity, message) in seals.findings() {
        checker.report(severity, None, message);
    }
    if let Some(Fleet { absent, .. }) = network.fleet.as_ref().filter(|it| !it.absent.is_empty()) {
        let message = format!("not joined yet, and so left out: {}", some_of(absent.iter()));
        checker.report(Severity::Note, None, message);
    }
    checker.report_distance();
    checker.report_connectivity();
    checker.report_hidden_routes();
    for warning in network.nodes.iter().flat_map(|node| network.exposed_ports(node)) {
        checker.report(Severity::Warning, None, warning);
    }
    checker.report_one_sided_plain_links();
    for (offset, message) in network.describe_faults(|_| true) {
        checker.report(Severity::Note, Some(offset), message);
    }
    if !probes.complete && !probes.destinations.is_empty() {
        let message = "patterns overlap in too many ways to try them all; each was tried alone";
        checker.report(Severity::Warning, None, message.into());
    }
    let mut findings = checker.findings;
    findings.extend(network.warnings().map(|(line, message)| Finding {
        severity: Severity::Warning,
        line: Some(line),
        message: message.into(),
    }));
    findings.sort_by_key(|finding| (finding.severity, finding.line));
    if network.fleet.is_some() {
        // The members of a group share its lines, and so its mistakes.
        findings.dedup_by(|next, first| {
            next.line.is_some() && (next.severity, next.line) == (first.severity, first.line)
        });
    }
    Report { findings, destinations: probes.destinations }
}

/// Why `destinations` cannot be followed from every node in reasonable time.
fn too_large(network: &Network, destinations: &[String]) -> Option<String> {
    let nodes = network.nodes.len();
    let for_ipv4: usize = network.nodes.iter().map(|node| node.table.ipv4_cost()).sum();
    let cost = |text: &String| match Destination::parse(text) {
        Some(Destination::Ipv4(_)) => for_ipv4 as u64,
        _ => nodes as u64,
    };
    let lookups: u64 = destinations.iter().map(cost).sum();
    (lookups > MOST_LOOKUPS).then(|| {
        format!(
            "too large: following {} from {} takes {lookups} lookups, over the limit of \
             {MOST_LOOKUPS}, so none was followed; `up` has no such limit",
            counted(destinations.len(), "destination"),
            counted(nodes, "node"),
        )
    })
}

/// One route of one node.
type RouteId = (usize, RouteSource);

struct Checker<'a> {
    network: &'a Network,
    findings: Vec<Finding>,
    loops: Loops,
    /// The routes into dead ends, so that each gets one example and not every destination.
    reported: HashSet<RouteId>,
    dead_ends: Vec<(RouteId, String)>,
    /// Written routes by which something arrives.
    useful: HashSet<RouteId>,
    too_far: Option<TooFar<'a>>,
}

struct TooFar<'a> {
    pairs: usize,
    links: usize,
    from: usize,
    to: &'a str,
}

impl<'a> Checker<'a> {
    fn follow(&mut self, text: &'a str, Survey { steps, outcomes, loops }: Survey) {
        for ring in loops {
            let ring: Vec<_> = ring.iter().filter_map(|&node| Some((node, steps[node]?))).collect();
            if let Some((offset, message)) = self.loops.describe(self.network, text, &ring) {
                self.report(Severity::Error, offset, message);
            }
        }
        for (node, (step, outcome)) in steps.iter().zip(outcomes).enumerate() {
            let Some(Step { port, source, next: Some(next), is_barred }) = *step else { continue };
            match outcome {
                Outcome::Arrives(links) => {
                    if source.offset().is_some() {
                        self.useful.insert((node, source));
                    }
                    self.note_distance(node, text, links);
                }
                Outcome::Lost
                    if (is_barred || steps[next].is_none())
                        && self.reported.insert((node, source)) =>
                {
                    let [from, at] = [node, next].map(|node| &self.network.nodes[node].name);
                    let why = if is_barred { ", which has transit = false" } else { "" };
                    let message = format!(
                        "dead end: {from} sends {text} out of port {port}, and it is unable to route at {at}{why}"
                    );
                    self.dead_ends.push(((node, source), message));
                }
                Outcome::Lost => {}
            }
        }
    }

    /// A default route always carries some destinations that nobody has, and that is no mistake.
    fn report_dead_ends(&mut self) {
        for (route @ (_, source), message) in std::mem::take(&mut self.dead_ends) {
            let (severity, rest) = match self.useful.contains(&route) {
                true => (Severity::Warning, "; other destinations of this route do arrive"),
                false => (Severity::Error, ""),
            };
            self.report(severity, source.offset(), message + rest);
        }
    }

    fn note_distance(&mut self, from: usize, to: &'a str, links: usize) {
        if links > self.network.limits.hops {
            let farthest = self.too_far.get_or_insert(TooFar { pairs: 0, links, from, to });
            farthest.pairs += 1;
            if links > farthest.links {
                (farthest.links, farthest.from, farthest.to) = (links, from, to);
            }
        }
    }

    fn report_distance(&mut self) {
        let Some(TooFar { pairs, links, from, to }) = self.too_far.take() else { return };
        let (from, limit) = (&self.network.nodes[from].name, self.network.limits.hops);
        let message = format!(
            "too far: {to} is {links} hops from {from}, over the limit of {limit}, which stops {} \
             with 304; raise `hops` in [limits]",
            counted(pairs, "path")
        );
        self.report(Severity::Error, None, message);
    }

    fn report_connectivity(&mut self) {
        let connectivity = Connectivity::of(self.network);
        let partition = match &self.network.fleet {
            // Its standby links would pass for paths.
            Some(_) if self.network.nodes.iter().any(|node| node.offers.is_some()) => return,
            // Relays need not reach each other.
            Some(Fleet { owner, .. }) => {
                let joined = self.network.joined_to_owner();
                let names = self.network.nodes.iter().map(|node| &node.name);
                let apart: Vec<_> = names.filter(|name| !joined.contains(name)).collect();
                let listed = some_of(apart.iter());
                (!apart.is_empty())
                    .then(|| format!("partition: no `dials` join {listed} to the owner {owner}"))
            }
            None => connectivity.partition(),
        };
        if let Some(message) = partition {
            self.report(Severity::Warning, None, message);
        }
        if let Some(message) = connectivity.single_points() {
            self.report(Severity::Note, None, message);
        }
    }

    fn report_hidden_routes(&mut self) {
        for node in &self.network.nodes {
            for entry in node.table.entries() {
                let Some(winner) = node.table.shadowed_by(entry) else { continue };
                let (name, winner_route) =
                    (&node.name, route_in_words(self.network, winner.source));
                let message = format!(
                    "hidden route: {name} never uses its route to {}, because {winner_route}, to {}, wins first",
                    entry.pattern, winner.pattern
                );
                self.report(Severity::Warning, entry.source.offset(), message);
            }
        }
    }

    fn report_one_sided_plain_links(&mut self) {
        let network = self.network;
        for node in &network.nodes {
            for (port, details) in &node.ports {
                let Some(far) = node.neighbour(*port) else { continue };
                let far_role = &network.nodes[network.positions[&far.node]].ports[&far.port].role;
                if details.role.capabilities().is_plain() && !far_role.capabilities().is_plain() {
                    let message = format!(
                        "one-sided plain link: {}:{port} is `plain` and {}:{} is not, so paths end \
                         at this link and loops through it are found late; set both ends alike",
                        node.name, far.node, far.port
                    );
                    self.report(Severity::Warning, None, message);
                }
            }
        }
    }

    fn report(&mut self, severity: Severity, offset: Option<usize>, message: String) {
        self.findings.push(Finding {
            severity,
            line: offset.map(|offset| self.network.source.indexed_line_of(offset)),
            message,
        });
    }
}

fn route_in_words(network: &Network, source: RouteSource) -> String {
    let line = |offset| network.source.indexed_line_of(offset);
    match source {
        RouteSource::Written(offset) => format!("the route on line {}", line(offset)),
        RouteSource::OwnSubnet(offset) => format!("the subnet on line {}", line(offset)),
        RouteSource::OwnName | RouteSource::Automatic => "an automatic route".into(),
    }
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Error => "error",
            Self::Warning => "warning",
            Self::Note => "note",
        })
    }
}
