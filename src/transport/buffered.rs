//! A stream with a queue each way, polled by hand so that one task can serve both directions.

use std::{
    future::poll_fn,
    io::{self, Read},
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use bytes::{Buf, BytesMut};
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::timeout,
};

use super::{
    buffers::{Backlog, Input},
    local::BlockingSocket,
    memory::MemoryStream,
    progress::Progress,
    read_budget::SMALLEST_READ,
    socket_state,
    splice::splice,
    stream::{Duplex, Stream},
};

/// From this size a write goes to the socket at once, to save copying it.
const WRITE_THROUGH: usize = 1024;

/// From this size, splicing saves more than its extra system call costs.
const BULK: usize = 128 * 1024;

/// The longest that [`BufferedStream::close`] waits for the other side.
const LINGER: Duration = Duration::from_secs(1);

/// Is told of the bytes that cross a stream.
pub(crate) trait Meter: Send + Sync {
    fn received(&self, bytes: u64);
    fn sent(&self, bytes: u64);
    /// Data reached the socket so long `ago`, though it may not be readable yet.
    fn arrived(&self, _ago: Duration) {}
}

/// A stream and what is on its way in and out.
///
/// Its owner bounds it, by taking no more input while [`Self::unsent`] is high.
pub(crate) struct BufferedStream {
    stream: Stream,
    meter: Option<Arc<dyn Meter>>,
    unread: Backlog,
    reading: Reading,
    /// It frees its memory when it runs empty.
    unsent: BytesMut,
    /// The stream itself may hold bytes, as TLS does.
    needs_flush: bool,
    /// The next flush reports this.
    write_error: Option<io::Error>,
    read_size: u32,
    last_read: u32,
    received: u64,
    written: u64,
    /// As of the last [`Self::check_socket`].
    acknowledged: u64,
    /// As of the last [`Self::check_arrivals`].
    segments: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    Normal,
    /// The last read was large, so the next may be worth splicing.
    Bulk,
    /// What is unread is of no use until more arrives.
    Fragment,
}

impl BufferedStream {
    pub(crate) fn new(stream: Stream) -> Self {
        Self {
            stream,
            meter: None,
            unread: Backlog::default(),
            reading: Reading::Normal,
            unsent: BytesMut::new(),
            needs_flush: false,
            write_error: None,
            read_size: SMALLEST_READ as u32,
            last_read: 0,
            received: 0,
            written: 0,
            acknowledged: 0,
            segments: 0,
        }
    }

    /// Has `meter` count from here on, starting with what is unread.
    pub(crate) fn metered(mut self, meter: Option<Arc<dyn Meter>>) -> Self {
        meter.iter().for_each(|meter| meter.received(self.unread() as u64));
        self.meter = meter;
        self
    }

    /// Bytes read from the stream so far.
    pub(crate) fn received(&self) -> u64 {
        self.received
    }

    /// Bytes handed to the stream so far.
    pub(crate) fn written(&self) -> u64 {
        self.written
    }

    /// A counter that moves when the other side takes bytes.
    pub(crate) fn taken(&self) -> u64 {
        self.written.wrapping_add(self.acknowledged)
    }

    /// Catches up with what the kernel knows, and has not woken the task for.
    pub(crate) fn check_socket(&mut self) {
        if let Some(socket) = self.stream.socket() {
            socket_state::report_input(socket);
            self.acknowledged = socket_state::acknowledged(socket).unwrap_or(self.acknowledged);
        }
    }

    /// Tells the meter of data that no read shows, because it waits behind a lost packet.
    pub(crate) fn check_arrivals(&mut self) -> Progress {
        let arrivals = self.stream.socket().and_then(socket_state::arrivals);
        let new = arrivals
            .filter(|&(segments, _)| mem::replace(&mut self.segments, segments) != segments);
        self.meter.iter().zip(new).for_each(|(meter, (_, ago))| meter.arrived(ago));
        Progress::made_if(new.is_some())
    }

    /// Whether the kernel is sending bytes again, because none of them has been acknowledged.
    pub(crate) fn is_retransmitting(&self) -> bool {
        self.stream.socket().is_some_and(socket_state::is_retransmitting)
    }

    /// Whether an abort has cut the input short, without reading up to it.
    pub(crate) fn is_input_cut(&self) -> bool {
        match self.stream.socket() {
            Some(socket) => socket_state::take_input_error(socket).is_some(),
            None => self.stream.is_aborted(),
        }
    }

    /// For a stream that is shut down: whether the other side has every byte, and the end.
    pub(crate) fn has_delivered_all(&self) -> bool {
        self.stream.socket().is_none_or(socket_state::has_delivered_all)
    }

    /// Whether the kernel has bytes for the other side that an abort would destroy.
    pub(crate) fn has_bytes_in_flight(&self) -> bool {
        !self.stream.is_aborted()
            && self.stream.socket().is_some_and(socket_state::has_unacknowledged)
    }

    /// The stream itself, for all but its bytes.
    pub(crate) fn duplex(&self) -> &dyn Duplex {
        &*self.stream
    }

