//! Refuses a file that would end the process. The TOML parser builds the whole document before
//! any of it is checked, and takes up to 200 times the file's size for that.

use std::hint::black_box;

use bytesize::ByteSize;
use toml_parser::{Source, lexer::TokenKind};

use super::fault::{Fault, fault};
use crate::protocol::Port;

/// Every link, route and allowed range is longer than this, and a node has no more terminals than
/// there are ports.
const SHORT_ITEM: usize = 3;

/// Deeper than the parser goes.
const DEEPEST: usize = 100;

/// What the parser allocates, in bytes, as measured. A list costs as much as a table.
const PER_TOKEN: usize = 48;
const PER_VALUE: usize = 150;
const PER_TABLE: usize = 400;

/// A smaller need is not worth asking about.
const MODEST: usize = 64 << 20;

pub(super) fn check(text: &str) -> Result<(), Fault> {
    // For each open bracket: its offset, its short items, and `read` where its last item began.
    // `read` counts the bytes that are no blanks or comments.
    let mut lists = Vec::new();
    let (mut read, mut memory) = (0, 0_usize);
    for token in Source::new(text).lex() {
        let (kind, span) = (token.kind(), token.span());
        let opens = matches!(kind, TokenKind::LeftSquareBracket | TokenKind::LeftCurlyBracket);
        memory = memory.saturating_add(match kind {
            _ if opens || kind == TokenKind::Dot => PER_TOKEN + PER_TABLE,
            _ if kind == TokenKind::Atom || kind.encoding().is_some() => PER_TOKEN + PER_VALUE,
            _ => PER_TOKEN,
        });
        match kind {
            TokenKind::Comment | TokenKind::Whitespace | TokenKind::Newline => continue,
            TokenKind::RightSquareBracket | TokenKind::RightCurlyBracket => _ = lists.pop(),
            _ if opens && lists.len() < DEEPEST => lists.push((span.start(), 0, 0)),
            _ => {}
        }
        read += span.len();
        let Some((start, short_items, item_start)) = lists.last_mut() else { continue };
        if kind == TokenKind::Comma && read - 1 - *item_start <= SHORT_ITEM {
            *short_items += 1;
        }
        if *short_items > usize::from(Port::MAX) {
            let cause = format!(
                "this list is over the limit of {} items; only links, routes and `allow` may have more",
                Port::MAX
            );
            return Err(fault(*start, cause));
        }
        if opens || kind == TokenKind::Comma {
            *item_start = read;
        }
    }
    // Asking first turns an abort into an error. The pages are never touched.
    if memory > MODEST && black_box(&mut Vec::<u8>::new()).try_reserve_exact(memory).is_err() {
        let need = ByteSize(memory as u64);
        let cause = format!("reading this file takes about {need} of memory, which is not there");
        return Err(fault(0, cause));
    }
    Ok(())
}
