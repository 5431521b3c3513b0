//! Where a session leads: a next hop, or an application or terminal of this node.

use std::{
    mem,
    task::{Context, Poll},
};

use crate::{
    app::Deliveries,
    engine::{Answer, Failure},
    peer::Upstream,
    protocol::AnswerFrame,
    transport::Progress,
};

/// An outlet stays after its session has ended, until every body on it is answered.
#[derive(Default)]
pub(super) enum Outlet {
    /// There is no session, or its link has gone and the next body must dial again.
    #[default]
    None,
    Local(Box<Deliveries>),
    /// A next hop, or whatever else is at the far end of a stream.
    Upstream(Box<Upstream>),
}

impl Outlet {
    pub(super) fn upstream(&self) -> Option<&Upstream> {
        if let Self::Upstream(upstream) = self { Some(upstream) } else { None }
    }

    pub(super) fn upstream_mut(&mut self) -> Option<&mut Upstream> {
        if let Self::Upstream(upstream) = self { Some(upstream) } else { None }
    }

    pub(super) fn is_sealed(&self) -> bool {
        self.upstream().is_some_and(Upstream::is_sealed)
    }

    /// For a new session on the same port: takes an outlet that can hear the new `TO` on the old
    /// session's connection.
    pub(super) fn take_to_follow(&mut self) -> Self {
        match self {
            Self::Upstream(upstream) if !upstream.may_be_followed() => Self::None,
            _ => mem::take(self),
        }
    }

    /// Whether it can begin another body.
    pub(super) fn is_open(&self) -> bool {
        match self {
            Self::None => false,
            Self::Local(_) => true,
            Self::Upstream(upstream) => upstream.state.is_open(),
        }
    }

    /// Whether more input may be read for it.
    pub(super) fn has_room(&self) -> bool {
        match self {
            Self::None => true,
            Self::Local(deliveries) => deliveries.has_room(),
            Self::Upstream(upstream) => !upstream.is_congested(),
        }
    }

    pub(super) fn begin_body(&mut self, label: Option<&[u8]>) {
        match self {
            Self::None => {}
            Self::Local(deliveries) => deliveries.begin_body(label),
            Self::Upstream(upstream) => upstream.begin_body(label),
        }
    }

    pub(super) fn write_body(&mut self, chunk: &[u8], last: bool, size: u64) {
        match self {
            Self::None => {}
            Self::Local(deliveries) => deliveries.write_body(chunk, last, size),
            Self::Upstream(upstream) => upstream.write_body(chunk, last),
        }
    }

    pub(super) fn abort_body(&mut self) {
        match self {
            Self::None => {}
            Self::Local(deliveries) => deliveries.abort_body(),
            Self::Upstream(upstream) => upstream.state.abort_body(),
        }
    }

    pub(super) fn poll_write(&mut self, cx: &mut Context<'_>) -> Progress {
        match self {
            Self::None => Progress::Stalled,
            Self::Local(deliveries) => deliveries.poll_work(cx),
            Self::Upstream(upstream) => upstream.poll_write(cx),
        }
    }

    /// The next piece of an application's output, for a sender who has asked for it.
    pub(super) fn poll_output(&mut self, cx: &mut Context<'_>) -> Option<AnswerFrame> {
        if let Self::Local(deliveries) = self { deliveries.poll_output(cx) } else { None }
    }

    /// The answer to the oldest body, or to at most `most` that were all accepted. `None` says
    /// that the outlet has nothing more to do.
    pub(super) fn poll_answer(
        &mut self,
        cx: &mut Context<'_>,
        most: u64,
        line_limit: usize,
    ) -> Poll<Option<Answer>> {
        match self {
            Self::None => Poll::Pending,
            Self::Local(deliveries) => deliveries.next_answer(most).map(Some),
            Self::Upstream(upstream) => upstream.poll_answer(cx, most, line_limit),
        }
    }

    pub(super) fn fail(&mut self, failure: Failure) {
        if let Self::Upstream(upstream) = self {
            upstream.fail(failure);
        }
    }

    /// Sends `QUIT` behind bodies that are yet to be answered.
    pub(super) fn quit(&mut self) {
        if let Self::Upstream(upstream) = self {
            upstream.quit();
        }
    }

    /// Ends the session of an outlet that has answered every body.
    pub(super) fn release(&mut self) {
        match mem::take(self) {
            Self::None => {}
            Self::Local(deliveries) => deliveries.close(),
            Self::Upstream(upstream) => upstream.release(),
        }
    }
}
