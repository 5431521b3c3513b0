//! Telling the formats apart, also in a broken file, whose error must come from the right reader.

use memchr::memmem;

use super::scenario;
use crate::text::Source;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub(crate) enum Format {
    /// A routing table, then commands under `#port` headers
    Outernet,
    /// X.400 routing tables, then messages
    Mta,
    /// An IPv4 routing table, then addresses
    Portal,
}

impl Format {
    pub(super) fn has_headers(source: &Source) -> bool {
        memmem::find(source.bytes(), b"\n#").is_some()
    }

    pub(super) fn without_headers(source: &Source) -> Self {
        const SAMPLE: usize = 64;
        let text = source.bytes();

        let is_number = |word: &[u8]| word.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'.'));
        let numbers = words(text).take(SAMPLE).filter(|word| is_number(word)).count();
        if numbers * 4 > words(text).take(SAMPLE).count() * 3 {
            return Self::Portal;
        }
        let has_address = text.split(|&byte| byte == b'\n').any(|line| words(line).count() > 3);
        if has_address || scenario::starts(source) { Self::Mta } else { Self::Outernet }
    }
}

fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}
