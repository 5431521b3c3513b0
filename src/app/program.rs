//! The process of one program: how it is started, and how it is ended.

use std::{
    ffi::OsStr, fs::File, io, os::unix::ffi::OsStrExt, path::PathBuf, process::Stdio,
    time::Duration,
};

use rustix::process::{Pid, Resource, Signal, kill_process_group, setrlimit, setsid};
use tokio::{
    process::{Child, ChildStderr, ChildStdout, Command},
    time::timeout,
};

use super::sink::Envelope;
use crate::{network::Program, protocol::Origin, transport::original_descriptor_limit};

/// A program in a session and process group of its own. Dropping this kills the group.
pub(super) struct Running {
    pub(super) child: Child,
    group: Option<Pid>,
}

impl Running {
    /// This blocks until the program's file has been read.
    pub(super) fn start(program: &Program, envelope: &Envelope, message: File) -> io::Result<Self> {
        let Program { name, arguments, folder, .. } = program;
        let path = if name.contains('/') { folder.join(name) } else { PathBuf::from(name) };
        let mut command = Command::new(path);
        command
            .args(arguments)
            .current_dir(folder)
            .env("OUTERNET_TO", &*envelope.destination)
            .env("OUTERNET_NODE", envelope.node.as_str())
            .env("OUTERNET_PATH", envelope.path.as_str())
            .env(
                "OUTERNET_FROM",
                envelope.origin.as_ref().map(Origin::to_string).unwrap_or_default(),
            )
            .env("OUTERNET_ID", OsStr::from_bytes(envelope.id().unwrap_or_default()))
            .env("OUTERNET_NAME", OsStr::from_bytes(envelope.name().unwrap_or_default()))
            // Only the node speaks to its service manager.
            .env_remove("NOTIFY_SOCKET")
            .stdin(message)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        detach(&mut command);
        let child = command.spawn()?;
        let group = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        Ok(Self { child, group })
    }

    pub(super) fn take_pipes(&mut self) -> (ChildStdout, ChildStderr) {
        self.child
            .stdout
            .take()
            .zip(self.child.stderr.take())
            .expect("both are piped, and taken once")
    }

    pub(super) async fn kill(&mut self) {
        /// A process stuck in the kernel outlives SIGKILL; tokio reaps it later.
        const REAPING: Duration = Duration::from_secs(1);
        self.kill_group();
        _ = timeout(REAPING, self.child.kill()).await;
    }

    /// Lets the rest of the group live on.
    pub(super) fn release(mut self) {
        self.group = None;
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
