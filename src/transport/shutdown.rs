//! The tasks of one node, and the two stages in which they are told to end.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::{sync::Semaphore, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::buffered::BufferedStream;

/// How many connections may be closing in the background. Any more are closed outright.
const MOST_CLOSING: usize = 256;

/// Less than a node waits for its tasks once it has stopped.
const GRACE: Duration = Duration::from_millis(25);

/// Tracks a node's tasks. *Draining* lets work in flight finish, and *stopped* ends it.
pub(crate) struct Shutdown {
    pub(crate) tasks: TaskTracker,
    draining: AtomicBool,
    /// The same as `stop`, for a connection to read without a lock.
    stopped: AtomicBool,
    stop: CancellationToken,
    closing: Arc<Semaphore>,
}

impl Shutdown {
    pub(crate) fn new() -> Self {
        Self {
            tasks: TaskTracker::new(),
            draining: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
            stop: CancellationToken::new(),
            closing: Arc::new(Semaphore::new(MOST_CLOSING)),
        }
    }

    pub(crate) fn drain(&self) {
        self.draining.store(true, Ordering::Release);
        self.tasks.close();
    }

    pub(crate) fn stop(&self) {
        self.stopped.store(true, Ordering::Release);
        self.stop.cancel();
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining.load(Ordering::Acquire)
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Acquire)
    }

    /// Runs `work` on a task that a drain waits for, and a stop cancels.
    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stop.clone().run_until_cancelled_owned(work));
    }

    /// [`Self::spawn`] for work that has a moment after the stop, to pass on the aborts of others.
    pub(crate) fn spawn_with_grace(&self, work: impl Future<Output = ()> + Send + 'static) {
        let stop = self.stop.clone();
        self.tasks.spawn(async move {
            let mut work = pin!(work);
            if stop.run_until_cancelled(&mut work).await.is_none() {
                _ = timeout(GRACE, work).await;
            }
        });
    }

    /// Has `close` finish with `stream` on a task of its own, so that no client waits for it.
    pub(crate) fn background_close<F>(
        &self,
        mut stream: BufferedStream,
        close: impl FnOnce(BufferedStream) -> F,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        stream.flush_now();
        if let Ok(permit) = self.closing.clone().try_acquire_owned() {
            let closing = close(stream);
            self.spawn(async move {
                closing.await;
                drop(permit);
            });
        }
    }
}
