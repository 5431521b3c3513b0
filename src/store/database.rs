//! The task that owns a store's database. All the work that is waiting shares one commit.

use std::time::Duration;

use rusqlite::Connection;
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};

use super::{disk::Disk, error::StoreError, writer::Writer};

const MOST_WAITING: usize = 256;

/// The worker waits for its thread, however long that takes: each caller has a timeout of its own.
pub(super) const FOR_EVER: Duration = Duration::from_secs(366 * 24 * 3600);

pub(super) struct Database {
    jobs: mpsc::Sender<Box<dyn Job>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A sender will be told that it is done. It is refused unless the store can keep its word.
    Promise,
    /// It reads, or works on what the store has already.
    Upkeep,
}

trait Job: Send {
    fn purpose(&self) -> Purpose;
    fn run(&mut self, connection: &Connection) -> rusqlite::Result<()>;
    fn finish(self: Box<Self>, commit: Result<(), StoreError>);
}

struct Transaction<F, T> {
    purpose: Purpose,
    work: Option<F>,
    result: Option<T>,
    done: oneshot::Sender<Result<T, StoreError>>,
}

impl<F: FnOnce(&Connection) -> rusqlite::Result<T> + Send, T: Send> Job for Transaction<F, T> {
    fn purpose(&self) -> Purpose {
        self.purpose
    }

    fn run(&mut self, connection: &Connection) -> rusqlite::Result<()> {
        self.result = self.work.take().map(|work| work(connection)).transpose()?;
        Ok(())
    }

    fn finish(self: Box<Self>, commit: Result<(), StoreError>) {
        _ = self.done.send(commit.and(self.result.ok_or(StoreError::NotAnswering)));
    }
}

impl Database {
    pub(super) fn start(writer: Writer, disk: Disk) -> Self {
        let (sender, mut waiting) = mpsc::channel(MOST_WAITING);
        tokio::spawn(async move {
            let mut writer = disk.guard(writer);
            let mut jobs = Vec::new();
            while waiting.recv_many(&mut jobs, MOST_WAITING).await > 0 {
                let jobs = std::mem::take(&mut jobs);
                let committed = disk.run(FOR_EVER, move || {
                    let mut writer = writer.into_inner();
                    run_batch(&mut writer, jobs);
                    Ok(writer)
                });
                let Ok(returned) = committed.await else { return };
                writer = disk.guard(returned);
            }
        });
        Self { jobs: sender }
    }

    /// Work runs in the order in which it is asked for, even if its caller has stopped waiting.
    pub(super) async fn transact<T: Send + 'static>(
        &self,
        purpose: Purpose,
        wait: Duration,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (done, outcome) = oneshot::channel();
        let job = Box::new(Transaction { purpose, work: Some(work), result: None, done });
        let outcome = async {
            self.jobs.send(job).await.ok()?;
            outcome.await.ok()
        };
        timeout(wait, outcome).await.ok().flatten().unwrap_or(Err(StoreError::NotAnswering))
    }
}

fn run_batch(writer: &mut Writer, mut jobs: Vec<Box<dyn Job>>) {
    writer.look_after();
    if jobs.iter().any(|job| job.purpose() == Purpose::Promise)
        && let Err(obstacle) = writer.check_promises()
    {
        for job in jobs.extract_if(.., |job| job.purpose() == Purpose::Promise) {
            job.finish(Err(obstacle.clone()));
        }
    }
    // On a full disk the log has room for one job at a time, and damage must fail only its own.
    if writer.has_obstacle() {
        for job in jobs {
            commit(writer, vec![job]);
        }
    } else if !jobs.is_empty() {
        commit(writer, jobs);
    }
}

fn commit(writer: &mut Writer, mut jobs: Vec<Box<dyn Job>>) {
    let outcome = writer.commit(|db| jobs.iter_mut().try_for_each(|job| job.run(db)));
    for job in jobs {
        job.finish(outcome.clone());
    }
}
