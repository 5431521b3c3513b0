//! A connection on a Unix socket, which tells an abort from a clean end as TCP does.
//!
//! Such a socket has no call that resets it. But Linux resets one that is closed with input
//! unread, even by the death of its process. So each end leaves the last byte that it has read in
//! the socket, and takes it out before a clean close.

use std::{
    any::Any,
    io::{self, IoSliceMut, Read},
    mem,
    os::fd::{AsFd, BorrowedFd},
    pin::Pin,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    task::{Context, Poll, ready},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    net::{RecvFlags, recv},
};
use socket2::{SockRef, Socket};
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::UnixStream,
};

use super::stream::Duplex;

pub(crate) struct LocalStream {
    socket: UnixStream,
    input: Input,
    aborts_on_close: AtomicBool,
}

/// The reading side of a socket.
#[derive(Clone, Copy)]
struct Input {
    /// The last byte that was read stays in the socket.
    lags: bool,
    has_read: bool,
    /// The kernel tells of a reset only once.
    is_reset: bool,
}

impl Input {
    fn read(&mut self, socket: BorrowedFd<'_>, buffer: &mut [u8]) -> io::Result<usize> {
        if self.is_reset {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        let flags = if self.lags { RecvFlags::PEEK } else { RecvFlags::empty() };
        let received = recv(socket, &mut *buffer, flags);
        self.is_reset = received == Err(rustix::io::Errno::CONNRESET);
        let (length, _) = received?;
        if self.lags && length > 0 {
            let before = &mut [0][..usize::from(mem::replace(&mut self.has_read, true))];
            let taken = &mut [IoSliceMut::new(before), IoSliceMut::new(&mut buffer[..length - 1])];
            rustix::io::readv(socket, taken)?;
        }
        Ok(length)
    }

    fn take_last_byte(&self, socket: BorrowedFd<'_>) {
        if self.lags && self.has_read {
            _ = recv(socket, &mut [0], RecvFlags::DONTWAIT);
        }
    }
}

/// Has each peek go on where the last one ended, and tells whether the system can do that.
fn peek_onward(socket: &UnixStream) -> bool {
    #[cfg(target_os = "linux")]
    {
        use std::os::fd::AsRawFd;

        use uapi::c::{SO_PEEK_OFF, SOL_SOCKET};
        uapi::setsockopt(socket.as_raw_fd(), SOL_SOCKET, SO_PEEK_OFF, &0_i32).is_ok()
    }
    #[cfg(not(target_os = "linux"))]
    false
}

impl LocalStream {
    pub(crate) fn new(socket: UnixStream) -> Self {
        let input = Input { lags: peek_onward(&socket), has_read: false, is_reset: false };
        Self { socket, input, aborts_on_close: false.into() }
    }
}

impl Drop for LocalStream {
    fn drop(&mut self) {
        if !*self.aborts_on_close.get_mut() {
            self.input.take_last_byte(self.socket.as_fd());
        }
    }
}

impl Duplex for LocalStream {
    fn abort_on_close(&self, is_on: bool) {
        self.aborts_on_close.store(is_on, Relaxed);
    }

    fn is_aborted(&self) -> bool {
        let mut asked = [PollFd::new(&self.socket, PollFlags::empty())];
        let has_news = poll(&mut asked, Some(&Timespec::default())).is_ok();
        self.input.is_reset || (has_news && asked[0].revents().contains(PollFlags::ERR))
    }
}

impl AsyncRead for LocalStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        space: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { socket, input, .. } = self.get_mut();
        loop {
            ready!(socket.poll_read_ready(cx))?;
            let read = || input.read(socket.as_fd(), space.initialize_unfilled());
            match socket.try_io(Interest::READABLE, read) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return Poll::Ready(read.map(|length| space.advance(length))),
            }
        }
    }
}

impl AsyncWrite for LocalStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.socket).poll_write(cx, bytes));
        // A write that was blocked can be the one call that hears of the reset.
        let is_reset = |error: &io::Error| error.kind() == io::ErrorKind::ConnectionReset;
        self.input.is_reset |= written.as_ref().is_err_and(is_reset);
        Poll::Ready(written)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

/// A TCP or Unix socket, for threads. Closing it aborts it, unless it has been finished.
pub(crate) struct BlockingSocket {
    socket: Socket,
    input: Input,
}

impl BlockingSocket {
    pub(super) fn take_over(stream: &dyn Duplex) -> io::Result<Self> {
        stream.abort_on_close(true);
        let (socket, input) = match (stream as &dyn Any).downcast_ref::<LocalStream>() {
            Some(local) => (SockRef::from(&local.socket), local.input),
            None => {
                let tcp = stream.bare_socket().ok_or(io::ErrorKind::Unsupported)?;
                (SockRef::from(tcp), Input { lags: false, has_read: false, is_reset: false })
            }
        };
        let socket = socket.try_clone()?;
        socket.set_nonblocking(false)?;
        Ok(Self { socket, input })
    }

    /// A handle for a thread that writes.
    pub(crate) fn writer(&self) -> io::Result<Socket> {
        self.socket.try_clone()
    }

    /// Lets it close cleanly.
    pub(crate) fn finish(self) -> io::Result<()> {
        self.input.take_last_byte(self.socket.as_fd());
        self.socket.set_linger(None)
    }
}

impl Read for BlockingSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.input.read(self.socket.as_fd(), buffer)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn every_byte_arrives_once_and_an_abort_is_no_clean_end() {
        for is_aborted in [false, true] {
            let (near, far) = UnixStream::pair().unwrap();
            let [mut near, mut far] = [near, far].map(LocalStream::new);
            far.write_all(b"?").await.unwrap();
            far.shutdown().await.unwrap();
            assert_eq!(near.read_to_end(&mut Vec::new()).await.unwrap(), 1);

            let sent: Vec<_> = (0..1_000_000).map(|_| fastrand::u8(..)).collect();
            let writing = async {
                for piece in [&sent[..1], &sent[1..2], &sent[2..]] {
                    near.write_all(piece).await.unwrap();
                    tokio::task::yield_now().await;
                }
                near.abort_on_close(is_aborted);
                drop(near);
            };
            let mut received = Vec::new();
            let ((), end) = tokio::join!(writing, far.read_to_end(&mut received));
            assert!(received == sent);
            assert_eq!((end.is_err(), far.is_aborted()), (is_aborted, is_aborted));
        }
    }
}
