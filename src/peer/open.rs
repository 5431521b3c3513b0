//! Opening a session at a peer: a connection, then the engine's handshake on it.

use std::{
    fmt, io,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::{Instant, timeout_at};

use super::{
    link::{Peer, PeerConfig},
    upstream::{LinkConnection, Upstream, lost},
};
use crate::{
    engine::{Failure, Handshake, LinkState, Offer, OldSession, Route, Step, only_messages},
    network::Dials,
    protocol::{Capabilities, Reply},
    telemetry::Topic,
    transport::BufferedStream,
};

/// A session that somebody wants at a peer.
pub(crate) struct Request<'a> {
    pub(crate) route: &'a Route,
    /// Tells the caller from others, so that its sessions on a plain link stay in order.
    pub(crate) client: u64,
    /// The caller's open session at this peer, whose connection the new one follows on.
    pub(crate) follows: Option<Box<Upstream>>,
    /// The time that offers to other ports have taken.
    pub(crate) spent: Duration,
}

/// A connection on which an offer has been answered.
struct Answered {
    reply: Reply,
    connection: LinkConnection,
    /// `None` on a plain link.
    handshake: Option<Handshake>,
}

impl Peer {
    /// Offers a session. Gives the peer's answer, with the upstream if it has accepted. A refusal
    /// comes with that of the session which the offer was to follow, if its connection stands.
    pub(crate) async fn open(
        self: &Arc<Self>,
        Request { route, client, mut follows, spent }: Request<'_>,
    ) -> Result<(Reply, Option<Box<Upstream>>), Failure> {
        let (config, key) = self.settings();
        let limits = &config.limits;
        let offer = Offer::new(&self.node.name, route, limits.answer_timeout, spent);
        let mut attempt = Attempt { peer: self, config: &config, offer, start: Instant::now() };
        let half = attempt.offer.timeout / 2;

        follows.take_if(|last| !last.has_key(key)).into_iter().for_each(|last| last.release());

        let mode = route.with.mode;
        let outcome = if config.spec.capabilities.is_plain() {
            // Only a session for messages follows another, so there is none to give back.
            if let Some(refusal) = only_messages(mode, "a plain link") {
                return Ok((refusal, None));
            }
            self.wait_for_last_session(client, half).await;
            attempt.make(follows.and_then(|last| last.into_connection())).await
        } else if let Some(refusal) = attempt.offer.overflow(limits.line) {
            return Ok((refusal, follows));
        } else {
            let most = limits.hops.min(limits.connections.div_ceil(4));
            match self.loop_guard.enter(&route.destination, most, half).await {
                Ok(_pending) => {
                    let idle = || match follows {
                        Some(last) => last.into_connection(),
                        None => self.node.pool.take(key).map(LinkConnection::from),
                    };
                    tokio::select! {
                        biased;
                        failure = self.health.until(LinkState::refusal) => Err(failure),
                        outcome = async { attempt.make(idle()).await } => outcome,
                    }
                }
                Err(refusal) => {
                    let event = refusal.reason().unwrap_or_default();
                    self.node.log.warn(Topic::Loop, self.port, event);
                    return Ok((refusal, follows));
                }
            }
        };

        let Answered { reply, connection, handshake } = outcome.inspect_err(|failure| {
            if attempt.offer.blames_link(failure) {
                self.report_dial_failure(&config, failure);
            }
        })?;
        let capabilities = handshake.as_ref().map_or(Capabilities::PLAIN, Handshake::peer);
        self.on_answer(capabilities);
        let old = handshake.and_then(|handshake| handshake.old_session());
        let session = |connection, known| {
            Box::new(Upstream::new(self.clone(), key, client, connection, known))
        };
        let upstream = match old {
            _ if reply.code.is_accepted() => Some(session(connection, capabilities)),
            Some(OldSession { peer, is_stale }) => {
                let mut old = session(connection, peer);
                if is_stale {
                    old.state.mark_stale();
                }
                Some(old)
            }
            None => {
                self.node.pool.put(key, connection.stream);
                None
            }
        };
        // A peer that does not know `WITH` has answered the `TO` as if it were for messages.
        let peer: &dyn fmt::Display = config.neighbour().map_or(&config.spec.address, |name| name);
        if !capabilities.with
            && let Some(refusal) = only_messages(mode, peer)
        {
            upstream.into_iter().for_each(|upstream| upstream.release());
            return Ok((refusal, None));
        }
        Ok((reply, upstream))
    }

    fn report_dial_failure(&self, config: &PeerConfig, failure: &Failure) {
        self.note_use(Some(failure));
        self.node.metrics(self.port).inspect(|metrics| metrics.dial_failures.inc());
        let event = match config.neighbour().filter(|_| config.spec.dials == Dials::FarEnd) {
            Some(name) => format!("cannot reach {name}: {failure}"),
            None => format!("cannot reach {}: {failure}", config.spec.address),
        };
        self.node.log.warn(Topic::Dial, self.port, event);
    }
}

