//! Exactly once into an inbox.
//!
//! A file is synced under a hidden name, its id is committed as staged, and then it is renamed and
//! its folder synced. So a staged id whose hidden file is gone has been delivered, whoever has
//! taken the message since.

use std::{
    collections::{BTreeSet, HashMap},
    ffi::{OsStr, OsString},
    io::{self, ErrorKind},
    mem,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use blake3::Hash;
use rusqlite::{Connection, OptionalExtension, Row};

use super::{
    Store,
    content::Content,
    error::StoreError,
    file_system::{MOST_OPEN, StoreFile, sync_together},
    ids::{Claim, Key, recall, remember},
};
use crate::{
    engine::{Memory, bad_message},
    protocol::{Code, Reply},
    text::{describe, quoted},
};

const SUFFIX: &str = ".staged";

/// A message for an inbox.
pub(crate) struct NewFile {
    pub(crate) key: Key,
    pub(crate) hash: Hash,
    pub(crate) content: Content,
    /// Inside the inbox. `None` for the usual name.
    pub(crate) name: Option<PathBuf>,
}

/// A hidden `file` in the inbox `folder`, and the name that it is to have.
#[derive(Clone)]
pub(super) struct Staged {
    key: Key,
    folder: PathBuf,
    file: String,
    name: PathBuf,
}

/// The first messages of a batch, as far as they can be confirmed.
#[derive(Default)]
struct Accepted {
    count: usize,
    /// Each with its hash, if its id is new.
    staged: Vec<(Staged, Option<Hash>)>,
    /// Of the next message.
    refusal: Option<Reply>,
}

impl Store {
    /// Gives the outcomes in order. The messages after the last outcome were not tried.
    pub(crate) async fn deliver_files(
        self: &Arc<Self>,
        folder: PathBuf,
        messages: Vec<NewFile>,
        usual_name: impl FnMut() -> String + Send + 'static,
    ) -> Vec<Result<(), Reply>> {
        let ids: Vec<_> = messages.iter().map(|message| (message.key, message.hash)).collect();
        let messages = self.disk.guard(messages);
        let staging = async {
            let claim = Arc::new(self.claim(ids.iter().map(|id| id.0).collect()).await?);
            let look_up = |db: &Connection, (key, hash)| match recall(db, key, hash)? {
                Memory::Delivered => Ok((Memory::Delivered, staged(db, key)?)),
                memory => Ok((memory, None)),
            };
            let known =
                self.transact(move |db| ids.into_iter().map(|id| look_up(db, id)).collect());
            let known = known.await.map_err(|error| error.refusal())?;
            let staged = self.on_disk(move |store| {
                store.stage(&folder, messages.into_inner(), known, usual_name)
            });
            Ok((staged.await.map_err(|error| StoreError::from(error).refusal())?, claim))
        };
        let (Accepted { count, staged, refusal }, claim) = match staging.await {
            Ok(staged) => staged,
            Err(refusal) => return vec![Err(refusal)],
        };
        match self.commit_and_publish(staged, claim).await {
            Ok(()) => vec![Ok(()); count].into_iter().chain(refusal.map(Err)).collect(),
            Err(failure) => vec![Err(failure); count],
        }
    }

    /// Writes and syncs the hidden files. After an error, none is left.
    fn stage(
        &self,
        folder: &Path,
        messages: Vec<NewFile>,
        known: Vec<(Memory, Option<Staged>)>,
        usual_name: impl FnMut() -> String,
    ) -> io::Result<Accepted> {
        let mut accepted = Accepted::default();
        let written =
            self.write_files(folder, messages.into_iter().zip(known), usual_name, &mut accepted);
        if written.is_err() {
            self.unstage(&accepted.staged);
        }
        written.map(|()| accepted)
    }

    fn write_files(
        &self,
        folder: &Path,
        messages: impl Iterator<Item = (NewFile, (Memory, Option<Staged>))>,
        mut usual_name: impl FnMut() -> String,
        accepted: &mut Accepted,
    ) -> io::Result<()> {
        self.files.make_folder(folder, false)?;
        let (mut new, mut open) = (HashMap::new(), Vec::new());
        for (NewFile { key, hash, mut content, name }, (memory, earlier)) in messages {
            let memory = match new.get(&key) {
                Some(&first) if first == hash => Memory::Delivered,
                Some(_) => Memory::OtherContent,
                None => memory,
            };
            let outcome = memory.outcome().inspect(|_| content.discard()).unwrap_or_else(|| {
                let name = name.unwrap_or_else(|| usual_name().into());
                let file = format!("{}{:016x}{SUFFIX}", self.staged_prefix(), fastrand::u64(..));
                let staged = Staged { key, folder: folder.into(), file, name };
                open.extend(self.write_file(&staged, content)?);
                new.insert(key, hash);
                accepted.staged.push((staged, Some(hash)));
                Ok(())
            });
            if let Err(refusal) = outcome {
                accepted.refusal = Some(refusal);
                break;
            }
            accepted.staged.extend(earlier.map(|staged| (staged, None)));
            accepted.count += 1;
            if open.len() == MOST_OPEN {
                sync_all(mem::take(&mut open))?;
            }
        }
        sync_all(open)?;
        // The hidden names must be on disk before the commit, or a crash would look like a delivery.
        if new.is_empty() { Ok(()) } else { self.files.sync_folder(folder) }
    }

    /// Gives the file, if it has yet to be synced.
    fn write_file(
        &self,
        Staged { folder, file, name, .. }: &Staged,
        mut content: Content,
    ) -> Result<Option<Box<dyn StoreFile>>, Reply> {
        let not_stored = |error| StoreError::from(error).refusal();
        if let Some(parent) = name.parent().filter(|parent| !parent.as_os_str().is_empty()) {
            self.files.make_folders_in(folder, parent).map_err(|error| match error.kind() {
                ErrorKind::NotADirectory | ErrorKind::InvalidFilename => {
                    content.discard();
                    let parent = quoted(parent.as_os_str().as_bytes());
                    bad_message(format_args!(
                        "{parent} cannot be a folder of the inbox: {}",
                        describe(&error)
                    ))
                }
                _ => not_stored(error),
            })?;
        }
        let written = match &mut content {
            Content::File(part) => part.move_to(folder, file).map(|()| None),
            Content::Bytes(bytes) => self.files.create(&folder.join(file)).and_then(|created| {
                let written = created.write_from(0, bytes).map(|()| Some(created));
                written.inspect_err(|_| _ = self.files.remove(&folder.join(file)))
            }),
        };
        written.map_err(not_stored)
    }

    /// Removes the hidden files whose ids are certain not to be committed.
    fn unstage(&self, staged: &[(Staged, Option<Hash>)]) {
        for (Staged { folder, file, .. }, _) in staged.iter().filter(|(_, hash)| hash.is_some()) {
            _ = self.files.remove(&folder.join(file));
        }
    }

    async fn commit_and_publish(
        self: &Arc<Self>,
        staged: Vec<(Staged, Option<Hash>)>,
        claim: Arc<Claim>,
    ) -> Result<(), Reply> {
        if staged.is_empty() {
            return Ok(());
        }
        let (rows, published, now) = (staged.clone(), self.take_published(), self.now());
        let committed = self.transact(move |db| {
            forget_published(db, published)?;
            let mut insert = db.prepare_cached("INSERT INTO staged VALUES (NULL, ?, ?, ?, ?)")?;
            for (Staged { key, folder, file, name }, hash) in rows {
                let Some(hash) = hash else { continue };
                remember(db, key, hash, true, now)?;
                insert.execute((
                    key.0,
                    folder.as_os_str().as_bytes(),
                    file,
                    name.as_os_str().as_bytes(),
                ))?;
            }
            Ok(())
        });
        if let Err(error) = committed.await {
            if let StoreError::Full = error {
                _ = self
                    .on_disk(move |store| {
                        store.unstage(&staged);
                        Ok(())
                    })
                    .await;
            }
            return Err(error.after_commit());
        }
        self.publish(staged.into_iter().map(|(staged, _)| staged).collect(), claim).await
    }

    /// Gives staged files their names. After a failure a retry, or the next start, does the rest.
    pub(super) async fn publish(
        self: &Arc<Self>,
        staged: Vec<Staged>,
        claim: Arc<Claim>,
    ) -> Result<(), Reply> {
        let published = self.on_disk(move |store| (store.rename_all(&staged), claim).0).await;
        published.map_err(|error| StoreError::from(error).reply(Code::Unconfirmed))
    }

    fn rename_all(&self, all: &[Staged]) -> io::Result<()> {
        let mut folders = BTreeSet::new();
        for staged @ Staged { folder, name, .. } in all {
            self.rename(staged)?;
            folders.extend(name.ancestors().skip(1).map(|parent| (folder, parent)));
        }
        for (folder, parent) in folders {
            match self.files.sync_folder(&folder.join(parent)) {
                // A consumer has taken the whole folder.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                synced => synced?,
            }
        }
        self.published.lock().extend(all.iter().map(|staged| staged.key));
        Ok(())
    }

    fn rename(&self, Staged { folder, file, name, .. }: &Staged) -> io::Result<()> {
        const TRIES: u64 = 200;
        let hidden = folder.join(file);
        if self.files.size(&hidden)?.is_none() {
            return Ok(());
        }
        for number in 0..TRIES {
            match self.files.rename_into(&hidden, folder, &with_suffix(name, number)) {
                // A consumer may remove an empty folder at any moment.
                Err(error)
                    if matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::NotFound) => {}
                renamed => return renamed,
            }
        }
        Err(io::Error::other("no free name was found"))
    }

    pub(super) fn take_published(&self) -> Vec<Key> {
        mem::take(&mut self.published.lock())
    }

    /// Nodes may share an inbox. A name has no dot, so no node's prefix starts another's.
    fn staged_prefix(&self) -> String {
        format!(".outernet-{}.", self.node)
    }

    /// Finishes the renames that were committed, and removes the hidden files that were not.
    pub(super) async fn recover(self: &Arc<Self>, inboxes: Vec<PathBuf>) -> Result<(), StoreError> {
        let rows = self.transact(|db| {
            db.prepare("SELECT key, folder, file, name FROM staged ORDER BY seq")?
                .query_map((), Staged::from_row)?
                .collect::<Result<Vec<_>, _>>()
        });
        let mut rows = rows.await?;
        let recovered = self.on_disk(move |store| {
            for row in &mut rows {
                // The inbox may have been moved, with the file in it.
                let has_it = |inbox: &&PathBuf| {
                    matches!(store.files.size(&inbox.join(&row.file)), Ok(Some(_)))
                };
                row.folder = inboxes.iter().find(has_it).unwrap_or(&row.folder).clone();
            }
            // None may overtake one that fails. Each still gets its name when its sender tries again.
            if let Err(error) = store.rename_all(&rows) {
                tracing::warn!(node = %store.node, "cannot finish the deliveries of the last run: {}", describe(&error));
            }
            let (prefix, committed) = (store.staged_prefix(), rows.iter().map(|row| &row.file));
            let committed: BTreeSet<_> = committed.map(OsStr::new).collect();
            for inbox in &inboxes {
                // What cannot be removed stays hidden, and harms nobody.
                _ = store.files.list(inbox, &mut |name| {
                    let is_staged = name.as_bytes().starts_with(prefix.as_bytes())
                        && name.as_bytes().ends_with(SUFFIX.as_bytes());
                    if is_staged && !committed.contains(name) {
                        store.files.remove(&inbox.join(name))
                    } else {
                        Ok(())
                    }
                });
            }
            Ok(())
        });
        Ok(recovered.await?)
    }
}

impl Staged {
    fn from_row(row: &Row<'_>) -> rusqlite::Result<Self> {
        let path = |column| row.get(column).map(|bytes| OsString::from_vec(bytes).into());
        Ok(Self { key: Key(row.get(0)?), folder: path(1)?, file: row.get(2)?, name: path(3)? })
    }
}

pub(super) fn staged(db: &Connection, key: Key) -> rusqlite::Result<Option<Staged>> {
    db.prepare_cached("SELECT key, folder, file, name FROM staged WHERE key = ?")?
        .query_row([key.0], Staged::from_row)
        .optional()
}

pub(super) fn forget_published(db: &Connection, keys: Vec<Key>) -> rusqlite::Result<()> {
    let mut delete = db.prepare_cached("DELETE FROM staged WHERE key = ?")?;
    keys.into_iter().try_for_each(|key| delete.execute([key.0]).map(drop))
}

fn sync_all(files: Vec<Box<dyn StoreFile>>) -> io::Result<()> {
    sync_together(files.iter().map(Box::as_ref)).into_iter().collect()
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
