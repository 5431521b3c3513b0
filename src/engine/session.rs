//! What each command means for a session, and how a client hears the answer.

use std::{mem, str, time::Duration};

use super::{
    in_order::InOrder,
    mesh::Query,
    routing::{Refusal, Router},
    timeouts::hop_timeout,
};
use crate::{
    protocol::{
        Caller, Capabilities, Code, Command, FailureKind, LABELLED_DATA, Label, Mode, Name, Port,
        Reply, Via, With,
    },
    routing::Destination,
};

/// The port that a connection came in on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ingress {
    pub(crate) port: Port,
    pub(crate) capabilities: Capabilities,
    pub(crate) caller: Caller,
}

/// Where a session goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub(crate) destination: Box<str>,
    pub(crate) via: Via,
    pub(crate) with: With,
    pub(crate) port: Port,
}

impl Route {
    /// Whether the connection carries raw bytes once this is accepted. Only the last node of a
    /// session with answers reads its commands.
    pub(super) fn is_tunnel(&self) -> bool {
        match self.with.mode {
            Mode::Messages | Mode::Once | Mode::Hold => false,
            Mode::Answer => !self.port.is_local(),
            Mode::Stream | Mode::Status => true,
        }
    }

    /// Whether it is a tunnel that starts at this node, where a burst of those is queued.
    pub(crate) fn waits_its_turn(&self) -> bool {
        self.is_tunnel() && self.via.hops() == 0
    }

    /// How long this node has for all its offers, out of `answer_timeout`.
    pub(crate) fn time_to_answer(&self, answer_timeout: Duration) -> Duration {
        let own = hop_timeout(answer_timeout, self.via.hops());
        self.with.within.map_or(own, |within| within.min(own))
    }
}

/// What a command means.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    Reply(Reply),
    /// Offer the route to its port, and bring the answer to [`Session::opened`].
    Open(Route),
    /// Give the body that follows to this port, and bring the answer to [`Session::carried`].
    Carry(Port),
    /// Read and drop the body that follows, then reply.
    DropBody(Reply),
    /// Send `QUIT` on the port of a session that has ended, then reply.
    End(Port, Reply),
}

/// What a reload does to a connection.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum AfterReload {
    GoesOn,
    /// Its next body needs a new outlet.
    Reopens,
    /// It ends, with this refusal of a body in progress.
    Closes(Reply),
}

/// One connection's session, and the lines that have come for its next.
#[derive(Debug)]
pub(crate) struct Session {
    ingress: Ingress,
    /// What the client has shown by its `VIA` and `WITH` lines. It is told nothing beyond that.
    client: Capabilities,
    /// The latest session, open or not, has ids. Its failures say their kind.
    has_ids: bool,
    commands: Commands,
    next: Option<Box<Preamble>>,
    route: Option<Route>,
}

/// Which commands a connection still takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Commands {
    All,
    /// `DATA` and `QUIT`, in a session with answers. The relays before this node pass its bytes on
    /// unread, so the sender must not be able to speak as the neighbour that it came through.
    ThisSession,
    NoMore,
}

/// The lines before a `TO`. One that could not be read leaves that `TO`'s refusal: going on
/// could hide a loop, or send a body where its sender did not ask.
#[derive(Debug)]
struct Preamble {
    via: Result<Via, Reply>,
    with: Result<With, Reply>,
    may_stream: bool,
}

impl Default for Preamble {
    fn default() -> Self {
        Self { via: Ok(Via::default()), with: Ok(With::default()), may_stream: false }
    }
}

impl Session {
    pub(crate) fn new(ingress: Ingress) -> Self {
        Self {
            ingress,
            client: Capabilities::STATEMENT,
            has_ids: false,
            commands: Commands::All,
            next: None,
            route: None,
        }
    }

    pub(crate) fn route(&self) -> Option<&Route> {
        self.route.as_ref()
    }

    pub(crate) fn takes_notices(&self) -> bool {
        self.client.notices && self.commands == Commands::All
    }

    /// Whether `DATA` may have words after it.
    pub(super) fn takes_labels(&self) -> bool {
        self.client.with
    }

    /// Gives the port of the session, if the failure of a `DATA` has ended it.
    pub(super) fn on_failed_body(&mut self) -> Option<Port> {
        self.route().filter(|route| InOrder::ends_at_failure(route.with.mode))?;
        self.close()
    }

    /// Whether the connection is for one session with answers.
    pub(crate) fn is_call(&self) -> bool {
        self.commands == Commands::ThisSession
    }

    /// Whether the connection must close once its replies are written.
    pub(super) fn is_over(&self) -> bool {
        self.commands == Commands::NoMore
    }

