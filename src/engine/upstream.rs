//! One session at a next hop: bodies go out, and their answers come back.
//!
//! Bodies are counted as begun, sent and answered. When the connection fails, those counts say
//! exactly which bodies cannot have arrived (400) and which may have (401).

use std::collections::VecDeque;

use bytes::BytesMut;

use super::{failure::Failure, handshake::OldSession, timeouts::Wait};
use crate::protocol::{
    Capabilities, Code, Command, Name, Notice, Reply, write_chunk, write_command, write_data,
};

/// The state of a session that a next hop has accepted.
#[derive(Debug)]
pub(crate) struct Upstream {
    /// A plain peer is not listened to.
    peer: Capabilities,
    state: State,
    /// Bodies whose `DATA` is queued.
    begun: u64,
    /// Bodies whose last LF has been handed to the socket.
    sent: u64,
    answered: u64,
    notices: u64,
    /// The path has failed somewhere beyond the peer.
    is_stale: bool,
    /// The peer has answered a body as if there were no session.
    is_forgotten: bool,
    /// Where in the stream the next byte will stand.
    queued: u64,
    /// Where in the stream each queued body ends, for those not yet sent.
    ends: VecDeque<u64>,
}

#[derive(Debug)]
enum State {
    Open,
    /// `QUIT` is queued.
    Quitting,
    /// The last body has no end, and the stream is to be shut down.
    Cutting,
    Cut,
    /// Boxed, since every idle session has room for this.
    Failed(Box<Failure>),
}

/// What became of the oldest unanswered bodies.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    /// So many in a row were accepted.
    Confirmed(u64),
    /// A store's 102 or 103.
    Stored(Reply),
    Refused(Reply),
}

impl From<Reply> for Answer {
    fn from(reply: Reply) -> Self {
        match reply.code {
            code if code.is_accepted() => Self::Confirmed(1),
            code if code.is_from_store() => Self::Stored(reply),
            _ => Self::Refused(reply),
        }
    }
}

impl From<Result<(), Reply>> for Answer {
    fn from(outcome: Result<(), Reply>) -> Self {
        outcome.map_or_else(Self::Refused, |()| Self::Confirmed(1))
    }
}

/// What to do with the connection of a session that is over.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// It may serve another session once `QUIT` is answered.
    Reuse(Capabilities),
    /// The peer must get the time to read what was confirmed as written.
    Linger,
    /// It ends in mid-body.
    Close,
    Failed(Failure),
}

impl Upstream {
    /// `position` is the number of bytes that the stream has carried so far.
    pub(crate) fn new(peer: Capabilities, position: u64) -> Self {
        Self {
            peer,
            state: State::Open,
            begun: 0,
            sent: 0,
            answered: 0,
            notices: 0,
            is_stale: false,
            is_forgotten: false,
            queued: position,
            ends: VecDeque::new(),
        }
    }

    pub(crate) fn is_plain(&self) -> bool {
        self.peer.is_plain()
    }

    /// Whether the next `TO` for this peer may follow on this connection.
    pub(crate) fn may_be_followed(&self) -> bool {
        self.is_plain() || self.as_old_session().is_some()
    }

    /// This session, if a `TO` that follows needs no `QUIT` before it.
    ///
    /// The peer must then keep this session after a 3xx, which only one that knows `VIA` is trusted
    /// to do.
    pub(crate) fn as_old_session(&self) -> Option<OldSession> {
        let is_sound = self.is_open() && self.is_settled() && !self.is_stale();
        (is_sound && self.peer.via).then_some(OldSession { peer: self.peer, is_stale: false })
    }

