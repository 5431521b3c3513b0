//! One transfer with a node that is up, on a thread of its own.

use std::{
    io::{self, BufRead, BufReader, BufWriter, Read},
    net::Shutdown,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{task::spawn_blocking, time::timeout};

use super::Job;
use crate::{
    ClientError,
    cli::output::Progress,
    client::Connection,
    folder::{BUFFER, GREETING, Report, Wire, is_given_up},
    protocol::{FailureKind, Mode},
    text::describe,
    transport::BlockingSocket,
};

/// A `tcp` application may wait for its client to speak first.
const FOR_THE_GREETING: Duration = Duration::from_secs(60);

const BETWEEN_BARS: Duration = Duration::from_millis(100);

/// Why a transfer has not come to its end.
pub(super) struct Trouble {
    pub(super) why: String,
    /// The cause is on the way, so a queue can do better.
    pub(super) is_on_the_way: bool,
}

impl From<io::Error> for Trouble {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, NotConnected, UnexpectedEof, WouldBlock};
        let cause = match error.kind() {
            _ if is_given_up(&error) => None,
            BrokenPipe | ConnectionReset | NotConnected | UnexpectedEof => Some("was cut"),
            WouldBlock => Some("stood still for too long"),
            _ => None,
        };
        let cut = |cause| format!("the transfer {cause}; run it again, and it goes on from there");
        Self { why: cause.map_or_else(|| describe(&error), cut), is_on_the_way: cause.is_some() }
    }
}

impl Job {
    pub(super) async fn live(
        self: &Arc<Self>,
        destination: &str,
        has_bar: bool,
        work: impl FnOnce(&Self, &mut Wire<'_>) -> io::Result<Report> + Send + 'static,
    ) -> Result<Report, Trouble> {
        let mut client = self.flags.node.client();
        let (Connection { stream, .. }, _) = client.open(Mode::Stream, destination).await.map_err(|error| {
            let is_on_the_way =
                matches!(&error, ClientError::Refused(reply) if reply.failure_kind() == FailureKind::Temporary);
            Trouble { why: self.flags.node.explain(&error), is_on_the_way }
        })?;
        let ((socket, first_bytes), job) = (stream.into_blocking()?, self.clone());
        let mut running = spawn_blocking(move || {
            converse(socket, &first_bytes, client.timeout(), |wire| work(&job, wire))
        });
        let bar = Progress::new(None).hidden_if(!has_bar || self.flags.dry_run);
        loop {
            match timeout(BETWEEN_BARS, &mut running).await {
                Ok(ended) => return Ok(ended.map_err(io::Error::from)??),
                Err(_) => bar.reached(self.progress.load(Relaxed)),
            }
        }
    }
}

fn converse(
    mut socket: BlockingSocket,
    first_bytes: &[u8],
    patience: Duration,
    work: impl FnOnce(&mut Wire<'_>) -> io::Result<Report>,
) -> io::Result<Report> {
    let writer = socket.writer()?;
    writer.set_write_timeout(Some(patience))?;
    writer.set_read_timeout(Some(FOR_THE_GREETING.min(patience)))?;
    let mut input = BufReader::with_capacity(BUFFER, first_bytes.chain(&mut socket));
    let mut greeting = Vec::new();
    (&mut input).take(GREETING.len() as u64).read_until(b'\n', &mut greeting)?;
    if !GREETING.starts_with(&greeting) {
        return Err(io::Error::other("that application is no `folder`"));
    }
    writer.set_read_timeout(Some(patience))?;
    let mut output = BufWriter::with_capacity(BUFFER, &writer);
    let report = work(&mut Wire { input: &mut input, output: &mut output });
    // After a failure, what is unwritten must not be waited for.
    drop((input, output.into_parts()));
    if report.is_ok() {
        _ = writer.shutdown(Shutdown::Write);
        _ = socket.finish();
    }
    report
}
