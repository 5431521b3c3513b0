//! The state machine of one connection: commands in, actions out.

use std::{mem, str};

use super::Router;
use crate::{
    protocol::{Code, Command, Name, Port, Reply, Via},
    routing::Destination,
};

/// Which commands a port knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    /// `TO`, `DATA` and `QUIT` alone.
    Plain,
    WithVia,
}

/// Where a session goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub(crate) destination: Box<str>,
    pub(crate) via: Via,
    pub(crate) port: Port,
}

/// What the driver must do for a command.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Action {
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

#[derive(Debug)]
pub(crate) struct Session {
    arrived_on: Port,
    dialect: Dialect,
    /// Whether the client has sent `VIA`, and so gets paths and reasons.
    traced: bool,
    /// For the next `TO`. `None` after a `VIA` too long to read: going on would hide a loop.
    via: Option<Via>,
    route: Option<Route>,
}

impl Session {
    pub(crate) fn new(arrived_on: Port, dialect: Dialect) -> Self {
        Self { arrived_on, dialect, traced: false, via: Some(Via::default()), route: None }
    }

    pub(crate) fn route(&self) -> Option<&Route> {
        self.route.as_ref()
    }

    pub(crate) fn command(&mut self, router: &Router<'_>, command: Command<&[u8]>) -> Action {
        let knows_via = self.dialect == Dialect::WithVia;
        match command {
            Command::To(destination) => self.to(router, destination),
            Command::Data => match &self.route {
                Some(route) => Action::Carry(route.port),
                None => Action::DropBody(self.told(Code::NoSession.into(), router.name, None)),
            },
            Command::Quit => match self.close() {
                Some(port) => Action::End(port, Code::SessionEnded.into()),
                None => Action::Reply(Code::NoSession.into()),
            },
            Command::Via(nodes) if knows_via => Action::Reply(match Via::parse(nodes) {
                Some(via) => {
                    (self.via, self.traced) = (Some(via), true);
                    Code::Forwarded.into()
                }
                None => Code::UnknownCommand.into(),
            }),
            Command::TooLong(start) if start.starts_with(b"TO:") => {
                self.via = Some(Via::default());
                self.too_long(router.name, "TO")
            }
            Command::TooLong(start) => {
                self.via.take_if(|_| knows_via && start.starts_with(b"VIA:"));
                Action::Reply(Code::OverLimit.into())
            }
            Command::Via(_) | Command::Digits | Command::Unknown { .. } => {
                Action::Reply(Code::UnknownCommand.into())
            }
        }
    }

    fn to(&mut self, router: &Router<'_>, destination: &[u8]) -> Action {
        let Some(via) = self.via.replace(Via::default()) else {
            return self.too_long(router.name, "VIA");
        };
        let destination = str::from_utf8(destination).unwrap_or_default();
        match router.decide(self.arrived_on, via.nodes(), Destination::parse(destination)) {
            Ok(port) => Action::Open(Route { destination: destination.into(), via, port }),
            Err(refusal) if self.traced => Action::Reply(refusal.reply(router)),
            Err(refusal) => Action::Reply(refusal.code().into()),
        }
    }

    fn too_long(&mut self, node: &Name, line: &str) -> Action {
        let reply =
            Reply::from(Code::OverLimit).because(format_args!("the {line} line is too long"));
        let reply = self.told(reply, node, None);
        match self.close() {
            Some(port) => Action::End(port, reply),
            None => Action::Reply(reply),
        }
    }

    /// Settles an [`Action::Open`]. Gives the port of the session that this ends, if any, and the
    /// client's reply.
    pub(crate) fn opened(
        &mut self,
        node: &Name,
        route: Route,
        answer: Reply,
    ) -> (Option<Port>, Reply) {
        let reply = self.passed_back(answer, node, route.port);
        let ended = if reply.code.is_accepted() {
            self.route.replace(route).map(|old| old.port)
        } else if reply.code.is_fault() {
            // An outage must not send a pipelined body to the old name.
            self.close()
        } else {
            None
        };
        (ended, reply)
    }

    /// The client's reply to a body that `port` has answered.
    pub(crate) fn carried(&self, node: &Name, port: Port, answer: Reply) -> Reply {
        match answer.code.is_accepted() {
            true => Self::confirmation(port).into(),
            false => self.told(answer, node, Some(port)),
        }
    }

    /// The code for anything that `port` accepts.
    pub(crate) fn confirmation(port: Port) -> Code {
        if port.is_local() { Code::Delivered } else { Code::Forwarded }
    }

    /// Routes the open session afresh, for a body whose onward connection is gone.
    /// The error is that body's reply.
    pub(crate) fn reroute(&self, router: &Router<'_>) -> Result<Route, Reply> {
        let no_session = || self.told(Code::NoSession.into(), router.name, None);
        let route = self.route.as_ref().ok_or_else(no_session)?;
        match router.decide(
            self.arrived_on,
            route.via.nodes(),
            Destination::parse(&route.destination),
        ) {
            Ok(port) => Ok(Route { port, ..route.clone() }),
            Err(refusal) if self.traced => Err(as_unreachable(refusal.reply(router))),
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
            return Err(self.told(as_unreachable(answer), node, Some(route.port)));
        }
        self.route = Some(route);
        Ok(())
    }

    /// Ends the session, as `QUIT` does, and gives its port.
    pub(crate) fn close(&mut self) -> Option<Port> {
        self.route.take().map(|route| route.port)
    }

    fn passed_back(&self, mut answer: Reply, node: &Name, port: Port) -> Reply {
        if answer.code.is_accepted() {
            answer.code = Self::confirmation(port);
        }
        self.told(answer, node, Some(port))
    }

    /// `answer` as this client may hear it: with this node on its path, or as three digits.
    fn told(&self, answer: Reply, node: &Name, port: Option<Port>) -> Reply {
        if self.traced { answer.after(node, port) } else { answer.code.into() }
    }
}

fn as_unreachable(mut refusal: Reply) -> Reply {
    let code = mem::replace(&mut refusal.code, Code::Unreachable);
    if refusal.reason().is_some() { refusal } else { refusal.because(code.meaning()) }
}
