//! One reply for each command, in order, whether it comes from this node or from the far end.

use std::task::{Context, Poll};

use super::{Connection, Outlet, bodies::Body};
use crate::{
    engine::Session,
    node::upstream::Answer,
    protocol::{Port, Reply},
};

/// With this many bytes of replies unsent, the client gets nothing more done until it reads.
const MOST_UNSENT: usize = 64 * 1024;

/// Replies that may wait behind bodies which the far end has yet to answer.
const MOST_HELD: usize = 256;

impl Connection {
    pub(super) fn has_room_for_replies(&self) -> bool {
        self.held_replies.len() < MOST_HELD && self.client_keeps_up()
    }

    pub(super) fn client_keeps_up(&self) -> bool {
        let frame = self.receiver.as_ref().map_or(0, |receiver| receiver.unwritten(&self.client));
        self.client.unsent() < MOST_UNSENT + frame
    }

    /// Sends a reply of this node's own, after those that the link still owes.
    pub(super) fn reply(&mut self, reply: Reply) {
        match self.link().filter(|link| !link.is_settled()) {
            Some(link) => self.held_replies.push_back((link.begun(), reply)),
            None => self.write_reply(&reply),
        }
    }

    fn write_reply(&mut self, reply: &Reply) {
        reply.encode(self.client.queue());
        self.report(|witness| witness.replies(reply.code, 1));
    }

    /// Confirms `count` bodies that `port` has accepted.
    #[inline]
    pub(super) fn confirm(&mut self, port: Port, count: u64) {
        let code = Session::confirmation(port);
        self.report(|witness| {
            witness.replies(code, count);
            witness.confirmed(count);
        });
        let queue = self.client.queue();
        let start = queue.len();
        queue.resize(start + 4 * count as usize, 0);
        queue[start..].as_chunks_mut().0.fill(code.line());
    }

    /// Passes back what the link has answered, and lets go of a link that has nothing more to do.
    pub(super) fn poll_answers(&mut self, cx: &mut Context<'_>) -> bool {
        let mut moved = false;
        while self.client_keeps_up()
            && let Outlet::Link(link) = &mut self.outlet
        {
            let until_held = self
                .held_replies
                .front()
                .map_or(u64::MAX, |(after, _)| after.saturating_sub(link.answered()));
            let most = until_held.min(MOST_UNSENT as u64 / 4);
            let Poll::Ready(answer) = link.poll_answer(cx, most, &self.config.limits) else {
                break;
            };
            let (port, answered, settled) = (link.port(), link.answered(), link.is_settled());
            match answer {
                Some(Answer::Confirmed(count)) => self.confirm(port, count),
                Some(Answer::Refused(refusal)) => {
                    link.report(&self.permit.node, &refusal);
                    self.write_reply(&self.session.carried(&self.node().name, port, refusal));
                    if settled && matches!(self.body, Body::Relayed) {
                        // That was an early answer to the body in progress.
                        self.abandon_body();
                        self.body = Body::Dropped(None);
                    }
                }
                None => self.close_outlet(),
            }
            self.release_held(answered);
            moved = true;
        }
        moved
    }

    fn release_held(&mut self, answered: u64) {
        while self.held_replies.front().is_some_and(|(after, _)| *after <= answered)
            && let Some((_, reply)) = self.held_replies.pop_front()
        {
            self.write_reply(&reply);
            if self.held_replies.is_empty() {
                self.held_replies.shrink_to_fit();
            }
        }
    }

    /// Writes replies, and a terminal's frames. Says whether that has made room for other work.
    pub(super) fn poll_client_write(&mut self, cx: &mut Context<'_>) -> bool {
        let was_full = !self.client_keeps_up();
        if self.deaf {
            self.client.discard_unsent();
        }
        let failed = matches!(self.client.poll_flush(cx), Poll::Ready(Err(_)));
        if let Some(receiver) = self.receiver.as_mut().filter(|_| failed) {
            // It may still confirm the frame that went out whole, and takes no other.
            receiver.retire();
        }
        let served =
            self.receiver.as_mut().is_some_and(|receiver| receiver.serve(&mut self.client));
        if failed {
            self.stop_writing();
        }
        failed || served || (was_full && self.client_keeps_up())
    }

    pub(super) fn stop_writing(&mut self) {
        self.deaf = true;
        self.receiver = None;
        self.client.discard_unsent();
    }
}
