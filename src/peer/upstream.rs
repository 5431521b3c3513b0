//! A session's connection to the next hop: the engine's state for it, joined to a stream.

use std::{
    io,
    sync::Arc,
    task::{Context, Poll},
};

use super::{link::Peer, pool::PoolKey};
use crate::{
    engine::{self, Answer, Ending, Failure, OldSession, Wait},
    protocol::Capabilities,
    telemetry::Topic,
    transport::{BufferedStream, Progress, describe_failure},
};

/// A connection to a peer that an offer can be written to, and what earlier sessions left on it.
pub(super) struct LinkConnection {
    pub(super) stream: BufferedStream,
    pub(super) old_session: Option<OldSession>,
    /// Bodies have gone out that the peer may have yet to read.
    has_carried_bodies: bool,
}

impl From<BufferedStream> for LinkConnection {
    fn from(stream: BufferedStream) -> Self {
        Self { stream, old_session: None, has_carried_bodies: false }
    }
}

/// A session that a peer has accepted.
pub(crate) struct Upstream {
    pub(crate) state: engine::Upstream,
    pub(crate) stream: BufferedStream,
    peer: Arc<Peer>,
    key: PoolKey,
    client: u64,
    /// The link's count of breaks when the session was opened, if the peer is a neighbour.
    breaks: Option<u32>,
    /// A session before it on the same connection has sent bodies.
    follows_bodies: bool,
}

pub(crate) fn lost(error: io::Error) -> Failure {
    Failure::Lost(describe_failure(&error).into())
}

impl Upstream {
    pub(super) fn new(
        peer: Arc<Peer>,
        key: PoolKey,
        client: u64,
        LinkConnection { stream, has_carried_bodies, .. }: LinkConnection,
        capabilities: Capabilities,
    ) -> Self {
        let state = engine::Upstream::new(capabilities, stream.written());
        let breaks = peer.config().neighbour().map(|_| peer.health.breaks());
        Self { state, stream, peer, key, client, breaks, follows_bodies: has_carried_bodies }
    }

    /// Puts its connection under a fault that a reload has brought.
    pub(crate) fn follow_fault(&mut self) {
        self.peer.fault.apply(&mut self.stream);
    }

    /// Whether the next body should look for another path, or another connection.
    pub(crate) fn is_stale(&self) -> bool {
        match self.breaks {
            Some(_) => self.state.is_stale() || self.is_suspect(),
            None => self.state.is_lost(),
        }
    }

    /// Whether the link has broken since the session was opened.
    fn is_suspect(&self) -> bool {
        self.breaks.is_some_and(|breaks| breaks != self.peer.health.breaks())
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
        let Self { state, stream, .. } = self;
        state.on_written(stream.written());
        if let Some(answer) = state.confirm_written(most) {
            return Poll::Ready(Some(answer));
        }
        if !state.is_open() && state.is_settled() {
            return Poll::Ready(None);
        }
        // A peer that has gone may have answered first.
        match stream.poll_decode(cx, |input| state.decode(input, most, line_limit)) {
            Poll::Ready(Ok(Ok(answer))) => return Poll::Ready(Some(answer)),
            Poll::Ready(Ok(Err(failure))) => self.fail(failure),
            Poll::Ready(Err(error)) => self.fail(lost(error)),
            Poll::Pending if state.failure().is_none() => return Poll::Pending,
            Poll::Pending => {}
        }
        self.stream.sever();
        let answer = self.state.answer_by_counts(self.peer.config().neighbour());
        if let (Some(Answer::Refused(refusal)), Some(failure)) = (&answer, self.state.failure()) {
            let code = refusal.code;
            self.peer.node.log.warn(
                Topic::Link,
                self.peer.port,
                format_args!("answered {code} to a body, because its link failed: {failure}"),
            );
            self.peer.note_use(Some(failure));
        }
        Poll::Ready(answer)
    }

    /// Whether the next `TO` for this peer may follow on this connection.
    pub(crate) fn may_be_followed(&self) -> bool {
        self.state.may_be_followed() && (self.state.is_plain() || !self.is_suspect())
    }

    /// The connection, for the next `TO` to follow on. A plain link gets `QUIT` first.
    pub(super) fn into_connection(mut self) -> Option<LinkConnection> {
        let (was_open, old_session) = (self.state.is_open(), self.state.as_old_session());
        if old_session.is_none() {
            self.quit();
        }
        let has_carried_bodies = self.has_carried_bodies();
        was_open.then_some(LinkConnection { stream: self.stream, old_session, has_carried_bodies })
    }

    /// Whether its connection has carried a body, which a later one must not overtake.
    fn has_carried_bodies(&self) -> bool {
        self.follows_bodies || self.state.has_sent_bodies()
    }

    /// Whether it was dialled under the settings that `key` stands for.
    pub(super) fn has_key(&self, key: PoolKey) -> bool {
        self.key == key
    }

    /// Disposes of a settled session: back to the pool once `QUIT` is answered, or else closed.
    pub(crate) fn release(mut self) {
        self.quit();
        let (is_suspect, has_carried_bodies) = (self.is_suspect(), self.has_carried_bodies());
        let Self { state, mut stream, peer, key, client, .. } = self;
        let client = has_carried_bodies.then_some(client);
        match state.into_ending() {
            Ending::Reuse(_) if is_suspect => stream.flush_now(),
            Ending::Reuse(capabilities) => peer.recycle(stream, capabilities, key),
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
