//! A real file, which goes to the disk while it grows, so that its last sync has little left to do.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    thread::{self, JoinHandle},
};

use parking_lot::Mutex;
use rustix::{
    fs::{FallocateFlags, fallocate},
    io::Errno,
};

use super::file_system::StoreFile;

/// The growth after which writeback is started again.
const WRITEBACK_STEP: u64 = 8 << 20;

/// The growth after which the next early sync is due.
const SYNC_STEP: u64 = 32 << 20;

pub(crate) struct OsFile {
    file: File,
    early: Option<Mutex<EarlySync>>,
}

/// At most one at a time, on a thread of its own so that writing goes on.
#[derive(Default)]
struct EarlySync {
    thread: Option<JoinHandle<io::Result<()>>>,
    /// The file's size when the last one began.
    size: u64,
}

impl OsFile {
    pub(super) fn new(file: File) -> Self {
        Self { file, early: None }
    }

    /// Also syncs the file now and then. Writeback ends at the disk's cache, and on a virtual
    /// machine that can hold the whole file.
    ///
    /// The kernel tells of a failed sync only once. So this is not for a file that may be opened
    /// again and trusted, as a part is when its sender resumes after a kill.
    pub(crate) fn with_early_sync(file: File) -> Self {
        Self { file, early: Some(Mutex::default()) }
    }
}

impl EarlySync {
    /// Starts a sync if one is due. The error is that of the one before.
    fn note_size(&mut self, file: &File, size: u64) -> io::Result<()> {
        if size >= self.size + SYNC_STEP && self.thread.as_ref().is_none_or(JoinHandle::is_finished)
        {
            self.wait()?;
            let start = |file: File| thread::Builder::new().spawn(move || file.sync_data());
            // Without a descriptor or a thread, the last sync just has more to do.
            (self.thread, self.size) = (file.try_clone().and_then(start).ok(), size);
        }
        Ok(())
    }

    fn wait(&mut self) -> io::Result<()> {
        let unknown = |_| Err(io::Error::other("a sync did not end"));
        self.thread.take().map_or(Ok(()), |thread| thread.join().unwrap_or_else(unknown))
    }
}

impl StoreFile for OsFile {
    fn read_from(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(buffer, offset)
    }

    fn write_from(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)?;
        let size = offset + bytes.len() as u64;
        if size / WRITEBACK_STEP != offset / WRITEBACK_STEP {
            self.start_writeback();
        }
        self.early.iter().try_for_each(|early| early.lock().note_size(&self.file, size))
    }

    fn write_to_cache(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.file.set_len(size)
    }

    fn allocate(&self, size: u64) -> io::Result<()> {
        match fallocate(&self.file, FallocateFlags::empty(), 0, size) {
            // Some file systems cannot. There the size alone says that the store has done its part.
            Err(Errno::OPNOTSUPP) if self.file.metadata()?.len() < size => self.file.set_len(size),
            Err(Errno::OPNOTSUPP) => Ok(()),
            allocated => Ok(allocated?),
        }
    }

    fn start_writeback(&self) {
        // Linux starts writing dirty pages for this advice, and drops only the clean ones.
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fadvise(&self.file, 0, None, rustix::fs::Advice::DontNeed);
    }

    fn sync(&self) -> io::Result<()> {
        self.early.iter().try_for_each(|early| early.lock().wait())?;
        self.file.sync_all()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::file_system::{FileSystem, Os};

    const CANNOT_BE_SYNCED: &str = "/dev/null";

    #[test]
    fn a_failed_early_sync_is_not_lost() {
        let file = File::options().write(true).open(CANNOT_BE_SYNCED).unwrap();
        let file = OsFile::with_early_sync(file);
        let wait = || file.early.as_ref().unwrap().lock().wait();
        file.write_from(SYNC_STEP - 2, b"x").unwrap();
        assert!(wait().is_ok());
        file.write_from(SYNC_STEP - 1, b"x").unwrap();
        assert!(file.write_from(2 * SYNC_STEP, b"x").and_then(|()| wait()).is_err());
    }

    #[test]
    fn a_store_leaves_every_failure_for_the_last_sync_to_find() {
        let file = Os.open(CANNOT_BE_SYNCED.as_ref(), true).unwrap();
        for steps in 1..=100_000 {
            file.write_from(steps * SYNC_STEP, b"x").unwrap();
        }
        assert!(file.sync().is_err());
    }
}
