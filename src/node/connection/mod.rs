//! One task for one incoming connection.
//!
//! The task owns the session, the onward link and the replies owed, and polls both directions, so
//! that it never stops reading answers while it waits to write. Work that has to be awaited (a
//! dial, a disk, a program) runs as an errand, and input rests until the errand is back.
//!
//! This file is the loop. `commands` and `bodies` act on input, `replies` keeps the answers in
//! order, and `deadlines` bounds every wait.

mod bodies;
mod commands;
mod deadlines;
mod intake;
mod replies;

use std::{
    collections::VecDeque,
    future::poll_fn,
    mem,
    sync::{Arc, atomic::Ordering},
    task::{Context, Poll, Waker},
};

use self::{bodies::Body, commands::Opened, deadlines::Deadlines, intake::Intake};
use super::{
    Node, QUIET,
    config::RuntimeConfig,
    registry::ConnectionPermit,
    telemetry::ConnectionMetrics,
    terminal::{Receiver, Terminal},
    upstream::Link,
};
use crate::{
    engine::{Dialect, Session},
    network::Role,
    protocol::{Code, Codec, Frame, Port, Reply},
    transport::{BoxFuture, BufferedStream, Stream},
};

/// After so many rounds with no wait, other tasks get the thread.
const ROUNDS_IN_A_TURN: usize = 16;

const SHUTTING_DOWN: &str = "shutting down";

pub(super) fn serve(
    permit: ConnectionPermit,
    config: Arc<RuntimeConfig>,
    port: Port,
    stream: Stream,
) -> impl Future<Output = ()> {
    // Boxed, so that the task holds the state once and not again in each driver of the future.
    let mut connection = Box::new(Connection::new(permit, config, port, stream));
    async move {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        connection.permit.set_waker(waker);
        if poll_fn(|cx| connection.poll(cx)).await == Ending::Graceful {
            let (client, _permit) = connection.into_parts();
            Box::pin(client.close(QUIET)).await;
        }
    }
}

struct Connection {
    permit: ConnectionPermit,
    config: Arc<RuntimeConfig>,
    port: Port,
    client: BufferedStream,
    codec: Codec,
    session: Session,
    outlet: Outlet,
    body: Body,
    /// Replies that wait until the link has answered so many bodies.
    held_replies: VecDeque<(u64, Reply)>,
    errand: Option<BoxFuture<Outcome>>,
    receiver: Option<Box<Receiver>>,
    witness: Option<Box<ConnectionMetrics>>,
    deadlines: Deadlines,
    intent: Intent,
    /// A reload has changed where the session should go.
    outdated: bool,
    /// Writing to the client has failed. What it had already sent is still carried out.
    deaf: bool,
}

/// Where the session's commands go.
#[derive(Default)]
enum Outlet {
    /// There is no session, or its link has gone and the next body must dial again.
    #[default]
    None,
    Application,
    Terminal(Arc<Terminal>),
    /// Stays after its session has ended, until every body on it is answered.
    Link(Box<Link>),
}

/// What an errand brings back.
enum Outcome {
    Opened(Opened),
    Spilled { intake: Result<Intake, Reply> },
    HandedOver { port: Port, result: Result<(), Reply> },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Intent {
    Serving,
    /// Finishes the body in flight, refuses new work, and closes as soon as the client pauses.
    Draining,
    /// Takes no more input, and closes when all is answered.
    Finishing,
}

#[derive(PartialEq, Eq)]
enum Ending {
    Graceful,
    Abrupt,
}

impl Connection {
    fn new(
        permit: ConnectionPermit,
        config: Arc<RuntimeConfig>,
        port: Port,
        stream: Stream,
    ) -> Self {
        let node = &permit.node;
        let receiver = config
            .terminals
            .get(&port)
            .map(|terminal| Receiver::new(terminal.clone(), permit.serial));
        Self {
            client: node.wire(port, stream),
            witness: node
                .telemetry
                .as_ref()
                .and_then(|to| ConnectionMetrics::new(to, &node.name, port))
                .map(Box::new),
            codec: Codec::new(config.limits.line),
            session: Session::new(port, config.role(port).map_or(Dialect::Plain, Role::dialect)),
            outlet: Outlet::None,
            body: Body::None,
            held_replies: VecDeque::new(),
            errand: None,
            receiver: receiver.map(Box::new),
            deadlines: Deadlines::default(),
            intent: Intent::Serving,
            outdated: false,
            deaf: false,
            permit,
            config,
            port,
        }
    }

    fn into_parts(self: Box<Self>) -> (BufferedStream, ConnectionPermit) {
        (self.client, self.permit)
    }

    fn node(&self) -> &Arc<Node> {
        &self.permit.node
    }

    /// Tells the telemetry something, if there is one.
    fn report(&mut self, tell: impl FnOnce(&mut ConnectionMetrics)) {
        if let Some(witness) = &mut self.witness {
            tell(witness);
        }
    }

    fn link(&self) -> Option<&Link> {
        if let Outlet::Link(link) = &self.outlet { Some(link) } else { None }
    }

    fn link_mut(&mut self) -> Option<&mut Link> {
        if let Outlet::Link(link) = &mut self.outlet { Some(link) } else { None }
    }

