//! One client's connection: its session, the body being read, and the order of its replies.
//!
//! An *outlet* is where the session leads: a next hop, a terminal or an application. The driver
//! owns the outlet and the sockets. It brings input and the outlet's answers here, and carries
//! out each [`Action`].

use std::{iter, mem};

use bytesize::ByteSize;

use super::{
    failure::Failure,
    reply_order::ReplyOrder,
    routing::Router,
    session::{Decision, Ingress, Route, Session},
    upstream::{Answer, Upstream},
};
use crate::protocol::{
    BODY_END, Code, Codec, Command, DATA_LINE, FailureKind, Frame, Mode, Name, Notice, Port, Reply,
};

/// Takes a connection's replies, in the order in which they must be written.
pub(crate) trait Output {
    fn reply(&mut self, reply: &Reply);
    /// `count` bodies in a row were accepted.
    fn confirm(&mut self, code: Code, count: u64);
    fn notice(&mut self, notice: Notice);
    fn event(&mut self, event: Event<'_>);
}

/// Something for the log or the live map.
#[derive(Debug)]
pub(crate) enum Event<'a> {
    /// This node's own table has refused a `TO`.
    NotRouted { destination: &'a [u8], reply: &'a Reply },
    /// A body is over the `message` limit.
    Oversize(&'a Reply),
}

/// What the driver must do to the outlet.
#[derive(Debug, PartialEq, Eq)]
#[must_use]
pub(crate) enum Action<'a> {
    None,
    /// Offer the route to its port, and bring the answer to [`Downstream::opened`].
    /// `may_follow`: the open session goes to that port too, and both are for plain messages.
    Open {
        route: Box<Route>,
        may_follow: bool,
    },
    /// Close the outlet, and then do as for `Open`, for a body with this label.
    Reopen(Box<Route>, Option<&'a [u8]>),
    /// With the words of its label, if it has one.
    BeginBody(Option<&'a [u8]>),
    /// `size` is that of the body so far, unescaped.
    Write {
        chunk: &'a [u8],
        last: bool,
        size: u64,
    },
    /// The body in progress must not be delivered.
    AbortBody,
    /// Send `QUIT`. The outlet stays until it has answered every body.
    Close,
    /// `AbortBody`, then `Close`.
    AbortAndClose,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Decoded<'a> {
    Frame(Frame<&'a [u8]>),
    NeedsInput,
    /// The next frame must wait for an answer from the outlet.
    Blocked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Serving,
    /// Finishes the body in flight, and refuses new work.
    Draining,
    /// Takes no more input, and ends when all is answered.
    Finishing,
    /// Reads no more commands: raw bytes pass between the client and the outlet.
    Tunnel,
}

#[derive(Debug)]
enum State {
    Command,
    Opening(OpenCause),
    /// A body is going to the outlet.
    Carrying,
    /// A body is read to its end and dropped. Then comes the reply, unless that went out early.
    Dropping(Option<Box<Reply>>),
}

/// The command that waits for an outlet.
#[derive(Clone, Copy, Debug)]
enum OpenCause {
    To,
    Data,
}

/// The port outlasts the session, for the bodies that are still to be answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum OutletState {
    Ready(Port),
    /// It has closed or failed, or its route has changed. The next body needs a new one.
    Stale(Port),
}

/// What follows from a look at the client's stream.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ClientCheck {
    Nothing,
    /// Nobody is left to take a call's output, so its program is stopped.
    EndCall,
    /// The client has gone. What it has sent is still delivered.
    Orphan,
    /// The node before is told that this one is at work.
    SayBusy,
}

/// Frames that go to a next hop as they have come.
pub(crate) struct Run<'a> {
    /// As it was before them.
    codec: Codec,
    /// It may go on after them, and what follows a chunk decides where that ends.
    input: &'a [u8],
    length: usize,
    /// How many begin in it.
    pub(crate) bodies: u64,
}

