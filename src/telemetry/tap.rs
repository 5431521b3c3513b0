//! A connection to a peer that no recording covers, with what passes on it put into ours.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::recording::{ConnectionRecorder, Happening};
use crate::{
    protocol::{Caller, Codec, Command, Frame, Mode, With},
    transport::{Duplex, Stream},
};

/// Of a command or a reply.
const LONGEST_LINE: usize = 4096;

pub(crate) struct Tap {
    stream: Stream,
    recorder: ConnectionRecorder,
    codec: Codec,
    /// What was written, and is no whole frame yet.
    written: Vec<u8>,
    /// The start of a reply.
    read: Vec<u8>,
    unanswered: usize,
    phase: Phase,
}

#[derive(PartialEq, Eq)]
enum Phase {
    Lines,
    /// The next `TO` opens a stream, a call or a report, if the peer knows `WITH`.
    Announced,
    /// That `TO` has gone out.
    Asked,
    Raw,
}

impl Tap {
    pub(crate) fn new(stream: Stream, recorder: ConnectionRecorder) -> Self {
        let (codec, phase) = (Codec::new(LONGEST_LINE), Phase::Lines);
        Self {
            stream,
            recorder,
            codec,
            written: Vec::new(),
            read: Vec::new(),
            unanswered: 0,
            phase,
        }
    }

    fn on_written(&mut self, bytes: &[u8]) {
        if matches!(self.phase, Phase::Asked | Phase::Raw) {
            return;
        }
        self.written.extend_from_slice(bytes);
        let mut rest = &self.written[..];
        while self.phase != Phase::Asked {
            let before = rest;
            let Some(frame) = self.codec.next(&mut rest) else { break };
            self.recorder.frame(frame, &before[..before.len() - rest.len()]);
            let Frame::Command(command) = frame else { continue };
            self.unanswered += 1;
            let is_raw =
                |with: With| matches!(with.mode, Mode::Answer | Mode::Stream | Mode::Status);
            match command {
                Command::With(words) if With::parse(words, Caller::Neighbour).is_ok_and(is_raw) => {
                    self.phase = Phase::Announced;
                }
                Command::To(_) if self.phase == Phase::Announced => self.phase = Phase::Asked,
                _ => {}
            }
        }
        self.written.drain(..self.written.len() - rest.len());
    }

    fn on_read(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            if self.phase == Phase::Raw {
                return;
            }
            self.read.extend(piece.iter().take(LONGEST_LINE - self.read.len()));
            if piece.ends_with(b"\n") {
                self.end_reply();
            }
        }
    }

    fn end_reply(&mut self) {
        let line = String::from_utf8_lossy(self.read.trim_ascii_end()).into_owned();
        self.read.clear();
        self.unanswered = self.unanswered.saturating_sub(1);
        let is_accepted = line.starts_with('1');
        self.recorder.add(Happening::Reply { line, path: None });
        match self.phase {
            Phase::Announced if !is_accepted => self.phase = Phase::Lines,
            Phase::Asked if self.unanswered == 0 && is_accepted => {
                self.phase = Phase::Raw;
                self.recorder.add(Happening::Raw);
            }
            Phase::Asked if self.unanswered == 0 => self.phase = Phase::Lines,
            _ => {}
        }
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        // A reply that lacks its line end is just what its author needs to see.
        if !self.read.is_empty() {
            self.end_reply();
        }
    }
}

impl Duplex for Tap {
    fn beneath(&self) -> Option<&dyn Duplex> {
        Some(&*self.stream)
    }

    fn is_faulty(&self) -> bool {
        self.stream.is_faulty()
    }
}

impl AsyncRead for Tap {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.on_read(&buffer.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tap {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let length = ready!(Pin::new(&mut self.stream).poll_write(cx, bytes))?;
        self.on_written(&bytes[..length]);
        Poll::Ready(Ok(length))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
