//! What a node sees of the network: streams, and something that opens them.
//!
//! TCP, the replay harness and tests in memory all plug in here.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf},
    net::TcpStream,
};

use crate::{network::Endpoint, protocol::Port};

pub(crate) type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// A connection in both directions.
pub(crate) trait Duplex: AsyncRead + AsyncWrite + Send + Sync + Unpin {
    /// The socket, if it carries exactly the bytes that are read and written here.
    fn bare_socket(&self) -> Option<&TcpStream> {
        None
    }
}

impl Duplex for TcpStream {
    fn bare_socket(&self) -> Option<&TcpStream> {
        Some(self)
    }
}

impl Duplex for DuplexStream {}

pub(crate) type Stream = Box<dyn Duplex>;

/// Opens the connections of one node's links. The node bounds the wait.
pub(crate) trait Dialler: Send + Sync {
    fn dial(&self, port: Port, address: &Endpoint) -> BoxFuture<io::Result<Stream>>;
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
