//! The control connections of a link: heartbeats, and the spares of an `outbound` one.
//!
//! Each end of an ordinary link dials one, and that shows the health of its own direction. An
//! `outbound` link has a single one, which serves both.

mod accepting;
mod beating;
mod dialling;
mod returns;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

pub(super) use self::accepting::serve_greeting;
use super::state::Node;
use crate::{engine::LinkState, network::Dials, peer::Peer};

/// One link, under one version of its settings.
#[derive(Clone)]
pub(super) struct Link {
    pub(super) node: Arc<Node>,
    pub(super) peer: Arc<Peer>,
    pub(super) stop: CancellationToken,
}

/// Starts the task of each link that has none yet.
pub(super) fn start(node: &Arc<Node>) {
    for peer in node.config().peers() {
        let Some(stop) = peer.claim_control() else { continue };
        let link = Link { node: node.clone(), peer: peer.clone(), stop };
        match peer.config().spec.dials {
            Dials::FarEnd => node.context.shutdown.spawn(accepting::expect_greeting(link)),
            Dials::Both | Dials::ThisEnd => node.context.shutdown.spawn(dialling::keep_up(link)),
        }
    }
}

impl Link {
    fn set_state(&self, state: LinkState) {
        let is_down = state.outage().is_some();
        if !self.stop.is_cancelled() && self.peer.set_state(state).outage().is_none() && is_down {
            // Idle sessions must tell the nodes before them.
            self.node.registry.wake_all();
        }
    }
}
