//! The bytes on the wire: commands, bodies and replies.
//!
//! This module owns syntax only. What a command means is left to `engine`.
//!
#![doc = include_str!("between_nodes.md")]

mod answer;
mod body;
mod bounce;
mod capabilities;
mod codec;
mod control;
mod down;
mod encoder;
mod endpoint;
mod envelope;
mod exit;
mod foreign;
mod key;
mod kind;
mod label;
mod name;
mod notice;
mod origin;
mod reason;
mod reply;
mod report;
mod scan;
mod seal;
#[cfg(test)]
mod tests;
mod with;

pub(crate) use answer::AnswerFrame;
pub(crate) use body::{escape, unescape};
pub(crate) use bounce::Bounce;
pub(crate) use capabilities::Capabilities;
pub(crate) use codec::{BODY_END, Codec, Command, DATA_LINE, Frame, LABELLED_DATA, Mistake};
pub(crate) use control::{ControlLine, Greeting, Purpose, Selector};
pub(crate) use down::DownLinks;
pub(crate) use encoder::{FrameEncoder, write_chunk, write_command, write_data, write_line};
pub(crate) use endpoint::{Endpoint, Host};
pub(crate) use envelope::{
    CallAnswer, CallOutput, EnvelopeReceipt, Fate, Finding, Item, Manifest, from_postcard,
    to_postcard,
};
pub(crate) use exit::{CONNECTED, EXIT_GREETING, ExitRefusal, Obstacle, decode_exit_line};
pub(crate) use foreign::Foreign;
pub(crate) use key::PublicKey;
pub(crate) use kind::MessageKind;
pub(crate) use label::{History, Label, Timestamp, Verb};
pub(crate) use name::{Name, Port, Via};
pub(crate) use notice::Notice;
pub(crate) use origin::Origin;
pub(crate) use reason::Reason;
pub use reply::{Code, Hop, Reply};
pub(crate) use reply::{FailureKind, MalformedReply};
pub(crate) use report::{FarSummary, LinkReport, QueueSummary, Report, SealSummary};
pub(crate) use scan::SIMD_LEVEL;
pub(crate) use seal::{
    Ack, FLEET_APPLICATION, Hello, PUSHES_APPLICATION, SEAL_APPLICATION, Segment, UnknownSegment,
};
pub(crate) use with::{Caller, Custody, Mode, With};
