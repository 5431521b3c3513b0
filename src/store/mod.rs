//! A node's record of ids, and its queue, on disk.
//!
//! A store is a folder. `store.db` is an SQLite database, `bodies` has the large bodies of queued
//! messages, and `parts` those that are still arriving or were cut short. One process owns it, by
//! a lock on the file `lock`. `commits` counts the commits, `reserve` keeps room for a full disk, and
//! `pushes` numbers the pushes.
//!
//! All its state is in those, so its memory does not grow with them.

mod check;
mod chores;
mod clock;
mod content;
mod correspondents;
mod damage;
mod database;
mod disk;
mod envelopes;
mod error;
mod file_system;
mod folder;
mod format;
mod forwarding;
mod ids;
mod lapses;
mod naming;
mod open;
mod operator;
mod os_file;
mod pages;
mod parts;
mod publishing;
mod queue;
mod receipts;
mod record;
mod reports;
mod reserve;
mod salvage;
mod staging;
mod summary;
mod undeliverable;
mod views;
mod watchers;
mod witness;
mod writer;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

pub(crate) use chores::{CheckSchedule, TidySchedule};
pub(crate) use content::{Content, Digest, QueuedBody};
pub(crate) use disk::{Disk, DiskError, DropOnDisk, NOT_ANSWERING};
pub(crate) use envelopes::{SealedBatch, Unsent};
pub(crate) use error::StoreError;
#[cfg(test)]
pub(crate) use file_system::{FileId, Lock, Space};
pub(crate) use file_system::{FileSystem, MOST_OPEN, Os, StoreFile, make_folder, sync_together};
pub(crate) use forwarding::{Batch, Body as StoredBody, Confirmed, Head, Queued};
pub(crate) use ids::{Claim, Key};
pub(crate) use lapses::Attempt;
pub(crate) use naming::{CLAIM, UNFINISHED, create_locked};
pub(crate) use operator::{Entry, Operator, Selection};
pub(crate) use os_file::OsFile;
use parking_lot::Mutex;
pub(crate) use parts::Part;
pub(crate) use queue::{NewMessage, QueueId, QueueKey, State};
use rusqlite::Connection;
pub(crate) use staging::NewFile;
use tokio::sync::{Notify, OnceCell};
pub(crate) use views::ViewId;

use self::{
    clock::Clock,
    database::{Database, Purpose},
    folder::Folder,
    ids::Claims,
    parts::Parts,
    reserve::Reserve,
    watchers::Watchers,
    writer::Condition,
};
use crate::{
    engine::Moment, network::Limits, protocol::Timestamp, telemetry::RateLimitedLog, text::counted,
};

/// An id for a message whose sender gave none. It starts with the time, which keeps the records of
/// one run together on a disk.
pub(crate) fn new_id() -> String {
    uuid::Uuid::now_v7().to_string()
}

/// Differs from an earlier one if what the store holds may have changed since.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Revision {
    changes: u64,
    kept_bytes: u64,
}

/// The open store of one node.
pub(crate) struct Store {
    log: RateLimitedLog,
    folder: Folder,
    clock: Arc<Clock>,
    reserve: Reserve,
    condition: Arc<Mutex<Condition>>,
    pub(crate) disk: Disk,
    database: Database,
    pub(crate) parts: Arc<Parts>,
    claims: Arc<Claims>,
    limits: Mutex<Arc<Limits>>,
    /// Stands for this opening of the store. New bodies have it in their names.
    run: u64,
    /// As they were when it was opened.
    inboxes: Vec<PathBuf>,
    /// Is set once the deliveries of the last run are finished.
    recovered: OnceCell<()>,
    /// Staged files that have their final names. Their rows go with a later commit.
    published: Mutex<Vec<Key>>,
    /// Files in `bodies` whose rows were dropped on the side. They go at the next tidying.
    discarded: Mutex<Vec<String>>,
    pub(crate) watchers: Arc<Watchers>,
    /// What the queue holds has changed.
    pub(crate) changed: Notify,
}

impl Store {
    pub(crate) fn folder(&self) -> &Path {
        &self.folder.path
    }

    /// The machine's clock.
    pub(crate) fn wall_time(&self) -> Timestamp {
        self.folder.files.now()
    }

    /// The clock by which queued messages expire.
    pub(crate) fn now(&self) -> Timestamp {
        self.clock.now().elapsed
    }

    pub(crate) fn revision(&self) -> Revision {
        let changes = self.condition.lock().changes;
        Revision { changes, kept_bytes: self.parts.kept_bytes() }
    }

    /// What is wrong with the store until an operator acts. Anyone may read it, so it has no paths.
    pub(crate) fn alarms(&self) -> Vec<String> {
        let condition = self.condition.lock();
        let mut alarms = Vec::new();
        if let Some(obstacle) = &condition.obstacle {
            let verbs = if condition.is_open { "takes" } else { "takes and sends" };
            alarms.push(format!("its store {verbs} no messages: {obstacle}"));
        } else if condition.is_nearly_full {
            alarms.push("its store's disk is full".into());
        }
        if !condition.damages.is_empty() {
            alarms.push("its store was damaged, and `outernet queue` says what is lost".into());
        }
        if condition.damaged_messages > 0 {
            let messages = counted(condition.damaged_messages as usize, "damaged message");
            alarms.push(format!("its store has {messages}, which `outernet queue` lists"));
        }
        alarms
    }

    fn limits(&self) -> Arc<Limits> {
        self.limits.lock().clone()
    }

    pub(crate) fn set_limits(&self, limits: Arc<Limits>) {
        self.parts.set_limit(limits.queue);
        *self.limits.lock() = limits;
        self.condition.lock().changes += 1;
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
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        self.database.transact(Purpose::Upkeep, self.limits().stall_timeout, work).await
    }

    /// [`Self::transact`], for work that needs the time.
    async fn transact_at<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection, Moment) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let clock = self.clock.clone();
        self.transact(move |db| work(db, clock.now())).await
    }

    /// [`Self::transact_at`], for work on whose strength a sender will let go of a message.
    async fn promise<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection, Moment) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let clock = self.clock.clone();
        let work = move |db: &Connection| work(db, clock.now());
        self.database.transact(Purpose::Promise, self.limits().stall_timeout, work).await
    }
}
