//! Buffers that exist only while they hold something.
//!
//! Reads go into one large buffer for each thread, lent out until the caller has parsed it. So an
//! idle connection owns no buffer, and a busy one still makes few system calls.

use std::{
    cell::Cell,
    mem,
    sync::atomic::{AtomicUsize, Ordering},
};

const LARGEST_READ: usize = 512 * 1024;
const SMALLEST_READ: usize = 8 * 1024;

/// A read may have to be kept until a slow peer takes it. So reads shrink, down to the smallest,
/// as more and more connections of this process keep one: they share this many bytes.
const READS_TO_KEEP: usize = 8 * 1024 * 1024;

/// Reads start on a cache line, which is quicker both to copy to and to scan.
const ALIGNMENT: usize = 64;

static KEPT_READS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static SHARED_BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Bytes that have arrived. Hand it back to the wire that gave it.
pub(crate) struct Input {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    shared: bool,
}

impl Input {
    /// The thread's buffer, with nothing in it.
    pub(super) fn borrow() -> Self {
        let mut buffer = SHARED_BUFFER.take();
        if buffer.is_empty() {
            buffer = vec![0; LARGEST_READ + ALIGNMENT];
        }
        let start = buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        Self { buffer, start, end: start, shared: true }
    }

    /// Where to read to.
    pub(super) fn space(&mut self) -> &mut [u8] {
        let share = READS_TO_KEEP / KEPT_READS.load(Ordering::Relaxed).max(1);
        &mut self.buffer[self.start..][..share.clamp(SMALLEST_READ, LARGEST_READ)]
    }

    pub(super) fn set_length(&mut self, length: usize) {
        self.end = self.start + length;
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    /// The last `left` bytes. They are copied, unless they fill most of a buffer of their own.
    pub(super) fn into_backlog(mut self, left: usize) -> Backlog {
        let start = self.end - left;
        let mut backlog = match self.shared || left <= self.buffer.len() / 2 {
            true => Backlog { buffer: self.buffer[start..self.end].into(), start: 0, kept: None },
            false => Backlog { buffer: mem::take(&mut self.buffer), start, kept: None },
        };
        backlog.count_as_kept();
        backlog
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
pub(super) struct Backlog {
    buffer: Vec<u8>,
    start: usize,
    kept: Option<KeptRead>,
}

impl Backlog {
    pub(super) fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    pub(super) fn advance(&mut self, count: usize) {
        self.start += count;
        if self.start == self.buffer.len() {
            *self = Self::default();
        }
    }

    pub(super) fn tail(&mut self) -> &mut Vec<u8> {
        if self.start > 0 && self.start >= self.buffer.len() / 2 {
            self.buffer.drain(..mem::take(&mut self.start));
        }
        &mut self.buffer
    }

    pub(super) fn count_as_kept(&mut self) {
        if self.kept.is_none() && self.buffer.len() >= SMALLEST_READ / 2 {
            KEPT_READS.fetch_add(1, Ordering::Relaxed);
            self.kept = Some(KeptRead);
        }
    }

    pub(super) fn into_input(self) -> Input {
        Input { start: self.start, end: self.buffer.len(), buffer: self.buffer, shared: false }
    }
}

/// One count in [`KEPT_READS`].
struct KeptRead;

impl Drop for KeptRead {
    fn drop(&mut self) {
        KEPT_READS.fetch_sub(1, Ordering::Relaxed);
    }
}
