//! The log: lines go through a bounded queue to a thread of their own, so a standard error that is
//! blocked or closed costs log lines and never holds up a node.

use std::{
    io::{self, Write},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, Receiver, SyncSender},
    },
    thread,
    time::Duration,
};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

use super::output::takes_colour;

const MOST_QUEUED: usize = 1024;
const LAST_WAIT: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub(super) enum LogFormat {
    /// Lines for people
    #[default]
    Text,
    /// One JSON object for each line
    Json,
}

enum Entry {
    Line(Vec<u8>),
    Flushed(SyncSender<()>),
}

#[derive(Clone)]
struct Queue {
    entries: SyncSender<Entry>,
    dropped: Arc<AtomicU64>,
}

/// Dropping it gives the last lines a moment to get out.
pub(super) struct Log(Queue);

pub(super) fn start(format: LogFormat, default: LevelFilter) -> Log {
    let (entries, queued) = mpsc::sync_channel(MOST_QUEUED);
    let queue = Queue { entries, dropped: Arc::default() };
    let (dropped, writer) = (queue.dropped.clone(), queue.clone());
    // With no thread, the queue is closed and every line is dropped.
    _ = thread::Builder::new().name("log".into()).spawn(move || write_out(&queued, &dropped));

    let filter = EnvFilter::builder().with_default_directive(default.into()).from_env_lossy();
    let lines = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_writer(move || writer.clone());
    // It fails only in a program that has its own subscriber, which then gets the lines.
    _ = match format {
        LogFormat::Text => lines.with_ansi(takes_colour(&io::stderr())).try_init(),
        LogFormat::Json => lines.json().flatten_event(true).try_init(),
    };
    Log(queue)
}

fn write_out(queued: &Receiver<Entry>, dropped: &AtomicU64) {
    for entry in queued {
        match entry {
            Entry::Line(line) => _ = io::stderr().write_all(&line),
            Entry::Flushed(done) => _ = done.send(()),
        }
        if let lines @ 1.. = dropped.swap(0, Ordering::Relaxed) {
            tracing::warn!(lines, "standard error was too slow, and log lines were dropped");
        }
    }
}

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.entries.try_send(Entry::Line(line.into())).is_err() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        let (done, flushed) = mpsc::sync_channel(1);
        if self.0.entries.try_send(Entry::Flushed(done)).is_ok() {
            _ = flushed.recv_timeout(LAST_WAIT);
        }
    }
}
