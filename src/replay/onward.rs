//! The connections that a node dials in a replay, and what the harness hears on them.
//!
//! Opening and closing a TCP connection costs more than a whole session's commands. So when the node
//! ends one, the socket stays open for its next dial, and the harness is told where the bytes end.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io,
    mem::MaybeUninit,
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BytesMut};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::oneshot,
};

use super::{
    driver::Observer,
    loopback::{LONGEST_LINE, Loopback, MOST_IDLE},
};
use crate::{
    protocol::{Codec, Command, Frame, Port},
    text::quoted,
    transport::{BoxFuture, Dialler, Duplex, Stream},
};

/// Takes the node's dials.
#[derive(Clone)]
pub(super) struct OnwardDialler {
    pub(super) loopback: Arc<Loopback>,
    state: Arc<Mutex<Dials>>,
}

#[derive(Default)]
struct Dials {
    /// Those that the harness has yet to take, oldest first.
    dialled: VecDeque<Onward>,
    idle: Vec<SocketPair>,
}

struct SocketPair {
    node_end: TcpStream,
    harness_end: Arc<Mutex<Incoming>>,
}

struct Incoming {
    stream: TcpStream,
    /// It may run on into a later dial's bytes.
    heard: BytesMut,
}

impl OnwardDialler {
    pub(super) fn new(loopback: Arc<Loopback>) -> Self {
        Self { loopback, state: Arc::default() }
    }

    /// The oldest dial that has not been taken.
    pub(super) fn take(&self) -> Option<Onward> {
        self.state.lock().dialled.pop_front()
    }

    pub(super) fn expect_no_dial(&self) -> io::Result<()> {
        let stray = |port| io::Error::other(format!("the node dialled port {port} unasked"));
        self.take().map_or(Ok(()), |onward| Err(stray(onward.port)))
    }

    async fn socket_pair(&self) -> io::Result<SocketPair> {
        let idle = self.state.lock().idle.pop();
        if let Some(pair) = idle {
            return Ok(pair);
        }
        let (node_end, stream) = self.loopback.pair_for_node().await?;
        // This spares the node's end its minute in TIME_WAIT.
        stream.abort_on_close(true);
        let harness_end = Arc::new(Mutex::new(Incoming { stream, heard: BytesMut::new() }));
        Ok(SocketPair { node_end, harness_end })
    }
}

impl Dialler for OnwardDialler {
    fn dial(&self, port: Port, _: Vec<SocketAddr>) -> BoxFuture<io::Result<Stream>> {
        let dialler = self.clone();
        Box::pin(async move {
            let (pair, (ended, end)) = (dialler.socket_pair().await?, oneshot::channel());
            let incoming = pair.harness_end.clone();
            let onward = Onward { port, incoming, reported: 0, end, length: None };
            dialler.state.lock().dialled.push_back(onward);
            let open = Some((pair, ended));
            Ok(Box::new(Dialled { open, written: 0, dials: dialler.state }) as Stream)
        })
    }
}

/// The node's end of one dial. Its peer never answers, and closes as soon as the node does.
struct Dialled {
    /// With the way to tell the harness how many bytes were written.
    open: Option<(SocketPair, oneshot::Sender<usize>)>,
    written: usize,
    dials: Arc<Mutex<Dials>>,
}

impl Dialled {
    fn end(&mut self) {
        let Some((pair, ended)) = self.open.take() else { return };
        _ = ended.send(self.written);
        let idle = &mut self.dials.lock().idle;
        if idle.len() < MOST_IDLE {
            idle.push(pair);
        }
    }
}

impl Drop for Dialled {
    fn drop(&mut self) {
        self.end();
    }
}

impl Duplex for Dialled {}

impl AsyncRead for Dialled {
    /// Only the task that reads can end it, so there is nothing to wake that task for.
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        _: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.open.is_some() { Poll::Pending } else { Poll::Ready(Ok(())) }
    }
}

