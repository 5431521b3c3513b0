//! Plays the clients' side of a recording into a fresh network, which is recorded in its turn.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    io,
    net::SocketAddr,
    path::Path,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use bytes::BytesMut;
use tokio::{
    io::{AsyncWriteExt, copy, sink},
    net::tcp::OwnedWriteHalf,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{diagram::Diagram, format::Recording};
use crate::{
    Network,
    app::{App, Apps},
    lab::neighbour,
    network::{LinkFault, NodeSpec},
    node::{Node, Running, Setup, attach, attach_admitted},
    protocol::{Caller, Mode, Name, Port, With, escape, write_chunk},
    replay::Loopback,
    store::{Os, Store},
    telemetry::{Body, Happening, Record, Recorder, Records, Telemetry},
    text::{counted, printable},
    transport::{BoxFuture, Dialler, Stream},
    view::Sequence,
};

/// How a replay has gone.
pub(crate) struct Replayed {
    /// That were compared.
    pub(crate) replies: usize,
    /// The first, in words and with its line.
    pub(crate) difference: Option<String>,
    pub(crate) notes: Vec<String>,
    pub(crate) diagram: Sequence,
}

/// A connection: its node, and its number there.
type Id = (Name, u64);

/// A recorded connection.
enum Part {
    Played(Played),
    /// A node made it, and will make its like again. Or it has come to what cannot be played.
    Skipped,
}

struct Played {
    /// In the replay.
    id: Id,
    socket: OwnedWriteHalf,
    /// The commands that have no reply yet, for telling which one differs.
    asked: VecDeque<String>,
    /// A reply that was recorded before its body's end.
    early: Option<(usize, Happening)>,
}

struct Player<'a> {
    recording: &'a Recording,
    network: Arc<Network>,
    nodes: Vec<Running>,
    /// What each of them runs.
    setups: Vec<Setup>,
    loopback: Arc<Loopback>,
    records: Records,
    /// What has happened to the played connections, and is yet to be compared.
    happened: HashMap<Id, VecDeque<Happening>>,
    diagram: Diagram,
    replies: usize,
    skipped: usize,
    /// For anything that a node has to do.
    timeout: Duration,
}

impl Recording {
    pub(crate) async fn replay(&self, network: Network) -> io::Result<Replayed> {
        let (network, stores, loopback) =
            (Arc::new(network), tempfile::tempdir()?, Loopback::new().await?);
        let (recorder, records) = Recorder::with_records();
        let (nodes, setups) = start_nodes(&network, recorder, &loopback, stores.path()).await?;
        let mut player = Player {
            recording: self,
            nodes,
            setups,
            timeout: 2 * network.limits.answer_timeout + network.limits.longest_silence(),
            diagram: Diagram::new(network.clone()),
            network,
            loopback,
            records,
            happened: HashMap::new(),
            replies: 0,
            skipped: 0,
        };
        // The file has the faults of the last reload, or of a later time.
        let mut changed = HashSet::new();
        for (_, record) in self.records() {
            if let Happening::Fault(change) = &record.what
                && changed.insert((record.node.clone(), record.port))
            {
                player.set_fault(&record, change[0]);
            }
        }
        let (mut parts, mut difference) = (HashMap::new(), None);
        for (offset, record) in self.records() {
            if let Err(why) = player.play(&mut parts, offset, record).await? {
                difference = Some(why);
                break;
            }
        }
        // The last `QUIT` is still on its way through the later hops.
        while let Ok(Some(record)) = timeout(Duration::from_millis(50), player.records.next()).await
            && player.diagram.add(
                &record,
                player.happened.contains_key(&(record.node.clone(), record.connection)),
            )
        {}
        let skipped = format!(
            "{} went on with a stream, a call, a report or a resumed body, and that was not played",
            counted(player.skipped, "connection")
        );
        let notes = [(player.skipped > 0, skipped), (!self.has_end, "the recording has no last line, so its process still runs, or did not stop in order".into())];
        let notes =
            notes.into_iter().filter_map(|(applies, note)| applies.then_some(note)).collect();
        Ok(Replayed {
            replies: player.replies,
            difference,
            notes,
            diagram: player.diagram.finish(),
        })
    }
}

/// The outer error is the machine's, and the inner one a difference.
type Step = io::Result<Result<(), String>>;

