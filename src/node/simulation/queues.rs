//! Senders with ids in a world with stores, and the promise of 100, 102 and "undeliverable".

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use fastrand::Rng;
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep},
};

use super::{
    Tally,
    disk::SyncOf,
    world::{End, NODES, Sessions, World},
};
use crate::{
    ClientError,
    client::{Body, Connection, Outgoing, Pipeline, Step, Window},
    protocol::{Code, FailureKind, Label, MessageKind, Mode, With},
    store::{Disk, Entry, State},
};

/// One sender's messages, which all go the same way.
struct Run {
    entry: usize,
    end: usize,
    destination: String,
    mode: Mode,
    messages: Vec<Sent>,
}

#[derive(Debug)]
struct Sent {
    id: String,
    body: Bytes,
    /// 100 or 102, if it was confirmed.
    code: Option<Code>,
    /// A try that was not confirmed may have reached a store.
    was_in_doubt: bool,
}

impl Run {
    fn random(name: usize, world: &World, random: &mut Rng) -> Self {
        let ends: Vec<_> = (0..NODES).filter(|&node| world.has_store(node)).collect();
        let end = random.choice(ends).unwrap();
        let destination = format!("N{end}{}", if random.u8(..3) > 0 { "/files" } else { "" });
        let mode = if random.u8(..4) > 0 { Mode::Hold } else { Mode::Once };
        let entry = random.usize(..NODES);
        let message = |number| {
            let id = format!("{name}/{number}");
            let length =
                if random.u8(..25) == 0 { random.usize(3000..6000) } else { random.usize(..8) };
            let body = format!("{id} {}", "QUIT.\n\\".repeat(length)).into();
            Sent { id, body, code: None, was_in_doubt: false }
        };
        Self { entry, end, destination, mode, messages: (0..8).map(message).collect() }
    }

    /// Tries each message until it is confirmed or refused for good, or the time is over.
    async fn send(mut self, world: Arc<World>, mut random: Rng) -> Self {
        let window = Window { messages: random.usize(1..8), bytes: usize::MAX };
        let mut pipeline = Pipeline::new(Disk::inline(), window);
        for (index, Sent { id, body, .. }) in self.messages.iter().enumerate() {
            let name = random.bool().then(|| format!("folder/{}", index % 3).into());
            let label = Label { id: Some(id.as_str().into()), name, ..Label::default() };
            let body = if body.len() > 1000 {
                Body::Large(Arc::new(body.clone()))
            } else {
                Body::Bytes(body.to_vec())
            };
            pipeline.unanswered.push_back(Outgoing::new(index, label, body));
        }
        sleep(Duration::from_millis(random.u64(..20_000))).await;
        let start = Instant::now();
        while !pipeline.unanswered.is_empty() && start.elapsed() < Duration::from_secs(30) {
            sleep(Duration::from_millis(random.u64(..1000))).await;
            let Some(mut connection) = self.open(&world).await else { continue };
            let mut no_more = mpsc::channel(1).1;
            let sent = pipeline.run(&mut connection, &mut no_more, |step| {
                if let Step::Taken(message, code) = step {
                    world.count_if("resumed", message.was_resumed);
                    self.messages[message.tag].code = Some(code.unwrap_or(Code::Forwarded));
                    self.messages[message.tag].was_in_doubt = message.is_in_doubt;
                }
            });
            let is_final = matches!(sent.await, Err(ClientError::Refused(refusal)) if refusal.failure_kind() != FailureKind::Temporary);
            pipeline
                .unanswered
                .iter()
                .for_each(|message| self.messages[message.tag].was_in_doubt = message.is_in_doubt);
            if is_final {
                pipeline.unanswered.pop_front();
            }
        }
        self
    }

    async fn open(&self, world: &Arc<World>) -> Option<Connection> {
        let stream = Box::new(world.call(self.entry)?.0);
        let (mut connection, _) =
            Connection::greet(stream, "", Duration::from_secs(40)).await.ok()?;
        let opened =
            connection.open(&With { mode: self.mode, ..With::default() }, &self.destination).await;
        if let Err(ClientError::Refused(refusal)) = &opened {
            let has_no_queue =
                world.is_sealed() && self.mode == Mode::Hold && !world.has_store(self.entry);
            let due = if has_no_queue { Code::Unsupported } else { Code::Unreachable };
            // A node that drains refuses before it looks.
            assert!([due, Code::Unreachable].contains(&refusal.code), "{refusal}");
        }
        opened.ok().map(|_| connection)
    }

