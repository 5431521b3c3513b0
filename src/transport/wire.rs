//! A stream with buffers that exist only while they hold something.
//!
//! Reads go into one large buffer for each thread, lent out until the caller has parsed it. So an
//! idle connection owns no buffer, and a busy one still makes few system calls.

use std::{
    cell::Cell,
    future::poll_fn,
    io, mem,
    pin::Pin,
    sync::atomic::{AtomicUsize, Ordering},
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::timeout,
};

use super::Stream;
use crate::protocol::Reply;

const READ_SIZE: usize = 256 * 1024;

/// A read may have to be kept until a slow peer takes it. So reads shrink, down to the smallest,
/// as more and more connections of this process keep one: they share this many bytes.
const READS_TO_KEEP: usize = 8 * 1024 * 1024;
const SMALLEST_READ: usize = 8 * 1024;

static KEPT_READS: AtomicUsize = AtomicUsize::new(0);

/// Counts in [`KEPT_READS`] while it lives.
struct KeptRead;

impl KeptRead {
    fn new() -> Self {
        KEPT_READS.fetch_add(1, Ordering::Relaxed);
        Self
    }

    fn next_size() -> usize {
        (READS_TO_KEEP / KEPT_READS.load(Ordering::Relaxed).max(1)).clamp(SMALLEST_READ, READ_SIZE)
    }
}

impl Drop for KeptRead {
    fn drop(&mut self) {
        KEPT_READS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// From this size a write goes to the socket at once, to save copying it.
const WRITE_THROUGH: usize = 8 * 1024;

/// The longest that [`Wire::close`] waits for the other side.
const LINGER: Duration = Duration::from_secs(1);

thread_local! {
    static SHARED_BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Bytes that have arrived. Hand it back with [`Wire::keep`] or [`Wire::keep_fragment`].
pub(crate) struct Input {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    shared: bool,
}

impl Input {
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        if self.shared {
            SHARED_BUFFER.set(mem::take(&mut self.buffer));
        }
    }
}

/// A queue of bytes that frees its memory when it runs empty.
#[derive(Default)]
struct Backlog {
    buffer: Vec<u8>,
    start: usize,
    kept: Option<KeptRead>,
}

impl Backlog {
    fn new(buffer: Vec<u8>, start: usize) -> Self {
        let mut backlog = Self { buffer, start, kept: None };
        backlog.count_as_kept();
        backlog
    }

    fn count_as_kept(&mut self) {
        if self.kept.is_none() && self.buffer.len() >= SMALLEST_READ / 2 {
            self.kept = Some(KeptRead::new());
        }
    }

    fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    fn advance(&mut self, count: usize) {
        self.start += count;
        if self.start == self.buffer.len() {
            *self = Self::default();
        }
    }

    fn tail(&mut self) -> &mut Vec<u8> {
        if self.start > 0 && self.start >= self.buffer.len() / 2 {
            self.buffer.drain(..mem::take(&mut self.start));
        }
        &mut self.buffer
    }
}

/// Its owner bounds it, by taking no more input while [`Wire::unsent`] is high.
pub(crate) struct Wire {
    stream: Stream,
    unread: Backlog,
    unsent: Backlog,
    received: u64,
    written: u64,
    /// Whether `unread` is of no use until more arrives.
    fragment: bool,
    needs_flush: bool,
}

impl Wire {
    pub(crate) fn new(stream: Stream) -> Self {
        Self {
            stream,
            unread: Backlog::default(),
            unsent: Backlog::default(),
            received: 0,
            written: 0,
            fragment: false,
            needs_flush: false,
        }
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
        if self.fragment || self.unread.bytes().is_empty() {
            let mut input = Input { buffer: SHARED_BUFFER.take(), start: 0, end: 0, shared: true };
            if input.buffer.is_empty() {
                input.buffer = vec![0; READ_SIZE];
            }
            let mut space = ReadBuf::new(&mut input.buffer[..KeptRead::next_size()]);
            ready!(Pin::new(&mut self.stream).poll_read(cx, &mut space))?;
            input.end = space.filled().len();
            self.received += input.end as u64;
            if input.end == 0 || !self.fragment {
                return Poll::Ready(Ok((input.end > 0).then_some(input)));
            }
            self.unread.tail().extend_from_slice(input.bytes());
            self.fragment = false;
        }
        let Backlog { buffer, start, .. } = mem::take(&mut self.unread);
        Poll::Ready(Ok(Some(Input { start, end: buffer.len(), buffer, shared: false })))
    }

    /// Keeps the last `left` bytes of `input` for the next [`Self::poll_input`].
    pub(crate) fn keep(&mut self, mut input: Input, left: usize) {
        let start = input.end - left;
        self.unread = match left {
            0 => Backlog::default(),
            _ if input.shared => Backlog::new(input.buffer[start..input.end].into(), 0),
            _ => Backlog::new(mem::take(&mut input.buffer), start),
        };
    }

    /// Like [`Self::keep`], for bytes that make no sense until more arrive.
    pub(crate) fn keep_fragment(&mut self, input: Input, left: usize) {
        self.unread = Backlog::new(input.buffer[input.end - left..input.end].into(), 0);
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

    /// Queues `bytes`, but writes what it can of a large run straight from the caller's buffer.
    pub(crate) fn send(&mut self, cx: &mut Context<'_>, mut bytes: &[u8]) -> io::Result<()> {
        if bytes.len() >= WRITE_THROUGH
            && self.unsent() == 0
            && let Poll::Ready(count) = Pin::new(&mut self.stream).poll_write(cx, bytes)?
        {
            self.written += count as u64;
            self.needs_flush = true;
            bytes = &bytes[count..];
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
            self.written += count as u64;
            self.needs_flush = true;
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
