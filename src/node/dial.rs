//! Opening a session on a link: a connection, then `VIA` and `TO`, then the peer's answer.

use std::{io, sync::Arc, time::Duration};

use super::{Node, config::RuntimeConfig, log::Topic, pool::PoolKey, upstream::Link};
use crate::{
    engine::{Dialect, Route, hop_timeout},
    network::PeerSpec,
    protocol::{Code, Port, Reply},
    transport::{BufferedStream, Stream, describe_failure, within},
};

/// Offers `route` to `peer`, and gives the answer, with the link if it was accepted.
///
/// `reuse` is a plain link's connection, on which a new `TO` follows the last session.
pub(super) async fn open(
    node: &Arc<Node>,
    config: &RuntimeConfig,
    peer: &PeerSpec,
    route: &Route,
    reuse: Option<BufferedStream>,
) -> (Reply, Option<Box<Link>>) {
    let key = PoolKey { port: route.port, config_version: config.version };
    let wait = hop_timeout(config.limits.answer_timeout, route.via.hops());
    let offer = Offer { node, config, peer, route, key, wait };
    let outcome = within(wait, "no answer", offer.make(reuse))
        .await
        .map_err(|error| describe_failure(&error));
    if let Some(metrics) = node.metrics(route.port) {
        metrics.note_use(outcome.as_ref().err().map(String::as_str));
        metrics.dial_failures.inc_by(outcome.is_err().into());
    }
    match outcome {
        Ok((answer, wire)) if answer.code.is_accepted() => {
            (answer, Some(Box::new(Link::new(wire, key, peer.dialect, route.via.hops()))))
        }
        Ok((refusal, wire)) => {
            node.pool.put(key, wire);
            (refusal, None)
        }
        Err(reason) => {
            node.log.warn(
                Topic::Dial,
                route.port,
                format_args!("cannot reach {}: {reason}", peer.address),
            );
            (Reply::from(Code::Unreachable).because(reason), None)
        }
    }
}

/// A new connection to `peer`, secured if the link is.
async fn connect(
    node: &Node,
    config: &RuntimeConfig,
    port: Port,
    peer: &PeerSpec,
) -> io::Result<Stream> {
    let dialling = async {
        let stream = node.dialler.dial(port, &peer.address).await?;
        match config.tls(port) {
            Some((credentials, neighbour)) => {
                Box::pin(credentials.connect(neighbour, stream)).await
            }
            None => Ok(stream),
        }
    };
    within(config.limits.connect_timeout, "no connection", dialling).await
}

/// Asks the neighbour on `port` for a sign of life, so that the map can show an idle link down.
pub(super) async fn probe(node: Arc<Node>, config: Arc<RuntimeConfig>, port: Port) {
    let (Some(peer), Some(metrics)) = (config.spec.peer(port), node.metrics(port)) else { return };
    let greeting = async {
        let mut wire = BufferedStream::new(connect(&node, &config, port, peer).await?);
        if peer.dialect == Dialect::WithVia {
            wire.queue().extend_from_slice(b"VIA:\n");
            greet(&mut wire, &config, config.limits.connect_timeout).await?;
        }
        Ok(())
    };
    metrics.note_use(greeting.await.err().map(|error| describe_failure(&error)).as_deref());
}

/// Sends what is queued, which starts with `VIA`, and reads the answer to that line.
async fn greet(
    wire: &mut BufferedStream,
    config: &RuntimeConfig,
    wait: Duration,
) -> io::Result<()> {
    wire.flush().await?;
    match within(wait, "no answer", wire.reply(config.limits.reply_line())).await?.code {
        Code::Forwarded | Code::UnknownCommand => Ok(()),
        Code::OverLimit => Err(io::Error::other("the peer is over a limit")),
        code => Err(out_of_place(code, "VIA")),
    }
}

struct Offer<'a> {
    node: &'a Arc<Node>,
    config: &'a RuntimeConfig,
    peer: &'a PeerSpec,
    route: &'a Route,
    key: PoolKey,
    wait: Duration,
}

impl Offer<'_> {
    async fn make(&self, reuse: Option<BufferedStream>) -> io::Result<(Reply, BufferedStream)> {
        let Self { node, config, peer, route, .. } = self;
        if let Some(mut wire) = reuse.or_else(|| node.pool.take(self.key)) {
            // A peer answers VIA at once, so silence means that it has gone or moved.
            let sign_of_life = config.limits.connect_timeout.min(self.wait / 2);
            match self.exchange(&mut wire, sign_of_life).await {
                Ok(answer) => return Ok((answer, wire)),
                Err(error) if error.kind() == io::ErrorKind::InvalidData => return Err(error),
                Err(_) => node.pool.forget(route.port),
            }
        }
        let mut wire = node.wire(route.port, connect(node, config, route.port, peer).await?);
        Ok((self.exchange(&mut wire, self.wait).await?, wire))
    }

    async fn exchange(
        &self,
        wire: &mut BufferedStream,
        sign_of_life: Duration,
    ) -> io::Result<Reply> {
        let Route { destination, via, .. } = self.route;
        if self.peer.dialect == Dialect::Plain {
            wire.queue().extend_from_slice(format!("TO:{destination}\n").as_bytes());
            return wire.flush().await.map(|()| Code::Forwarded.into());
        }
        let via = via.through(&self.node.name);
        wire.queue()
            .extend_from_slice(format!("VIA:{}\nTO:{destination}\n", via.as_str()).as_bytes());
        greet(wire, self.config, sign_of_life).await?;
        let answer = wire.reply(self.config.limits.reply_line()).await?;
        match answer.code {
            Code::SessionEnded => Err(out_of_place(answer.code, "TO")),
            _ => Ok(answer),
        }
    }
}

fn out_of_place(code: Code, command: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the peer answered {command} with {code}"))
}
