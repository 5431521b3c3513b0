//! The folder inside a target where changes wait, until all of them are whole and on the disk.

use std::{
    fs::TryLockError,
    io::{self, BufReader, Read},
    os::unix::fs::MetadataExt,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use super::{
    commit::{Commit, Pass},
    dir::{Dir, STAGING},
    report::{NOT_ALL_COPIED, Report},
};
use crate::text::describe;

/// A journal has this name while it is written. Its new name is the promise to carry it out.
const DRAFT: &str = "journal";
const COMMITTED: [(&str, bool); 2] = [("commit", false), ("commit-and-delete", true)];

/// The name under which the file for `path` is staged. A later try finds it there.
pub(super) fn staged_name(path: &Path) -> String {
    blake3::hash(path.as_os_str().as_encoded_bytes()).to_hex()[..32].into()
}

/// Only one transfer at a time has that of a target.
pub(super) struct Staging<'a> {
    root: &'a Dir,
    /// It is made only when something must change.
    folder: Option<Dir>,
    /// An earlier try may have left files there.
    was_there: bool,
}

impl<'a> Staging<'a> {
    /// Waits its turn for at most `patience`, and finishes a commit that was cut short.
    pub(super) fn take(root: &'a Dir, patience: Duration) -> io::Result<Self> {
        let start = Instant::now();
        while let Err(refusal) = root.file.try_lock() {
            match refusal {
                TryLockError::WouldBlock if start.elapsed() < patience => {
                    thread::sleep(Duration::from_millis(10))
                }
                TryLockError::WouldBlock => {
                    return Err(io::Error::new(
                        io::ErrorKind::TimedOut,
                        "another transfer into this folder is still running",
                    ));
                }
                TryLockError::Error(error) => return Err(error),
            }
        }
        let folder = root.find(STAGING)?.map(|_| open(root)).transpose()?;
        let mut staging = Self { root, was_there: folder.is_some(), folder };
        staging.carry_out(&mut Report::default())?;
        Ok(staging)
    }

    pub(super) fn folder(&mut self) -> io::Result<&Dir> {
        let folder = match self.folder.take() {
            Some(folder) => folder,
            None => {
                self.root.create_dir(STAGING, 0o700).map_err(|error| {
                    let why = format!("cannot make {STAGING} in the target: {}", describe(&error));
                    io::Error::new(error.kind(), why)
                })?;
                open(self.root)?
            }
        };
        Ok(self.folder.insert(folder))
    }

    /// The folder, if an earlier try has left it.
    pub(super) fn left_over(&self) -> Option<&Dir> {
        self.folder.as_ref().filter(|_| self.was_there)
    }

    pub(super) fn commit(
        &mut self,
        journal: &mut impl Read,
        deletes: bool,
        report: &mut Report,
    ) -> io::Result<()> {
        let folder = self.folder()?;
        io::copy(journal, &mut folder.create_file(DRAFT, 0o600)?)?;
        folder.sync_all_below()?;
        folder.move_to(DRAFT, folder, COMMITTED[usize::from(deletes)].0)?;
        folder.file.sync_all()?;
        self.carry_out(report)
    }

    fn carry_out(&mut self, report: &mut Report) -> io::Result<()> {
        let Some(staging) = &self.folder else { return Ok(()) };
        for (name, deletes) in COMMITTED {
            if staging.find(name)?.is_none() {
                continue;
            }
            let run = |pass, report: &mut Report| {
                let mut journal = BufReader::new(staging.open_file(name)?);
                Commit { root: self.root, staging, pass, report }.run(&mut journal)
            };
            // The second pass meets the same failures again, and is the one to tell of them.
            let mut placing = Report::default();
            run(Pass::Place, &mut placing)?;
            run(Pass::Finish { deletes: deletes && placing.failures == 0 }, report)?;
            report.changed = report.changed.saturating_sub(placing.failures);
            if deletes && placing.failures > 0 {
                report.spare(NOT_ALL_COPIED);
            }
            staging.sync_all_below()?;
            // If it came back after a power cut, it would move a later try's unfinished files.
            staging.remove(name)?;
            staging.file.sync_all()?;
            return self.discard();
        }
        Ok(())
    }

    /// Removes what is staged, unless that has been promised.
    pub(super) fn discard(&mut self) -> io::Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        for (name, _) in COMMITTED {
            if folder.find(name)?.is_some() {
                return Ok(());
            }
        }
        folder.names()?.try_for_each(|name| folder.remove(name?))?;
        (self.folder, self.was_there) = (None, false);
        self.root.remove(STAGING)
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        _ = self.root.file.unlock();
    }
}

/// Whoever could write to it could have files put anywhere in the target.
fn open(root: &Dir) -> io::Result<Dir> {
    let folder = root.open_dir(STAGING)?;
    if folder.file.metadata()?.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other(format!("{STAGING} is another user's; remove it")));
    }
    Ok(folder)
}
