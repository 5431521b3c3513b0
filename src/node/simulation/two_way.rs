//! Tunnels and calls under faults: bytes arrive whole and in order, or both ends see that they have not.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, split},
    task::JoinSet,
    time::sleep,
};

use super::{
    Tally,
    world::{End, NODES, Sessions, World},
};
use crate::{
    protocol::{AnswerFrame, Capabilities, Code},
    transport::Duplex,
};

/// A call's answer is its message, so many times over.
pub(super) const REPEATS: usize = 20;

/// What one end has read.
#[derive(Clone, Debug, Default)]
pub(super) struct Heard {
    pub(super) bytes: Vec<u8>,
    /// The stream has ended, and not with a reset.
    pub(super) is_finished: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Tunnel,
    /// A tunnel that its client aborts, and never finishes.
    Aborted,
    Call,
}

#[derive(Debug)]
struct Exchange {
    kind: Kind,
    end: usize,
    /// It starts with a name that no other has.
    payload: Vec<u8>,
    heard: Heard,
}

pub(super) async fn simulate(mut random: Rng, sessions: Sessions) -> Tally {
    let world = World::without_stores(random.fork(), sessions).await;
    let mut clients = JoinSet::new();
    for number in 0..24 {
        let exchange = Exchange::random(number, &mut random);
        let start = Duration::from_millis(random.u64(..20_000));
        let (world, random) = (world.clone(), random.fork());
        clients.spawn(async move {
            sleep(start).await;
            exchange.hold(&world, random).await
        });
    }
    let faults = tokio::spawn(world.clone().inject_faults());
    let mut exchanges = clients.join_all().await;
    faults.abort();

    world.heal();
    sleep(Duration::from_secs(90)).await;
    let mut last = Exchange::random(99, &mut random);
    last.kind = Kind::Tunnel;
    let last = last.hold(&world, random.fork()).await;
    assert_eq!(last.verify(&world), "a whole tunnel", "the network did not recover: {last:?}");
    exchanges.push(last);
    world.expect_idle().await;

    for exchange in &exchanges {
        world.count(exchange.verify(&world));
    }
    for at_target in world.heard_at_targets() {
        let Heard { bytes, is_finished } = at_target.expect("a target still waits for its end");
        let is_it = |sent: &Exchange| sent.payload.starts_with(&bytes);
        assert!(exchanges.iter().any(is_it), "a target has read what nobody sent");
        // An offer that is given up leaves an empty stream.
        if is_finished && !bytes.is_empty() {
            let is_it = |sent: &Exchange| sent.kind == Kind::Tunnel && sent.payload == bytes;
            assert!(exchanges.iter().any(is_it), "a target took a cut tunnel for a whole one");
        }
        world.count_if("a reset at a target", !is_finished);
    }
    world.tally()
}

impl Exchange {
    fn random(number: usize, random: &mut Rng) -> Self {
        let kind = random.choice([Kind::Tunnel, Kind::Tunnel, Kind::Aborted, Kind::Call]).unwrap();
        let mut payload = format!("<{number}>").into_bytes();
        match kind {
            Kind::Call => payload.extend((0..random.usize(..250)).map(|_| random.u8(b'a'..=b'z'))),
            _ => payload.extend((0..1 << random.u32(..14)).map(|_| random.u8(..))),
        }
        Self { kind, end: random.usize(..NODES), payload, heard: Heard::default() }
    }

    async fn hold(mut self, world: &Arc<World>, mut random: Rng) -> Self {
        let Some((mut stream, _)) = world.call(random.usize(..NODES)) else { return self };
        let (before, after) = match self.kind {
            Kind::Call => (format!("WITH:answer\nTO:N{}\nDATA\n", self.end), ".\nQUIT\n"),
            _ => (format!("WITH:stream\nTO:N{}/echo\n", self.end), ""),
        };
        let wire = [before.as_bytes(), &self.payload, after.as_bytes()].concat();
        let is_aborted = self.kind == Kind::Aborted;
        let (mut reader, mut writer) = split(&mut stream);
        let writing = async {
            // A slow stream is open for long enough to lose its path.
            let pieces = if random.bool() { 1 } else { 8 };
            for piece in wire.chunks(wire.len().div_ceil(pieces)) {
                _ = writer.write_all(piece).await;
                if pieces > 1 {
                    sleep(Duration::from_millis(random.u64(..2000))).await;
                }
            }
            if is_aborted {
                return sleep(Duration::from_millis(random.u64(..2000))).await;
            }
            _ = writer.shutdown().await;
            std::future::pending().await
        };
        self.heard.is_finished = tokio::select! {
            biased;
            read = reader.read_to_end(&mut self.heard.bytes) => read.is_ok(),
            () = writing => false,
        };
        stream.abort_on_close(is_aborted);
        self
    }

    /// Checks what the client has read against what it sent and what arrived, and names the outcome.
    fn verify(&self, world: &World) -> &'static str {
        let mut rest = &self.heard.bytes[..];
        next_code(&mut rest);
        if !next_code(&mut rest).is_some_and(Code::is_accepted) {
            return "a session that was not accepted";
        }
        if self.kind == Kind::Call {
            return self.verify_call(rest, world);
        }
        assert!(self.payload.starts_with(rest), "{self:?}");
        if !self.heard.is_finished {
            return "a reset at a client";
        }
        assert!(self.kind == Kind::Tunnel && rest == self.payload, "a cut looked clean: {self:?}");
        "a whole tunnel"
    }

    fn verify_call(&self, mut rest: &[u8], world: &World) -> &'static str {
        let (mut answer, mut has_exited) = (Vec::new(), false);
        while let Some(Some(frame)) = AnswerFrame::decode(&mut rest).map(Result::unwrap) {
            match frame {
                AnswerFrame::Out(bytes) if !has_exited => answer.extend(bytes),
                AnswerFrame::Exit(0) if !has_exited => has_exited = true,
                frame => panic!("{frame:?} in {self:?}"),
            }
        }
        let whole = self.payload.repeat(REPEATS);
        assert!(whole.starts_with(&answer) && (answer == whole || !has_exited), "{self:?}");

        let arrival = (End::Application(self.end), self.payload.clone());
        let arrivals = world.arrivals().iter().filter(|other| **other == arrival).count();
        match rest.first().filter(|first| first.is_ascii_digit()).and_then(|_| next_code(&mut rest))
        {
            Some(code) if code.is_accepted() => {
                assert!(has_exited && arrivals == 1, "{arrivals} arrivals of {self:?}");
                "a whole call"
            }
            Some(Code::Unconfirmed) | None => {
                assert!(arrivals <= 1, "{arrivals} arrivals of {self:?}");
                "a call that was cut"
            }
            Some(_) => {
                assert_eq!(arrivals, 0, "{self:?}");
                "a call that was refused"
            }
        }
    }
}

fn next_code(input: &mut &[u8]) -> Option<Code> {
    Capabilities::ALL.decode(input, 1000).unwrap().map(|reply| reply.code)
}
