//! A reader that blocks, for a task that must not.

use std::{
    io::{self, Read},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use tokio::{
    io::{AsyncRead, ReadBuf},
    task::{JoinHandle, spawn_blocking},
};

const PIECE: usize = 256 * 1024;

type Reader = Box<dyn Read + Send>;

/// Reads on the blocking pool, one piece ahead.
pub(super) struct OffThread {
    piece: Bytes,
    /// Nothing is taken from a pipe before it is asked for.
    unstarted: Option<Reader>,
    /// `None` again after the end or an error.
    next: Option<JoinHandle<io::Result<(Bytes, Reader)>>>,
}

impl OffThread {
    pub(super) fn new(reader: Reader) -> Self {
        Self { piece: Bytes::new(), unstarted: Some(reader), next: None }
    }
}

fn read_piece(mut reader: Reader) -> JoinHandle<io::Result<(Bytes, Reader)>> {
    spawn_blocking(move || {
        let mut piece = vec![0; PIECE];
        let length = reader.read(&mut piece)?;
        piece.truncate(length);
        Ok((piece.into(), reader))
    })
}

impl AsyncRead for OffThread {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(reader) = self.unstarted.take() {
            self.next = Some(read_piece(reader));
        }
        if self.piece.is_empty()
            && let Some(next) = &mut self.next
        {
            let read = ready!(Pin::new(next).poll(cx));
            self.next = None;
            let (piece, reader) = read??;
            self.next = (!piece.is_empty()).then(|| read_piece(reader));
            self.piece = piece;
        }
        let length = self.piece.len().min(buffer.remaining());
        buffer.put_slice(&self.piece.split_to(length));
        Poll::Ready(Ok(()))
    }
}
