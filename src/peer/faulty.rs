//! A stream under its link's [`LinkFault`], whatever that is at the moment.
//!
//! A task stands between the node and the real stream, as a network would. Only the connections of
//! a link with a fault have one.

use std::{
    future::pending,
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use parking_lot::Mutex;
use socket2::{SockRef, Socket};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf, split},
    sync::{Notify, mpsc, oneshot},
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    network::LinkFault,
    transport::{BufferedStream, Duplex, MemoryStream, Stream},
};

const PIECE: usize = 16 * 1024;
/// The pieces that can be in flight in one direction of one connection.
const MOST_IN_FLIGHT: usize = 256;
/// How long the bytes of a stream that the node has dropped may take, beyond their delay.
const LINGER: Duration = Duration::from_secs(30);

/// The payload of one packet, and Linux's shortest wait before it sends one again.
const PACKET: usize = 1460;
const LEAST_STALL: Duration = Duration::from_millis(200);

/// The present fault of one link, which a reload sets.
#[derive(Default)]
pub(crate) struct FaultSwitch {
    fault: Mutex<Option<LinkFault>>,
    changed: Notify,
    /// For each direction: when the link has carried all that it was given.
    busy_until: Mutex<[Option<Instant>; 2]>,
}

impl FaultSwitch {
    pub(crate) fn get(&self) -> Option<LinkFault> {
        *self.fault.lock()
    }

    pub(crate) fn set(&self, fault: Option<LinkFault>) {
        *self.fault.lock() = fault;
        *self.busy_until.lock() = [None; 2];
        self.changed.notify_waiters();
    }

    /// Puts `stream` under the link's fault from here on, if that has one.
    pub(crate) fn apply(self: &Arc<Self>, stream: &mut BufferedStream) {
        if !stream.duplex().is_faulty() && self.get().is_some() {
            stream.wrap(|real| Box::new(Faulty::new(real, self.clone())));
        }
    }

    fn now(&self) -> LinkFault {
        self.get().unwrap_or_default()
    }

    /// Waits as TCP would, if a packet of so many bytes is lost.
    async fn stall_if_lost(&self, length: usize) {
        let (loss, start) = (self.now().loss, Instant::now());
        if loss > 0 && (0..length.div_ceil(PACKET)).any(|_| fastrand::u32(..1_000_000) < loss) {
            let end = |fault: LinkFault| {
                if fault.loss > 0 { start + LEAST_STALL + 2 * fault.delay } else { start }
            };
            self.wait(|fault| Some(end(fault))).await;
        }
    }

    /// Waits for the time that `due` gives, and asks again whenever the fault changes.
    async fn wait(&self, mut due: impl FnMut(LinkFault) -> Option<Instant>) {
        loop {
            let changed = self.changed.notified();
            match due(self.now()) {
                Some(time) if time <= Instant::now() => return,
                Some(time) => tokio::select! {
                    biased;
                    () = changed => {}
                    () = sleep_until(time) => return,
                },
                None => changed.await,
            }
        }
    }

    async fn until(&self, holds: impl Fn(LinkFault) -> bool) {
        self.wait(|fault| holds(fault).then(Instant::now)).await;
    }

    /// What a dial meets before it reaches the peer.
    pub(crate) async fn pass_dial(&self) -> io::Result<()> {
        self.until(|fault| !fault.is_silent).await;
        match self.now().is_cut {
            true => {
                Err(io::Error::new(io::ErrorKind::ConnectionRefused, "the link is cut by a fault"))
            }
            false => Ok(()),
        }
    }

    /// Waits until the link's rate has let `length` more bytes through.
    async fn take_turn(&self, direction: usize, length: usize) {
        self.wait(|fault| {
            let Some(rate) = fault.rate else { return Some(Instant::now()) };
            // Timers are coarse, so a link may make up for the moment that it has just stood idle.
            let (busy_until, earliest) =
                (&mut self.busy_until.lock()[direction], Instant::now() - Duration::from_millis(5));
            let start = busy_until.map_or(earliest, |time| time.max(earliest));
            Some(*busy_until.insert(start + Duration::from_secs_f64(length as f64 / rate as f64)))
        })
        .await;
    }
}

/// The node's end.
struct Faulty {
    near: MemoryStream,
    line: Arc<Line>,
    /// Ends when all that was written has reached the real stream.
    drained: Option<oneshot::Receiver<()>>,
    _on_drop: DropGuard,
}

/// What both ends of the task know.
struct Line {
    switch: Arc<FaultSwitch>,
    /// The real stream's, for setting how it closes.
    socket: Mutex<Option<Socket>>,
    carried: AtomicU64,
}

impl Faulty {
    fn new(real: Stream, switch: Arc<FaultSwitch>) -> Self {
        let socket = real.socket().and_then(|socket| SockRef::from(socket).try_clone().ok()).into();
        let line = Arc::new(Line { switch, socket, carried: 0.into() });
        let (near, far) = MemoryStream::pair(4 * PIECE);
        let (on_drained, drained) = oneshot::channel();
        let dropped = CancellationToken::new();
        tokio::spawn(line.clone().run(real, far, on_drained, dropped.clone()));
        Self { near, line, drained: Some(drained), _on_drop: dropped.drop_guard() }
    }
}

