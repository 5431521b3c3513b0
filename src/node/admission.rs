//! Who gets in: the allow list, the connection limit, and the TLS handshake, in that order.

use std::{net::SocketAddr, sync::Arc};

use super::{
    connection::{self, Admitted, QUIET},
    state::Node,
};
use crate::{
    protocol::{Code, Port},
    telemetry::Topic,
    transport::{BufferedStream, Stream, describe_failure, within},
};

/// Serves `stream` as a connection to `port`, on a task of its own.
pub(crate) fn attach(node: &Arc<Node>, port: Port, stream: Stream, from: Option<SocketAddr>) {
    let (config, shutdown) = (node.config(), &node.context.shutdown);
    if from.is_some_and(|from| !config.spec.admits(port, from.ip())) {
        return log_refusal(node, Topic::NotAllowed, port, from, "it is not in the allow list");
    }
    let limit = config.limits.connections;
    let Some(permit) = node.registry.claim(limit) else {
        let why = format!("over the limit of {limit} connections");
        log_refusal(node, Topic::ConnectionLimit, port, from, &why);
        let mut stream = BufferedStream::new(stream);
        stream.queue().extend_from_slice(&Code::OverLimit.line());
        return shutdown.background_close(stream, |stream| stream.close(QUIET));
    };
    let is_tls = config.tls(port).is_some();
    let admitted = Admitted { node: node.clone(), config, permit, port, from };
    if is_tls {
        shutdown.spawn(accept_tls(admitted, stream));
    } else {
        connection::spawn(admitted, stream);
    }
}

fn log_refusal(node: &Node, topic: Topic, port: Port, from: Option<SocketAddr>, why: &str) {
    let from = from.map(|from| format!(" from {from}")).unwrap_or_default();
    node.context.log.warn(topic, port, format_args!("refused a connection{from}: {why}"));
}

async fn accept_tls(admitted: Admitted, stream: Stream) {
    let Admitted { node, config, port, from, .. } = &admitted;
    let Some((credentials, neighbour)) = config.tls(*port) else { return };
    let handshake = credentials.accept(neighbour, stream);
    match within(config.limits.connect_timeout, "no TLS handshake", handshake).await {
        // A new task, because this one is as large as a handshake.
        Ok(stream) => connection::spawn(admitted, stream),
        Err(error) => {
            let why = format!("{} (this port is for {neighbour})", describe_failure(&error));
            log_refusal(node, Topic::Handshake, *port, *from, &why);
        }
    }
}
