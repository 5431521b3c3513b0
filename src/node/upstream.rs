//! A session's connection to the next hop: bodies go out, and their answers come back.
//!
//! A link counts bodies as begun, sent and answered. When it fails, those counts say exactly which
//! bodies cannot have arrived (400) and which may have (401).

use std::{
    collections::VecDeque,
    fmt,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::time::timeout;

use super::{Node, log::Topic, pool::PoolKey};
use crate::{
    engine::{Dialect, hop_timeout},
    network::Limits,
    protocol::{BODY_END, Code, DATA_LINE, Port, QUIT_LINE, Reply},
    transport::{BufferedStream, describe_failure},
};

pub(super) struct Link {
    wire: BufferedStream,
    key: PoolKey,
    dialect: Dialect,
    /// How far this node is from the sender.
    hops: usize,
    state: State,
    /// Bodies whose `DATA` is queued.
    begun: u64,
    /// Bodies whose last LF has been handed to the socket.
    sent: u64,
    answered: u64,
    /// Where in the stream each queued body ends, for those not yet sent.
    ends: VecDeque<u64>,
}

enum State {
    Open,
    /// `QUIT` is queued.
    Quitting,
    /// The last body has no end, and the stream is to be shut down.
    Cutting,
    Cut,
    Failed(Box<str>),
}

pub(super) enum Answer {
    /// So many bodies in a row were accepted.
    Confirmed(u64),
    Refused(Reply),
}

impl Link {
    pub(super) fn new(wire: BufferedStream, key: PoolKey, dialect: Dialect, hops: usize) -> Self {
        let ends = VecDeque::new();
        Self { wire, key, dialect, hops, state: State::Open, begun: 0, sent: 0, answered: 0, ends }
    }

    pub(super) fn port(&self) -> Port {
        self.key.port
    }

    pub(super) fn wire(&self) -> &BufferedStream {
        &self.wire
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }

    /// Whether the socket has yet to take what it was given.
    pub(super) fn is_congested(&self) -> bool {
        !self.wire.is_flushed()
    }

    /// Whether every body has its answer.
    pub(super) fn is_settled(&self) -> bool {
        self.answered >= self.begun
    }

    pub(super) fn awaits_answer(&self) -> bool {
        self.answered < self.sent
    }

    pub(super) fn begun(&self) -> u64 {
        self.begun
    }

    pub(super) fn answered(&self) -> u64 {
        self.answered
    }

    pub(super) fn written(&self) -> u64 {
        self.wire.written()
    }

    pub(super) fn patience(&self, timeout: Duration) -> Duration {
        hop_timeout(timeout, self.hops)
    }

    pub(super) fn begin_body(&mut self) {
        self.note_begin();
        self.queue(DATA_LINE);
    }

    pub(super) fn push_chunk(&mut self, chunk: &[u8], last: bool) {
        self.queue(chunk);
        if last {
            self.queue(BODY_END);
            self.note_end(0);
        }
    }

    /// Counts a `DATA` in the run that [`Self::send_run`] will get.
    #[inline]
    pub(super) fn note_begin(&mut self) {
        self.begun += 1;
    }

    /// Counts a body that ends `offset` bytes into the run that [`Self::send_run`] will get.
    #[inline]
    pub(super) fn note_end(&mut self, offset: usize) {
        if self.is_open() {
            self.ends.push_back(self.position(offset));
        }
    }

    /// For an open link: counts whole `DATA` commands by where they end, from `offset` in the run.
    #[inline]
    pub(super) fn note_whole_bodies(&mut self, offset: usize) -> impl FnMut(usize) {
        let start = self.position(offset);
        move |end| {
            self.begun += 1;
            self.ends.push_back(start + end as u64);
        }
    }

    /// Where in the stream the byte at `offset` of the next run will be.
    #[inline]
    fn position(&self, offset: usize) -> u64 {
        self.wire.written() + (self.wire.unsent() + offset) as u64
    }

    /// Sends on a stretch of the client's input as it stands.
    pub(super) fn send_run(
        &mut self,
        cx: &mut Context<'_>,
        run: &[u8],
        client: &mut BufferedStream,
    ) {
        match self.wire.send(cx, run, client) {
            Ok(()) => self.count_sent(),
            Err(error) => self.fail(describe_failure(&error)),
        }
    }

    fn queue(&mut self, bytes: &[u8]) {
        if self.is_open() {
            self.wire.queue().extend_from_slice(bytes);
        }
    }

    pub(super) fn quit(&mut self) {
        if self.is_open() {
            self.queue(QUIT_LINE);
            self.state = State::Quitting;
        }
    }

    /// Gives up the body in progress, so that no hop delivers it. Earlier ones are still answered.
    pub(super) fn cut(&mut self) {
        self.begun -= 1;
        if self.is_open() {
            self.state = State::Cutting;
        }
    }

    pub(super) fn fail(&mut self, reason: impl fmt::Display) {
        if !matches!(self.state, State::Failed(_)) {
            self.count_sent();
            self.state = State::Failed(reason.to_string().into());
            self.ends = VecDeque::new();
            self.wire.discard_unsent();
        }
    }

    /// Writes what it can, and says whether anything changed.
    pub(super) fn poll_write(&mut self, cx: &mut Context<'_>) -> bool {
        let progress = match self.state {
            State::Cutting => self.wire.poll_shutdown(cx),
            State::Open | State::Quitting if self.is_congested() => self.wire.poll_flush(cx),
            _ => return false,
        };
        let sent_before = self.sent;
        self.count_sent();
        match progress {
            Poll::Pending => return self.sent > sent_before,
            Poll::Ready(Err(error)) => self.fail(describe_failure(&error)),
            Poll::Ready(Ok(())) if matches!(self.state, State::Cutting) => self.state = State::Cut,
            Poll::Ready(Ok(())) => {}
        }
        true
    }

    fn count_sent(&mut self) {
        let done = self.ends.partition_point(|&end| end <= self.wire.written());
        self.sent += done as u64;
        if done == self.ends.len() {
            self.ends = VecDeque::new();
        } else {
            self.ends.drain(..done);
        }
    }

    /// The answer to the next body, or to at most `most` that were all accepted.
    ///
    /// With nothing owed it watches for the peer to close, and `None` says that it has.
    pub(super) fn poll_answer(
        &mut self,
        cx: &mut Context<'_>,
        most: u64,
        limits: &Limits,
    ) -> Poll<Option<Answer>> {
        loop {
            let confirmable = self.sent.saturating_sub(self.answered).min(most);
            if self.dialect == Dialect::Plain && confirmable > 0 {
                self.answered += confirmable;
                return Poll::Ready(Some(Answer::Confirmed(confirmable)));
            }
            if !self.is_open() && self.is_settled() {
                return Poll::Ready(None);
            }
            if let State::Failed(reason) = &self.state {
                let reason = reason.clone();
                return Poll::Ready(Some(self.last_answer(cx, confirmable, limits, &reason)));
            }
            match ready!(self.poll_peer(cx, confirmable, limits)) {
                Ok(Some(answer)) => return Poll::Ready(Some(answer)),
                Ok(None) => {}
                Err(reason) => {
                    self.fail(reason);
                    self.wire.sever();
                }
            }
        }
    }

    /// A peer that has gone may have answered first; otherwise the counts decide.
    fn last_answer(
        &mut self,
        cx: &mut Context<'_>,
        confirmable: u64,
        limits: &Limits,
        reason: &str,
    ) -> Answer {
        if let Poll::Ready(Ok(Some(answer))) = self.poll_peer(cx, confirmable, limits) {
            return answer;
        }
        self.wire.sever();
        let code = if self.awaits_answer() { Code::Unconfirmed } else { Code::Unreachable };
        self.answered += 1;
        Answer::Refused(Reply::from(code).because(reason))
    }

    /// Reads one answer. `None` is a plain peer's talk, which is dropped.
    fn poll_peer(
        &mut self,
        cx: &mut Context<'_>,
        confirmable: u64,
        limits: &Limits,
    ) -> Poll<Result<Option<Answer>, String>> {
        let input = ready!(self.wire.poll_input(cx)).map_err(|error| describe_failure(&error))?;
        let input = input.ok_or("connection closed")?;
        if self.dialect == Dialect::Plain {
            return Poll::Ready(Ok(None));
        }
        let (lines, _) = input.bytes().as_chunks::<4>();
        let is_confirmation = |line: &&[u8; 4]| matches!(line, [b'1', b'0', b'0' | b'1', b'\n']);
        let confirmed = lines.iter().take(confirmable as usize).take_while(is_confirmation).count();
        let left = input.bytes().len() - 4 * confirmed;
        self.wire.keep(input, left);
        if confirmed > 0 {
            self.answered += confirmed as u64;
            return Poll::Ready(Ok(Some(Answer::Confirmed(confirmed as u64))));
        }

        let reply = ready!(self.wire.poll_reply(cx, limits.reply_line()))
            .map_err(|error| describe_failure(&error))?;
        let answer = match reply.code {
            // After a 300 the peer has taken the body for commands, and nothing it says is in step.
            Code::SessionEnded | Code::UnknownCommand => None,
            Code::Unreachable | Code::OverLimit if !self.is_settled() => {
                Some(Answer::Refused(reply.clone()))
            }
            _ if !self.awaits_answer() => None,
            code if code.is_accepted() => Some(Answer::Confirmed(1)),
            _ => Some(Answer::Refused(reply.clone())),
        };
        let answer = answer.ok_or_else(|| format!("the peer sent {} out of turn", reply.code))?;
        self.answered += 1;
        Poll::Ready(Ok(Some(answer)))
    }

    /// The connection of a plain link, with `QUIT` queued, for the next `TO` to follow on.
    pub(super) fn into_wire(mut self) -> Option<BufferedStream> {
        self.quit();
        matches!(self.state, State::Quitting).then_some(self.wire)
    }

    pub(super) fn is_plain(&self) -> bool {
        self.dialect == Dialect::Plain
    }

    /// Disposes of a settled link: back to the pool once `QUIT` is answered, or else closed.
    pub(super) fn release(mut self, node: &Arc<Node>, limits: &Limits) {
        self.quit();
        let Self { mut wire, key, .. } = self;
        let (wait, limit) = (limits.answer_timeout, limits.reply_line());
        match (self.state, self.dialect) {
            (State::Failed(reason), _) => {
                tracing::debug!(node = %node.name, port = key.port.number(), "link closed: {reason}");
            }
            (State::Quitting, Dialect::WithVia) => {
                let owner = node.clone();
                node.say_farewell(wire, move |mut wire| async move {
                    let answer = async { wire.flush().await.and(wire.reply(limit).await) };
                    if let Ok(Ok(Reply { code: Code::SessionEnded, .. })) =
                        timeout(wait, answer).await
                    {
                        owner.pool.put(key, wire);
                    }
                });
            }
            (State::Quitting | State::Cutting | State::Cut, Dialect::Plain) => {
                node.see_off(wire, key.port, limits.stall_timeout)
            }
            (State::Open | State::Cutting | State::Cut, _) => {
                wire.discard_unsent();
                node.say_farewell(wire, move |wire| wire.close(wait));
            }
        }
    }

    /// Logs a refusal that this node had to make up itself.
    pub(super) fn report(&self, node: &Node, refusal: &Reply) {
        if let (State::Failed(reason), []) = (&self.state, refusal.path()) {
            let event = format_args!(
                "answered {} to a body, because its link failed: {reason}",
                refusal.code
            );
            node.log.warn(Topic::Link, self.port(), event);
            node.metrics(self.port()).inspect(|metrics| metrics.note_use(Some(reason)));
        }
    }
}
