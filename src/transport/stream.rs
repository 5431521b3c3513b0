//! What a node sees of the network: streams, and something that opens them.
//!
//! TCP, the replay harness and tests in memory all plug in here.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, DuplexStream, Join, ReadBuf, Sink},
    net::TcpStream,
};

use crate::protocol::{Endpoint, Port};

pub(crate) type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// A connection in both directions.
pub(crate) trait Duplex: AsyncRead + AsyncWrite + Send + Sync + Unpin {
    /// The socket, if it carries exactly the bytes that are read and written here.
    fn bare_socket(&self) -> Option<&TcpStream> {
        None
    }

    /// The socket beneath any encryption.
    fn socket(&self) -> Option<&TcpStream> {
        self.bare_socket()
    }

    fn is_faulty(&self) -> bool {
        false
    }

    /// While this is on, closing the stream sends a reset, and so does the death of the process.
    fn reset_on_close(&self, is_on: bool) {
        if let Some(socket) = self.socket() {
            // It fails only on a connection that has failed already.
            _ = SockRef::from(socket).set_linger(is_on.then_some(Duration::ZERO));
        }
    }
}

impl Duplex for TcpStream {
    fn bare_socket(&self) -> Option<&TcpStream> {
        Some(self)
    }
}

impl Duplex for DuplexStream {}

/// Says its text, and drops what it is told.
impl Duplex for Join<io::Cursor<String>, Sink> {}

pub(crate) type Stream = Box<dyn Duplex>;

/// Opens the connections of one node's links.
pub(crate) trait Dialler: Send + Sync {
    /// Gives up after `wait`. A dialler that goes by the port alone has nothing to look up.
    fn look_up(&self, _peer: &Endpoint, _wait: Duration) -> BoxFuture<io::Result<Vec<SocketAddr>>> {
        Box::pin(async { Ok(Vec::new()) })
    }

    /// Nothing happens until it is polled. The node bounds the wait.
    fn dial(&self, port: Port, addresses: Vec<SocketAddr>) -> BoxFuture<io::Result<Stream>>;
}

/// Stands in for a stream that was closed. Its writes fail, so that none counts as sent.
pub(super) struct Severed;

impl Duplex for Severed {}

impl AsyncRead for Severed {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        _: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Severed {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, _: &[u8]) -> Poll<io::Result<usize>> {
        Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
