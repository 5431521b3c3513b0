//! A disk in memory that loses, at a crash, whatever was not synced.
//!
//! A file's bytes last once the file is synced, and its name once the folder that it is in is. A
//! rename happens whole or not at all. The database is SQLite in memory, where a commit lasts.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};
use rusqlite::Connection;
use tokio::time::Instant;

use crate::{
    protocol::Timestamp,
    store::{Disk, FileId, FileSystem, Lock, Space, StoreFile},
};

pub(super) const STORE: &str = "/store";
pub(super) const INBOX: &str = "/inbox";

/// A sync that a test can leave out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SyncOf {
    StagedFile,
    StagedName,
    FinalName,
    LargeBody,
    BodyName,
}

pub(super) struct MemoryDisk {
    state: Mutex<State>,
    database: String,
    /// Keeps the database from one life to the next.
    _connection: Mutex<Connection>,
    epoch: Instant,
    /// What the machine's clock showed then.
    start: Timestamp,
    omitted: Option<SyncOf>,
}

struct State {
    random: Rng,
    files: Vec<File>,
    folders: BTreeSet<PathBuf>,
    /// Calls from an earlier life fail.
    life: u64,
    is_healed: bool,
    /// The files that have been given a name in the inbox, in order.
    published: Vec<usize>,
    has_just_published: bool,
    has_reordered: bool,
}

#[derive(Default)]
struct File {
    name: Option<PathBuf>,
    bytes: Vec<u8>,
    synced_name: Option<PathBuf>,
    synced_bytes: Vec<u8>,
}

impl MemoryDisk {
    pub(super) fn new(
        random: Rng,
        (epoch, start): (Instant, Timestamp),
        omitted: Option<SyncOf>,
    ) -> Arc<Self> {
        static DATABASES: AtomicU64 = AtomicU64::new(0);
        let database = format!("file:/{}?vfs=memdb", DATABASES.fetch_add(1, Relaxed));
        let (files, folders, published) = Default::default();
        let state = State {
            random,
            files,
            folders,
            life: 0,
            is_healed: false,
            published,
            has_just_published: false,
            has_reordered: false,
        };
        let _connection = Connection::open(&database).unwrap().into();
        Arc::new(Self { state: state.into(), database, _connection, epoch, start, omitted })
    }

    /// The disk for a new life of its node. Any call may be the one at which it meets `crash`.
    pub(super) fn mount(
        self: &Arc<Self>,
        crash: impl Fn() + Send + Sync + 'static,
    ) -> Arc<dyn FileSystem> {
        let mut state = self.state.lock();
        state.life += 1;
        Arc::new(Mount { disk: self.clone(), life: state.life, crash: Arc::new(crash) })
    }

    /// Ends the node's life. One time in four only its process has died, and nothing is lost.
    pub(super) fn crash(&self) {
        let State { random, files, life, published, has_reordered, .. } = &mut *self.state.lock();
        *life += 1;
        let keeps_all = random.u8(..4) == 0;
        let is_named = |file: &File| file.name.as_deref().is_some_and(is_message);
        published.retain(|&index| is_named(&files[index]));
        for file in files.iter_mut().filter(|_| !keeps_all) {
            if random.u8(..4) > 0 {
                file.name = file.synced_name.clone();
            }
            if file.bytes != file.synced_bytes {
                // What was never synced may be there in part, or as a hole.
                let length = random.usize(..=file.bytes.len());
                file.bytes.truncate(length);
                if random.u8(..4) == 0 {
                    file.bytes[length / 2..].fill(0);
                }
            }
            (file.synced_name, file.synced_bytes) = (file.name.clone(), file.bytes.clone());
        }
        *has_reordered |= !published.iter().is_sorted_by_key(|&index| !is_named(&files[index]));
    }

    /// A crash has undone a rename in the inbox and kept a later one, as no journal would.
    pub(super) fn has_reordered(&self) -> bool {
        self.state.lock().has_reordered
    }

    pub(super) fn heal(&self) {
        self.state.lock().is_healed = true;
    }

    /// Does what a consumer does: takes every message out of the inbox, for good.
    pub(super) fn empty_inbox(&self) -> Vec<Vec<u8>> {
        let State { files, published, .. } = &mut *self.state.lock();
        let take = |index: usize| {
            files[index].name.as_deref().filter(|name| is_message(name))?;
            Some(std::mem::take(&mut files[index]).bytes)
        };
        published.drain(..).filter_map(take).collect()
    }
}

fn is_message(path: &Path) -> bool {
    path.starts_with(INBOX) && path.extension().is_none_or(|extension| extension != "staged")
}

#[derive(Clone)]
struct Mount {
    disk: Arc<MemoryDisk>,
    life: u64,
    crash: Arc<dyn Fn() + Send + Sync>,
}

impl Mount {
    fn read(&self) -> io::Result<MutexGuard<'_, State>> {
        Some(self.disk.state.lock())
            .filter(|state| state.life == self.life)
            .ok_or_else(|| io::Error::other("crashed"))
    }

    /// For a change, which one time in `odds` fails, and as often is cut off by a crash.
    fn change(&self, odds: u32) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.read()?;
        match state.random.u32(..odds) {
            0 if !state.is_healed => Err(ErrorKind::StorageFull.into()),
            1 if !state.is_healed => {
                drop(state);
                (self.crash)();
                self.read()
            }
            _ => Ok(state),
        }
    }
}

const ODDS: u32 = 120;

