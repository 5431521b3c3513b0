//! What a server under test does on its sockets: hearing it, predicting it, and matching the two.

use std::{collections::HashMap, time::Duration};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    net::tcp::OwnedReadHalf,
    sync::mpsc,
};

use super::diagnosis::place_of_difference;
use crate::{
    lab::neighbour::Heard,
    protocol::{Code, Codec, Command, Frame, Port},
    replay::Observer,
    text::printable,
};

/// How long a case waits for anything that should not come.
pub(super) const SETTLING: Duration = Duration::from_millis(10);

pub(super) const LONGEST_REPLY: u64 = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Event {
    /// On the port where its command went in.
    Reply(Vec<u8>),
    Closed,
    Heard(Heard),
}

/// Each with its port.
pub(super) type Events = mpsc::Receiver<(u16, Event)>;

pub(super) async fn read_replies(
    events: mpsc::Sender<(u16, Event)>,
    port: u16,
    stream: OwnedReadHalf,
) {
    let mut stream = BufReader::new(stream);
    loop {
        let mut line = Vec::new();
        let event = match (&mut stream).take(LONGEST_REPLY).read_until(b'\n', &mut line).await {
            Ok(1..) => Event::Reply(line.trim_ascii_end().into()),
            _ => Event::Closed,
        };
        let is_last = event == Event::Closed;
        if events.send((port, event)).await.is_err() || is_last {
            return;
        }
    }
}

/// What the engine does for a case's commands.
#[derive(Default)]
pub(super) struct Expected {
    pub(super) events: Vec<(u16, Event)>,
    /// The destination of the session on each outgoing port.
    sessions: HashMap<u16, Vec<u8>>,
}

impl Observer for Expected {
    fn sent_on(&mut self, port: Port, command: &[u8]) {
        let (port, mut codec, mut rest) = (port.number(), Codec::new(command.len()), command);
        let heard = match (codec.next(&mut rest), codec.next(&mut rest)) {
            (Some(Frame::Command(Command::To(name))), _) => {
                self.sessions.insert(port, name.into());
                Heard::To(name.into())
            }
            (_, Some(Frame::Body { chunk, .. })) => {
                Heard::Data { to: self.sessions.get(&port).cloned(), body: chunk.into() }
            }
            _ => Heard::Quit { to: self.sessions.remove(&port) },
        };
        self.events.push((port, Event::Heard(heard)));
    }

    fn replied(&mut self, port: Port, code: Code) {
        self.events.push((port.number(), Event::Reply(code.to_string().into())));
    }
}

/// Replies come in their order, and so do bodies. A server may answer before its next hop has
/// anything, and may open a new session before it ends the old one.
pub(super) fn position_of((port, event): &(u16, Event), due: &[(u16, Event)]) -> Option<usize> {
    let first = |is_like: fn(&Event) -> bool| {
        due.iter().position(|(at, other)| at == port && is_like(other))
    };
    match event {
        // A reply may have words after its code.
        Event::Reply(line) => first(|other| matches!(other, Event::Reply(_))).filter(|&at| {
            line.split(|&byte| byte == b' ')
                .next()
                .is_some_and(|code| due[at].1 == Event::Reply(code.into()))
        }),
        Event::Heard(Heard::Data { .. }) => {
            first(|other| matches!(other, Event::Heard(Heard::Data { .. })))
                .filter(|&at| due[at].1 == *event)
        }
        _ => due.iter().position(|(at, other)| at == port && other == event),
    }
}

/// How a body differs from the one that was `due` in its session.
pub(super) fn difference((port, event): &(u16, Event), due: &[(u16, Event)]) -> Option<String> {
    let Event::Heard(Heard::Data { to, body }) = event else { return None };
    due.iter().find_map(|(at, other)| match other {
        Event::Heard(Heard::Data { to: its, body: right }) if at == port && its == to => Some(
            format!("the body out of port {port} differs {}", place_of_difference(right, body)),
        ),
        _ => None,
    })
}

pub(super) fn in_words(port: u16, event: &Event) -> String {
    let text = |bytes: &[u8]| printable(bytes, 200);
    let session = |to: &Option<Vec<u8>>| {
        to.as_ref().map_or(" with no session".into(), |to| format!(" for {}", text(to)))
    };
    match event {
        Event::Reply(line) => format!("reply on port {port}: {}", text(line)),
        Event::Closed => format!("port {port} is closed"),
        Event::Heard(Heard::To(name)) => format!("out of port {port}: TO:{}", text(name)),
        Event::Heard(Heard::Data { to, body }) => {
            format!("out of port {port}: DATA{}: {}.", session(to), text(body))
        }
        Event::Heard(Heard::Quit { to }) => format!("out of port {port}: QUIT{}", session(to)),
        Event::Heard(Heard::CutOff { body }) => {
            format!("out of port {port}: DATA with no end: {}", text(body))
        }
        Event::Heard(Heard::Nonsense(line)) => format!("out of port {port}: {}", text(line)),
    }
}
