//! The `exec` application: a program is run for each message, with it on standard input.

use std::{
    fs::File,
    io::{self, Seek},
    os::unix::process::ExitStatusExt,
    path::PathBuf,
    process::ExitStatus,
    sync::Arc,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempPath;
use tokio::{
    process::{Child, Command},
    sync::Semaphore,
    time::timeout,
};

use super::{
    sink::{Envelope, Outcome, Sink, SinkContext, failed},
    spool::{NOT_ANSWERING, Spool, Spooler, on_disk, spooled},
};
use crate::{
    network::{Limits, Program},
    protocol::{Code, Reply},
    text::describe,
};

pub(crate) struct Exec {
    program: Program,
    concurrency: usize,
    slots: Arc<Semaphore>,
}

impl Exec {
    pub(super) fn new(program: Program, limits: &Limits, before: Option<&Self>) -> Self {
        let concurrency = limits.exec_concurrency;
        let slots = match before {
            Some(before) if before.concurrency == concurrency => before.slots.clone(),
            _ => Arc::new(Semaphore::new(concurrency)),
        };
        Self { program, concurrency, slots }
    }

    pub(super) fn begin(self: &Arc<Self>, context: &Arc<SinkContext>) -> Box<dyn Sink> {
        spooled(self, context)
    }

    async fn run(self: Arc<Self>, context: Arc<SinkContext>, spool: Spool) -> Result<(), Reply> {
        let SinkContext { envelope, limits, .. } = &*context;
        // Half of what the sender waits is left for the program itself.
        let Ok(Ok(_slot)) = timeout(limits.delivery_timeout / 2, self.slots.acquire()).await else {
            let reason = format_args!(
                "no turn came among the {} programs of exec_concurrency",
                self.concurrency
            );
            return Err(Reply::from(Code::OverLimit).because(reason));
        };
        let owner = self.clone();
        let rewound = on_disk(limits.stall_timeout, move || {
            let (mut file, _) = spool.into_file(&*owner)?;
            file.rewind().map(|()| file)
        });
        let message = rewound.await.unwrap_or_else(|| Err(failed(NOT_ANSWERING)))?;

        let name = &self.program.name;
        let cannot =
            |what, error| failed(format_args!("cannot {what} {name}: {}", describe(&error)));
        let mut running = self.start(envelope, message).map_err(|error| cannot("start", error))?;
        let Ok(status) = timeout(limits.exec_timeout, running.child.wait()).await else {
            running.kill().await;
            let limit = humantime::format_duration(limits.exec_timeout);
            return Err(failed(format_args!(
                "{name} timed out, and was killed after the exec_timeout of {limit}"
            )));
        };
        let status = status.map_err(|error| cannot("wait for", error))?;
        if !status.success() {
            return Err(failed(format_args!("{name} {}", in_words(status))));
        }
        // What a successful program leaves running is its own business.
        running.group = None;
        Ok(())
    }

    fn start(&self, envelope: &Envelope, message: File) -> io::Result<Running> {
        let Program { name, arguments, folder } = &self.program;
        let path = if name.contains('/') { folder.join(name) } else { PathBuf::from(name) };
        let child = Command::new(path)
            .args(arguments)
            .current_dir(folder)
            .env("OUTERNET_TO", &*envelope.destination)
            .env("OUTERNET_NODE", envelope.node.as_str())
            .env("OUTERNET_PATH", envelope.path.as_str())
            .stdin(message)
            .process_group(0)
            .spawn()?;
        let group = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        Ok(Running { child, group })
    }
}

impl Spooler for Exec {
    fn create_file(&self) -> io::Result<(File, Option<TempPath>)> {
        Ok((tempfile::tempfile()?, None))
    }

    fn deliver(self: Arc<Self>, context: Arc<SinkContext>, spool: Spool) -> Outcome {
        Outcome::later(self.run(context, spool))
    }
}

/// A program in a process group of its own, which is killed when this is dropped.
struct Running {
    child: Child,
    group: Option<Pid>,
}

impl Running {
    async fn kill(&mut self) {
        /// A process stuck in the kernel outlives SIGKILL; tokio reaps it later.
        const REAPING: Duration = Duration::from_secs(1);
        self.kill_group();
        _ = timeout(REAPING, self.child.kill()).await;
    }

    fn kill_group(&mut self) {
        if let Some(group) = self.group.take() {
            // It fails when the group is already empty.
            _ = kill_process_group(group, Signal::KILL);
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.kill_group();
    }
}

fn in_words(status: ExitStatus) -> String {
    match (status.code(), status.signal()) {
        (Some(code), _) => format!("exited with status {code}"),
        (None, Some(signal)) => format!("was killed by signal {signal}"),
        (None, None) => status.to_string(),
    }
}
