//! A rough reading of TOML that keeps nothing, for what the parser cannot tell or tells too late.

use std::{iter, ops::Range};

use memchr::memchr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Token {
    /// A string, with its quotes.
    Text,
    /// A bare key, a number or a boolean.
    Word,
    Comment,
    Blanks,
    /// A line end, or one of `[]{},=.`.
    Mark(u8),
}

/// The tokens of `text`, which leave no gaps, even in a broken file.
pub(super) fn tokens(text: &[u8]) -> impl Iterator<Item = (Token, Range<usize>)> {
    let mut start = 0;
    iter::from_fn(move || {
        let rest = &text[start..];
        let until = |ends: fn(&u8) -> bool| rest.iter().position(ends).unwrap_or(rest.len());
        let (token, length) = match *rest.first()? {
            b'"' | b'\'' => (Token::Text, string_length(rest)),
            b'#' => (Token::Comment, memchr(b'\n', rest).unwrap_or(rest.len())),
            b' ' | b'\t' => (Token::Blanks, until(|byte| !matches!(byte, b' ' | b'\t'))),
            mark if is_mark(mark) => (Token::Mark(mark), 1),
            _ => (Token::Word, until(|&byte| is_mark(byte) || matches!(byte, b' ' | b'\t' | b'#'))),
        };
        start += length;
        Some((token, start - length..start))
    })
}

fn is_mark(byte: u8) -> bool {
    matches!(byte, b'\n' | b'[' | b']' | b'{' | b'}' | b',' | b'=' | b'.')
}

/// Of the string that `text` starts with.
fn string_length(text: &[u8]) -> usize {
    let quote = text[0];
    let quotes = if text.starts_with(&[quote; 3]) { &text[..3] } else { &text[..1] };
    let mut at = quotes.len();
    while let Some(&byte) = text.get(at) {
        match byte {
            b'\\' if quote == b'"' => at += 1,
            b'\n' if quotes.len() == 1 => return at,
            _ if byte == quote && text[at..].starts_with(quotes) => {
                // Up to two more quotes may stand before the three that end a long string.
                let more = text[at + quotes.len()..].iter().take(quotes.len() - 1);
                return at + quotes.len() + more.take_while(|&&byte| byte == quote).count();
            }
            _ => {}
        }
        at += 1;
    }
    text.len()
}
