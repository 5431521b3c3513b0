//! Finds a body's end and counts its escapes in one pass, 64 bytes at a time.
//!
//! Each kind of byte becomes a mask with one bit for each position, and the rest is arithmetic. So
//! a body of backslashes or dots goes as fast as any other.

use std::sync::LazyLock;

use fearless_simd::{Level, dispatch, prelude::*, u8x64};

use super::codec::{BODY_END, DATA_LINE};

const BLOCK: usize = 64;
const ODD_BITS: u64 = 0xAAAA_AAAA_AAAA_AAAA;

/// The best vector instructions that this processor has.
pub(crate) static SIMD_LEVEL: LazyLock<Level> = LazyLock::new(Level::new);

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Scan {
    /// The position of the first unescaped dot before an LF.
    pub(super) dot: Option<usize>,
    /// Each `\.` and `\\` before that.
    pub(super) escapes: usize,
}

/// `input` does not start inside an escape.
#[inline]
pub(super) fn scan(input: &[u8]) -> Scan {
    dispatch!(*SIMD_LEVEL, simd => scan_with(simd, input))
}

/// Tells `on_end` where whole `DATA` commands at the front of `input` end, and gives the last such
/// offset. It stops at a body of over `longest` bytes with its escapes, and near the end of `input`.
#[inline]
pub(super) fn short_messages(input: &[u8], longest: usize, on_end: impl FnMut(usize)) -> usize {
    dispatch!(*SIMD_LEVEL, simd => short_messages_with(simd, input, longest, on_end))
}

// Inlined, these take on the instruction set that `dispatch!` has found.
#[inline(always)]
fn scan_with<S: Simd>(simd: S, input: &[u8]) -> Scan {
    let (blocks, rest) = input.as_chunks::<BLOCK>();
    let (mut scanner, mut escapes) = (Scanner { input, position: 0, in_escape: 0 }, 0);
    let mut last = 'ended: {
        for block in blocks {
            match scanner.step(simd, block) {
                marks @ Marks { ends: 1.., .. } => break 'ended marks,
                marks => escapes += marks.escapes.count_ones() as usize,
            }
        }
        let mut padded = [0; BLOCK];
        padded[..rest.len()].copy_from_slice(rest);
        scanner.step(simd, &padded)
    };
    last.escapes &= last.ends.wrapping_sub(1) & !last.ends;
    let dot = (last.ends != 0).then_some(last.start + last.ends.trailing_zeros() as usize);
    Scan { dot, escapes: escapes + last.escapes.count_ones() as usize }
}

/// A `DATA` line has no dot and no backslash, so one scan can run on from body to body.
#[inline(always)]
fn short_messages_with<S: Simd>(
    simd: S,
    input: &[u8],
    longest: usize,
    mut on_end: impl FnMut(usize),
) -> usize {
    let (mut scanner, mut end) = (Scanner { input, position: 0, in_escape: 0 }, 0);
    for block in input.as_chunks::<BLOCK>().0 {
        let Marks { start, mut ends, .. } = scanner.step(simd, block);
        while ends != 0 {
            let dot = start + ends.trailing_zeros() as usize;
            if dot > end + DATA_LINE.len() + longest || !input[end..].starts_with(DATA_LINE) {
                return end;
            }
            end = dot + BODY_END.len();
            on_end(end);
            ends &= ends - 1;
        }
        if start > end + longest {
            break;
        }
    }
    end
}

struct Scanner<'a> {
    input: &'a [u8],
    position: usize,
    /// 1 if the last block ended in a backslash that escapes the next byte.
    in_escape: u64,
}

/// What is in the block at `start`.
struct Marks {
    start: usize,
    /// Unescaped dots before an LF.
    ends: u64,
    /// Escaped dots and backslashes.
    escapes: u64,
}

impl Scanner<'_> {
    #[inline(always)]
    fn step<S: Simd>(&mut self, simd: S, block: &[u8; BLOCK]) -> Marks {
        let bytes = u8x64::load_array_ref(simd, block);
        let backslashes = bytes.simd_eq(b'\\').to_bitmask();
        let dots = bytes.simd_eq(b'.').to_bitmask();
        let escaped = self.escaped(backslashes);
        let start = self.position;
        self.position += BLOCK;

        // A sender that escapes every dot has no bare one but the last.
        let mut ends = dots & !escaped;
        if ends != 0 {
            let starts_next_block = self.input.get(self.position) == Some(&b'\n');
            ends &= bytes.simd_eq(b'\n').to_bitmask() >> 1 | u64::from(starts_next_block) << 63;
        }
        Marks { start, ends, escapes: escaped & (backslashes | dots) }
    }

    /// The bytes that follow an odd number of backslashes, by the method that simdjson describes.
    #[inline(always)]
    fn escaped(&mut self, backslashes: u64) -> u64 {
        let runs = backslashes & !self.in_escape;
        // A borrow passes along each run. It marks the first, third, fifth... backslash, and the
        // byte after a run of odd length.
        let alternating = (runs << 1 | ODD_BITS).wrapping_sub(runs) ^ ODD_BITS;
        let escaped = alternating ^ (backslashes | self.in_escape);
        self.in_escape = (alternating & backslashes) >> 63;
        escaped
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::{Scan, scan};
    use crate::testing::seeded;

    fn byte_by_byte(input: &[u8]) -> Scan {
        let (mut at, mut escapes) = (0, 0);
        loop {
            match input[at..] {
                [] => return Scan { dot: None, escapes },
                [b'.', b'\n', ..] => return Scan { dot: Some(at), escapes },
                [b'\\', b'.' | b'\\', ..] => (at, escapes) = (at + 2, escapes + 1),
                _ => at += 1,
            }
        }
    }

    proptest! {
        #![proptest_config(seeded(3000))]

        #[test]
        fn masks_agree_with_reading_byte_by_byte(runs in vec((select(&b"\\\\\\.\nx"[..]), prop_oneof![8 => 1..4_usize, 1 => 1..140_usize]), 0..80)) {
            let input: Vec<_> = runs.into_iter().flat_map(|(byte, length)| vec![byte; length]).collect();
            prop_assert_eq!(scan(&input), byte_by_byte(&input));
        }
    }
}