impl<'a> Run<'a> {
    pub(crate) fn bytes(&self) -> &'a [u8] {
        &self.input[..self.length]
    }

    /// Reads the frames again, each with its bytes.
    pub(crate) fn frames(&self) -> impl Iterator<Item = (Frame<&'a [u8]>, &'a [u8])> {
        let (mut codec, mut rest) = (self.codec, self.input);
        let after = self.input.len() - self.length;
        iter::from_fn(move || {
            let wire = Some(rest).filter(|rest| rest.len() > after)?;
            Some((codec.next(&mut rest)?, &wire[..wire.len() - rest.len()]))
        })
    }
}

/// The state of one incoming connection.
#[derive(Debug)]
pub(crate) struct Downstream {
    codec: Codec,
    message_limit: u64,
    session: Session,
    phase: Phase,
    state: State,
    outlet: OutletState,
    /// How far the outlet's session has come from its sender.
    hops: u16,
    order: ReplyOrder,
    /// The connection is ending while its client, a neighbour, takes the session for open.
    owes_closing_notice: bool,
}

impl Downstream {
    pub(crate) fn new(ingress: Ingress, line_limit: usize, message_limit: u64) -> Self {
        Self {
            codec: Codec::for_caller(line_limit, ingress.caller),
            message_limit,
            session: Session::new(ingress),
            phase: Phase::Serving,
            state: State::Command,
            outlet: OutletState::Stale(Port::LOCAL),
            hops: 0,
            order: ReplyOrder::default(),
            owes_closing_notice: false,
        }
    }

    pub(crate) fn set_limits(&mut self, line_limit: usize, message_limit: u64) {
        self.codec.set_line_limit(line_limit);
        self.message_limit = message_limit;
    }

    pub(crate) fn session(&self) -> &Session {
        &self.session
    }

    pub(crate) fn hops(&self) -> usize {
        self.hops.into()
    }

    pub(crate) fn phase(&self) -> Phase {
        self.phase
    }

    /// Whether every command so far has its reply, and no body is on its way to the outlet.
    pub(crate) fn is_settled(&self) -> bool {
        self.order.owed() == 0
    }

    /// Whether the next reply is that of a `TO` which waits for its outlet.
    pub(crate) fn is_opening_for_to(&self) -> bool {
        matches!(self.state, State::Opening(OpenCause::To))
    }

    /// Whether the client has sent all of a command that is still to be answered. It has not waited
    /// for the replies before that, so they may go out together with the next.
    pub(crate) fn awaits_next_reply(&self) -> bool {
        self.is_opening_for_to() || (!self.is_settled() && !self.is_in_body())
    }

    /// Whether a command is in hand that the client may be waiting on. An opening has a timeout of
    /// its own, so only a node before this one need hear of that.
    pub(crate) fn is_at_work(&self) -> bool {
        let is_awaited = matches!(self.state, State::Opening(_)) && self.session.takes_notices();
        !self.is_settled() || self.is_in_body() || is_awaited
    }

    /// `is_flushed`: the client has all that was written, so it cannot know that work goes on.
    pub(crate) fn check_client(&self, has_gone: bool, is_flushed: bool) -> ClientCheck {
        if has_gone && self.session.is_call() {
            ClientCheck::EndCall
        } else if has_gone {
            ClientCheck::Orphan
        } else if is_flushed && self.session.takes_notices() && self.is_at_work() {
            ClientCheck::SayBusy
        } else {
            ClientCheck::Nothing
        }
    }

    pub(crate) fn is_in_body(&self) -> bool {
        matches!(self.state, State::Carrying | State::Dropping(_))
    }

    /// Whether a body is being read that may yet be delivered.
    pub(crate) fn is_carrying(&self) -> bool {
        matches!(self.state, State::Carrying)
    }

    pub(crate) fn wants_input(&self) -> bool {
        matches!(self.phase, Phase::Serving | Phase::Draining)
            && !matches!(self.state, State::Opening(_))
            && self.order.has_room()
    }

    /// The most confirmations that [`Self::answered`] may be given at once.
    pub(crate) fn answers_wanted(&self) -> u64 {
        self.order.until_held()
    }

