//! Escaping, and finding where a body ends.
//!
//! The codec never cuts a body inside an escape, so nothing here keeps state between chunks.

use bytes::{BufMut, BytesMut};
use memchr::{memchr, memchr_iter, memchr2_iter};

use super::scan::{Scan, scan};

/// How much of the bytes at hand is body.
pub(super) struct Extent {
    /// These are body whatever comes next.
    pub(super) length: usize,
    /// The length of the terminator after them. With none, what is left may yet start one.
    pub(super) terminator: usize,
    pub(super) escapes: usize,
}

/// Looks for the terminator in `input`, which does not start inside an escape.
#[inline]
pub(super) fn extent(input: &[u8], crlf: bool) -> Extent {
    let Scan { dot, escapes } = if crlf { scan_for_either_end(input) } else { scan(input) };
    match dot {
        Some(length) => {
            Extent { length, terminator: 2 + usize::from(input[length + 1] == b'\r'), escapes }
        }
        None => Extent { length: input.len() - undecided(input, crlf), terminator: 0, escapes },
    }
}

/// The bytes at the end of `input` that may start an escape or the terminator.
fn undecided(input: &[u8], crlf: bool) -> usize {
    match input {
        [before @ .., b'.'] if !escapes_next(before) => 1,
        [before @ .., b'.', b'\r'] if crlf && !escapes_next(before) => 2,
        _ => usize::from(escapes_next(input)),
    }
}

fn scan_for_either_end(input: &[u8]) -> Scan {
    let dot = memchr_iter(b'\n', input).find_map(|lf| match &input[..lf] {
        [body @ .., b'.'] | [body @ .., b'.', b'\r'] if !escapes_next(body) => Some(body.len()),
        _ => None,
    });
    Scan { dot, escapes: scan(&input[..dot.unwrap_or(input.len())]).escapes }
}

/// Each run of backslashes is counted at most twice, so a scan stays linear.
#[inline]
fn escapes_next(before: &[u8]) -> bool {
    // An even number of backslashes changes nothing, and whole blocks are quicker to pass.
    let blocks =
        before.as_rchunks().1.iter().rev().take_while(|&&block| block == [b'\\'; 32]).count();
    before[..before.len() - 32 * blocks].iter().rev().take_while(|&&byte| byte == b'\\').count() % 2
        == 1
}

/// Appends `plain` to `wire` with every dot and backslash escaped.
pub(crate) fn escape(plain: &[u8], wire: &mut BytesMut) {
    // Enough for random bytes, so that it seldom has to grow and be copied.
    wire.reserve(plain.len() + plain.len() / 64);
    let mut from = 0;
    for at in memchr2_iter(b'.', b'\\', plain) {
        wire.extend_from_slice(&plain[from..at]);
        wire.put_u8(b'\\');
        from = at;
    }
    wire.extend_from_slice(&plain[from..]);
}

/// Appends what an application gets for `chunk` to `plain`.
pub(crate) fn unescape(chunk: &[u8], plain: &mut Vec<u8>) {
    let mut from = 0;
    for at in escapes(chunk) {
        plain.extend_from_slice(&chunk[from..at]);
        from = at + 1;
    }
    plain.extend_from_slice(&chunk[from..]);
}

/// The positions of the backslashes that escape something.
fn escapes(chunk: &[u8]) -> impl Iterator<Item = usize> {
    let mut from = 0;
    std::iter::from_fn(move || {
        loop {
            let at = from + memchr(b'\\', chunk.get(from..)?)?;
            from = at + 2;
            if matches!(chunk.get(at + 1), Some(b'.' | b'\\')) {
                return Some(at);
            }
        }
    })
}
