//! A write that fails must have sent nothing, because that is what makes a 400 true.
//!
//! TCP keeps that rule. A TLS write is several socket writes, and can fail after some of them. So
//! such a write counts as done, which makes its bodies 401, and its error is told at the next call.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::stream::{Duplex, Stream};
use crate::identity::Ends;

pub(super) struct LateErrors<S> {
    stream: S,
    untold: Option<io::Error>,
    /// In TLS 1.3 a caller learns only at its first read that its certificate was refused.
    ends: Ends,
}

impl<S: Unpin> LateErrors<S> {
    pub(super) fn after_handshake(secured: io::Result<S>, ends: Ends) -> io::Result<Stream>
    where
        S: Duplex + 'static,
    {
        let stream = secured.map_err(|error| ends.explain(error))?;
        Ok(Box::new(Self { stream, untold: None, ends }))
    }

    pub(super) fn into_inner(self) -> S {
        self.stream
    }

    fn healthy(&mut self) -> io::Result<Pin<&mut S>> {
        self.untold.take().map_or(Ok(Pin::new(&mut self.stream)), Err)
    }
}

impl<S: Duplex> Duplex for LateErrors<S> {
    fn beneath(&self) -> Option<&dyn Duplex> {
        Some(&self.stream)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for LateErrors<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        space: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, space).map_err(|error| self.ends.explain(error))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for LateErrors<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Poll::Ready(Ok(ready!(self.healthy()?.poll_write(cx, bytes)).unwrap_or_else(|error| {
            self.untold = Some(error);
            bytes.len()
        })))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.healthy()?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.healthy()?.poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use crate::{
        identity::{Credentials, Folder},
        protocol::Name,
        transport::{BufferedStream, MemoryStream, accept_tls, connect_tls},
    };

    #[tokio::test]
    async fn a_failed_tls_write_counts_as_perhaps_sent() {
        let (home, name) = (tempfile::tempdir().unwrap(), Name::parse(b"A").unwrap());
        let folder = Folder(home.path().into());
        folder.complete(&[&name], 1).unwrap();
        let credentials = Credentials::load(&folder, &name).unwrap();
        for writer in ["dialled", "accepted"] {
            let (near, far) = MemoryStream::pair(4096);
            let (dialled, accepted) = tokio::join!(
                connect_tls(&credentials, &name, Box::new(near)),
                accept_tls(&credentials, &name, Box::new(far))
            );
            let (kept, closed) =
                if writer == "dialled" { (dialled, accepted) } else { (accepted, dialled) };
            drop(closed.unwrap());

            let mut stream = BufferedStream::new(kept.unwrap());
            stream.queue().extend_from_slice(b"DATA\n.\n");
            assert!(stream.flush().await.is_err());
            assert_eq!(stream.written(), 7, "{writer}");
        }
    }
}
