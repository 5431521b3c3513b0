//! New connections, to a peer or to the target of a `tcp` application.

use std::{io, net::SocketAddr, sync::atomic::Ordering::Relaxed, time::Duration};

use tokio::{
    io::AsyncWriteExt,
    time::{Instant, timeout},
};

use super::{
    context::NodeContext,
    link::{Peer, PeerConfig},
};
use crate::{
    engine::Failure,
    network::{Dials, Limits, PeerSpec},
    protocol::{Code, Endpoint, Greeting, Port, Selector},
    text::printable,
    transport::{
        BoxFuture, BufferedStream, PlainAnswer, Stream, connect_tls, describe_failure, proxy_for,
        within,
    },
};

/// While a dial has succeeded within this time, one that fails has only been crowded out.
const RECENT: Duration = Duration::from_millis(1500);

impl NodeContext {
    /// Dials `address` for `port`. `set_up` is given the dial before it starts, and shares the
    /// `connect_timeout` with it.
    ///
    /// The `lookup` has a wait of its own, since the far end is not to blame for a slow name server.
    pub(crate) async fn dial<F: Future<Output = io::Result<Stream>>>(
        &self,
        port: Port,
        address: &Endpoint,
        lookup: Duration,
        limits: &Limits,
        set_up: impl FnOnce(BoxFuture<io::Result<Stream>>) -> F,
    ) -> io::Result<BufferedStream> {
        self.dial_addresses(port, self.look_up(address, lookup).await?, limits, set_up).await
    }

    pub(crate) async fn look_up(
        &self,
        address: &Endpoint,
        wait: Duration,
    ) -> io::Result<Vec<SocketAddr>> {
        self.dialler.look_up(address, wait).await
    }

    /// [`Self::dial`], after the lookup.
    pub(crate) async fn dial_addresses<F: Future<Output = io::Result<Stream>>>(
        &self,
        port: Port,
        addresses: Vec<SocketAddr>,
        limits: &Limits,
        set_up: impl FnOnce(BoxFuture<io::Result<Stream>>) -> F,
    ) -> io::Result<BufferedStream> {
        let dial = set_up(self.dialler.dial(port, addresses));
        within(limits.connect_timeout, "no connection", dial).await.map(BufferedStream::new)
    }
}

impl Peer {
    /// A new connection for a session: a dial, or else a spare from a peer that only dials out.
    /// `wait` bounds the lookup, or the wait for a spare.
    pub(super) async fn connect(
        &self,
        config: &PeerConfig,
        wait: Duration,
    ) -> Result<BufferedStream, Failure> {
        if config.spec.dials != Dials::FarEnd {
            return Ok(self.metered(self.dial_for_session(config, wait).await?));
        }
        let lacking = |_| {
            let cause = self.health.refused_certificate().map(|why| format!("; {why}"));
            let cause = cause.unwrap_or_default();
            format!("the peer opened no connection within {wait:.1?}{cause}").into()
        };
        timeout(wait, self.spares.wait()).await.map_err(lacking).map_err(Failure::Connect)
    }

    /// Tries again only if other dials got through meanwhile, so that an outage shows at once.
    async fn dial_for_session(
        &self,
        config: &PeerConfig,
        lookup: Duration,
    ) -> Result<BufferedStream, Failure> {
        if !config.spec.has_heartbeat() {
            return self.dial(config, lookup).await;
        }
        loop {
            let start = Instant::now();
            match self.dial_in_turn(config, lookup).await {
                Err(_) if self.dials.has_succeeded_within(start.elapsed().min(RECENT)) => {}
                dialled => return dialled,
            }
            self.dials.pause().await;
        }
    }

    /// Dials for a spare, and tries again for as long as other dials get through.
    pub(crate) async fn dial_for_spare(
        &self,
        config: &PeerConfig,
    ) -> Result<BufferedStream, Failure> {
        loop {
            let failure = match self.dial_in_turn(config, config.limits.answer_timeout).await {
                Ok(stream) => return Ok(stream),
                Err(failure) => failure,
            };
            self.dials.pause().await;
            if !self.dials.has_succeeded_within(RECENT) {
                return Err(failure);
            }
        }
    }

    async fn dial_in_turn(
        &self,
        config: &PeerConfig,
        lookup: Duration,
    ) -> Result<BufferedStream, Failure> {
        self.dials.run(config.tls().is_some(), Box::pin(self.dial(config, lookup))).await
    }

    /// Dials the peer. After a failure, the next dial goes to the next of its former addresses.
    /// `lookup` bounds the lookup.
    pub(crate) async fn dial(
        &self,
        config: &PeerConfig,
        lookup: Duration,
    ) -> Result<BufferedStream, Failure> {
        let PeerSpec { address, former_addresses, .. } = &config.spec;
        let turn = self.address_turn.load(Relaxed);
        let address = former_addresses.get(turn % (former_addresses.len() + 1)).unwrap_or(address);
        let dialled = self.dial_at(address, config, lookup).await;
        if dialled.is_err() {
            self.address_turn.store(turn.wrapping_add(1), Relaxed);
        }
        dialled
    }

    /// Dials `address`, and secures the connection if the link is TLS.
    pub(crate) async fn dial_at(
        &self,
        address: &Endpoint,
        config: &PeerConfig,
        lookup: Duration,
    ) -> Result<BufferedStream, Failure> {
        let spec = &config.spec;
        let set_up = |dial: BoxFuture<io::Result<Stream>>| async {
            self.fault.pass_dial().await?;
            let mut stream = dial.await?;
            if let Some(neighbour) = spec.neighbour.as_ref().filter(|_| spec.shares_port) {
                stream.write_all(format!("{}\n", Selector(neighbour.port)).as_bytes()).await?;
            }
            match config.tls() {
                Some((credentials, neighbour)) => {
                    Box::pin(connect_tls(credentials, neighbour, stream)).await
                }
                None => Ok(stream),
            }
        };
        let dialled = match proxy_for(address) {
            Some(proxy) => {
                // The proxy has a lookup and a dial of its own to do.
                let (wait, dial) =
                    (2 * config.limits.connect_timeout, proxy.connect(address.clone()));
                within(wait, "no connection through the proxy", set_up(dial))
                    .await
                    .map(BufferedStream::new)
            }
            None => self.node.dial(self.port, address, lookup, &config.limits, set_up).await,
        };
        let mut stream = dialled.map_err(|error| Failure::Connect(explain(&error).into()))?;
        self.fault.apply(&mut stream);
        Ok(stream)
    }
}

/// Why a dial failed. A node that refuses a caller before TLS says why in plain text.
fn explain(error: &io::Error) -> String {
    let answer = PlainAnswer::behind(error);
    let reply = answer.and_then(|answer| Greeting::decode_answer(&mut &answer.0[..])?.ok()?);
    match reply.as_ref().map(|reply| (reply.code, reply.reason())) {
        Some((Code::OverLimit, _)) => "the peer is over its connection limit".into(),
        Some((Code::Unreachable, Some(why))) => {
            let why = printable(why.trim_start_matches("-- ").as_bytes(), 200);
            format!("the peer refused the link before TLS: {why}")
        }
        _ => describe_failure(error),
    }
}
