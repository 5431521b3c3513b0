//! Giving staged files their names, at once or after a crash.

use std::{
    collections::BTreeSet,
    ffi::{OsStr, OsString},
    io::{self, ErrorKind},
    mem,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use rusqlite::{Connection, OptionalExtension, Row};
use rustix::io::Errno;

use super::{
    Store,
    error::StoreError,
    ids::{Claim, Key, forget_one},
    record::verify,
};
use crate::{
    engine::bad_message,
    protocol::{Code, Reply},
    text::{describe, quoted},
};

pub(super) const SUFFIX: &str = ".staged";

/// A hidden `file` in `folder`, and the name that it is to have there.
#[derive(Clone)]
pub(super) struct Staged {
    pub(super) key: Key,
    /// An inbox, or a mount point inside one.
    pub(super) folder: PathBuf,
    pub(super) file: String,
    pub(super) name: PathBuf,
    /// Of the volume that has the file. Version 1 did not note it.
    pub(super) mount_point: Option<PathBuf>,
}

/// The staged files whose names the file system does not take, each with its sender's answer.
pub(super) type Refused = Vec<(Staged, Reply)>;

impl Store {
    /// Gives staged files their names. After a failure a retry, or the next start, does the rest.
    pub(super) async fn publish(
        self: &Arc<Self>,
        staged: Vec<Staged>,
        claim: Arc<Claim>,
    ) -> Result<Refused, Reply> {
        let unconfirmed = |error: StoreError| error.reply(Code::Unconfirmed);
        let held = claim.clone();
        let renamed = self.on_disk(move |store| {
            let _claim = held;
            store.rename_all(&staged)
        });
        let refused = renamed.await.map_err(|error| unconfirmed(error.into()))?;
        self.withdraw(&refused).await.map_err(unconfirmed)?;
        Ok(refused)
    }

    /// Forgets the ids first, since a hidden file that is gone would count as delivered.
    async fn withdraw(self: &Arc<Self>, refused: &Refused) -> Result<(), StoreError> {
        if refused.is_empty() {
            return Ok(());
        }
        let keys: Vec<_> = refused.iter().map(|(staged, _)| staged.key).collect();
        self.transact(move |db| {
            for key in &keys {
                forget_one(db, *key)?;
            }
            forget_published(db, keys)
        })
        .await?;
        let hidden: Vec<_> = refused.iter().map(|(staged, _)| staged.hidden()).collect();
        let removed = self.on_disk(move |store| {
            hidden.iter().try_for_each(|file| store.folder.files.remove(file))
        });
        // What stays is hidden, and goes at the next start.
        _ = removed.await;
        Ok(())
    }

    fn rename_all(&self, all: &[Staged]) -> io::Result<Refused> {
        let mut refused = Vec::new();
        let mut published = Vec::new();
        let mut folders = BTreeSet::new();
        for staged @ Staged { key, folder, name, .. } in all {
            match self.rename(staged) {
                Ok(()) => {
                    published.push(*key);
                    folders.extend(name.ancestors().skip(1).map(|parent| (folder, parent)));
                }
                Err(error) if is_about_the_name(&error) => {
                    refused.push((staged.clone(), bad_name(name, "file", &error)));
                }
                Err(error) => return Err(error),
            }
        }
        for (folder, parent) in folders {
            match self.folder.files.sync_folder(&folder.join(parent)) {
                // A consumer has taken the whole folder.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                synced => synced?,
            }
        }
        self.published.lock().extend(published);
        Ok(refused)
    }

    fn rename(&self, staged @ Staged { folder, name, .. }: &Staged) -> io::Result<()> {
        const TRIES: u64 = 200;
        let files = &self.folder.files;
        let hidden = staged.hidden();
        let mut failure = io::Error::other("no free name was found");
        for number in 0..TRIES {
            if files.size(&hidden)?.is_none() {
                return self.check_volume(staged);
            }
            match files.publish(&hidden, folder, &with_suffix(name, number)) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                // A consumer may remove an empty folder at any moment, but not every time.
                Err(error) if error.kind() == ErrorKind::NotFound => failure = Errno::INVAL.into(),
                renamed => return renamed,
            }
        }
        Err(failure)
    }

    /// A hidden file that is gone has been delivered, unless its whole volume is gone.
    fn check_volume(&self, Staged { folder, mount_point, .. }: &Staged) -> io::Result<()> {
        match mount_point {
            Some(noted) if *noted != self.folder.files.mount_point(folder)? => {
                Err(io::Error::other("the volume that has its file is not mounted"))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn take_published(&self) -> Vec<Key> {
        mem::take(&mut self.published.lock())
    }

    /// Nodes may share an inbox. A name has no dot, so no node's prefix starts another's.
    pub(super) fn staged_prefix(&self) -> String {
        format!(".outernet-{}.", self.folder.node)
    }

    /// Finishes what the last run has left, once, and before any new file is staged.
    pub(super) async fn recover(self: &Arc<Self>) -> Result<(), StoreError> {
        let recovering = || async {
            let rows = self.transact(|db| {
                db.prepare("SELECT * FROM staged ORDER BY seq")?
                    .query_map((), Staged::from_row)?
                    .collect::<Result<Vec<_>, _>>()
            });
            let rows = rows.await?;
            let finished = self.on_disk(move |store| {
                store.remove_uncommitted(&rows);
                Ok(store.finish_renames(rows))
            });
            self.withdraw(&finished.await?).await
        };
        self.recovered.get_or_try_init(recovering).await.copied()
    }

    /// Each file that this leaves gets its name when its sender tries again.
    fn finish_renames(&self, mut rows: Vec<Staged>) -> Refused {
        let has_file = |folder: &Path, row: &Staged| {
            matches!(self.folder.files.size(&folder.join(&row.file)), Ok(Some(_)))
        };
        let warn = |error: &io::Error| {
            let cause = describe(error);
            tracing::warn!(node = %self.folder.node, "cannot finish the deliveries of the last run: {cause}");
        };
        for row in &mut rows {
            // The inbox may have been moved, with the file in it.
            if let Some(inbox) = self.inboxes.iter().find(|inbox| has_file(inbox, row)) {
                row.folder.clone_from(inbox);
            }
        }
        let mut missing = None;
        rows.retain(|row| match self.check_volume(row) {
            Err(error) if !has_file(&row.folder, row) => {
                missing = Some(error);
                false
            }
            _ => true,
        });
        if let Some(error) = missing {
            warn(&error);
        }
        // None may overtake one that fails.
        self.rename_all(&rows).unwrap_or_else(|error| {
            warn(&error);
            Vec::new()
        })
    }

    fn remove_uncommitted(&self, rows: &[Staged]) {
        // After a salvage, a hidden file with no record may be all that is left of a message.
        if !self.condition.lock().damages.is_empty() {
            return;
        }
        let files = &self.folder.files;
        let prefix = self.staged_prefix();
        let committed: BTreeSet<_> = rows.iter().map(|row| OsStr::new(&row.file)).collect();
        for inbox in &self.inboxes {
            // What cannot be removed stays hidden, and harms nobody.
            _ = files.list(inbox, &mut |name| {
                let is_staged = name.as_bytes().starts_with(prefix.as_bytes())
                    && name.as_bytes().ends_with(SUFFIX.as_bytes());
                if is_staged && !committed.contains(name) {
                    files.remove(&inbox.join(name))?;
                }
                Ok(())
            });
        }
    }
}

impl Staged {
    pub(super) fn hidden(&self) -> PathBuf {
        self.folder.join(&self.file)
    }

    pub(super) fn insert(&self, db: &Connection) -> rusqlite::Result<()> {
        let Self { key, folder, file, name, mount_point } = self;
        db.prepare_cached("INSERT INTO staged VALUES (NULL, ?, ?, ?, ?, ?, ?)")?.execute((
            key.digest,
            folder.as_os_str().as_bytes(),
            file,
            name.as_os_str().as_bytes(),
            mount_point.as_ref().map(|path| path.as_os_str().as_bytes()),
            key.cluster,
        ))?;
        Ok(())
    }

    fn from_row(row: &Row<'_>) -> rusqlite::Result<Self> {
        verify(row)?;
        let path = |bytes| PathBuf::from(OsString::from_vec(bytes));
        Ok(Self {
            key: Key { digest: row.get("key")?, cluster: row.get("cluster")? },
            folder: path(row.get("folder")?),
            file: row.get("file")?,
            name: path(row.get("name")?),
            mount_point: row.get::<_, Option<_>>("mount_point")?.map(path),
        })
    }
}

pub(super) fn staged(db: &Connection, key: Key) -> rusqlite::Result<Option<Staged>> {
    db.prepare_cached("SELECT * FROM staged WHERE key = ?")?
        .query_row([key.digest], Staged::from_row)
        .optional()
}

pub(super) fn forget_published(db: &Connection, keys: Vec<Key>) -> rusqlite::Result<()> {
    let mut delete = db.prepare_cached("DELETE FROM staged WHERE key = ?")?;
    for key in keys {
        delete.execute([key.digest])?;
    }
    Ok(())
}

/// Whether no retry can mend it, and a message with another name would not meet it.
pub(super) fn is_about_the_name(error: &io::Error) -> bool {
    use ErrorKind::{InvalidFilename, InvalidInput, NotADirectory};
    matches!(error.kind(), NotADirectory | InvalidFilename | InvalidInput)
        || Errno::from_io_error(error) == Some(Errno::ILSEQ)
}

pub(super) fn bad_name(name: &Path, kind: &str, error: &io::Error) -> Reply {
    let name = quoted(name.as_os_str().as_bytes());
    bad_message(format_args!("{name} cannot be a {kind} of the inbox: {}", describe(error)))
}

/// `name` itself, then `name.1` to `name.99`, and then with random numbers, which need no search.
fn with_suffix(name: &Path, number: u64) -> PathBuf {
    let suffix = match number {
        0 => return name.into(),
        1..100 => format!(".{number}"),
        _ => format!(".{}", fastrand::u64(100..10_000_000_000)),
    };
    let last = name.file_name().unwrap_or_default().as_bytes();
    let mut length = last.len().min(255 - suffix.len());
    // Some file systems refuse a name with half a character in it.
    if let Ok(text) = str::from_utf8(last) {
        while !text.is_char_boundary(length) {
            length -= 1;
        }
    }
    name.with_file_name(OsStr::from_bytes(&[&last[..length], suffix.as_bytes()].concat()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_name_is_cut_between_two_characters() {
        let name = PathBuf::from("é".repeat(127));
        assert_eq!(with_suffix(&name, 1), PathBuf::from("é".repeat(126) + ".1"));
    }
}
