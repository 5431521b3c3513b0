//! A server at one node's place in a network file. We play all its neighbours.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, hash_map},
    ffi::OsString,
    io, mem,
    time::Duration,
};

use fastrand::Rng;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    task::JoinSet,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    Counterexample, Outcome, Settings, Shrink, Subject, Symptom, Trial, Verdict,
    events::{
        Event, Events, Expected, LONGEST_REPLY, SETTLING, difference, in_words, position_of,
        read_replies,
    },
    launched::Launched,
    neighbours::{MOST_EVENTS, Neighbours},
    outernet::{Input, Routes, cast, random_inputs, smaller_inputs, write_inputs},
    pick,
    place::Place,
    scenes::{Cast, Scene},
    stage::Stage,
    test,
};
use crate::{
    protocol::{Codec, Frame, Name, Port},
    replay::{Offline, Request},
    routing::{Pattern, RouteSource, Table},
    text::describe,
    transport::connect,
};

/// Of a large node, so many names are used.
const MOST_NAMES: usize = 32;

/// Starts `command` as the server, unless that is empty. `tried` is told of each rule. The error
/// says why there could be no test.
pub(crate) async fn test_server(
    mut place: Place,
    command: &[OsString],
    settings: Settings,
    tried: impl FnMut(&Trial),
) -> io::Result<Outcome> {
    let _claim = (!command.is_empty()).then(|| place.move_to_free_ports()).transpose()?;
    let (mut neighbours, events) = Neighbours::new(place.outputs.clone());
    neighbours.begin_case().await?;
    let usable: Routes = place.routes.iter().take(MOST_NAMES).cloned().collect();
    // The first port that can reach another leaves the most rules to try.
    let mut ports: Vec<_> = place.inputs.keys().copied().collect();
    ports.sort_by_key(|&port| Reverse(cast(&usable, &[port]).len()));
    let for_start = settings.timeout;
    let mut server = Server {
        place,
        usable,
        ports,
        neighbours,
        events,
        command,
        for_start,
        launched: None,
        needs_reset: false,
    };
    if let Some(mut found) = server.start().await? {
        if command.is_empty() {
            return Err(io::Error::other(found.detail));
        }
        found.slip = Some("the server does not listen on each port of its table".into());
        let trial = Trial { rule: Some("the server listens"), verdict: Verdict::Failed(found) };
        let others = server.rules().into_iter().filter(|_| settings.tries_all);
        let others = others.map(|(rule, _)| Trial { rule: Some(rule), verdict: Verdict::NotTried });
        return Ok(Outcome {
            trials: [trial].into_iter().chain(others).collect(),
            random_cases: 0,
        });
    }
    test(&mut server, settings, tried).await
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

/// Commands from one client on each port.
#[derive(Clone)]
struct Script {
    inputs: Vec<Input>,
    pace: Pace,
}

#[derive(Clone)]
enum Case {
    Script(Script),
    Scene(Scene),
}

impl Script {
    fn smaller(&self) -> impl Iterator<Item = Self> {
        let calmer =
            (self.pace != Pace::OneByOne).then(|| Self { pace: Pace::OneByOne, ..self.clone() });
        calmer
            .into_iter()
            .chain(smaller_inputs(&self.inputs).map(|inputs| Self { inputs, pace: self.pace }))
    }
}

impl Shrink for Case {
    fn smaller(&self) -> impl Iterator<Item = Self> {
        let script = if let Self::Script(script) = self { Some(script) } else { None };
        script.into_iter().flat_map(Script::smaller).map(Self::Script)
    }

    fn is_optional(&self) -> bool {
        matches!(self, Self::Scene(scene) if scene.is_optional())
    }
}

struct Server<'a> {
    place: Place,
    usable: Routes,
    /// Its inputs. The rules' commands come in on the first.
    ports: Vec<u16>,
    neighbours: Neighbours,
    events: Events,
    /// Empty for a server that was started by hand.
    command: &'a [OsString],
    for_start: Duration,
    launched: Option<Launched>,
    /// The last case may have left sessions open.
    needs_reset: bool,
}

/// A command, and all that it must cause.
type Step = (Input, Vec<(u16, Event)>);

