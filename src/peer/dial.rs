//! New connections, to a peer or to the target of a `tcp` application.

use std::{io, time::Duration};

use tokio::{io::AsyncWriteExt, time::timeout};

use super::{
    context::NodeContext,
    link::{Peer, PeerConfig},
};
use crate::{
    engine::Failure,
    network::{Dials, Endpoint, Limits},
    protocol::{Port, Selector},
    transport::{BoxFuture, BufferedStream, Stream, describe_failure, within},
};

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
        let addresses = self.dialler.look_up(address, lookup).await?;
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
            return Ok(self.metered(self.dial(config, wait).await?));
        }
        let lacking = |_| format!("the peer opened no connection within {wait:.1?}").into();
        timeout(wait, self.spares.wait()).await.map_err(lacking).map_err(Failure::Connect)
    }

    /// Dials the peer, and secures the connection if the link is TLS. `lookup` bounds the lookup.
    pub(crate) async fn dial(
        &self,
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
                    Box::pin(credentials.connect(neighbour, stream)).await
                }
                None => Ok(stream),
            }
        };
        let dialled =
            self.node.dial(self.port, &spec.address, lookup, &config.limits, set_up).await;
        let mut stream =
            dialled.map_err(|error| Failure::Connect(describe_failure(&error).into()))?;
        stream.suffer(&self.fault);
        Ok(stream)
    }
}