    /// The outlet takes no more bodies, so the next one must open another.
    pub(crate) fn mark_stale(&mut self) {
        self.outlet = OutletState::Stale(self.outlet_port());
    }

    /// [`Self::mark_stale`] for a path that has failed. The nodes before are told, since the way
    /// round may start at any of them.
    pub(crate) fn on_path_failed(&mut self, out: &mut impl Output) {
        if self.outlet_is_ready() && self.session.takes_notices() {
            out.notice(Notice::Stale);
        }
        self.mark_stale();
    }

    /// For a connection that has answered all that it will: spares the node before a 401.
    pub(crate) fn say_closed(&mut self, out: &mut impl Output) {
        if mem::take(&mut self.owes_closing_notice) {
            out.notice(Notice::Closed);
        }
    }

    fn outlet_port(&self) -> Port {
        let (OutletState::Ready(port) | OutletState::Stale(port)) = self.outlet;
        port
    }

    fn outlet_is_ready(&self) -> bool {
        matches!(self.outlet, OutletState::Ready(_))
    }

    /// Whether a `DATA` that came now would go straight to the outlet.
    fn may_carry(&self) -> bool {
        self.phase == Phase::Serving
            && self.outlet_is_ready()
            && matches!(self.state, State::Command)
    }

    /// Whether the body, as far as `codec` has read it, goes on to the outlet.
    fn carries(&self, codec: &Codec) -> bool {
        self.is_carrying() && codec.body_size() <= self.message_limit
    }

