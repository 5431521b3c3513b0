//! The process of one program: how it is started, and how it is ended.

use std::{
    ffi::OsStr,
    fs::File,
    future::pending,
    io,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use rustix::process::{Pid, Resource, Signal, setrlimit, setsid};
use tokio::{
    io::{AsyncRead, copy, sink},
    process::{Child, ChildStderr, ChildStdout, Command},
    runtime::Handle,
    sync::OwnedSemaphorePermit,
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};

use super::{offspring::Offspring, sink::Heading};
use crate::{network::Program, protocol::Origin, transport::original_descriptor_limit};

/// The time between SIGTERM and SIGKILL.
pub(super) const GRACE: Duration = Duration::from_secs(2);

/// A program in a session and process group of its own. Dropping this stops it in the background.
pub(super) struct Running(Option<Box<Process>>);

/// Dropping it kills the `offspring` at once, which is all that an ending runtime has time for.
struct Process {
    child: Child,
    offspring: Option<Offspring>,
    /// A program counts towards `exec_concurrency` until it has gone.
    _slot: OwnedSemaphorePermit,
}

impl Running {
    /// This blocks until the program's file has been read.
    pub(super) fn start(
        program: &Program,
        heading: &Heading,
        message: File,
        slot: OwnedSemaphorePermit,
    ) -> io::Result<Self> {
        let Program { name, arguments, folder, .. } = program;
        let path = if name.contains('/') { folder.join(name) } else { PathBuf::from(name) };
        let mut command = Command::new(path);
        command
            .args(arguments)
            .current_dir(folder)
            .env("OUTERNET_TO", &*heading.destination)
            .env("OUTERNET_NODE", heading.node.as_str())
            .env("OUTERNET_PATH", heading.path.as_str())
            .env(
                "OUTERNET_FROM",
                heading.origin.as_ref().map(Origin::to_string).unwrap_or_default(),
            )
            .env("OUTERNET_ID", OsStr::from_bytes(heading.id().unwrap_or_default()))
            .env("OUTERNET_NAME", OsStr::from_bytes(heading.name().unwrap_or_default()))
            // Only the node speaks to its service manager, and knows its proxy's password.
            .env_remove("NOTIFY_SOCKET")
            .env_remove("OUTERNET_PROXY")
            .stdin(message)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        detach(&mut command);
        let child = command.spawn()?;
        let leader = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        let offspring = leader.map(Offspring::of);
        Ok(Self(Some(Box::new(Process { child, offspring, _slot: slot }))))
    }

    fn child(&mut self) -> &mut Child {
        &mut self.0.as_mut().expect("only what consumes this takes the process").child
    }

    pub(super) fn take_pipes(&mut self) -> (ChildStdout, ChildStderr) {
        let Child { stdout, stderr, .. } = self.child();
        stdout.take().zip(stderr.take()).expect("both are piped, and taken once")
    }

    /// Unlike those that are taken, these stay open while the program is being stopped.
    pub(super) fn pipes(&mut self) -> (&mut ChildStdout, &mut ChildStderr) {
        let Child { stdout, stderr, .. } = self.child();
        stdout.as_mut().zip(stderr.as_mut()).expect("both are piped, and not taken")
    }

    pub(super) async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.child().wait().await
    }

    /// The status of a program that has ended.
    pub(super) fn status(&mut self) -> Option<ExitStatus> {
        self.child().try_wait().ok()?
    }

    /// Ends the program and all that it has started. That goes on if this is cancelled.
    pub(super) async fn stop(mut self) {
        if let Some(process) = self.0.take() {
            _ = tokio::spawn(process.stop()).await;
        }
    }

    /// Lets what the program has started live on.
    pub(super) fn release(mut self) {
        if let Some(mut process) = self.0.take() {
            process.offspring = None;
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let (Some(process), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
            runtime.spawn(process.stop());
        }
    }
}

impl Process {
    async fn stop(mut self: Box<Self>) {
        // With its output closed or full, a program would never get through its `trap`.
        let (stdout, stderr) = (self.child.stdout.take(), self.child.stderr.take());
        tokio::select! {
            _ = self.terminate() => {}
            _ = async { tokio::join!(discard(stdout), discard(stderr), pending::<()>()) } => {}
        }
    }

    async fn terminate(self: Box<Self>) -> Option<()> {
        const BETWEEN_LOOKS: Duration = Duration::from_millis(50);
        /// A process stuck in the kernel outlives SIGKILL; tokio reaps it later.
        const REAPING: Duration = Duration::from_secs(1);

        let deadline = Instant::now() + GRACE;
        let (mut process, mut any_runs) = self.ask(|all| all.signal(Signal::TERM)).await?;
        if !any_runs {
            process.offspring = None;
        }
        while any_runs && Instant::now() < deadline {
            sleep(BETWEEN_LOOKS).await;
            // Until it is reaped, the program keeps its group in being.
            _ = process.child.try_wait();
            (process, any_runs) = process.ask(Offspring::any_runs).await?;
        }
        if process.offspring.is_some() {
            (process, _) = process.ask(|all| all.signal(Signal::KILL)).await?;
            process.offspring = None;
        }
        timeout(REAPING, process.child.wait()).await.ok().map(drop)
    }

    /// Runs `work` off the runtime's threads. `None` if the runtime is ending.
    async fn ask(
        mut self: Box<Self>,
        work: fn(&mut Offspring) -> bool,
    ) -> Option<(Box<Self>, bool)> {
        let asking = spawn_blocking(move || {
            let answer = self.offspring.as_mut().is_some_and(work);
            (self, answer)
        });
        asking.await.ok()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some(offspring) = &mut self.offspring {
            offspring.signal(Signal::KILL);
        }
    }
}

async fn discard(pipe: Option<impl AsyncRead + Unpin>) {
    if let Some(mut pipe) = pipe {
        _ = copy(&mut pipe, &mut sink()).await;
    }
}

/// With no terminal, a program that asks for a password fails instead of being stopped. With the
/// usual limit on open files, one that uses `select`, or closes every descriptor, works as it does
/// elsewhere. Neither can be done from outside: the program may be past that point by then.
#[expect(unsafe_code, reason = "only `pre_exec` runs code between fork and exec")]
fn detach(command: &mut Command) {
    let limit = original_descriptor_limit();
    let in_child = move || {
        setsid()?;
        if let Some(limit) = limit {
            // It fails only if the hard limit has been lowered since, and that one then stays.
            _ = setrlimit(Resource::Nofile, limit);
        }
        Ok(())
    };
    // SAFETY: the closure makes two plain system calls on values that it owns. It takes no lock and
    // allocates nothing, not even for an error, so it is safe in the fork of a threaded process.
    unsafe { command.pre_exec(in_child) };
}
