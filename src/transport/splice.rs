//! Moving bytes from socket to socket inside the kernel.
//!
//! A relay must read a body to find its end, but it need not write its own copy back. In bulk it
//! peeks, and then has the kernel pass the same pages on. That saves one copy of two. A tunnel need
//! not read at all.

use std::{
    cell::Cell,
    io,
    os::fd::{AsFd, OwnedFd},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    task::{Context, Poll, ready},
};

use tokio::{io::Interest, net::TcpStream};

const PIPE_SIZE: usize = 1024 * 1024;

/// Linux gives a user 64 MiB of pipes, and only tiny ones after that.
const MOST_IN_USE: usize = 32;

static IN_USE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// An empty pipe's two ends.
    static IDLE: Cell<Option<(OwnedFd, OwnedFd)>> = const { Cell::new(None) };
}

/// A pipe that is in use. One that is dropped with bytes in it is closed, so that no other
/// connection can get them.
pub(super) struct Pipe {
    /// For reading, and for writing. `None` only while it is dropped.
    ends: Option<(OwnedFd, OwnedFd)>,
    length: usize,
}

impl Pipe {
    fn borrow() -> Option<Self> {
        let ends =
            (IN_USE.load(Relaxed) < MOST_IN_USE).then(|| IDLE.take().or_else(system::pipe))??;
        IN_USE.fetch_add(1, Relaxed);
        Some(Self { ends: Some(ends), length: 0 })
    }

    /// Takes what has arrived at `source`. `None` if there is nothing, or no pipe to be had.
    pub(super) fn filled_from(source: &TcpStream) -> io::Result<Option<Self>> {
        let Some(mut pipe) = Self::borrow() else { return Ok(None) };
        match pipe.fill(source, PIPE_SIZE) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ => Ok((pipe.length > 0).then_some(pipe)),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.length
    }

    pub(super) fn poll_empty_into(
        &mut self,
        cx: &mut Context<'_>,
        target: &TcpStream,
    ) -> Poll<io::Result<usize>> {
        loop {
            ready!(target.poll_write_ready(cx))?;
            match target.try_io(Interest::WRITABLE, || self.empty_into(target)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return Poll::Ready(outcome),
            }
        }
    }

    fn fill(&mut self, source: &TcpStream, most: usize) -> io::Result<usize> {
        let (_, inlet) = self.ends.as_ref().ok_or(io::ErrorKind::BrokenPipe)?;
        system::splice(source, inlet, most).inspect(|count| self.length += count)
    }

    fn empty_into(&mut self, target: &TcpStream) -> io::Result<usize> {
        let (outlet, _) = self.ends.as_ref().ok_or(io::ErrorKind::BrokenPipe)?;
        system::splice(outlet, target, self.length).inspect(|count| self.length -= count)
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        IN_USE.fetch_sub(1, Relaxed);
        if self.length == 0 {
            IDLE.set(self.ends.take());
        }
    }
}

#[derive(Default)]
pub(super) struct Moved {
    /// Bytes that have left the source.
    pub(super) taken: usize,
    /// Those of them that the target took. The rest are gone, and must come from the caller's copy.
    pub(super) written: usize,
}

/// Moves what it can of the next `length` bytes, and never waits. An error just stops it, and
/// shows again when the caller reads or writes the usual way.
pub(super) fn splice(source: &TcpStream, target: &TcpStream, length: usize) -> Moved {
    let mut moved = Moved::default();
    let Some(mut pipe) = Pipe::borrow() else { return moved };
    while moved.taken < length
        && pipe.len() == 0
        && let Ok(count @ 1..) = pipe.fill(source, length - moved.taken)
    {
        moved.taken += count;
        moved.written += pipe.empty_into(target).unwrap_or(0);
    }
    moved
}

#[cfg(target_os = "linux")]
mod system {
    use rustix::pipe::{self, PipeFlags, SpliceFlags};

    use super::{AsFd, OwnedFd, PIPE_SIZE, io};

    pub(super) fn pipe() -> Option<(OwnedFd, OwnedFd)> {
        let pipe = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        // A smaller one only takes more rounds.
        _ = pipe::fcntl_setpipe_size(&pipe.0, PIPE_SIZE);
        Some(pipe)
    }

    pub(super) fn splice(from: impl AsFd, to: impl AsFd, most: usize) -> io::Result<usize> {
        Ok(pipe::splice(from, None, to, None, most, SpliceFlags::NONBLOCK)?)
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::{AsFd, OwnedFd, io};

    pub(super) fn pipe() -> Option<(OwnedFd, OwnedFd)> {
        None
    }

    pub(super) fn splice(_: impl AsFd, _: impl AsFd, _: usize) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
