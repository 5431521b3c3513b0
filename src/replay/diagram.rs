//! What each format puts in a sequence diagram.

use std::ptr;

use super::{driver::Request, mesh::Mesh, scenario::Message};
use crate::{
    engine::Verdict,
    protocol::{Code, Command, DATA_LINE, Port, Reply},
    routing::Destination,
    view::{Lifeline, Sequence},
};

fn sender() -> Lifeline {
    Lifeline { rank: 0, name: "the sender".into() }
}

fn node() -> Lifeline {
    Lifeline { rank: 1, name: "the node".into() }
}

fn behind(port: Port) -> Lifeline {
    Lifeline { rank: 2 + usize::from(port.number()), name: format!("port {port}") }
}

pub(super) fn begin_case(diagram: &mut Sequence, number: usize) {
    diagram.heading(format!("Case {number}"));
}

/// More than a label can show.
const ENOUGH: usize = 256;

pub(super) fn draw_request(
    diagram: &mut Sequence,
    Request { port, command, wire, .. }: Request<'_>,
) {
    let is_blank = command != Command::Data && wire.trim_ascii().is_empty();
    let label = if is_blank { b"(a blank line)".into() } else { label(wire) };
    diagram.arrow(behind(port), node(), &label, None);
}

pub(super) fn draw_onward(diagram: &mut Sequence, port: Port, command: &[u8]) {
    diagram.arrow(node(), behind(port), &label(command), None);
}

pub(super) fn draw_reply(diagram: &mut Sequence, port: Port, code: Code) {
    let label = format!("{code} {}", code.meaning());
    diagram.arrow(node(), behind(port), label.as_bytes(), Some(code));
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

/// One query's `TO` line, the port of the `row` that it went to, and its `answer` as the transcript has it.
pub(super) fn draw_query(
    diagram: &mut Sequence,
    to: &[u8],
    row: Option<Port>,
    code: Code,
    answer: &[u8],
) {
    diagram.arrow(sender(), node(), to, None);
    row.inspect(|&row| diagram.arrow(node(), behind(row), to, None));
    diagram.arrow(node(), sender(), format!("{code} {}", code.meaning()).as_bytes(), Some(code));
    diagram.note(answer);
}

/// A message's way through the MTAs, and its reply's way back.
pub(super) fn draw_message(
    diagram: &mut Sequence,
    Mesh(mtas): &Mesh,
    &Message { number, start, address, .. }: &Message<'_>,
    reply: &Reply,
) {
    let (mut way, mut label, mut at) = (vec![sender()], format!("TO:{address}"), start);
    diagram.heading(format!("Message {number}"));
    for hop in reply.path() {
        let (name, table) = &mtas[at];
        let lifeline = Lifeline { rank: 1 + at, name: name.to_string() };
        diagram.arrow(way[way.len() - 1].clone(), lifeline.clone(), label.as_bytes(), None);
        way.push(lifeline);
        let winner = hop.port.and_then(|_| table.entry_for(Destination::X400(address)));
        let entry = table
            .entries()
            .iter()
            .zip(1..)
            .find(|(entry, _)| winner.is_some_and(|winner| ptr::eq(*entry, winner)));
        label =
            entry.map(|(entry, row)| format!("entry {row}: {}", entry.pattern)).unwrap_or_default();
        at = hop.port.and_then(Mesh::node_behind).unwrap_or(at);
    }
    for (pair, from_the_end) in way.windows(2).rev().zip(0..) {
        let text = match (from_the_end, reply.code.is_accepted(), pair[0] == sender()) {
            (0, true, _) => format!("{} delivered by {label}", Code::Delivered),
            (_, _, true) => format!("{} {}", reply.code, Verdict(reply)),
            _ => format!("{} {}", reply.code, reply.code.meaning()),
        };
        diagram.arrow(pair[1].clone(), pair[0].clone(), text.as_bytes(), Some(reply.code));
    }
    diagram.note(format!("{number} -- {}", Verdict(reply)).as_bytes());
}
