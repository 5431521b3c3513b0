//! Text from people: files as they are saved, errors that point into them, and safe display.

mod duration;
mod source;
mod unexpected;

use std::{fmt::Write, io};

pub(crate) use duration::parse_duration;
pub use source::FileError;
pub(crate) use source::Source;
pub(crate) use unexpected::{Unexpected, is_invisible};

/// Whether a terminal, or a viewer of a log, would obey `c` instead of showing it.
pub(crate) fn is_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The characters of `bytes` for display: all but those that `keep` allows are spelled out.
pub(crate) fn spell_out(bytes: &[u8], keep: impl Fn(char) -> bool) -> String {
    let mut shown = String::with_capacity(bytes.len());
    for run in bytes.utf8_chunks() {
        for c in run.valid().chars() {
            if keep(c) { shown.push(c) } else { shown.extend(c.escape_default()) }
        }
        for byte in run.invalid() {
            write!(shown, "\\x{byte:02x}").expect("writing to a String cannot fail");
        }
    }
    shown
}

/// `bytes` with their lines and tabs, and with nothing else that a terminal would obey.
pub(crate) fn for_terminal(bytes: &[u8]) -> String {
    spell_out(bytes, |c| matches!(c, '\n' | '\t') || !is_control(c))
}

/// The same JSON value, with a `\u` escape for each control that JSON itself lets pass: DEL, the C1
/// controls, and those that set the direction of text. They can stand only inside a string.
pub(crate) fn harmless_json(json: &str) -> String {
    let mut harmless = String::with_capacity(json.len());
    for c in json.chars() {
        let is_direction_mark = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}');
        if c > '~' && (is_control(c) || is_direction_mark) {
            write!(harmless, "\\u{:04x}", u32::from(c)).expect("writing to a String cannot fail");
        } else {
            harmless.push(c);
        }
    }
    harmless
}

/// `bytes` as one harmless line of at most `longest` characters.
pub(crate) fn printable(bytes: &[u8], longest: usize) -> String {
    let start = &bytes[..bytes.len().min(longest.saturating_add(1).saturating_mul(4))];
    let shown = spell_out(start, |c| !is_control(c));
    match shown.chars().nth(longest) {
        None => shown,
        Some(_) => shown.chars().take(longest - 1).chain(['…']).collect(),
    }
}

/// A word of someone's input, quoted for a message.
pub(crate) fn quoted(word: impl AsRef<[u8]>) -> String {
    format!("`{}`", printable(word.as_ref(), 60))
}

/// An I/O error in words, without its number.
pub(crate) fn describe(error: &io::Error) -> String {
    let text = error.to_string();
    match text.split_once(" (os error") {
        Some((words, _)) => words.to_lowercase(),
        None => text,
    }
}

/// "1 node", "2 nodes".
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first few `items`, for an error message.
pub(crate) fn some_of(items: impl ExactSizeIterator<Item = impl ToString>) -> String {
    const SHOWN: usize = 12;
    let rest = if items.len() > SHOWN { ", …" } else { "" };
    items.take(SHOWN).map(|item| item.to_string()).collect::<Vec<_>>().join(", ") + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_terminal_is_shown_control_bytes() {
        assert_eq!(for_terminal(b"a\tb\x1b[2J\r\x9b\n"), "a\tb\\u{1b}[2J\\r\\x9b\n");
    }

    #[test]
    fn printable_spells_out_controls_and_cuts_long_text() {
        assert_eq!(printable(b"a\x1b[2J\n\xff\xc3\xa9", 40), "a\\u{1b}[2J\\n\\xffé");
        assert_eq!(printable(b"abcde", 5), "abcde");
        assert_eq!(printable(b"abcdef", 5), "abcd…");
    }
}
