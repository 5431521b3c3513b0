//! Large bodies while they arrive, and after they were cut short.
//!
//! A part is never synced. Whatever a crash does to it shows in the hash of the whole message.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::OsStr,
    io::{self, ErrorKind, Write},
    mem,
    path::{Path, PathBuf},
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use blake3::Hasher;
use parking_lot::Mutex;

use super::{
    clock::Clock,
    content::{Content, Digest, read_in_pieces},
    file_system::{FileSystem, StoreFile},
    ids::Key,
};
use crate::protocol::Timestamp;

const MOST_KEPT: usize = 1024;

/// The folder `parts`. Whatever touches a file there blocks.
pub(crate) struct Parts {
    files: Arc<dyn FileSystem>,
    folder: PathBuf,
    clock: Arc<Clock>,
    kept: Mutex<BTreeMap<Key, Kept>>,
    /// The newest writer for each key. Its connection may be dead, and not yet known to be.
    arriving: Mutex<HashMap<Key, Weak<Slot>>>,
    limit: AtomicU64,
    /// What the queue's messages take of `limit`. They come first.
    queued: AtomicU64,
}

struct Kept {
    path: PathBuf,
    size: u64,
    since: Timestamp,
}

/// Empty once the file has been taken over by a sender who resumes.
type Slot = Mutex<Option<PartFile>>;

/// An open file in `parts`. Dropping it keeps it for a resume, or else removes it.
pub(crate) struct PartFile {
    parts: Arc<Parts>,
    /// `None` for a part that nobody could ask for.
    key: Option<Key>,
    /// Empty once the file has moved.
    path: PathBuf,
    file: Box<dyn StoreFile>,
    size: u64,
    since: Timestamp,
}

/// A body that is being written to `parts`.
pub(crate) struct Part {
    parts: Arc<Parts>,
    key: Option<Key>,
    slot: Arc<Slot>,
    hasher: Box<Hasher>,
    /// It will be read and removed as soon as it is whole, so no sync is coming.
    pub(crate) is_transient: bool,
}

impl Parts {
    pub(super) fn open(
        files: Arc<dyn FileSystem>,
        folder: PathBuf,
        clock: Arc<Clock>,
    ) -> io::Result<Self> {
        files.make_folder(&folder, false)?;
        let (kept, arriving, queued) = Default::default();
        let parts = Self { files, folder, clock, kept, arriving, limit: u64::MAX.into(), queued };
        parts.files.list(&parts.folder, &mut |name| {
            let path = parts.folder.join(name);
            match (parse_name(name), parts.files.size(&path)?) {
                (Some((key, since)), Some(size)) => parts.keep(key, Kept { path, size, since }),
                _ => _ = parts.files.remove(&path),
            }
            Ok(())
        })?;
        Ok(parts)
    }

    pub(super) fn set_limit(&self, limit: u64) {
        self.limit.store(limit, Relaxed);
    }

    pub(super) fn set_queued(&self, bytes: u64) {
        self.queued.store(bytes, Relaxed);
    }

    /// What the queue's messages have left of its limit.
    pub(crate) fn room(&self) -> u64 {
        self.limit.load(Relaxed).saturating_sub(self.queued.load(Relaxed))
    }

    pub(super) fn kept_bytes(&self) -> u64 {
        self.kept.lock().values().map(|kept| kept.size).sum()
    }

    pub(crate) fn create(self: &Arc<Self>, key: Option<Key>) -> io::Result<Part> {
        let (since, name) =
            (self.clock.now().running, key.map_or("none".into(), |key| key.to_string()));
        let path = self.folder.join(format!("{name}-{since}-{:016x}", fastrand::u64(..)));
        let file = self.files.create(&path)?;
        let file = PartFile { parts: self.clone(), key, path, file, size: 0, since };
        Ok(self.writer(file, Hasher::new()))
    }

    /// How far a writer has come, if one is at work.
    pub(crate) fn progress(&self, key: Key) -> Option<u64> {
        let slot = self.arriving.lock().get(&key)?.upgrade()?;
        slot.lock().as_ref().map(|file| file.size)
    }

    /// How many bytes a sender may leave out. A writer that is still at work is stopped.
    pub(crate) fn length(&self, key: Key) -> u64 {
        let slot = self.arriving.lock().remove(&key).and_then(|slot| slot.upgrade());
        slot.inspect(|slot| *slot.lock() = None);
        self.kept.lock().get(&key).map_or(0, |kept| kept.size)
    }

    pub(crate) fn resume(self: &Arc<Self>, key: Key, offset: u64) -> io::Result<Part> {
        let kept = (self.length(key) >= offset).then(|| self.kept.lock().remove(&key)).flatten();
        let Some(Kept { path, since, .. }) = kept else {
            return Err(io::Error::other(format!(
                "there is no part of {offset} bytes to go on from"
            )));
        };
        let (file, mut hasher) = (self.files.open(&path, true)?, Hasher::new());
        let mut file = PartFile { parts: self.clone(), key: None, path, file, size: offset, since };
        file.file.truncate(offset)?;
        read_in_pieces(&*file.file, |piece| hasher.write_all(piece))?;
        file.key = Some(key);
        Ok(self.writer(file, hasher))
    }

