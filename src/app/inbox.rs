//! The `inbox` application: one file for each message, on disk before it is confirmed.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tempfile::TempPath;
use tokio::task::spawn_blocking;

use super::{
    sink::{Envelope, Outcome, Sink, SinkContext, unconfirmed},
    spool::{NOT_ANSWERING, Spool, Spooler, on_disk, spooled},
};
use crate::{protocol::Name, text::describe};

const UNFINISHED: &str = ".part";

pub(crate) struct Inbox {
    folder: PathBuf,
    /// Starts the names of this node's unfinished files. Nodes may share a folder.
    prefix: String,
    /// The time in the newest name. It only moves forward, whatever the clock does.
    newest: Mutex<SystemTime>,
}

impl Inbox {
    /// Makes the folder, and removes what this node left half-written in it.
    pub(super) async fn open(folder: PathBuf, node: Name) -> io::Result<Self> {
        let inbox = Self {
            folder,
            prefix: format!(".outernet-{node}-"),
            newest: SystemTime::UNIX_EPOCH.into(),
        };
        spawn_blocking(move || match inbox.tidy() {
            Ok(()) => Ok(inbox),
            Err(error) => {
                let cause = format!(
                    "cannot use {} as an inbox: {}",
                    inbox.folder.display(),
                    describe(&error)
                );
                Err(io::Error::new(error.kind(), cause))
            }
        })
        .await?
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
        self.make_folder()?;
        let mut newest = self.newest.lock();
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            let name = entry.file_name();
            let name = name.to_string_lossy();
            if name.starts_with(&self.prefix) && name.ends_with(UNFINISHED) {
                fs::remove_file(entry.path())?;
            }
            *newest = arrival_in(&name).map_or(*newest, |arrival| arrival.max(*newest));
        }
        Ok(())
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    fn start_file(&self) -> io::Result<(File, TempPath)> {
        let mut builder = tempfile::Builder::new();
        builder.prefix(&self.prefix).suffix(UNFINISHED).permissions(Permissions::from_mode(0o666));
        let file = builder.tempfile_in(&self.folder).or_else(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                self.make_folder().and_then(|()| builder.tempfile_in(&self.folder))
            }
            _ => Err(error),
        });
        // The error names the path, which is not for a sender to see.
        let file = file.map_err(|error| {
            io::Error::other(describe(&error).split(" at path").next().unwrap_or_default())
        })?;
        Ok(file.into_parts())
    }

    pub(super) fn begin(self: &Arc<Self>, context: &Arc<SinkContext>) -> Box<dyn Sink> {
        spooled(self, context)
    }

    fn commit(&self, envelope: &Envelope, spool: Spool) -> io::Result<()> {
        let (file, unfinished) = spool.into_file(self)?;
        let mut unfinished =
            unfinished.ok_or_else(|| io::Error::other("it was not spooled to the inbox"))?;
        file.sync_all()?;
        drop(file);
        let folder = File::open(&self.folder)?;
        let path = loop {
            let path = self.folder.join(file_name(self.next_arrival(), envelope));
            match unfinished.persist_noclobber(&path) {
                Ok(()) => break path,
                Err(taken) if taken.error.kind() == io::ErrorKind::AlreadyExists => {
                    unfinished = taken.path
                }
                Err(failure) => return Err(failure.error),
            }
        };
        // The answer will be "not delivered", so the file must not stay.
        folder.sync_all().inspect_err(|_| _ = fs::remove_file(path))
    }

    fn next_arrival(&self) -> SystemTime {
        let mut newest = self.newest.lock();
        *newest = SystemTime::now().max(*newest + Duration::from_micros(1));
        *newest
    }
}

impl Spooler for Inbox {
    fn create_file(&self) -> io::Result<(File, Option<TempPath>)> {
        self.start_file().map(|(file, path)| (file, Some(path)))
    }

    fn deliver(self: Arc<Self>, context: Arc<SinkContext>, spool: Spool) -> Outcome {
        Outcome::later(async move {
            let wait = context.delivery_timeout();
            let stored = on_disk(wait, move || self.commit(&context.envelope, spool)).await;
            stored.unwrap_or_else(|| Err(unconfirmed(NOT_ANSWERING)))
        })
    }
}

/// `20261225T093000.000000Z-RED-BLUE`: the arrival, the first node and the destination.
fn file_name(arrival: SystemTime, envelope: &Envelope) -> String {
    let stamp = humantime::format_rfc3339_micros(arrival).to_string().replace(['-', ':'], "");
    let first = envelope.path.nodes().next().unwrap_or_default();
    let harmless =
        |c: char| if c.is_ascii_alphanumeric() || matches!(c, '.' | '=') { c } else { '_' };
    let destination: String = envelope.destination.chars().take(100).map(harmless).collect();
    format!("{stamp}-{first:.32}-{destination}")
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
        };
        let name = file_name(arrival, &envelope);
        assert_eq!(name, "20261225T093001.000250Z-RED-_C=.._O=a_b_");
        assert_eq!(arrival_in(&name), Some(arrival));
        assert_eq!(arrival_in("notes-for-me.txt"), None);
    }
}
