//! A running server at one node's place in a network file. We play all its neighbours.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, HashSet, hash_map},
    io, mem,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use fastrand::Rng;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    Counterexample, Outcome, Settings, Shrink, Subject, Symptom,
    events::{Event, Expected, LONGEST_REPLY, Reporter, in_words, position_of},
    outernet::{Input, Routes, cast, random_inputs, smaller_inputs, write_inputs},
    pick, test,
};
use crate::{
    FileError, Network,
    network::{Dials, Listen, NodeSpec, Role},
    protocol::{Codec, Endpoint, Frame, Name, Port, With},
    replay::{Offline, Request},
    routing::{Pattern, RouteSource, Table},
    text::describe,
    transport::{connect, listen},
};

/// Of a large node, so many ports and names are used.
const MOST_PORTS: usize = 8;
const MOST_NAMES: usize = 32;
/// More events than this, that nobody has waited for, are a flood.
const MOST_EVENTS: usize = 256;
/// How long a case waits after its last reply, for anything that should not come.
const SETTLING: Duration = Duration::from_millis(10);

/// The part of a node's place that the statement's proxy can fill.
pub(crate) struct Server {
    name: Name,
    routes: Routes,
    /// The names that lead where we play nobody. No case asks for one.
    unusable: HashSet<String>,
    /// Where it listens, by port.
    inputs: BTreeMap<u16, Endpoint>,
    /// Where it dials, by port.
    outputs: BTreeMap<u16, Endpoint>,
}

impl Server {
    pub(crate) fn at(network: &Network, spec: &NodeSpec) -> Result<Self, FileError> {
        let refuse = |why: &str| {
            Err(FileError::whole_file(
                network.source.name(),
                format_args!("{} cannot be tested: {why}", spec.name),
            ))
        };
        if network.has_tls() {
            return refuse("the statement's proxy has no TLS, so use a file without [tls]");
        }
        let is_ordinary = |port| {
            spec.peer(port).is_none_or(|peer| peer.dials == Dials::Both && !peer.shares_port)
        };
        let ports = spec
            .ports
            .iter()
            .filter(|&(&port, _)| !port.is_local() && is_ordinary(port))
            .take(MOST_PORTS);
        let (mut inputs, mut outputs) = (BTreeMap::new(), BTreeMap::new());
        for (port, details) in ports {
            if let Listen::Own(endpoint) = &details.listen {
                inputs.insert(port.number(), endpoint.seen_locally());
            }
            // A node with `transit = false` refuses what the statement passes on.
            if let Role::Link(peer) = &details.role
                && spec.is_transit
            {
                outputs.insert(port.number(), peer.address.clone());
            }
        }
        if inputs.is_empty() {
            return refuse("it has no link or terminal that listens on an address of its own");
        }
        let takes_anybody =
            spec.terms(None).is_ok_and(|terms| terms.check(&With::default()).is_ok());
        let automatic = spec.table.automatic_entries();
        let named = spec
            .table
            .entries()
            .iter()
            .chain(&automatic)
            .filter(|entry| matches!(entry.pattern, Pattern::Name(_)));
        let (mut routes, mut unusable, mut seen) = (Routes::new(), HashSet::new(), HashSet::new());
        for entry in named.filter(|entry| seen.insert(&entry.pattern)) {
            let port = entry.port.number();
            let is_usable = if port == 0 { takes_anybody } else { outputs.contains_key(&port) };
            match is_usable {
                true => routes.push((entry.pattern.to_string(), port)),
                false => _ = unusable.insert(entry.pattern.to_string()),
            }
        }
        Ok(Self { name: spec.name.clone(), routes, unusable, inputs, outputs })
    }

    /// `passed` is told of each rule that holds. The error says why there could be no test.
    pub(crate) async fn test(
        self,
        settings: Settings,
        passed: impl FnMut(&str),
    ) -> io::Result<Outcome> {
        let (sender, events) = mpsc::channel(MOST_EVENTS);
        let (mut neighbours, reporter) =
            (JoinSet::new(), Reporter { sender, case: Arc::default() });
        for (&port, address) in &self.outputs {
            let listeners = listen(address).await.map_err(|error| {
                io::Error::other(format!("cannot listen on {address} as the neighbour on port {port}: {}; stop that node", describe(&error)))
            })?;
            listeners
                .into_iter()
                .for_each(|listener| _ = neighbours.spawn(reporter.clone().accept(port, listener)));
        }
        let usable = self.routes.iter().take(MOST_NAMES).cloned().collect();
        test(
            &mut Trial {
                server: self,
                usable,
                reporter,
                events,
                has_run: false,
                needs_reset: false,
            },
            settings,
            passed,
        )
        .await
    }
}

/// How the commands of a case go out.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pace {
    /// Each waits for all that the one before has caused.
    OneByOne,
    /// The same, a byte at a time.
    ByteByByte,
    /// Those of one port in a row are one write.
    Together,
}

#[derive(Clone)]
struct Case {
    inputs: Vec<Input>,
    pace: Pace,
}

