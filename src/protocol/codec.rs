//! The streaming codec: bytes to frames.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use memchr::memchr;
use tokio_util::codec::Decoder;

use super::{
    body::{self, Extent},
    foreign::Foreign,
    scan::short_messages,
    with::Caller,
};

pub(crate) const DATA_LINE: &[u8] = b"DATA\n";
pub(crate) const LABELLED_DATA: &[u8] = b"DATA ";
pub(crate) const BODY_END: &[u8] = b".\n";

/// How much longer than the line limit a node's `WITH` or `DATA` may be, since nodes add words.
const ROOM_FOR_NODE_WORDS: usize = 16 * 1024;

/// One line from a client. Nonsense is an item like any other, because it too gets a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Command<B> {
    To(B),
    Via(B),
    With(B),
    /// Followed by [`Frame::Body`] until one is `last`.
    Data,
    /// `Data` with these words after it.
    Labelled(B),
    Quit,
    /// Three digits: perhaps a receiver's answer to something written to it.
    Digits,
    Unknown(Option<Mistake>),
    /// The start of a line over the limit. The codec drops the rest of it.
    TooLong(B),
}

/// The likely cause of a line that is no command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mistake {
    /// The body before it ended at a dot in mid-line.
    FullStop,
    Telnet,
    ByteOrderMark,
    /// The connection has started with this, and none of its input is commands.
    Foreign(Foreign),
}

impl Mistake {
    fn behind(line: &[u8], after_full_stop: bool) -> Option<Self> {
        match line {
            _ if after_full_stop => Some(Self::FullStop),
            [0xff, 0xfa..=0xfd, ..] => Some(Self::Telnet),
            [0xef, 0xbb, 0xbf, ..] | [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
                Some(Self::ByteOrderMark)
            }
            _ => None,
        }
    }
}

/// What the codec yields, borrowing from its input or owning its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame<B> {
    Command(Command<B>),
    /// Part of a body, still escaped, and never cut inside an escape.
    Body {
        chunk: B,
        last: bool,
    },
}

#[derive(Clone, Copy, Debug)]
enum State {
    /// Before the first line, of a connection that may be [`Foreign`].
    Start,
    Line {
        after_full_stop: bool,
    },
    SkippingLine {
        then_body: bool,
    },
    Body {
        crlf: bool,
        mid_line: bool,
    },
}

/// Splits a byte stream into [`Frame`]s. It is `Copy`, so a caller can look ahead and not commit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Codec {
    state: State,
    caller: Caller,
    takes_labels: bool,
    line_limit: usize,
    body_size: u64,
}

impl Codec {
    const AT_LINE: State = State::Line { after_full_stop: false };

    pub(crate) fn new(line_limit: usize) -> Self {
        Self { state: Self::AT_LINE, ..Self::for_caller(line_limit, Caller::Client) }
    }

    /// For a new connection, where a [`Foreign`] start yields a [`Mistake`] at once.
    pub(crate) fn for_caller(line_limit: usize, caller: Caller) -> Self {
        Self { state: State::Start, caller, takes_labels: false, line_limit, body_size: 0 }
    }

    pub(crate) fn set_line_limit(&mut self, line_limit: usize) {
        self.line_limit = line_limit;
    }

    /// From here on, `DATA` and words is a command with a body.
    pub(crate) fn take_labels(&mut self) {
        self.takes_labels = true;
    }

    /// The unescaped size of the latest body, as far as it has been yielded.
    pub(crate) fn body_size(&self) -> u64 {
        self.body_size
    }

    #[inline]
    fn begin_body(&mut self, crlf: bool) {
        (self.state, self.body_size) = (State::Body { crlf, mid_line: false }, 0);
    }