    /// The case of [`Self::command`] and [`Self::chunk`] in which a next hop gets the frames as they
    /// stand. Takes all such frames off the front of `input`, to be sent on in one piece.
    pub(crate) fn relay<'a>(&mut self, input: &mut &'a [u8], upstream: &mut Upstream) -> Run<'a> {
        let mut run = Run { codec: self.codec, input, length: 0, bodies: 0 };
        while upstream.is_open() {
            if self.may_carry() {
                let mut whole = 0;
                let start = run.input.len() - input.len();
                self.codec.skip_short_messages(input, self.message_limit, |end| {
                    whole += 1;
                    upstream.end_in_run(start + end);
                });
                self.order.begin(whole);
                run.bodies += whole;
            }
            let (mut codec, mut rest) = (self.codec, *input);
            let frame = codec.next(&mut rest);
            let used = input.len() - rest.len();
            match frame {
                Some(Frame::Command(Command::Data))
                    if self.may_carry() && used == DATA_LINE.len() =>
                {
                    self.carry();
                    run.bodies += 1;
                }
                Some(Frame::Body { chunk, last })
                    if self.carries(&codec) && used <= chunk.len() + BODY_END.len() =>
                {
                    if last {
                        self.end_body();
                        upstream.end_in_run(run.input.len() - rest.len());
                    }
                }
                _ => break,
            }
            (self.codec, *input) = (codec, rest);
        }
        run.length = run.input.len() - input.len();
        upstream.finish_run(run.length, run.bodies);
        run
    }

    /// Takes the next frame off `input`, for [`Self::command`] or [`Self::chunk`].
    ///
    /// A session moves to another outlet only when every earlier body is answered. That barrier
    /// keeps one connection's messages in order.
    #[inline]
    pub(crate) fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Decoded<'a> {
        if !self.wants_input() {
            return Decoded::Blocked;
        }
        let (mut codec, mut rest) = (self.codec, *input);
        let frame = codec.next(&mut rest);
        let is_barrier = match frame {
            Some(Frame::Command(Command::To(_))) => true,
            Some(Frame::Command(Command::Data | Command::Labelled(_))) => {
                self.session.route().is_some() && !self.outlet_is_ready()
            }
            Some(Frame::Command(command)) => self.session.changes_replies(command),
            _ => false,
        };
        if is_barrier && !self.is_settled() {
            return Decoded::Blocked;
        }
        (self.codec, *input) = (codec, rest);
        frame.map_or(Decoded::NeedsInput, Decoded::Frame)
    }

    pub(crate) fn command<'a>(
        &mut self,
        router: &Router<'_>,
        command: Command<&'a [u8]>,
        out: &mut impl Output,
    ) -> Action<'a> {
        let action = match self.session.command(router, command) {
            Decision::Reply(reply) => {
                if let Command::To(destination) = command {
                    out.event(Event::NotRouted { destination, reply: &reply });
                }
                self.reply(reply, out);
                Action::None
            }
            Decision::Open(route) => self.open(router.name, route, out),
            Decision::Carry(_) => match command {
                Command::Labelled(words) => self.begin_body(router, Some(words), out),
                _ => self.begin_body(router, None, out),
            },
            Decision::DropBody(reply) => {
                self.state = State::Dropping(Some(Box::new(reply)));
                self.after_failed_body(Action::None)
            }
            Decision::End(_, reply) => {
                self.mark_stale();
                self.reply(reply, out);
                Action::Close
            }
        };
        if self.session.takes_labels() {
            self.codec.take_labels();
        }
        if self.session.is_over() { self.finish() } else { action }
    }

    fn open(&mut self, node: &Name, route: Route, out: &mut impl Output) -> Action<'static> {
        self.state = State::Opening(OpenCause::To);
        if self.phase == Phase::Serving {
            let is_for_messages = |route: &Route| route.with.mode == Mode::Messages;
            let may_follow = self.outlet == OutletState::Ready(route.port)
                && is_for_messages(&route)
                && self.session.route().is_some_and(is_for_messages);
            return Action::Open { route: Box::new(route), may_follow };
        }
        self.opened(node, route, shutting_down(), None, out)
    }

    fn begin_body<'a>(
        &mut self,
        router: &Router<'_>,
        label: Option<&'a [u8]>,
        out: &mut impl Output,
    ) -> Action<'a> {
        let refusal = if self.may_carry() {
            self.carry();
            return Action::BeginBody(label);
        } else if self.phase != Phase::Serving {
            self.session.carried(router.name, self.outlet_port(), shutting_down())
        } else {
            match self.session.reroute(router) {
                Ok(route) => {
                    self.state = State::Opening(OpenCause::Data);
                    return Action::Reopen(Box::new(route), label);
                }
                Err(refusal) => refusal,
            }
        };
        self.drop_body_after(refusal, out)
    }

    fn carry(&mut self) {
        self.state = State::Carrying;
        self.order.begin(1);
    }

    /// Gives the reply that was kept for the end of a body which has been dropped.
    fn end_body(&mut self) -> Option<Box<Reply>> {
        match mem::replace(&mut self.state, State::Command) {
            State::Dropping(reply) => reply,
            _ => None,
        }
    }

    /// Settles an [`Action::Open`] or [`Action::Reopen`] with the port's `answer`. If that accepts
    /// the session, the action is for the new outlet, and else for the old one.
    pub(crate) fn opened<'a>(
        &mut self,
        node: &Name,
        route: Route,
        answer: Reply,
        label: Option<&'a [u8]>,
        out: &mut impl Output,
    ) -> Action<'a> {
        let ready = OutletState::Ready(route.port);
        if answer.code.is_accepted() {
            self.hops = route.via.hops().try_into().unwrap_or(u16::MAX);
        }
        if let State::Opening(OpenCause::Data) = mem::replace(&mut self.state, State::Command) {
            if let Err(refusal) = self.session.reopened(node, route, answer) {
                return self.drop_body_after(refusal, out);
            }
            self.outlet = ready;
            self.carry();
            return Action::BeginBody(label);
        }
        let is_tunnel = route.is_tunnel();
        let (ended, reply) = self.session.opened(node, route, answer);
        let is_accepted = reply.code.is_accepted();
        self.reply(reply, out);
        if is_accepted {
            self.outlet = ready;
            if is_tunnel {
                self.phase = Phase::Tunnel;
            }
        } else if self.session.is_over() {
            return self.finish();
        } else if ended.is_some() {
            self.mark_stale();
            return Action::Close;
        }
        Action::None
    }

    #[inline]
    pub(crate) fn chunk<'a>(
        &mut self,
        node: &Name,
        chunk: &'a [u8],
        last: bool,
        out: &mut impl Output,
    ) -> Action<'a> {
        let size = self.codec.body_size();
        let action = match self.state {
            _ if self.carries(&self.codec) => Action::Write { chunk, last, size },
            State::Carrying => {
                let limit = ByteSize(self.message_limit);
                let refusal = Reply::from(Code::OverLimit)
                    .of_kind(FailureKind::Final)
                    .because(format_args!("larger than the message limit of {limit}"));
                out.event(Event::Oversize(&refusal));
                self.refuse_body(node, refusal, out)
            }
            _ => Action::None,
        };
        if last && let Some(reply) = self.end_body() {
            self.reply(*reply, out);
        }
        action
    }

    /// Passes back what the outlet has answered.
    #[inline]
    pub(crate) fn answered(&mut self, node: &Name, answer: Answer, out: &mut impl Output) {
        let port = self.outlet_port();
        let count = match answer {
            Answer::Confirmed(count) => {
                out.confirm(Session::confirmation(port), count);
                count
            }
            Answer::Stored(reply) => {
                out.reply(&self.session.carried(node, port, reply));
                1
            }
            Answer::Refused(refusal) => {
                let reply = self.session.carried(node, port, refusal);
                let is_early = self.is_carrying() && self.order.owed() == 1;
                if is_early && !self.session.takes_early(reply.code) {
                    self.state = State::Dropping(Some(Box::new(reply)));
                } else {
                    out.reply(&reply);
                    if is_early {
                        self.state = State::Dropping(None);
                    }
                }
                // The outlet may be in mid-body. It is released once it has answered them all.
                _ = self.after_failed_body(Action::None);
                1
            }
        };
        self.order.answer(count, |reply| out.reply(reply));
    }

    /// Answers the body in progress, if there is one, with this node's own `refusal`.
    pub(crate) fn refuse_body(
        &mut self,
        node: &Name,
        refusal: Reply,
        out: &mut impl Output,
    ) -> Action<'static> {
        if !self.is_carrying() {
            return Action::None;
        }
        self.drop_body_after(self.session.carried(node, self.outlet_port(), refusal), out)
    }

    fn drop_body_after(&mut self, reply: Reply, out: &mut impl Output) -> Action<'static> {
        let action = match mem::replace(&mut self.state, State::Dropping(None)) {
            State::Carrying => {
                self.order.withdraw();
                Action::AbortBody
            }
            _ => Action::None,
        };
        self.reply(reply, out);
        self.after_failed_body(action)
    }

    /// `action`, and the end of the session if it has ids.
    fn after_failed_body(&mut self, action: Action<'static>) -> Action<'static> {
        if self.session.on_failed_body().is_none() {
            return action;
        }
        self.mark_stale();
        if action == Action::AbortBody { Action::AbortAndClose } else { Action::Close }
    }

    fn reply(&mut self, reply: Reply, out: &mut impl Output) {
        if let Some(reply) = self.order.push(reply) {
            out.reply(&reply);
        }
    }

    pub(crate) fn drain(&mut self) {
        if self.phase == Phase::Serving {
            self.phase = Phase::Draining;
        }
    }

    /// Takes no more input: an unfinished body goes nowhere, and the session gets its `QUIT`.
    pub(crate) fn finish(&mut self) -> Action<'static> {
        self.phase = Phase::Finishing;
        self.owes_closing_notice |= self.session.close().is_some() && self.session.takes_notices();
        self.mark_stale();
        if let State::Carrying = mem::replace(&mut self.state, State::Command) {
            self.order.withdraw();
            return Action::AbortAndClose;
        }
        Action::Close
    }
}

pub(crate) fn shutting_down() -> Reply {
    Reply::from(Code::Unreachable).because(Failure::ShuttingDown)
}