impl State {
    fn find(&self, path: &Path) -> io::Result<usize> {
        self.files
            .iter()
            .position(|file| file.name.as_deref() == Some(path))
            .ok_or(ErrorKind::NotFound.into())
    }

    fn check_free(&self, path: &Path) -> io::Result<()> {
        self.find(path).map_or(Ok(()), |_| Err(ErrorKind::AlreadyExists.into()))
    }
}

impl FileSystem for Mount {
    fn disk(&self) -> Disk {
        Disk::inline()
    }

    fn now(&self) -> Timestamp {
        self.disk.start + self.disk.epoch.elapsed().as_millis() as Timestamp
    }

    fn uptime(&self) -> Timestamp {
        self.disk.epoch.elapsed().as_millis() as Timestamp
    }

    fn connect(&self, _: &Path, _: rusqlite::OpenFlags) -> rusqlite::Result<Connection> {
        let (mut connection, mount) = (Connection::open(&self.disk.database)?, self.clone());
        connection.commit_hook(Some(move || {
            // Most commits are of an idle node, and change nothing.
            let rolls_back = mount.change(10 * ODDS).is_err();
            // A crash just after the commit, before anybody has heard of it.
            drop(mount.change(10 * ODDS));
            rolls_back
        }))?;
        Ok(connection)
    }

    fn lock(&self, _: &Path) -> io::Result<Option<Lock>> {
        Ok(Some(Box::new(())))
    }

    fn space(&self, _: &Path) -> io::Result<Space> {
        Ok(Space { free: u64::MAX, total: u64::MAX })
    }

    fn mount_point(&self, _: &Path) -> io::Result<PathBuf> {
        Ok("/".into())
    }

    fn file_id(&self, _: &Path) -> io::Result<Option<FileId>> {
        Ok(Some((0, 0)))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn StoreFile>> {
        let mut state = self.change(ODDS)?;
        state.check_free(path)?;
        state.files.push(File { name: Some(path.into()), ..File::default() });
        state.has_just_published = false;
        Ok(Box::new(Open(self.clone(), state.files.len() - 1)))
    }

    fn open(&self, path: &Path, _: bool) -> io::Result<Box<dyn StoreFile>> {
        Ok(Box::new(Open(self.clone(), self.read()?.find(path)?)))
    }

    fn size(&self, path: &Path) -> io::Result<Option<u64>> {
        let state = self.read()?;
        let is_other = state.folders.contains(path) || path.ends_with("store.db");
        Ok(state
            .find(path)
            .ok()
            .map(|index| state.files[index].bytes.len() as u64)
            .or(is_other.then_some(1)))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut state = self.change(ODDS)?;
        state.find(path).map(|index| state.files[index].name = None)
    }

    fn list(
        &self,
        folder: &Path,
        visit: &mut dyn FnMut(&OsStr) -> io::Result<()>,
    ) -> io::Result<()> {
        let names: Vec<_> =
            self.read()?.files.iter().filter_map(|file| file.name.clone()).collect();
        let mut inside = names.iter().filter(|name| name.parent() == Some(folder));
        inside.try_for_each(|name| visit(name.file_name().unwrap()))
    }

    fn make_folder(&self, folder: &Path, _: bool) -> io::Result<()> {
        self.read().map(|mut state| _ = state.folders.insert(folder.into()))
    }

    fn make_folders_in(&self, root: &Path, relative: &Path) -> io::Result<()> {
        self.make_folder(&root.join(relative), false)
    }

    fn rename_into(&self, from: &Path, root: &Path, relative: &Path) -> io::Result<()> {
        let (mut state, to) = (self.change(ODDS)?, root.join(relative));
        let index = state.check_free(&to).and(state.find(from))?;
        state.has_just_published = is_message(&to);
        state.published.retain(|&other| other != index);
        state.published.extend(is_message(&to).then_some(index));
        state.files[index].name = Some(to);
        Ok(())
    }

    fn sync_folder(&self, folder: &Path) -> io::Result<()> {
        let mut state = self.change(ODDS)?;
        let kind = match (folder.starts_with(INBOX), state.has_just_published) {
            (true, true) => SyncOf::FinalName,
            (true, false) => SyncOf::StagedName,
            (false, _) => SyncOf::BodyName,
        };
        for file in state.files.iter_mut().filter(|_| self.disk.omitted != Some(kind)) {
            if file.name.as_ref().or(file.synced_name.as_ref()).and_then(|name| name.parent())
                == Some(folder)
            {
                file.synced_name = file.name.clone();
            }
        }
        Ok(())
    }
}

struct Open(Mount, usize);

impl StoreFile for Open {
    fn read_from(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        io::Read::read(
            &mut self.0.read()?.files[self.1].bytes.get(offset as usize..).unwrap_or_default(),
            buffer,
        )
    }

    fn write_from(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let file = &mut self.0.change(ODDS)?.files[self.1];
        file.bytes.truncate(offset as usize);
        file.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.write_from(size, b"")
    }

    /// One byte stands for the space.
    fn allocate(&self, _: u64) -> io::Result<()> {
        self.write_from(0, &[0])
    }

    fn start_writeback(&self) {}

    fn sync(&self) -> io::Result<()> {
        let file = &mut self.0.change(ODDS)?.files[self.1];
        let is_in_inbox = file.name.as_ref().is_some_and(|name| name.starts_with(INBOX));
        if self.0.disk.omitted
            != Some(if is_in_inbox { SyncOf::StagedFile } else { SyncOf::LargeBody })
        {
            file.synced_bytes = file.bytes.clone();
        }
        Ok(())
    }
}