    /// Takes the next frame off the front of `input`; `None` asks for more bytes.
    ///
    /// This is [`Decoder::decode`] without a reference count for each frame.
    #[inline(always)]
    pub(crate) fn next<'a>(&mut self, input: &mut &'a [u8]) -> Option<Frame<&'a [u8]>> {
        match self.state {
            State::Body { crlf, mid_line } => self.next_chunk(input, crlf, mid_line),
            State::Line { .. } if input.starts_with(DATA_LINE) => {
                *input = &input[DATA_LINE.len()..];
                self.begin_body(false);
                Some(Frame::Command(Command::Data))
            }
            State::Line { after_full_stop } => {
                self.next_line(input, after_full_stop).map(Frame::Command)
            }
            State::Start => self.first_line(input).map(Frame::Command),
            State::SkippingLine { then_body } => {
                let lf = memchr(b'\n', input);
                *input = &input[lf.map_or(input.len(), |lf| lf + 1)..];
                lf?;
                if then_body {
                    // The line's own end was not kept, so the body may end either way.
                    self.begin_body(true);
                    return self.next_chunk(input, true, false);
                }
                self.state = Self::AT_LINE;
                self.next_line(input, false).map(Frame::Command)
            }
        }
    }

    /// Takes any number of whole, short `DATA` commands off `input` in one go, each with a body of
    /// at most `limit` bytes. `on_end` gets the offset where each ends. The rest is for [`Self::next`].
    #[inline]
    pub(crate) fn skip_short_messages(
        &mut self,
        input: &mut &[u8],
        limit: u64,
        on_end: impl FnMut(usize),
    ) {
        /// A longer body would be scanned twice, and has little to gain. After one, more are likely.
        const SHORT: u64 = 512;
        if matches!(self.state, State::Line { .. })
            && self.body_size <= SHORT
            && input.starts_with(DATA_LINE)
            && let end @ 1.. = short_messages(input, limit.min(SHORT) as usize, on_end)
        {
            self.state = State::Line { after_full_stop: input[end - BODY_END.len() - 1] != b'\n' };
            *input = &input[end..];
        }
    }

    #[cold]
    fn first_line<'a>(&mut self, input: &mut &'a [u8]) -> Option<Command<&'a [u8]>> {
        let window = &input[..input.len().min(self.line_limit.saturating_add(2))];
        let Some(foreign) = Foreign::recognise(window) else { return self.next_line(input, false) };
        *input = &input[memchr(b'\n', window).map_or(window.len(), |lf| lf + 1)..];
        Some(Command::Unknown(Some(Mistake::Foreign(foreign))))
    }

    #[inline(always)]
    fn next_line<'a>(
        &mut self,
        input: &mut &'a [u8],
        after_full_stop: bool,
    ) -> Option<Command<&'a [u8]>> {
        let is_labelled = self.takes_labels && input.starts_with(LABELLED_DATA);
        let has_node_words =
            self.caller != Caller::Client && (is_labelled || input.starts_with(b"WITH:"));
        let limit = self.line_limit + if has_node_words { ROOM_FOR_NODE_WORDS } else { 0 };
        let window = &input[..input.len().min(limit.saturating_add(2))];
        let lf = memchr(b'\n', window);
        let with_cr = &window[..lf.unwrap_or(window.len())];
        let line = with_cr.strip_suffix(b"\r").unwrap_or(with_cr);
        if line.len() > limit {
            self.state = State::SkippingLine { then_body: is_labelled };
            *input = &input[limit..];
            return Some(Command::TooLong(&line[..limit]));
        }
        *input = &input[lf? + 1..];
        self.state = Self::AT_LINE;
        Some(match line {
            [b'T', b'O', b':', destination @ ..] => Command::To(destination),
            [b'V', b'I', b'A', b':', nodes @ ..] => Command::Via(nodes),
            [b'W', b'I', b'T', b'H', b':', words @ ..] => Command::With(words),
            b"QUIT" => Command::Quit,
            b"DATA" => {
                self.begin_body(with_cr.len() > line.len());
                Command::Data
            }
            _ if is_labelled => {
                self.begin_body(with_cr.len() > line.len());
                Command::Labelled(&line[LABELLED_DATA.len()..])
            }
            [b'0'..=b'9', b'0'..=b'9', b'0'..=b'9'] => Command::Digits,
            _ => Command::Unknown(Mistake::behind(line, after_full_stop)),
        })
    }

    #[inline(always)]
    fn next_chunk<'a>(
        &mut self,
        input: &mut &'a [u8],
        crlf: bool,
        mid_line: bool,
    ) -> Option<Frame<&'a [u8]>> {
        let Extent { length, terminator, escapes } = body::extent(input, crlf);
        if length + terminator == 0 {
            return None;
        }
        let (chunk, last) = (&input[..length], terminator > 0);
        *input = &input[length + terminator..];
        self.body_size += (length - escapes) as u64;
        let mid_line = chunk.last().map_or(mid_line, |&byte| byte != b'\n');
        self.state = match last {
            true => State::Line { after_full_stop: mid_line },
            false => State::Body { crlf, mid_line },
        };
        Some(Frame::Body { chunk, last })
    }
}

impl<B> Command<B> {
    /// Whether it is the start of another protocol.
    pub(crate) fn is_foreign(&self) -> bool {
        matches!(self, Self::Unknown(Some(Mistake::Foreign(_))))
    }
}

impl<B> Frame<B> {
    fn map<T>(self, convert: impl FnOnce(B) -> T) -> Frame<T> {
        Frame::Command(match self {
            Self::Body { chunk, last } => return Frame::Body { chunk: convert(chunk), last },
            Self::Command(Command::To(bytes)) => Command::To(convert(bytes)),
            Self::Command(Command::Via(bytes)) => Command::Via(convert(bytes)),
            Self::Command(Command::With(bytes)) => Command::With(convert(bytes)),
            Self::Command(Command::TooLong(bytes)) => Command::TooLong(convert(bytes)),
            Self::Command(Command::Labelled(bytes)) => Command::Labelled(convert(bytes)),
            Self::Command(Command::Data) => Command::Data,
            Self::Command(Command::Quit) => Command::Quit,
            Self::Command(Command::Digits) => Command::Digits,
            Self::Command(Command::Unknown(mistake)) => Command::Unknown(mistake),
        })
    }
}

impl Decoder for Codec {
    type Item = Frame<Bytes>;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Frame<Bytes>>> {
        let mut rest = &buffer[..];
        let frame = self.next(&mut rest).map(|frame| frame.map(Bytes::copy_from_slice));
        buffer.advance(buffer.len() - rest.len());
        Ok(frame)
    }
}
