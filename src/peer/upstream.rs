//! A session's connection to the next hop: the engine's state for it, joined to a stream.

use std::{
    io,
    sync::Arc,
    task::{Context, Poll},
};

use super::{context::NodeContext, link::Peer, pool::PoolKey};
use crate::{
    engine::{self, Answer, Course, Ending, Failure, OldSession, Wait},
    network::Limits,
    protocol::{Capabilities, Name},
    telemetry::Topic,
    transport::{BufferedStream, Progress, describe_failure},
};

/// A connection to a peer that an offer can be written to, and what earlier sessions left on it.
pub(super) struct LinkConnection {
    pub(super) stream: BufferedStream,
    /// What the answers to its latest offer have shown.
    pub(super) peer: Capabilities,
    pub(super) old_session: Option<OldSession>,
    /// Bodies have gone out that the peer may have yet to read.
    has_carried_bodies: bool,
}

impl From<BufferedStream> for LinkConnection {
    fn from(stream: BufferedStream) -> Self {
        Self { stream, peer: Capabilities::PLAIN, old_session: None, has_carried_bodies: false }
    }
}

/// A session that its far end has accepted, on any stream.
pub(crate) struct Upstream {
    pub(crate) state: engine::Upstream,
    pub(crate) stream: BufferedStream,
    tie: Tie,
}

/// Where a session's stream has come from, and goes back to.
enum Tie {
    None,
    Link(Lease),
    Seal(Box<SealLease>),
}

/// Ties a session's seal to the idle ones for its last node.
pub(crate) struct SealLease {
    pub(crate) node: Arc<NodeContext>,
    pub(crate) limits: Arc<Limits>,
    pub(crate) key: PoolKey,
    pub(crate) last: Name,
    /// Of the seal's path when the session was opened.
    pub(crate) course: Arc<Course>,
}

/// Ties a session's connection to the link that it goes back to.
pub(super) struct Lease {
    peer: Arc<Peer>,
    key: PoolKey,
    client: u64,
    /// The link's count of breaks when the session was opened, if the peer is a neighbour.
    breaks: Option<u32>,
    /// A session before it on the same connection has sent bodies.
    follows_bodies: bool,
}

impl Lease {
    pub(super) fn new(peer: Arc<Peer>, key: PoolKey, client: u64, of: &LinkConnection) -> Self {
        let breaks = peer.config().neighbour().map(|_| peer.health.breaks());
        Self { peer, key, client, breaks, follows_bodies: of.has_carried_bodies }
    }
}

pub(crate) fn lost(error: io::Error) -> Failure {
    Failure::Lost(describe_failure(&error).into())
}

impl Upstream {
    pub(crate) fn new(stream: BufferedStream, far_end: Capabilities) -> Self {
        Self { state: engine::Upstream::new(far_end, stream.written()), stream, tie: Tie::None }
    }

    pub(super) fn leased(stream: BufferedStream, far_end: Capabilities, lease: Lease) -> Box<Self> {
        Box::new(Self { tie: Tie::Link(lease), ..Self::new(stream, far_end) })
    }

    pub(crate) fn sealed(stream: BufferedStream, lease: SealLease) -> Box<Self> {
        Box::new(Self { tie: Tie::Seal(Box::new(lease)), ..Self::new(stream, Capabilities::ALL) })
    }

    pub(crate) fn is_sealed(&self) -> bool {
        matches!(self.tie, Tie::Seal(_))
    }

    fn lease(&self) -> Option<&Lease> {
        if let Tie::Link(lease) = &self.tie { Some(lease) } else { None }
    }

    /// Puts its connection under a fault that a reload has brought.
    pub(crate) fn follow_fault(&mut self) {
        if let Tie::Link(lease) = &self.tie {
            lease.peer.fault.apply(&mut self.stream);
        }
    }

    /// Whether the next body should look for another path, or another connection.
    pub(crate) fn is_stale(&self) -> bool {
        match self.tie {
            Tie::Link(Lease { breaks: Some(_), .. }) | Tie::Seal(_) => {
                self.state.is_stale() || self.is_suspect()
            }
            _ => self.state.is_lost(),
        }
    }

    /// Whether the link has broken since the session was opened.
    fn is_suspect(&self) -> bool {
        let Some(Lease { peer, breaks: Some(breaks), .. }) = self.lease() else { return false };
        *breaks != peer.health.breaks()
    }

    /// Whether it takes bodies, and the socket has yet to take what it was given.
    pub(crate) fn is_congested(&self) -> bool {
        self.state.is_open() && !self.stream.is_flushed()
    }

    /// If the session is in `wait`: a counter that moves with progress.
    pub(crate) fn progress(&self, wait: Wait) -> Option<u64> {
        if wait == Wait::PeerToReport {
            return self.state.expects_notices().then(|| self.stream.received());
        }
        self.state.progress(wait, (!self.stream.is_flushed()).then(|| self.stream.taken()))
    }

    pub(crate) fn begin_body(&mut self, label: Option<&[u8]>) {
        self.state.begin_body(label, self.stream.queue());
    }

    pub(crate) fn write_body(&mut self, chunk: &[u8], last: bool) {
        self.state.write_body(chunk, last, self.stream.queue());
    }

    pub(crate) fn quit(&mut self) {
        self.state.quit(self.stream.queue());
    }