    /// Puts a layer between the queues and the stream.
    pub(crate) fn wrap(&mut self, layer: impl FnOnce(Stream) -> Stream) {
        self.stream = layer(mem::replace(&mut self.stream, severed()));
    }

    /// The socket, for use without a runtime, and the bytes that were read ahead.
    pub(crate) fn into_blocking(self) -> io::Result<(BlockingSocket, Vec<u8>)> {
        Ok((BlockingSocket::take_over(&*self.stream)?, self.unread.bytes().into()))
    }

    /// For a protocol in which this end speaks first, so that nothing is unread.
    pub(crate) fn into_inner(self) -> Stream {
        self.stream
    }

    pub(super) fn bare_socket(&self) -> Option<&TcpStream> {
        self.stream.bare_socket()
    }

    /// The most that one read takes. It starts small.
    pub(crate) fn set_read_size(&mut self, size: usize) {
        self.read_size = size as u32;
    }

    /// The size of the last read.
    pub(crate) fn last_read(&self) -> usize {
        self.last_read as usize
    }

    pub(crate) fn unread(&self) -> usize {
        self.unread.bytes().len()
    }

    pub(crate) fn unsent(&self) -> usize {
        self.unsent.len()
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.unsent() == 0 && !self.needs_flush
    }

    pub(super) fn note_read(&mut self, length: usize) {
        self.reading = if length >= BULK { Reading::Bulk } else { Reading::Normal };
        self.last_read = length as u32;
        self.received += length as u64;
        self.meter.iter().for_each(|meter| meter.received(length as u64));
    }

    pub(super) fn note_written(&mut self, count: usize) {
        self.written += count as u64;
        self.needs_flush = true;
        self.meter.iter().for_each(|meter| meter.sent(count as u64));
    }

    /// What was kept, or else what arrives next; `None` at the end of the stream.
    pub(crate) fn poll_input(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Input>>> {
        let has_fragment = self.reading == Reading::Fragment;
        if has_fragment || self.unread.bytes().is_empty() {
            let mut input = Input::borrow();
            let mut space = ReadBuf::new(input.space(self.read_size as usize));
            ready!(Pin::new(&mut self.stream).poll_read(cx, &mut space))?;
            let length = space.filled().len();
            if length == 0 {
                return Poll::Ready(Ok(None));
            }
            input.set_length(length);
            self.note_read(length);
            if !has_fragment {
                return Poll::Ready(Ok(Some(input)));
            }
            self.unread.extend(input.bytes());
        }
        Poll::Ready(Ok(Some(mem::take(&mut self.unread).into_input())))
    }

    /// [`Self::poll_input`], but first sends `onward` the bytes that `select` takes off the front.
    /// In bulk between bare sockets, those are only peeked at, and then spliced.
    pub(crate) fn poll_relay(
        &mut self,
        cx: &mut Context<'_>,
        onward: &mut Self,
        select: impl FnOnce(&mut &[u8]),
    ) -> Poll<io::Result<Option<Input>>> {
        let may_splice = self.reading == Reading::Bulk
            && self.unread.bytes().is_empty()
            && onward.unsent() == 0
            && onward.stream.bare_socket().is_some();
        let Some(source) = self.stream.bare_socket().filter(|_| may_splice) else {
            let mut input = ready!(self.poll_input(cx))?;
            if let Some(input) = &mut input {
                input.take_front(select, |run| onward.send(cx, run));
            }
            return Poll::Ready(Ok(input));
        };

        let mut input = Input::borrow();
        let peeked =
            ready!(source.poll_peek(cx, &mut ReadBuf::new(input.space(self.read_size as usize))))?;
        input.set_length(peeked);
        let taken = input.take_front(select, |run| {
            let target = onward.stream.bare_socket().filter(|_| run.len() >= BULK);
            let moved = target.map(|to| splice(source, to, run.len())).unwrap_or_default();
            onward.note_written(moved.written);
            onward.send(cx, &run[moved.written..]);
            moved.taken
        });
        let drained = (&*SockRef::from(source)).read_exact(&mut vec![0; peeked - taken]);
        self.note_read(peeked);
        if drained.is_err() {
            // Those bytes must not be read a second time.
            self.sever();
        }
        Poll::Ready(Ok((peeked > 0).then_some(input)))
    }

    /// Keeps what is left of `input` for the next [`Self::poll_input`].
    pub(crate) fn keep(&mut self, input: Input) {
        if !input.bytes().is_empty() {
            self.unread = input.into_backlog();
        }
    }

    /// Like [`Self::keep`], for bytes that make no sense until more arrive.
    pub(crate) fn keep_fragment(&mut self, input: Input) {
        if !input.bytes().is_empty() {
            (self.unread, self.reading) = (input.into_backlog(), Reading::Fragment);
        }
    }

    /// Reads until `decode` takes an item off the input. The end of the stream is an error.
    pub(crate) fn poll_decode<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut decode: impl FnMut(&mut &[u8]) -> Option<T>,
    ) -> Poll<io::Result<T>> {
        loop {
            let closed = || io::Error::new(io::ErrorKind::UnexpectedEof, "connection closed");
            let mut input = ready!(self.poll_input(cx))?.ok_or_else(closed)?;
            match input.parse(&mut decode) {
                Some(item) => {
                    self.keep(input);
                    return Poll::Ready(Ok(item));
                }
                None => self.keep_fragment(input),
            }
        }
    }

