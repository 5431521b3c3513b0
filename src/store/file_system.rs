//! All that a store asks of the machine, so that a simulation can lose what was not synced.

use std::{
    ffi::OsStr,
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    time::{SystemTime, UNIX_EPOCH},
};

use rusqlite::{Connection, OpenFlags};
use rustix::{
    fs::{AtFlags, CWD, statvfs},
    time::{ClockId, clock_gettime},
};

use super::{
    disk::Disk,
    naming::{claim, descend, rename_into},
    os_file::OsFile,
};
use crate::protocol::Timestamp;

/// Is released when it is dropped.
pub(crate) type Lock = Box<dyn Send + Sync>;

/// Tells a file from another that has taken its name: its device and its inode.
pub(crate) type FileId = (u64, u64);

/// The bytes of a file system.
pub(crate) struct Space {
    pub(crate) free: u64,
    pub(crate) total: u64,
}

/// Every call but the first three may block.
pub(crate) trait FileSystem: Send + Sync {
    /// Where to run the other calls.
    fn disk(&self) -> Disk;
    fn now(&self) -> Timestamp;
    /// Milliseconds on a clock that nobody sets, and that goes on while the machine sleeps.
    fn uptime(&self) -> Timestamp;

    fn connect(&self, path: &Path, flags: OpenFlags) -> rusqlite::Result<Connection>;
    /// `None` if another process has it.
    fn lock(&self, path: &Path) -> io::Result<Option<Lock>>;
    fn space(&self, folder: &Path) -> io::Result<Space>;
    /// Where the volume is mounted that has `folder`, or that would get it if it were made.
    fn mount_point(&self, folder: &Path) -> io::Result<PathBuf>;

    /// Fails if the file exists.
    fn create(&self, path: &Path) -> io::Result<Box<dyn StoreFile>>;
    fn open(&self, path: &Path, for_writing: bool) -> io::Result<Box<dyn StoreFile>>;
    /// `None` if nothing has that name.
    fn size(&self, path: &Path) -> io::Result<Option<u64>>;
    /// `None` if nothing has that name.
    fn file_id(&self, path: &Path) -> io::Result<Option<FileId>>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    fn list(
        &self,
        folder: &Path,
        visit: &mut dyn FnMut(&OsStr) -> io::Result<()>,
    ) -> io::Result<()>;

    /// Makes `folder` and those above it, durably. Only the owner can enter a private one.
    fn make_folder(&self, folder: &Path, is_private: bool) -> io::Result<()>;
    /// Makes the folders of `relative` inside `root`, and follows no link there.
    fn make_folders_in(&self, root: &Path, relative: &Path) -> io::Result<()>;
    /// Moves `from` to `relative` inside `root`. It replaces nothing, and follows no link there.
    fn rename_into(&self, from: &Path, root: &Path, relative: &Path) -> io::Result<()>;
    /// The same in an inbox, which other nodes may share.
    fn publish(&self, from: &Path, inbox: &Path, relative: &Path) -> io::Result<()> {
        self.rename_into(from, inbox, relative)
    }
    fn sync_folder(&self, folder: &Path) -> io::Result<()>;
}

/// An open file.
pub(crate) trait StoreFile: Send + Sync {
    fn read_from(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize>;
    fn write_from(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    /// For a file that is read soon and never synced, and so need not go to the disk yet.
    fn write_to_cache(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_from(offset, bytes)
    }
    fn truncate(&self, size: u64) -> io::Result<()>;
    /// Takes the disk space for `size` bytes, and makes the file that long if it is shorter.
    fn allocate(&self, size: u64) -> io::Result<()>;
    /// Sets the disk to work on what was written, so that a later sync has less to wait for.
    fn start_writeback(&self);
    fn sync(&self) -> io::Result<()>;
}

/// So many files are written before the first of them is synced.
pub(crate) const MOST_OPEN: usize = 64;

/// Syncs each file, and gives its outcome. With all their data on its way first, a journalling file
/// system commits them together.
pub(crate) fn sync_together<'a>(
    files: impl Iterator<Item = &'a dyn StoreFile> + Clone,
) -> Vec<io::Result<()>> {
    if files.clone().nth(1).is_some() {
        files.clone().for_each(StoreFile::start_writeback);
    }
    files.map(StoreFile::sync).collect()
}

/// The real file system and clock.
pub(crate) struct Os;

impl FileSystem for Os {
    fn disk(&self) -> Disk {
        Disk::new()
    }

