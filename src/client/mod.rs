//! A connection to any port of a node, for sending messages and tracing routes.

mod address;
mod connection;
mod error;
mod file_reader;
mod message;
mod outgoing;
mod pipeline;
mod pushes;
mod send_all;
mod survey;
mod two_way;

use std::{
    fmt, io,
    time::{Duration, Instant},
};

use bytes::BytesMut;
use tokio::io::AsyncRead;
use tokio_util::codec::Encoder;

pub(crate) use self::{
    address::Address,
    connection::Connection,
    error::PathTimeout,
    file_reader::{FileReader, Growth},
    message::FileSource,
    outgoing::{Body, Outgoing, Source},
    pipeline::{Pipeline, Step, Window},
    send_all::Event,
    survey::NodeStatus,
};
pub use self::{
    error::ClientError,
    message::{Message, Receipt},
    send_all::SendOptions,
};
use crate::{
    protocol::{Code, Command, Frame, FrameEncoder, Mode, Reply, With},
    text::quoted,
    transport::{Stream, within},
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
    address: Address,
    /// Is tried if `address` refuses.
    fallback: Option<Address>,
    timeout: Duration,
    /// `None` while a call has it, so a call that fails or is dropped takes the connection along.
    connection: Option<Connection>,
}

impl Client {
    /// Longer than a node's default `delivery_timeout`, so that the node is the one to report.
    const TIMEOUT: Duration = Duration::from_secs(11 * 60);

    /// Connects to `address`, which is `HOST:PORT` for any port of a node, or the path of the
    /// socket in its home.
    pub async fn connect(address: &str) -> Result<Self, ClientError> {
        let mut client = Self::new(address.parse().map_err(ClientError::Usage)?);
        client.connection = Some(client.take_connection().await?);
        Ok(client)
    }

    /// A client that connects at its first call.
    pub(crate) fn new(address: Address) -> Self {
        Self { address, fallback: None, timeout: Self::TIMEOUT, connection: None }
    }

    pub(crate) fn set_fallback(&mut self, address: Address) {
        self.fallback = Some(address);
    }

    /// Sets the longest wait for a reply, or for the node to read. The default is 11 minutes.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout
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
        let mut connection = self.take_connection_for(destination).await?;
        let start = Instant::now();
        let reply = match connection.open(&With::default(), destination).await {
            Ok(reply) | Err(ClientError::Refused(reply)) => reply,
            Err(error) => return Err(error),
        };
        let time = start.elapsed();
        if connection.ask(Command::Quit).await.is_ok() {
            self.connection = Some(connection);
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
        let open = route.and_then(|route| Some((self.take_idle()?, route)));
        let (mut connection, route) = match open {
            Some(open) => open,
            None => self.open(Mode::Messages, destination).await?,
        };
        pipeline::send_one(&mut connection, Mode::Messages, message).await?;
        self.connection = Some(connection);
        Ok(route)
    }

    /// A connection whose session in `mode` has been accepted, and the reply that says so.
    pub(crate) async fn open(
        &mut self,
        mode: Mode,
        destination: &str,
    ) -> Result<(Connection, Reply), ClientError> {
        self.open_with(&With { mode, ..With::default() }, destination).await
    }

    async fn open_with(
        &mut self,
        with: &With,
        destination: &str,
    ) -> Result<(Connection, Reply), ClientError> {
        let mut connection = self.take_connection_for(destination).await?;
        let route = connection.open(with, destination).await?;
        Ok((connection, route))
    }

    fn take_idle(&mut self) -> Option<Connection> {
        let idle = self.connection.take_if(|idle| idle.stream.is_quiet())?;
        Some(Connection { timeout: self.timeout, ..idle })
    }

    async fn take_connection(&mut self) -> Result<Connection, ClientError> {
        if let Some(idle) = self.take_idle() {
            return Ok(idle);
        }
        self.connection = None;
        let greeting = async { Connection::greet(self.dial().await?, "", Duration::MAX).await };
        let greeting = within(self.timeout.min(GREETING), "no answer", greeting).await;
        let (connection, reply) = greeting.map_err(ClientError::Connection)?;
        match reply.code {
            Code::Forwarded | Code::UnknownCommand => {
                Ok(Connection { timeout: self.timeout, ..connection })
            }
            Code::OverLimit => Err(ClientError::Connection(io::Error::other(
                "it is over its limit of connections (403)",
            ))),
            _ => Err(ClientError::Refused(reply)),
        }
    }

    /// [`Self::take_connection`], once `destination` is known to fit on a line.
    async fn take_connection_for(&mut self, destination: &str) -> Result<Connection, ClientError> {
        let line =
            FrameEncoder.encode(Frame::Command(Command::To(destination)), &mut BytesMut::new());
        line.map_err(|why| {
            ClientError::Usage(format!("the destination {} {why}", quoted(destination)))
        })?;
        self.take_connection().await
    }

    async fn dial(&self) -> io::Result<Stream> {
        match (self.address.dial().await, &self.fallback) {
            (Err(first), Some(fallback)) => fallback.dial().await.map_err(|_| first),
            (outcome, _) => outcome,
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("address", &self.address).finish_non_exhaustive()
    }
}
