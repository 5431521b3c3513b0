//! Offering a session to a next hop: `VIA`, `WITH` and `TO` go out together, and their replies
//! show what the peer knows and whether it takes the session.

use std::time::Duration;

use bytes::BytesMut;

use super::{failure::Failure, seal::Course, session::Route, timeouts::hop_timeout};
use crate::protocol::{
    Capabilities, Code, Command, DownLinks, FailureKind, Mode, Name, Notice, Reply, Via, With,
    write_command,
};

/// A session as one node asks the next for it.
#[derive(Debug)]
pub(crate) struct Offer<'a> {
    pub(crate) route: &'a Route,
    /// The nodes passed, this one last.
    via: Via,
    /// How long this node waits for the answer.
    pub(crate) timeout: Duration,
    /// How much sooner the next node must give up, for its reply to get here in time.
    margin: Duration,
    /// The node before has left less than half of the usual time.
    is_hurried: bool,
}

impl<'a> Offer<'a> {
    /// `spent` is the time that earlier offers of the same `TO` have taken.
    pub(crate) fn new(
        node: &Name,
        route: &'a Route,
        answer_timeout: Duration,
        spent: Duration,
    ) -> Self {
        let [own, next] = [0, 1].map(|more| hop_timeout(answer_timeout, route.via.hops() + more));
        let timeout = route.time_to_answer(answer_timeout).saturating_sub(spent);
        let (margin, is_hurried) = (own.saturating_sub(next), timeout < own / 2);
        Self { route, via: route.via.through(node), timeout, margin, is_hurried }
    }

    /// Whether `failure` shows that something is wrong with the link.
    pub(crate) fn blames_link(&self, failure: &Failure) -> bool {
        !(self.is_hurried && matches!(failure, Failure::OfferTimeout(_)))
    }

    /// Whether the timeout starts afresh when the offer is written to such a peer.
    ///
    /// One that is not told what time is left takes its whole share from then, and giving up before
    /// it does would blame this link for a fault further on. Only the first node can wait that long.
    pub(crate) fn restarts_timeout(&self, peer: Capabilities) -> bool {
        !peer.notices && self.route.via.hops() == 0
    }

    /// Refuses an offer whose `VIA` the next node could not read. That is no fault of the link, so
    /// it is not tried.
    pub(crate) fn check_size(&self, line_limit: usize) -> Result<(), Reply> {
        if "VIA:".len() + self.via.as_str().len() > line_limit {
            Err(via_too_long())
        } else {
            Ok(())
        }
    }

    /// Whether an offer that has failed on an idle connection is made again on a new one. That is
    /// of no use with a peer that breaks the protocol, or that is alive and has let the time pass.
    pub(crate) fn is_retried(failure: &Failure, peer_is_alive: bool) -> bool {
        match failure {
            Failure::Protocol(_) => false,
            Failure::OfferTimeout(_) => !peer_is_alive,
            _ => true,
        }
    }

    /// Writes the offer to a peer on a plain link, which need not answer.
    pub(crate) fn write_plain(&self, out: &mut BytesMut) -> Reply {
        write_command(Command::To(&self.route.destination), out);
        Code::Forwarded.into()
    }

    /// Writes the offer to a peer outside the file, which hears `WITH` only if the client asked for
    /// more than messages.
    pub(crate) fn write_to_outsider(&self, out: &mut BytesMut) -> Handshake {
        let mode = self.route.with.mode;
        self.write((mode != Mode::Messages).then(|| With { mode, ..With::default() }), out)
    }

    /// Writes the offer to a neighbour, with `left` of the timeout to go. `leaves_tls` proposes
    /// that a seal's path go on without the link's TLS.
    pub(crate) fn write_to_neighbour(
        &self,
        left: Duration,
        leaves_tls: bool,
        out: &mut BytesMut,
    ) -> Handshake {
        let within = Some(self.time_for_next(left));
        self.write(Some(With { within, leaves_tls, ..self.route.with.clone() }), out)
    }

    /// Writes the offer to its last node, as if the relays of `course` had passed it on. A relay
    /// may have made its course up, so that never takes the session over the `hop_limit`.
    pub(crate) fn write_in_seal(
        mut self,
        course: &Course,
        hop_limit: usize,
        left: Duration,
        out: &mut BytesMut,
    ) -> Handshake {
        for relay in course.relays().take(hop_limit.saturating_sub(self.via.hops())) {
            self.via = self.via.through(relay);
        }
        let within = Some(self.time_for_next(left));
        self.write(
            Some(With { within, down: DownLinks::default(), ..self.route.with.clone() }),
            out,
        )
    }

    fn time_for_next(&self, left: Duration) -> Duration {
        left.saturating_sub(self.margin).max(left / 2)
    }

