//! A connection inside one process. Like TCP, it tells an abort from a clean end.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf, duplex};

use super::stream::Duplex;

/// One end of such a connection.
pub(crate) struct MemoryStream {
    pipe: DuplexStream,
    aborts_on_close: AtomicBool,
    /// Shared by both ends. It is set before the pipe closes, which wakes the other end.
    is_aborted: Arc<AtomicBool>,
}

impl MemoryStream {
    /// Each direction holds at most `size` bytes.
    pub(crate) fn pair(size: usize) -> (Self, Self) {
        let is_aborted = Arc::<AtomicBool>::default();
        let end =
            |pipe| Self { pipe, aborts_on_close: false.into(), is_aborted: is_aborted.clone() };
        let (near, far) = duplex(size);
        (end(near), end(far))
    }

    fn check(&self) -> io::Result<()> {
        if self.is_aborted() { Err(io::ErrorKind::ConnectionReset.into()) } else { Ok(()) }
    }
}

impl Duplex for MemoryStream {
    fn abort_on_close(&self, is_on: bool) {
        self.aborts_on_close.store(is_on, Relaxed);
    }

    fn is_aborted(&self) -> bool {
        self.is_aborted.load(Relaxed)
    }
}

impl Drop for MemoryStream {
    fn drop(&mut self) {
        self.is_aborted.fetch_or(*self.aborts_on_close.get_mut(), Relaxed);
    }
}

impl AsyncRead for MemoryStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        space: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = space.filled().len();
        ready!(Pin::new(&mut self.pipe).poll_read(cx, space))?;
        Poll::Ready(if space.filled().len() == before { self.check() } else { Ok(()) })
    }
}

impl AsyncWrite for MemoryStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.check()?;
        Pin::new(&mut self.pipe).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.check()?;
        Pin::new(&mut self.pipe).poll_shutdown(cx)
    }
}
