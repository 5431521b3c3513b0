//! A message on its way out, and its body in pieces.

use std::{
    io::{self, Read},
    sync::Arc,
    time::SystemTime,
};

use bytes::BytesMut;

use super::READ_SIZE;
use crate::{
    protocol::{Label, escape},
    reading::fill,
    store::Digest,
};

/// A body that is read when it is sent, as often as that takes. All of it blocks.
pub(crate) trait Source: Send + Sync {
    fn memory(&self) -> usize {
        0
    }

    fn digest(&self) -> io::Result<Digest>;
    /// The reader fails, at the latest at the end, if the body is not what it was.
    fn read_from(&self, offset: u64) -> io::Result<Box<dyn Read + Send>>;
}

#[derive(Clone)]
pub(crate) enum Body {
    Bytes(Vec<u8>),
    Large(Arc<dyn Source>),
}

/// A message, until it is confirmed or given up.
pub(crate) struct Outgoing<T> {
    pub(crate) tag: T,
    /// With no word, the message goes as a plain `DATA`.
    pub(crate) label: Label,
    pub(crate) body: Body,
    /// The receiver may have a part of it, which is worth a question.
    pub(crate) may_resume: bool,
    /// The latest try has left out such a part.
    pub(crate) was_resumed: bool,
    /// A try in this pipeline may have delivered it.
    pub(crate) is_in_doubt: bool,
    pub(crate) since: SystemTime,
    /// What the latest try counts as in flight.
    pub(crate) in_flight: u64,
}

impl<T> Outgoing<T> {
    pub(crate) fn new(tag: T, label: Label, body: Body) -> Self {
        Self {
            tag,
            label,
            body,
            may_resume: false,
            was_resumed: false,
            is_in_doubt: false,
            since: SystemTime::now(),
            in_flight: 0,
        }
    }

    pub(super) fn memory(&self) -> usize {
        match &self.body {
            Body::Bytes(bytes) => bytes.len(),
            Body::Large(source) => source.memory(),
        }
    }
}

/// Some of a large body, ready for the wire.
pub(super) struct Piece {
    pub(super) escaped: BytesMut,
    pub(super) length: u64,
    /// `None` after the last piece.
    pub(super) rest: Option<Box<dyn Read + Send>>,
}

impl Piece {
    /// This blocks.
    pub(super) fn read(mut reader: Box<dyn Read + Send>) -> io::Result<Self> {
        const SIZE: usize = 2 * READ_SIZE;
        let mut plain = vec![0; SIZE];
        let length = fill(&mut reader, &mut plain)?;
        let mut escaped = BytesMut::with_capacity(length + length / 16);
        escape(&plain[..length], &mut escaped);
        Ok(Self { escaped, length: length as u64, rest: (length == SIZE).then_some(reader) })
    }
}
