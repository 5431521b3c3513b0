//! Characters that pasting and word processors bring, which may look like plain ones or like nothing.

use std::fmt;

/// Anything but printable ASCII, a tab or a line end. It displays its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unexpected {
    Character(char),
    /// It is no part of a UTF-8 character.
    Byte(u8),
}

impl Unexpected {
    /// Each one in `bytes`, with its offset.
    pub(crate) fn all_in(bytes: &[u8]) -> impl Iterator<Item = (usize, Self)> {
        let mut next = 0;
        bytes.utf8_chunks().flat_map(move |run| {
            let start = next;
            next += run.valid().len() + run.invalid().len();
            let characters = run.valid().char_indices();
            let characters =
                characters.filter(|(_, c)| !matches!(c, ' '..='~' | '\t' | '\r' | '\n'));
            let byte = run.invalid().first().map(|&byte| (run.valid().len(), Self::Byte(byte)));
            let found = characters.map(|(at, c)| (at, Self::Character(c))).chain(byte);
            found.map(move |(at, unexpected)| (start + at, unexpected))
        })
    }
}

impl fmt::Display for Unexpected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Character(c) if is_invisible(c) => {
                write!(f, "an invisible character (U+{:04X})", u32::from(c))
            }
            Self::Character(c) => {
                write!(f, "a character that is not ASCII (U+{:04X})", u32::from(c))
            }
            Self::Byte(byte) => write!(f, "a byte that is not UTF-8 (0x{byte:02X})"),
        }
    }
}

/// Whether a reader would take `c` for a plain space, or not see it at all.
pub(crate) fn is_invisible(c: char) -> bool {
    // The standard library escapes just those, and also an accent that follows no letter.
    let is_escaped = || format!("a{c}").escape_debug().count() > 2;
    if c.is_ascii() { c.is_control() } else { is_escaped() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blanks_and_marks_are_invisible_and_letters_are_not() {
        assert!(
            "\u{a0}\u{ad}\u{200b}\u{200d}\u{202e}\u{3000}\u{feff}\x1b".chars().all(is_invisible)
        );
        assert!(!" \"\\aö\u{308}“–漢".chars().any(is_invisible));
    }

    #[test]
    fn each_is_found_at_its_offset() {
        let found: Vec<_> = Unexpected::all_in(b"a\t\x93\xc3\xb6\x03").collect();
        let (byte, character) = (Unexpected::Byte, Unexpected::Character);
        assert_eq!(found, [(2, byte(0x93)), (3, character('ö')), (5, character('\x03'))]);
    }
}
