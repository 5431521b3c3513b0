//! The task that owns a store's database. All the work that is waiting shares one commit.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use rusqlite::Connection;
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};

use super::{disk::Disk, error::StoreError, file_system::Lock};

const MOST_WAITING: usize = 256;

/// The worker waits for its thread, however long that takes: each caller has a timeout of its own.
const FOR_EVER: Duration = Duration::from_secs(366 * 24 * 3600);

pub(super) struct Database {
    jobs: mpsc::Sender<Box<dyn Job>>,
    empties_log: Arc<AtomicBool>,
}

trait Job: Send {
    fn run(&mut self, connection: &Connection) -> rusqlite::Result<()>;
    fn finish(self: Box<Self>, commit: Result<(), StoreError>);
}

struct Transaction<F, T> {
    work: Option<F>,
    result: Option<T>,
    done: oneshot::Sender<Result<T, StoreError>>,
}

impl<F: FnOnce(&Connection) -> rusqlite::Result<T> + Send, T: Send> Job for Transaction<F, T> {
    fn run(&mut self, connection: &Connection) -> rusqlite::Result<()> {
        self.result = self.work.take().map(|work| work(connection)).transpose()?;
        Ok(())
    }

    fn finish(self: Box<Self>, commit: Result<(), StoreError>) {
        _ = self.done.send(commit.and(self.result.ok_or(StoreError::NotAnswering)));
    }
}

impl Database {
    /// The `lock` is held until the database is closed.
    pub(super) fn start(connection: Connection, lock: Lock, disk: Disk) -> Self {
        let (sender, mut waiting) = mpsc::channel(MOST_WAITING);
        let database = Self { jobs: sender, empties_log: Arc::default() };
        let empties_log = database.empties_log.clone();
        tokio::spawn(async move {
            let (mut open, mut jobs) = (disk.guard((connection, lock)), Vec::new());
            while waiting.recv_many(&mut jobs, MOST_WAITING).await > 0 {
                let (jobs, empties_log) =
                    (std::mem::take(&mut jobs), empties_log.swap(false, Relaxed));
                let committed = disk.run(FOR_EVER, move || {
                    let open = open.into_inner();
                    commit(&open.0, jobs, empties_log);
                    Ok(open)
                });
                let Ok(reopened) = committed.await else { return };
                open = disk.guard(reopened);
            }
        });
        database
    }

    /// Has the log moved into the database after the next commit, which gives its space back.
    pub(super) fn empty_log(&self) {
        self.empties_log.store(true, Relaxed);
    }

    /// Work runs in the order in which it is asked for, even if its caller has stopped waiting.
    pub(super) async fn transact<T: Send + 'static>(
        &self,
        wait: Duration,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (done, outcome) = oneshot::channel();
        let job = Box::new(Transaction { work: Some(work), result: None, done });
        let outcome = async {
            self.jobs.send(job).await.ok()?;
            outcome.await.ok()
        };
        timeout(wait, outcome).await.ok().flatten().unwrap_or(Err(StoreError::NotAnswering))
    }
}

fn commit(connection: &Connection, mut jobs: Vec<Box<dyn Job>>, empties_log: bool) {
    let outcome = in_transaction(connection, |db| jobs.iter_mut().try_for_each(|job| job.run(db)));
    if let Err(StoreError::Full) = outcome {
        // Then the log starts again from its beginning, in space that it has already.
        _ = connection.execute_batch("PRAGMA wal_checkpoint(RESTART)");
    } else if empties_log {
        _ = connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
    }
    jobs.into_iter().for_each(|job| job.finish(outcome.clone()));
}

/// Takes the write lock first, so that it waits for another process and does not fail halfway.
pub(super) fn in_transaction<T>(
    connection: &Connection,
    work: impl FnOnce(&Connection) -> rusqlite::Result<T>,
) -> Result<T, StoreError> {
    let transaction =
        rusqlite::Transaction::new_unchecked(connection, rusqlite::TransactionBehavior::Immediate)?;
    let result = work(&transaction)?;
    transaction.commit()?;
    Ok(result)
}
