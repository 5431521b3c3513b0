//! Syncs a large file while it is still being written.
//!
//! Writeback takes the bytes only as far as the disk's cache. On a virtual machine that can hold the
//! whole file, and the last sync would then take a fifth of the transfer's time.

use std::{
    fs::File,
    io,
    thread::{self, JoinHandle},
};

/// The growth after which the next sync is due.
const STEP: u64 = 32 << 20;

/// At most one sync of one file, on a thread of its own so that writing goes on.
#[derive(Default)]
pub(super) struct EarlySync {
    thread: Option<JoinHandle<io::Result<()>>>,
    /// The file's size when the last one began.
    size: u64,
}

impl EarlySync {
    /// Starts a sync if one is due. The error is that of the one before.
    pub(super) fn note_size(&mut self, file: &File, size: u64) -> io::Result<()> {
        if size >= self.size + STEP && self.thread.as_ref().is_none_or(JoinHandle::is_finished) {
            self.wait()?;
            let start = |file: File| thread::Builder::new().spawn(move || file.sync_data());
            // Without a descriptor or a thread, the last sync just has more to do.
            (self.thread, self.size) = (file.try_clone().and_then(start).ok(), size);
        }
        Ok(())
    }

    /// This must come before the last sync, because the kernel tells each failure only once.
    pub(super) fn wait(&mut self) -> io::Result<()> {
        let unknown = |_| Err(io::Error::other("a sync did not end"));
        self.thread.take().map_or(Ok(()), |thread| thread.join().unwrap_or_else(unknown))
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;

    use super::*;

    #[test]
    fn a_failure_is_not_lost() {
        let cannot_be_synced = File::from(OwnedFd::from(io::pipe().unwrap().1));
        let mut early = EarlySync::default();
        early.note_size(&cannot_be_synced, STEP - 1).unwrap();
        assert!(early.wait().is_ok());
        early.note_size(&cannot_be_synced, STEP).unwrap();
        assert!(early.note_size(&cannot_be_synced, 2 * STEP).and_then(|()| early.wait()).is_err());
    }
}
