//! What each command means for a session, and how a client hears the answer.

use std::{mem, str, time::Duration};

use super::{
    mesh::Query,
    routing::{Refusal, Router},
    timeouts::hop_timeout,
};
use crate::{
    protocol::{Caller, Code, Command, Name, Port, Reply, Via, With},
    routing::Destination,
};

/// Which commands a port knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    /// `TO`, `DATA` and `QUIT` alone.
    Plain,
    Full,
}

/// The port that a connection came in on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ingress {
    pub(crate) port: Port,
    pub(crate) dialect: Dialect,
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

/// One connection's session, and the lines that have come for its next.
#[derive(Debug)]
pub(crate) struct Session {
    ingress: Ingress,
    /// A client that has sent `VIA` gets paths and reasons.
    has_sent_via: bool,
    /// Only a client that has sent `WITH` sees what released programs cannot read.
    has_sent_with: bool,
    /// The client is a node that has said how long it waits, so it knows notices too.
    takes_notices: bool,
    next: Option<Box<Preamble>>,
    route: Option<Route>,
}

/// The lines before a `TO`. One that could not be read leaves that `TO`'s refusal: going on
/// could hide a loop, or send a body where its sender did not ask.
#[derive(Debug)]
struct Preamble {
    via: Result<Via, Reply>,
    with: Result<With, Reply>,
}

impl Default for Preamble {
    fn default() -> Self {
        Self { via: Ok(Via::default()), with: Ok(With::default()) }
    }
}

impl Session {
    pub(crate) fn new(ingress: Ingress) -> Self {
        Self {
            ingress,
            has_sent_via: false,
            has_sent_with: false,
            takes_notices: false,
            next: None,
            route: None,
        }
    }

    pub(crate) fn route(&self) -> Option<&Route> {
        self.route.as_ref()
    }

    pub(crate) fn takes_notices(&self) -> bool {
        self.takes_notices
    }

    pub(crate) fn command(&mut self, router: &Router<'_>, command: Command<&[u8]>) -> Decision {
        let is_full = self.ingress.dialect == Dialect::Full;
        Decision::Reply(match command {
            Command::To(destination) => return self.to(router, destination),
            Command::Data => {
                return match &self.route {
                    Some(route) => Decision::Carry(route.port),
                    None => Decision::DropBody(self.no_session(router.name)),
                };
            }
            Command::Quit => match self.close() {
                Some(port) => return Decision::End(port, Code::SessionEnded.into()),
                None => Code::NoSession.into(),
            },
            Command::Via(nodes) if is_full => self.via(nodes),
            Command::With(words) if is_full => self.with(router.name, words),
            Command::TooLong(start) if start.starts_with(b"TO:") => {
                self.next = None;
                return self.end_with(router.name, too_long("TO"));
            }
            Command::TooLong(start) => {
                if is_full && start.starts_with(b"VIA:") {
                    self.preamble().via = Err(too_long("VIA"));
                } else if is_full && start.starts_with(b"WITH:") {
                    self.preamble().with = Err(too_long("WITH"));
                }
                Code::OverLimit.into()
            }
            Command::Via(_) | Command::With(_) | Command::Digits | Command::Unknown(_) => {
                Code::UnknownCommand.into()
            }
        })
    }

    /// Whether `command` changes the form of replies, which must not touch those still owed.
    pub(super) fn changes_replies(&self, command: Command<&[u8]>) -> bool {
        match command {
            Command::Via(_) => !self.has_sent_via,
            Command::With(_) => !self.has_sent_with,
            _ => false,
        }
    }

    fn preamble(&mut self) -> &mut Preamble {
        self.next.get_or_insert_default()
    }

    fn via(&mut self, nodes: &[u8]) -> Reply {
        let Some(via) = Via::parse(nodes) else { return Code::UnknownCommand.into() };
        (self.preamble().via, self.has_sent_via) = (Ok(via), true);
        Code::Forwarded.into()
    }

    fn with(&mut self, node: &Name, words: &[u8]) -> Reply {
        let with = With::parse(words, self.ingress.caller)
            .map_err(|word| Reply::from(Code::Unsupported).because(format_args!("{node} {word}")));
        let reply = with.as_ref().map_or_else(Reply::clone, |_| Code::Forwarded.into());
        self.takes_notices = with.as_ref().is_ok_and(|with| with.within.is_some());
        (self.preamble().with, self.has_sent_with) = (with, true);
        reply
    }

