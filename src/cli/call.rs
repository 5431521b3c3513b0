//! `outernet call`: one message to a program, and its output and status back.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

use serde_json::json;
use tokio::{
    fs::File,
    io::{AsyncRead, AsyncWrite, copy, empty, stderr, stdout},
};

use super::{
    Failure,
    call_output::{Capture, NamedLines},
    many::{ManyOptions, Members, check_rereadable, named},
    node_options::NodeOptions,
    output,
    send::{is_stdin, keep_stdin, open_message},
};
use crate::{
    ClientError, Code, Message, SendOptions,
    client::FileSource,
    protocol::{MessageKind, Name},
    routing::split_application,
    text::describe,
};

/// The status when the network has failed, as with ssh.
pub(super) const NETWORK_FAILED: u8 = 255;

#[derive(clap::Args)]
pub(super) struct Call {
    #[command(flatten)]
    node: NodeOptions,
    /// Send an empty message, and read no input
    #[arg(short = 'n', conflicts_with = "file")]
    no_input: bool,
    /// Leave the call for a node that is off; `outernet queue` will list its answer
    #[arg(long)]
    queue: bool,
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

/// How a call has ended, or else why it has failed. That is not told if the reader has gone.
type Outcome = Result<Ended, Option<String>>;

enum Ended {
    Status(u8),
    /// Under this id.
    Queued(String),
}

impl Ended {
    fn is_success(&self) -> bool {
        matches!(self, Self::Status(0) | Self::Queued(_))
    }
}

impl Call {
    pub(super) async fn run(mut self) -> Result<(), Failure> {
        self.node.find_node()?;
        let members = Members::of(&self.destination, &self.node).await?;
        if members.is_some() || self.queue {
            match self.input() {
                Some(file) if is_stdin(file) => keep_stdin().await?,
                Some(file) => check_rereadable(file)?,
                None => {}
            }
        }
        let Some(members) = members else {
            let outcome = match self.json {
                true => self.call_for_json(&self.destination).await?,
                false => self.call(&self.destination, stdout(), stderr()).await,
            };
            return match outcome {
                Ok(Ended::Queued(id)) if !self.json => {
                    output::note(queued(&id));
                    Ok(())
                }
                Ok(Ended::Status(status @ 1..)) => Err(Failure::Status(status, None)),
                Ok(_) => Ok(()),
                Err(why) => Err(Failure::Status(NETWORK_FAILED, why)),
            };
        };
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

    /// Tells whether its program has ended with 0, or the call is queued.
    async fn call_member(&self, name: &Name, destination: &str) -> bool {
        if self.json {
            return matches!(self.call_for_json(destination).await, Ok(Ok(ended)) if ended.is_success());
        }
        let (out, err) = (NamedLines::new(name, io::stdout()), NamedLines::new(name, io::stderr()));
        let outcome = self.call(destination, out, err).await;
        let note = match &outcome {
            Ok(Ended::Status(0)) => return true,
            Ok(Ended::Status(status)) => format!("exit status {status}"),
            Ok(Ended::Queued(id)) => queued(id),
            Err(Some(why)) => format!("error: {why}"),
            Err(None) => return false,
        };
        output::note(named(Some(name), &note));
        outcome.is_ok_and(|ended| ended.is_success())
    }

    async fn call_for_json(&self, destination: &str) -> Result<Outcome, Failure> {
        let (mut out, mut err) = (Capture::default(), Capture::default());
        let outcome = self.call(destination, &mut out, &mut err).await;
        let mut object = json!({
            "node": split_application(destination).0,
            "status": if let Ok(Ended::Status(status)) = outcome { Some(status) } else { None },
            "stdout": out.text(),
            "stderr": err.text(),
            "reason": outcome.as_ref().err(),
        });
        if let Ok(Ended::Queued(id)) = &outcome {
            object["queued"] = id.as_str().into();
        }
        output::result(output::json_line(&object))?;
        Ok(outcome.map_err(|_| None))
    }

    async fn call(&self, destination: &str, out: impl AsyncWrite, err: impl AsyncWrite) -> Outcome {
        let message = match self.input() {
            Some(file) => open_message(file).await?,
            None => Box::pin(empty()),
        };
        match self.node.client().call(destination, message, out, err).await {
            Ok(status) => Ok(Ended::Status(status)),
            // After a 400, the program has not run.
            Err(ClientError::Refused(refusal))
                if self.queue && refusal.code == Code::Unreachable =>
            {
                self.leave(destination).await.map_err(Some)
            }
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

    async fn leave(&self, destination: &str) -> Result<Ended, String> {
        let message = match self.input() {
            Some(file) => spool(open_message(file).await?).await.map_err(|error| {
                format!("cannot keep the message in $TMPDIR: {}", describe(&error))
            })?,
            None => Message::new(""),
        };
        let options = SendOptions { kind: MessageKind::Call, ..SendOptions::default().queue() };
        let receipts = self.node.client().send_all(destination, [message], options).await;
        receipts[0].outcome().map_err(|error| self.node.explain(error))?;
        Ok(Ended::Queued(String::from_utf8_lossy(receipts[0].id()).into()))
    }
}

async fn spool(mut input: impl AsyncRead + Unpin) -> io::Result<Message> {
    let mut file = File::from_std(tempfile::tempfile()?);
    let size = copy(&mut input, &mut file).await?;
    Ok(Message::of_file(FileSource::Spool(file.into_std().await), Some(size)))
}

fn queued(id: &str) -> String {
    format!("queued; once it is answered, `outernet queue --save {id}` writes its output")
}
