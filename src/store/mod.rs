//! A node's record of ids, and its queue, on disk.
//!
//! A store is a folder. `store.db` is an SQLite database, `bodies` has the large bodies of queued
//! messages, and `parts` those that are still arriving or were cut short. One process owns it, by
//! a lock on the file `lock`. All its state is in those, so its memory does not grow with them.

mod content;
mod database;
mod disk;
mod error;
mod file_system;
mod forwarding;
mod ids;
mod open;
mod operator;
mod os_file;
mod parts;
mod queue;
mod staging;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

pub(crate) use content::{Content, Digest, QueuedBody};
pub(crate) use disk::{Disk, DiskError, DropOnDisk, NOT_ANSWERING};
pub(crate) use error::StoreError;
#[cfg(test)]
pub(crate) use file_system::Lock;
pub(crate) use file_system::{FileSystem, MOST_OPEN, Os, StoreFile, make_folder, sync_together};
pub(crate) use forwarding::{Body as StoredBody, Head, Queued};
pub(crate) use ids::Key;
pub(crate) use operator::{Entry, Operator, Selection};
pub(crate) use os_file::OsFile;
use parking_lot::Mutex;
pub(crate) use parts::Part;
pub(crate) use queue::{NewMessage, QueueId, QueueKey, State};
pub(crate) use staging::NewFile;
use tokio::sync::Notify;

use self::{database::Database, ids::Claims, parts::Parts};
use crate::{
    network::Limits,
    protocol::{Name, Timestamp},
    telemetry::RateLimitedLog,
};

/// An id for a message whose sender gave none.
pub(crate) fn new_id() -> String {
    uuid::Uuid::new_v4().to_string()
}

/// The open store of one node.
pub(crate) struct Store {
    node: Name,
    log: RateLimitedLog,
    folder: PathBuf,
    files: Arc<dyn FileSystem>,
    pub(crate) disk: Disk,
    database: Database,
    pub(crate) parts: Arc<Parts>,
    claims: Arc<Claims>,
    limits: Mutex<Arc<Limits>>,
    /// How often the store has been opened. New bodies have it in their names.
    start: i64,
    /// Staged files that have their final names. Their rows go with a later commit.
    published: Mutex<Vec<Key>>,
    /// What the queue holds has changed.
    pub(crate) changed: Notify,
}

impl Store {
    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn now(&self) -> Timestamp {
        self.files.now()
    }

    fn limits(&self) -> Arc<Limits> {
        self.limits.lock().clone()
    }

    pub(crate) fn set_limits(&self, limits: Arc<Limits>) {
        self.parts.set_limit(limits.queue);
        *self.limits.lock() = limits;
    }

    /// Runs `work` off the runtime's threads.
    async fn on_disk<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> std::io::Result<T> + Send + 'static,
    ) -> Result<T, DiskError> {
        let store = self.clone();
        self.disk.run(self.limits().stall_timeout, move || work(&store)).await
    }

    /// Runs `work` in a transaction, and returns once that is on disk.
    async fn transact<T: Send + 'static>(
        &self,
        work: impl FnOnce(&rusqlite::Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        self.database.transact(self.limits().stall_timeout, work).await
    }
}