    /// The path has failed somewhere beyond the peer.
    pub(crate) fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    /// Whether it takes bodies.
    pub(crate) fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }

    /// Whether every body has its answer.
    pub(crate) fn is_settled(&self) -> bool {
        self.answered == self.begun
    }

    /// Whether the next body should look for another path.
    pub(crate) fn is_stale(&self) -> bool {
        self.is_stale || self.is_lost()
    }

    /// Whether the connection has failed, or the peer no longer has the session.
    pub(crate) fn is_lost(&self) -> bool {
        self.is_forgotten || self.failure().is_some()
    }

    /// Whether the peer owes an answer, and sends notices meanwhile.
    pub(crate) fn expects_notices(&self) -> bool {
        self.peer.notices && !self.is_settled()
    }

    pub(crate) fn has_sent_bodies(&self) -> bool {
        self.sent > 0
    }

    /// Whether the stream must be shut down, so that the peer drops an unfinished body.
    pub(crate) fn wants_shutdown(&self) -> bool {
        matches!(self.state, State::Cutting)
    }

    pub(crate) fn failure(&self) -> Option<&Failure> {
        if let State::Failed(failure) = &self.state { Some(failure) } else { None }
    }

    /// If the session is in `wait`: a counter that moves with progress. `unsent` is `Some`, with
    /// the bytes that the peer has taken, while there are more for it.
    pub(crate) fn progress(&self, wait: Wait, unsent: Option<u64>) -> Option<u64> {
        match wait {
            // A peer reads no further while it delivers an earlier body.
            Wait::PeerToRead if self.answered < self.sent => None,
            Wait::PeerToRead => {
                unsent.map(|taken| taken.wrapping_add(self.answered + self.notices))
            }
            Wait::PeerToAnswer => (self.answered < self.sent).then_some(self.answered),
            _ => None,
        }
    }

    pub(crate) fn begin_body(&mut self, label: Option<&[u8]>, out: &mut BytesMut) {
        self.begun += 1;
        self.queue(out, |out| write_data(label, out));
    }

    /// After a failure the body goes nowhere, and is answered 400 in its turn.
    pub(crate) fn write_body(&mut self, chunk: &[u8], last: bool, out: &mut BytesMut) {
        self.queue(out, |out| write_chunk(chunk, last, out));
        if last && self.is_open() {
            self.ends.push_back(self.queued);
        }
    }

    fn queue(&mut self, out: &mut BytesMut, write: impl FnOnce(&mut BytesMut)) {
        if self.is_open() {
            let before = out.len();
            write(out);
            self.queued += (out.len() - before) as u64;
        }
    }

    /// Counts a body that ends `offset` bytes into a run that goes out unchanged.
    #[inline]
    pub(super) fn end_in_run(&mut self, offset: usize) {
        self.ends.push_back(self.queued + offset as u64);
    }

    /// Counts a run of `length` bytes, in which `bodies` began.
    pub(super) fn finish_run(&mut self, length: usize, bodies: u64) {
        self.queued += length as u64;
        self.begun += bodies;
    }

    pub(crate) fn quit(&mut self, out: &mut BytesMut) {
        self.queue(out, |out| write_command(Command::Quit, out));
        self.leave_open(State::Quitting);
    }

    /// Gives up the body in progress, so that no hop delivers it. Earlier ones are still answered.
    pub(crate) fn abort_body(&mut self) {
        self.begun -= 1;
        self.leave_open(State::Cutting);
    }

    fn leave_open(&mut self, state: State) {
        if self.is_open() {
            self.state = state;
        }
    }

    pub(crate) fn on_shutdown(&mut self) {
        if self.wants_shutdown() {
            self.state = State::Cut;
        }
    }

    /// The socket has taken `total` bytes in all. Gives the number of bodies that this completes.
    #[inline]
    pub(crate) fn on_written(&mut self, total: u64) -> usize {
        let done = self.ends.partition_point(|&end| end <= total);
        self.sent += done as u64;
        if done == self.ends.len() {
            self.ends = VecDeque::new();
        } else {
            self.ends.drain(..done);
        }
        done
    }

    /// Nothing more will be written. The first failure is the one that is reported.
    pub(crate) fn fail(&mut self, failure: Failure) {
        if self.failure().is_none() {
            self.state = State::Failed(Box::new(failure));
            self.ends = VecDeque::new();
        }
    }

    /// On a plain link: confirms at most `most` bodies that have been written.
    pub(crate) fn confirm_written(&mut self, most: u64) -> Option<Answer> {
        let count = if self.is_plain() { self.confirmable(most) } else { 0 };
        self.confirm(count)
    }

    /// Takes the next answer off `input`, or at most `most` confirmations in a row. `None` asks
    /// for more bytes. After an error, nothing that the peer says is in step.
    pub(crate) fn decode(
        &mut self,
        input: &mut &[u8],
        most: u64,
        limit: usize,
    ) -> Option<Result<Answer, Failure>> {
        if self.is_plain() {
            *input = &[];
            return None;
        }
        while self.peer.notices
            && let Some(notice) = Notice::decode(input)
        {
            self.notices += 1;
            match notice {
                Notice::Busy => {}
                Notice::Stale => self.is_stale = true,
                Notice::Closed => {
                    let failure = Failure::Lost("the peer closed the connection".into());
                    self.fail(failure.clone());
                    // What it has not answered cannot have arrived.
                    self.sent = self.sent.min(self.answered);
                    return Some(Err(failure));
                }
            }
        }
        let is_confirmation = |line: &&[u8; 4]| matches!(line, [b'1', b'0', b'0' | b'1', b'\n']);
        let lines = input.as_chunks::<4>().0.iter().take(self.confirmable(most) as usize);
        let count = lines.take_while(is_confirmation).count();
        *input = &input[4 * count..];
        self.confirm(count as u64).map(Ok).or_else(|| {
            let reply = self.peer.decode(input, limit).transpose()?;
            Some(reply.map_err(Failure::from).and_then(|reply| self.on_reply(reply)))
        })
    }

    fn on_reply(&mut self, reply: Reply) -> Result<Answer, Failure> {
        let is_early = self.answered >= self.sent;
        let is_in_turn = match reply.code {
            // After a 300 the peer has taken the body for commands.
            Code::SessionEnded | Code::UnknownCommand => false,
            _ if self.is_settled() => false,
            Code::ApplicationFailed if is_early => self.peer.with,
            code => !is_early || code.may_come_early(),
        };
        if !is_in_turn {
            let what = format!("the peer sent {} out of turn", reply.code);
            return Err(Failure::Protocol(what.into()));
        }
        self.answered += 1;
        self.is_stale |= matches!(reply.code, Code::Unreachable | Code::Unconfirmed);
        self.is_forgotten |= reply.code == Code::NoSession;
        if is_early && self.is_settled() {
            // The rest of that body would only be dropped.
            self.leave_open(State::Cutting);
        }
        Ok(reply.into())
    }

    /// The answer to the oldest body, once the peer of a failed session has no more to say.
    pub(crate) fn answer_by_counts(&mut self, neighbour: Option<&Name>) -> Option<Answer> {
        let failure = self.failure().filter(|_| !self.is_settled())?;
        let code = if self.answered < self.sent { Code::Unconfirmed } else { Code::Unreachable };
        let refusal = failure.reply(code, neighbour);
        self.answered += 1;
        Some(Answer::Refused(refusal))
    }

    fn confirmable(&self, most: u64) -> u64 {
        self.sent.saturating_sub(self.answered).min(most)
    }

    fn confirm(&mut self, count: u64) -> Option<Answer> {
        self.answered += count;
        (count > 0).then_some(Answer::Confirmed(count))
    }

    /// For a settled session whose `QUIT` has been asked for.
    pub(crate) fn into_ending(self) -> Ending {
        match self.state {
            State::Failed(failure) => Ending::Failed(*failure),
            _ if self.peer.is_plain() => Ending::Linger,
            State::Quitting => Ending::Reuse(self.peer),
            State::Open | State::Cutting | State::Cut => Ending::Close,
        }
    }
}
