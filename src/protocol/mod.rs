//! The bytes on the wire: commands, bodies and replies.
//!
//! This module owns syntax only. What a command means is left to `engine`.

mod body;
mod codec;
mod name;
mod reply;
mod scan;
#[cfg(test)]
mod tests;

pub(crate) use body::{escape, unescape};
pub(crate) use codec::{BODY_END, Codec, Command, DATA_LINE, Frame, QUIT_LINE};
pub(crate) use name::{Name, Port, Via};
pub use reply::{Code, Hop, Reply};
