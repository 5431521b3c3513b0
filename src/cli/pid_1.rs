//! `up` as PID 1, where the orphans of its programs become its children.
//!
//! Waiting for any child would take the statuses that `exec` waits for. So PID 1 only reaps and
//! passes signals on, and a second copy of the command runs the nodes.

use std::{
    env, io,
    os::unix::process::CommandExt,
    process::{self, Command, ExitCode},
};

use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, kill_process, wait};
use tokio::{
    runtime::Builder,
    signal::unix::{SignalKind, signal},
};

use super::{output, signals::Signals};
use crate::text::describe;

/// The exit status of the copy, or `None` if this process is to run the nodes itself.
pub(super) fn supervise_if_pid_1() -> Option<ExitCode> {
    if process::id() != 1 {
        return None;
    }
    let runtime = Builder::new_current_thread().enable_all().build();
    let status = runtime.and_then(|runtime| runtime.block_on(supervise()));
    let warn = |error: &io::Error| {
        let cause = describe(error);
        output::note(format_args!(
            "warning: PID 1 cannot start a copy, and reaps nothing: {cause}"
        ));
    };
    status.inspect_err(warn).ok().map(ExitCode::from)
}

async fn supervise() -> io::Result<u8> {
    let (signals, mut children) = (Signals::catch()?, signal(SignalKind::child())?);
    let (mut copy, mut is_stopping) = (start_copy()?, false);
    loop {
        tokio::select! {
            () = signals.reload() => {
                _ = kill_process(copy, Signal::HUP);
            }
            () = signals.stop() => {
                // Two of a kind could merge into one on the way.
                _ = kill_process(copy, if is_stopping { Signal::INT } else { Signal::TERM });
                is_stopping = true;
            }
            _ = children.recv() => {
                let Some(status) = reap(copy) else { continue };
                // The copy dies of these three only before it has had time to catch them.
                match status.terminating_signal().and_then(Signal::from_named_raw) {
                    Some(Signal::HUP) if !is_stopping => copy = start_copy()?,
                    Some(Signal::HUP | Signal::INT | Signal::TERM) => return Ok(0),
                    _ => return Ok(as_a_shell_gives(status)),
                }
            }
        }
    }
}

fn start_copy() -> io::Result<Pid> {
    let mut arguments = env::args_os();
    let name = arguments.next().unwrap_or_default();
    // The process's own path is known only where /proc is mounted.
    let path = env::current_exe().unwrap_or_else(|_| name.clone().into());
    // In a group of its own, it gets a Ctrl-C once, from here, and not also from the terminal.
    let copy = Command::new(path).arg0(name).args(arguments).process_group(0).spawn()?;
    Ok(Pid::from_child(&copy))
}

/// Reaps every child that has ended, and gives the status of `copy` if it is among them.
fn reap(copy: Pid) -> Option<WaitStatus> {
    let ended = std::iter::from_fn(|| wait(WaitOptions::NOHANG).ok()?);
    ended.fold(None, |found, (pid, status)| if pid == copy { Some(status) } else { found })
}

fn as_a_shell_gives(status: WaitStatus) -> u8 {
    let killed = status.terminating_signal().map(|signal| 128 + signal);
    status.exit_status().or(killed).map_or(1, |status| status as u8)
}