    pub(crate) async fn decode<T>(
        &mut self,
        mut decode: impl FnMut(&mut &[u8]) -> Option<T>,
    ) -> io::Result<T> {
        poll_fn(|cx| self.poll_decode(cx, &mut decode)).await
    }

    /// Closes the stream and drops what it brought, because none of that can be trusted any more.
    pub(crate) fn sever(&mut self) {
        self.stream = severed();
        (self.unread, self.reading) = (Backlog::default(), Reading::Normal);
    }

    /// Whether nothing is left over and nothing has arrived, not even the end of the stream.
    pub(crate) fn is_quiet(&mut self) -> bool {
        self.unread.bytes().is_empty()
            && self.poll_input(&mut Context::from_waker(Waker::noop())).is_pending()
    }

    /// The end of the queue that [`Self::poll_flush`] writes.
    pub(crate) fn queue(&mut self) -> &mut BytesMut {
        &mut self.unsent
    }

    /// Queues `bytes`, but sends what it can of a large run at once.
    pub(crate) fn send(&mut self, cx: &mut Context<'_>, mut bytes: &[u8]) {
        if bytes.len() >= WRITE_THROUGH && self.unsent() == 0 {
            match Pin::new(&mut self.stream).poll_write(cx, bytes) {
                Poll::Ready(Ok(count)) => {
                    self.note_written(count);
                    bytes = &bytes[count..];
                }
                Poll::Ready(Err(error)) => {
                    (self.write_error, self.needs_flush) = (Some(error), true)
                }
                Poll::Pending => {}
            }
        }
        self.queue().extend_from_slice(bytes);
    }

    /// Writes past the queue, which must be empty.
    pub(crate) fn poll_write_vectored(
        &mut self,
        cx: &mut Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let count = ready!(Pin::new(&mut self.stream).poll_write_vectored(cx, parts))?;
        self.note_written(count);
        Poll::Ready(Ok(count))
    }

    pub(crate) fn discard_unsent(&mut self) {
        (self.unsent, self.needs_flush, self.write_error) = (BytesMut::new(), false, None);
    }

    pub(crate) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(error) = self.write_error.take() {
            return Poll::Ready(Err(error));
        }
        while self.unsent() > 0 {
            let count = ready!(Pin::new(&mut self.stream).poll_write(cx, &self.unsent))?;
            if count == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.note_written(count);
            self.unsent.advance(count);
            if self.unsent.is_empty() {
                self.unsent = BytesMut::new();
            }
        }
        if self.needs_flush {
            ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }

    pub(crate) async fn flush(&mut self) -> io::Result<()> {
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    /// [`Self::decode`], while what is queued goes out. A failed write shows at the read.
    pub(crate) async fn decode_while_writing<T>(
        &mut self,
        mut decode: impl FnMut(&mut &[u8]) -> Option<T>,
    ) -> io::Result<T> {
        poll_fn(|cx| {
            _ = self.poll_flush(cx);
            self.poll_decode(cx, &mut decode)
        })
        .await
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

    /// Closes without a reset, which could destroy what was written last: shuts down writing, then
    /// drops input until it ends or pauses for `quiet`.
    pub(crate) async fn close(self, quiet: Duration) {
        self.linger_close(LINGER, quiet, || false).await;
    }

    /// [`Self::close`] for at most `longest`, which waits on after a pause while `keep_waiting`.
    /// Tells whether the other side has closed too.
    pub(crate) async fn linger_close(
        mut self,
        longest: Duration,
        quiet: Duration,
        keep_waiting: impl Fn() -> bool,
    ) -> bool {
        let linger = async {
            poll_fn(|cx| self.poll_shutdown(cx)).await?;
            self.reading = Reading::Normal;
            loop {
                match timeout(quiet, poll_fn(|cx| self.poll_input(cx))).await {
                    Ok(Ok(Some(_))) => {}
                    Ok(Ok(None) | Err(_)) => return io::Result::Ok(true),
                    Err(_pause) if keep_waiting() => {}
                    Err(_pause) => return Ok(false),
                }
            }
        };
        matches!(timeout(longest, linger).await, Ok(Ok(true)))
    }
}

/// Stands in for a stream that was closed. Its writes fail, so that none counts as sent.
fn severed() -> Stream {
    Box::new(MemoryStream::pair(1).0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_severed_stream_fails_its_writes_and_counts_none() {
        let (near, _far) = MemoryStream::pair(4096);
        let mut stream = BufferedStream::new(Box::new(near));
        stream.sever();
        stream.send(&mut Context::from_waker(Waker::noop()), &[0; 2 * WRITE_THROUGH]);
        assert!(stream.flush().await.is_err() && stream.flush().await.is_err());
        assert_eq!(stream.written(), 0);
    }
}
