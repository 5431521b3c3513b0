//! Signals, as requests to stop or to reload. SIGHUP is either, by what became of the terminal.

use std::{
    fs::{self, File},
    io::{self, IsTerminal},
    sync::Arc,
    time::Duration,
};

use nix::unistd::getpgrp;
use rustix::{io::Errno, process::Signal, termios::tcgetpgrp};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{Notify, Semaphore},
    time::sleep,
};
use tokio_util::task::AbortOnDropHandle;

/// Requests wait here until they are asked for, so none is lost during a load.
pub(super) struct Signals {
    requests: Arc<Requests>,
    _listening: AbortOnDropHandle<()>,
}

struct Requests {
    stops: Semaphore,
    reload: Notify,
}

impl Signals {
    pub(super) fn catch() -> io::Result<Self> {
        // First, while SIGHUP is still as it was inherited.
        let mut terminal = Terminal::controlling();
        let mut hangup = signal(SignalKind::hangup())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        // Caught, a file size limit fails one write instead of ending the process. A handler stays
        // when its stream is dropped.
        drop(signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?);

        let requests = Arc::new(Requests { stops: Semaphore::new(0), reload: Notify::new() });
        let made = requests.clone();
        let listening = tokio::spawn(async move {
            loop {
                let (is_hangup, is_stop) = tokio::select! {
                    _ = hangup.recv() => (true, false),
                    () = sleep(Terminal::BETWEEN_LOOKS), if terminal.is_some() => (false, false),
                    _ = interrupt.recv() => (false, true),
                    _ = terminate.recv() => (false, true),
                };
                let seen =
                    terminal.as_mut().filter(|_| !is_stop).map(|terminal| terminal.look(is_hangup));
                if is_stop || matches!(seen, Some(Seen::HungUp)) {
                    // Closing the terminal during a drain is no second signal.
                    terminal = None;
                    made.stops.add_permits(1);
                    continue;
                }
                if let Some(Seen::LeftBehind) = seen {
                    terminal = None;
                }
                if is_hangup {
                    made.reload.notify_one();
                }
            }
        });
        Ok(Self { requests, _listening: AbortOnDropHandle::new(listening) })
    }

    pub(super) async fn stop(&self) {
        self.requests.stops.acquire().await.expect("it is never closed").forget();
    }

    pub(super) async fn reload(&self) {
        self.requests.reload.notified().await;
    }
}

/// Catches SIGCHLD. A parent may have left it ignored, and the kernel then throws away the exit
/// status of every program that this process runs.
pub(super) fn keep_exit_statuses() -> io::Result<()> {
    signal(SignalKind::child()).map(drop)
}

/// The controlling terminal. When it closes, SIGHUP can come a moment before or after it is gone,
/// so both are remembered for a few looks.
struct Terminal {
    device: File,
    /// For how many more looks this process counts as having been in the foreground.
    foreground: u8,
    /// For how many more looks a SIGHUP counts.
    hangup: u8,
}

enum Seen {
    Nothing,
    /// It closed on this process.
    HungUp,
    /// It is gone, and this process lives on as a daemon.
    LeftBehind,
}

impl Terminal {
    const BETWEEN_LOOKS: Duration = Duration::from_millis(250);
    const REMEMBERED_LOOKS: u8 = 8;

    /// `None` for a daemon, and under `nohup`.
    fn controlling() -> Option<Self> {
        let device = File::open("/dev/tty").ok().filter(|_| !is_hangup_ignored())?;
        let mut terminal = Self { device, foreground: 0, hangup: 0 };
        terminal.look(false);
        Some(terminal)
    }

    fn look(&mut self, is_hangup: bool) -> Seen {
        let foreground_group = match tcgetpgrp(&self.device) {
            Ok(group) => Some(group.as_raw_nonzero().get()),
            // A group outside this PID namespace is 0.
            Err(Errno::OPNOTSUPP) => Some(0),
            Err(_) => None,
        };
        let remember = |looks: u8, is_seen| match is_seen {
            true => Self::REMEMBERED_LOOKS,
            false => looks.saturating_sub(1),
        };
        self.foreground = remember(self.foreground, foreground_group == Some(getpgrp().as_raw()));
        self.hangup = remember(self.hangup, is_hangup);
        match (foreground_group, self.foreground, self.hangup) {
            (None, 0, _) => Seen::LeftBehind,
            (None, _, 1..) => Seen::HungUp,
            _ => Seen::Nothing,
        }
    }
}

/// Where the kernel does not say, it goes by the other thing that `nohup` does.
fn is_hangup_ignored() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    match mask.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok()) {
        Some(ignored) => ignored & (1 << (Signal::HUP.as_raw() - 1)) != 0,
        None => !io::stdout().is_terminal(),
    }
}
