//! The one writer of commands, for nodes and clients alike.

use std::{
    fmt::{self, Write},
    io,
};

use bytes::BytesMut;
use tokio_util::codec::Encoder;

use super::codec::{BODY_END, Command, Frame, LABELLED_DATA};

/// Writes frames in the one form that nodes send on, with LF line ends.
pub(crate) struct FrameEncoder;

impl<B: AsRef<[u8]>> Encoder<Frame<B>> for FrameEncoder {
    type Error = io::Error;

    // Each caller knows its command, so most of this falls away.
    #[inline(always)]
    fn encode(&mut self, frame: Frame<B>, out: &mut BytesMut) -> io::Result<()> {
        let refuse = |why| Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        let (verb, argument): (&[u8], &[u8]) = match &frame {
            Frame::Body { chunk, last } => {
                out.extend_from_slice(chunk.as_ref());
                out.extend_from_slice(if *last { BODY_END } else { b"" });
                return Ok(());
            }
            Frame::Command(Command::To(destination)) => (b"TO:", destination.as_ref()),
            Frame::Command(Command::Via(nodes)) => (b"VIA:", nodes.as_ref()),
            Frame::Command(Command::With(words)) => (b"WITH:", words.as_ref()),
            Frame::Command(Command::Data) => (b"DATA", b""),
            Frame::Command(Command::Labelled(words)) => (LABELLED_DATA, words.as_ref()),
            Frame::Command(Command::Quit) => (b"QUIT", b""),
            Frame::Command(_) => return refuse("is no command"),
        };
        if argument.iter().any(|byte| matches!(byte, b'\r' | b'\n')) {
            return refuse("holds a line end");
        }
        start_lines(out);
        out.reserve(verb.len() + argument.len() + 1);
        [verb, argument, b"\n"].iter().for_each(|part| out.extend_from_slice(part));
        Ok(())
    }
}

/// Appends a command whose argument was validated, and so holds no line end.
#[inline(always)]
pub(crate) fn write_command(command: Command<&str>, out: &mut BytesMut) {
    write_validated(command, out);
}

/// Appends a `DATA` line, with the words of its `label` if it has one.
#[inline]
pub(crate) fn write_data(label: Option<&[u8]>, out: &mut BytesMut) {
    write_validated(label.map_or(Command::Data, Command::Labelled), out);
}

#[inline(always)]
fn write_validated(command: Command<impl AsRef<[u8]>>, out: &mut BytesMut) {
    let written = FrameEncoder.encode(Frame::Command(command), out);
    debug_assert!(written.is_ok(), "{written:?}");
}

/// Appends part of a body that is already escaped, and the terminator after the `last`.
#[inline]
pub(crate) fn write_chunk(chunk: &[u8], last: bool, out: &mut BytesMut) {
    // A body may hold any bytes, so this cannot fail.
    _ = FrameEncoder.encode(Frame::Body { chunk, last }, out);
}

/// Appends a line that is no command: a reply, a notice or a control line.
pub(crate) fn write_line(line: impl fmt::Display, out: &mut BytesMut) {
    start_lines(out);
    writeln!(out, "{line}").expect("a buffer that grows has room");
}

/// A stream frees its queue whenever that runs empty. This spares it growing word by word.
#[inline(always)]
pub(super) fn start_lines(out: &mut BytesMut) {
    if out.capacity() == 0 {
        out.reserve(256);
    }
}
