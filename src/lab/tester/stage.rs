//! What a [scene](super::scenes) can do to a server, and ask of it.

use std::{ops::RangeInclusive, time::Duration};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    Counterexample, Symptom,
    events::{Event, Events, LONGEST_REPLY, SETTLING, difference, in_words},
    neighbours::{Manner, Neighbours},
};
use crate::{
    lab::neighbour::Heard,
    protocol::Endpoint,
    text::{describe, printable},
    transport::connect,
};

/// The codes that a reply may have.
pub(super) type Codes = RangeInclusive<u16>;
pub(super) const ACCEPTED: Codes = 100..=101;
pub(super) const REFUSED: Codes = 300..=499;
pub(super) const ANY: Codes = 100..=499;

pub(super) type Step<T = ()> = Result<T, Box<Counterexample>>;

/// A name in the server's table, and its port.
pub(super) type Route = (String, u16);

pub(super) struct Stage<'a> {
    /// Where its clients connect.
    pub(super) entrance: &'a Endpoint,
    pub(super) neighbours: &'a mut Neighbours,
    pub(super) events: &'a mut Events,
    pub(super) wait: Duration,
    /// All that was done so far.
    pub(super) story: String,
    pub(super) clients: usize,
}

pub(super) struct Client {
    number: usize,
    pub(super) stream: BufReader<TcpStream>,
}

