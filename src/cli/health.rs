//! `outernet health`: asks a running process, for images that have no other HTTP client.

use std::{io, time::Duration};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Failure, admin::DEFAULT_ADMIN, output};
use crate::{
    protocol::Endpoint,
    text::{describe, quoted},
    transport::{connect, within},
};

const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub(super) struct Health {
    /// The admin address of the process
    #[arg(long, value_name = "ADDR", env = "OUTERNET_ADMIN", default_value = DEFAULT_ADMIN)]
    admin: Endpoint,
}

impl Health {
    pub(super) async fn run(self) -> Result<(), Failure> {
        let address = self.admin.seen_locally();
        match within(TIMEOUT, "no answer", ask(&address)).await {
            Ok(()) => output::result("ok\n"),
            Err(error) => Err(Failure::negative(format_args!(
                "{address} is not healthy: {}",
                describe(&error)
            ))),
        }
    }
}

async fn ask(address: &Endpoint) -> io::Result<()> {
    let mut stream = connect(address).await?;
    stream
        .write_all(
            format!("GET /healthz HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n")
                .as_bytes(),
        )
        .await?;
    // A node's own port says less than this, and closes.
    let mut status = Vec::new();
    stream.take(12).read_to_end(&mut status).await?;
    match &status[..] {
        b"HTTP/1.1 200" => Ok(()),
        b"" => Err(io::Error::other("it closed without an answer")),
        _ => Err(io::Error::other(format!("it answered {}", quoted(status)))),
    }
}
