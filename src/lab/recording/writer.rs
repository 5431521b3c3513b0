//! Writes a process's records on a thread of their own, so that no node waits for the disk.

use std::{
    fs::{File, Permissions},
    io::{self, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::Path,
    sync::mpsc,
    thread,
    time::Duration,
};

use super::format::{Entry, header};
use crate::{
    app::write_whole,
    telemetry::{Body, Happening, Record, Recorder, Records},
    text::{counted, describe, printable},
};

/// How long a process that has stopped waits for the rest of its recording.
const LAST_WAIT: Duration = Duration::from_secs(5);
const LARGEST_WRITE: usize = 256 * 1024;

/// Dropping it ends the recording.
pub(crate) struct Writer {
    recorder: Recorder,
    finished: mpsc::Receiver<()>,
}

impl Writer {
    /// Writes `records` to the file at `path`, or with none as readable lines to standard output.
    pub(crate) fn start(
        path: Option<&Path>,
        nodes: Vec<String>,
        recorder: Recorder,
        records: Records,
    ) -> io::Result<Self> {
        let file = path.map(|path| create_private(path, &header(nodes))).transpose()?;
        let (on_finish, finished) = mpsc::channel();
        thread::Builder::new().name("recording".into()).spawn(move || {
            let written = match file {
                Some(mut file) => write_all(records, Entry::into_json, |text| file.write_all(text)),
                None => {
                    write_all(records, in_words, |text| write_whole(&mut io::stdout().lock(), text))
                }
            };
            written.unwrap_or_else(|error| {
                tracing::error!("the recording stops here: {}", describe(&error))
            });
            drop(on_finish);
        })?;
        Ok(Self { recorder, finished })
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.recorder.end();
        _ = self.finished.recv_timeout(LAST_WAIT);
    }
}

/// It holds bodies, so only its owner may read it, also if it was there before.
fn create_private(path: &Path, header: &str) -> io::Result<File> {
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    if file.metadata()?.is_file() {
        file.set_permissions(Permissions::from_mode(0o600))?;
    }
    file.write_all(header.as_bytes()).map(|()| file)
}

fn write_all(
    mut records: Records,
    form: fn(Entry) -> String,
    mut write: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut text = String::new();
    loop {
        let record = records.blocking_next();
        if let count @ 1.. = records.take_left_out() {
            text += &form(Entry::LeftOut(count));
        }
        let Some(record) = record else { return write((text + &form(Entry::End)).as_bytes()) };
        text += &form(Entry::Record(record));
        if records.is_empty() || text.len() >= LARGEST_WRITE {
            write(text.as_bytes())?;
            text.clear();
        }
    }
}

fn in_words(entry: Entry) -> String {
    let time = entry.time();
    let time = &time["2000-01-01T".len()..][.."00:00:00.000".len()];
    let Record { node, port, connection, is_outgoing, what, .. } = match entry {
        Entry::Record(record) => record,
        Entry::LeftOut(count) => {
            return format!("{time} ({count} records are left out: they came too fast)\n");
        }
        Entry::End => return String::new(),
    };
    let (asked, answered) = if is_outgoing { ("=>", "<=") } else { ("<-", "->") };
    let what = match what {
        Happening::Command { line, body: None, .. } => format!("{asked} {}", printable(&line, 200)),
        Happening::Command { line, body: Some(Body { start, size, is_finished }), .. } => {
            let unfinished = if is_finished { "" } else { ", unfinished" };
            format!(
                "{asked} {} ({}{unfinished}) {}",
                printable(&line, 200),
                counted(size as usize, "byte"),
                printable(&start, 200)
            )
        }
        Happening::Reply { line, .. } => format!("{answered} {}", printable(line.as_bytes(), 400)),
        Happening::Receiver => "is a receiver".into(),
        Happening::Raw => "carries raw bytes from here on, which are left out".into(),
        Happening::Closed => "is closed".into(),
        Happening::Fault(change) => {
            let fault = change[1].map_or("none".into(), |fault| fault.to_string());
            return format!("{time} {node}:{port} has the fault: {fault}\n");
        }
    };
    let side = if is_outgoing { "out " } else { "" };
    format!("{time} {node}:{port} {side}#{connection} {what}\n")
}
