//! Escaping, and finding where a body ends.
//!
//! The codec never cuts a body inside an escape, so nothing here keeps state between chunks.

use std::sync::LazyLock;

use memchr::{memchr, memchr_iter, memchr2_iter, memmem::Finder};

static DOT_LF: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(b".\n"));

/// Where a body stops in the bytes at hand.
pub(super) enum Extent {
    /// The body is `..dot`, and its terminator `dot..end`.
    Ends { dot: usize, end: usize },
    /// `..certain` is body whatever comes next; the rest may start an escape or the terminator.
    Continues { certain: usize },
}

/// Looks for the terminator in `input`, which does not start inside an escape.
#[inline]
pub(super) fn extent(input: &[u8], crlf: bool) -> Extent {
    let ends = if crlf { find_either_end(input) } else { find_lf_end(input) };
    ends.unwrap_or_else(|| {
        let undecided = match input {
            [before @ .., b'.'] if !escapes_next(before) => 1,
            [before @ .., b'.', b'\r'] if crlf && !escapes_next(before) => 2,
            _ => usize::from(escapes_next(input)),
        };
        Extent::Continues { certain: input.len() - undecided }
    })
}

#[inline]
fn find_lf_end(input: &[u8]) -> Option<Extent> {
    let mut from = 0;
    loop {
        let dot = from + DOT_LF.find(&input[from..])?;
        from = dot + 2;
        if !escapes_next(&input[..dot]) {
            return Some(Extent::Ends { dot, end: from });
        }
    }
}

fn find_either_end(input: &[u8]) -> Option<Extent> {
    memchr_iter(b'\n', input).find_map(|lf| match &input[..lf] {
        [body @ .., b'.'] | [body @ .., b'.', b'\r'] if !escapes_next(body) => {
            Some(Extent::Ends { dot: body.len(), end: lf + 1 })
        }
        _ => None,
    })
}

/// Each run of backslashes is counted at most twice, so a scan stays linear.
#[inline]
fn escapes_next(before: &[u8]) -> bool {
    before.iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1
}

/// Appends `plain` to `wire` with every dot and backslash escaped.
pub(crate) fn escape(plain: &[u8], wire: &mut Vec<u8>) {
    let mut from = 0;
    for at in memchr2_iter(b'.', b'\\', plain) {
        wire.extend_from_slice(&plain[from..at]);
        wire.push(b'\\');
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

/// How many bytes [`unescape`] makes of `chunk`.
pub(crate) fn unescaped_len(chunk: &[u8]) -> usize {
    chunk.len() - escapes(chunk).count()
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
