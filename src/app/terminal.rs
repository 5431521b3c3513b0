//! A port with no peer: what is routed there is written to its oldest receiver.
//!
//! Sessions queue whole commands at the [`Terminal`]. The connection that is its oldest
//! [`Receiver`] takes them one at a time and writes them to its own socket.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    task::{Context, Waker},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::oneshot, time::timeout};

use super::{
    budget::Share,
    held::{Form, HeldBody, held},
    sink::{Outcome, Sink, SinkContext},
};
use crate::{
    engine::{ReceiverRole, ReceiverState, TerminalCommand},
    protocol::{Code, Command, Endpoint, Reply},
    telemetry::Topic,
    transport::{BufferedStream, Progress},
};

/// Only `QUIT` is queued with no sender waiting, so only it needs this bound.
const MOST_QUEUED: usize = 65_536;

/// Why a command was not, or may not have been, written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
enum Unwritten {
    #[error("nobody is connected to this terminal")]
    NoReceiver,
    #[error("the terminal's receiver left")]
    ReceiverLeft,
    #[error("the terminal's receiver is not reading")]
    NeverStarted,
    #[error("the terminal's receiver is reading too slowly")]
    StillWriting,
}

/// A command on its way to a receiver.
struct TerminalFrame {
    ticket: u64,
    command: TerminalCommand,
    share: Option<Share>,
    written: oneshot::Sender<()>,
}

/// The receivers of one terminal port, and what waits for them.
pub(crate) struct Terminal(Mutex<State>);

struct State {
    address: Endpoint,
    /// By the age of their connections.
    receivers: BTreeMap<u64, Waker>,
    queue: VecDeque<TerminalFrame>,
    tickets: u64,
    bodies_coming: usize,
}

impl State {
    fn wake_oldest(&self) {
        self.receivers.values().take(1).for_each(Waker::wake_by_ref);
    }

    fn push(
        &mut self,
        command: TerminalCommand,
        share: Option<Share>,
    ) -> Result<(u64, oneshot::Receiver<()>), Unwritten> {
        if self.receivers.is_empty() {
            return Err(Unwritten::NoReceiver);
        }
        let (written, outcome) = oneshot::channel();
        self.tickets += 1;
        self.queue.push_back(TerminalFrame { ticket: self.tickets, command, share, written });
        self.wake_oldest();
        Ok((self.tickets, outcome))
    }
}

impl Terminal {
    pub(crate) fn new(address: Endpoint) -> Self {
        let (receivers, queue) = Default::default();
        Self(Mutex::new(State { address, receivers, queue, tickets: 0, bodies_coming: 0 }))
    }

    pub(crate) fn set_address(&self, address: Endpoint) {
        self.0.lock().address = address;
    }

    pub(super) async fn open(&self, context: &SinkContext, after_quit: bool) -> Result<(), Reply> {
        let destination = context.heading.destination.clone();
        let wait = context.share_of(context.limits.answer_timeout);
        let written = self.write(TerminalCommand::To { destination, after_quit }, None, wait).await;
        written.map_err(|why| {
            if why != Unwritten::NoReceiver {
                context.log.warn(Topic::Terminal, context.port, why);
            }
            self.refusal(context, Code::Unreachable, why)
        })
    }

    pub(super) fn begin(
        self: &Arc<Self>,
        context: &Arc<SinkContext>,
    ) -> Result<Box<dyn Sink>, Reply> {
        if self.0.lock().receivers.is_empty() {
            return Err(self.refusal(context, Code::Unreachable, Unwritten::NoReceiver));
        }
        let expected = ExpectedBody::new(self);
        Ok(held(context, Form::AsSent, move |context, body| {
            Outcome::later(async move { expected.0.deliver(&context, body).await })
        }))
    }

    async fn deliver(&self, context: &SinkContext, body: HeldBody) -> Result<(), Reply> {
        let destination = context.heading.destination.clone();
        let command = TerminalCommand::Data { destination, body: body.bytes };
        let written = self.write(command, Some(body.share), context.delivery_timeout()).await;
        written.map_err(|why| match why {
            Unwritten::StillWriting => self.refusal(context, Code::Unconfirmed, why),
            _ => self.refusal(context, Code::Unreachable, why),
        })
    }

    /// The sender's reply. A missing receiver is logged with the way to mend it.
    fn refusal(&self, context: &SinkContext, code: Code, why: Unwritten) -> Reply {
        if why == Unwritten::NoReceiver {
            let netcat = self.0.lock().address.netcat();
            let event = format!("this terminal has no receiver; to be one, run: {netcat}");
            context.log.warn(Topic::Terminal, context.port, event);
        }
        Reply::from(code).because(why)
    }

