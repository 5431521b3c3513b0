//! Moving bytes from socket to socket inside the kernel.
//!
//! A relay must read a body to find its end, but it need not write its own copy back. In bulk it
//! peeks, and then has the kernel pass the same pages on. That saves one copy of two.

use tokio::net::TcpStream;

#[derive(Default)]
pub(super) struct Moved {
    /// Bytes that have left the source.
    pub(super) taken: usize,
    /// Those of them that the target took. The rest are gone, and must come from the caller's copy.
    pub(super) written: usize,
}

/// Moves what it can of the next `length` bytes, and never waits. An error just stops it, and
/// shows again when the caller reads or writes the usual way.
#[cfg(target_os = "linux")]
pub(super) fn splice(source: &TcpStream, target: &TcpStream, length: usize) -> Moved {
    use std::{cell::Cell, os::fd::OwnedFd};

    use rustix::pipe::{self, PipeFlags, SpliceFlags};

    const PIPE_SIZE: usize = 1024 * 1024;
    thread_local! {
        /// Always empty between calls.
        static PIPE: Cell<Option<(OwnedFd, OwnedFd)>> = const { Cell::new(None) };
    }
    let new_pipe = || {
        let pipe = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        // A smaller one only takes more rounds.
        _ = pipe::fcntl_setpipe_size(&pipe.0, PIPE_SIZE);
        Some(pipe)
    };

    let mut moved = Moved::default();
    let Some((outlet, inlet)) = PIPE.take().or_else(new_pipe) else { return moved };
    while moved.taken < length
        && let Ok(count @ 1..) =
            pipe::splice(source, None, &inlet, None, length - moved.taken, SpliceFlags::NONBLOCK)
    {
        moved.taken += count;
        moved.written +=
            pipe::splice(&outlet, None, target, None, count, SpliceFlags::NONBLOCK).unwrap_or(0);
        if moved.written < moved.taken {
            // The pipe goes with what is left in it, so that no other connection can get that.
            return moved;
        }
    }
    PIPE.set(Some((outlet, inlet)));
    moved
}

#[cfg(not(target_os = "linux"))]
pub(super) fn splice(_: &TcpStream, _: &TcpStream, _: usize) -> Moved {
    Moved::default()
}
