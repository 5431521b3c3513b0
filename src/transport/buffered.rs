//! A stream with a queue each way, polled by hand so that one task can serve both directions.

use std::{
    any::Any,
    future::poll_fn,
    io::{self, Read},
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::timeout,
};

use super::{
    Stream,
    buffers::{Backlog, Input},
    splice::splice,
};
use crate::protocol::Reply;

/// From this size a write goes to the socket at once, to save copying it.
const WRITE_THROUGH: usize = 1024;

/// From this size, splicing saves more than its extra system call costs.
const BULK: usize = 128 * 1024;

/// The longest that [`BufferedStream::close`] waits for the other side.
const LINGER: Duration = Duration::from_secs(1);

/// Is told of the bytes that cross a wire.
pub(crate) trait Meter: Send + Sync {
    fn received(&self, bytes: u64);
    fn sent(&self, bytes: u64);
}

/// Its owner bounds it, by taking no more input while [`BufferedStream::unsent`] is high.
pub(crate) struct BufferedStream {
    stream: Stream,
    meter: Option<Arc<dyn Meter>>,
    unread: Backlog,
    unsent: Backlog,
    received: u64,
    written: u64,
    /// So many bytes at the end of the current input were only peeked at, and are still in the socket.
    peeked: usize,
    last_read_was_bulk: bool,
    /// Whether `unread` is of no use until more arrives.
    fragment: bool,
    needs_flush: bool,
}

impl BufferedStream {
    pub(crate) fn new(stream: Stream) -> Self {
        Self::metered(stream, None)
    }

    pub(crate) fn metered(stream: Stream, meter: Option<Arc<dyn Meter>>) -> Self {
        Self {
            stream,
            meter,
            unread: Backlog::default(),
            unsent: Backlog::default(),
            received: 0,
            written: 0,
            peeked: 0,
            last_read_was_bulk: false,
            fragment: false,
            needs_flush: false,
        }
    }

    /// The stream, if it is bare TCP.
    fn socket(&self) -> Option<&TcpStream> {
        (&*self.stream as &dyn Any).downcast_ref()
    }

    fn note_written(&mut self, count: usize) {
        self.written += count as u64;
        self.needs_flush = true;
        self.meter.iter().for_each(|meter| meter.sent(count as u64));
    }

    /// Bytes read from the stream so far.
    pub(crate) fn received(&self) -> u64 {
        self.received
    }

    /// Bytes handed to the stream so far.
    pub(crate) fn written(&self) -> u64 {
        self.written
    }

    pub(crate) fn unsent(&self) -> usize {
        self.unsent.bytes().len()
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.unsent() == 0 && !self.needs_flush
    }

