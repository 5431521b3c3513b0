//! TCP listeners and dials, with the socket options that a relay needs.

use std::{future::poll_fn, io, net::SocketAddr, task::Poll, time::Duration};

use parking_lot::Mutex;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::timeout,
};

use super::{
    own_listeners::Listed,
    resolver::resolve,
    stream::{BoxFuture, Dialler, Stream},
};
use crate::protocol::{Endpoint, Port};

/// The system lowers this to its own maximum.
const BACKLOG: i32 = 65_535;

/// How long one address of a name has to itself before the next is tried as well (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);

/// Finds a dead host within a minute.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(25))
    .with_interval(Duration::from_secs(10))
    .with_retries(3);

/// How long a lookup may take when no limit of a node bounds it. A name server that is silent
/// is passed over after five seconds.
const LONGEST_LOOKUP: Duration = Duration::from_secs(9);

pub(crate) struct TcpDialler;

impl Dialler for TcpDialler {
    fn look_up(&self, peer: &Endpoint, wait: Duration) -> BoxFuture<io::Result<Vec<SocketAddr>>> {
        let peer = peer.clone();
        Box::pin(async move { resolve(&peer, wait).await })
    }

    fn dial(&self, _: Port, addresses: Vec<SocketAddr>) -> BoxFuture<io::Result<Stream>> {
        Box::pin(async move { Ok(Box::new(dial(&addresses).await?) as Stream) })
    }
}

/// Looks the host up afresh, and dials it.
pub(crate) async fn connect(endpoint: &Endpoint) -> io::Result<TcpStream> {
    dial(&resolve(endpoint, LONGEST_LOOKUP).await?).await
}

/// Takes the first of `addresses` that answers.
async fn dial(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let stream = match addresses {
        [only] => TcpStream::connect(only).await?,
        several => race(several).await?,
    };
    // With no listener on a port in the ephemeral range, a dial can be given that very port.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(io::Error::new(io::ErrorKind::ConnectionRefused, "connection refused"));
    }
    tune(&stream)?;
    Ok(stream)
}

async fn race(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut waiting = addresses.iter().copied();
    let mut attempts = JoinSet::new();
    let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
    loop {
        if let Some(address) = waiting.next() {
            attempts.spawn(TcpStream::connect(address));
        }
        match timeout(HEAD_START, attempts.join_next()).await {
            Ok(Some(attempt)) => match attempt? {
                Ok(stream) => return Ok(stream),
                Err(error) => failure = error,
            },
            Ok(None) => return Err(failure),
            Err(_still_trying) => {}
        }
    }
}

pub(crate) fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(stream).set_tcp_keepalive(&KEEPALIVE)
}

/// A listening socket that any holder can close at once, even while a task is accepting on it.
pub(crate) struct Listener(Mutex<Option<(TcpListener, Listed)>>);

impl Listener {
    /// Never ready once the listener is closed.
    pub(crate) async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        poll_fn(|cx| self.0.lock().as_ref().map_or(Poll::Pending, |(open, _)| open.poll_accept(cx)))
            .await
    }

    pub(crate) fn address(&self) -> Option<SocketAddr> {
        self.0.lock().as_ref()?.0.local_addr().ok()
    }

    pub(crate) fn close(&self) {
        if let Some((listener, _listed)) = self.0.lock().take() {
            // A child that is being spawned holds a copy until its exec, and so the address too.
            _ = SockRef::from(&listener).shutdown(std::net::Shutdown::Read);
        }
    }
}

/// Listens on every address of the host that this machine has.
pub(crate) async fn listen(endpoint: &Endpoint) -> io::Result<Vec<Listener>> {
    let mut listeners = Vec::new();
    let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
    for address in resolve(endpoint, 4 * LONGEST_LOOKUP).await? {
        match bind(address) {
            Ok(listener) => {
                let listed = Listed::new(listener.local_addr()?);
                listeners.push(Listener(Some((listener, listed)).into()));
            }
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Err(error),
            Err(error) => failure = error,
        }
    }
    if listeners.is_empty() { Err(failure) } else { Ok(listeners) }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    // Or else a byte that was sent as urgent would be left out of its message.
    socket.set_out_of_band_inline(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}
