//! One end of a seal, as its session and the task that carries it share it.

use std::{
    any::Any,
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{heap::keep_freed_buffers, path::Path};
use crate::{
    engine::{Course, Resumable, SealError, patience},
    network::Limits,
    protocol::{Mode, Name},
    transport::{BufferedStream, Duplex, Progress},
};

pub(crate) struct Seal {
    /// The node at the other end, whose name every path has proved.
    pub(crate) far: Name,
    state: Mutex<State>,
}

struct State {
    machine: Resumable,
    reader: Option<Waker>,
    writer: Option<Waker>,
    carrier: Option<Waker>,
    /// How long to wait for a new path.
    patience: Duration,
    /// At the first node: the way that its path takes, while it has one.
    course: Option<Arc<Course>>,
    /// At the last node: a path that the carrier has yet to take up.
    next_path: Option<Box<Path>>,
    /// The other end has restarted, so no path will come after the present one.
    is_orphan: bool,
}

fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}

impl State {
    fn wake_carrier_for_output(&mut self) {
        if self.machine.has_output() {
            wake(&mut self.carrier);
        }
    }

    fn wake_session(&mut self) {
        wake(&mut self.reader);
        wake(&mut self.writer);
    }
}

impl Seal {
    pub(crate) fn new(far: Name, machine: Resumable, patience: Duration) -> Arc<Self> {
        keep_freed_buffers();
        let state = State {
            machine,
            reader: None,
            writer: None,
            carrier: None,
            patience,
            course: None,
            next_path: None,
            is_orphan: false,
        };
        Arc::new(Self { far, state: Mutex::new(state) })
    }

    /// The seal that `stream` is the inside of.
    pub(crate) fn of(stream: &BufferedStream) -> Option<&Arc<Self>> {
        let stream: &dyn Any = stream.duplex();
        stream.downcast_ref::<SealedStream>().map(|stream| &stream.seal)
    }

    pub(crate) fn begin_session(&self, mode: Mode, limits: &Limits) {
        self.set_patience(patience(mode, limits.link_timeout, limits.resume_timeout));
        let mut state = self.state.lock();
        state.machine.on_session(mode);
        state.wake_carrier_for_output();
    }

    pub(crate) fn set_patience(&self, patience: Duration) {
        let mut state = self.state.lock();
        if state.patience != patience {
            state.patience = patience;
            wake(&mut state.carrier);
        }
    }

    /// How long to wait for a new path, or else why none will come.
    pub(crate) fn patience(&self) -> Result<Duration, SealError> {
        match &*self.state.lock() {
            State { is_orphan: true, .. } => Err(SealError::Restarted),
            State { patience: Duration::ZERO, .. } => Err(SealError::PathLost),
            State { patience, .. } => Ok(*patience),
        }
    }

    pub(crate) fn course(&self) -> Option<Arc<Course>> {
        self.state.lock().course.clone()
    }

    pub(crate) fn set_course(&self, course: Option<Arc<Course>>) {
        self.state.lock().course = course;
    }

    pub(super) fn offer_path(&self, path: Box<Path>) {
        let mut state = self.state.lock();
        state.next_path = Some(path);
        wake(&mut state.carrier);
    }

    pub(super) fn wake_carrier(&self) {
        wake(&mut self.state.lock().carrier);
    }

    pub(super) fn make_orphan(&self) {
        let mut state = self.state.lock();
        state.is_orphan = true;
        wake(&mut state.carrier);
    }

    /// Has the carrier's task woken by any change, and gives the path that has been offered.
    pub(crate) fn poll_offered_path(&self, cx: &Context<'_>) -> Option<Box<Path>> {
        let mut state = self.state.lock();
        state.carrier.get_or_insert_with(|| cx.waker().clone());
        state.next_path.take()
    }

    /// For the carrier, whose next exchange sends what comes of it.
    pub(crate) fn with_machine<T>(&self, act: impl FnOnce(&mut Resumable) -> T) -> T {
        act(&mut self.state.lock().machine)
    }

    /// Ends the stream for its session at once, unless it is over.
    pub(crate) fn abandon(&self, cut: SealError) {
        let mut state = self.state.lock();
        state.machine.abandon(cut);
        state.wake_session();
    }

    /// Takes one read off `path`.
    pub(crate) fn poll_receive(
        &self,
        cx: &mut Context<'_>,
        path: &mut Path,
    ) -> io::Result<Progress> {
        let received = path.poll_receive(cx, |plain| self.state.lock().machine.on_input(plain));
        if received.is_ready() {
            self.state.lock().wake_session();
        }
        Ok(Progress::made_if(received?.is_ready()))
    }

    /// Gives `path` one transmit. It is pending until the path has taken the one before.
    pub(crate) fn poll_transmit(
        &self,
        cx: &mut Context<'_>,
        path: &mut Path,
    ) -> Poll<io::Result<Progress>> {
        std::task::ready!(path.poll_flush(cx))?;
        let mut state = self.state.lock();
        let transmit = state.machine.transmit();
        if transmit.is_empty() {
            return Poll::Ready(Ok(Progress::Stalled));
        }
        wake(&mut state.writer);
        drop(state);
        path.send(transmit.parts())?;
        _ = path.poll_flush(cx)?;
        Poll::Ready(Ok(Progress::Made))
    }
}

/// The inside of a seal. A write that succeeds is as good as one that a kernel has taken.
pub(crate) struct SealedStream {
    seal: Arc<Seal>,
    aborts_on_close: AtomicBool,
}

impl SealedStream {
    pub(crate) fn buffered(seal: Arc<Seal>) -> BufferedStream {
        BufferedStream::new(Box::new(Self { seal, aborts_on_close: false.into() }))
    }
}

fn error(cut: SealError) -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionReset, cut)
}

impl Duplex for SealedStream {
    fn abort_on_close(&self, is_on: bool) {
        self.aborts_on_close.store(is_on, Relaxed);
    }

    fn is_aborted(&self) -> bool {
        self.seal.state.lock().machine.cut().is_some()
    }

    fn is_end_to_end(&self) -> bool {
        true
    }
}

impl Drop for SealedStream {
    fn drop(&mut self) {
        let mut state = self.seal.state.lock();
        state.machine.close(*self.aborts_on_close.get_mut());
        wake(&mut state.carrier);
    }
}

impl AsyncRead for SealedStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        space: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut state = self.seal.state.lock();
        let read = state.machine.read(space.remaining(), |bytes| space.put_slice(bytes));
        if read.map_err(error)?.is_none() {
            state.reader = Some(cx.waker().clone());
            return Poll::Pending;
        }
        state.wake_carrier_for_output();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for SealedStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let mut state = self.seal.state.lock();
        let count = state.machine.write(bytes).map_err(error)?;
        state.wake_carrier_for_output();
        if count == 0 && !bytes.is_empty() {
            state.writer = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Waits until the other end has read all, so that a session lasts as long as its bytes need it.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.seal.state.lock();
        if state.machine.finish().map_err(error)? {
            return Poll::Ready(Ok(()));
        }
        state.wake_carrier_for_output();
        state.writer = Some(cx.waker().clone());
        Poll::Pending
    }
}
