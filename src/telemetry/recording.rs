//! What the connections of a process tell a recording: each command that comes in, and each reply.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::SystemTime,
};

use tokio::sync::mpsc;

use crate::{
    network::LinkFault,
    protocol::{Command, Frame, Hop, Name, Port, Reply, unescape},
};

/// Of each body, a recording keeps so many bytes.
pub(crate) const BODY_LIMIT: usize = 64 * 1024;
/// The memory of the records that wait to be written. Past it, records are left out.
const MOST_WAITING: usize = 32 << 20;

/// One thing that has happened on one connection, or to a link.
#[derive(Clone, Debug)]
pub(crate) struct Record {
    pub(crate) time: SystemTime,
    pub(crate) node: Name,
    pub(crate) port: Port,
    /// Unique at its node.
    pub(crate) connection: u64,
    /// The connection is from the node's own store.
    pub(crate) is_forwarder: bool,
    /// The node has made the connection, so the commands are its own. These are numbered apart.
    pub(crate) is_outgoing: bool,
    pub(crate) what: Happening,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Happening {
    /// A line, without its end. One that `is_too_long` has only its start.
    Command {
        line: Vec<u8>,
        is_too_long: bool,
        body: Option<Body>,
    },
    /// A `TO` has its `path` from this node on, also where the client is not told it.
    Reply {
        line: String,
        path: Option<String>,
    },
    /// By saying nothing, the connection has become a terminal's receiver.
    Receiver,
    /// From here on the connection carries more than commands and replies, which is not recorded.
    Raw,
    Closed,
    /// A reload has changed the fault of the link from the first of these to the second.
    Fault(Box<[Option<LinkFault>; 2]>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Body {
    /// Unescaped, and at most [`BODY_LIMIT`].
    pub(crate) start: Vec<u8>,
    pub(crate) size: u64,
    pub(crate) is_finished: bool,
}

impl Record {
    fn memory(&self) -> usize {
        256 + match &self.what {
            Happening::Command { line, body, .. } => {
                line.len() + body.as_ref().map_or(0, |body| body.start.len())
            }
            Happening::Reply { line, path } => line.len() + path.as_ref().map_or(0, String::len),
            _ => 0,
        }
    }
}

/// Where the nodes put their records. They never wait for it.
#[derive(Clone)]
pub(crate) struct Recorder {
    /// Bounded by [`Backlog::memory`].
    sender: mpsc::UnboundedSender<Option<Record>>,
    backlog: Arc<Backlog>,
}

#[derive(Default)]
struct Backlog {
    memory: AtomicUsize,
    left_out: AtomicU64,
    outgoing: AtomicU64,
}

/// The other end of a [`Recorder`].
pub(crate) struct Records {
    receiver: mpsc::UnboundedReceiver<Option<Record>>,
    backlog: Arc<Backlog>,
}

impl Recorder {
    pub(crate) fn with_records() -> (Self, Records) {
        let ((sender, receiver), backlog) = (mpsc::unbounded_channel(), Arc::<Backlog>::default());
        (Self { sender, backlog: backlog.clone() }, Records { receiver, backlog })
    }

    fn add(&self, record: Record) {
        let (Backlog { memory, left_out, .. }, more) = (&*self.backlog, record.memory());
        match memory
            .fetch_update(Relaxed, Relaxed, |held| (held < MOST_WAITING).then_some(held + more))
        {
            Ok(_) => _ = self.sender.send(Some(record)),
            Err(_) => _ = left_out.fetch_add(1, Relaxed),
        }
    }

    /// For a connection that `node` makes.
    pub(super) fn outgoing(&self, node: Name, port: Port) -> ConnectionRecorder {
        let number = self.backlog.outgoing.fetch_add(1, Relaxed) + 1;
        let mut recorder = ConnectionRecorder::new(self.clone(), node, port, number, false);
        recorder.pattern.is_outgoing = true;
        recorder
    }

    pub(super) fn add_fault(&self, node: Name, port: Port, change: [Option<LinkFault>; 2]) {
        let (time, what) = (SystemTime::now(), Happening::Fault(change.into()));
        self.add(Record {
            time,
            node,
            port,
            connection: 0,
            is_forwarder: false,
            is_outgoing: false,
            what,
        });
    }

    /// Ends the [`Records`], after those that are there.
    pub(crate) fn end(&self) {
        _ = self.sender.send(None);
    }
}

impl Records {
    pub(crate) async fn next(&mut self) -> Option<Record> {
        let record = self.receiver.recv().await.flatten();
        self.taken(record)
    }

    pub(crate) fn blocking_next(&mut self) -> Option<Record> {
        let record = self.receiver.blocking_recv().flatten();
        self.taken(record)
    }

    fn taken(&self, record: Option<Record>) -> Option<Record> {
        record.inspect(|record| _ = self.backlog.memory.fetch_sub(record.memory(), Relaxed))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.receiver.is_empty()
    }

    /// How many were left out since this was last asked.
    pub(crate) fn take_left_out(&self) -> u64 {
        self.backlog.left_out.swap(0, Relaxed)
    }
}

/// The records of one connection.
pub(crate) struct ConnectionRecorder {
    recorder: Recorder,
    /// For its fields but `time` and `what`.
    pattern: Record,
    /// A `DATA` line, and its body so far. They make one record.
    data: Option<(Vec<u8>, Body)>,
    /// For the next reply.
    path: Option<String>,
    has_records: bool,
}

impl ConnectionRecorder {
    pub(super) fn new(
        recorder: Recorder,
        node: Name,
        port: Port,
        connection: u64,
        is_forwarder: bool,
    ) -> Self {
        let pattern = Record {
            time: SystemTime::UNIX_EPOCH,
            node,
            port,
            connection,
            is_forwarder,
            is_outgoing: false,
            what: Happening::Closed,
        };
        Self { recorder, pattern, data: None, path: None, has_records: false }
    }

    pub(crate) fn add(&mut self, what: Happening) {
        self.has_records = true;
        self.recorder.add(Record { time: SystemTime::now(), what, ..self.pattern.clone() });
    }

    /// `wire` is what the codec has taken for `frame`. It may start with the rest of a long line.
    pub(crate) fn frame(&mut self, frame: Frame<&[u8]>, wire: &[u8]) {
        let line = || {
            let line = wire
                .strip_suffix(b"\n")
                .unwrap_or(wire)
                .rsplit(|&byte| byte == b'\n')
                .next()
                .unwrap_or_default();
            line.strip_suffix(b"\r").unwrap_or(line).to_vec()
        };
        match frame {
            Frame::Command(Command::Data | Command::Labelled(_)) => {
                self.data = Some((line(), Body { start: Vec::new(), size: 0, is_finished: false }));
            }
            Frame::Command(Command::TooLong(start)) => {
                self.add(Happening::Command { line: start.into(), is_too_long: true, body: None });
            }
            Frame::Command(_) => {
                self.add(Happening::Command { line: line(), is_too_long: false, body: None })
            }
            Frame::Body { chunk, last } => {
                let Some((_, body)) = &mut self.data else { return };
                let before = body.start.len();
                unescape(chunk, &mut body.start);
                (body.size, body.is_finished) =
                    (body.size + (body.start.len() - before) as u64, last);
                body.start.truncate(BODY_LIMIT);
                if last {
                    self.end_body();
                }
            }
        }
    }

    fn end_body(&mut self) {
        if let Some((line, mut body)) = self.data.take() {
            body.start.shrink_to_fit();
            self.add(Happening::Command { line, is_too_long: false, body: Some(body) });
        }
    }

    /// A `TO` has gone to `port`, and come back with the path `beyond` it.
    pub(crate) fn routed(&mut self, port: Port, beyond: &[Hop]) {
        let own = format!("{}:{port}", self.pattern.node);
        self.path = Some(beyond.iter().fold(own, |path, hop| format!("{path} {hop}")));
    }

    pub(crate) fn reply(&mut self, reply: &Reply) {
        let path = mem::take(&mut self.path);
        self.add(Happening::Reply { line: reply.to_string(), path });
    }
}

impl Drop for ConnectionRecorder {
    fn drop(&mut self) {
        self.end_body();
        if self.has_records {
            self.add(Happening::Closed);
        }
    }
}
