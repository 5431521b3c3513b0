//! The `exec` application: a program is run for each message, with it on standard input.

use std::{
    fs::File,
    io::{self, Seek, Write},
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{
    answer::AnswerSender,
    program::{GRACE, Running},
    program_output::{MOST_LEFT_OPEN, Output, Stream},
    sink::{Outcome, Sink, SinkContext, failed, failed_for_now, unconfirmed},
    spool::{Spool, Spooler, not_stored, spooled},
};
use crate::{
    network::{Limits, Program},
    protocol::{AnswerFrame, Code, Reply},
    store::{Disk, DiskError, NOT_ANSWERING},
    text::describe,
};

/// A message that takes more memory than this waits for its turn on disk.
const MOST_HELD: usize = 8 * 1024;
/// How long after it is killed a program's last words may take to be passed on.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// `EX_TEMPFAIL`, with which a program asks for the message again later, as it would of a mail server.
const TRY_AGAIN: i32 = 75;

pub(crate) struct Exec {
    program: Program,
    concurrency: usize,
    slots: Arc<Semaphore>,
    disk: Disk,
    left_open: Arc<Semaphore>,
}

impl Exec {
    pub(super) fn new(program: Program, limits: &Limits, before: Option<&Self>) -> Self {
        let concurrency = limits.exec_concurrency;
        let slots = match before {
            Some(before) if before.concurrency == concurrency => before.slots.clone(),
            _ => Arc::new(Semaphore::new(concurrency)),
        };
        let (disk, left_open) = match before {
            Some(before) => (before.disk.clone(), before.left_open.clone()),
            None => (Disk::new(), Arc::new(Semaphore::new(MOST_LEFT_OPEN))),
        };
        Self { program, concurrency, slots, disk, left_open }
    }

    pub(super) fn begin(self: &Arc<Self>, context: &Arc<SinkContext>) -> Box<dyn Sink> {
        spooled(self, context)
    }

    async fn run_in_turn(
        self: Arc<Self>,
        context: Arc<SinkContext>,
        mut spool: Spool<Self>,
    ) -> Result<(), Reply> {
        // Half of what the sender waits is left for the program itself.
        let deadline = Instant::now() + context.limits.delivery_timeout / 2;
        spool.shrink();
        if spool.memory() > MOST_HELD {
            spool = spool.spill(self.clone(), context.clone()).await?;
        }
        let Ok(Ok(slot)) = timeout_at(deadline, self.slots.clone().acquire_owned()).await else {
            let reason = format_args!(
                "no turn came among the {} programs of exec_concurrency",
                self.concurrency
            );
            return Err(Reply::from(Code::OverLimit).because(reason));
        };
        // Boxed, so that those who wait do not hold room for it.
        Box::pin(async {
            let running = self.start(&context, spool, slot).await?;
            match &context.answer {
                Some(sender) => self.answer(sender, running, context.limits.exec_timeout).await,
                None => self.attend(&context, running).await,
            }
        })
        .await
    }

    /// The `slot` goes with the work, so a start that hangs still counts as a program.
    async fn start(
        self: &Arc<Self>,
        context: &Arc<SinkContext>,
        spool: Spool<Self>,
        slot: OwnedSemaphorePermit,
    ) -> Result<Running, Reply> {
        let (exec, wait) = (self.clone(), context.limits.stall_timeout);
        let rewound = self.disk.run(wait, move || {
            let mut file = exec.as_file(spool)?;
            file.rewind().map(|()| exec.disk.guard(file))
        });
        let message = rewound.await.map_err(not_stored)?;

        let (exec, context, name) = (self.clone(), context.clone(), &self.program.name);
        let started = self.disk.run(wait, move || {
            Running::start(&exec.program, &context.heading, message.into_inner(), slot)
        });
        started.await.map_err(|error| match error {
            DiskError::Failed(error) => {
                failed_for_now(format_args!("cannot start {name}: {}", describe(&error)))
            }
            DiskError::NotStarted => {
                failed_for_now(format_args!("cannot start {name}: {NOT_ANSWERING}"))
            }
            DiskError::Unfinished => {
                unconfirmed(format_args!("{name} is still starting: {NOT_ANSWERING}"))
            }
        })
    }

    /// A message that is still in memory stays there, and so needs no `TMPDIR`. This blocks.
    fn as_file(&self, spool: Spool<Self>) -> io::Result<File> {
        if !spool.has_file()
            && let Some(mut file) = file_in_memory()
        {
            return file.write_all(&spool.into_bytes()).map(|()| file);
        }
        spool.into_file(self)
    }

    /// Waits for the program, and passes its output on meanwhile.
    async fn attend(&self, context: &Arc<SinkContext>, mut running: Running) -> Result<(), Reply> {
        let (name, limit) = (&self.program.name, context.limits.exec_timeout);
        let (stdout, stderr) = running.take_pipes();
        let (stdout, stderr) = (
            Output::new(stdout, Stream::Stdout, name, context),
            Output::new(stderr, Stream::Stderr, name, context),
        );
        let ended = CancellationToken::new();
        let (outcome, passed, _) = tokio::join!(
            async {
                let _on_return = ended.drop_guard_ref();
                self.wait(running, limit).await
            },
            timeout(limit + GRACE + LAST_WORDS, stdout.pass_on(&ended, &self.left_open)),
            timeout(limit + GRACE + LAST_WORDS, stderr.pass_on(&ended, &self.left_open)),
        );
        outcome?;
        // For a program such as `cat`, the output is the delivery.
        let why = match &passed {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(failure)) => failure.reason().unwrap_or_default(),
            Err(_) => "standard output is blocked",
        };
        Err(unconfirmed(format_args!("{name} succeeded, but its output may be lost: {why}")))
    }

    /// Sends the program's output back. Its status follows only when both pipes have ended, so an
    /// answer with a status is whole.
    async fn answer(
        &self,
        sender: &AnswerSender,
        mut running: Running,
        limit: Duration,
    ) -> Result<(), Reply> {
        let answering = async {
            let (stdout, stderr) = running.pipes();
            tokio::try_join!(
                sender.pass_on(stdout, AnswerFrame::Out),
                sender.pass_on(stderr, AnswerFrame::Err)
            )?;
            let status = running.wait().await?;
            sender.exit(status).await.map(|()| status)
        };
        let status = timeout(limit, answering).await.ok();
        if status.is_none()
            && let Some(status) = running.status()
        {
            let cause = if sender.is_backed_up() {
                "the caller had not read its output"
            } else {
                "a process that it started still held its output open"
            };
            running.stop().await;
            return Err(failed(format_args!(
                "{} {}, but {cause} after the exec_timeout of {}",
                self.program.name,
                ended_in_words(status),
                humantime::format_duration(limit)
            )));
        }
        self.settle(running, status, limit).await
    }

    async fn wait(&self, mut running: Running, limit: Duration) -> Result<(), Reply> {
        let status = timeout(limit, running.wait()).await.ok();
        self.settle(running, status, limit).await
    }

    /// The reply for a program's `status`, which is `None` if it has run for over its `limit`.
    async fn settle(
        &self,
        running: Running,
        status: Option<io::Result<ExitStatus>>,
        limit: Duration,
    ) -> Result<(), Reply> {
        let name = &self.program.name;
        let failure = match status {
            Some(Ok(status)) if status.success() => {
                // What a successful program leaves running is its own business.
                running.release();
                return Ok(());
            }
            Some(Ok(status)) if status.code() == Some(TRY_AGAIN) => {
                failed_for_now(format_args!("{name} {}", ended_in_words(status)))
            }
            Some(Ok(status)) => failed(format_args!("{name} {}", ended_in_words(status))),
            Some(Err(error)) => {
                failed(format_args!("cannot wait for {name}: {}", describe(&error)))
            }
            None => failed(format_args!(
                "{name} timed out, and was killed after the exec_timeout of {}",
                humantime::format_duration(limit)
            )),
        };
        running.stop().await;
        Err(failure)
    }
}

impl Spooler for Exec {
    type File = File;

    fn disk(&self) -> &Disk {
        &self.disk
    }

    fn create_file(&self) -> io::Result<File> {
        tempfile::tempfile().map_err(|error| {
            io::Error::new(error.kind(), format!("no spool in $TMPDIR: {}", describe(&error)))
        })
    }

    fn deliver(self: Arc<Self>, context: Arc<SinkContext>, spool: Spool<Self>) -> Outcome {
        Outcome::later(self.run_in_turn(context, spool))
    }
}

/// Unlike a pipe, it lets a program seek in a small message as it can in a large one.
#[cfg(target_os = "linux")]
fn file_in_memory() -> Option<File> {
    rustix::fs::memfd_create("message", rustix::fs::MemfdFlags::CLOEXEC).ok().map(File::from)
}

#[cfg(not(target_os = "linux"))]
fn file_in_memory() -> Option<File> {
    None
}

pub(crate) fn ended_in_words(status: ExitStatus) -> String {
    match (status.code(), status.signal()) {
        (Some(code), _) => format!("exited with status {code}"),
        (None, Some(signal)) => format!("was killed by signal {signal}"),
        (None, None) => status.to_string(),
    }
}
