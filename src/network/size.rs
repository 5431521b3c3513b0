//! Refuses a file that would end the process. The TOML parser builds the whole document before
//! any of it is checked, and takes up to 200 times the file's size for that.

use std::hint::black_box;

use bytesize::ByteSize;

use super::{
    fault::{Fault, fault},
    tokens::{Token, tokens},
};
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

pub(super) fn check(text: &[u8]) -> Result<(), Fault> {
    // For each open bracket: its offset, its short items, and `read` where its last item began.
    // `read` counts the bytes that are no blanks or comments.
    let mut lists = Vec::new();
    let (mut read, mut memory) = (0, 0_usize);
    for (token, span) in tokens(text) {
        memory = memory.saturating_add(match token {
            Token::Mark(b'{' | b'[' | b'.') => PER_TOKEN + PER_TABLE,
            Token::Text | Token::Word => PER_TOKEN + PER_VALUE,
            _ => PER_TOKEN,
        });
        match token {
            Token::Comment | Token::Blanks | Token::Mark(b'\n') => continue,
            Token::Mark(b'[' | b'{') if lists.len() < DEEPEST => lists.push((span.start, 0, 0)),
            Token::Mark(b']' | b'}') => _ = lists.pop(),
            _ => {}
        }
        read += span.len();
        let Some((start, short_items, item_start)) = lists.last_mut() else { continue };
        match token {
            Token::Mark(b',') => {
                *short_items += usize::from(read - 1 - *item_start <= SHORT_ITEM);
                if *short_items > usize::from(Port::MAX) {
                    let cause = format!(
                        "this list is over the limit of {} items; only links, routes and `allow` may have more",
                        Port::MAX
                    );
                    return Err(fault(*start, cause));
                }
                *item_start = read;
            }
            Token::Mark(b'[' | b'{') => *item_start = read,
            _ => {}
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
