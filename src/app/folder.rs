//! The `folder` application. It gives each push or pull a thread, since all that they do blocks.

use std::{
    io::{self, BufRead, BufReader, BufWriter, Read, Write},
    net::Shutdown,
    os::unix::net::UnixStream,
    path::PathBuf,
    sync::Arc,
    thread,
    time::Duration,
};

use tokio::{sync::Semaphore, task::spawn_blocking};

use super::sink::{SinkContext, failed, failed_for_now};
use crate::{
    folder::{BUFFER, GREETING, OwnFiles, PushNumbers, Report, Served, Wire},
    network::{Network, NodeSpec},
    protocol::{Code, FailureKind, Port, Reply},
    store::{Content, Disk, DropOnDisk},
    telemetry::{RateLimitedLog, Topic},
    text::{describe, printable},
    transport::{LocalStream, Stream},
};

/// Live transfers at one folder.
const MOST_AT_ONCE: usize = 32;

/// After a failure, so much more input is read, to let the reason reach the client before a reset.
const MOST_DROPPED: u64 = 16 << 20;

pub(crate) struct Folder {
    served: Served,
    turns: Arc<Semaphore>,
    disk: Disk,
    /// The longest that the other side may be silent.
    timeout: Duration,
}

impl Folder {
    pub(super) async fn open(
        (root, is_writable): (PathBuf, bool),
        node: &NodeSpec,
        network: &Network,
        before: Option<&Self>,
    ) -> io::Result<Arc<Self>> {
        let timeout = network.limits.delivery_timeout;
        let numbers = node.store.as_deref().map(PushNumbers::in_store);
        let served = Served {
            root,
            is_writable,
            own: OwnFiles::of(network),
            numbers,
            patience: timeout / 2,
        };
        let prepare = move || match served.prepare() {
            Ok(()) => Ok(served),
            Err(error) => {
                let (root, cause) = (served.root.display(), describe(&error));
                Err(io::Error::new(error.kind(), format!("cannot use {root} as a folder: {cause}")))
            }
        };
        Ok(Arc::new(Self {
            served: spawn_blocking(prepare).await??,
            turns: before
                .map_or_else(|| Semaphore::new(MOST_AT_ONCE).into(), |it| it.turns.clone()),
            disk: before.map_or_else(Disk::new, |it| it.disk.clone()),
            timeout,
        }))
    }

    /// The stream of a new transfer with `origin`.
    pub(crate) fn accept(
        self: Arc<Self>,
        origin: String,
        log: Arc<RateLimitedLog>,
    ) -> Result<Stream, Reply> {
        let turn = self.turns.clone().try_acquire_owned().map_err(|_| {
            Reply::from(Code::OverLimit)
                .because(format_args!("the folder has {MOST_AT_ONCE} transfers already"))
                .of_kind(FailureKind::Temporary)
        })?;
        let start = || {
            let (near, far) = UnixStream::pair()?;
            near.set_nonblocking(true)?;
            far.set_read_timeout(Some(self.timeout))?;
            far.set_write_timeout(Some(self.timeout))?;
            let near = LocalStream::new(near.try_into()?);
            thread::Builder::new().name("folder".into()).spawn(move || {
                self.serve(&far, &origin, &log);
                drop(turn);
            })?;
            io::Result::Ok(Box::new(near) as Stream)
        };
        start().map_err(|error| {
            failed_for_now(format_args!("cannot start a transfer: {}", describe(&error)))
        })
    }

    fn serve(&self, socket: &UnixStream, origin: &str, log: &RateLimitedLog) {
        let mut input = BufReader::with_capacity(BUFFER, socket);
        let mut output = BufWriter::with_capacity(BUFFER, socket);
        let greeted = output.write_all(GREETING).and_then(|()| output.flush());
        // `trace` opens a stream, and says nothing.
        if greeted.is_err() || !input.fill_buf().is_ok_and(|bytes| !bytes.is_empty()) {
            return;
        }
        match self.served.serve(origin, &mut Wire { input: &mut input, output: &mut output }) {
            Ok((what, report)) => self.log(log, what, origin, &report),
            Err(error) => {
                let (root, cause) = (self.served.root.display(), describe(&error));
                let event = format!("a transfer with {origin} at {root} has failed: {cause}");
                log.warn(Topic::Application, Port::LOCAL, printable(event.as_bytes(), 1000));
            }
        }
        // The client has gone, or will see the end.
        _ = socket.shutdown(Shutdown::Write);
        _ = io::copy(&mut input.take(MOST_DROPPED), &mut io::sink());
    }

    /// Takes a queued push.
    pub(super) async fn unpack(
        self: Arc<Self>,
        context: &SinkContext,
        origin: String,
        mut content: DropOnDisk<Content>,
    ) -> Result<(), Reply> {
        let (disk, log) = (self.disk.clone(), context.log.clone());
        let unpacked = disk.run(context.delivery_timeout(), move || {
            let unpacked = self.served.unpack(&origin, &mut content.reader());
            let outcome = match unpacked {
                Err(error) if is_temporary(&error) => return Err(error),
                Err(error) => Err(failed(describe(&error))),
                Ok(report) => {
                    self.log(&log, "queued push", &origin, &report);
                    match report.notes.last().filter(|_| report.failures > 0) {
                        Some(note) => {
                            Err(failed(format_args!("not all of the push is in place: {note}")))
                        }
                        None => Ok(()),
                    }
                }
            };
            content.discard();
            Ok(outcome)
        });
        unpacked.await.map_err(|error| failed_for_now(describe(&error.into())))?
    }

    fn log(&self, log: &RateLimitedLog, what: &str, origin: &str, report: &Report) {
        let event = format!("a {what} by {origin} at {}: {report}", self.served.root.display());
        log.info(Topic::Application, Port::LOCAL, event);
    }
}

/// Whether the cause lies at this machine, and not in the push.
fn is_temporary(error: &io::Error) -> bool {
    use io::ErrorKind::{InvalidData, InvalidInput, Other, UnexpectedEof};
    !matches!(error.kind(), InvalidData | InvalidInput | Other | UnexpectedEof)
}