    #[inline]
    pub(crate) fn command(&mut self, router: &Router<'_>, command: Command<&[u8]>) -> Decision {
        let port = self.ingress.capabilities;
        Decision::Reply(match command {
            Command::TooLong(start) if self.takes_labels() && start.starts_with(LABELLED_DATA) => {
                return Decision::DropBody(self.for_client(too_long("DATA"), router.name, None));
            }
            Command::To(_) | Command::Via(_) | Command::With(_) | Command::TooLong(_)
                if self.is_call() =>
            {
                Code::UnknownCommand.into()
            }
            Command::Quit if self.is_call() => {
                self.commands = Commands::NoMore;
                return self.end_with(Code::SessionEnded.into());
            }
            Command::To(destination) => return self.to(router, destination),
            Command::Data => {
                return match &self.route {
                    Some(route) => Decision::Carry(route.port),
                    None => Decision::DropBody(self.no_session(router.name)),
                };
            }
            Command::Labelled(words) => return self.labelled(router.name, words),
            Command::Quit => match self.close() {
                Some(port) => return Decision::End(port, Code::SessionEnded.into()),
                None => Code::NoSession.into(),
            },
            Command::Via(nodes) if port.via => self.via(nodes),
            Command::With(words) if port.with => self.with(router.name, words),
            Command::TooLong(start) if start.starts_with(b"TO:") => {
                let may_stream = self.next.take().is_some_and(|next| next.may_stream);
                self.close_if(may_stream);
                return self.end_with(self.for_client(too_long("TO"), router.name, None));
            }
            Command::TooLong(start) => {
                if port.via && start.starts_with(b"VIA:") {
                    self.preamble().via = Err(too_long("VIA"));
                } else if port.with && start.starts_with(b"WITH:") {
                    self.client.with = true;
                    self.preamble().with = Err(too_long("WITH"));
                    self.preamble().may_stream = With::mentions_stream(&start["WITH:".len()..]);
                }
                Code::OverLimit.into()
            }
            Command::Via(_) | Command::With(_) | Command::Digits | Command::Unknown(_) => {
                if command.is_foreign() {
                    self.commands = Commands::NoMore;
                }
                Code::UnknownCommand.into()
            }
        })
    }

    /// Routes a stream as `VIA:`, `WITH:stream` and `TO` would, for a client that says none of them.
    pub(crate) fn route_stream(&mut self, router: &Router<'_>, to: &str) -> Result<Route, Reply> {
        self.via(b"");
        self.with(router.name, Mode::Stream.word().as_bytes());
        match self.to(router, to.as_bytes()) {
            Decision::Open(route) => Ok(route),
            Decision::Reply(refusal) | Decision::End(_, refusal) => Err(refusal),
            Decision::Carry(_) | Decision::DropBody(_) => unreachable!("only DATA has a body"),
        }
    }

    /// Whether `command` changes the form of replies, which must not touch those still owed.
    pub(super) fn changes_replies(&self, command: Command<&[u8]>) -> bool {
        match command {
            Command::Via(_) => !self.client.via,
            Command::With(_) => !self.client.with,
            Command::TooLong(start) => start.starts_with(b"WITH:") && !self.client.with,
            _ => false,
        }
    }

    fn labelled(&self, node: &Name, words: &[u8]) -> Decision {
        let refusal = match &self.route {
            None => Code::NoSession.into(),
            Some(route) if !route.with.mode.has_ids() => Reply::from(Code::Unsupported)
                .because("DATA has words only in a session with `once` or `hold`"),
            Some(_) if !Label::is_text(words) => Reply::from(Code::ApplicationFailed)
                .because("the DATA line holds a control character; percent-encode it"),
            Some(route) => return Decision::Carry(route.port),
        };
        Decision::DropBody(self.for_client(refusal, node, None))
    }

    fn preamble(&mut self) -> &mut Preamble {
        self.next.get_or_insert_default()
    }

    fn via(&mut self, nodes: &[u8]) -> Reply {
        let Some(via) = Via::parse(nodes) else { return Code::UnknownCommand.into() };
        self.preamble().via = Ok(via);
        self.client.via = true;
        Code::Forwarded.into()
    }

    fn with(&mut self, node: &Name, words: &[u8]) -> Reply {
        let with = With::parse(words, self.ingress.caller)
            .map_err(|word| Reply::from(Code::Unsupported).because(format_args!("{node} {word}")));
        let reply = with.as_ref().map_or_else(Reply::clone, |_| Code::Forwarded.into());
        // Only a node that knows notices says how long it waits.
        self.client.notices = with.as_ref().is_ok_and(|with| with.within.is_some());
        self.client.with = true;
        self.preamble().with = with;
        self.preamble().may_stream = With::mentions_stream(words);
        reply
    }