/// One offer, on an idle connection if that works and else on a new one.
struct Attempt<'a> {
    peer: &'a Peer,
    config: &'a PeerConfig,
    offer: Offer<'a>,
    start: Instant,
}

impl Attempt<'_> {
    async fn make(&mut self, idle: Option<LinkConnection>) -> Result<Answered, Failure> {
        let Self { peer, config, .. } = *self;
        let timeout = self.offer.timeout;
        let idle = match idle {
            // A spare has lain idle too, and may be dead.
            None if config.spec.dials == Dials::FarEnd => Some(self.connect().await?),
            idle => idle,
        };
        if let Some(mut idle) = idle {
            peer.fault.apply(&mut idle.stream);
            // A peer answers VIA at once, so silence means that it has gone or moved.
            match self.exchange(idle, config.limits.connect_timeout.min(timeout / 2)).await {
                Err(Stage::BeforeSignOfLife(Failure::Protocol(why)))
                | Err(Stage::Later(Failure::Protocol(why))) => return Err(Failure::Protocol(why)),
                Err(Stage::Later(failure @ Failure::OfferTimeout(_))) => return Err(failure),
                Err(_) => peer.close_idle(),
                Ok(answered) => return Ok(answered),
            }
        }
        let answered = self.exchange(self.connect().await?, timeout).await;
        answered.map_err(|(Stage::BeforeSignOfLife(failure) | Stage::Later(failure))| failure)
    }

    async fn connect(&self) -> Result<LinkConnection, Failure> {
        // A lookup or a spare that is too slow must be named before the offer's own time is up.
        let wait = self.offer.timeout.saturating_sub(self.start.elapsed()).mul_f32(0.9);
        // Boxed, since most offers find a connection and need not carry a dial's state.
        let dial = Box::pin(self.peer.connect(self.config, wait));
        self.by(self.start + self.offer.timeout, dial).await.map(LinkConnection::from)
    }

    async fn exchange(
        &self,
        mut connection: LinkConnection,
        sign_of_life: Duration,
    ) -> Result<Answered, Stage> {
        let (offer, spec, stream) = (&self.offer, &self.config.spec, &mut connection.stream);
        let (sent_at, deadline) = (Instant::now(), self.start + offer.timeout);
        let handshake = match (spec.capabilities.is_plain(), &spec.neighbour) {
            (true, _) => {
                let reply = offer.write_plain(stream.queue());
                let written = async { stream.flush().await.map_err(lost) };
                self.by(deadline, written).await.map_err(Stage::BeforeSignOfLife)?;
                return Ok(Answered { reply, connection, handshake: None });
            }
            (false, None) => offer.write_to_outsider(stream.queue()),
            (false, Some(_)) => offer.write_to_neighbour(deadline - sent_at, stream.queue()),
        };

        let mut handshake = handshake.following(connection.old_session);
        let first = self.step(stream, &mut handshake);
        let first = self.by(deadline.min(sent_at + sign_of_life), first).await;
        let mut step = first.map_err(Stage::BeforeSignOfLife)?;
        self.peer.loop_guard.set_peer_hides_loops(handshake.hides_loops());
        loop {
            if let Step::Answered(reply) = step {
                return Ok(Answered { reply, connection, handshake: Some(handshake) });
            }
            let start = if offer.restarts_timeout(handshake.peer()) { sent_at } else { self.start };
            let next = self.step(stream, &mut handshake);
            step = self.by(start + offer.timeout, next).await.map_err(Stage::Later)?;
        }
    }

    async fn step(
        &self,
        stream: &mut BufferedStream,
        handshake: &mut Handshake,
    ) -> Result<Step, Failure> {
        let limit = self.config.limits.reply_line();
        stream.flush().await.map_err(lost)?;
        let step = stream.decode(|input| handshake.decode(input, limit)).await;
        step.map_err(|error| handshake.explain(lost(error)))?
    }

    async fn by<T>(
        &self,
        deadline: Instant,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        timeout_at(deadline, work).await.unwrap_or(Err(Failure::OfferTimeout(self.offer.timeout)))
    }
}

/// When an exchange failed.
enum Stage {
    BeforeSignOfLife(Failure),
    Later(Failure),
}

/// The next reply line, of at most `limit` bytes. The end of the stream is an error.
pub(crate) fn poll_reply(
    stream: &mut BufferedStream,
    cx: &mut Context<'_>,
    capabilities: Capabilities,
    limit: usize,
) -> Poll<io::Result<Reply>> {
    let reply = stream.poll_decode(cx, |input| capabilities.decode(input, limit).transpose());
    reply.map(|reply| reply?.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error)))
}
