//! A body's way from the codec to the session's outlet.

use std::{mem, task::Context};

use bytesize::ByteSize;

use super::{
    Connection, Intent, Outcome, Outlet, SHUTTING_DOWN,
    commands::Asker,
    intake::{Intake, terminal_failure},
};
use crate::{
    node::{log::Topic, terminal::Undelivered},
    protocol::{BODY_END, Code, Command, DATA_LINE, Frame, Port, Reply},
};

/// What becomes of the body that is being read.
#[derive(Default)]
pub(super) enum Body {
    #[default]
    None,
    Relayed,
    Collected(Box<Intake>),
    /// For the `discard` application.
    Counted,
    /// Read to its end and dropped. Then comes the reply, unless that went out early.
    Dropped(Option<Box<Reply>>),
}

impl Body {
    /// Whether a body is being read that may yet be delivered.
    pub(super) fn is_wanted(&self) -> bool {
        matches!(self, Self::Relayed | Self::Collected(_) | Self::Counted)
    }
}

impl Connection {
    pub(super) fn outlet_is_ready(&self) -> bool {
        !self.outdated
            && match &self.outlet {
                Outlet::None => false,
                Outlet::Application | Outlet::Terminal(_) => true,
                Outlet::Link(link) => link.is_open(),
            }
    }

    /// Acts on a `DATA` in a session.
    pub(super) fn start_body(&mut self) {
        if self.intent != Intent::Serving {
            return self.refuse_body(Reply::from(Code::Unreachable).because(SHUTTING_DOWN));
        }
        if self.outlet_is_ready() {
            return self.direct_body();
        }
        self.close_outlet();
        match self.session.reroute(&self.config.router()) {
            Ok(route) => self.open(route, Asker::Data),
            Err(reply) => self.drop_body_after(reply),
        }
    }

    /// Points the body at an outlet that is ready.
    pub(super) fn direct_body(&mut self) {
        let node = &self.permit.node;
        self.body = match &mut self.outlet {
            Outlet::Link(link) => {
                link.begin_body();
                Body::Relayed
            }
            Outlet::Terminal(terminal) if terminal.has_receiver() => {
                Body::Collected(Box::new(Intake::for_terminal(terminal, node)))
            }
            Outlet::Terminal(_) | Outlet::None => {
                let (port, why) = (self.session_port(), Undelivered::NoReceiver);
                let answer =
                    terminal_failure(self.node(), &self.config, port, Code::Unreachable, why);
                return self.refuse_body(answer);
            }
            Outlet::Application => Intake::for_app(&self.config.app, node)
                .map_or(Body::Counted, |intake| Body::Collected(Box::new(intake))),
        };
    }

    /// The quick way for what a link gets unchanged: any number of `DATA` lines and bodies go out
    /// in one piece, straight from the read buffer. It leaves every other frame where it is.
    pub(super) fn relay_run(&mut self, cx: &mut Context<'_>, input: &mut &[u8]) {
        let may_begin = self.intent == Intent::Serving && !self.outdated;
        let Outlet::Link(link) = &mut self.outlet else { return };
        if !link.is_open() || !matches!(self.body, Body::None | Body::Relayed) {
            return;
        }
        let limit = self.config.limits.message;
        let (run, begun) = (*input, link.begun());
        let mut in_body = matches!(self.body, Body::Relayed);
        loop {
            if may_begin {
                let note = link.note_whole_bodies(run.len() - input.len());
                self.codec.skip_short_messages(input, limit, note);
            }
            let (mut codec, mut rest) = (self.codec, *input);
            let Some(frame) = codec.next(&mut rest) else { break };
            let used = input.len() - rest.len();
            match frame {
                Frame::Command(Command::Data) if may_begin && used == DATA_LINE.len() => {
                    link.note_begin();
                    in_body = true;
                }
                Frame::Body { chunk, last }
                    if used <= chunk.len() + BODY_END.len() && codec.body_size() <= limit =>
                {
                    in_body = !last;
                    if last {
                        link.note_end(run.len() - rest.len());
                    }
                }
                _ => break,
            }
            (self.codec, *input) = (codec, rest);
        }
        self.body = if in_body { Body::Relayed } else { Body::None };
        link.send_run(cx, &run[..run.len() - input.len()], &mut self.client);
        if let bodies @ 1.. = link.begun() - begun {
            self.report(|witness| witness.commands(Command::Data, bodies));
        }
    }

