//! A connection to any port of a node, for sending messages and tracing routes.

mod error;
mod file_reader;
mod message;
mod pipeline;
mod send_all;
mod survey;
mod two_way;

use std::{
    fmt,
    future::poll_fn,
    io,
    pin::{Pin, pin},
    task::Poll,
    time::{Duration, Instant},
};

use bytes::BytesMut;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    net::TcpStream,
    time::timeout,
};
use tokio_util::codec::Encoder;

pub use self::{
    error::ClientError,
    message::{Message, Receipt},
    send_all::SendOptions,
};
pub(crate) use self::{
    error::PathTimeout,
    file_reader::{FileReader, Growth},
    message::FileSource,
    pipeline::{Body, Outgoing, Pipeline, Source, Step, Window},
    send_all::Event,
    survey::NodeStatus,
};
use crate::{
    peer::poll_reply,
    protocol::{
        Capabilities, Code, Command, Endpoint, Frame, FrameEncoder, Reply, escape, write_chunk,
        write_command,
    },
    text::quoted,
    transport::{BufferedStream, connect, within},
};

const LONGEST_REPLY: usize = 1 << 20;
const READ_SIZE: usize = 256 * 1024;

/// A node takes a connection and answers `VIA` by itself, so this is ample.
const GREETING: Duration = Duration::from_secs(10);

/// Talks to one node.
///
/// After an error or a cancelled call, the next call connects again. An unfinished message is
/// never delivered.
pub struct Client {
    address: Endpoint,
    /// Is tried if `address` refuses.
    fallback: Option<Endpoint>,
    timeout: Duration,
    /// `None` while a call has it, so a call that fails or is dropped takes the connection along.
    stream: Option<BufferedStream>,
    /// What the node on that connection knows.
    capabilities: Capabilities,
}

impl Client {
    /// Longer than a node's default `delivery_timeout`, so that the node is the one to report.
    const TIMEOUT: Duration = Duration::from_secs(11 * 60);

    /// Connects to `address`, which is `HOST:PORT` for any port of a node.
    pub async fn connect(address: &str) -> Result<Self, ClientError> {
        let mut client = Self::new(address.parse().map_err(ClientError::Usage)?);
        client.stream = Some(client.take_stream().await?);
        Ok(client)
    }

    /// A client that connects at its first call.
    pub(crate) fn new(address: Endpoint) -> Self {
        Self {
            address,
            fallback: None,
            timeout: Self::TIMEOUT,
            stream: None,
            capabilities: Capabilities::STATEMENT,
        }
    }

    pub(crate) fn set_fallback(&mut self, address: Endpoint) {
        self.fallback = Some(address);
    }

    /// Sets the longest wait for a reply, or for the node to read. The default is 11 minutes.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// Asks where `destination` leads, and sends nothing there. A failure to route is a [`Reply`].
    pub async fn trace(&mut self, destination: &str) -> Result<Reply, ClientError> {
        self.timed_trace(destination).await.map(|(reply, _)| reply)
    }

    /// [`Self::trace`], with the time from its `TO` to the reply.
    pub(crate) async fn timed_trace(
        &mut self,
        destination: &str,
    ) -> Result<(Reply, Duration), ClientError> {
        let (stream, start) = (self.take_stream_for(destination).await?, Instant::now());
        let ((mut stream, reply), time) = (self.offer(stream, destination).await?, start.elapsed());
        if self.on_path("gave no answer", self.ask(&mut stream, Command::Quit)).await.is_ok() {
            self.stream = Some(stream);
        }
        Ok((reply, time))
    }

    /// Streams `message` to `destination`, and waits until the far end has confirmed all of it.
    /// The reply's path shows where it went.
    pub async fn send(
        &mut self,
        destination: &str,
        message: impl AsyncRead,
    ) -> Result<Reply, ClientError> {
        self.send_after(None, destination, message).await
    }

    /// [`Self::send`], in the session of the call before if that gave `route` and is still open.
    pub(crate) async fn send_after(
        &mut self,
        route: Option<Reply>,
        destination: &str,
        message: impl AsyncRead,
    ) -> Result<Reply, ClientError> {
        let open =
            route.and_then(|route| Some((self.stream.take_if(BufferedStream::is_quiet)?, route)));
        let (mut stream, route) = match open {
            Some(open) => open,
            None => self.open_accepted(destination).await?,
        };
        self.write_body(&mut stream, pin!(message)).await?;
        let answer = self.on_path("gave no confirmation", self.reply(&mut stream)).await;
        match answer.map_err(ClientError::NoReply)? {
            answer if answer.code.is_accepted() => {
                self.stream = Some(stream);
                Ok(route)
            }
            refusal => Err(ClientError::Refused(refusal)),
        }
    }

