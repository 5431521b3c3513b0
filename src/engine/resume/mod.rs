//! A two-way stream of bytes that outlives the connections which carry it. Each of those is a *path*.
//!
//! The stream's user calls `write`, `read`, `finish` and `close`. Its driver brings what a path
//! delivers to `on_input`, sends what `transmit` gives, and calls `on_new_path` before it uses any
//! path but the first. On a new path each end says how much it has, and the other goes on from there.

mod budget;
#[cfg(any(test, fuzzing))]
mod exercise;
mod incoming;
mod liveness;
mod outgoing;
#[cfg(test)]
mod tests;

use std::time::Duration;

use bytes::Bytes;

pub(crate) use budget::WindowBudget;
#[cfg(any(test, fuzzing))]
pub(crate) use exercise::exercise;
use incoming::Incoming;
pub(crate) use liveness::{Liveness, Watch};
use outgoing::Outgoing;

use crate::protocol::{Mode, Segment, UnknownSegment};

/// Which end of a stream this is. The first opens its paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SealSide {
    First,
    Last,
}

/// Why a stream has ended early.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum SealError {
    #[error("this node has aborted the sealed stream")]
    Aborted,
    #[error("the other end has reset the sealed stream")]
    Reset,
    #[error("the other end has restarted")]
    Restarted,
    #[error("a reload no longer allows the sealed stream")]
    Revoked,
    #[error("the sealed stream has lost its path")]
    PathLost,
    #[error("the sealed stream found no new path within {0:.1?}")]
    NoPath(Duration),
    #[error("the other end of the sealed stream sent {0}")]
    Violation(Violation),
}

/// What an end must never send.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Violation {
    #[error("a count outside the buffer")]
    CountOutsideBuffer,
    #[error("data that it had no credit for")]
    DataWithoutCredit,
    #[error("a segment that is unknown or out of turn")]
    OutOfTurn,
}

/// Bytes for the path, in the order of the fields.
#[derive(Debug, Default)]
pub(crate) struct Transmit {
    before: Vec<u8>,
    data: Vec<Bytes>,
    after: Vec<u8>,
}

impl Transmit {
    pub(crate) fn parts(&self) -> impl Iterator<Item = &[u8]> {
        let data = self.data.iter().map(|chunk| &chunk[..]);
        [&self.before[..]].into_iter().chain(data).chain([&self.after[..]])
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.before.is_empty() && self.after.is_empty()
    }
}

/// One end of a resumable stream.
#[derive(Debug)]
pub(crate) struct Resumable {
    side: SealSide,
    outgoing: Outgoing,
    incoming: Incoming,
    path: PathState,
    cut: Option<SealError>,
    /// Its user has gone.
    is_closed: bool,
    /// It needs no path any more.
    is_over: bool,
}

/// What a stream forgets with its path.
#[derive(Debug, Default)]
struct PathState {
    /// The start of a segment.
    fragment: Vec<u8>,
    /// How many bytes of a [`Segment::Data`] are still to come.
    data_left: usize,
    /// The other end has yet to say where to go on.
    awaits_count: bool,
    has_sent_reset: bool,
}

impl Resumable {
    pub(crate) fn new(side: SealSide, budget: &WindowBudget) -> Self {
        Self {
            side,
            outgoing: Outgoing::new(budget),
            incoming: Incoming::new(budget),
            path: PathState::default(),
            cut: None,
            is_closed: false,
            is_over: false,
        }
    }

    /// Takes what there is room for. That may be nothing, until input or a transmit makes room.
    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<usize, SealError> {
        match self.cut {
            Some(cut) => Err(cut),
            None if self.outgoing.is_finished() => Err(SealError::Aborted),
            None => Ok(self.outgoing.write(bytes)),
        }
    }

    /// Gives `take` at most `most` bytes, and returns how many: 0 at a clean end, and `None` if
    /// more must come first. What came before a cut is read before it.
    pub(crate) fn read(
        &mut self,
        most: usize,
        take: impl FnMut(&[u8]),
    ) -> Result<Option<usize>, SealError> {
        if self.incoming.unread() > 0 || self.incoming.is_at_end() {
            return Ok(Some(self.incoming.read(most, take)));
        }
        self.cut.map_or(Ok(None), Err)
    }

    /// Ends this direction cleanly. Tells whether the other end has read all of it.
    pub(crate) fn finish(&mut self) -> Result<bool, SealError> {
        if self.outgoing.is_delivered() {
            return Ok(true);
        }
        if let Some(cut) = self.cut {
            return Err(cut);
        }
        self.outgoing.finish();
        Ok(false)
    }

    /// The user has gone. What it wrote is still sent. As with TCP, a reset follows that if the
    /// user `aborts`, or leaves input unread.
    pub(crate) fn close(&mut self, aborts: bool) {
        self.is_closed = true;
        if aborts || self.incoming.unread() > 0 {
            self.cut.get_or_insert(SealError::Aborted);
        }
        _ = self.finish();
    }

    /// Ends the stream at once, without a word to the other end.
    pub(crate) fn abandon(&mut self, cut: SealError) {
        if !self.is_over {
            self.cut.get_or_insert(cut);
            self.outgoing.discard();
            self.is_over = true;
        }
    }

    /// Notes that a session in `mode` begins. A tunnel gets credit before it asks, since that would
    /// cost it a round trip. If it stays slow, it gives the credit back at its next beat.
    pub(crate) fn on_session(&mut self, mode: Mode) {
        if mode == Mode::Stream {
            self.incoming.give_head_start();
        }
    }

    pub(crate) fn side(&self) -> SealSide {
        self.side
    }