impl Stage<'_> {
    pub(super) fn note(&mut self, line: &str) {
        self.story += &format!("({line})\n");
    }

    pub(super) fn fault(
        &self,
        symptom: Symptom,
        detail: String,
        [expected, got]: [&str; 2],
    ) -> Box<Counterexample> {
        Box::new(Counterexample {
            sent: self.story.clone().into(),
            expected: expected.into(),
            got: got.into(),
            ..Counterexample::new(symptom, detail)
        })
    }

    pub(super) async fn client(&mut self) -> Step<Client> {
        self.clients += 1;
        let (symptom, why) = match timeout(self.wait, connect(self.entrance)).await {
            Ok(Ok(stream)) => {
                return Ok(Client { number: self.clients, stream: BufReader::new(stream) });
            }
            Ok(Err(error)) => (Symptom::Crash, describe(&error)),
            Err(_) => (Symptom::Hang, "no answer".into()),
        };
        Err(self.fault(symptom, format!("client {} cannot connect: {why}", self.clients), ["", ""]))
    }

    /// A write that fails shows in the replies.
    pub(super) async fn say(&mut self, client: &mut Client, bytes: &[u8]) {
        let size =
            if bytes.len() > 100 { format!(" ({} bytes)", bytes.len()) } else { String::new() };
        self.story += &format!("client {}: {}{size}\n", client.number, printable(bytes, 100));
        _ = timeout(self.wait, client.stream.write_all(bytes)).await;
    }

    pub(super) async fn reply(&mut self, client: &mut Client, codes: Codes) -> Step<u16> {
        let (mut line, number) = (Vec::new(), client.number);
        let mut limited = (&mut client.stream).take(LONGEST_REPLY);
        let read = timeout(self.wait, limited.read_until(b'\n', &mut line)).await;
        let word = line.trim_ascii_end().split(|&byte| byte == b' ').next().unwrap_or_default();
        let code = str::from_utf8(word).ok().and_then(|word| word.parse().ok());
        let (symptom, what) = match (read, code) {
            (Err(_), _) => (Symptom::Hang, format!("had no reply after {:.1?}", self.wait)),
            (Ok(Ok(0) | Err(_)), _) => (Symptom::Crash, "was closed with no reply".into()),
            (_, Some(code)) if codes.contains(&code) => {
                self.story += &format!("  reply to client {number}: {code}\n");
                return Ok(code);
            }
            _ => (
                Symptom::WrongOutput,
                format!("got the reply {}", printable(line.trim_ascii_end(), 100)),
            ),
        };
        let expected = match codes.into_inner() {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("a code from {first} to {last}"),
        };
        Err(self.fault(
            symptom,
            format!("client {number} {what}"),
            [&expected, &String::from_utf8_lossy(&line)],
        ))
    }

    pub(super) async fn ask(
        &mut self,
        client: &mut Client,
        bytes: &[u8],
        codes: Codes,
    ) -> Step<u16> {
        self.say(client, bytes).await;
        self.reply(client, codes).await
    }

    pub(super) async fn to(
        &mut self,
        client: &mut Client,
        route: &Route,
        codes: Codes,
    ) -> Step<u16> {
        self.ask(client, format!("TO:{}\n", route.0).as_bytes(), codes).await
    }

    /// A new client with a session.
    pub(super) async fn session(&mut self, route: &Route) -> Step<Client> {
        let mut client = self.client().await?;
        self.to(&mut client, route, ACCEPTED).await?;
        Ok(client)
    }

    /// Sends a message, which must be accepted and arrive. `body` is escaped.
    pub(super) async fn deliver(
        &mut self,
        client: &mut Client,
        route: &Route,
        body: &[u8],
    ) -> Step {
        self.ask(client, &message(body), ACCEPTED).await?;
        self.arrive(vec![(route, body)]).await
    }

    /// The next whole bodies that go out must be these, in any order.
    pub(super) async fn arrive(&mut self, due: Vec<(&Route, &[u8])>) -> Step {
        let event = |((name, port), body): (&Route, &[u8])| {
            (*port, Event::Heard(Heard::Data { to: Some(name.clone().into()), body: body.into() }))
        };
        let mut due: Vec<_> = due.into_iter().map(event).collect();
        while let Some((port, first)) = due.first() {
            let expected = in_words(*port, first);
            let Some(came) = self.next_body(self.wait).await else {
                let detail = "a message was accepted, and did not arrive".into();
                return Err(self.fault(Symptom::WrongOutput, detail, [&expected, ""]));
            };
            let Some(at) = due.iter().position(|event| *event == came) else {
                let detail =
                    difference(&came, &due).unwrap_or_else(|| "a message went astray".into());
                return Err(self.fault(
                    Symptom::WrongOutput,
                    detail,
                    [&expected, &in_words(came.0, &came.1)],
                ));
            };
            due.remove(at);
        }
        Ok(())
    }

    pub(super) async fn nothing_arrives(&mut self) -> Step {
        let Some((port, event)) = self.next_body(5 * SETTLING).await else { return Ok(()) };
        let detail = "a message went out that should not have".into();
        Err(self.fault(Symptom::WrongOutput, detail, ["", &in_words(port, &event)]))
    }

    /// That of a session, since a next hop drops any other.
    pub(super) async fn next_body(&mut self, wait: Duration) -> Option<(u16, Event)> {
        let deadline = Instant::now() + wait;
        loop {
            let event = timeout_at(deadline, self.events.recv()).await.ok()??;
            if matches!(event.1, Event::Heard(Heard::Data { to: Some(_), .. })) {
                return Some(event);
            }
        }
    }

    pub(super) async fn stop(&mut self, route: &Route) {
        self.note(&format!("the next hop for {} stops", route.0));
        self.neighbours.stop(route.1).await;
        sleep(SETTLING).await;
    }

    /// Makes the next hop of `route` well, after which a message must get through.
    pub(super) async fn recover(&mut self, route: &Route) -> Step {
        self.note(&format!("the next hop for {} is well again", route.0));
        self.neighbours.set_manner(route.1, Manner::default());
        if let Err(error) = self.neighbours.start(route.1).await {
            return Err(self.fault(Symptom::Crash, error.to_string(), ["", ""]));
        }
        while self.next_body(SETTLING).await.is_some() {}
        let mut client = self.session(route).await?;
        self.deliver(&mut client, route, b"again").await?;
        self.ask(&mut client, b"QUIT\n", 200..=200).await.map(drop)
    }
}

pub(super) fn message(body: &[u8]) -> Vec<u8> {
    [b"DATA\n", body, b".\n"].concat()
}
