//! A mistake in a network file, before it is given its line.

use std::fmt;

/// A cause, and the byte of the file that it is about.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Fault {
    pub(super) at: usize,
    pub(super) cause: String,
}

pub(super) fn fault(at: usize, cause: impl fmt::Display) -> Fault {
    Fault { at, cause: cause.to_string() }
}