    fn writer(self: &Arc<Self>, file: PartFile, hasher: Hasher) -> Part {
        let (key, slot) = (file.key, Arc::new(Mutex::new(Some(file))));
        self.arriving.lock().extend(key.map(|key| (key, Arc::downgrade(&slot))));
        Part { parts: self.clone(), key, slot, hasher: Box::new(hasher), is_transient: false }
    }

    /// Of two parts for one key, the longer stays.
    fn keep(&self, key: Key, new: Kept) {
        let mut kept = self.kept.lock();
        let is_worth_it =
            new.size <= self.room() && kept.get(&key).is_none_or(|old| old.size < new.size);
        let shorter = if is_worth_it { kept.insert(key, new) } else { Some(new) };
        drop(kept);
        shorter.inspect(|shorter| _ = self.files.remove(&shorter.path));
        self.trim(Timestamp::MIN);
    }

    /// Removes the part of a message that is now whole.
    pub(crate) fn forget(&self, key: Key) {
        let kept = self.kept.lock().remove(&key);
        kept.inspect(|kept| _ = self.files.remove(&kept.path));
    }

    /// Stops counting the parts that an operator has removed.
    pub(super) fn forget_missing(&self) {
        let paths: Vec<_> = self.kept.lock().values().map(|kept| kept.path.clone()).collect();
        for path in paths.iter().filter(|path| matches!(self.files.size(path), Ok(None))) {
            self.kept.lock().retain(|_, kept| kept.path != *path);
        }
    }

    /// Removes the parts that began `before`, and the oldest of the rest until they fit.
    pub(super) fn trim(&self, before: Timestamp) {
        loop {
            let is_over = self.kept_bytes() > self.room();
            let kept = self.kept.lock();
            let oldest = kept.iter().map(|(key, part)| (part.since, *key)).min();
            let is_over = is_over || kept.len() > MOST_KEPT;
            drop(kept);
            match oldest {
                Some((since, key)) if is_over || since < before => self.forget(key),
                _ => return,
            }
        }
    }
}

/// The key and the start of a part that can be resumed.
pub(super) fn parse_name(name: &OsStr) -> Option<(Key, Timestamp)> {
    let mut words = name.to_str()?.split('-');
    Some((Key::parse(words.next()?)?, words.next()?.parse().ok()?))
}

fn taken_over() -> io::Error {
    io::Error::other("another session has resumed this message")
}

impl Part {
    pub(crate) fn finish(self) -> io::Result<(Content, Digest)> {
        let file = self.slot.lock().take().ok_or_else(taken_over)?;
        let digest = Digest { size: self.hasher.count(), hash: self.hasher.finalize() };
        self.key.inspect(|&key| self.parts.forget(key));
        Ok((Content::File(file), digest))
    }
}

impl Write for Part {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut slot = self.slot.lock();
        let part = slot.as_mut().ok_or_else(taken_over)?;
        // A part must not keep a disk full.
        let write =
            if self.is_transient { StoreFile::write_to_cache } else { StoreFile::write_from };
        write(&*part.file, part.size, bytes).inspect_err(|_| part.key = None)?;
        part.size += bytes.len() as u64;
        self.hasher.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        // The part is kept before its writer is seen to have gone.
        *self.slot.lock() = None;
        let (mut arriving, own) = (self.parts.arriving.lock(), Arc::downgrade(&self.slot));
        if let Some(key) =
            self.key.filter(|key| arriving.get(key).is_some_and(|slot| slot.ptr_eq(&own)))
        {
            arriving.remove(&key);
        }
    }
}

impl PartFile {
    pub(super) fn file(&self) -> &dyn StoreFile {
        &*self.file
    }

    /// It is of no use for a resume.
    pub(super) fn discard(&mut self) {
        self.key = None;
    }

    /// Syncs it, and gives it `name` in `folder`. On another file system, that takes a copy.
    pub(super) fn move_to(&mut self, folder: &Path, name: &str) -> io::Result<()> {
        let files = &self.parts.files;
        self.file.sync().inspect_err(|_| self.key = None)?;
        match files.rename_into(&self.path, folder, Path::new(name)) {
            Ok(()) => self.path.clear(),
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                let (path, mut size) = (folder.join(name), 0);
                let copy = files.create(&path)?;
                let copied = read_in_pieces(&*self.file, |piece| {
                    copy.write_from(size, piece).map(|()| size += piece.len() as u64)
                });
                copied.and_then(|()| copy.sync()).inspect_err(|_| _ = files.remove(&path))?;
                self.discard();
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

impl Drop for PartFile {
    fn drop(&mut self) {
        let (path, size, since) = (mem::take(&mut self.path), self.size, self.since);
        match self.key {
            _ if path.as_os_str().is_empty() => {}
            Some(key) if size > 0 => self.parts.keep(key, Kept { path, size, since }),
            _ => _ = self.parts.files.remove(&path),
        }
    }
}
