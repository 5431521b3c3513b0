//! Splits a line at its blanks, 64 bytes at a time, since the formats pad their columns.

use fearless_simd::{dispatch, prelude::*, u8x64};

use crate::protocol::SIMD_LEVEL;

const BLOCK: usize = 64;

/// Gives `on_field` each field of the first line of `text`, and returns the text after that line.
#[inline]
pub(super) fn split_line<'a>(text: &'a [u8], on_field: impl FnMut(&'a [u8])) -> &'a [u8] {
    dispatch!(*SIMD_LEVEL, simd => split_line_with(simd, text, on_field))
}

#[inline(always)]
fn split_line_with<'a, S: Simd>(
    simd: S,
    text: &'a [u8],
    mut on_field: impl FnMut(&'a [u8]),
) -> &'a [u8] {
    // `start` is that of the field which is being read.
    let (mut offset, mut start) = (0, None);
    loop {
        let (rest, mut padded) = (&text[offset..], [b'\n'; BLOCK]);
        let block = rest.first_chunk().unwrap_or_else(|| {
            padded[..rest.len()].copy_from_slice(rest);
            &padded
        });
        let bytes = u8x64::load_array_ref(simd, block);
        let line_ends = bytes.simd_eq(b'\n').to_bitmask();
        let blanks =
            bytes.simd_eq(b' ') | bytes.simd_eq(b'\t') | bytes.simd_eq(b'\r') | bytes.simd_eq(0x0c);
        let in_fields = !blanks.to_bitmask() & !line_ends & line_ends.wrapping_sub(1);
        let mut edges = in_fields ^ (in_fields << 1 | u64::from(start.is_some()));
        while edges != 0 {
            let at = offset + edges.trailing_zeros() as usize;
            match start.take() {
                Some(start) => on_field(&text[start..at]),
                None => start = Some(at),
            }
            edges &= edges - 1;
        }
        if line_ends != 0 {
            return rest.get(line_ends.trailing_zeros() as usize + 1..).unwrap_or_default();
        }
        offset += BLOCK;
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::split_line;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn masks_agree_with_splitting_byte_by_byte(runs in vec((select(&b"ab\x0b\xa0   \t\r\x0c\n"[..]), 1..40_usize), 0..20)) {
            let text: Vec<_> = runs.into_iter().flat_map(|(byte, length)| vec![byte; length]).collect();
            let mut lines = text.splitn(2, |&byte| byte == b'\n');
            let words = lines.next().unwrap().split(u8::is_ascii_whitespace);
            let mut fields = Vec::new();
            prop_assert_eq!(split_line(&text, |field| fields.push(field)), lines.next().unwrap_or_default());
            prop_assert_eq!(fields, words.filter(|word| !word.is_empty()).collect::<Vec<_>>());
        }
    }
}
