//! `outernet call`: one message to a program, and its output and status back.

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
};

use tokio::io::{empty, stderr, stdout};

use super::{Failure, node_options::NodeOptions, send::open_message};
use crate::{ClientError, Code};

/// The status when the network has failed, as with ssh.
pub(super) const NETWORK_FAILED: u8 = 255;

#[derive(clap::Args)]
pub(super) struct Call {
    #[command(flatten)]
    node: NodeOptions,
    /// A program with `answer = true`, such as edge-01/uptime
    #[arg(value_name = "DEST")]
    destination: String,
    /// The message; `-` is standard input [default: standard input, unless that is a terminal]
    file: Option<PathBuf>,
}

impl Call {
    pub(super) async fn run(self) -> Result<(), Failure> {
        let failed = |message| Failure::Status(NETWORK_FAILED, Some(message));
        let message = match self.file {
            None if io::stdin().is_terminal() => Box::pin(empty()),
            file => open_message(&file.unwrap_or_else(|| "-".into())).await.map_err(failed)?,
        };
        match self.node.client().call(&self.destination, message, stdout(), stderr()).await {
            Ok(0) => Ok(()),
            Ok(status) => Err(Failure::Status(status, None)),
            Err(ClientError::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
                Err(Failure::Status(NETWORK_FAILED, None))
            }
            Err(error) => {
                let has_failed_there = matches!(&error, ClientError::Refused(reply) if reply.code() == Code::ApplicationFailed);
                let advice = match error.may_have_arrived() || has_failed_there {
                    true => "\nThe program may have run, and any output is incomplete.",
                    false => "",
                };
                Err(failed(self.node.explain(&error) + advice))
            }
        }
    }
}
