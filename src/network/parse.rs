//! From the bytes of a TOML file to its values, with the parser's errors in a user's words.

use std::{ops::Range, str};

use serde::de::DeserializeOwned;
use toml_parser::lexer::TokenKind;

use super::{
    fault::{Fault, fault},
    size,
};
use crate::text::{FileError, Source, Unexpected, is_invisible, printable};

/// The words of serde, and ours for them.
const WORDS: [(&str, &str); 11] = [
    ("unknown field", "unknown key"),
    ("missing field", "missing key"),
    ("invalid type: sequence", "found a list"),
    ("invalid type: map", "found a table"),
    ("invalid type: integer", "found the number"),
    ("invalid type: floating point", "found the number"),
    ("invalid type:", "found the"),
    ("expected a sequence", "expected a list in [brackets]"),
    ("expected a map", "expected a table"),
    ("expected i64", "expected a whole number, without quotes"),
    ("expected path string", "expected a path in quotes"),
];

fn parse<T: DeserializeOwned>(source: &Source) -> Result<T, Fault> {
    let text = str::from_utf8(source.bytes()).map_err(|error| {
        fault(error.valid_up_to(), "this is not UTF-8 text; save the file as UTF-8")
    })?;
    size::check(text)?;
    toml::from_str(text).map_err(|error| {
        let cause = printable(error.message().replace('\n', "; ").as_bytes(), 400);
        let cause = WORDS.iter().fold(cause, |cause, (theirs, ours)| cause.replace(theirs, ours));
        let misplaced = ["links", "faults", "owner"]
            .into_iter()
            .find(|key| cause.starts_with(&format!("unknown key `{key}`")));
        let cause = match misplaced {
            Some(key) => format!("{cause}; `{key}` must stand above the file's first [table]"),
            None => cause,
        };
        let at = error.span().map_or(0, |span| span.start);
        match unquoted_address(text, at).filter(|_| cause.starts_with("invalid")) {
            Some(address) => fault(at, format!("an address needs quotes: \"{address}\"")),
            None => fault(at, cause),
        }
    })
}

/// The word round the offset `at`, if it is an address that TOML has taken for a number.
fn unquoted_address(text: &str, at: usize) -> Option<&str> {
    let is_outside = |c: char| c.is_whitespace() || "=,[]{}#".contains(c);
    let start = text.get(..at)?.trim_end_matches(|c| !is_outside(c)).len();
    let word = text[start..].split(is_outside).next()?;
    let is_plain = word.bytes().all(|byte| byte.is_ascii_digit() || b".:/".contains(&byte));
    (is_plain && word.matches('.').count() >= 3 && word.len() < 64).then_some(word)
}

pub(crate) fn read_toml<T: DeserializeOwned>(source: &Source) -> Result<T, FileError> {
    parse(source).map_err(|fault| placed(source, fault))
}

/// The tokens of `source`, as far as it is UTF-8.
fn tokens(source: &Source) -> impl Iterator<Item = (TokenKind, Range<usize>)> {
    let text = source.bytes().utf8_chunks().next().map_or("", |run| run.valid());
    let tokens = toml_parser::Source::new(text).lex();
    tokens.map(|token| (token.kind(), token.span().start()..token.span().end()))
}

/// Gives `fault` its line. What a comment on that line holds is not to blame.
pub(super) fn placed(source: &Source, Fault { at, cause }: Fault) -> FileError {
    let mut rest = tokens(source).skip_while(|(_, span)| span.start <= at);
    let end = rest.find(|(kind, _)| matches!(kind, TokenKind::Comment | TokenKind::Newline));
    let end = end.map_or(usize::MAX, |(_, span)| span.start);
    source.error_before(at, end, cause)
}

/// A warning for each string with a character that cannot be seen. It loads, as another string
/// than the one that its writer sees.
pub(super) fn invisible_characters(source: &Source) -> Vec<Fault> {
    let text = source.bytes();
    if text.is_ascii() {
        return Vec::new();
    }
    let strings = tokens(source).filter(|(kind, _)| kind.encoding().is_some());
    let warnings = strings.filter_map(|(_, span)| {
        let mut found = Unexpected::all_in(&text[span.clone()]);
        let (at, invisible) = found
            .find(|(_, found)| matches!(found, Unexpected::Character(c) if is_invisible(*c)))?;
        let cause = format!("a string has {invisible}; unless that is meant, type it again");
        Some(fault(span.start + at, cause))
    });
    warnings.collect()
}