    fn now(&self) -> Timestamp {
        SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .map_or(0, |since| since.as_millis() as Timestamp)
    }

    fn uptime(&self) -> Timestamp {
        #[cfg(target_os = "linux")]
        let time = clock_gettime(ClockId::Boottime);
        #[cfg(not(target_os = "linux"))]
        let time = clock_gettime(ClockId::Monotonic);
        time.tv_sec * 1000 + time.tv_nsec / 1_000_000
    }

    fn connect(&self, path: &Path, flags: OpenFlags) -> rusqlite::Result<Connection> {
        Connection::open_with_flags(path, flags - OpenFlags::SQLITE_OPEN_URI)
    }

    fn lock(&self, path: &Path) -> io::Result<Option<Lock>> {
        let file = File::options().create(true).append(true).open(path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Box::new(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    fn space(&self, folder: &Path) -> io::Result<Space> {
        let details = statvfs(folder)?;
        // Some file systems do not count their blocks.
        if details.f_blocks == 0 {
            return Ok(Space { free: u64::MAX, total: u64::MAX });
        }
        Ok(Space {
            free: details.f_bavail.saturating_mul(details.f_frsize),
            total: details.f_blocks.saturating_mul(details.f_frsize),
        })
    }

    fn mount_point(&self, folder: &Path) -> io::Result<PathBuf> {
        let existing = folder.ancestors().find(|folder| folder.exists());
        let mut folder = fs::canonicalize(existing.unwrap_or(Path::new(".")))?;
        let mount = mount_of(&folder)?;
        while let Some(parent) = folder.parent()
            && mount_of(parent)? == mount
        {
            folder.pop();
        }
        Ok(folder)
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn StoreFile>> {
        Ok(Box::new(OsFile::new(File::create_new(path)?)))
    }

    fn open(&self, path: &Path, for_writing: bool) -> io::Result<Box<dyn StoreFile>> {
        Ok(Box::new(OsFile::new(File::options().read(true).write(for_writing).open(path)?)))
    }

    fn size(&self, path: &Path) -> io::Result<Option<u64>> {
        match fs::symlink_metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            details => Ok(Some(details?.len())),
        }
    }

    fn file_id(&self, path: &Path) -> io::Result<Option<FileId>> {
        match fs::metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            details => details.map(|details| Some((details.dev(), details.ino()))),
        }
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn list(
        &self,
        folder: &Path,
        visit: &mut dyn FnMut(&OsStr) -> io::Result<()>,
    ) -> io::Result<()> {
        fs::read_dir(folder)?.try_for_each(|entry| visit(&entry?.file_name()))
    }

    fn make_folder(&self, folder: &Path, is_private: bool) -> io::Result<()> {
        make_folder(folder, if is_private { 0o700 } else { 0o777 })
    }

    fn make_folders_in(&self, root: &Path, relative: &Path) -> io::Result<()> {
        descend(root, relative).map(drop)
    }

    fn rename_into(&self, from: &Path, root: &Path, relative: &Path) -> io::Result<()> {
        static ALONE: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        rename_into(from, root, relative, || Ok(ALONE.lock()))
    }

    fn publish(&self, from: &Path, inbox: &Path, relative: &Path) -> io::Result<()> {
        rename_into(from, inbox, relative, || claim(inbox, relative))
    }

    fn sync_folder(&self, folder: &Path) -> io::Result<()> {
        File::open(folder)?.sync_all()
    }
}

/// Makes `folder` with `mode`, and those above it as usual.
pub(crate) fn make_folder(folder: &Path, mode: u32) -> io::Result<()> {
    let missing = folder.ancestors().take_while(|folder| !folder.exists()).count();
    folder.parent().filter(|_| missing > 1).map_or(Ok(()), fs::create_dir_all)?;
    DirBuilder::new().recursive(true).mode(mode).create(folder)?;
    // A synced file is no use in a folder that a crash can take away.
    folder.ancestors().skip(1).take(missing).try_for_each(|parent| Os.sync_folder(parent))
}

/// Differs between two folders if a file cannot be renamed from one into the other.
fn mount_of(folder: &Path) -> io::Result<(u64, u64)> {
    let device = fs::metadata(folder)?.dev();
    // A bind mount has the device of its source.
    #[cfg(target_os = "linux")]
    if let Ok(details) =
        rustix::fs::statx(CWD, folder, AtFlags::empty(), rustix::fs::StatxFlags::MNT_ID)
    {
        return Ok((device, details.stx_mnt_id));
    }
    Ok((device, 0))
}
