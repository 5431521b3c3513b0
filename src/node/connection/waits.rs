//! Which waits a connection is in, as its state and its streams show.

use super::{client::Client, outlet::Outlet};
use crate::engine::{Downstream, Wait};

/// A look at one connection.
pub(super) struct Waits<'a> {
    pub(super) state: &'a Downstream,
    pub(super) client: &'a Client,
    pub(super) outlet: &'a Outlet,
    /// The client has gone.
    pub(super) is_orphan: bool,
}

impl Waits<'_> {
    /// If the connection is in this wait: a counter that moves with progress.
    #[inline(always)]
    pub(super) fn progress(&self, wait: Wait) -> Option<u64> {
        let Client { stream, receiver, .. } = self.client;
        match wait {
            Wait::FirstLine => {
                (receiver.as_ref()?.is_candidate() && stream.received() == 0).then_some(0)
            }
            Wait::BodyBytes => {
                (self.state.is_in_body() && self.wants_input()).then(|| stream.received())
            }
            Wait::ClientToRead => (!stream.is_flushed()).then(|| stream.taken()),
            Wait::PeerToRead if self.may_abandon_upstream() => {
                let upstream = self.outlet.upstream()?;
                upstream.progress(wait).map(|_| !upstream.stream.taken())
            }
            // While the client is not reading, neither is this node, and the peer is not to blame.
            Wait::PeerToRead | Wait::PeerToAnswer | Wait::PeerToReport => {
                self.outlet.upstream()?.progress(wait).filter(|_| self.client.keeps_up())
            }
            Wait::NextReply => self.holds_replies().then(|| stream.written()),
            Wait::Check => {
                let has_work =
                    self.state.is_at_work() || stream.unread() > 0 || !stream.is_flushed();
                has_work.then(|| stream.written())
            }
        }
    }

    pub(super) fn wants_input(&self) -> bool {
        self.state.wants_input() && self.client.keeps_up() && self.outlet.has_room()
    }

    /// Whether the replies that are queued wait a moment for the next one.
    pub(super) fn holds_replies(&self) -> bool {
        let Client { stream, receiver, is_due, .. } = self.client;
        !is_due && stream.unsent() > 0 && receiver.is_none() && self.state.awaits_next_reply()
    }

    /// A plain peer is never given up early, since what it has yet to read was confirmed.
    pub(super) fn may_abandon_upstream(&self) -> bool {
        self.is_orphan && self.outlet.upstream().is_some_and(|upstream| !upstream.state.is_plain())
    }
}
