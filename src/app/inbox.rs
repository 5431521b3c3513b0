//! The `inbox` application: one file for each message, on disk before it is confirmed.

use std::{
    fs,
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;

use super::{
    batch::Whole,
    sink::{Heading, Outcome, Sink, SinkContext, unconfirmed},
    spool::{Spool, Spooler, not_stored, spooled},
    unfinished::{Unfinished, sweep},
};
use crate::{
    protocol::{Name, Reply},
    store::{
        Disk, DiskError, FileSystem, MOST_OPEN, NOT_ANSWERING, Os, make_folder, sync_together,
    },
    text::describe,
};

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
    pub(crate) fn new(folder: PathBuf, node: Name) -> Self {
        Self { folder, node, disk: Disk::new(), newest: SystemTime::UNIX_EPOCH.into() }
    }

    /// Makes the folder, removes what this node left half-written in it, and tries writing there.
    /// A disk that is full or slow may recover by itself, so it only gets a warning.
    pub(super) async fn open(folder: PathBuf, node: Name) -> io::Result<Arc<Self>> {
        let inbox = Arc::new(Self::new(folder, node));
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
        make_folder(&self.folder, 0o777)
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

    /// Gives each message's outcome.
    pub(super) async fn deliver_all(
        self: Arc<Self>,
        context: Arc<SinkContext>,
        spools: Vec<Spool<Self>>,
    ) -> Vec<Result<(), Reply>> {
        let (disk, wait, count) = (self.disk.clone(), context.delivery_timeout(), spools.len());
        match disk.run(wait, move || self.commit(&context.heading, spools)).await {
            Ok(stored) => stored
                .into_iter()
                .map(|one| one.map_err(|error| not_stored(DiskError::Failed(error))))
                .collect(),
            Err(DiskError::Unfinished) => vec![Err(unconfirmed(NOT_ANSWERING)); count],
            Err(error) => vec![Err(not_stored(error)); count],
        }
    }

    /// Each file is synced before it gets its name, and the folder once for them all.
    fn commit(
        &self,
        heading: &Heading,
        spools: Vec<Spool<Self>>,
    ) -> io::Result<Vec<io::Result<()>>> {
        let (mut spools, mut names) = (spools.into_iter(), Vec::new());
        while spools.len() > 0 {
            let files: Vec<_> =
                spools.by_ref().take(MOST_OPEN).map(|spool| spool.into_file(self)).collect();
            // A rename between two syncs would give the second more to write.
            let mut synced =
                sync_together(files.iter().flatten().map(Unfinished::file)).into_iter();
            names.extend(files.into_iter().map(|file| {
                let file = file?;
                synced.next().expect("each file has an outcome")?;
                self.publish(file, heading)
            }));
        }
        if names.iter().any(Result::is_ok)
            && let Err(error) = Os.sync_folder(&self.folder)
        {
            // The answer will be "not delivered", so the files must not stay.
            names.iter().flatten().for_each(|name| _ = fs::remove_file(self.folder.join(name)));
            return Err(error);
        }
        Ok(names.into_iter().map(|name| name.map(drop)).collect())
    }

    fn publish(&self, mut file: Unfinished, heading: &Heading) -> io::Result<String> {
        loop {
            let name = self.next_name(heading);
            match file.publish(&self.folder, &name) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                published => return published.map(|()| name),
            }
        }
    }

    /// This blocks while the folder is being opened.
    pub(super) fn next_name(&self, heading: &Heading) -> String {
        file_name(self.next_arrival(), heading)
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

    fn deliver(self: Arc<Self>, _: Arc<SinkContext>, spool: Spool<Self>) -> Outcome {
        Outcome::Batched(Whole::File(self, spool))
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
/// Only those three are parted by hyphens. It has at most 188 bytes.
fn file_name(arrival: SystemTime, heading: &Heading) -> String {
    let stamp = humantime::format_rfc3339_micros(arrival).to_string().replace(['-', ':'], "");
    let first = heading.first_node();
    let harmless =
        |c: char| if c.is_ascii_alphanumeric() || matches!(c, '.' | '=') { c } else { '_' };
    let part = |text: &str, longest| text.chars().take(longest).map(harmless).collect::<String>();
    format!("{stamp}-{}-{}", part(first, Name::LONGEST), part(&heading.destination, 100))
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
        let heading = Heading {
            node: Name::parse(b"BLUE").unwrap(),
            destination: "/C=../O=a b/".into(),
            path: Via::parse(b"RED BLUE").unwrap(),
            origin: None,
            label: None,
        };
        let name = file_name(arrival, &heading);
        assert_eq!(name, "20261225T093001.000250Z-RED-_C=.._O=a_b_");
        assert_eq!(arrival_in(&name), Some(arrival));
        assert_eq!(arrival_in("notes-for-me.txt"), None);

        let long = "a-".repeat(500);
        let path = Via::parse(long.as_bytes()).unwrap();
        let name =
            file_name(arrival, &Heading { destination: long.as_str().into(), path, ..heading });
        assert_eq!(name.split('-').map(str::len).collect::<Vec<_>>(), [23, 63, 100]);
    }
}
