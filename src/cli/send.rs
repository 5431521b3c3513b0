//! `outernet send`: each file as one message, and each failure in words.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    pin::Pin,
};

use bytesize::ByteSize;
use tokio::{fs::File, io::AsyncRead};
use tokio_util::io::InspectReader;

use super::{
    Failure,
    node_options::NodeOptions,
    output::{self, Progress},
};
use crate::{
    Client, ClientError, Code,
    engine::Verdict,
    text::{counted, describe, printable, quoted},
};

#[derive(clap::Args)]
pub(super) struct Send {
    #[command(flatten)]
    node: NodeOptions,
    /// A name, an X.400 address or an IPv4 address
    #[arg(value_name = "DEST")]
    destination: String,
    /// One message each; `-` is standard input [default: standard input]
    #[arg(value_name = "FILE", default_value = "-", hide_default_value = true)]
    files: Vec<PathBuf>,
}

impl Send {
    pub(super) async fn run(self) -> Result<(), Failure> {
        // A mistyped name is found before anything is sent.
        let sizes = self.files.iter().map(|path| size_of(path)).collect::<Result<Vec<_>, _>>()?;
        let mut client = self.node.client();
        for (index, (path, size)) in self.files.iter().zip(sizes).enumerate() {
            let Err(error) = self.send_one(&mut client, path, size).await? else { continue };
            let (name, what) = (label(path), self.node.explain(&error));
            let mut message = format!("{name}: {what}\n{}", advice(&error, &self.destination));
            if let left @ 1.. = self.files.len() - index - 1 {
                message +=
                    &format!("\nStopped there, with {} not tried.", counted(left, "later file"));
            }
            let is_ours = matches!(error, ClientError::Usage(_) | ClientError::Message(_));
            return Err(if is_ours {
                Failure::BadInput(message)
            } else {
                Failure::Negative(message)
            });
        }
        Ok(())
    }

    async fn send_one(
        &self,
        client: &mut Client,
        path: &Path,
        size: Option<u64>,
    ) -> Result<Result<(), ClientError>, Failure> {
        let typed = is_stdin(path) && io::stdin().is_terminal();
        if typed {
            output::note("Type the message, and end it with Ctrl-D.");
        }
        let input = open_message(path).await.map_err(Failure::BadInput)?;
        let (progress, mut sent) = ((!typed).then(|| Progress::new(size)), 0);
        let input = InspectReader::new(input, |bytes| {
            sent += bytes.len() as u64;
            progress.iter().for_each(|progress| progress.reached(sent));
        });
        let outcome = client.send(&self.destination, input).await;
        drop(progress);
        let verdict = match outcome {
            Ok(reply) if reply.path().is_empty() => "accepted".into(),
            Ok(reply) => Verdict(&reply).to_string(),
            Err(error) => return Ok(Err(error)),
        };
        output::result(format!("{}: {} {verdict}\n", label(path), ByteSize(sent))).map(Ok)
    }
}

fn advice(error: &ClientError, destination: &str) -> String {
    let code = if let ClientError::Refused(reply) = error { Some(reply.code()) } else { None };
    match code {
        _ if error.may_have_arrived() => {
            "It may have been delivered, so sending it again could deliver it twice.".into()
        }
        Some(Code::NoRoute | Code::SamePort | Code::Loop) => format!(
            "It was not delivered. No route leads to {}, so check that and the network file.",
            quoted(destination)
        ),
        Some(Code::ApplicationFailed) => "It was not delivered. It is safe to send again, unless \
            a program there did part of its work."
            .into(),
        _ => "It was not delivered, and it is safe to send again.".into(),
    }
}

pub(super) async fn open_message(path: &Path) -> Result<Pin<Box<dyn AsyncRead>>, String> {
    Ok(match is_stdin(path) {
        true => Box::pin(tokio::io::stdin()),
        false => Box::pin(File::open(path).await.map_err(|error| unreadable(path, &error))?),
    })
}

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

fn label(path: &Path) -> String {
    if is_stdin(path) {
        "standard input".into()
    } else {
        printable(path.as_os_str().as_encoded_bytes(), 4096)
    }
}

/// `None` for a pipe.
fn size_of(path: &Path) -> Result<Option<u64>, Failure> {
    match (!is_stdin(path)).then(|| path.metadata()) {
        None => Ok(None),
        Some(Err(error)) => Err(Failure::BadInput(unreadable(path, &error))),
        Some(Ok(details)) if details.is_dir() => Err(Failure::BadInput(format!(
            "{} is a folder; pipe `tar c` of it into this command",
            label(path)
        ))),
        Some(Ok(details)) => Ok(details.is_file().then_some(details.len())),
    }
}

fn unreadable(path: &Path, error: &io::Error) -> String {
    format!("{}: cannot be read: {}", label(path), describe(error))
}
