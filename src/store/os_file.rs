//! A real file, which is synced now and then while it grows.
//!
//! The last sync of a large file would otherwise take a fifth of a transfer's time. Writeback is not
//! enough, since it ends at the disk's cache, and on a virtual machine that can hold the whole file.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    thread::{self, JoinHandle},
};

use parking_lot::Mutex;

use super::file_system::StoreFile;

/// The growth after which the next early sync is due.
const STEP: u64 = 8 << 20;

pub(crate) struct OsFile {
    file: File,
    early: Mutex<EarlySync>,
}

/// At most one at a time, on a thread of its own so that writing goes on.
#[derive(Default)]
struct EarlySync {
    thread: Option<JoinHandle<io::Result<()>>>,
    /// The file's size when the last one began.
    size: u64,
}

impl From<File> for OsFile {
    fn from(file: File) -> Self {
        Self { file, early: Mutex::default() }
    }
}

impl EarlySync {
    /// Starts a sync if one is due. The error is that of the one before.
    fn note_size(&mut self, file: &File, size: u64) -> io::Result<()> {
        if size >= self.size + STEP && self.thread.as_ref().is_none_or(JoinHandle::is_finished) {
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
        self.early.lock().note_size(&self.file, offset + bytes.len() as u64)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.file.set_len(size)
    }

    fn start_writeback(&self) {
        // Linux starts writing dirty pages for this advice, and drops only the clean ones.
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fadvise(&self.file, 0, None, rustix::fs::Advice::DontNeed);
    }

    fn wait_for_early_sync(&self) -> io::Result<()> {
        self.early.lock().wait()
    }

    fn sync(&self) -> io::Result<()> {
        self.wait_for_early_sync()?;
        self.file.sync_all()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_early_sync_is_not_lost() {
        let cannot_be_synced = File::options().write(true).open("/dev/null").unwrap();
        let file = OsFile::from(cannot_be_synced);
        file.write_from(STEP - 2, b"x").unwrap();
        assert!(file.wait_for_early_sync().is_ok());
        file.write_from(STEP - 1, b"x").unwrap();
        assert!(file.write_from(2 * STEP, b"x").and_then(|()| file.wait_for_early_sync()).is_err());
    }
}
