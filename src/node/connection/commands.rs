//! Carrying out what the session decides for a command line.

use std::{mem, task::Context};

use bytesize::ByteSize;

use super::{
    Connection, Intent, Outcome, Outlet, SHUTTING_DOWN, bodies::Body, intake::terminal_failure,
};
use crate::{
    engine::{Action, Route, Session, Verdict, hop_timeout},
    node::{dial, log::Topic, telemetry::ConnectionMetrics, terminal::TerminalFrame},
    protocol::{Code, Command, Reply},
};

/// A port's answer to a `TO`.
pub(super) struct Opened {
    route: Route,
    answer: Reply,
    outlet: Outlet,
    asker: Asker,
}

/// The client's command that waits for a session to be opened.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Asker {
    To,
    Data,
}

impl Connection {
    /// A `TO` goes on only when every earlier command is answered, which keeps messages in order.
    pub(super) fn must_wait(&self, command: Command<&[u8]>) -> bool {
        !self.is_settled()
            && match command {
                Command::To(_) => true,
                Command::Data => self.session.route().is_some() && !self.outlet_is_ready(),
                _ => false,
            }
    }

    pub(super) fn command(&mut self, cx: &mut Context<'_>, command: Command<&[u8]>) {
        if let Some(receiver) = &mut self.receiver {
            match command {
                Command::Digits if receiver.takes_answer() => return,
                Command::Via(_) => receiver.retire(),
                _ => receiver.start(cx),
            }
        }
        self.explain(command);
        self.report(|witness| witness.commands(command, 1));
        match self.session.command(&self.config.router(), command) {
            Action::Reply(reply) => {
                if reply.code == Code::Loop {
                    let event = format!("refused a session: {}", Verdict(&reply));
                    self.node().log.warn(Topic::Loop, self.port, event);
                }
                if let Command::To(destination) = command {
                    self.report(|witness| witness.routed(destination, reply.code));
                }
                self.reply(reply);
            }
            Action::Open(route) => self.open(route, Asker::To),
            Action::Carry(_) => self.start_body(),
            Action::DropBody(reply) => self.body = Body::Dropped(Some(Box::new(reply))),
            Action::End(_, reply) => {
                self.report(ConnectionMetrics::session_closed);
                self.close_outlet();
                self.reply(reply);
            }
        }
    }

    /// Logs what three digits cannot tell a person at a keyboard.
    fn explain(&self, command: Command<&[u8]>) {
        let log = &self.node().log;
        match command {
            Command::Unknown { after_full_stop: true } => log.warn(
                Topic::MidLineEnd,
                self.port,
                "hint: a line that ends in a full stop ends the body, so the next line was read as \
                 a command and got 300; type \\. for a full stop",
            ),
            Command::TooLong(_) => {
                let limit = ByteSize(self.config.limits.line as u64);
                let event = format_args!("refused a line over the line limit of {limit}");
                log.warn(Topic::LongLine, self.port, event);
            }
            _ => {}
        }
    }

    /// Offers `route` to its port. The answer comes to [`Self::opened`], now or by an errand.
    pub(super) fn open(&mut self, route: Route, asker: Asker) {
        let (node, config) = (self.node().clone(), self.config.clone());
        let same_port =
            !self.outdated && self.session.route().is_some_and(|old| old.port == route.port);
        let opened = move |route, answer, outlet| Opened { route, answer, outlet, asker };

        if self.intent != Intent::Serving {
            let answer = Reply::from(Code::Unreachable).because(SHUTTING_DOWN);
            self.opened(opened(route, answer, Outlet::None));
        } else if let Some(peer) = config.spec.peer(route.port).cloned() {
            // A plain neighbour has one wire, and hears QUIT and the new TO on it.
            let follows_on = same_port && self.link().is_some_and(|link| link.is_plain());
            let reuse = match follows_on.then(|| mem::take(&mut self.outlet)) {
                Some(Outlet::Link(link)) => link.into_wire(),
                _ => None,
            };
            self.errand = Some(Box::pin(async move {
                let (answer, link) = dial::open(&node, &config, &peer, &route, reuse).await;
                Outcome::Opened(opened(route, answer, link.map_or(Outlet::None, Outlet::Link)))
            }));
        } else if let Some(terminal) = config.terminals.get(&route.port).cloned() {
            let after_quit =
                same_port && matches!(mem::take(&mut self.outlet), Outlet::Terminal(_));
            let frame = TerminalFrame::To { destination: route.destination.clone(), after_quit };
            let wait = hop_timeout(config.limits.answer_timeout, route.via.hops());
            self.errand = Some(Box::pin(async move {
                let answer = match terminal.write(frame, wait).await {
                    Ok(()) => Code::Forwarded.into(),
                    Err(why) => {
                        terminal_failure(&node, &config, route.port, Code::Unreachable, why)
                    }
                };
                Outcome::Opened(opened(route, answer, Outlet::Terminal(terminal)))
            }));
        } else {
            self.opened(opened(route, Code::Delivered.into(), Outlet::Application));
        }
    }

    pub(super) fn opened(&mut self, Opened { route, answer, outlet, asker }: Opened) {
        let name = &self.permit.node.name;
        let accepted = answer.code.is_accepted();
        tracing::debug!(node = %name, port = route.port.number(), "TO:{} is answered {answer}", route.destination);
        if let Some(witness) = &mut self.witness {
            let code = if accepted { Session::confirmation(route.port) } else { answer.code };
            witness.routed(route.destination.as_bytes(), code);
            if accepted {
                witness.session_opened(&route);
            }
        }
        match asker {
            Asker::To => {
                let (ended, reply) = self.session.opened(name, route, answer);
                if ended.is_some() || accepted {
                    self.close_outlet();
                }
                if accepted {
                    (self.outlet, self.outdated) = (outlet, false);
                } else if ended.is_some() {
                    self.report(ConnectionMetrics::session_closed);
                }
                self.reply(reply);
            }
            Asker::Data => match self.session.reopened(name, route, answer) {
                Ok(()) => {
                    (self.outlet, self.outdated) = (outlet, false);
                    self.direct_body();
                }
                Err(reply) => self.drop_body_after(reply),
            },
        }
    }
}
