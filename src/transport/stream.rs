//! What a node sees of the network: streams, and something that opens them.
//!
//! TCP, the replay harness and tests in memory all plug in here.

use std::{any::Any, io, net::SocketAddr, pin::Pin, time::Duration};

use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, Join, Sink},
    net::TcpStream,
};

use crate::protocol::{Endpoint, Port};

pub(crate) type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// A connection in both directions, which either end can finish cleanly or abort.
///
/// A layer, such as TLS, needs only [`beneath`](Self::beneath).
pub(crate) trait Duplex: Any + AsyncRead + AsyncWrite + Send + Sync + Unpin {
    /// The stream that carries this one.
    fn beneath(&self) -> Option<&dyn Duplex> {
        None
    }

    /// While this is on, closing the stream aborts it, and so does the death of the process.
    fn abort_on_close(&self, is_on: bool) {
        if let Some(beneath) = self.beneath() {
            beneath.abort_on_close(is_on);
        }
    }

    /// Whether the other end has aborted. Input that came before that can still be read.
    fn is_aborted(&self) -> bool {
        self.beneath().is_some_and(Duplex::is_aborted)
    }

    /// The socket beneath any encryption, for what only the kernel knows.
    fn socket(&self) -> Option<&TcpStream> {
        self.bare_socket().or_else(|| self.beneath()?.socket())
    }

    /// The socket, if it carries exactly the bytes that are read and written here.
    fn bare_socket(&self) -> Option<&TcpStream> {
        None
    }

    fn is_faulty(&self) -> bool {
        false
    }

    /// Whether it is the inside of a seal, which depends on no one link.
    fn is_end_to_end(&self) -> bool {
        false
    }
}

impl Duplex for TcpStream {
    fn abort_on_close(&self, is_on: bool) {
        // It fails only on a connection that has failed already.
        _ = SockRef::from(self).set_linger(is_on.then_some(Duration::ZERO));
    }

    fn is_aborted(&self) -> bool {
        self.peer_addr().is_err()
    }

    fn bare_socket(&self) -> Option<&TcpStream> {
        Some(self)
    }
}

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
