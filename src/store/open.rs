//! Opening a store: its lock, its format, and what a crash has left unfinished.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, OnceCell},
    time::sleep,
};

use super::{
    Store,
    clock::Clock,
    database::Database,
    error::StoreError,
    file_system::{FileSystem, Lock},
    folder::{Folder, LOCK, PARTS},
    parts::Parts,
    reserve::Reserve,
    writer::{Condition, Writer},
};
use crate::{network::Limits, protocol::Name, telemetry::RateLimitedLog};

/// How long each step of opening may take.
const OPENING: Duration = Duration::from_secs(60);

impl Store {
    /// Makes the store if there is none. The error names its folder.
    pub(crate) async fn open(
        files: Arc<dyn FileSystem>,
        path: PathBuf,
        node: Name,
        limits: Arc<Limits>,
        inboxes: Vec<PathBuf>,
    ) -> io::Result<Arc<Self>> {
        let folder = Folder { files, path, node };
        let opening = async {
            let store = Arc::new(Self::start(folder.clone(), limits, inboxes).await?);
            match store.resume().await {
                Err(error) if !error.lets_node_start() => Err(error),
                _ => Ok(store),
            }
        };
        opening.await.map_err(|error| folder.unusable(&error))
    }

    async fn start(
        folder: Folder,
        limits: Arc<Limits>,
        inboxes: Vec<PathBuf>,
    ) -> Result<Self, StoreError> {
        let lock = lock(&folder).await?;
        let disk = folder.files.disk();
        let clock = Arc::new(Clock::new(folder.files.clone()));
        let condition = Arc::<Mutex<Condition>>::default();
        let shared = (folder.clone(), clock.clone(), condition.clone());
        let open = move || -> Result<_, StoreError> {
            let (folder, clock, condition) = shared;
            let reserve = Reserve::new(folder.clone());
            let writer =
                Writer::new(folder.clone(), lock, reserve.clone(), clock.clone(), condition)?;
            let parts = Parts::open(folder.files.clone(), folder.join(PARTS), clock)?;
            Ok((reserve, writer, parts))
        };
        let (reserve, writer, parts) = disk.run(OPENING, move || Ok(open())).await??;
        parts.set_limit(limits.queue);
        Ok(Self {
            database: Database::start(writer, folder.files.disk()),
            log: RateLimitedLog::new(folder.node.clone(), None),
            folder,
            clock,
            reserve,
            condition,
            disk,
            parts: Arc::new(parts),
            claims: Arc::default(),
            limits: Mutex::new(limits),
            run: fastrand::u64(..),
            inboxes,
            recovered: OnceCell::new(),
            published: Mutex::default(),
            discarded: Mutex::default(),
            watchers: Arc::default(),
            changed: Notify::new(),
        })
    }

    /// A database that needs a migration or a salvage does not keep its node waiting.
    async fn resume(self: &Arc<Self>) -> Result<(), StoreError> {
        if self.condition.lock().is_open {
            self.recover().await?;
            self.summary().await?;
        }
        Ok(())
    }
}

/// A node that has just been stopped may take a moment to let go.
async fn lock(folder: &Folder) -> Result<Lock, StoreError> {
    const TRIES: u32 = 40;
    for _ in 0..TRIES {
        let own = folder.clone();
        let locking = move || {
            own.files.make_folder(&own.path, true)?;
            own.files.lock(&own.join(LOCK))
        };
        match folder.files.disk().run(OPENING, locking).await? {
            Some(lock) => return Ok(lock),
            None => sleep(Duration::from_millis(50)).await,
        }
    }
    Err(StoreError::Locked)
}
