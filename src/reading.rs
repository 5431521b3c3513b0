//! What `std::io::Read` lacks.

use std::io::{self, Read};

/// Reads until `buffer` is full or `input` has ended, and gives the length. Unlike `read_to_end`,
/// it asks for all the rest each time, so a file takes one call.
pub(crate) fn fill(input: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
    let mut length = 0;
    while length < buffer.len()
        && let more @ 1.. = input.read(&mut buffer[length..])?
    {
        length += more;
    }
    Ok(length)
}
