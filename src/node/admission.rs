//! Who gets in: the allow list, the connection limit, and the TLS handshake, in that order.

use std::{net::SocketAddr, sync::Arc};

use super::{
    Node, QUIET, config::RuntimeConfig, connection, log::Topic, registry::ConnectionPermit,
};
use crate::{
    protocol::{Code, Port},
    transport::{BufferedStream, Stream, describe_failure, within},
};

impl Node {
    /// Serves `stream` as a connection to `port`, on a task of its own.
    pub(crate) fn attach(self: &Arc<Self>, port: Port, stream: Stream, from: Option<SocketAddr>) {
        let config = self.config();
        if from.is_some_and(|from| !config.spec.admits(port, from.ip())) {
            return self.log_refusal(Topic::NotAllowed, port, from, "it is not in the allow list");
        }
        let limit = config.limits.connections;
        let Some(permit) = ConnectionPermit::claim(self, limit, from.map(|from| from.ip())) else {
            self.log_refusal(
                Topic::ConnectionLimit,
                port,
                from,
                &format!("over the limit of {limit} connections"),
            );
            let mut wire = BufferedStream::new(stream);
            wire.queue().extend_from_slice(&Code::OverLimit.line());
            return self.say_farewell(wire, |wire| wire.close(QUIET));
        };
        match config.tls(port) {
            None => self.tasks.spawn(connection::serve(permit, config, port, stream)),
            Some(_) => self.tasks.spawn(accept_tls(permit, config, port, stream, from)),
        };
    }

    fn log_refusal(&self, topic: Topic, port: Port, from: Option<SocketAddr>, why: &str) {
        let from = from.map(|from| format!(" from {from}")).unwrap_or_default();
        self.log.warn(topic, port, format_args!("refused a connection{from}: {why}"));
    }
}

async fn accept_tls(
    permit: ConnectionPermit,
    config: Arc<RuntimeConfig>,
    port: Port,
    stream: Stream,
    from: Option<SocketAddr>,
) {
    let (node, Some((credentials, neighbour))) = (permit.node.clone(), config.tls(port)) else {
        return;
    };
    let handshake = within(
        config.limits.connect_timeout,
        "no TLS handshake",
        credentials.accept(neighbour, stream),
    );
    match node.stopped.run_until_cancelled(handshake).await {
        // A new task, because this one is as large as a handshake.
        Some(Ok(stream)) => _ = node.tasks.spawn(connection::serve(permit, config, port, stream)),
        Some(Err(error)) => {
            let why = format!("{} (this port is for {neighbour})", describe_failure(&error));
            node.log_refusal(Topic::Handshake, port, from, &why);
        }
        None => {}
    }
}