    /// Whether every command so far has its reply.
    fn is_settled(&self) -> bool {
        self.link().is_none_or(Link::is_settled)
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Ending> {
        if self.node().stopping.load(Ordering::Acquire) {
            self.last_words();
            return Poll::Ready(Ending::Abrupt);
        }
        for _ in 0..ROUNDS_IN_A_TURN {
            let mut moved = self.poll_errand(cx);
            self.follow_node();
            moved |= self.poll_answers(cx);
            moved |= self.poll_input(cx);
            moved |= self.link_mut().is_some_and(|link| link.poll_write(cx));
            moved |= self.poll_client_write(cx);
            if moved {
                continue;
            }
            if self.is_finished() {
                return Poll::Ready(if self.deaf { Ending::Abrupt } else { Ending::Graceful });
            }
            if !self.poll_deadlines(cx) {
                return Poll::Pending;
            }
        }
        // A flood in one direction must not hide a silence in the other.
        self.poll_deadlines(cx);
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn is_finished(&self) -> bool {
        self.intent == Intent::Finishing
            && self.errand.is_none()
            && matches!(self.outlet, Outlet::None)
            && self.client.is_flushed()
    }

    fn poll_errand(&mut self, cx: &mut Context<'_>) -> bool {
        let Some(Poll::Ready(outcome)) =
            self.errand.as_mut().map(|errand| errand.as_mut().poll(cx))
        else {
            return false;
        };
        self.errand = None;
        match outcome {
            Outcome::Opened(opened) => self.opened(opened),
            Outcome::Spilled { intake } => self.spilled(intake),
            Outcome::HandedOver { port, result } => self.handed_over(port, result),
        }
        if self.intent == Intent::Finishing {
            self.finish();
        }
        true
    }

    /// Notices a drain or a reload.
    fn follow_node(&mut self) {
        let node = &self.permit.node;
        if self.intent == Intent::Serving && node.draining.load(Ordering::Acquire) {
            self.intent = Intent::Draining;
        }
        if self.errand.is_none()
            && node.config_version.load(Ordering::Acquire) != self.config.version
        {
            let before = mem::replace(&mut self.config, node.config());
            let config = &self.config;
            self.codec.set_line_limit(config.limits.line);
            self.outdated |= self.session.route().is_some_and(|route| {
                self.session.reroute(&config.router()).as_ref() != Ok(route)
                    || !config.keeps_outlet(&before, route.port)
            });
            if !config.keeps_caller(&before, self.port, self.permit.from) {
                self.refuse_body_in_flight("a reload has closed this port to the sender");
                self.finish();
            }
        }
    }

    fn refuse_body_in_flight(&mut self, reason: &str) {
        if self.body.is_wanted() && self.errand.is_none() {
            self.refuse_body(Reply::from(Code::Unreachable).because(reason));
        }
    }

    fn wants_input(&self) -> bool {
        self.intent != Intent::Finishing
            && self.errand.is_none()
            && self.has_room_for_replies()
            && !self.link().is_some_and(|link| link.is_open() && link.is_congested())
    }

    fn poll_input(&mut self, cx: &mut Context<'_>) -> bool {
        if !self.wants_input() {
            return false;
        }
        let onward = if let Outlet::Link(link) = &self.outlet { Some(link.wire()) } else { None };
        let input = match self.client.poll_input_for(cx, onward) {
            Poll::Ready(Ok(Some(input))) => input,
            Poll::Pending if self.intent == Intent::Serving || self.has_work_in_flight() => {
                return false;
            }
            Poll::Pending | Poll::Ready(Ok(None) | Err(_)) => {
                self.finish();
                return true;
            }
        };
        let mut rest = input.bytes();
        if self.client.has_peeked() {
            self.relay_run(cx, &mut rest);
            self.client.settle();
        }
        let starved = self.take_frames(cx, &mut rest);
        let (left, moved) = (rest.len(), rest.len() < input.bytes().len());
        match starved {
            true => self.client.keep_fragment(input, left),
            false => self.client.keep(input, left),
        }
        starved || moved
    }

    fn has_work_in_flight(&self) -> bool {
        self.body.is_wanted()
            || !self.is_settled()
            || self.receiver.as_deref().is_some_and(Receiver::is_needed)
    }

    /// Acts on the frames at the front of `input`. Says whether it stopped for want of bytes.
    fn take_frames(&mut self, cx: &mut Context<'_>, input: &mut &[u8]) -> bool {
        while self.errand.is_none() && self.has_room_for_replies() {
            self.relay_run(cx, input);
            let (mut codec, mut rest) = (self.codec, *input);
            let frame = codec.next(&mut rest);
            match frame {
                Some(Frame::Command(command)) if self.must_wait(command) => return false,
                Some(Frame::Command(command)) => self.command(cx, command),
                Some(Frame::Body { chunk, last }) => self.chunk(chunk, last, codec.body_size()),
                None => {}
            }
            (self.codec, *input) = (codec, rest);
            if frame.is_none() {
                return true;
            }
        }
        false
    }

    /// Takes no more input: an unfinished body goes nowhere, and the session gets its `QUIT`.
    fn finish(&mut self) {
        self.intent = Intent::Finishing;
        if let Some(receiver) = &mut self.receiver {
            receiver.retire();
        }
        if self.errand.is_none() {
            self.abandon_body();
            self.session.close();
            self.report(ConnectionMetrics::session_closed);
            self.close_outlet();
        }
    }

    /// Sends `QUIT` where the session went.
    fn close_outlet(&mut self) {
        match mem::take(&mut self.outlet) {
            Outlet::None | Outlet::Application => {}
            Outlet::Terminal(terminal) => terminal.quit(),
            Outlet::Link(link) if link.is_settled() => {
                link.release(self.node(), &self.config.limits)
            }
            Outlet::Link(mut link) => {
                link.quit();
                self.outlet = Outlet::Link(link);
            }
        }
    }

    /// Tells a sender in mid-body, if the socket takes it at once, that it may safely send again.
    fn last_words(&mut self) {
        self.refuse_body_in_flight(SHUTTING_DOWN);
        if let Some(link) = self.link_mut() {
            link.fail(SHUTTING_DOWN);
        }
        self.poll_answers(&mut Context::from_waker(Waker::noop()));
        self.client.flush_now();
    }
}
