//! The frames that bring an application's output back, before the reply to `DATA`.

use bytes::BytesMut;
use memchr::memchr;

use super::encoder::write_line;

/// One piece of an answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum AnswerFrame {
    /// `OUT n`, then n bytes of standard output.
    Out(Vec<u8>),
    /// `ERR n`, then n bytes of standard error.
    Err(Vec<u8>),
    /// `EXIT n`: the output is whole, and this is the program's status.
    Exit(u8),
}

/// The start of an answer frame, with a header that cannot be read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed answer")]
pub(crate) struct MalformedAnswer;

impl AnswerFrame {
    /// The most bytes of output in one frame.
    pub(crate) const LARGEST: usize = 64 * 1024;

    pub(crate) fn encode(&self, out: &mut BytesMut) {
        let (word, bytes) = match self {
            Self::Out(bytes) => ("OUT", bytes),
            Self::Err(bytes) => ("ERR", bytes),
            Self::Exit(status) => return write_line(format_args!("EXIT {status}"), out),
        };
        write_line(format_args!("{word} {}", bytes.len()), out);
        out.extend_from_slice(bytes);
    }

    /// Takes a frame off `input`; `None` asks for more bytes. A reply stays, as `Ok(None)`.
    pub(crate) fn decode(input: &mut &[u8]) -> Option<Result<Option<Self>, MalformedAnswer>> {
        const LONGEST_HEADER: usize = 16;
        if input.first()?.is_ascii_digit() {
            return Some(Ok(None));
        }
        let Some(lf) = memchr(b'\n', &input[..input.len().min(LONGEST_HEADER)]) else {
            return (input.len() >= LONGEST_HEADER).then_some(Err(MalformedAnswer));
        };
        let header = str::from_utf8(&input[..lf]).ok().and_then(|header| header.split_once(' '));
        let mut rest = &input[lf + 1..];
        let frame = match header.map(|(word, number)| (word, number.parse::<usize>())) {
            Some(("OUT", Ok(n @ ..=Self::LARGEST))) => Self::Out(rest.split_off(..n)?.into()),
            Some(("ERR", Ok(n @ ..=Self::LARGEST))) => Self::Err(rest.split_off(..n)?.into()),
            Some(("EXIT", Ok(status @ ..=255))) => Self::Exit(status as u8),
            _ => return Some(Err(MalformedAnswer)),
        };
        *input = rest;
        Some(Ok(Some(frame)))
    }
}