    pub(crate) fn fail(&mut self, failure: Failure) {
        self.state.on_written(self.stream.written());
        self.state.fail(failure);
        self.stream.discard_unsent();
    }

    pub(crate) fn poll_write(&mut self, cx: &mut Context<'_>) -> Progress {
        let outcome = if self.state.wants_shutdown() {
            self.stream.poll_shutdown(cx)
        } else if self.stream.is_flushed() {
            return Progress::Stalled;
        } else {
            self.stream.poll_flush(cx)
        };
        let completed = self.state.on_written(self.stream.written());
        match outcome {
            Poll::Pending => return Progress::made_if(completed > 0),
            Poll::Ready(Ok(())) => self.state.on_shutdown(),
            Poll::Ready(Err(error)) => self.fail(lost(error)),
        }
        Progress::Made
    }

    /// The answer to the next body, or to at most `most` that were all accepted.
    ///
    /// With nothing owed it watches for the peer to close. `None` says that the session is over.
    pub(crate) fn poll_answer(
        &mut self,
        cx: &mut Context<'_>,
        most: u64,
        line_limit: usize,
    ) -> Poll<Option<Answer>> {
        let Self { state, stream, tie } = self;
        state.on_written(stream.written());
        if let Some(answer) = state.confirm_written(most) {
            return Poll::Ready(Some(answer));
        }
        if !state.is_open() && state.is_settled() {
            return Poll::Ready(None);
        }
        // A peer that has gone may have answered first.
        match stream.poll_decode(cx, |input| state.decode(input, most, line_limit)) {
            Poll::Ready(Ok(Ok(answer))) => {
                return Poll::Ready(Some(match (answer, tie) {
                    (Answer::Refused(refusal), Tie::Seal(lease)) => {
                        Answer::Refused(lease.course.lengthen(refusal))
                    }
                    (answer, _) => answer,
                }));
            }
            Poll::Ready(Ok(Err(failure))) => self.fail(failure),
            Poll::Ready(Err(error)) => self.fail(lost(error)),
            Poll::Pending if state.failure().is_none() => return Poll::Pending,
            Poll::Pending => {}
        }
        self.stream.sever();
        let peer = match &self.tie {
            Tie::None => return Poll::Ready(self.state.answer_by_counts(None)),
            Tie::Seal(lease) => return Poll::Ready(self.state.answer_by_counts(Some(&lease.last))),
            Tie::Link(lease) => &lease.peer,
        };
        let answer = self.state.answer_by_counts(peer.config().neighbour());
        if let (Some(Answer::Refused(refusal)), Some(failure)) = (&answer, self.state.failure()) {
            let event =
                format!("answered {} to a body, because its link failed: {failure}", refusal.code);
            peer.node.log.warn(Topic::Link, peer.port, event);
            peer.note_use(Some(failure));
        }
        Poll::Ready(answer)
    }

    /// Whether the next `TO` for this peer may follow on this connection.
    pub(crate) fn may_be_followed(&self) -> bool {
        // The next destination on the same port may have another last node.
        !self.is_sealed()
            && self.state.may_be_followed()
            && (self.state.is_plain() || !self.is_suspect())
    }

    /// The connection, for the next `TO` to follow on. A plain link gets `QUIT` first.
    pub(super) fn into_connection(mut self) -> Option<LinkConnection> {
        let (was_open, old_session) = (self.state.is_open(), self.state.as_old_session());
        if old_session.is_none() {
            self.quit();
        }
        let has_carried_bodies = self.has_carried_bodies();
        was_open.then(|| LinkConnection { old_session, has_carried_bodies, ..self.stream.into() })
    }

    /// Whether its connection has carried a body, which a later one must not overtake.
    fn has_carried_bodies(&self) -> bool {
        self.lease().is_some_and(|lease| lease.follows_bodies) || self.state.has_sent_bodies()
    }

    /// Whether it was dialled under the settings that `key` stands for.
    pub(super) fn has_key(&self, key: PoolKey) -> bool {
        self.lease().is_some_and(|lease| lease.key == key)
    }

    /// Disposes of a settled session: back to the pool once `QUIT` is answered, or else closed.
    pub(crate) fn release(mut self) {
        self.quit();
        let (is_suspect, has_carried_bodies) = (self.is_suspect(), self.has_carried_bodies());
        let Self { state, mut stream, tie } = self;
        let Lease { peer, key, client, .. } = match tie {
            Tie::None => return stream.flush_now(),
            Tie::Seal(lease) => {
                if let Ending::Reuse(far_end) = state.into_ending() {
                    lease.node.recycle(lease.key, stream, far_end, &lease.limits);
                }
                return;
            }
            Tie::Link(lease) => lease,
        };
        let client = has_carried_bodies.then_some(client);
        match state.into_ending() {
            Ending::Reuse(_) if is_suspect => stream.flush_now(),
            Ending::Reuse(far_end) => {
                peer.node.recycle(key, stream, far_end, &peer.config().limits)
            }
            Ending::Linger => peer.linger_close(stream, client),
            Ending::Close => {
                stream.discard_unsent();
                let wait = peer.config().limits.answer_timeout;
                peer.node.shutdown.background_close(stream, move |stream| stream.close(wait));
            }
            Ending::Failed(failure) => {
                let (node, port) = (&peer.node.name, peer.port.number());
                tracing::debug!(%node, port, "link closed: {failure}");
            }
        }
    }
}
