//! What a connection is waiting for, and what it does when a wait has lasted too long.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use super::{
    client::Client,
    driver::{Admitted, Connection},
    outlet::Outlet,
};
use crate::{
    engine::{Failure, Output, Timeouts, Wait},
    peer::Peer,
    protocol::{Code, Notice},
    telemetry::{Happening, Topic},
    transport::Progress,
};

impl Connection {
    /// If the connection is in this wait: a counter that moves with progress.
    #[inline(always)]
    fn progress(&self, wait: Wait) -> Option<u64> {
        let Client { stream, receiver, .. } = &self.client;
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
                let has_work = self.is_at_work() || stream.unread() > 0 || !stream.is_flushed();
                has_work.then(|| stream.written())
            }
        }
    }

    /// Whether the replies that are queued wait a moment for the next one.
    pub(super) fn holds_replies(&self) -> bool {
        let Client { stream, receiver, is_due, .. } = &self.client;
        !is_due && stream.unsent() > 0 && receiver.is_none() && self.state.awaits_next_reply()
    }

    fn is_at_work(&self) -> bool {
        // An opening has a timeout of its own, so only a node before this one need hear of it.
        let is_awaited = self.opening.is_some() && self.state.session().takes_notices();
        !self.state.is_settled() || self.state.is_in_body() || is_awaited
    }

    /// A plain peer is never given up early, since what it has yet to read was confirmed.
    fn may_abandon_upstream(&self) -> bool {
        self.admitted.permit.is_orphan()
            && self.outlet.upstream().is_some_and(|upstream| !upstream.state.is_plain())
    }

    /// Sets the timer for the first deadline, or acts on one that has passed.
    pub(super) fn poll_deadlines(&mut self, cx: &mut Context<'_>) -> Progress {
        let limits = &self.admitted.config.limits;
        let timeouts = Timeouts {
            stall: limits.stall_timeout,
            delivery: limits.delivery_timeout,
            link: limits.link_timeout,
            reply_delay: limits.reply_delay,
            hops: self.hops,
            may_abandon: self.may_abandon_upstream(),
        };
        let timeout = |wait| timeouts.of(wait);
        let progress = Wait::ALL.map(|wait| self.progress(wait));
        let Poll::Ready(wait) = self.timer.poll_expired(cx, progress, timeout) else {
            return Progress::Stalled;
        };
        self.on_timeout(cx, wait, timeout(wait));
        Progress::Made
    }

    fn on_timeout(&mut self, cx: &Context<'_>, wait: Wait, waited: Duration) {
        let report = |client: &Client, what| {
            let event = format!("{what} for the stall_timeout of {waited:.1?}");
            client.log.warn(Topic::Stall, client.port, event);
        };
        match wait {
            Wait::NextReply => self.client.is_due = true,
            Wait::Check => self.check_sockets(),
            Wait::FirstLine => {
                self.client.receiver.iter_mut().for_each(|receiver| receiver.on_silence(cx));
                self.client
                    .recorder()
                    .into_iter()
                    .for_each(|recorder| recorder.add(Happening::Receiver));
            }
            Wait::PeerToRead if self.may_abandon_upstream() => {
                let event =
                    "dropped the input of a client that has reset, since its peer stands still";
                self.client.log.warn(Topic::Stall, self.client.port, event);
                self.outlet = Outlet::None;
                self.client.close_writing();
                self.finish();
            }
            Wait::PeerToRead => self.outlet.fail(Failure::WriteTimeout(waited)),
            Wait::PeerToAnswer => self.outlet.fail(Failure::DeliveryTimeout(waited)),
            Wait::PeerToReport => self.outlet.fail(Failure::LinkTimeout(waited)),
            Wait::BodyBytes if self.state.is_carrying() => {
                report(&self.client, "refused a body that stood still");
                self.refuse_body(
                    Code::OverLimit,
                    format_args!("the body stalled for {waited:.1?}"),
                );
            }
            Wait::BodyBytes => {
                report(&self.client, "closed a connection whose refused body stood still");
                self.finish();
            }
            Wait::ClientToRead => {
                report(&self.client, "closed a connection that read nothing");
                self.client.close_writing();
                self.finish();
            }
        }
    }

    fn check_sockets(&mut self) {
        self.outlet.upstream_mut().into_iter().for_each(|upstream| upstream.stream.check_socket());
        let tells_neighbour = self.state.session().takes_notices() && self.is_at_work();
        let stream = &mut self.client.stream;
        stream.check_socket();
        _ = stream.check_arrivals();
        if self.state.session().is_call() && stream.duplex().is_aborted() {
            self.client.close_writing();
        } else if self.client.write_closed || stream.duplex().is_aborted() {
            self.admitted.permit.make_orphan(self.admitted.config.limits.connections);
        } else if tells_neighbour && stream.is_flushed() {
            self.client.notice(Notice::Busy);
        }
        if self.sender_is_gone() {
            let event = "dropped a body, because its link has been silent for the link_timeout";
            self.client.log.warn(Topic::Link, self.client.port, event);
            self.finish();
        }
    }

    /// Whether a body is coming from a neighbour that has fallen silent altogether.
    fn sender_is_gone(&self) -> bool {
        let Admitted { config, port, .. } = &self.admitted;
        let is_silent = |peer: &Arc<Peer>| peer.health.silence() >= config.limits.longest_silence();
        self.state.session().takes_notices()
            && self.progress(Wait::BodyBytes).is_some()
            && config.peer(*port).is_some_and(is_silent)
    }
}
