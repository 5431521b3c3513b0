//! One task for one incoming connection.
//!
//! The task joins the engine's [`Downstream`](crate::engine::Downstream) to the `client`'s socket
//! and to the session's `outlet`. It polls both directions, so that it never stops reading answers
//! while it waits to write.

mod client;
mod custody;
mod driver;
mod envelopes;
mod exit;
mod forward;
mod opener;
mod outlet;
mod pushes;
mod seal;
#[cfg(test)]
mod tests;
mod timer;
mod tunnel;
mod waits;

use std::{net::IpAddr, sync::Arc};

pub(super) use driver::{QUIET, spawn};
pub(super) use forward::{open_stream, spawn_forward};

use tracing::Span;

use super::{config::RuntimeConfig, registry::ConnectionPermit, state::Node};
use crate::{engine::Route, protocol::Port, text::printable};

/// A connection that has been let in.
pub(super) struct Admitted {
    pub(super) node: Arc<Node>,
    pub(super) config: Arc<RuntimeConfig>,
    pub(super) permit: ConnectionPermit,
    pub(super) port: Port,
    pub(super) from: Option<IpAddr>,
    pub(super) arrival: Arrival,
}

impl Admitted {
    /// Joins the log lines of one session. It is off unless the log has the level `debug`.
    fn span(&self, route: &Route) -> Span {
        tracing::debug_span!(
            parent: None,
            "session",
            node = %self.config.name(),
            connection = self.permit.serial,
            to = printable(route.shown_destination().as_bytes(), 100),
            origin = route.with.origin.as_ref().map(tracing::field::display),
        )
    }
}

/// How a connection has come to the node. The last two count as port 0's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Arrival {
    Port,
    /// Out of a seal, whose first path came in on the port.
    Seal,
    /// At a forward's address.
    Forward,
    /// From the node's own store.
    Forwarder,
}
