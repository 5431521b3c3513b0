//! Offers what a node's store holds to the network, with a task for each queue.
//!
//! A task is a client of its own node, over a stream in memory. So its sessions get the same
//! routing, failover and timeouts as anybody's.

mod carrying;
mod offering;

use std::{collections::HashSet, future::pending, mem, pin::pin, sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, futures::OwnedNotified},
    task::JoinSet,
    time::{Instant, Interval, MissedTickBehavior, interval_at, timeout},
};
use tokio_util::sync::CancellationToken;

pub(super) use self::carrying::lane;
use super::state::Node;
use crate::{
    engine::{NextTry, SlowStart},
    protocol::{Name, Port},
    store::{CheckSchedule, QueueId, Revision, Store, StoreError, TidySchedule},
    telemetry::Topic,
};

/// How often a store in use is tidied, and what `outernet queue` has done is noticed.
const TICK: Duration = Duration::from_secs(1);

fn ticks_from(start: Instant) -> Interval {
    let mut ticks = interval_at(start, TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    ticks
}

#[derive(Default)]
pub(super) struct Forwarder {
    /// The store that is being forwarded, and what ends its tasks.
    running: Mutex<Option<(Arc<Store>, CancellationToken)>>,
    /// What wakes the queues that end at a node.
    returns: Mutex<HashMap<Name, Arc<Notify>>>,
}

impl Forwarder {
    /// Starts or stops with the node's store. After any reload, each queue is tried at once.
    pub(super) fn follow_config(node: &Arc<Node>) {
        let (store, mut running) = (node.config().store.clone(), node.forwarder.running.lock());
        if running.as_ref().map(|(store, _)| Arc::as_ptr(store)) != store.as_ref().map(Arc::as_ptr)
        {
            running.take().inspect(|(_, stop)| stop.cancel());
            *running = store.map(|store| (store, CancellationToken::new()));
            if let Some((store, stop)) = running.clone() {
                let worker = Worker { node: node.clone(), store };
                // Now, so that the first reading after the start has the store's metrics.
                worker.update_metrics();
                let work = stop.run_until_cancelled_owned(worker.supervise());
                node.context.shutdown.spawn(async { _ = work.await });
            }
        }
        node.context.retry.notify_waiters();
    }

    /// Has the queues that end at `node` tried at once.
    pub(super) fn on_back(&self, node: &Name) {
        if let Some(queues) = self.returns.lock().remove(node) {
            queues.notify_waiters();
        }
    }

    fn return_of(&self, node: &Name) -> OwnedNotified {
        self.returns.lock().entry(node.clone()).or_default().clone().notified_owned()
    }
}

#[derive(Clone)]
struct Worker {
    node: Arc<Node>,
    store: Arc<Store>,
}

/// What the task of a queue keeps from one try to the next.
#[derive(Default)]
struct Tries {
    slow_start: SlowStart,
    /// The oldest envelope, and since when its relay has lacked it.
    missing: Option<(i64, Instant)>,
    /// The latest try has handed some envelopes over before it failed, so its pause is short.
    was_cut_short: bool,
}

/// How a try has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Tried {
    /// The next need not wait.
    Moved,
    Stuck,
    /// The messages go by envelope, so a new one or a receipt is worth another try.
    OutOfReach,
}

impl Worker {
    fn is_draining(&self) -> bool {
        self.node.context.shutdown.is_draining()
    }

    /// This node's own stop would only hide why a queue does not move.
    fn cause(&self, verdict: &str) -> Option<String> {
        (!self.is_draining()).then(|| verdict.into())
    }

    fn log_failure(&self, error: &StoreError) {
        let event = format!("the store {} has failed: {error}", self.store.folder().display());
        self.node.context.log.warn(Topic::Store, Port::LOCAL, event);
    }

    fn update_metrics(&self) {
        let context = &self.node.context;
        let Some(telemetry) = &context.telemetry else { return };
        telemetry.set_store_alarms(&context.name, self.store.alarms().len());
        if let Some(summary) = self.store.last_summary() {
            telemetry.set_queue(&context.name, summary);
        }
    }

