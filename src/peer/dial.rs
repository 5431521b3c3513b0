//! A new connection to a peer.

use std::time::Duration;

use tokio::{io::AsyncWriteExt, time::timeout};

use super::link::{Peer, PeerConfig};
use crate::{
    engine::Failure,
    network::Dials,
    protocol::Selector,
    transport::{BufferedStream, describe_failure, within},
};

impl Peer {
    /// A new connection for a session: a dial, or else a spare from a peer that only dials out.
    /// `wait` bounds the lookup, or the wait for a spare.
    pub(super) async fn connect(
        &self,
        config: &PeerConfig,
        wait: Duration,
    ) -> Result<BufferedStream, Failure> {
        if config.spec.dials != Dials::FarEnd {
            return Ok(self.metered(self.dial(config, wait).await?));
        }
        let lacking = |_| format!("the peer opened no connection within {wait:.1?}").into();
        timeout(wait, self.spares.wait()).await.map_err(lacking).map_err(Failure::Connect)
    }

    /// Dials the peer, and secures the connection if the link is TLS.
    ///
    /// The `lookup` has a wait of its own, since the peer is not to blame for a slow name server.
    pub(crate) async fn dial(
        &self,
        config: &PeerConfig,
        lookup: Duration,
    ) -> Result<BufferedStream, Failure> {
        let failed = |error| Failure::Connect(describe_failure(&error).into());
        let (dialler, spec) = (&self.node.dialler, &config.spec);
        let addresses = dialler.look_up(&spec.address, lookup).await.map_err(failed)?;
        let dialling = async {
            self.fault.pass_dial().await?;
            let mut stream = dialler.dial(self.port, addresses).await?;
            if let Some(neighbour) = spec.neighbour.as_ref().filter(|_| spec.shares_port) {
                stream.write_all(format!("{}\n", Selector(neighbour.port)).as_bytes()).await?;
            }
            match config.tls() {
                Some((credentials, neighbour)) => {
                    Box::pin(credentials.connect(neighbour, stream)).await
                }
                None => Ok(stream),
            }
        };
        let dialled = within(config.limits.connect_timeout, "no connection", dialling).await;
        let mut stream = BufferedStream::new(dialled.map_err(failed)?);
        stream.suffer(&self.fault);
        Ok(stream)
    }
}