    async fn take_stream(&mut self) -> Result<BufferedStream, ClientError> {
        if let Some(mut stream) = self.stream.take()
            && stream.is_quiet()
        {
            return Ok(stream);
        }
        self.capabilities = Capabilities::STATEMENT;
        let greeting = async {
            let mut stream = BufferedStream::new(Box::new(self.dial().await?));
            let reply = self.ask(&mut stream, Command::Via("")).await?;
            Ok((stream, reply))
        };
        let greeting = within(self.timeout.min(GREETING), "no answer", greeting).await;
        match greeting.map_err(ClientError::Connection)? {
            (stream, Reply { code: Code::Forwarded, .. }) => {
                self.capabilities = Capabilities::VIA;
                Ok(stream)
            }
            // A plain port does not know VIA, and works without it.
            (stream, Reply { code: Code::UnknownCommand, .. }) => Ok(stream),
            (_, Reply { code: Code::OverLimit, .. }) => Err(ClientError::Connection(
                io::Error::other("it is over its limit of connections (403)"),
            )),
            (_, refusal) => Err(ClientError::Refused(refusal)),
        }
    }

    async fn open_accepted(
        &mut self,
        destination: &str,
    ) -> Result<(BufferedStream, Reply), ClientError> {
        let stream = self.take_stream_for(destination).await?;
        self.offer(stream, destination).await.and_then(if_accepted)
    }

    /// [`Self::take_stream`], once `destination` is known to fit on a line.
    async fn take_stream_for(&mut self, destination: &str) -> Result<BufferedStream, ClientError> {
        let line =
            FrameEncoder.encode(Frame::Command(Command::To(destination)), &mut BytesMut::new());
        line.map_err(|why| {
            ClientError::Usage(format!("the destination {} {why}", quoted(destination)))
        })?;
        self.take_stream().await
    }

    async fn offer(
        &self,
        mut stream: BufferedStream,
        destination: &str,
    ) -> Result<(BufferedStream, Reply), ClientError> {
        let reply =
            self.on_path("gave no answer", self.ask(&mut stream, Command::To(destination))).await;
        Ok((stream, reply.map_err(ClientError::Connection)?))
    }

    async fn ask(&self, stream: &mut BufferedStream, command: Command<&str>) -> io::Result<Reply> {
        write_command(command, stream.queue());
        stream.flush().await?;
        self.reply(stream).await
    }

    /// Bounds `work` that depends on the whole path. The error says `what` the path did.
    async fn on_path<T>(
        &self,
        what: &'static str,
        work: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        timeout(self.timeout, work).await.map_err(|_| PathTimeout { what, wait: self.timeout })?
    }

    async fn dial(&self) -> io::Result<TcpStream> {
        match (connect(&self.address).await, &self.fallback) {
            (Err(first), Some(fallback)) => connect(fallback).await.map_err(|_| first),
            (outcome, _) => outcome,
        }
    }

    async fn reply(&self, stream: &mut BufferedStream) -> io::Result<Reply> {
        poll_fn(|cx| poll_reply(stream, cx, self.capabilities, LONGEST_REPLY)).await
    }

    /// Stops at an early reply, so that a refused message is not sent to its end.
    async fn write_body(
        &mut self,
        stream: &mut BufferedStream,
        mut message: Pin<&mut impl AsyncRead>,
    ) -> Result<(), ClientError> {
        let mut plain = Vec::with_capacity(READ_SIZE);
        write_command(Command::Data, stream.queue());
        loop {
            plain.clear();
            let length = tokio::select! {
                biased;
                early = self.reply(stream) => return Err(interrupted(early)),
                read = message.read_buf(&mut plain) => read.map_err(ClientError::Message)?,
            };
            match length {
                0 => write_chunk(b"", true, stream.queue()),
                _ => escape(&plain, stream.queue()),
            }
            let written = poll_fn(|cx| match stream.poll_flush(cx) {
                Poll::Ready(Ok(())) => Poll::Ready(Ok(())),
                flush => match (poll_reply(stream, cx, self.capabilities, LONGEST_REPLY), flush) {
                    (Poll::Ready(early), _) => Poll::Ready(Err(interrupted(early))),
                    (Poll::Pending, flush) => flush.map_err(ClientError::Connection),
                },
            });
            let stalled = PathTimeout { what: "took no more of the message", wait: self.timeout };
            let stalled = |_| ClientError::Connection(stalled.into());
            timeout(self.timeout, written).await.map_err(stalled)??;
            if length == 0 {
                return Ok(());
            }
        }
    }
}

fn if_accepted(
    (stream, route): (BufferedStream, Reply),
) -> Result<(BufferedStream, Reply), ClientError> {
    if route.code.is_accepted() { Ok((stream, route)) } else { Err(ClientError::Refused(route)) }
}

fn interrupted(early: io::Result<Reply>) -> ClientError {
    match early {
        Ok(reply) if reply.code.is_accepted() => ClientError::Connection(io::Error::other(
            "it confirmed a message that was not complete",
        )),
        Ok(refusal) => ClientError::Refused(refusal),
        Err(error) => ClientError::Connection(error),
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("address", &self.address).finish_non_exhaustive()
    }
}