    /// What was kept, or else what arrives next; `None` at the end of the stream.
    pub(crate) fn poll_input(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Input>>> {
        self.poll_input_for(cx, None)
    }

    /// [`Self::poll_input`] for bytes that will probably go on to `onward`. If they turn out to be
    /// [peeked](Self::has_peeked), give their start to [`Self::send`] and then call [`Self::settle`].
    pub(crate) fn poll_input_for(
        &mut self,
        cx: &mut Context<'_>,
        onward: Option<&Self>,
    ) -> Poll<io::Result<Option<Input>>> {
        if self.fragment || self.unread.bytes().is_empty() {
            let mut input = Input::borrow();
            let mut space = ReadBuf::new(input.space());
            let may_splice = self.last_read_was_bulk
                && !self.fragment
                && onward.and_then(Self::socket).is_some();
            match may_splice.then(|| self.socket()).flatten() {
                Some(socket) => self.peeked = ready!(socket.poll_peek(cx, &mut space))?,
                None => ready!(Pin::new(&mut self.stream).poll_read(cx, &mut space))?,
            }
            let length = space.filled().len();
            input.set_length(length);
            self.last_read_was_bulk = length >= BULK;
            self.received += length as u64;
            self.meter.iter().for_each(|meter| meter.received(length as u64));
            if length == 0 || !self.fragment {
                return Poll::Ready(Ok((length > 0).then_some(input)));
            }
            self.unread.tail().extend_from_slice(input.bytes());
            self.fragment = false;
        }
        Poll::Ready(Ok(Some(mem::take(&mut self.unread).into_input())))
    }

    pub(crate) fn has_peeked(&self) -> bool {
        self.peeked > 0
    }

    /// Takes what was peeked at, and not spliced, out of the socket.
    pub(crate) fn settle(&mut self) {
        let mut seen = vec![0; mem::take(&mut self.peeked)];
        if self
            .socket()
            .is_some_and(|socket| (&*SockRef::from(socket)).read_exact(&mut seen).is_err())
        {
            // Those bytes must not be read a second time.
            self.sever();
        }
    }

    /// Keeps the last `left` bytes of `input` for the next [`Self::poll_input`].
    pub(crate) fn keep(&mut self, input: Input, left: usize) {
        if left > 0 {
            self.unread = input.into_backlog(left);
        }
    }

    /// Like [`Self::keep`], for bytes that make no sense until more arrive.
    pub(crate) fn keep_fragment(&mut self, input: Input, left: usize) {
        self.keep(input, left);
        self.fragment = left > 0;
    }

    /// Closes the stream and drops what it brought, because none of that can be trusted any more.
    pub(crate) fn sever(&mut self) {
        self.stream = Box::new(tokio::io::empty());
        (self.unread, self.fragment) = (Backlog::default(), false);
    }

    /// Whether nothing is left over and nothing has arrived, not even the end of the stream.
    pub(crate) fn is_quiet(&mut self) -> bool {
        self.unread.bytes().is_empty()
            && self.poll_input(&mut Context::from_waker(Waker::noop())).is_pending()
    }

    /// The end of the queue that [`Self::poll_flush`] writes.
    pub(crate) fn queue(&mut self) -> &mut Vec<u8> {
        self.unsent.tail()
    }

    /// Queues `bytes`, which are input of `source`, but sends what it can of a large run at once.
    pub(crate) fn send(
        &mut self,
        cx: &mut Context<'_>,
        mut bytes: &[u8],
        source: &mut Self,
    ) -> io::Result<()> {
        if bytes.len() >= WRITE_THROUGH && self.unsent() == 0 {
            if (BULK..=source.peeked).contains(&bytes.len())
                && let (Some(from), Some(to)) = (source.socket(), self.socket())
            {
                let moved = splice(from, to, bytes.len());
                source.peeked -= moved.taken;
                self.note_written(moved.written);
                bytes = &bytes[moved.written..];
            } else if let Poll::Ready(count) = Pin::new(&mut self.stream).poll_write(cx, bytes)? {
                self.note_written(count);
                bytes = &bytes[count..];
            }
        }
        self.queue().extend_from_slice(bytes);
        Ok(())
    }

    pub(crate) fn discard_unsent(&mut self) {
        (self.unsent, self.needs_flush) = (Backlog::default(), false);
    }

    pub(crate) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.unsent() > 0 {
            let Poll::Ready(count) =
                Pin::new(&mut self.stream).poll_write(cx, self.unsent.bytes())?
            else {
                self.unsent.count_as_kept();
                return Poll::Pending;
            };
            if count == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.note_written(count);
            self.unsent.advance(count);
        }
        if self.needs_flush {
            ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }

    /// Writes what the stream takes without a wait. An error shows again at the next write.
    pub(crate) fn flush_now(&mut self) {
        _ = self.poll_flush(&mut Context::from_waker(Waker::noop()));
    }

    /// Writes what is queued, then tells the other side that nothing more will come.
    pub(crate) fn poll_shutdown(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx))?;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }

    /// The next reply line, of at most `limit` bytes. The end of the stream is an error.
    pub(crate) fn poll_reply(
        &mut self,
        cx: &mut Context<'_>,
        limit: usize,
    ) -> Poll<io::Result<Reply>> {
        loop {
            let closed = || io::Error::new(io::ErrorKind::UnexpectedEof, "connection closed");
            let input = ready!(self.poll_input(cx))?.ok_or_else(closed)?;
            let mut rest = input.bytes();
            let reply = Reply::decode(&mut rest, limit)
                .map_err(|malformed| io::Error::new(io::ErrorKind::InvalidData, malformed))?;
            let left = rest.len();
            match reply {
                Some(reply) => {
                    self.keep(input, left);
                    return Poll::Ready(Ok(reply));
                }
                None => self.keep_fragment(input, left),
            }
        }
    }

    pub(crate) async fn flush(&mut self) -> io::Result<()> {
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    pub(crate) async fn reply(&mut self, limit: usize) -> io::Result<Reply> {
        poll_fn(|cx| self.poll_reply(cx, limit)).await
    }

    /// Closes without a reset, which could destroy what was written last: shuts down writing, then
    /// drops input until it ends or pauses for `quiet`.
    pub(crate) async fn close(self, quiet: Duration) {
        self.linger(LINGER, quiet, || false).await;
    }

    /// [`Self::close`] for at most `longest`, which waits on after a pause while it is `patient`.
    pub(crate) async fn linger(
        mut self,
        longest: Duration,
        quiet: Duration,
        patient: impl Fn() -> bool,
    ) {
        let linger = async {
            poll_fn(|cx| self.poll_shutdown(cx)).await?;
            self.fragment = false;
            while match timeout(quiet, poll_fn(|cx| self.poll_input(cx))).await {
                Ok(input) => input?.is_some(),
                Err(_pause) => patient(),
            } {}
            io::Result::Ok(())
        };
        // However that went, the connection is finished.
        _ = timeout(longest, linger).await;
    }
}
