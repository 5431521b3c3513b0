//! What each format puts in a sequence diagram.

use super::driver::{Observer, Request};
use crate::{
    engine::Verdict,
    protocol::{Command, DATA_LINE, Port, Reply},
    routing::X400Address,
    view::Sequence,
};

const NODE: &str = "the node";
const SENDER: &str = "the sender";

/// More than a label can show.
const ENOUGH: usize = 256;

/// Passes on what a driver tells it, and draws that too if there is a diagram.
pub(super) struct Drawn<'a, A> {
    pub(super) observer: A,
    pub(super) diagram: Option<&'a mut Sequence>,
}

impl<A> Drawn<'_, A> {
    pub(super) fn case(&mut self, number: usize) {
        if let Some(diagram) = &mut self.diagram {
            diagram.lifeline(NODE);
            diagram.heading(format!("Case {number}"));
        }
    }

    pub(super) fn asked(&mut self, Request { port, command, wire, .. }: &Request<'_>) {
        if let Some(diagram) = &mut self.diagram {
            let is_blank = *command != Command::Data && wire.trim_ascii().is_empty();
            let label = if is_blank { b"(a blank line)".into() } else { label(wire) };
            diagram.arrow(&format!("port {port}"), NODE, &label, None);
        }
    }
}

impl<A: Observer> Observer for Drawn<'_, A> {
    fn sent_on(&mut self, port: Port, command: &[u8]) {
        if let Some(diagram) = &mut self.diagram {
            diagram.arrow(NODE, &format!("port {port}"), &label(command), None);
        }
        self.observer.sent_on(port, command);
    }

    fn replied(&mut self, port: Port, reply: &Reply) {
        if let Some(diagram) = &mut self.diagram {
            let label = format!("{} {}", reply.code, reply.code.meaning());
            diagram.arrow(NODE, &format!("port {port}"), label.as_bytes(), Some(reply.code));
        }
        self.observer.replied(port, reply);
    }
}

/// A command on one line: `DATA` is followed by the start of its body.
fn label(command: &[u8]) -> Vec<u8> {
    let start = &command[..command.len().min(ENOUGH)];
    let command = start.strip_suffix(b"\n").unwrap_or(start);
    match command.strip_prefix(DATA_LINE) {
        Some(body) => [b"DATA ", body.strip_suffix(b".").unwrap_or(body).trim_ascii_end()].concat(),
        None => command.into(),
    }
}

/// One message's way through the MTAs, as its reply tells it.
pub(super) fn draw_message(diagram: &mut Sequence, address: X400Address<'_>, reply: &Reply) {
    let (mut from, mut label) = (SENDER, format!("TO:{address}"));
    for hop in reply.path() {
        diagram.arrow(from, hop.node(), label.as_bytes(), None);
        (from, label) = (hop.node(), "passed on".into());
    }
    diagram.arrow(
        from,
        SENDER,
        format!("{} {}", reply.code, Verdict(reply)).as_bytes(),
        Some(reply.code),
    );
}
