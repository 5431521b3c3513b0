//! Getting bytes to and from other machines: listening, dialling, TLS and buffering.
//!
//! A node sees only a [`Stream`] and a [`Dialler`], so TCP, the replay harness and tests in memory
//! all plug in at the same seam.

mod buffered;
mod buffers;
mod certificates;
mod late_errors;
mod splice;
mod tcp;
mod tls;

use std::{any::Any, io, pin::Pin, time::Duration};

pub(crate) use buffered::{BufferedStream, Meter};
pub(crate) use certificates::Folder;
use rustix::{
    io::Errno,
    process::{Resource, Rlimit, getrlimit, setrlimit},
};
pub(crate) use tcp::{TcpDialler, connect, listen, tune};
pub(crate) use tls::{Credentials, describe_failure};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::timeout,
};

use crate::{network::Endpoint, protocol::Port};

pub(crate) type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// A connection in both directions.
pub(crate) trait Duplex: Any + AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: Any + AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub(crate) type Stream = Box<dyn Duplex>;

/// Opens the connections of one node's links. The node bounds the wait.
pub(crate) trait Dialler: Send + Sync {
    fn dial(&self, port: Port, address: &Endpoint) -> BoxFuture<io::Result<Stream>>;
}

/// Bounds `work`. The error says what there was a `lack` of.
pub(crate) async fn within<T>(
    wait: Duration,
    lack: &str,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let late = |_| io::Error::new(io::ErrorKind::TimedOut, format!("{lack} within {wait:.1?}"));
    timeout(wait, work).await.map_err(late)?
}

/// Lifts the soft limit on open files as far as the system lets it.
pub(crate) fn raise_descriptor_limit() {
    /// macOS reports no hard limit, and refuses more than this.
    const PORTABLE: Option<u64> = Some(10_240);
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let raise = |to| setrlimit(Resource::Nofile, Rlimit { current: to, maximum });
    if raise(maximum).is_err() && current < PORTABLE {
        // A limit that stays low shows up later, as an error that names it.
        _ = raise(PORTABLE);
    }
}

pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}
