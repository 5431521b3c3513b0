//! A new connection to a peer.

use std::time::Duration;

use super::link::{Peer, PeerConfig};
use crate::{
    engine::Failure,
    transport::{Stream, describe_failure, within},
};

impl Peer {
    /// Dials the peer, and secures the connection if the link is TLS.
    ///
    /// The lookup has a `wait` of its own, since the peer is not to blame for a slow name server.
    pub(super) async fn connect(
        &self,
        config: &PeerConfig,
        wait: Duration,
    ) -> Result<Stream, Failure> {
        let failed = |error| Failure::Connect(describe_failure(&error).into());
        let dialler = &self.node.dialler;
        let addresses = dialler.look_up(&config.spec.address, wait).await.map_err(failed)?;
        let dialling = async {
            let stream = dialler.dial(self.port, addresses).await?;
            match config.tls() {
                Some((credentials, neighbour)) => {
                    Box::pin(credentials.connect(neighbour, stream)).await
                }
                None => Ok(stream),
            }
        };
        within(config.limits.connect_timeout, "no connection", dialling).await.map_err(failed)
    }
}