    /// Keeps a task at each queue that has waiting messages.
    async fn supervise(self) {
        let context = &self.node.context;
        let (mut tasks, mut busy, mut edits) = (JoinSet::new(), HashSet::new(), None);
        let mut summed_up = None;
        // They share their ticks, so that an idle node wakes once for all three.
        let start = Instant::now() + TICK;
        let mut ticks = ticks_from(start);
        let mut chores = pin!(self.chores(ticks_from(start)));
        let mut checks = pin!(self.checks(ticks_from(start)));
        while !self.is_draining() {
            let changed = context.retry.notified();
            let round = async {
                let (queues, new_edits) = self.store.waiting_queues().await?;
                if edits.replace(new_edits).is_some_and(|old| old != new_edits) {
                    self.store.notice_edits().await?;
                    context.retry.notify_waiters();
                }
                for queue in queues.into_iter().filter(|queue| busy.insert(*queue)) {
                    tasks.spawn(self.clone().forward(queue));
                }
                // The age of a waiting message changes by itself.
                let revision = Some(self.store.revision());
                if !busy.is_empty() || summed_up != revision {
                    self.store.summary().await?;
                    summed_up = revision;
                }
                Ok(())
            };
            if let Err(error) = round.await {
                self.log_failure(&error);
            }
            self.update_metrics();
            tokio::select! {
                biased;
                () = &mut chores => {}
                () = &mut checks => {}
                Some(Ok(queue)) = tasks.join_next() => { busy.remove(&queue); }
                () = self.store.changed.notified() => {}
                () = changed => {}
                () = self.next_look(&mut ticks, summed_up, busy.is_empty()) => {}
            }
        }
        while tasks.join_next().await.is_some() {}
    }

    /// Waits for a tick. A store that has nothing to send, edit or mend is left alone for several.
    async fn next_look(&self, ticks: &mut Interval, summed_up: Option<Revision>, is_idle: bool) {
        const MOST_TICKS: usize = 10;
        let is_empty = self.store.last_summary().is_some_and(|summary| summary.bytes == 0);
        let may_rest = is_idle && is_empty && self.store.alarms().is_empty();
        for _ in 0..MOST_TICKS {
            ticks.tick().await;
            if !may_rest || summed_up != Some(self.store.revision()) {
                return;
            }
        }
    }

    /// Never ends.
    async fn chores(&self, mut ticks: Interval) {
        let mut schedule = TidySchedule::default();
        loop {
            ticks.tick().await;
            if let Err(error) = self.store.tidy_if_due(&mut schedule).await {
                self.log_failure(&error);
            }
        }
    }

    /// Never ends.
    async fn checks(&self, mut ticks: Interval) {
        let mut schedule = CheckSchedule::default();
        loop {
            if let Err(error) = self.store.check_if_due(&mut schedule).await {
                self.log_failure(&error);
            }
            ticks.tick().await;
        }
    }

    /// Works at `queue` until it is empty, and gives it back.
    async fn forward(self, queue: QueueId) -> QueueId {
        let mut pauses = NextTry::pauses();
        let mut tries = Tries::default();
        let watch = self.store.watchers.watch(queue);
        while !self.is_draining() {
            let retry = self.node.context.retry.notified();
            let mut back = None;
            let tried = match self.store.head(queue).await {
                Ok(Some(head)) => {
                    back = Some(self.node.forwarder.return_of(&head.key.end));
                    self.try_once(&head, &mut tries).await.map(|tried| (tried, head.next_expiry))
                }
                Ok(None) => break,
                Err(error) => Err(error),
            };
            let (tried, expiry) = tried.unwrap_or_else(|error| {
                self.log_failure(&error);
                (Tried::Stuck, i64::MAX)
            });
            if mem::take(&mut tries.was_cut_short) || tried == Tried::Moved {
                pauses = NextTry::pauses();
            }
            if tried == Tried::Moved {
                continue;
            }
            let to_expiry =
                Duration::from_millis(expiry.saturating_sub(self.store.now()).max(1) as u64);
            let back = async {
                match back {
                    Some(back) => back.await,
                    None => pending().await,
                }
            };
            let news = async {
                tokio::select! {
                    biased;
                    () = retry => {}
                    () = back => {}
                    () = watch.changed.notified(), if tried == Tried::OutOfReach => {}
                }
            };
            if timeout(pauses.pause(fastrand::f32()).min(to_expiry), news).await.is_ok() {
                pauses = NextTry::pauses();
            }
        }
        queue
    }
}