impl Player<'_> {
    async fn play(&mut self, parts: &mut HashMap<Id, Part>, offset: usize, record: Record) -> Step {
        if let Happening::Fault(change) = &record.what {
            self.set_fault(&record, change[1]);
            if change[0].is_some_and(|fault| fault.is_cut || fault.is_silent) {
                // Both ends have to dial again.
                sleep(2 * self.network.limits.heartbeat.min(Duration::from_secs(2))).await;
            }
            return Ok(Ok(()));
        }
        let id = (record.node.clone(), record.connection);
        let part = match parts.remove(&id) {
            Some(part) => part,
            None if self.is_made_by_a_node(&record) => Part::Skipped,
            None => match self.connect(&record).await? {
                Some(played) => Part::Played(played),
                None => {
                    return Ok(Err(self.at(
                        offset,
                        format!("the network has no port {}:{}", record.node, record.port),
                    )));
                }
            },
        };
        let is_closed = record.what == Happening::Closed;
        let (part, outcome) = match part {
            Part::Played(_) if is_beyond_replay(&record.what) => {
                self.skipped += 1;
                (Part::Skipped, Ok(()))
            }
            Part::Played(mut played) => {
                let outcome = self.play_on(&mut played, offset, record).await;
                (Part::Played(played), outcome)
            }
            Part::Skipped => (Part::Skipped, Ok(())),
        };
        parts.extend((!is_closed).then_some((id, part)));
        Ok(outcome)
    }

    fn set_fault(&mut self, Record { node, port, .. }: &Record, fault: Option<LinkFault>) {
        let Ok(position) = self.network.position(node.as_str()) else { return };
        let setup = &mut self.setups[position];
        let faults = &mut Arc::make_mut(&mut setup.spec).faults;
        faults.remove(port);
        faults.extend(fault.map(|fault| (*port, fault.bounded())));
        self.nodes[position].0.reconfigure(setup.clone());
    }

    /// A person can type into a link's port too, but does not start with the neighbour's `VIA`.
    fn is_made_by_a_node(&self, Record { node, port, is_forwarder, what, .. }: &Record) -> bool {
        let by_neighbour = || {
            let far = self.network.node(node.as_str()).ok()?.neighbour(*port)?;
            self.recording.nodes.iter().find(|recorded| *recorded == far.node.as_str())?;
            Some(self.network.node(far.node.as_str()).ok()?.peer(far.port)?.capabilities.is_plain())
        };
        // This holds also where the file's links have changed since.
        let via_recorded_node = |line: &[u8]| {
            let last = line.strip_prefix(b"VIA:")?.rsplit(|&byte| byte == b' ').next()?;
            Some(
                !port.is_local()
                    && self.recording.nodes.iter().any(|recorded| recorded.as_bytes() == last),
            )
        };
        *is_forwarder
            || by_neighbour() == Some(true)
            || matches!(what, Happening::Command { line, .. } if via_recorded_node(line) == Some(true))
    }

    async fn connect(&mut self, Record { node, port, .. }: &Record) -> io::Result<Option<Played>> {
        let position = self.network.position(node.as_str()).ok();
        let Some(position) = position.filter(|&at| self.network.nodes[at].ports.contains_key(port))
        else {
            return Ok(None);
        };
        let (theirs, ours) = self.loopback.pair().await?;
        let number = attach_admitted(&self.nodes[position].0, *port, Box::new(theirs))
            .ok_or(io::ErrorKind::ConnectionRefused)?;
        // The replies are taken from the replay's own records, which have their paths too.
        let ((mut replies, socket), id) = (ours.into_split(), (node.clone(), number));
        tokio::spawn(async move { copy(&mut replies, &mut sink()).await });
        self.happened.insert(id.clone(), VecDeque::new());
        Ok(Some(Played { id, socket, asked: VecDeque::new(), early: None }))
    }

    async fn play_on(
        &mut self,
        played: &mut Played,
        offset: usize,
        Record { port, what, .. }: Record,
    ) -> Result<(), String> {
        match what {
            Happening::Command { line, is_too_long, body } => {
                played.asked.push_back(printable(&line, 80));
                let is_finished = body.as_ref().is_none_or(|body| body.is_finished);
                let wait = self.network.limits.stall_timeout;
                // Any size over the limit is refused alike.
                let over_limit = self.network.limits.message.saturating_add(1);
                let body = body.map(|body| Body { size: body.size.min(over_limit), ..body });
                // A node that takes no more shows in the reply that is missing.
                _ = timeout(wait, send(&mut played.socket, line, is_too_long, body)).await;
                match played.early.take().filter(|_| is_finished) {
                    Some((offset, reply)) => self.compare(played, port, offset, &reply).await,
                    None => Ok(()),
                }
            }
            reply @ Happening::Reply { .. } if played.asked.is_empty() => {
                played.early = Some((offset, reply));
                Ok(())
            }
            reply @ Happening::Reply { .. } => self.compare(played, port, offset, &reply).await,
            Happening::Closed => {
                _ = played.socket.shutdown().await;
                while played.early.is_none()
                    && self.next(&played.id).await.is_some_and(|next| next != Happening::Closed)
                {
                }
                self.happened.remove(&played.id);
                Ok(())
            }
            Happening::Receiver | Happening::Raw => {
                self.next(&played.id).await;
                Ok(())
            }
            Happening::Fault(_) => Ok(()),
        }
    }

    async fn compare(
        &mut self,
        played: &mut Played,
        port: Port,
        offset: usize,
        recorded: &Happening,
    ) -> Result<(), String> {
        let mut replayed = self.next(&played.id).await;
        // That depends on a moment's silence, which a replay does not keep.
        while replayed == Some(Happening::Receiver) {
            replayed = self.next(&played.id).await;
        }
        let command = played.asked.pop_front().unwrap_or_default();
        self.replies += 1;
        let both = essence(recorded).zip(replayed.as_ref().and_then(essence));
        if both.is_some_and(|(old, new)| (0..2).all(|part| self.agree(old[part], new[part]))) {
            return Ok(());
        }
        let (recorded, replayed) = (shown(Some(recorded)), shown(replayed.as_ref()));
        let node = &played.id.0;
        Err(self.at(offset, format!("the reply of {node}:{port} to {command} differs\n  recorded: {recorded}\n  replayed: {replayed}")))
    }

    /// A recorded path ends early at somebody's own proxy, for which a real node stands in here.
    fn agree(&self, recorded: &str, replayed: &str) -> bool {
        let ends_at_unrecorded_node = || {
            let (node, port) = recorded.rsplit(' ').next()?.split_once(':')?;
            let far = self.network.node(node).ok()?.neighbour(Port::parse(port.as_bytes())?)?;
            Some(self.recording.nodes.iter().all(|recorded| recorded != far.node.as_str()))
        };
        replayed.strip_prefix(recorded).is_some_and(|rest| {
            rest.is_empty() || (rest.starts_with(' ') && ends_at_unrecorded_node() == Some(true))
        })
    }

    /// The next thing but a command that happens to a played connection.
    async fn next(&mut self, id: &Id) -> Option<Happening> {
        let deadline = Instant::now() + self.timeout;
        loop {
            if let Some(next) = self.happened.get_mut(id)?.pop_front() {
                return Some(next);
            }
            let record = timeout_at(deadline, self.records.next()).await.ok()??;
            let queue = self.happened.get_mut(&(record.node.clone(), record.connection));
            let queue = queue.filter(|_| !record.is_outgoing);
            self.diagram.add(&record, queue.is_some());
            if !matches!(record.what, Happening::Command { .. }) {
                queue.into_iter().for_each(|queue| queue.push_back(record.what.clone()));
            }
        }
    }

    fn at(&self, offset: usize, what: String) -> String {
        format!("{}:{}: {what}", self.recording.name(), self.recording.source.line_of(offset))
    }
}

