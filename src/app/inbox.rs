//! The `inbox` application: one file for each message, on disk before it is confirmed.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;

use super::{
    disk::{Disk, DiskError},
    sink::{Envelope, Outcome, Sink, SinkContext, unconfirmed},
    spool::{NOT_ANSWERING, Spool, Spooler, not_stored, spooled},
    unfinished::{Unfinished, sweep},
};
use crate::{protocol::Name, text::describe};

/// How long a start or a reload waits for the folder.
const OPENING: Duration = Duration::from_secs(10);

pub(crate) struct Inbox {
    folder: PathBuf,
    node: Name,
    disk: Disk,
    /// The time in the newest name. It only moves forward, whatever the clock does.
    newest: Mutex<SystemTime>,
}

impl Inbox {
    /// Makes the folder, removes what this node left half-written in it, and tries writing there.
    /// A disk that is full or slow may recover by itself, so it only gets a warning.
    pub(super) async fn open(folder: PathBuf, node: Name) -> io::Result<Arc<Self>> {
        let newest = SystemTime::UNIX_EPOCH.into();
        let inbox = Arc::new(Self { folder, node, disk: Disk::new(), newest });
        let opening = inbox.clone();
        let opened = inbox.disk.run(OPENING, move || {
            opening.tidy()?;
            opening.create_file()?.write_all(b"\n")
        });
        let folder = inbox.folder.display();
        let trouble = match opened.await {
            Ok(()) => return Ok(inbox),
            Err(DiskError::Failed(error)) if is_full(&error) => describe(&error),
            Err(DiskError::Failed(error)) => {
                let cause = format!("cannot use {folder} as an inbox: {}", describe(&error));
                return Err(io::Error::new(error.kind(), cause));
            }
            Err(DiskError::NotStarted | DiskError::Unfinished) => NOT_ANSWERING.into(),
        };
        tracing::warn!(node = %inbox.node, "the inbox {folder} takes no message for now: {trouble}");
        Ok(inbox)
    }

    fn make_folder(&self) -> io::Result<()> {
        let missing = self.folder.ancestors().take_while(|folder| !folder.exists()).count();
        fs::create_dir_all(&self.folder)?;
        // A synced file is no use in a folder that a crash can take away.
        for parent in self.folder.ancestors().skip(1).take(missing) {
            File::open(parent)?.sync_all()?;
        }
        Ok(())
    }

    fn tidy(&self) -> io::Result<()> {
        let mut newest = self.newest.lock();
        self.make_folder()?;
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            match sweep(&entry, &self.node) {
                // A node that is draining may have finished it just now.
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
            let arrival = arrival_in(&entry.file_name().to_string_lossy());
            *newest = arrival.map_or(*newest, |arrival| arrival.max(*newest));
        }
        Ok(())
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(super) fn begin(self: &Arc<Self>, context: &Arc<SinkContext>) -> Box<dyn Sink> {
        spooled(self, context)
    }

    fn commit(&self, envelope: &Envelope, spool: Spool<Self>) -> io::Result<()> {
        let mut file = spool.into_file(self)?;
        file.sync()?;
        let folder = File::open(&self.folder)?;
        let name = loop {
            let name = file_name(self.next_arrival(), envelope);
            match file.publish(&self.folder, &name)? {
                Some(unpublished) => file = unpublished,
                None => break name,
            }
        };
        // The answer will be "not delivered", so the file must not stay.
        folder.sync_all().inspect_err(|_| _ = fs::remove_file(self.folder.join(name)))
    }

    fn next_arrival(&self) -> SystemTime {
        let mut newest = self.newest.lock();
        *newest = SystemTime::now().max(*newest + Duration::from_micros(1));
        *newest
    }
}

impl Spooler for Inbox {
    type File = Unfinished;

    fn disk(&self) -> &Disk {
        &self.disk
    }

    fn create_file(&self) -> io::Result<Unfinished> {
        let create = || Unfinished::create(&self.folder, &self.node);
        create().or_else(|error| match error.kind() {
            ErrorKind::NotFound => self.make_folder().and_then(|()| create()),
            _ => Err(error),
        })
    }

    fn deliver(self: Arc<Self>, context: Arc<SinkContext>, spool: Spool<Self>) -> Outcome {
        Outcome::later(async move {
            let (disk, wait) = (self.disk.clone(), context.delivery_timeout());
            let stored = disk.run(wait, move || self.commit(&context.envelope, spool)).await;
            stored.map_err(|error| match error {
                DiskError::Unfinished => unconfirmed(NOT_ANSWERING),
                error => not_stored(error),
            })
        })
    }
}

fn is_full(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge
    )
}

/// `20261225T093000.000000Z-RED-BLUE`: the arrival, the first node and the destination.
///
/// Only those three are parted by hyphens. With at most 188 bytes, the name leaves room for the
/// marks of a claim within a file system's 255.
fn file_name(arrival: SystemTime, envelope: &Envelope) -> String {
    let stamp = humantime::format_rfc3339_micros(arrival).to_string().replace(['-', ':'], "");
    let first = envelope.first_node();
    let harmless =
        |c: char| if c.is_ascii_alphanumeric() || matches!(c, '.' | '=') { c } else { '_' };
    let part = |text: &str, longest| text.chars().take(longest).map(harmless).collect::<String>();
    format!("{stamp}-{}-{}", part(first, Name::LONGEST), part(&envelope.destination, 100))
}

fn arrival_in(file_name: &str) -> Option<SystemTime> {
    let stamp =
        file_name.split_once('-').map(|(stamp, _)| stamp).filter(|stamp| stamp.is_ascii())?;
    let part = |range| stamp.get(range);
    let (year, month, day) = (part(0..4)?, part(4..6)?, part(6..11)?);
    let rfc3339 = format!("{year}-{month}-{day}:{}:{}", part(11..13)?, part(13..23)?);
    // A later time could not be written back in four digits.
    humantime::parse_rfc3339(&rfc3339).ok().filter(|_| year < "9000")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Via;

    #[test]
    fn a_name_is_harmless_and_gives_back_its_time() {
        let arrival = humantime::parse_rfc3339("2026-12-25T09:30:01.000250Z").unwrap();
        let envelope = Envelope {
            node: Name::parse(b"BLUE").unwrap(),
            destination: "/C=../O=a b/".into(),
            path: Via::parse(b"RED BLUE").unwrap(),
            origin: None,
        };
        let name = file_name(arrival, &envelope);
        assert_eq!(name, "20261225T093001.000250Z-RED-_C=.._O=a_b_");
        assert_eq!(arrival_in(&name), Some(arrival));
        assert_eq!(arrival_in("notes-for-me.txt"), None);

        let long = "a-".repeat(500);
        let path = Via::parse(long.as_bytes()).unwrap();
        let name =
            file_name(arrival, &Envelope { destination: long.as_str().into(), path, ..envelope });
        assert_eq!(name.split('-').map(str::len).collect::<Vec<_>>(), [23, 63, 100]);
    }
}
