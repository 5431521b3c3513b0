//! `outernet trace`: each hop to a destination, and the verdict last.

use super::{Failure, node_options::NodeOptions, output};
use crate::{
    ClientError, Hop, Reply,
    engine::{Terms, Verdict},
    protocol::Mode,
};

#[derive(clap::Args)]
pub(super) struct Trace {
    #[command(flatten)]
    node: NodeOptions,
    /// A name, an X.400 address or an IPv4 address
    #[arg(value_name = "DEST")]
    destination: String,
}

impl Trace {
    async fn trace(&self) -> Result<Reply, ClientError> {
        let mut client = self.node.client();
        let reply = client.trace(&self.destination).await?;
        if reply.reason() != Some(Terms::ONLY_STREAMS) {
            return Ok(reply);
        }
        match client.open_with(Mode::Stream, &self.destination).await {
            Ok((_, reply)) | Err(ClientError::Refused(reply)) => Ok(reply),
            Err(error) => Err(error),
        }
    }
    pub(super) async fn run(self) -> Result<(), Failure> {
        let reply = self.trace().await.map_err(|error| match error {
            ClientError::Usage(message) => Failure::BadInput(message),
            error => Failure::Negative(self.node.explain(&error)),
        })?;
        let width = reply.path().iter().map(|hop| hop.node().len()).max().unwrap_or(0);
        let line = |(hop, number): (&Hop, usize)| match hop.port() {
            Some(port) => format!("{number:>2}  {:width$}  port {port}\n", hop.node()),
            None => format!("{number:>2}  {}\n", hop.node()),
        };
        let hops: String = reply.path().iter().zip(1..).map(line).collect();
        output::result(format!("{hops}{}\n", Verdict(&reply)))?;
        if reply.code().is_accepted() { Ok(()) } else { Err(Failure::Reported) }
    }
}
