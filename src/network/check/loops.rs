//! Words for the loops that `check` finds. They grow with the file, not with routes times nodes.

use std::fmt::Write;

use foldhash::HashSet;

use super::{RouteId, route_in_words, survey::Step};
use crate::network::model::Network;

/// Loops are told hop by hop until they have taken this many lines.
const MOST_LINES: usize = 10_000;

#[derive(Default)]
pub(super) struct Loops {
    lines: usize,
    /// The routes of each loop that was told in full, so that it gets one example.
    told: HashSet<Vec<RouteId>>,
    /// The written routes of every loop so far.
    known: HashSet<RouteId>,
}

impl Loops {
    /// The offset of a route to blame and the message, unless the loop is nothing new.
    pub(super) fn describe(
        &mut self,
        network: &Network,
        destination: &str,
        ring: &[(usize, Step)],
    ) -> Option<(Option<usize>, String)> {
        let routes = || ring.iter().map(|(node, step)| (*node, step.source));
        let written = routes().filter(|(_, source)| source.offset().is_some());
        let new: Vec<_> = written.filter(|&route| self.known.insert(route)).collect();
        let name = |node: usize| network.nodes[node].name.as_str();
        let caught = format!("loop: {destination} is caught in circular routing");
        if self.lines >= MOST_LINES {
            let (node, source) = *new.first()?;
            let message = format!("{caught}, through {} and {} more", name(node), ring.len() - 1);
            return Some((source.offset(), message));
        }
        if !self.told.insert(routes().collect()) {
            return None;
        }
        self.lines += ring.len();
        let path: Vec<_> = ring.iter().chain(ring.first()).map(|(node, _)| name(*node)).collect();
        let mut message = format!("{caught}, {}", path.join(" -> "));
        for (node, Step { port, source, .. }) in ring {
            let (name, route) = (name(*node), route_in_words(network, *source));
            write!(message, "\n    {name} sends it out of port {port} by {route}")
                .expect("a String has room");
        }
        Some((routes().find_map(|(_, source)| source.offset()), message))
    }
}