    /// Gives the number of arrivals that were this run's.
    fn verify(&self, world: &World, held: &[(usize, Entry)], is_honest: bool) -> usize {
        let (arrivals, mut explained, mut last) = (world.arrivals(), 0, None);
        let may_pass_other_stores = !world.is_sealed()
            && (0..NODES)
                .any(|node| ![self.entry, self.end].contains(&node) && world.has_store(node));
        let disk_has_reordered =
            self.destination.contains('/') && world.has_reordered_inbox(self.end);
        world.count_if("senders whose inbox the disk has reordered", disk_has_reordered);
        for Sent { id, body, code, was_in_doubt } in &self.messages {
            let found: Vec<_> = (0..arrivals.len()).filter(|&at| arrivals[at].1 == *body).collect();
            assert!(found.len() <= 1, "{id} arrived {} times", found.len());
            assert!(
                found.iter().all(|&at| arrivals[at].0 == End::Application(self.end)),
                "{id} went astray"
            );
            let own = |state| {
                held.iter()
                    .filter(move |(_, entry)| entry.id == id.as_bytes() && entry.state == state)
            };
            let (has_arrived, is_undeliverable) =
                (!found.is_empty(), own(State::Undeliverable).count() > 0);
            match code {
                Some(Code::Queued) => {
                    assert!(has_arrived || is_undeliverable, "{id} was queued, and is lost")
                }
                Some(_) => assert!(has_arrived, "{id} was confirmed, and is lost"),
                None => assert!(
                    *was_in_doubt || !(has_arrived || is_undeliverable),
                    "{id} was refused, and taken"
                ),
            }
            for (node, entry) in own(State::Undeliverable) {
                assert!(!world.is_sealed() || *node == self.entry, "{id} has left its first store");
                // A verdict knows nothing of a copy that the sender queued later.
                assert!(
                    entry.may_have_arrived || !has_arrived || *was_in_doubt,
                    "{id} has arrived: {entry:?}"
                );
                world.count(&format!(
                    "undeliverable, {}, may have arrived: {}",
                    self.check_verdict(entry),
                    entry.may_have_arrived
                ));
                let is_reported = own(State::Report)
                    .any(|(at, report)| *at == self.entry && report.verdict == entry.verdict);
                let has_tried = held.iter().any(|(_, report)| {
                    report.key.kind == MessageKind::Report
                        && report.key.origin.node.as_str() == format!("N{node}")
                });
                let needs_report = world.has_store(self.entry) && *node != self.entry;
                assert!(!needs_report || is_reported || has_tried, "{id} is not reported");
                world.count_if("reports", is_reported);
            }
            assert!(is_undeliverable || own(State::Report).count() == 0, "{id} has a false report");
            if code.is_some()
                && !is_undeliverable
                && !disk_has_reordered
                && is_honest
                && (self.mode == Mode::Once || !may_pass_other_stores)
            {
                assert!(last.replace(found[0]) < Some(found[0]), "{id} overtook another");
                world.count("messages whose order was checked");
            }
            world.count(&format!("answered {code:?}, arrived: {has_arrived}"));
            explained += found.len();
        }
        explained
    }

    /// Only the program at a node's `app` refuses anything for good.
    fn check_verdict(&self, entry: &Entry) -> &'static str {
        let (verdict, is_for_program) =
            (entry.verdict.as_deref().unwrap(), !self.destination.contains('/'));
        if verdict.starts_with("expired at ") {
            "expired"
        } else if is_for_program
            && verdict.starts_with(&format!("the application failed at N{}", self.end))
        {
            "refused"
        } else if is_for_program
            && entry.may_have_arrived
            && verdict.starts_with(&format!("no confirmation at N{}", self.end))
        {
            "unknown"
        } else {
            panic!("this verdict cannot be true: {entry:?}")
        }
    }
}

pub(super) async fn simulate(
    mut random: Rng,
    sessions: Sessions,
    omitted: Option<SyncOf>,
) -> Tally {
    let world = World::with_stores(random.fork(), sessions, omitted).await;
    let send = |name| Run::random(name, &world, &mut random).send(world.clone(), random.fork());
    let senders: JoinSet<_> = (0..6).map(send).collect();
    let faults = tokio::spawn(world.clone().inject_faults());
    let is_honest = !world.is_fleet() || random.u8(..4) == 0;
    let tampering = (!is_honest).then(|| tokio::spawn(world.clone().tamper()));
    let runs: BTreeMap<_, _> =
        senders.join_all().await.into_iter().map(|run| (run.messages[0].id.clone(), run)).collect();
    sleep(Duration::from_millis(random.u64(..15_000))).await;
    faults.abort();

    world.heal();
    if let Some(tampering) = tampering {
        world.replay_late(tampering.await.unwrap()).await;
    }
    let held = world.stop_stores().await;
    let waiting: Vec<_> = held.iter().filter(|(_, entry)| entry.state == State::Waiting).collect();
    assert!(waiting.is_empty(), "the queues do not run empty: {waiting:#?}");
    let explained: usize = runs.values().map(|run| run.verify(&world, &held, is_honest)).sum();
    assert_eq!(explained, world.arrivals().len(), "something arrived that nobody sent whole");
    world.tally()
}
