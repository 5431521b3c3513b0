//! `outernet call`: one message to a program, and its output and status back.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

use serde_json::json;
use tokio::io::{AsyncWrite, empty, stderr, stdout};

use super::{
    Failure,
    call_output::{Capture, NamedLines},
    many::{ManyOptions, Members, check_rereadable, named},
    node_options::NodeOptions,
    output,
    send::{is_stdin, keep_stdin, open_message},
};
use crate::{ClientError, Code, protocol::Name, routing::split_application};

/// The status when the network has failed, as with ssh.
pub(super) const NETWORK_FAILED: u8 = 255;

#[derive(clap::Args)]
pub(super) struct Call {
    #[command(flatten)]
    node: NodeOptions,
    /// Send an empty message, and read no input
    #[arg(short = 'n', conflicts_with = "file")]
    no_input: bool,
    /// Print one JSON object for each node, with its status and output
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    many: ManyOptions,
    /// A program with `answer = true`, such as edge-01/uptime or @devices/uptime
    #[arg(value_name = "DEST")]
    destination: String,
    /// The message; `-` is standard input [default: standard input, unless that is a terminal]
    file: Option<PathBuf>,
}

/// A program's exit status, or else why there is none. That is not told if the reader has gone.
type Outcome = Result<u8, Option<String>>;

impl Call {
    pub(super) async fn run(mut self) -> Result<(), Failure> {
        self.node.find_node()?;
        let Some(members) = Members::of(&self.destination, &self.node).await? else {
            let outcome = match self.json {
                true => self.call_for_json(&self.destination).await?,
                false => self.call(&self.destination, stdout(), stderr()).await,
            };
            return match outcome {
                Ok(0) => Ok(()),
                Ok(status) => Err(Failure::Status(status, None)),
                Err(why) => Err(Failure::Status(NETWORK_FAILED, why)),
            };
        };
        match self.input() {
            Some(file) if is_stdin(file) => keep_stdin().await?,
            Some(file) => check_rereadable(file)?,
            None => {}
        }
        let options = self.many.clone();
        let call = async move |name: &Name, destination: String| {
            self.call_member(name, &destination).await
        };
        members.each(&options, call).await
    }

    fn input(&self) -> Option<&Path> {
        let reads_stdin = !self.no_input && !io::stdin().is_terminal();
        self.file.as_deref().or(reads_stdin.then_some(Path::new("-")))
    }

    /// Tells whether its program has ended with 0.
    async fn call_member(&self, name: &Name, destination: &str) -> bool {
        if self.json {
            return matches!(self.call_for_json(destination).await, Ok(Ok(0)));
        }
        let (out, err) = (NamedLines::new(name, io::stdout()), NamedLines::new(name, io::stderr()));
        let note = match self.call(destination, out, err).await {
            Ok(0) => return true,
            Ok(status) => format!("exit status {status}"),
            Err(Some(why)) => format!("error: {why}"),
            Err(None) => return false,
        };
        output::note(named(Some(name), &note));
        false
    }

    async fn call_for_json(&self, destination: &str) -> Result<Outcome, Failure> {
        let (mut out, mut err) = (Capture::default(), Capture::default());
        let outcome = self.call(destination, &mut out, &mut err).await;
        output::result(output::json_line(&json!({
            "node": split_application(destination).0,
            "status": outcome.as_ref().ok(),
            "stdout": out.text(),
            "stderr": err.text(),
            "reason": outcome.as_ref().err(),
        })))?;
        Ok(outcome.map_err(|_| None))
    }

    async fn call(&self, destination: &str, out: impl AsyncWrite, err: impl AsyncWrite) -> Outcome {
        let message = match self.input() {
            Some(file) => open_message(file).await?,
            None => Box::pin(empty()),
        };
        match self.node.client().call(destination, message, out, err).await {
            Ok(status) => Ok(status),
            Err(ClientError::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
                Err(None)
            }
            Err(error) => {
                let has_failed_there = matches!(&error, ClientError::Refused(reply) if reply.code() == Code::ApplicationFailed);
                let advice = match error.may_have_arrived() || has_failed_there {
                    true => "\nThe program may have run, and any output is incomplete.",
                    false => "",
                };
                Err(Some(self.node.explain(&error) + advice))
            }
        }
    }
}