    #[inline]
    fn to(&mut self, router: &Router<'_>, destination: &[u8]) -> Decision {
        let (via, mut with, may_stream) = match self.next.take().map(|next| *next) {
            None => (Via::default(), With::default(), false),
            Some(Preamble { via: Ok(via), with: Ok(with), may_stream }) => (via, with, may_stream),
            Some(
                Preamble { via: Err(refusal), may_stream, .. }
                | Preamble { with: Err(refusal), may_stream, .. },
            ) => {
                self.close_if(may_stream);
                return self.end_with(self.for_client(refusal, router.name, None));
            }
        };
        let (arrived_on, text) =
            (self.ingress.port, str::from_utf8(destination).unwrap_or_default());
        let parsed = self.parse(text);
        self.has_ids = with.mode.has_ids();
        if matches!(self.ingress.caller, Caller::Client | Caller::Neighbour) {
            let place = router.place;
            with.origin = place.origin(arrived_on, &via, with.origin.take());
            let has_dropped_down = self.ingress.caller == Caller::Neighbour && !self.client.notices;
            if has_dropped_down && let Some(destination) = parsed {
                place.infer_down(Query { arrived_on, via: &via, destination }, &mut with.down);
            }
        }
        let port = match with.mode {
            Mode::Status if destination.is_empty() => Ok(Port::LOCAL),
            _ => router.route(arrived_on, &via, parsed, &with.down),
        };
        let reply = match port {
            Ok(port) => return Decision::Open(Route { destination: text.into(), via, with, port }),
            Err(refusal) if self.client.via => {
                let hint = (refusal == Refusal::NoRoute).then(|| router.hint(text));
                hint.flatten().into_iter().fold(refusal.reply(router), Reply::because)
            }
            Err(refusal) => refusal.code().into(),
        };
        self.close_if(may_stream);
        let reply = self.with_kind(reply);
        if ends_old_session(reply.code, with.mode) {
            self.end_with(reply)
        } else {
            Decision::Reply(reply)
        }
    }