/// Applications that only count give no answers, and a body that was cut short fits no hash.
fn is_beyond_replay(what: &Happening) -> bool {
    let Happening::Command { line, .. } = what else { return *what == Happening::Raw };
    let mode =
        line.strip_prefix(b"WITH:").and_then(|words| With::parse(words, Caller::Neighbour).ok());
    mode.is_some_and(|with| matches!(with.mode, Mode::Answer | Mode::Stream | Mode::Status))
        || (line.starts_with(b"DATA ")
            && line.split(|&byte| byte == b' ').any(|word| word.starts_with(b"hash=")))
}

/// What must be the same: all but the reason, which is for people.
fn essence(what: &Happening) -> Option<[&str; 2]> {
    let Happening::Reply { line, path } = what else { return None };
    Some([line.split(" -- ").next()?, path.as_deref().unwrap_or_default()])
}

fn shown(what: Option<&Happening>) -> String {
    let text = match what {
        Some(Happening::Reply { line, path: Some(path) }) if !line.contains(path.as_str()) => {
            format!("{line}, by way of {path}")
        }
        Some(Happening::Reply { line, .. }) => line.clone(),
        _ => "no reply".into(),
    };
    printable(text.as_bytes(), 400)
}

/// What a recording has left out of a line or a body is filled up, so that limits act as they did.
async fn send(
    socket: &mut OwnedWriteHalf,
    line: Vec<u8>,
    is_too_long: bool,
    body: Option<Body>,
) -> io::Result<()> {
    static FILLING: [u8; 64 * 1024] = [b'x'; 64 * 1024];
    let mut wire = BytesMut::from(&line[..]);
    wire.extend_from_slice(if is_too_long { b"xx\n" } else { b"\n" });
    let Some(Body { start, size, is_finished }) = body else {
        return socket.write_all(&wire).await;
    };
    escape(&start, &mut wire);
    let mut lacking = size.saturating_sub(start.len() as u64);
    while lacking > 0 {
        socket.write_all_buf(&mut wire).await?;
        let more = lacking.min(FILLING.len() as u64);
        wire.extend_from_slice(&FILLING[..more as usize]);
        lacking -= more;
    }
    write_chunk(b"", is_finished, &mut wire);
    socket.write_all(&wire).await
}

