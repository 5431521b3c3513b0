//! The three batch formats: parse, play, render.
//!
//! Each format's file reads it and says what to ask of a [`driver`]. A driver is the protocol's
//! engine, either behind real sockets or called directly. A broken file gives no part of a transcript.

mod diagram;
mod driver;
#[cfg(feature = "cli")]
mod expect;
mod fields;
mod format;
mod harness;
mod loopback;
mod mesh;
mod mta;
mod no_file;
mod numbers;
mod onward;
mod outernet;
mod parts;
mod portal;
mod reader;
mod scenario;
#[cfg(test)]
mod tests;

use std::{
    io,
    net::Ipv4Addr,
    path::Path,
    pin::pin,
    task::{Context, Poll, Waker},
};

use bytesize::ByteSize;
#[cfg(feature = "cli")]
pub(crate) use expect::{Comparison, compare, first_difference, line_start};
pub(crate) use format::Format;
pub(crate) use {
    driver::{Observer, Offline, Request},
    loopback::Loopback,
};

use crate::{
    protocol::{Name, Port},
    routing::Table,
    text::{FileError, Source, describe},
    transport::is_out_of_descriptors,
    view::Sequence,
};

/// A file in one of the three batch formats, which are told apart by their content.
#[derive(Debug)]
pub struct Batch {
    source: Source,
    format: Format,
}

/// Why a batch gave no transcript.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// The file is broken.
    #[error(transparent)]
    File(#[from] FileError),
    /// The sockets failed, or did not carry what the protocol says.
    #[error("the replay over sockets failed: {}{}", describe(.0), advice(.0))]
    Sockets(#[from] io::Error),
}

fn advice(error: &io::Error) -> &'static str {
    match is_out_of_descriptors(error) {
        true => "; it has run out of file descriptors, so raise `ulimit -n` or use --offline",
        false => "",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Sockets,
    Offline,
}

/// What a replay gives.
pub(crate) struct Playback<'a> {
    pub(crate) transcript: Vec<u8>,
    /// About a line that is legal, and probably not what its writer meant.
    pub(crate) note: Option<String>,
    /// Drawn on, if the caller puts one here.
    pub(crate) diagram: Option<Sequence>,
    on_progress: OnProgress<'a>,
    steps: usize,
    /// An offset in the transcript to look out for, and the place in the file that gave it.
    watched: (usize, Option<Place>),
}

/// Is called now and then with the offset in the file, and with the transcript so far, which it may
/// take away.
type OnProgress<'a> = &'a (dyn Fn(usize, &mut Vec<u8>) + Sync);

/// A command, message or query of a batch file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) case: usize,
    pub(crate) line: usize,
}

/// The tables of one case, and some of what it sends.
pub(crate) enum Case {
    /// With the ports that commands come in on.
    Outernet { table: Table, inputs: Vec<Port> },
    /// Port `n` of each MTA leads to the `n`th. A message is its first MTA and its address.
    Mta { mtas: Vec<(Name, Table)>, messages: Vec<(usize, String)> },
    /// Port `n` leads to the `n`th hop.
    Portal { table: Table, hops: Vec<Ipv4Addr>, queries: Vec<Ipv4Addr> },
}

/// Of a case's messages or queries, [`Case`] has at most so many.
const EXAMPLES: usize = 5;

impl<'a> Playback<'a> {
    pub(crate) fn new(on_progress: OnProgress<'a>) -> Self {
        Self {
            transcript: Vec::new(),
            note: None,
            diagram: None,
            on_progress,
            steps: 0,
            watched: (usize::MAX, None),
        }
    }

    /// Whether something besides the transcript follows each item in its turn.
    fn needs_one_pass(&self) -> bool {
        self.diagram.is_some() || self.watched.0 != usize::MAX
    }

    /// The transcript has all that comes of the file up to the item at `offset`, in this `case`.
    #[inline]
    fn reached(&mut self, source: &Source, case: usize, offset: usize) {
        self.steps += 1;
        if self.steps.is_multiple_of(256) {
            (self.on_progress)(offset, &mut self.transcript);
        }
        if self.transcript.len() > self.watched.0 {
            self.watched = (usize::MAX, Some(Place { case, line: source.line_of(offset) }));
        }
    }
}

impl Batch {
    pub(crate) const LARGEST_FILE: ByteSize = ByteSize::gib(1);

    /// Reads a batch file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, FileError> {
        Self::new(Source::open(path.as_ref(), Self::LARGEST_FILE)?, None)
    }

    /// Takes the bytes of a batch file.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, FileError> {
        Self::new(Source::read("batch", bytes, Self::LARGEST_FILE)?, None)
    }

    pub(crate) fn new(mut source: Source, format: Option<Format>) -> Result<Self, FileError> {
        if source.bytes().trim_ascii().is_empty() {
            return Err(FileError::whole_file(source.name(), "is empty"));
        }
        let format = format.or_else(|| Format::has_headers(&source).then_some(Format::Outernet));
        // In an outernet case, every byte is the protocol's.
        if format != Some(Format::Outernet) {
            source.unbreak_spaces();
        }
        Ok(Self { format: format.unwrap_or_else(|| Format::without_headers(&source)), source })
    }

    /// Plays the file through real nodes on loopback sockets, and gives the transcript.
    pub async fn replay(&self) -> Result<Vec<u8>, ReplayError> {
        let mut playback = Playback::new(&|_, _| {});
        self.play(Mode::Sockets, &mut playback).await?;
        Ok(playback.transcript)
    }

    /// Gives the same transcript from the same engine, with no sockets and no runtime.
    pub fn replay_offline(&self) -> Result<Vec<u8>, ReplayError> {
        let mut playback = Playback::new(&|_, _| {});
        self.play_offline(&mut playback).map(|()| playback.transcript)
    }

    fn play_offline(&self, playback: &mut Playback<'_>) -> Result<(), ReplayError> {
        let played =
            pin!(self.play(Mode::Offline, playback)).poll(&mut Context::from_waker(Waker::noop()));
        let Poll::Ready(played) = played else { unreachable!("an offline driver never waits") };
        played
    }

    /// What gives the byte at `offset` of the transcript. `None` past its end.
    pub(crate) fn place_of(&self, offset: usize) -> Option<Place> {
        let mut playback = Playback { watched: (offset, None), ..Playback::new(&|_, _| {}) };
        self.play_offline(&mut playback).ok().and(playback.watched.1)
    }

    /// Gives each case to `take`. A broken file is an error, also if the fault is in a later case.
    pub(crate) fn read_cases(&self, take: &mut dyn FnMut(Case)) -> Result<(), FileError> {
        match self.format {
            Format::Outernet => outernet::read_cases(&self.source, take),
            Format::Mta => mta::read_cases(&self.source, take),
            Format::Portal => portal::read_cases(&self.source, take),
        }
    }

    pub(crate) fn format(&self) -> Format {
        self.format
    }

    pub(crate) fn size(&self) -> usize {
        self.source.bytes().len()
    }

    pub(crate) async fn play(
        &self,
        mode: Mode,
        playback: &mut Playback<'_>,
    ) -> Result<(), ReplayError> {
        if mode == Mode::Sockets {
            // A fault near the end of the file need not wait for all the traffic before it.
            self.read_cases(&mut drop)?;
        }
        match self.format {
            Format::Outernet => outernet::play(&self.source, mode, playback).await,
            Format::Portal => portal::play(&self.source, mode, playback).await,
            Format::Mta => mta::play(&self.source, mode, playback).await,
        }
    }
}