impl Server<'_> {
    /// Leaves out each `TO` that would share an outgoing port with another session, since the
    /// statement does not say how a neighbour tells those apart. Every session ends with `QUIT`.
    fn steps(&self, case: &Script) -> Vec<Step> {
        let mut table = Table::default();
        for (name, port) in &self.place.routes {
            if let Some((name, port)) = Name::parse(name.as_bytes()).zip(Port::new(*port)) {
                table.push(Pattern::Name(name), port, RouteSource::Automatic);
            }
        }
        let (mut engine, mut expected, mut open) =
            (Offline::new(&table), Expected::default(), BTreeMap::<u16, u16>::new());
        let mut step = |input: &Input, open: &mut BTreeMap<u16, u16>| {
            let to = input.line.strip_prefix("TO:");
            let route = self.place.routes.iter().find(|(name, _)| to == Some(name));
            match route.map(|route| route.1) {
                None if to.is_some_and(|to| self.place.unusable.contains(to)) => return None,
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
        let address = &self.place.inputs[&port];
        let stream =
            timeout(wait, connect(address)).await.unwrap_or(Err(io::ErrorKind::TimedOut.into()));
        stream.map(TcpStream::into_split).map_err(|error| {
            io::Error::other(format!(
                "no server takes connections at {address}, port {port} of {}: {}",
                self.place.name,
                describe(&error)
            ))
        })
    }

    /// Starts the server if that is our job, and makes sure that it listens on each of its ports.
    async fn start(&mut self) -> io::Result<Option<Counterexample>> {
        if !self.command.is_empty() {
            self.launched = Some(Launched::start(self.command, self.place.table())?);
        }
        let deadline = Instant::now() + self.for_start;
        for &port in &self.ports {
            while let Err(absent) = self.connect(port, self.for_start).await {
                if let Some(server) = self.launched.as_mut().filter(|_| Instant::now() < deadline)
                    && server.ending(SETTLING).await.is_none()
                {
                    continue;
                }
                let found = Counterexample::new(Symptom::Crash, absent.to_string());
                return Ok(Some(self.stop_after(found).await));
            }
        }
        Ok(None)
    }

    /// After a failure, a server of our own starts afresh. Its end and its output may say more.
    async fn stop_after(&mut self, mut found: Counterexample) -> Counterexample {
        let Some(mut server) = self.launched.take() else { return found };
        if let Some(ending) = server.ending(2 * SETTLING).await {
            (found.symptom, found.detail) =
                (Symptom::Crash, format!("{ending}, and {}", found.detail));
        }
        Counterexample { stderr: server.stop().await, ..found }
    }

    fn cast(&self) -> Option<Cast> {
        let is_onward = |port: u16| port != 0 && port != self.ports[0];
        let on = self.usable.iter().find(|route| is_onward(route.1))?.clone();
        let other = self.usable.iter().find(|route| is_onward(route.1) && route.1 != on.1).cloned();
        Some(Cast { is_plain: self.place.plain.contains(&on.1), on, other })
    }

    async fn play(&mut self, scene: Scene, wait: Duration) -> Option<Counterexample> {
        let cast = self.cast()?;
        let mut stage = Stage {
            entrance: &self.place.inputs[&self.ports[0]],
            neighbours: &mut self.neighbours,
            events: &mut self.events,
            wait,
            story: String::new(),
            clients: 0,
        };
        scene.play(&mut stage, &cast).await.err().map(|found| *found)
    }

    /// A server may keep a session for each port, whatever becomes of its connection.
    async fn reset(&self, wait: Duration) {
        for &port in self.place.inputs.keys() {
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
                None => match difference(&event, &due) {
                    Some(detail) => return Err((Symptom::WrongOutput, detail)),
                    None => return Err(self.unexpected(&event).await),
                },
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

impl Subject for Server<'_> {
    type Case = Case;

    fn rules(&self) -> Vec<(&'static str, Case)> {
        let rules = cast(&self.usable, &self.ports);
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
        let scripts =
            rules.map(|(name, inputs, pace)| (name, Case::Script(Script { inputs, pace })));
        let cast = self.cast();
        let scenes = Scene::ALL
            .into_iter()
            .filter(|(_, scene)| cast.as_ref().is_some_and(|cast| scene.can_be_played(cast)));
        scripts.chain(scenes.map(|(name, scene)| (name, Case::Scene(scene)))).collect()
    }

    fn random(&self, random: &mut Rng) -> Case {
        let ports: Vec<_> = self.place.inputs.keys().copied().collect();
        Case::Script(Script {
            inputs: random_inputs(&self.usable, &ports, random),
            pace: pick(&[Pace::OneByOne, Pace::OneByOne, Pace::Together], random),
        })
    }

    async fn run(&mut self, case: &Case, wait: Duration) -> io::Result<Option<Counterexample>> {
        if !self.command.is_empty() && self.launched.is_none() {
            if let Some(found) = self.start().await? {
                return Ok(Some(found));
            }
        } else if self.needs_reset {
            self.reset(wait).await;
        }
        self.neighbours.begin_case().await?;
        while self.events.try_recv().is_ok() {}
        let found = match case {
            Case::Script(script) => self.follow(script, wait).await,
            Case::Scene(scene) => self.play(*scene, wait).await,
        };
        self.needs_reset = found.is_some();
        match found {
            Some(found) => Ok(Some(self.stop_after(found).await)),
            None => Ok(None),
        }
    }
}

impl Server<'_> {
    async fn follow(&mut self, case: &Script, wait: Duration) -> Option<Counterexample> {
        let (steps, mut readers, mut connections) =
            (self.steps(case), JoinSet::new(), HashMap::new());
        let (mut sent, mut due, mut got, mut outcome) =
            (Vec::new(), Vec::new(), Vec::new(), Ok(()));
        for group in steps.chunk_by(|a, b| case.pace == Pace::Together && a.0.port == b.0.port) {
            let port = group[0].0.port;
            if let hash_map::Entry::Vacant(vacant) = connections.entry(port) {
                let (replies, commands) = match self.connect(port, wait).await {
                    Ok(halves) => halves,
                    Err(gone) => {
                        outcome = Err((Symptom::Crash, gone.to_string()));
                        break;
                    }
                };
                readers.spawn(read_replies(self.neighbours.sender(), port, replies));
                vacant.insert(commands);
            }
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
        let lines = |events: &[(u16, Event)]| {
            events
                .iter()
                .map(|(port, event)| in_words(*port, event) + "\n")
                .collect::<String>()
                .into()
        };
        outcome.err().map(|(symptom, detail)| Counterexample {
            symptom,
            slip: None,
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
        })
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
