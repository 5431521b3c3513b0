//! A refusal that comes before TLS, and so in plain text. rustls would keep only that it is no TLS.

use std::{
    io, mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::stream::{Duplex, Stream};

/// What came in answer to a handshake. Nothing proves who sent it.
#[derive(Debug, thiserror::Error)]
#[error("TLS: it spoke plain text")]
pub(crate) struct PlainAnswer(pub(crate) Vec<u8>);

impl PlainAnswer {
    pub(crate) fn behind(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }
}

/// A dialled stream whose first read fails with a [`PlainAnswer`] if it starts with a digit.
pub(super) struct ExpectsTls {
    stream: Stream,
    is_at_start: bool,
}

impl ExpectsTls {
    pub(super) fn new(stream: Stream) -> Self {
        Self { stream, is_at_start: true }
    }

    pub(super) fn into_inner(self) -> Stream {
        self.stream
    }
}

impl Duplex for ExpectsTls {
    fn beneath(&self) -> Option<&dyn Duplex> {
        Some(&*self.stream)
    }
}

impl AsyncRead for ExpectsTls {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        space: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = space.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, space))?;
        let read = &space.filled()[before..];
        if mem::take(&mut self.is_at_start) && read.first().is_some_and(u8::is_ascii_digit) {
            let answer = PlainAnswer(read.into());
            space.set_filled(before);
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::InvalidData, answer)));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ExpectsTls {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        records: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, records)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
