//! One connection of a seal: mutual TLS 1.3 with the other end, over a raw stream through relays.

use std::{
    future::poll_fn,
    io::{self, BufRead, IoSlice, Write},
    mem,
    task::{Context, Poll, ready},
    time::Duration,
};

use rustls::{ClientConnection, Connection, ServerConnection};

use crate::{
    identity::{Credentials, Ends, SEAL_ALPN, subject_name},
    protocol::{Hello, Name, Port},
    transport::BufferedStream,
};

const READ_SIZE: usize = 256 * 1024;

/// A path whose handshake has proved the other end's name.
pub(crate) struct Path {
    /// Of this node's link.
    pub(crate) port: Port,
    pub(crate) raw: BufferedStream,
    tls: Connection,
    ends: Ends,
    /// Plain text that came with the handshake.
    early: Vec<u8>,
}

impl Path {
    /// Shakes hands with `last`. The `hello` goes out with the first flush.
    pub(crate) async fn connect(
        raw: BufferedStream,
        port: Port,
        own: &Credentials,
        last: &Name,
        hello: Hello,
    ) -> io::Result<Box<Self>> {
        let tls = ClientConnection::new(own.seal_client_config(last), subject_name(last));
        let mut path = Self::new(raw, port, tls.map_err(io::Error::other)?.into(), own.ends(last));
        path.shake_hands(0).await?;
        path.send([&hello.encode()[..]].into_iter())?;
        Ok(path)
    }

    /// Shakes hands with a caller who must be `first`.
    pub(crate) async fn accept(
        raw: BufferedStream,
        port: Port,
        own: &Credentials,
        first: &Name,
    ) -> io::Result<(Box<Self>, Hello)> {
        let tls = ServerConnection::new(own.seal_server_config(first));
        let mut path = Self::new(raw, port, tls.map_err(io::Error::other)?.into(), own.ends(first));
        path.shake_hands(Hello::LENGTH).await?;
        let (hello, rest) = path.early.split_first_chunk().expect("the handshake waited for it");
        let hello = Hello::decode(hello);
        path.early = rest.into();
        Ok((path, hello))
    }

    fn new(raw: BufferedStream, port: Port, mut tls: Connection, ends: Ends) -> Box<Self> {
        // One transmit at a time is given to it, which is the bound.
        tls.set_buffer_limit(None);
        // A relay must not take a path that was given up for one that has finished.
        raw.duplex().abort_on_close(true);
        Box::new(Self { port, raw, tls, ends, early: Vec::new() })
    }

    /// Goes on until `length` bytes of plain text have come too.
    async fn shake_hands(&mut self, length: usize) -> io::Result<()> {
        let mut early = Vec::new();
        while self.tls.is_handshaking() || early.len() < length {
            poll_fn(|cx| self.poll_flush(cx)).await?;
            let received = poll_fn(|cx| self.poll_receive(cx, |plain| early.extend(plain))).await;
            if let Err(error) = received {
                // The alert tells the other end what was wrong with its certificate.
                self.raw.duplex().abort_on_close(false);
                _ = poll_fn(|cx| self.poll_flush(cx)).await;
                return Err(error);
            }
        }
        // Otherwise a relay could join this to the TLS of one of that node's links.
        if self.tls.alpn_protocol() != Some(SEAL_ALPN) {
            return Err(io::Error::other("its TLS is not that of a seal"));
        }
        self.early = early;
        self.raw.set_read_size(READ_SIZE);
        Ok(())
    }

    /// Gives `take` the plain text of one read. The end of the path is an error.
    pub(super) fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        mut take: impl FnMut(&[u8]),
    ) -> Poll<io::Result<()>> {
        if !self.early.is_empty() {
            take(&mem::take(&mut self.early));
            return Poll::Ready(Ok(()));
        }
        let input = ready!(self.raw.poll_input(cx))?.ok_or(io::ErrorKind::UnexpectedEof)?;
        let mut records = input.bytes();
        while !records.is_empty() {
            if self.tls.read_tls(&mut records)? == 0 {
                return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
            }
            let state = self.tls.process_new_packets().map_err(|error| {
                self.ends.explain(io::Error::new(io::ErrorKind::InvalidData, error))
            })?;
            let mut left = state.plaintext_bytes_to_read();
            while left > 0 {
                let mut reader = self.tls.reader();
                let plain = reader.fill_buf()?;
                let length = plain.len();
                take(plain);
                reader.consume(length);
                left -= length;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Encrypts `parts`, for the next flush.
    pub(super) fn send<'a>(&mut self, parts: impl Iterator<Item = &'a [u8]>) -> io::Result<()> {
        let parts: Vec<_> = parts.map(IoSlice::new).collect();
        // With no limit on its buffer, rustls takes them whole.
        self.tls.writer().write_vectored(&parts).map(drop)
    }

    pub(super) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.raw.poll_flush(cx))?;
        while self.tls.wants_write() {
            match self.tls.write_tls(&mut Records { raw: &mut self.raw, cx }) {
                Ok(0) => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Poll::Pending,
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
        self.raw.poll_flush(cx)
    }

    /// Says `last_words`, and closes in a way that lets them arrive.
    pub(crate) async fn close(mut self: Box<Self>, last_words: &[u8], quiet: Duration) {
        let flushed = async {
            self.send([last_words].into_iter())?;
            poll_fn(|cx| self.poll_flush(cx)).await
        };
        if let Ok(Ok(())) = tokio::time::timeout(quiet, flushed).await {
            self.raw.duplex().abort_on_close(false);
            self.raw.close(quiet).await;
        }
    }
}

/// Lets rustls write its records straight to the stream.
struct Records<'a, 'b> {
    raw: &'a mut BufferedStream,
    cx: &'a mut Context<'b>,
}

impl Write for Records<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, records: &[IoSlice<'_>]) -> io::Result<usize> {
        match self.raw.poll_write_vectored(self.cx, records) {
            Poll::Ready(written) => written,
            Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