impl AsyncWrite for Dialled {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let (pair, _) = self.open.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        let count = ready!(Pin::new(&mut pair.node_end).poll_write(cx, bytes))?;
        self.written += count;
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.end();
        Poll::Ready(Ok(()))
    }
}

/// The harness as the neighbour that one dial has reached.
pub(super) struct Onward {
    port: Port,
    incoming: Arc<Mutex<Incoming>>,
    /// The bytes that have been taken off what was heard.
    reported: usize,
    end: oneshot::Receiver<usize>,
    /// All that the node has written, once it has ended the connection.
    length: Option<usize>,
}

impl Onward {
    /// Waits for more than the `known` bytes, and gives the number that are heard and not reported.
    /// It is `known` itself if the node has ended the connection there.
    fn poll_more(&mut self, cx: &mut Context<'_>, known: usize) -> Poll<io::Result<usize>> {
        let Incoming { stream, heard } = &mut *self.incoming.lock();
        loop {
            // The end is told before the socket carries anything else.
            if self.length.is_none()
                && let Poll::Ready(length) = Pin::new(&mut self.end).poll(cx)
            {
                self.length = Some(length.map_err(io::Error::other)?);
            }
            let left = self.length.map_or(usize::MAX, |length| length - self.reported);
            if heard.len() > known || left == known {
                return Poll::Ready(Ok(heard.len().min(left)));
            }
            let mut space = [MaybeUninit::uninit(); 32 * 1024];
            let mut space = ReadBuf::uninit(&mut space);
            ready!(Pin::new(&mut *stream).poll_read(cx, &mut space))?;
            if space.filled().is_empty() {
                return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
            }
            heard.extend_from_slice(space.filled());
        }
    }

    /// Reads until the node ends the connection, or more than `most` bytes are heard and not
    /// reported. Gives their number.
    pub(super) fn poll_rest(
        &mut self,
        cx: &mut Context<'_>,
        most: usize,
    ) -> Poll<io::Result<usize>> {
        let mut known = 0;
        loop {
            match ready!(self.poll_more(cx, known))? {
                length if length == known || length > most => return Poll::Ready(Ok(length)),
                length => known = length,
            }
        }
    }

    /// Whether the node has ended the connection after the last command that was reported.
    pub(super) async fn has_ended(&mut self) -> io::Result<bool> {
        Ok(poll_fn(|cx| self.poll_rest(cx, 0)).await? == 0)
    }

    /// Reads one whole command, and tells the observer its bytes.
    pub(super) async fn report_command(&mut self, observer: &mut impl Observer) -> io::Result<()> {
        let (mut codec, mut known, mut decoded) = (Codec::new(LONGEST_LINE), 0, 0);
        loop {
            let length = poll_fn(|cx| self.poll_more(cx, known)).await?;
            if length == known {
                return Err(io::Error::other(format!("port {} closed in mid-command", self.port)));
            }
            let heard = &mut self.incoming.lock().heard;
            let mut rest = &heard[decoded..length];
            while let Some(frame) = codec.next(&mut rest) {
                if !matches!(frame, Frame::Command(Command::Data) | Frame::Body { last: false, .. })
                {
                    let command = length - rest.len();
                    observer.sent_on(self.port, &heard[..command]);
                    heard.advance(command);
                    self.reported += command;
                    return Ok(());
                }
            }
            (known, decoded) = (length, length - rest.len());
        }
    }

    /// The node must send exactly `last`, and then end the connection.
    pub(super) async fn expect_end(mut self, last: &[u8]) -> io::Result<()> {
        let length = poll_fn(|cx| self.poll_rest(cx, last.len())).await?;
        let heard = self.incoming.lock().heard.split_to(length);
        if heard == last {
            return Ok(());
        }
        let (port, heard, last) = (self.port, quoted(&heard), quoted(last));
        Err(io::Error::other(format!("port {port} ended with {heard} where {last} was due")))
    }
}
