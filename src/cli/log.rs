//! The log: lines go through a bounded queue to a thread of their own, so a standard error that is
//! blocked or closed costs log lines and never holds up a node.

use std::{
    env,
    io::{self, Write},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, Receiver, SyncSender},
    },
    thread,
    time::{Duration, SystemTime},
};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{EnvFilter, filter::Directive};

use super::output::takes_colour;
use crate::{
    app::{ErrorLine, format_error_lines, write_whole},
    telemetry::DELIVERY_LOG,
    text::{harmless_json, quoted},
};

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

/// `deliveries`: there is a line for each message and stream that ends here.
pub(super) fn start(format: LogFormat, default: LevelFilter, deliveries: bool) -> Log {
    let (entries, queued) = mpsc::sync_channel(MOST_QUEUED);
    let queue = Queue { entries, dropped: Arc::default() };
    let (dropped, writer) = (queue.dropped.clone(), queue.clone());
    // With no thread, the queue is closed and every line is dropped.
    _ = thread::Builder::new().name("log".into()).spawn(move || write_out(&queued, &dropped));

    let wanted = env::var_os("RUST_LOG").unwrap_or_default();
    let wanted = wanted.to_string_lossy();
    let (filter, meaningless) = filter(default, &wanted);
    let deliveries = format!("{DELIVERY_LOG}=debug").parse().into_iter().filter(|_| deliveries);
    let filter = deliveries.fold(filter, EnvFilter::add_directive);
    let lines = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_writer(move || writer.clone());
    // It fails only in a program that has its own subscriber, which then gets the lines.
    _ = match format {
        LogFormat::Text => lines.with_ansi(takes_colour(&io::stderr())).try_init(),
        LogFormat::Json => lines.json().flatten_event(true).try_init(),
    };
    if matches!(format, LogFormat::Json) {
        format_error_lines(as_json);
    }
    for part in meaningless {
        tracing::warn!(
            "{} in RUST_LOG means nothing; the levels are off, error, warn, info, debug and trace",
            quoted(part)
        );
    }
    Log(queue)
}

/// `wanted` on top of `default`, so that only a level can silence the log, and the parts left out.
fn filter(default: LevelFilter, wanted: &str) -> (EnvFilter, Vec<&str>) {
    let mut filter = EnvFilter::default().add_directive(default.into());
    let mut meaningless = Vec::new();
    for part in wanted.split(',').map(str::trim).filter(|part| !part.is_empty()) {
        // Any bare word parses, as the name of a module.
        let has_meaning = part.contains(['=', '['])
            || part.parse::<LevelFilter>().is_ok()
            || part.split("::").next() == Some(env!("CARGO_CRATE_NAME"));
        match part.parse::<Directive>() {
            Ok(directive) if has_meaning => filter = filter.add_directive(directive),
            _ => meaningless.push(part),
        }
    }
    (filter, meaningless)
}

/// A line of a program's standard error, in the shape of the log's own events.
fn as_json(line: &ErrorLine<'_>) -> String {
    let event = serde_json::json!({
        "timestamp": humantime::format_rfc3339_micros(SystemTime::now()).to_string(),
        "level": "INFO",
        "message": line.text,
        "node": line.node,
        "program": line.program,
    });
    harmless_json(&event.to_string())
}

fn write_out(queued: &Receiver<Entry>, dropped: &AtomicU64) {
    for entry in queued {
        match entry {
            Entry::Line(line) => _ = write_whole(&mut io::stderr().lock(), &line),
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
