//! The bytes on the wire: commands, bodies and replies.
//!
//! This module owns syntax only. What a command means is left to `engine`.

mod answer;
mod body;
mod codec;
mod control;
mod down;
mod encoder;
mod name;
mod notice;
mod origin;
mod reply;
mod report;
mod scan;
#[cfg(test)]
mod tests;
mod with;

pub(crate) use answer::AnswerFrame;
pub(crate) use body::{escape, unescape};
pub(crate) use codec::{BODY_END, Codec, Command, DATA_LINE, Frame, Mistake};
pub(crate) use control::{ControlLine, Greeting, Purpose, Selector};
pub(crate) use down::DownLinks;
pub(crate) use encoder::{FrameEncoder, write_chunk, write_command, write_line};
pub(crate) use name::{Name, Port, Via};
pub(crate) use notice::Notice;
pub(crate) use origin::Origin;
pub use reply::{Code, Hop, Reply};
pub(crate) use reply::{MalformedReply, Vocabulary};
pub(crate) use report::{LinkReport, Report};
pub(crate) use with::{Caller, Mode, With};