    pub(crate) fn cut(&self) -> Option<SealError> {
        self.cut
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Whether the driver may leave, once it has sent what it was given.
    pub(crate) fn is_over(&self) -> bool {
        self.is_over
    }

    /// Whether the other end has been heard on the present path, if that is not the first.
    pub(crate) fn is_in_step(&self) -> bool {
        !self.path.awaits_count
    }

    /// A counter that moves when bytes get through, in either direction.
    pub(crate) fn progress(&self) -> u64 {
        self.incoming.count() + self.outgoing.acknowledged()
    }

    /// A counter that moves when it is given bytes to send, or receives any.
    pub(crate) fn traffic(&self) -> u64 {
        self.incoming.count() + self.outgoing.written()
    }

    /// Asks the other end for a sign of life.
    pub(crate) fn ping(&mut self) {
        self.outgoing.ping();
    }

    /// The memory that its buffers take.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn held(&self) -> usize {
        self.outgoing.held() + self.incoming.unread()
    }

    /// Nothing more may come from the old path after this.
    pub(crate) fn on_new_path(&mut self) {
        self.path = PathState { awaits_count: true, ..PathState::default() };
        self.incoming.on_new_path();
        self.outgoing.on_new_path();
    }

    /// A heartbeat has passed, so the other end is due a sign of life.
    pub(crate) fn on_beat(&mut self) {
        self.incoming.ask_for_ack();
        self.outgoing.on_beat();
    }

    /// Takes the path's next bytes, cut anywhere.
    pub(crate) fn on_input(&mut self, mut input: &[u8]) {
        while !input.is_empty() && self.is_listening() {
            if let Err(violation) = self.take_some(&mut input) {
                self.on_cut(SealError::Violation(violation));
            }
        }
    }

    fn is_listening(&self) -> bool {
        !self.is_over && matches!(self.cut, None | Some(SealError::Aborted))
    }

    fn take_some(&mut self, input: &mut &[u8]) -> Result<(), Violation> {
        if self.path.data_left > 0 {
            let data;
            (data, *input) = input.split_at(self.path.data_left.min(input.len()));
            self.path.data_left -= data.len();
            if self.is_closed {
                self.cut = Some(SealError::Aborted);
                return Ok(());
            }
            return self.incoming.on_data(data);
        }
        let known = self.path.fragment.len();
        self.path.fragment.extend(input.iter().take(Segment::LONGEST));
        match Segment::decode(&self.path.fragment) {
            Err(UnknownSegment) => Err(Violation::OutOfTurn),
            Ok(None) => {
                *input = &[];
                Ok(())
            }
            Ok(Some((segment, length))) => {
                *input = &input[length - known..];
                self.path.fragment.clear();
                self.on_segment(segment)
            }
        }
    }

    fn on_segment(&mut self, segment: Segment) -> Result<(), Violation> {
        match segment {
            Segment::Reset => self.on_cut(SealError::Reset),
            Segment::Done if self.side == SealSide::First && self.incoming.is_at_end() => {
                self.outgoing.on_done()?;
                self.is_over = true;
            }
            Segment::Ack(ack) => {
                self.outgoing.on_ack(ack)?;
                if self.path.awaits_count {
                    self.path.awaits_count = false;
                    self.outgoing.rewind();
                }
            }
            Segment::Done => return Err(Violation::OutOfTurn),
            _ if self.path.awaits_count => return Err(Violation::OutOfTurn),
            Segment::Data(length) => self.path.data_left = length as usize,
            Segment::Finish => self.incoming.on_finish(),
            Segment::Ping => self.incoming.ask_for_ack(),
            Segment::Blocked => self.incoming.on_blocked(),
            Segment::Idle => self.incoming.on_idle(),
        }
        Ok(())
    }

    fn on_cut(&mut self, cut: SealError) {
        self.cut = Some(cut);
        self.outgoing.discard();
        // The last node answers a reset with its own, which the first node waits for.
        self.is_over = cut == SealError::Reset && self.side == SealSide::First;
    }

    /// The segment that ends the stream, if it is due once all else is sent.
    fn last_word(&self) -> Option<Segment> {
        let is_done = self.outgoing.is_delivered() && self.incoming.is_at_end();
        match self.cut {
            Some(_) if self.path.has_sent_reset => None,
            Some(_) => Some(Segment::Reset),
            None => (is_done && self.side == SealSide::Last).then_some(Segment::Done),
        }
    }

    /// Whether [`Self::transmit`] would give anything.
    pub(crate) fn has_output(&self) -> bool {
        if !self.is_listening() {
            return !self.is_over;
        }
        let has_more = self.outgoing.has_output() || self.last_word().is_some();
        self.incoming.is_ack_due() || (self.is_in_step() && has_more)
    }

    /// The next bytes for the path.
    pub(crate) fn transmit(&mut self) -> Transmit {
        let mut out = Transmit::default();
        if !self.has_output() {
            return out;
        }
        if !self.is_listening() {
            Segment::Reset.encode(&mut out.after);
            self.is_over = true;
            return out;
        }
        if self.incoming.is_ack_due() || self.incoming.has_news() {
            Segment::Ack(self.incoming.ack()).encode(&mut out.before);
        }
        if !self.is_in_step() {
            return out;
        }
        self.outgoing.transmit(&mut out);
        if let Some(segment) = self.last_word().filter(|_| !self.outgoing.has_output()) {
            segment.encode(&mut out.after);
            self.path.has_sent_reset = segment == Segment::Reset;
            // If this is lost, the first node resumes, and is told then.
            self.is_over = self.side == SealSide::Last;
        }
        out
    }
}