/// Every node of `network`, joined over loopback, with empty stores and no TLS.
async fn start_nodes(
    network: &Arc<Network>,
    recorder: Recorder,
    loopback: &Arc<Loopback>,
    stores: &Path,
) -> io::Result<(Vec<Running>, Vec<Setup>)> {
    let (telemetry, directory) =
        (Arc::new(Telemetry::new(Some(recorder))), Arc::<OnceLock<_>>::default());
    telemetry.show(network.clone(), network.nodes.iter().map(|spec| &**spec));
    let mut setups = Vec::new();
    for (spec, number) in network.nodes.iter().zip(0..) {
        let (limits, folder) = (network.limits.clone(), stores.join(format!("{number}")));
        let store = match spec.store {
            Some(_) => Some(
                Store::open(
                    Arc::new(Os),
                    folder,
                    spec.name.clone(),
                    limits.clone().into(),
                    Vec::new(),
                )
                .await?,
            ),
            None => None,
        };
        let apps = Apps {
            unnamed: App::Discard,
            named: spec.apps.keys().map(|name| (name.clone(), App::Discard)).collect(),
        };
        setups.push(Setup {
            spec: spec.clone(),
            network: network.clone(),
            limits,
            apps,
            credentials: None,
            store,
        });
    }
    let start = |setup: Setup| {
        let dialler = Joiner {
            spec: setup.spec.clone(),
            nodes: directory.clone(),
            loopback: loopback.clone(),
        };
        (setup.spec.name.clone(), Running(Node::new(setup, dialler, Some(telemetry.clone()))))
    };
    let nodes: Vec<_> = setups.iter().cloned().map(start).collect();
    directory.get_or_init(|| {
        nodes.iter().map(|(name, node)| (name.clone(), Arc::downgrade(&node.0))).collect()
    });
    Ok((nodes.into_iter().map(|(_, node)| node).collect(), setups))
}

/// Joins a node's dials to the replay's own nodes, so that nothing reaches a real host.
#[derive(Clone)]
struct Joiner {
    spec: Arc<NodeSpec>,
    nodes: Arc<OnceLock<HashMap<Name, Weak<Node>>>>,
    loopback: Arc<Loopback>,
}

impl Dialler for Joiner {
    fn dial(&self, port: Port, _: Vec<SocketAddr>) -> BoxFuture<io::Result<Stream>> {
        let Self { spec, nodes, loopback } = self.clone();
        Box::pin(async move {
            let (theirs, ours) = loopback.pair().await?;
            match spec.neighbour(port) {
                Some(far) => {
                    let node = nodes.get().and_then(|nodes| nodes.get(&far.node)?.upgrade());
                    attach(
                        &node.ok_or(io::ErrorKind::ConnectionRefused)?,
                        far.port,
                        Box::new(theirs),
                        None,
                    );
                }
                None => _ = tokio::spawn(neighbour::serve(theirs, |_| neighbour::Answer::Usual)),
            }
            Ok(Box::new(ours) as Stream)
        })
    }
}
