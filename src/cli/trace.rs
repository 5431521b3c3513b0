//! `outernet trace`: each hop to a destination, and the verdict last.

use std::time::Duration;

use super::{Failure, node_options::NodeOptions, output};
use crate::{
    ClientError, Hop, Reply,
    engine::Verdict,
    protocol::{Mode, Reason},
};

#[derive(clap::Args)]
pub(super) struct Trace {
    #[command(flatten)]
    node: NodeOptions,
    /// Also measure the round trip to each hop
    #[arg(long)]
    times: bool,
    /// A name, an X.400 address or an IPv4 address
    #[arg(value_name = "DEST")]
    destination: String,
}

impl Trace {
    async fn trace(&self) -> Result<Reply, ClientError> {
        let mut client = self.node.client();
        let reply = client.trace(&self.destination).await?;
        let mode = match reply.typed_reason() {
            Some(Reason::OnlyStreams | Reason::OnlyTransfers) => Mode::Stream,
            // The node itself is there all the same.
            Some(Reason::NoMainApplication) => Mode::Status,
            _ => return Ok(reply),
        };
        match client.open(mode, &self.destination).await {
            Ok((_, reply)) | Err(ClientError::Refused(reply)) => Ok(reply),
            Err(error) => Err(error),
        }
    }

    /// The quickest of a few `TO`s that end at the last of these `hops`. `None` if its name leads
    /// another way, or nowhere.
    async fn round_trip(&self, hops: &[Hop], is_the_end: bool) -> Option<Duration> {
        const TRIES: usize = 3;
        let (mut client, mut times) = (self.node.client(), Vec::new());
        let destination = if is_the_end { &self.destination } else { hops.last()?.node() };
        for _ in 0..TRIES {
            let (reply, time) = client.timed_trace(destination).await.ok()?;
            reply
                .path()
                .iter()
                .map(Hop::node)
                .eq(hops.iter().map(Hop::node))
                .then(|| times.push(time))?;
        }
        times.into_iter().min()
    }

    pub(super) async fn run(mut self) -> Result<(), Failure> {
        self.node.find_node()?;
        let reply = self.trace().await.map_err(|error| match error {
            ClientError::Usage(message) => Failure::BadInput(message),
            error => Failure::Negative(self.node.explain(&error)),
        })?;
        let width = reply.path().iter().map(|hop| hop.node().len()).max().unwrap_or(0);
        let (path, mut hops) = (reply.path(), String::new());
        for (hop, number) in path.iter().zip(1..) {
            let port = hop.port().map(|port| format!("port {port}")).unwrap_or_default();
            let mut line = format!("{number:>2}  {:width$}  {port:10}", hop.node());
            if self.times {
                // After a failure, the end's reply has waited for more than the way there and back.
                let is_the_end = number == path.len() && !reply.code().is_fault();
                let time = self.round_trip(&path[..number], is_the_end).await;
                line += &time.map_or(format!("{:>8}", "?"), |time| {
                    format!("{:8.1} ms", time.as_secs_f64() * 1e3)
                });
            }
            hops += &format!("{}\n", line.trim_end());
        }
        output::result(format!("{hops}{}\n", Verdict(&reply)))?;
        if reply.code().is_accepted() { Ok(()) } else { Err(Failure::Reported) }
    }
}
