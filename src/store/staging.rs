//! Exactly once into an inbox.
//!
//! A file is synced under a hidden name, its id is committed as staged, and then it is renamed and
//! its folder synced. So a staged id whose hidden file is gone has been delivered, whoever has
//! taken the message since.

use std::{
    collections::{BTreeSet, HashMap, hash_map::Entry},
    io::{self, ErrorKind},
    mem,
    path::{Path, PathBuf},
    sync::Arc,
};

use blake3::Hash;
use rusqlite::Connection;
use rustix::io::Errno;

use super::{
    Store,
    content::Content,
    error::StoreError,
    file_system::{MOST_OPEN, StoreFile, sync_together},
    ids::{Claim, Key, recall, remember},
    publishing::{Refused, SUFFIX, Staged, bad_name, forget_published, is_about_the_name, staged},
};
use crate::{
    engine::Memory,
    protocol::{FailureKind, Reply},
};

/// A message for an inbox.
pub(crate) struct NewFile {
    pub(crate) key: Key,
    pub(crate) hash: Hash,
    pub(crate) content: Content,
    /// Inside the inbox. `None` for the usual name.
    pub(crate) name: Option<PathBuf>,
}

/// Where the files for one folder of an inbox are staged. A rename cannot leave its volume.
#[derive(Clone)]
struct Volume {
    mount_point: PathBuf,
    /// The path from the inbox to the mount point. It is empty if the inbox is on the volume.
    prefix: PathBuf,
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
        let keys: Vec<_> = messages.iter().map(|message| message.key).collect();
        let messages = self.disk.guard(messages);
        let staging = async {
            self.recover().await.map_err(|error| error.refusal())?;
            let claim = Arc::new(self.claim(keys.clone()).await?);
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
        let refused = match self.commit_and_publish(staged, claim).await {
            Ok(refused) => refused,
            Err(failure) => return vec![Err(failure); count],
        };
        let outcome = |key: &Key| match refused.iter().find(|(staged, _)| staged.key == *key) {
            Some((_, refusal)) => Err(refusal.clone()),
            None => Ok(()),
        };
        keys[..count].iter().map(outcome).chain(refusal.map(Err)).collect()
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
        self.folder.files.make_folder(folder, false)?;
        let mut new = HashMap::new();
        let mut open = Vec::new();
        let mut volumes = HashMap::new();
        for (NewFile { key, hash, mut content, name }, (memory, earlier)) in messages {
            let memory = match new.get(&key) {
                Some(&first) if first == hash => Memory::Delivered,
                Some(_) => Memory::OtherContent,
                None => memory,
            };
            let outcome = memory.outcome().unwrap_or_else(|| {
                let name = name.unwrap_or_else(|| usual_name().into());
                let staged = self.make_way(key, folder, &name, &mut volumes)?;
                let written = self.write_file(&staged, &mut content);
                open.extend(written.map_err(|error| StoreError::from(error).refusal())?);
                new.insert(key, hash);
                accepted.staged.push((staged, Some(hash)));
                Ok(())
            });
            if !outcome.as_ref().is_err_and(|why| why.failure_kind() == FailureKind::Temporary) {
                content.discard();
            }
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
        let prefixes: BTreeSet<_> = volumes.values().map(|volume| &volume.prefix).collect();
        prefixes
            .into_iter()
            .try_for_each(|prefix| self.folder.files.sync_folder(&within(folder, prefix)))
    }

    /// Makes the folders of `name`, and chooses the hidden file. `volumes` has those made already.
    fn make_way(
        &self,
        key: Key,
        inbox: &Path,
        name: &Path,
        volumes: &mut HashMap<PathBuf, Volume>,
    ) -> Result<Staged, Reply> {
        let parent = name.parent().unwrap_or(Path::new(""));
        let Volume { mount_point, prefix } = match volumes.entry(parent.into()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => match self.make_folders(inbox, parent) {
                Ok(volume) => new.insert(volume).clone(),
                Err(error) if is_about_the_name(&error) => {
                    return Err(bad_name(parent, "folder", &error));
                }
                Err(error) => return Err(StoreError::from(error).refusal()),
            },
        };
        Ok(Staged {
            key,
            folder: within(inbox, &prefix),
            file: format!("{}{:016x}{SUFFIX}", self.staged_prefix(), fastrand::u64(..)),
            name: name.strip_prefix(prefix).unwrap_or(name).into(),
            mount_point: Some(mount_point),
        })
    }

    fn make_folders(&self, inbox: &Path, relative: &Path) -> io::Result<Volume> {
        const TRIES: usize = 200;
        let files = &self.folder.files;
        // A consumer may remove an empty folder at any moment, but not every time.
        let is_final = |made: &io::Result<()>| {
            !made.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound)
        };
        let make = |_| {
            files.make_folder(inbox, false).and_then(|()| files.make_folders_in(inbox, relative))
        };
        if !relative.as_os_str().is_empty() {
            (0..TRIES).map(make).find(is_final).unwrap_or(Err(Errno::INVAL.into()))?;
        }
        let mount_point = files.mount_point(&within(inbox, relative))?;
        let mut prefix = PathBuf::new();
        for folder in relative {
            if files.mount_point(&within(inbox, &prefix))? == mount_point {
                break;
            }
            prefix.push(folder);
        }
        Ok(Volume { mount_point, prefix })
    }

    /// Gives the file, if it has yet to be synced.
    fn write_file(
        &self,
        staged: &Staged,
        content: &mut Content,
    ) -> io::Result<Option<Box<dyn StoreFile>>> {
        let bytes = match content {
            Content::File(part) => {
                return part.move_to(&staged.folder, &staged.file).map(|()| None);
            }
            Content::Bytes(bytes) => bytes,
        };
        let file = self.folder.files.create(&staged.hidden())?;
        if let Err(error) = file.write_from(0, bytes) {
            _ = self.folder.files.remove(&staged.hidden());
            return Err(error);
        }
        Ok(Some(file))
    }

    /// Removes the hidden files whose ids are certain not to be committed.
    fn unstage(&self, staged: &[(Staged, Option<Hash>)]) {
        for (staged, _) in staged.iter().filter(|(_, hash)| hash.is_some()) {
            _ = self.folder.files.remove(&staged.hidden());
        }
    }

    async fn commit_and_publish(
        self: &Arc<Self>,
        staged: Vec<(Staged, Option<Hash>)>,
        claim: Arc<Claim>,
    ) -> Result<Refused, Reply> {
        if staged.is_empty() {
            return Ok(Vec::new());
        }
        let (rows, published) = (staged.clone(), self.take_published());
        let committed = self.promise(move |db, now| {
            forget_published(db, published)?;
            for (staged, hash) in rows {
                let Some(hash) = hash else { continue };
                remember(db, staged.key, hash, true, now)?;
                staged.insert(db)?;
            }
            Ok(())
        });
        if let Err(error) = committed.await {
            if error.has_rolled_back() {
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
}

/// `join` would add a slash for an empty path.
fn within(inbox: &Path, relative: &Path) -> PathBuf {
    inbox.iter().chain(relative).collect()
}

fn sync_all(files: Vec<Box<dyn StoreFile>>) -> io::Result<()> {
    sync_together(files.iter().map(Box::as_ref)).into_iter().collect()
}