    /// A plain port is the statement's proxy: it has no `NAME/APP`.
    fn parse<'a>(&self, destination: &'a str) -> Option<Destination<'a>> {
        if self.ingress.capabilities.is_plain() {
            Destination::parse(destination)
        } else {
            Destination::parse_in_network(destination)
        }
    }

    /// After a refused stream, what follows is payload and must not be read as commands.
    fn close_if(&mut self, may_stream: bool) {
        if may_stream {
            self.commands = Commands::NoMore;
        }
    }

    fn end_with(&mut self, reply: Reply) -> Decision {
        match self.close() {
            Some(port) => Decision::End(port, reply),
            None => Decision::Reply(reply),
        }
    }

    /// Settles a [`Decision::Open`]. Gives the port of the session that this ends, if any, and
    /// the client's reply.
    #[inline]
    pub(crate) fn opened(
        &mut self,
        node: &Name,
        route: Route,
        mut answer: Reply,
    ) -> (Option<Port>, Reply) {
        let port = route.port;
        let ended = if answer.code.is_accepted() {
            answer.code = Self::confirmation(port);
            if route.with.mode == Mode::Answer {
                self.commands = Commands::ThisSession;
            }
            self.route.replace(route).map(|old| old.port)
        } else if ends_old_session(answer.code, route.with.mode) {
            self.close_if(route.with.mode == Mode::Stream);
            self.close()
        } else {
            None
        };
        (ended, self.for_client(answer, node, Some(port)))
    }

    /// The client's reply to a body that `port` has answered.
    #[inline]
    pub(crate) fn carried(&self, node: &Name, port: Port, answer: Reply) -> Reply {
        match answer.code {
            code if code.is_accepted() => Self::confirmation(port).into(),
            code if code.is_from_store() && self.has_ids() => answer.without_path(),
            code if code.is_from_store() => {
                self.for_client(Code::Unconfirmed.into(), node, Some(port))
            }
            _ => self.for_client(answer, node, Some(port)),
        }
    }

    /// The code for anything that `port` accepts.
    pub(crate) fn confirmation(port: Port) -> Code {
        if port.is_local() { Code::Delivered } else { Code::Forwarded }
    }

    /// Whether the client can take `code` before the end of its body.
    ///
    /// A released node takes an early 402 for a broken link. It names itself in `VIA` and never
    /// sends `WITH`, and a client with neither line may be somebody's own proxy.
    pub(super) fn takes_early(&self, code: Code) -> bool {
        let is_sender = self.client.via && self.route().is_some_and(|to| to.via.hops() == 0);
        code.may_come_early() || (code != Code::NoSession && (self.client.with || is_sender))
    }

    /// Routes the open session afresh, for a body whose outlet is gone.
    /// The error is that body's reply.
    pub(crate) fn reroute(&self, router: &Router<'_>) -> Result<Route, Reply> {
        let route = self.route.as_ref().ok_or_else(|| self.no_session(router.name))?;
        let destination = self.parse(&route.destination);
        match router.route(self.ingress.port, &route.via, destination, &route.with.down) {
            Ok(port) if self.is_call() && !port.is_local() => {
                let moved =
                    Reply::from(Code::Unreachable).because("a reload has moved the application");
                Err(self.for_client(moved, router.name, None))
            }
            Ok(_) if route.keeps_to_one_store() => {
                let moved = Reply::from(Code::Unreachable).because("the path may have changed");
                Err(self.for_client(moved, router.name, None))
            }
            Ok(port) => {
                // The node before now waits for a body's answer, which may take far longer.
                let with = With { within: None, ..route.with.clone() };
                Ok(Route { port, with, ..route.clone() })
            }
            Err(refusal) if self.client.via => {
                Err(self.with_kind(as_unreachable(refusal.reply(router))))
            }
            Err(_) => Err(self.with_kind(Code::Unreachable.into())),
        }
    }

    /// `keeps_caller`: the client would get in now, as the same kind of caller. `keeps_outlet`: a
    /// connection out of that port may go on. With ids, another store may now be due to take over.
    pub(crate) fn after_reload(
        &self,
        router: &Router<'_>,
        keeps_caller: bool,
        keeps_outlet: impl Fn(Port) -> bool,
    ) -> AfterReload {
        if !keeps_caller {
            let why = "a reload has closed this port to the sender";
            return AfterReload::Closes(Reply::from(Code::Unreachable).because(why));
        }
        let Some(route) = &self.route else { return AfterReload::GoesOn };
        let has_same_port = self.reroute(router).is_ok_and(|new| new.port == route.port);
        if has_same_port && keeps_outlet(route.port) && !route.with.mode.has_ids() {
            AfterReload::GoesOn
        } else {
            AfterReload::Reopens
        }
    }

    /// Settles a [`Self::reroute`]. The error is the waiting body's reply; the session stays open.
    pub(crate) fn reopened(
        &mut self,
        node: &Name,
        route: Route,
        answer: Reply,
    ) -> Result<(), Reply> {
        if !answer.code.is_accepted() {
            return Err(self.for_client(
                as_unreachable(answer.without_down()),
                node,
                Some(route.port),
            ));
        }
        self.route = Some(route);
        Ok(())
    }

    /// Ends the session, as `QUIT` does, and gives its port.
    #[inline]
    pub(crate) fn close(&mut self) -> Option<Port> {
        self.has_ids = self.has_ids();
        self.route.take().map(|route| route.port)
    }

    fn has_ids(&self) -> bool {
        self.has_ids || self.route().is_some_and(|route| route.with.mode.has_ids())
    }

    /// `reply` with the kind of its failure in a session with ids, and else without.
    fn with_kind(&self, mut reply: Reply) -> Reply {
        reply.kind = self.says_kind(reply.code).then(|| reply.failure_kind());
        reply
    }

    #[inline]
    fn says_kind(&self, code: Code) -> bool {
        code.number() > 300 && code != Code::NoSession && self.has_ids()
    }

    fn no_session(&self, node: &Name) -> Reply {
        self.for_client(Code::NoSession.into(), node, None)
    }

    /// `answer` as this client may hear it: with this node on its path, or as three digits.
    #[inline(always)]
    fn for_client(&self, answer: Reply, node: &Name, port: Option<Port>) -> Reply {
        let code = if self.client.with { answer.code } else { answer.code.as_released() };
        match self.client.via || !code.is_released() || self.says_kind(answer.code) {
            true => self.in_detail(answer, code, node, port),
            false => code.into(),
        }
    }

    fn in_detail(&self, answer: Reply, code: Code, node: &Name, port: Option<Port>) -> Reply {
        let mut answer = self.with_kind(answer);
        (answer.code, answer.offset) = (code, 0);
        if !self.takes_notices() {
            answer = answer.without_down();
        }
        if self.client.via { answer.after(node, port) } else { answer.without_path() }
    }
}

/// Whether the `refusal` of a `TO` ends the session before it. An outage must not send a pipelined
/// body to the old name.
fn ends_old_session(refusal: Code, mode: Mode) -> bool {
    refusal.is_fault() || mode != Mode::Messages
}

fn too_long(line: &str) -> Reply {
    Reply::from(Code::OverLimit)
        .of_kind(FailureKind::Final)
        .because(format_args!("the {line} line is too long"))
}

pub(super) fn as_unreachable(mut refusal: Reply) -> Reply {
    let code = mem::replace(&mut refusal.code, Code::Unreachable);
    refusal.kind = None;
    if refusal.reason().is_some() { refusal } else { refusal.because(code.meaning()) }
}
