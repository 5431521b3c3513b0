//! The blocking file work of one application or store, bounded so that a hung disk holds up nobody else.

use std::{
    io,
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};

use tokio::{
    runtime::Handle,
    sync::Semaphore,
    task::spawn_blocking,
    time::{Instant, timeout_at},
};

/// Enough for a journalling file system to sync many senders' files in one commit.
const MOST_THREADS: usize = 32;

pub(crate) const NOT_ANSWERING: &str = "the disk is not answering";

/// A share of the blocking pool. With none, work runs where it is asked for.
#[derive(Clone)]
pub(crate) struct Disk(Option<Arc<Semaphore>>);

#[derive(Debug)]
pub(crate) enum DiskError {
    Failed(io::Error),
    /// No thread came free in time, so the work never runs.
    NotStarted,
    /// The work cannot be called back, and may yet succeed.
    Unfinished,
}

impl From<DiskError> for io::Error {
    fn from(error: DiskError) -> Self {
        match error {
            DiskError::Failed(error) => error,
            DiskError::NotStarted | DiskError::Unfinished => {
                Self::new(io::ErrorKind::TimedOut, NOT_ANSWERING)
            }
        }
    }
}

impl Disk {
    pub(crate) fn new() -> Self {
        Self(Some(Arc::new(Semaphore::new(MOST_THREADS))))
    }

    /// For files in memory, where threads would only make a simulation unrepeatable.
    #[cfg(test)]
    pub(crate) fn inline() -> Self {
        Self(None)
    }

    /// Runs `work` off the runtime's threads. Its permit is held until it really ends.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        wait: Duration,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> Result<T, DiskError> {
        let Some(threads) = &self.0 else { return work().map_err(DiskError::Failed) };
        let deadline = Instant::now() + wait;
        let Ok(Ok(permit)) = timeout_at(deadline, threads.clone().acquire_owned()).await else {
            return Err(DiskError::NotStarted);
        };
        let done = timeout_at(deadline, spawn_blocking(move || (work(), permit).0)).await;
        let done = done.map_err(|_| DiskError::Unfinished)?;
        done.unwrap_or_else(|panic| Err(panic.into())).map_err(DiskError::Failed)
    }

    pub(crate) fn guard<T: Send + 'static>(&self, value: T) -> DropOnDisk<T> {
        DropOnDisk { value: Some(value), disk: self.clone() }
    }
}

const TAKEN: &str = "only `into_inner` and drop take the value";

/// A value whose drop may block, as closing or removing a file does. It is dropped as disk work.
pub(crate) struct DropOnDisk<T: Send + 'static> {
    value: Option<T>,
    disk: Disk,
}

impl<T: Send + 'static> DropOnDisk<T> {
    /// For use inside [`Disk::run`].
    pub(crate) fn into_inner(mut self) -> T {
        self.value.take().expect(TAKEN)
    }
}

impl<T: Send + 'static> Deref for DropOnDisk<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect(TAKEN)
    }
}

impl<T: Send + 'static> DerefMut for DropOnDisk<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect(TAKEN)
    }
}

impl<T: Send + 'static> Drop for DropOnDisk<T> {
    fn drop(&mut self) {
        let (Some(value), Some(threads), Ok(runtime)) =
            (self.value.take(), &self.disk.0, Handle::try_current())
        else {
            return;
        };
        // These cannot pile up: files are made through the same queue, which is fair.
        let permit = threads.clone().acquire_owned();
        runtime.spawn(async move {
            let permit = permit.await;
            spawn_blocking(move || drop((value, permit)));
        });
    }
}

#[cfg(test)]
mod tests {
    use std::thread::{self, ThreadId};

    use tokio::sync::{RwLock, oneshot};

    use super::*;

    const BRIEF: Duration = Duration::from_millis(5);
    const LONG: Duration = Duration::from_secs(120);

    #[tokio::test]
    async fn hung_work_keeps_its_threads_and_what_comes_after_never_starts() {
        let (disk, thaw) = (Disk::new(), Arc::new(RwLock::new(())));
        let frozen = thaw.write().await;
        for _ in 0..MOST_THREADS {
            let thaw = thaw.clone();
            let hung = disk.run(BRIEF, move || {
                drop(thaw.blocking_read());
                Ok(())
            });
            assert!(matches!(hung.await, Err(DiskError::Unfinished)));
        }
        assert!(matches!(disk.run(BRIEF, || Ok(())).await, Err(DiskError::NotStarted)));
        Disk::new().run(LONG, || Ok(())).await.unwrap();
        drop(frozen);
        disk.run(LONG, || Ok(())).await.unwrap();
    }

    #[tokio::test]
    async fn a_guarded_value_is_dropped_on_another_thread() {
        struct Witness(Option<oneshot::Sender<ThreadId>>);
        impl Drop for Witness {
            fn drop(&mut self) {
                self.0.take().unwrap().send(thread::current().id()).unwrap();
            }
        }
        let (witness, dropped_on) = oneshot::channel();
        drop(Disk::new().guard(Witness(Some(witness))));
        assert_ne!(dropped_on.await.unwrap(), thread::current().id());
    }
}