impl Line {
    async fn run(
        self: Arc<Self>,
        mut real: Stream,
        mut far: MemoryStream,
        on_drained: oneshot::Sender<()>,
        dropped: CancellationToken,
    ) {
        let mut on_drained = Some(on_drained);
        let (mut from_real, mut to_real) = split(&mut real);
        let (mut from_node, mut to_node) = split(&mut far);
        let outward = async {
            self.carry(0, &mut from_node, &mut to_real).await?;
            if !dropped.is_cancelled() {
                to_real.shutdown().await?;
            }
            on_drained = None;
            dropped.cancelled().await;
            io::Result::Ok(())
        };
        let inward = async {
            match self.carry(1, &mut from_real, &mut to_node).await {
                Ok(()) => _ = to_node.shutdown().await,
                Err(error) if !dropped.is_cancelled() => return Err(error),
                Err(_nobody_reads) => {}
            }
            pending().await
        };
        let given_up = async {
            dropped.cancelled().await;
            let LinkFault { delay, jitter, .. } = self.switch.now();
            tokio::select! {
                () = sleep(LINGER + delay + jitter) => {}
                () = self.switch.until(|fault| fault.is_silent) => {}
            }
        };
        let is_clean = tokio::select! {
            biased;
            () = self.switch.until(|fault| fault.is_cut) => false,
            ended = outward => ended.is_ok(),
            ended = inward => io::Result::<()>::is_ok(&ended),
            () = given_up => false,
        };
        if !is_clean {
            real.abort_on_close(true);
            far.abort_on_close(true);
        }
        // A shutdown that waits must find the abort when it wakes.
        drop(far);
        drop(on_drained);
        self.socket.lock().take();
    }

    /// Carries one direction to its end. A failure of the source takes as long as its bytes would.
    async fn carry(
        &self,
        direction: usize,
        source: &mut (impl AsyncRead + Unpin),
        target: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<()> {
        let (sender, mut in_flight) = mpsc::channel(MOST_IN_FLIGHT);
        let sending = async {
            loop {
                // A slow link gets small pieces, so that its connections take turns.
                let most = self
                    .switch
                    .now()
                    .rate
                    .map_or(PIECE, |rate| (rate / 100).clamp(1, PIECE as u64) as usize);
                let mut piece = Vec::with_capacity(most);
                let read = source.read_buf(&mut piece).await;
                self.switch.take_turn(direction, piece.len()).await;
                piece.shrink_to_fit();
                let is_last = piece.is_empty();
                _ = sender.send((Instant::now(), read.map(|_| piece))).await;
                if is_last {
                    return pending().await;
                }
            }
        };
        let arriving = async {
            while let Some((sent, piece)) = in_flight.recv().await {
                let luck = 2.0 * fastrand::f64();
                let delay = |fault: LinkFault| {
                    (fault.delay + fault.jitter.mul_f64(luck)).saturating_sub(fault.jitter)
                };
                // TCP sends again what a network has swallowed, so silence holds bytes and loses none.
                self.switch.wait(|fault| (!fault.is_silent).then(|| sent + delay(fault))).await;
                let piece: Vec<u8> = piece?;
                self.switch.stall_if_lost(piece.len()).await;
                let before = self.carried.fetch_add(piece.len() as u64, Relaxed);
                let room = self
                    .switch
                    .now()
                    .break_after
                    .map_or(u64::MAX, |most| most.saturating_sub(before));
                target.write_all(&piece[..room.min(piece.len() as u64) as usize]).await?;
                target.flush().await?;
                match piece.len() as u64 {
                    0 => break,
                    length if length >= room => return Err(io::ErrorKind::ConnectionReset.into()),
                    _ => {}
                }
            }
            Ok(())
        };
        tokio::select! {
            biased;
            ended = arriving => ended,
            never = sending => never,
        }
    }
}

impl Duplex for Faulty {
    fn beneath(&self) -> Option<&dyn Duplex> {
        Some(&self.near)
    }

    fn is_faulty(&self) -> bool {
        true
    }

    fn abort_on_close(&self, is_on: bool) {
        self.near.abort_on_close(is_on);
        // The task does not outlive the process, so the socket must know too.
        if let Some(socket) = &*self.line.socket.lock() {
            _ = socket.set_linger(is_on.then_some(Duration::ZERO));
        }
    }
}

impl AsyncRead for Faulty {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.near).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Faulty {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.near).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.near).poll_shutdown(cx))?;
        // No kernel holds these bytes, so a process that is stopping must wait for them.
        if let Some(drained) = &mut self.drained {
            _ = ready!(Pin::new(drained).poll(cx));
            self.drained = None;
        }
        // This tells of an abort meanwhile.
        Pin::new(&mut self.near).poll_shutdown(cx)
    }
}
