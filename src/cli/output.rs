//! Results, notes and progress bars, none of which may panic on a closed pipe.

use std::{
    fmt,
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::Failure;
use crate::text::{describe, harmless_json};

/// Writes a result. A reader that has seen enough, like `head`, is no failure.
pub(super) fn result(bytes: impl AsRef<[u8]>) -> Result<(), Failure> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Failure::negative(
            format_args!("cannot write to standard output: {}", describe(&error)),
        )),
        _ => Ok(()),
    }
}

/// `value` as a line of `--json`, with nothing in it that a terminal would obey.
pub(super) fn json_line(value: &serde_json::Value) -> String {
    harmless_json(&value.to_string()) + "\n"
}

pub(super) fn note(text: impl fmt::Display) {
    // There is nowhere else to say that this failed.
    _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

pub(super) fn takes_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// A bar on standard error, if that is a terminal, once the work has lasted a while.
pub(super) struct Progress {
    bar: ProgressBar,
    show_from: Option<Instant>,
}

impl Progress {
    pub(super) fn new(total_bytes: Option<u64>) -> Self {
        let template = match total_bytes {
            Some(_) => "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta} left",
            None => "{spinner} {bytes} {bytes_per_sec}",
        };
        let style = ProgressStyle::with_template(template).expect("the template is fixed");
        let bar = ProgressBar::with_draw_target(total_bytes, ProgressDrawTarget::hidden())
            .with_style(style);
        Self {
            bar,
            show_from: io::stderr()
                .is_terminal()
                .then(|| Instant::now() + Duration::from_millis(500)),
        }
    }

    pub(super) fn hidden_if(mut self, is_hidden: bool) -> Self {
        self.show_from.take_if(|_| is_hidden);
        self
    }

    /// Takes the bar away while `write` writes its lines.
    pub(super) fn above(&self, write: impl FnOnce()) {
        if self.bar.is_hidden() { write() } else { self.bar.suspend(write) }
    }

    pub(super) fn reached(&self, bytes: u64) {
        if self.show_from.is_some_and(|time| Instant::now() >= time) {
            if self.bar.is_hidden() {
                self.bar.set_draw_target(ProgressDrawTarget::stderr());
            }
            self.bar.set_position(bytes);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
