//! Buffers that exist only while they hold something.
//!
//! Reads go into one large buffer for each thread, lent out until the caller has parsed it. So an
//! idle connection owns no buffer, and a busy one still makes few system calls.

use std::{cell::Cell, mem, ops::Range};

use bytes::{Buf, BytesMut};

use super::read_budget::LARGEST_READ;

/// Reads start on a cache line, which is quicker both to copy to and to scan.
const ALIGNMENT: usize = 64;

thread_local! {
    static SHARED_BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Bytes that have arrived. Hand what is left of it back to the stream that gave it.
pub(crate) struct Input(Bytes);

enum Bytes {
    /// A range of the thread's buffer.
    Shared(Vec<u8>, Range<usize>),
    /// What was kept, and the size of its allocation.
    Kept(BytesMut, usize),
}

impl Input {
    /// The thread's buffer, with nothing in it.
    pub(super) fn borrow() -> Self {
        let mut buffer = SHARED_BUFFER.take();
        if buffer.is_empty() {
            buffer = vec![0; LARGEST_READ + ALIGNMENT];
        }
        let start = buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        Self(Bytes::Shared(buffer, start..start))
    }

    /// Where to read `size` bytes to.
    pub(super) fn space(&mut self, size: usize) -> &mut [u8] {
        let Bytes::Shared(buffer, range) = &mut self.0 else { return &mut [] };
        &mut buffer[range.start..][..size.min(LARGEST_READ)]
    }

    pub(super) fn set_length(&mut self, length: usize) {
        if let Bytes::Shared(_, range) = &mut self.0 {
            range.end = range.start + length;
        }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        match &self.0 {
            Bytes::Shared(buffer, range) => &buffer[range.clone()],
            Bytes::Kept(buffer, _) => buffer,
        }
    }

    /// Drops the bytes that `parse` takes off the front.
    #[inline]
    pub(crate) fn parse<T>(&mut self, parse: impl FnOnce(&mut &[u8]) -> T) -> T {
        let mut rest = self.bytes();
        let parsed = parse(&mut rest);
        let used = self.bytes().len() - rest.len();
        match &mut self.0 {
            Bytes::Shared(_, range) => range.start += used,
            Bytes::Kept(buffer, _) => buffer.advance(used),
        }
        parsed
    }

    /// Gives `take` the bytes that `select` takes off the front, and drops them.
    #[inline]
    pub(super) fn take_front<T>(
        &mut self,
        select: impl FnOnce(&mut &[u8]),
        take: impl FnOnce(&[u8]) -> T,
    ) -> T {
        self.parse(|rest| {
            let all = *rest;
            select(rest);
            take(&all[..all.len() - rest.len()])
        })
    }

    /// The bytes are copied, unless they fill most of a buffer of their own.
    pub(super) fn into_backlog(mut self) -> Backlog {
        let buffer = match &mut self.0 {
            Bytes::Kept(buffer, size) if buffer.len() > *size / 2 => mem::take(buffer),
            _ => self.bytes().into(),
        };
        let size = match self.0 {
            Bytes::Kept(ref left, size) if left.is_empty() => size,
            _ => buffer.len(),
        };
        Backlog(Some(Box::new(Kept { buffer, size })))
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        if let Bytes::Shared(buffer, _) = &mut self.0 {
            SHARED_BUFFER.set(mem::take(buffer));
        }
    }
}

/// Input that waits to be parsed. Most streams have none, so that costs one word.
#[derive(Default)]
pub(super) struct Backlog(Option<Box<Kept>>);

#[derive(Default)]
struct Kept {
    buffer: BytesMut,
    /// The most that `buffer` is known to have held.
    size: usize,
}

impl Backlog {
    pub(super) fn bytes(&self) -> &[u8] {
        self.0.as_ref().map_or(&[], |kept| &kept.buffer)
    }

    pub(super) fn extend(&mut self, bytes: &[u8]) {
        self.0.get_or_insert_default().buffer.extend_from_slice(bytes);
    }

    pub(super) fn into_input(self) -> Input {
        let Kept { buffer, size } = self.0.map(|kept| *kept).unwrap_or_default();
        let size = size.max(buffer.len());
        Input(Bytes::Kept(buffer, size))
    }
}