    fn to(&mut self, router: &Router<'_>, destination: &[u8]) -> Decision {
        let (via, mut with) = match self.next.take().map(|next| *next).unwrap_or_default() {
            Preamble { via: Ok(via), with: Ok(with) } => (via, with),
            Preamble { via: Err(refusal), .. } | Preamble { with: Err(refusal), .. } => {
                return self.end_with(router.name, refusal);
            }
        };
        let destination = str::from_utf8(destination).unwrap_or_default();
        let (arrived_on, parsed) = (self.ingress.port, Destination::parse(destination));
        let is_from_released_node =
            self.ingress.caller == Caller::Neighbour && with.within.is_none();
        if is_from_released_node && let Some((place, destination)) = router.place.zip(parsed) {
            place.infer_down(Query { arrived_on, via: &via, destination }, &mut with.down);
        }
        match router.route(arrived_on, &via, parsed, &with.down) {
            Ok(port) => Decision::Open(Route { destination: destination.into(), via, with, port }),
            Err(refusal) if self.has_sent_via => {
                let reply = refusal.reply(router);
                let hint = (refusal == Refusal::NoRoute).then(|| router.hint(destination));
                Decision::Reply(hint.flatten().into_iter().fold(reply, Reply::because))
            }
            Err(refusal) => Decision::Reply(refusal.code().into()),
        }
    }

    fn end_with(&mut self, node: &Name, refusal: Reply) -> Decision {
        let reply = self.as_heard(refusal, node, None);
        match self.close() {
            Some(port) => Decision::End(port, reply),
            None => Decision::Reply(reply),
        }
    }

    /// Settles a [`Decision::Open`]. Gives the port of the session that this ends, if any, and
    /// the client's reply.
    pub(crate) fn opened(
        &mut self,
        node: &Name,
        route: Route,
        mut answer: Reply,
    ) -> (Option<Port>, Reply) {
        let port = route.port;
        let ended = if answer.code.is_accepted() {
            answer.code = Self::confirmation(port);
            self.route.replace(route).map(|old| old.port)
        } else if answer.code.is_fault() {
            // An outage must not send a pipelined body to the old name.
            self.close()
        } else {
            None
        };
        (ended, self.as_heard(answer, node, Some(port)))
    }

    /// The client's reply to a body that `port` has answered.
    pub(crate) fn carried(&self, node: &Name, port: Port, answer: Reply) -> Reply {
        match answer.code.is_accepted() {
            true => Self::confirmation(port).into(),
            false => self.as_heard(answer, node, Some(port)),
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
        let is_sender = self.has_sent_via && self.route().is_some_and(|to| to.via.hops() == 0);
        code.may_come_early() || self.has_sent_with || is_sender
    }

    /// Routes the open session afresh, for a body whose outlet is gone.
    /// The error is that body's reply.
    pub(crate) fn reroute(&self, router: &Router<'_>) -> Result<Route, Reply> {
        let route = self.route.as_ref().ok_or_else(|| self.no_session(router.name))?;
        let destination = Destination::parse(&route.destination);
        match router.route(self.ingress.port, &route.via, destination, &route.with.down) {
            Ok(port) => {
                // The node before now waits for a body's answer, which may take far longer.
                let with = With { within: None, ..route.with.clone() };
                Ok(Route { port, with, ..route.clone() })
            }
            Err(refusal) if self.has_sent_via => Err(as_unreachable(refusal.reply(router))),
            Err(_) => Err(Code::Unreachable.into()),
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
            return Err(self.as_heard(
                as_unreachable(answer.without_down()),
                node,
                Some(route.port),
            ));
        }
        self.route = Some(route);
        Ok(())
    }

    /// Ends the session, as `QUIT` does, and gives its port.
    pub(crate) fn close(&mut self) -> Option<Port> {
        self.route.take().map(|route| route.port)
    }

    fn no_session(&self, node: &Name) -> Reply {
        self.as_heard(Code::NoSession.into(), node, None)
    }

    /// `answer` as this client may hear it: with this node on its path, or as three digits.
    fn as_heard(&self, mut answer: Reply, node: &Name, port: Option<Port>) -> Reply {
        if !self.takes_notices {
            answer = answer.without_down();
        }
        if !self.has_sent_with {
            answer.code = answer.code.as_released();
        }
        if self.has_sent_via {
            answer.after(node, port)
        } else if answer.code.is_released() {
            answer.code.into()
        } else {
            answer.without_path()
        }
    }
}

fn too_long(line: &str) -> Reply {
    Reply::from(Code::OverLimit).because(format_args!("the {line} line is too long"))
}

pub(super) fn as_unreachable(mut refusal: Reply) -> Reply {
    let code = mem::replace(&mut refusal.code, Code::Unreachable);
    if refusal.reason().is_some() { refusal } else { refusal.because(code.meaning()) }
}