impl Shrink for Case {
    fn smaller(&self) -> impl Iterator<Item = Self> {
        let calmer =
            (self.pace != Pace::OneByOne).then(|| Self { pace: Pace::OneByOne, ..self.clone() });
        calmer
            .into_iter()
            .chain(smaller_inputs(&self.inputs).map(|inputs| Self { inputs, pace: self.pace }))
    }
}

struct Trial {
    server: Server,
    usable: Routes,
    reporter: Reporter,
    events: mpsc::Receiver<(u16, Event)>,
    has_run: bool,
    /// The last case has failed, and may have left sessions open.
    needs_reset: bool,
}

/// A command, and all that it must cause.
type Step = (Input, Vec<(u16, Event)>);

impl Trial {
    /// Leaves out each `TO` that would share an outgoing port with another session, since the
    /// statement does not say how a neighbour tells those apart. Every session ends with `QUIT`.
    fn steps(&self, case: &Case) -> Vec<Step> {
        let mut table = Table::default();
        for (name, port) in &self.server.routes {
            if let Some((name, port)) = Name::parse(name.as_bytes()).zip(Port::new(*port)) {
                table.push(Pattern::Name(name), port, RouteSource::Automatic);
            }
        }
        let (mut engine, mut expected, mut open) =
            (Offline::new(&table), Expected::default(), BTreeMap::<u16, u16>::new());
        let mut step = |input: &Input, open: &mut BTreeMap<u16, u16>| {
            let to = input.line.strip_prefix("TO:");
            let route = self.server.routes.iter().find(|(name, _)| to == Some(name));
            match route.map(|route| route.1) {
                None if to.is_some_and(|to| self.server.unusable.contains(to)) => return None,
                Some(out)
                    if out != 0
                        && open.iter().any(|(from, to)| *from != input.port && *to == out) =>
                {
                    return None;
                }
                Some(out) if out != input.port => _ = open.insert(input.port, out),
                None if input.line == "QUIT" => _ = open.remove(&input.port),
                _ => {}
            }
            let (wire, mut codec) = (input.wire(), Codec::new(usize::MAX / 2));
            let mut rest = wire.as_bytes();
            let Some(Frame::Command(command)) = codec.next(&mut rest) else { return None };
            let body = &rest[..rest.len().saturating_sub(2)];
            engine.answer(
                Request { port: Port::new(input.port)?, command, body, wire: wire.as_bytes() },
                &mut expected,
            );
            Some((input.clone(), mem::take(&mut expected.events)))
        };
        let mut steps: Vec<_> =
            case.inputs.iter().filter_map(|input| step(input, &mut open)).collect();
        for port in open.clone().into_keys() {
            steps.extend(step(&Input { port, line: "QUIT".into(), body: None }, &mut open));
        }
        steps
    }

    async fn connect(
        &self,
        port: u16,
        wait: Duration,
    ) -> io::Result<(OwnedReadHalf, OwnedWriteHalf)> {
        let address = &self.server.inputs[&port];
        let stream =
            timeout(wait, connect(address)).await.unwrap_or(Err(io::ErrorKind::TimedOut.into()));
        stream.map(TcpStream::into_split).map_err(|error| {
            io::Error::other(format!(
                "no server takes connections at {address}, port {port} of {}: {}",
                self.server.name,
                describe(&error)
            ))
        })
    }

    /// A server may keep a session for each port, whatever becomes of its connection.
    async fn reset(&self, wait: Duration) {
        for &port in self.server.inputs.keys() {
            if let Ok((mut replies, mut commands)) = self.connect(port, wait).await {
                _ = commands.write_all(b"QUIT\n").await;
                _ = timeout(5 * SETTLING, replies.read(&mut [0; 64])).await;
            }
        }
        sleep(SETTLING).await;
    }

    /// Takes events until all that are `due` have come, or one that is not. `got` has them all.
    async fn expect(
        &mut self,
        mut due: Vec<(u16, Event)>,
        wait: Duration,
        got: &mut Vec<(u16, Event)>,
    ) -> Result<(), (Symptom, String)> {
        let deadline = Instant::now() + wait;
        while let Some((port, first)) = due.first() {
            let Ok(Some(event)) = timeout_at(deadline, self.events.recv()).await else {
                // A server that has answered everything is alive, and has left something undone.
                let is_alive = due.iter().all(|(_, event)| matches!(event, Event::Heard(_)));
                let symptom = if is_alive { Symptom::WrongOutput } else { Symptom::Hang };
                return Err((
                    symptom,
                    format!("after {wait:.1?}, this had not come: {}", in_words(*port, first)),
                ));
            };
            got.push(event.clone());
            match position_of(&event, &due) {
                Some(at) => _ = due.remove(at),
                None => return Err(self.unexpected(&event).await),
            }
        }
        Ok(())
    }

    async fn unexpected(&self, (port, event): &(u16, Event)) -> (Symptom, String) {
        sleep(SETTLING).await;
        match event {
            Event::Closed => {
                (Symptom::Crash, format!("the server closed the connection on port {port}"))
            }
            _ if self.events.len() >= MOST_EVENTS / 2 => {
                (Symptom::Flood, "the server sent far more than it was asked for".into())
            }
            Event::Reply(line) if line.len() as u64 >= LONGEST_REPLY / 2 => {
                (Symptom::Flood, format!("a reply on port {port} has no end"))
            }
            _ => (
                Symptom::WrongOutput,
                format!("this should not have come: {}", in_words(*port, event)),
            ),
        }
    }
}

