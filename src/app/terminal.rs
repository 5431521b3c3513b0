//! A port with no peer: what is routed there is written to its oldest receiver.
//!
//! Sessions post whole commands to the [`Terminal`]. The connection that is its oldest
//! [`Receiver`] takes them one at a time and writes them to its own socket.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    task::{Context, Waker},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::oneshot, time::timeout};

use super::budget::Share;
use crate::{
    protocol::{BODY_END, DATA_LINE, QUIT_LINE},
    transport::BufferedStream,
};

/// Only `QUIT` is posted with no sender waiting, so only it needs this bound.
const MOST_QUEUED: usize = 65_536;

pub(crate) enum TerminalFrame {
    To { destination: Box<str>, after_quit: bool },
    Data { destination: Box<str>, body: Vec<u8>, share: Share },
    Quit,
}

/// Why a frame was not, or may not have been, written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Undelivered {
    #[error("nobody is connected to this terminal")]
    NoReceiver,
    #[error("the terminal's receiver left")]
    ReceiverLeft,
    #[error("the terminal's receiver is not reading")]
    NeverStarted,
    #[error("the terminal's receiver is reading too slowly")]
    StillWriting,
}

struct Posted {
    ticket: u64,
    frame: TerminalFrame,
    written: oneshot::Sender<()>,
}

#[derive(Default)]
pub(crate) struct Terminal(Mutex<State>);

#[derive(Default)]
struct State {
    /// By the age of their connections.
    receivers: BTreeMap<u64, Waker>,
    queue: VecDeque<Posted>,
    tickets: u64,
    bodies_coming: usize,
}

impl State {
    fn wake_oldest(&self) {
        self.receivers.values().take(1).for_each(Waker::wake_by_ref);
    }

    fn post(&mut self, frame: TerminalFrame) -> Result<(u64, oneshot::Receiver<()>), Undelivered> {
        if self.receivers.is_empty() {
            return Err(Undelivered::NoReceiver);
        }
        let (written, outcome) = oneshot::channel();
        self.tickets += 1;
        self.queue.push_back(Posted { ticket: self.tickets, frame, written });
        self.wake_oldest();
        Ok((self.tickets, outcome))
    }
}

impl Terminal {
    pub(crate) fn has_receiver(&self) -> bool {
        !self.0.lock().receivers.is_empty()
    }

    /// Waits until all of `frame` has been handed to a receiver's socket.
    pub(crate) async fn write(
        &self,
        frame: TerminalFrame,
        wait: Duration,
    ) -> Result<(), Undelivered> {
        let (ticket, outcome) = self.0.lock().post(frame)?;
        match timeout(wait, outcome).await {
            Ok(outcome) => outcome.map_err(|_| Undelivered::ReceiverLeft),
            Err(_) => {
                let queue = &mut self.0.lock().queue;
                let queued = queue.binary_search_by_key(&ticket, |posted| posted.ticket);
                let withdrawn = queued.ok().and_then(|position| queue.remove(position));
                Err(withdrawn.map_or(Undelivered::StillWriting, |_| Undelivered::NeverStarted))
            }
        }
    }

    pub(crate) fn quit(&self) {
        let mut state = self.0.lock();
        if state.queue.len() < MOST_QUEUED {
            // With no receiver there is nobody to tell.
            _ = state.post(TerminalFrame::Quit);
        }
    }
}

/// A body on its way to a terminal. A draining node keeps the receivers until there is none.
pub(crate) struct Expected(pub(crate) Arc<Terminal>);

impl Expected {
    pub(crate) fn new(terminal: &Arc<Terminal>) -> Self {
        terminal.0.lock().bodies_coming += 1;
        Self(terminal.clone())
    }
}

impl Drop for Expected {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.bodies_coming -= 1;
        state.wake_oldest();
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    /// Has yet to show whether it is a person or a program that sends `VIA`.
    Candidate,
    Receiving,
    Retired,
}

/// A connection to a terminal port, in its part as a receiver.
pub(crate) struct Receiver {
    terminal: Arc<Terminal>,
    serial: u64,
    status: Status,
    /// The name in the last `TO` written, unless a `QUIT` has followed.
    pointing_at: Option<Box<str>>,
    unanswered: u64,
    writing: Option<Writing>,
}

