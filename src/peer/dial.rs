//! A new connection to a peer.

use super::link::{Peer, PeerConfig};
use crate::{
    engine::Failure,
    transport::{Stream, describe_failure, within},
};

impl Peer {
    /// Dials the peer, and secures the connection if the link is TLS.
    pub(super) async fn connect(&self, config: &PeerConfig) -> Result<Stream, Failure> {
        let dialling = async {
            let stream = self.node.dialler.dial(self.port, &config.spec.address).await?;
            match config.tls() {
                Some((credentials, neighbour)) => {
                    Box::pin(credentials.connect(neighbour, stream)).await
                }
                None => Ok(stream),
            }
        };
        let connected = within(config.limits.connect_timeout, "no connection", dialling).await;
        connected.map_err(|error| Failure::Connect(describe_failure(&error).into()))
    }
}
