//! Opening a session at a peer: a connection, then the engine's handshake on it.

use std::{
    fmt, io, mem,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::{Instant, timeout_at};

use super::{
    link::{Peer, PeerConfig},
    upstream::{Lease, LinkConnection, Upstream, lost},
};
use crate::{
    engine::{Accepted, Failure, Handshake, LinkState, Offer, Offered, Route, Step, only_messages},
    network::Dials,
    protocol::{Capabilities, Code, Reply},
    telemetry::Topic,
    transport::{BufferedStream, can_leave_tls, leave_tls},
};

/// A session that somebody wants at a peer.
pub(crate) struct Request<'a> {
    pub(crate) route: &'a Route,
    /// Tells the caller from others, so that its sessions on a plain link stay in order.
    pub(crate) client: u64,
    /// The caller's open session at this peer, whose connection the new one follows on. After a
    /// refusal it is here again, if that connection stands.
    pub(crate) follows: &'a mut Option<Box<Upstream>>,
    /// The time that offers to other ports have taken.
    pub(crate) spent: Duration,
}

impl Peer {
    /// Offers a session.
    pub(crate) async fn open(self: &Arc<Self>, request: Request<'_>) -> Offered<Box<Upstream>> {
        let Request { route, client, follows, spent } = request;
        let (config, key) = self.settings();
        let limits = &config.limits;
        if limits.idle_beat().is_some() {
            self.health.wake();
        }
        let offer = Offer::new(&self.node.name, route, limits.answer_timeout, spent);
        let half = offer.timeout / 2;
        let start = Instant::now();
        let mut attempt = Attempt { peer: self, config: &config, offer, start, is_alive: false };
        if let Some(last) = follows.take_if(|last| !last.has_key(key)) {
            last.release();
        }

        let answered = if config.spec.capabilities.is_plain() {
            only_messages(route.with.mode, "a plain link")?;
            self.wait_for_last_session(client, half).await;
            attempt.make(follows.take().and_then(|last| last.into_connection())).await
        } else {
            attempt.offer.check_size(limits.line)?;
            let _pending = self.count_offer(&route.destination, limits, half).await?;
            let last = follows.take();
            let idle = || match last {
                Some(last) => last.into_connection(),
                None => self.node.pool.take(key).map(LinkConnection::from),
            };
            tokio::select! {
                biased;
                failure = self.health.until(LinkState::refusal) => Err(failure),
                answered = async { attempt.make(idle()).await } => answered,
            }
        };
        let (reply, connection) = answered.map_err(|failure| {
            if attempt.offer.blames_link(&failure) {
                self.report_dial_failure(&config, &failure);
            }
            failure.reply(Code::Unreachable, config.neighbour())
        })?;
        self.on_answer(connection.peer);

        // A peer that does not know `WITH` has answered the `TO` as if it were for messages.
        let name: &dyn fmt::Display = config.neighbour().map_or(&config.spec.address, |name| name);
        let fits = if connection.peer.with { Ok(()) } else { only_messages(route.with.mode, name) };
        let lease = Lease::new(self.clone(), key, client, &connection);
        if reply.code.is_accepted() {
            let upstream = Upstream::leased(connection.stream, connection.peer, lease);
            if let Err(refusal) = fits {
                upstream.release();
                return Err(refusal);
            }
            return Ok(Accepted { reply, over: upstream });
        }
        match connection.old_session {
            Some(old) => {
                let upstream = follows.insert(Upstream::leased(connection.stream, old.peer, lease));
                if old.is_stale {
                    upstream.state.mark_stale();
                }
            }
            None => self.node.pool.put(key, connection.stream),
        }
        fits.and(Err(reply))
    }

    fn report_dial_failure(&self, config: &PeerConfig, failure: &Failure) {
        self.note_use(Some(failure));
        self.node.metrics(self.port).inspect(|metrics| metrics.dial_failures.inc());
        // A standby link is tried for any detour, and is not meant to be up.
        if config.spec.is_standby {
            return;
        }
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
    /// The peer has answered a line of the offer.
    is_alive: bool,
}

impl Attempt<'_> {
    async fn make(
        &mut self,
        idle: Option<LinkConnection>,
    ) -> Result<(Reply, LinkConnection), Failure> {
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
                Err(failure) if Offer::is_retried(&failure, self.is_alive) => peer.close_idle(),
                answered => return answered,
            }
        }
        let connection = self.connect().await?;
        self.exchange(connection, timeout).await
    }

    async fn connect(&self) -> Result<LinkConnection, Failure> {
        // A lookup or a spare that is too slow must be named before the offer's own time is up.
        let wait = self.offer.timeout.saturating_sub(self.start.elapsed()).mul_f32(0.9);
        // Boxed, since most offers find a connection and need not carry a dial's state.
        let dial = Box::pin(self.peer.connect(self.config, wait));
        let mut stream = self.by(self.start + self.offer.timeout, dial).await?;
        // A seal's path has to leave its link's TLS, and has nothing to show.
        if let Some(telemetry) =
            self.peer.node.telemetry.as_ref().filter(|_| !self.config.is_sealed)
        {
            telemetry.tap(&self.peer.node.name, self.peer.port, &mut stream);
        }
        Ok(stream.into())
    }

    async fn exchange(
        &mut self,
        mut connection: LinkConnection,
        sign_of_life: Duration,
    ) -> Result<(Reply, LinkConnection), Failure> {
        let stream = &mut connection.stream;
        let sent_at = Instant::now();
        let deadline = self.start + self.offer.timeout;
        if self.config.spec.capabilities.is_plain() {
            let reply = self.offer.write_plain(stream.queue());
            self.by(deadline, async { stream.flush().await.map_err(lost) }).await?;
            return Ok((reply, connection));
        }
        // A seal is TLS itself, so its path need not be encrypted a second time.
        let leaves_tls = self.offer.route.is_seal_path() && can_leave_tls(stream.duplex());
        let handshake = match self.config.neighbour() {
            None => self.offer.write_to_outsider(stream.queue()),
            Some(_) => {
                self.offer.write_to_neighbour(deadline - sent_at, leaves_tls, stream.queue())
            }
        };

        let mut handshake = handshake.following(connection.old_session);
        let first = self.step(stream, &mut handshake);
        let mut step = self.by(deadline.min(sent_at + sign_of_life), first).await?;
        self.is_alive = true;
        self.peer.pending.guard.lock().peer_hides_loops = Some(handshake.hides_loops());
        loop {
            if let Step::Answered(mut reply) = step {
                if mem::take(&mut reply.leaves_tls) && leaves_tls && reply.code.is_accepted() {
                    stream.wrap(leave_tls);
                }
                connection.peer = handshake.peer();
                connection.old_session = handshake.old_session();
                return Ok((reply, connection));
            }
            let start =
                if self.offer.restarts_timeout(handshake.peer()) { sent_at } else { self.start };
            step = self.by(start + self.offer.timeout, self.step(stream, &mut handshake)).await?;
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
