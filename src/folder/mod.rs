//! Making one folder like another, over any stream. Everything here blocks, and knows no socket.
//!
//! The *sender* has the source and the *receiver* the target. They speak in turns:
//!
//! 1. The sender walks its folder, and sends the `list`. The receiver has `compare` note each
//!    difference in a journal.
//! 2. The receiver says which files it wants.
//! 3. The `sender` sends their contents, which the `receiver` verifies and puts into `staging`.
//! 4. The receiver syncs those, and has `commit` carry out the journal.
//!
//! Neither trusts the other. A name is always one step from a folder that is open, so no path can
//! lead outside.

mod chunks;
mod commit;
mod compare;
mod contents;
mod delta;
mod digest;
mod dir;
mod list;
mod numbers;
mod receiver;
mod report;
mod request;
mod scope;
mod sender;
mod session;
mod staging;
#[cfg(test)]
mod tests;
mod wire;

#[cfg(any(test, fuzzing))]
pub(crate) use list::exercise_list;
pub(crate) use numbers::{PushNumbers, Stamp};
pub(crate) use report::{Change, Report};
pub(crate) use request::{Options, Request};
pub(crate) use scope::OwnFiles;
pub(crate) use session::{GREETING, Local, Served};
pub(crate) use wire::{BUFFER, Wire, is_given_up};