struct Writing {
    ends_at: u64,
    written: oneshot::Sender<()>,
    _share: Option<Share>,
}

impl Receiver {
    /// A connection that says nothing for this long is taken for someone waiting to receive.
    pub(crate) const SILENCE: Duration = Duration::from_millis(250);

    pub(crate) fn new(terminal: Arc<Terminal>, serial: u64) -> Self {
        let status = Status::Candidate;
        Self { terminal, serial, status, pointing_at: None, unanswered: 0, writing: None }
    }

    pub(crate) fn is_candidate(&self) -> bool {
        self.status == Status::Candidate
    }

    pub(crate) fn start(&mut self, cx: &Context<'_>) {
        if self.is_candidate() {
            self.status = Status::Receiving;
            self.terminal.0.lock().receivers.insert(self.serial, cx.waker().clone());
        }
    }

    /// Takes no more frames. One that is being written is finished.
    pub(crate) fn retire(&mut self) {
        if std::mem::replace(&mut self.status, Status::Retired) == Status::Receiving {
            let mut state = self.terminal.0.lock();
            state.receivers.remove(&self.serial);
            if state.receivers.is_empty() {
                state.queue.clear();
            }
            state.receivers.values().take(1).for_each(Waker::wake_by_ref);
        }
    }

    /// Whether a three-digit line answers something written, and so gets no reply.
    pub(crate) fn takes_answer(&mut self) -> bool {
        let owed = self.unanswered > 0;
        self.unanswered -= u64::from(owed);
        owed
    }

    /// Whether a draining node must keep this connection.
    pub(crate) fn is_needed(&self) -> bool {
        let state = self.terminal.0.lock();
        self.is_oldest(&state) && (state.bodies_coming > 0 || !state.queue.is_empty())
    }

    /// How much of what `wire` has yet to write belongs to a frame.
    pub(crate) fn unwritten(&self, wire: &BufferedStream) -> usize {
        self.writing
            .as_ref()
            .map_or(0, |writing| writing.ends_at.saturating_sub(wire.written()) as usize)
    }

    /// Confirms the frame that `wire` has written, queues the next, and says whether it did either.
    pub(crate) fn serve(&mut self, wire: &mut BufferedStream) -> bool {
        let finished = self.writing.take_if(|writing| wire.written() >= writing.ends_at);
        let confirmed = finished.map(|writing| writing.written.send(())).is_some();
        if self.status != Status::Receiving || wire.unsent() > 0 {
            return confirmed;
        }
        let mut state = self.terminal.0.lock();
        let next = if self.is_oldest(&state) { state.queue.pop_front() } else { None };
        drop(state);
        let Some(Posted { frame, written, .. }) = next else { return confirmed };
        let (bytes, _share) = self.unpack(frame);
        self.writing =
            Some(Writing { ends_at: wire.written() + bytes.len() as u64, written, _share });
        *wire.queue() = bytes;
        true
    }

    fn is_oldest(&self, state: &State) -> bool {
        state.receivers.keys().next() == Some(&self.serial)
    }

    fn unpack(&mut self, frame: TerminalFrame) -> (Vec<u8>, Option<Share>) {
        let mut lines = Vec::new();
        match frame {
            TerminalFrame::Quit => self.point_at(None, &mut lines),
            TerminalFrame::To { destination, after_quit } => {
                if after_quit {
                    self.point_at(None, &mut lines);
                }
                self.point_at(Some(destination), &mut lines);
            }
            TerminalFrame::Data { destination, mut body, share } => {
                if self.pointing_at.as_ref() != Some(&destination) {
                    self.point_at(Some(destination), &mut lines);
                }
                self.unanswered += 1;
                lines.extend_from_slice(DATA_LINE);
                body.splice(..0, lines);
                body.extend_from_slice(BODY_END);
                return (body, Some(share));
            }
        }
        (lines, None)
    }

    fn point_at(&mut self, destination: Option<Box<str>>, lines: &mut Vec<u8>) {
        match &destination {
            Some(destination) => lines.extend_from_slice(format!("TO:{destination}\n").as_bytes()),
            None => lines.extend_from_slice(QUIT_LINE),
        }
        self.pointing_at = destination;
        self.unanswered += 1;
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.retire();
    }
}