    /// Waits until all of `command` has been handed to a receiver's socket.
    async fn write(
        &self,
        command: TerminalCommand,
        share: Option<Share>,
        wait: Duration,
    ) -> Result<(), Unwritten> {
        let (ticket, outcome) = self.0.lock().push(command, share)?;
        match timeout(wait, outcome).await {
            Ok(outcome) => outcome.map_err(|_| Unwritten::ReceiverLeft),
            Err(_) => {
                let queue = &mut self.0.lock().queue;
                let queued = queue.binary_search_by_key(&ticket, |frame| frame.ticket);
                let withdrawn = queued.ok().and_then(|position| queue.remove(position));
                Err(withdrawn.map_or(Unwritten::StillWriting, |_| Unwritten::NeverStarted))
            }
        }
    }

    pub(super) fn quit(&self) {
        let mut state = self.0.lock();
        if state.queue.len() < MOST_QUEUED {
            // With no receiver there is nobody to tell.
            _ = state.push(TerminalCommand::Quit, None);
        }
    }
}

/// A body on its way to a terminal. A draining node keeps the receivers until there is none.
struct ExpectedBody(Arc<Terminal>);

impl ExpectedBody {
    fn new(terminal: &Arc<Terminal>) -> Self {
        terminal.0.lock().bodies_coming += 1;
        Self(terminal.clone())
    }
}

impl Drop for ExpectedBody {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.bodies_coming -= 1;
        state.wake_oldest();
    }
}

/// A connection to a terminal port, which may take what is queued there.
pub(crate) struct Receiver {
    terminal: Arc<Terminal>,
    serial: u64,
    state: ReceiverState,
    writing: Option<Writing>,
}

struct Writing {
    ends_at: u64,
    written: oneshot::Sender<()>,
    _share: Option<Share>,
}

impl Receiver {
    pub(crate) fn new(terminal: Arc<Terminal>, serial: u64) -> Self {
        Self { terminal, serial, state: ReceiverState::new(), writing: None }
    }

    pub(crate) fn is_candidate(&self) -> bool {
        self.state.role() == ReceiverRole::Candidate
    }

    pub(crate) fn on_silence(&mut self, cx: &Context<'_>) {
        self.change(cx.waker(), ReceiverState::on_silence);
    }

    /// Gives `command` back, unless it answers something written, and so gets no reply.
    pub(crate) fn on_command<B>(
        &mut self,
        cx: &Context<'_>,
        command: Command<B>,
    ) -> Option<Command<B>> {
        self.change(cx.waker(), |state| state.on_command(command))
    }

    /// Takes no more frames. One that is being written is finished.
    pub(crate) fn stop_receiving(&mut self) {
        self.change(Waker::noop(), ReceiverState::stop_receiving);
    }

    /// Keeps the terminal's list of receivers in step with a change of role.
    fn change<T>(&mut self, waker: &Waker, change: impl FnOnce(&mut ReceiverState) -> T) -> T {
        let received = self.state.role().receives();
        let result = change(&mut self.state);
        match (received, self.state.role().receives()) {
            (false, true) => {
                _ = self.terminal.0.lock().receivers.insert(self.serial, waker.clone())
            }
            (true, false) => {
                let mut terminal = self.terminal.0.lock();
                terminal.receivers.remove(&self.serial);
                if terminal.receivers.is_empty() {
                    terminal.queue.clear();
                }
                terminal.wake_oldest();
            }
            _ => {}
        }
        result
    }

    /// Whether a draining node must keep this connection.
    pub(crate) fn is_needed(&self) -> bool {
        let state = self.terminal.0.lock();
        self.is_oldest(&state) && (state.bodies_coming > 0 || !state.queue.is_empty())
    }

    /// How much of what `stream` has yet to write belongs to a frame.
    pub(crate) fn unwritten(&self, stream: &BufferedStream) -> usize {
        let left = |writing: &Writing| writing.ends_at.saturating_sub(stream.written()) as usize;
        self.writing.as_ref().map_or(0, left)
    }

    /// Confirms the frame that `stream` has written, and queues the next.
    pub(crate) fn serve(&mut self, stream: &mut BufferedStream) -> Progress {
        let finished = self.writing.take_if(|writing| stream.written() >= writing.ends_at);
        let confirmed = Progress::made_if(finished.map(|frame| frame.written.send(())).is_some());
        if !self.state.role().receives() || stream.unsent() > 0 {
            return confirmed;
        }
        let mut state = self.terminal.0.lock();
        let next = if self.is_oldest(&state) { state.queue.pop_front() } else { None };
        drop(state);
        let Some(TerminalFrame { command, share, written, .. }) = next else { return confirmed };
        self.state.write(command, stream.queue());
        let ends_at = stream.written() + stream.unsent() as u64;
        self.writing = Some(Writing { ends_at, written, _share: share });
        Progress::Made
    }

    fn is_oldest(&self, state: &State) -> bool {
        state.receivers.keys().next() == Some(&self.serial)
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.stop_receiving();
    }
}
