//! One connection to a node, on any stream, and the one way to open a session on it.

use std::{future::poll_fn, io, time::Duration};

use blake3::Hash;
use tokio::time::timeout;

use super::{ClientError, LONGEST_REPLY, PathTimeout};
use crate::{
    peer::poll_reply,
    protocol::{
        Capabilities, Code, Command, Label, Mode, Reply, Verb, With, write_chunk, write_command,
    },
    transport::{BufferedStream, Stream},
};

pub(crate) struct Connection {
    pub(crate) stream: BufferedStream,
    /// What the node has shown that it knows.
    pub(super) node: Capabilities,
    /// The longest wait for the node to read or to answer.
    pub(super) timeout: Duration,
}

impl Connection {
    /// Says `VIA`, which a node answers by itself.
    pub(crate) async fn greet(
        stream: Stream,
        via: &str,
        timeout: Duration,
    ) -> io::Result<(Self, Reply)> {
        let stream = BufferedStream::new(stream);
        let mut connection = Self { stream, node: Capabilities::STATEMENT, timeout };
        let reply = connection.ask(Command::Via(via)).await?;
        // A plain port does not know VIA, and works without it.
        connection.node.via = reply.code != Code::UnknownCommand;
        Ok((connection, reply))
    }

    /// Gives the reply that accepts a session. Unless that is for messages, nothing may follow it.
    pub(crate) async fn open(
        &mut self,
        with: &With,
        destination: &str,
    ) -> Result<Reply, ClientError> {
        if with.mode != Mode::Messages {
            // Its refusal has a code that only a node which knows it can send.
            self.node.with = self.node.via;
            let words = with.to_string();
            let known = self.ask(Command::With(&words)).await.map_err(ClientError::Connection)?;
            if known.code == Code::UnknownCommand || !self.node.via {
                let mode = with.mode.word();
                let why =
                    format!("it cannot do `{mode}`: it is an older node, or this port is plain");
                return Err(ClientError::Connection(io::Error::new(
                    io::ErrorKind::Unsupported,
                    why,
                )));
            }
            self.node = Capabilities::ALL;
        }
        let reply = self.ask(Command::To(destination)).await.map_err(ClientError::Connection)?;
        if reply.code.is_accepted() { Ok(reply) } else { Err(ClientError::Refused(reply)) }
    }

    /// Asks the store that has taken the session whether it has an envelope with this `hash`.
    pub(crate) async fn holds(&mut self, label: Label, hash: Hash) -> Result<bool, ClientError> {
        let words = Label { verb: Verb::Ask, hash: Some(hash), ..label }.to_string();
        write_command(Command::Labelled(words.trim_start()), self.stream.queue());
        write_chunk(b"", true, self.stream.queue());
        let reply = self.reply().await.map_err(ClientError::Connection)?;
        match reply.code {
            Code::Queued => Ok(true),
            Code::Noted => Ok(false),
            _ => Err(ClientError::Refused(reply)),
        }
    }

    pub(super) async fn ask(&mut self, command: Command<&str>) -> io::Result<Reply> {
        write_command(command, self.stream.queue());
        self.reply().await
    }

    /// Writes what is queued, and waits for the next reply.
    pub(super) async fn reply(&mut self) -> io::Result<Reply> {
        let Self { stream, node, timeout } = self;
        on_path(*timeout, "gave no answer", async {
            stream.flush().await?;
            poll_fn(|cx| poll_reply(stream, cx, *node, LONGEST_REPLY)).await
        })
        .await
    }
}

/// Bounds `work` that depends on the whole path. The error says `what` the path did.
pub(super) async fn on_path<T>(
    wait: Duration,
    what: &'static str,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    timeout(wait, work).await.map_err(|_| PathTimeout { what, wait })?
}
