//! A store's folder, and the names in it.

use std::{io, path::PathBuf, sync::Arc};

use super::{error::StoreError, file_system::FileSystem};
use crate::protocol::Name;

pub(super) const DATABASE: &str = "store.db";
pub(super) const LOG: &str = "store.db-wal";
pub(super) const LOG_INDEX: &str = "store.db-shm";
pub(super) const BODIES: &str = "bodies";
pub(super) const PARTS: &str = "parts";
pub(super) const LOCK: &str = "lock";

#[derive(Clone)]
pub(super) struct Folder {
    pub(super) files: Arc<dyn FileSystem>,
    pub(super) path: PathBuf,
    /// The node that the store belongs to.
    pub(super) node: Name,
}

impl Folder {
    pub(super) fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// 0 for a file that is missing.
    pub(super) fn size(&self, name: &str) -> io::Result<u64> {
        Ok(self.files.size(&self.join(name))?.unwrap_or(0))
    }

    pub(super) fn has(&self, name: &str) -> io::Result<bool> {
        Ok(self.files.size(&self.join(name))?.is_some())
    }

    /// A file that is missing is no error.
    pub(super) fn remove(&self, name: &str) -> io::Result<()> {
        match self.files.remove(&self.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    pub(super) fn free_space(&self) -> io::Result<u64> {
        Ok(self.files.space(&self.path)?.free)
    }

    /// The error for an operator, who needs the path.
    pub(super) fn unusable(&self, error: &StoreError) -> io::Error {
        let advice = match error {
            StoreError::Damaged(_) => "; its node salvages what is sound when it runs",
            StoreError::BeyondSalvage(_) => {
                "; restore the folder, or move it aside to start an empty store"
            }
            StoreError::Deleted(_) => "; `outernet status` shows what the node has yet to send",
            StoreError::Locked | StoreError::OtherNode(_) => {
                "; each node needs a folder of its own"
            }
            _ => "",
        };
        io::Error::other(format!("cannot use the store {}: {error}{advice}", self.path.display()))
    }
}