impl Subject for Trial {
    type Case = Case;

    fn rules(&self) -> Vec<(&'static str, Case)> {
        // The first port that can reach another leaves the most rules to try.
        let mut ports: Vec<_> = self.server.inputs.keys().copied().collect();
        ports.sort_by_key(|&port| Reverse(cast(&self.usable, &[port]).len()));
        let rules = cast(&self.usable, &ports);
        let richest = rules
            .iter()
            .map(|rule| &rule.1)
            .max_by_key(|inputs| inputs.iter().filter(|input| input.body.is_some()).count())
            .cloned();
        let mut long = richest.clone().unwrap_or_default();
        long.iter_mut()
            .filter_map(|input| input.body.as_mut())
            .take(1)
            .for_each(|body| *body = ["0123456789", "\\\\", "\\.", "\n"].repeat(10_000));
        let of_sockets = [
            (
                "a command may arrive in many pieces",
                richest.clone().unwrap_or_default(),
                Pace::ByteByByte,
            ),
            ("many commands may arrive in one piece", richest.unwrap_or_default(), Pace::Together),
            ("a body may be longer than one read", long, Pace::OneByOne),
        ];
        let rules = rules
            .into_iter()
            .map(|(name, inputs)| (name, inputs, Pace::OneByOne))
            .chain(of_sockets);
        rules.map(|(name, inputs, pace)| (name, Case { inputs, pace })).collect()
    }

    fn random(&self, random: &mut Rng) -> Case {
        let ports: Vec<_> = self.server.inputs.keys().copied().collect();
        Case {
            inputs: random_inputs(&self.usable, &ports, random),
            pace: pick(&[Pace::OneByOne, Pace::OneByOne, Pace::Together], random),
        }
    }

    async fn run(&mut self, case: &Case, wait: Duration) -> io::Result<Option<Counterexample>> {
        if mem::replace(&mut self.needs_reset, true) {
            self.reset(wait).await;
        }
        self.reporter.case.fetch_add(1, Relaxed);
        while self.events.try_recv().is_ok() {}
        let (steps, mut readers, mut connections) =
            (self.steps(case), JoinSet::new(), HashMap::new());
        let (mut sent, mut due, mut got, mut outcome) =
            (Vec::new(), Vec::new(), Vec::new(), Ok(()));
        for group in steps.chunk_by(|a, b| case.pace == Pace::Together && a.0.port == b.0.port) {
            let port = group[0].0.port;
            if let hash_map::Entry::Vacant(vacant) = connections.entry(port) {
                let (replies, commands) = match self.connect(port, wait).await {
                    Ok(halves) => halves,
                    Err(gone) if self.has_run => {
                        outcome = Err((Symptom::Crash, gone.to_string()));
                        break;
                    }
                    Err(absent) => return Err(absent),
                };
                readers.spawn(self.reporter.clone().read_replies(port, replies));
                vacant.insert(commands);
            }
            self.has_run = true;
            sent.extend(group.iter().map(|step| &step.0));
            (due, got) = (group.iter().flat_map(|step| step.1.clone()).collect(), Vec::new());
            let wire: String = group.iter().map(|step| step.0.wire()).collect();
            if let Some(commands) = connections.get_mut(&port) {
                // A write that fails shows in the replies.
                _ = timeout(wait, write(commands, wire.as_bytes(), case.pace)).await;
            }
            outcome = self.expect(due.clone(), wait, &mut got).await;
            if outcome.is_err() {
                break;
            }
        }
        if outcome.is_ok()
            && let Ok(Some(stray)) = timeout(SETTLING, self.events.recv()).await
        {
            outcome = Err(self.unexpected(&stray).await);
            got.push(stray);
        }
        readers.shutdown().await;
        self.needs_reset = outcome.is_err();
        let lines = |events: &[(u16, Event)]| {
            events
                .iter()
                .map(|(port, event)| in_words(*port, event) + "\n")
                .collect::<String>()
                .into()
        };
        Ok(outcome.err().map(|(symptom, detail)| Counterexample {
            symptom,
            detail: match case.pace {
                Pace::OneByOne => format!("at the last command, {detail}"),
                Pace::ByteByByte => format!("at the last command, sent a byte at a time, {detail}"),
                Pace::Together => {
                    format!("at the last port's commands, sent in one piece, {detail}")
                }
            },
            sent: write_inputs(sent).into(),
            expected: lines(&due),
            got: lines(&got),
            stderr: Vec::new(),
        }))
    }
}

async fn write(commands: &mut OwnedWriteHalf, wire: &[u8], pace: Pace) -> io::Result<()> {
    if pace != Pace::ByteByByte {
        return commands.write_all(wire).await;
    }
    for byte in wire.chunks(1) {
        commands.write_all(byte).await?;
        sleep(Duration::from_millis(1)).await;
    }
    Ok(())
}