    /// `size` is that of the body so far, unescaped.
    pub(super) fn chunk(&mut self, chunk: &[u8], last: bool, size: u64) {
        if let Err(reason) = self.take_chunk(chunk, last, size) {
            self.node().log.warn(
                Topic::Oversize,
                self.port,
                format_args!("refused a body: {reason}"),
            );
            self.refuse_body(Reply::from(Code::OverLimit).because(reason));
        }
        let should_spill = matches!(&self.body, Body::Collected(intake) if intake.should_spill());
        if !last && !should_spill {
            return;
        }
        match mem::take(&mut self.body) {
            Body::None | Body::Relayed | Body::Dropped(None) => {}
            Body::Dropped(Some(reply)) => self.reply(*reply),
            Body::Counted => self.confirm(Port::LOCAL, 1),
            Body::Collected(intake) => self.send_off(*intake, last),
        }
    }

    /// The error is a reason for 403.
    #[inline]
    fn take_chunk(&mut self, chunk: &[u8], last: bool, size: u64) -> Result<(), String> {
        let limits = &self.config.limits;
        let (key, limit) = match &self.body {
            Body::None | Body::Dropped(_) => return Ok(()),
            Body::Collected(intake) if intake.is_held() && limits.held_message < limits.message => {
                ("held_message", limits.held_message)
            }
            _ => ("message", limits.message),
        };
        if size > limit {
            return Err(format!("larger than the {key} limit of {}", ByteSize(limit)));
        }
        match (&mut self.body, &mut self.outlet) {
            (Body::Relayed, Outlet::Link(link)) => link.push_chunk(chunk, last),
            (Body::Collected(intake), _) => intake.push(chunk, limits)?,
            _ => {}
        }
        Ok(())
    }

    fn send_off(&mut self, intake: Intake, whole: bool) {
        let (node, config) = (self.node().clone(), self.config.clone());
        self.errand = Some(match self.session.route().filter(|_| whole).cloned() {
            Some(route) => Box::pin(async move {
                Outcome::HandedOver {
                    port: route.port,
                    result: intake.hand_over(&node, &config, route).await,
                }
            }),
            None => Box::pin(async move {
                Outcome::Spilled { intake: intake.spill(&node, &config.limits).await }
            }),
        });
    }

    pub(super) fn spilled(&mut self, intake: Result<Intake, Reply>) {
        self.body = match intake {
            Ok(intake) => Body::Collected(Box::new(intake)),
            Err(failure) => Body::Dropped(Some(Box::new(self.session.carried(
                &self.node().name,
                Port::LOCAL,
                failure,
            )))),
        };
    }

    pub(super) fn handed_over(&mut self, port: Port, result: Result<(), Reply>) {
        match result {
            Ok(()) => self.confirm(port, 1),
            Err(failure) => self.reply(self.session.carried(&self.node().name, port, failure)),
        }
    }

    /// Answers the body early with this node's own `answer`, and delivers none of it.
    pub(super) fn refuse_body(&mut self, answer: Reply) {
        self.drop_body_after(self.session.carried(&self.node().name, self.session_port(), answer));
    }

    pub(super) fn drop_body_after(&mut self, reply: Reply) {
        self.abandon_body();
        self.body = Body::Dropped(None);
        self.reply(reply);
    }

    pub(super) fn abandon_body(&mut self) {
        if let (Body::Relayed, Outlet::Link(link)) = (mem::take(&mut self.body), &mut self.outlet) {
            link.cut();
        }
    }

    fn session_port(&self) -> Port {
        self.session.route().map_or(Port::LOCAL, |route| route.port)
    }
}
