//! Characters that web pages and word processors put in place of the plain ones that were typed.

use std::fmt;

use encoding_rs::WINDOWS_1252;

/// A character that looks like a plain one, or like nothing. It displays its name and its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pasted {
    character: char,
    name: &'static str,
    /// What was typed, which is nothing for a character that cannot be seen.
    plain: Option<char>,
}

impl Pasted {
    pub(crate) fn new(character: char) -> Option<Self> {
        let (name, plain) = match character {
            '\u{a0}' | '\u{2007}' | '\u{202f}' => ("a no-break space", Some(' ')),
            '\u{2000}'..='\u{200a}' | '\u{205f}' => ("a typographic space", Some(' ')),
            '\u{3000}' => ("a full-width space", Some(' ')),
            '\u{200b}' => ("a zero-width space", None),
            '\u{200c}' | '\u{200d}' | '\u{2060}' => ("a zero-width joining mark", None),
            '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                ("an invisible direction mark", None)
            }
            '\u{feff}' => ("a byte order mark", None),
            '\u{1b}' => ("a terminal's escape code", None),
            '\u{1a}' => ("a DOS end-of-file mark", None),
            '\u{b}' => ("a word processor's line break", Some('\n')),
            '\u{ad}' => ("a soft hyphen", None),
            '\u{85}' | '\u{2028}' | '\u{2029}' => ("a Unicode line separator", Some('\n')),
            '\u{201c}'..='\u{201f}' => ("a curly quote", Some('"')),
            '\u{2018}'..='\u{201b}' => ("a curly quote", Some('\'')),
            '«' | '»' => ("an angle quote", Some('"')),
            '\u{2033}' => ("a double prime", Some('"')),
            '\u{2032}' | '´' => ("a prime or accent", Some('\'')),
            '\u{2010}' | '\u{2011}' => ("a typographic hyphen", Some('-')),
            '\u{2013}' => ("an en dash", Some('-')),
            '\u{2014}' => ("an em dash", Some('-')),
            '\u{2012}' | '\u{2015}' => ("a dash", Some('-')),
            '\u{2212}' => ("a minus sign", Some('-')),
            '…' => ("an ellipsis", Some('.')),
            '\u{2217}' => ("a mathematical asterisk", Some('*')),
            '。' => ("an ideographic full stop", Some('.')),
            '\u{ff01}'..='\u{ff5e}' => {
                ("a full-width character", char::from_u32(u32::from(character) - 0xfee0))
            }
            _ => return None,
        };
        Some(Self { character, name, plain })
    }

    /// Each one in `bytes`, with its offset. A byte that is not UTF-8 is read as Windows saves it.
    pub(crate) fn all_in(bytes: &[u8]) -> impl Iterator<Item = (usize, Self)> {
        let runs = bytes.utf8_chunks().scan(0, |next, run| {
            let start = *next;
            *next += run.valid().len() + run.invalid().len();
            Some((start, run))
        });
        runs.flat_map(|(start, run)| {
            let (legacy, _) = WINDOWS_1252.decode_without_bom_handling(run.invalid());
            let stray = legacy.chars().next().map(|character| (run.valid().len(), character));
            let characters = run.valid().char_indices().chain(stray);
            characters.filter_map(move |(at, character)| Some((start + at, Self::new(character)?)))
        })
    }

    /// Whether a reader would take it for a blank, or not see it at all.
    pub(crate) fn is_invisible(self) -> bool {
        self.plain.is_none_or(char::is_whitespace)
    }

    /// How to mend it.
    pub(crate) fn advice(self) -> String {
        match self.plain {
            None => "delete it".into(),
            Some(' ') => "type a plain space in its place".into(),
            Some('\n') => "type a line end in its place".into(),
            Some(plain) => format!("type {plain} in its place"),
        }
    }
}

impl fmt::Display for Pasted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (U+{:04X})", self.name, u32::from(self.character))
    }
}
