//! The last node's side of a path: the handshake, and then a new seal or an old one.

use super::carrier::Carrier;
use crate::{
    engine::Route,
    node::connection::{Admitted, Arrival, QUIET, spawn},
    seal::{Path, SealedStream, Welcome},
    telemetry::Topic,
    transport::{BufferedStream, describe_failure, within},
};

/// Serves the `raw` stream of a connection whose `route` is a seal's path.
pub(in crate::node::connection) async fn accept(
    admitted: Admitted,
    route: Route,
    raw: BufferedStream,
) {
    let Admitted { node, config, port, .. } = &admitted;
    // The origin is only a claim, until the handshake has proved it.
    let (Some(origin), Some(credentials)) = (&route.with.origin, &config.credentials) else {
        return;
    };
    let (first, limits) = (&origin.node, &config.limits);
    let handshake = Path::accept(raw, *port, credentials, first);
    let (path, hello) = match within(limits.answer_timeout, "no handshake", handshake).await {
        Ok(accepted) => accepted,
        Err(error) => {
            let event = format!("refused a seal from {first}: {}", describe_failure(&error));
            return node.context.log.warn(Topic::Seal, *port, event);
        }
    };
    match node.seals.admit(first, hello, path, limits.link_timeout) {
        Welcome::Resumed => {}
        Welcome::Over(answer, path) => {
            let mut last_words = Vec::new();
            answer.encode(&mut last_words);
            path.close(&last_words, QUIET).await;
        }
        Welcome::New(seal, path) => {
            Carrier::spawn(node.clone(), config.clone(), seal.clone(), hello, path);
            // The path's place under the limit of connections goes to the session inside.
            spawn(Admitted { arrival: Arrival::Seal, ..admitted }, SealedStream::buffered(seal));
        }
    }
}