    fn write(&self, with: Option<With>, out: &mut BytesMut) -> Handshake {
        write_command(Command::Via(self.via.as_str()), out);
        if let Some(with) = &with {
            write_command(Command::With(&with.to_string()), out);
        }
        write_command(Command::To(&self.route.destination), out);
        Handshake {
            awaited: Awaited::Via { then_with: with.is_some() },
            peer: Capabilities::STATEMENT,
            via_was_refused: false,
            old_session: None,
        }
    }
}

fn via_too_long() -> Reply {
    Reply::from(Code::OverLimit)
        .of_kind(FailureKind::Final)
        .because("the VIA line is too long for the next hop")
}

/// The replies to an offer that has been written.
#[derive(Debug)]
pub(crate) struct Handshake {
    awaited: Awaited,
    peer: Capabilities,
    /// A 403 to `VIA` means a full node if the connection then ends, and else a long line.
    via_was_refused: bool,
    old_session: Option<OldSession>,
}

/// A session that is open on the offer's connection, and that a refusal may leave open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OldSession {
    pub(crate) peer: Capabilities,
    /// The peer has said meanwhile that its path has failed.
    pub(crate) is_stale: bool,
}

#[derive(Clone, Copy, Debug)]
enum Awaited {
    Via { then_with: bool },
    With,
    To,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// A line before `TO` is answered, so the peer is alive.
    Alive,
    Answered(Reply),
}

impl Handshake {
    /// With the session that is still open on the offer's connection, if there is one.
    pub(crate) fn following(self, old_session: Option<OldSession>) -> Self {
        Self { old_session, ..self }
    }

    pub(crate) fn old_session(&self) -> Option<OldSession> {
        self.old_session
    }

    /// What the peer has shown that it knows.
    pub(crate) fn peer(&self) -> Capabilities {
        self.peer
    }

    /// Whether the peer has taken `VIA` for nonsense, and so will drop the list of nodes.
    pub(crate) fn hides_loops(&self) -> bool {
        !self.peer.via && !self.via_was_refused && !matches!(self.awaited, Awaited::Via { .. })
    }

    /// Takes the offer's replies off `input`, as far as they have come; `None` asks for more bytes.
    pub(crate) fn decode(
        &mut self,
        input: &mut &[u8],
        limit: usize,
    ) -> Option<Result<Step, Failure>> {
        let mut step = self.decode_one(input, limit)?;
        while let Ok(Step::Alive) = step
            && let Some(next) = self.decode_one(input, limit)
        {
            step = next;
        }
        Some(step)
    }

    fn decode_one(&mut self, input: &mut &[u8], limit: usize) -> Option<Result<Step, Failure>> {
        let peer = match (self.awaited, &mut self.old_session) {
            (_, Some(old)) if old.peer.notices => {
                while let Some(notice) = Notice::decode(input) {
                    old.is_stale |= notice != Notice::Busy;
                }
                old.peer
            }
            (Awaited::With, _) if self.peer.via => Capabilities::ALL,
            _ => self.peer,
        };
        let reply = peer.decode(input, limit).transpose()?;
        Some(reply.map_err(Failure::from).and_then(|reply| self.step(reply)))
    }

    fn step(&mut self, reply: Reply) -> Result<Step, Failure> {
        match (self.awaited, reply.code) {
            (Awaited::Via { then_with }, code) => {
                match code {
                    Code::Forwarded => self.peer = Capabilities::VIA,
                    Code::UnknownCommand => {}
                    Code::OverLimit => self.via_was_refused = true,
                    code => return Err(Failure::out_of_place(code, "VIA")),
                }
                self.awaited = if then_with { Awaited::With } else { Awaited::To };
            }
            (Awaited::With, code) => {
                let knows_it = matches!(code, Code::Forwarded | Code::Unsupported);
                if knows_it && self.peer.via {
                    self.peer = Capabilities::ALL;
                }
                self.awaited = Awaited::To;
            }
            (Awaited::To, _) if self.via_was_refused && reply.code.is_accepted() => {
                return Err(Failure::OverLimit);
            }
            (Awaited::To, _) if self.via_was_refused => return Ok(Step::Answered(via_too_long())),
            (Awaited::To, Code::SessionEnded) => {
                return Err(Failure::out_of_place(reply.code, "TO"));
            }
            (Awaited::To, _) => return Ok(Step::Answered(reply)),
        }
        Ok(Step::Alive)
    }

    /// What `failure` of the connection means at this point.
    pub(crate) fn explain(&self, failure: Failure) -> Failure {
        if self.via_was_refused { Failure::OverLimit } else { failure }
    }
}
