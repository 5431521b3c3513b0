//! Offers what a node's store holds to the network, with a task for each queue.
//!
//! A task is a client of its own node, over a stream in memory. So its sessions get the same
//! routing, failover and timeouts as anybody's.

use std::{
    collections::HashSet,
    future::pending,
    io::{self, Read},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, mpsc},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{admission::connect_forwarder, state::Node};
use crate::{
    ClientError,
    client::{Body, Connection, Outgoing, Pipeline, Source, Step, Window},
    engine::{NextTry, SlowStart, Verdict},
    network::Limits,
    protocol::{Code, Custody, FailureKind, Label, Mode, Port, Reply, Verb, With},
    store::{
        CheckSchedule, Confirmed, Digest, Head, QueueId, Queued, QueuedBody, Store, StoreError,
        StoredBody,
    },
    telemetry::Topic,
    text::describe,
};

/// How often the store is tidied, and what `outernet queue` has done is noticed.
const TICK: Duration = Duration::from_secs(1);
/// Confirmed messages are dropped together, since a commit rewrites whole pages for even one.
const BETWEEN_DROPS: Duration = Duration::from_millis(50);
const WINDOW: Window = Window { messages: 1024, bytes: 1 << 20 };

/// The store that is being forwarded, and what ends its tasks.
#[derive(Default)]
pub(super) struct Forwarder(Mutex<Option<(Arc<Store>, CancellationToken)>>);

impl Forwarder {
    /// Starts or stops with the node's store. After any reload, each queue is tried at once.
    pub(super) fn follow_config(node: &Arc<Node>) {
        let (store, mut running) = (node.config().store.clone(), node.forwarder.0.lock());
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
}

#[derive(Clone)]
struct Worker {
    node: Arc<Node>,
    store: Arc<Store>,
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
        let mut chores = pin!(self.chores());
        let mut checks = pin!(self.checks());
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
                self.store.summary().await?;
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
                () = sleep(TICK) => {}
            }
        }
        while tasks.join_next().await.is_some() {}
    }

    /// Never ends.
    async fn chores(&self) {
        loop {
            sleep(TICK).await;
            if let Err(error) = self.store.tidy().await {
                self.log_failure(&error);
            }
        }
    }

    /// Never ends.
    async fn checks(&self) {
        let mut schedule = CheckSchedule::default();
        loop {
            if let Err(error) = self.store.check_if_due(&mut schedule).await {
                self.log_failure(&error);
            }
            sleep(TICK).await;
        }
    }

    /// Works at `queue` until it is empty, and gives it back.
    async fn forward(self, queue: QueueId) -> QueueId {
        let mut pauses = NextTry::pauses();
        let mut slow_start = SlowStart::default();
        while !self.is_draining() {
            let retry = self.node.context.retry.notified();
            let tried = match self.store.head(queue).await {
                Ok(Some(head)) => self
                    .try_once(&head, &mut slow_start)
                    .await
                    .map(|has_moved| (has_moved, head.next_expiry)),
                Ok(None) => break,
                Err(error) => Err(error),
            };
            let (has_moved, expiry) = tried.unwrap_or_else(|error| {
                self.log_failure(&error);
                (false, i64::MAX)
            });
            if has_moved {
                pauses = NextTry::pauses();
                continue;
            }
            let to_expiry =
                Duration::from_millis(expiry.saturating_sub(self.store.now()).max(1) as u64);
            if timeout(pauses.pause(fastrand::f32()).min(to_expiry), retry).await.is_ok() {
                pauses = NextTry::pauses();
            }
        }
        queue
    }

    /// One session. Tells whether the queue has moved, so that the next need not wait.
    async fn try_once(&self, head: &Head, slow_start: &mut SlowStart) -> Result<bool, StoreError> {
        let mut mode = NextTry::FIRST_MODE;
        loop {
            let refusal = match self.open(head, mode).await {
                Ok(connection) => return self.offer_messages(head, connection, slow_start).await,
                Err(refusal) => refusal,
            };
            let verdict = Verdict(&refusal).to_string();
            match NextTry::after(mode, &refusal) {
                NextTry::AtOnce(next) => mode = next,
                NextTry::AfterPause => {
                    return self.store.end_try(head, 0, self.cause(&verdict)).await.map(|()| false);
                }
                NextTry::Never => {
                    return self.store.give_up(head, None, verdict).await.map(|()| true);
                }
            }
        }
    }

    async fn open(&self, head: &Head, mode: Mode) -> Result<Connection, Reply> {
        let Head { key, via, moment, .. } = head;
        let config = self.node.config();
        let custody = Custody {
            hold: None,
            end: Some(key.end.clone()),
            holder: Some(config.name().clone()),
            clock: Some(moment.on_wall(self.store.now())),
            is_report: key.is_report,
        };
        let with = With {
            mode,
            origin: Some(key.origin.clone()),
            down: config.custodian().first_down(&key.destination, via),
            custody: Some(Box::new(custody)),
            ..With::default()
        };
        // The node's own timeouts are the ones that count.
        let Limits { answer_timeout, delivery_timeout, stall_timeout, .. } = *config.limits;
        let timeout = 2 * (answer_timeout + delivery_timeout + stall_timeout);
        let lost = || Reply::from(Code::Unreachable).because("the node is stopping");
        let stream = connect_forwarder(&self.node).ok_or_else(lost)?;
        let greeted = Connection::greet(stream, via.as_str(), timeout).await;
        let (mut connection, _) = greeted.map_err(|_| lost())?;
        match connection.open(&with, &key.destination).await {
            Ok(_) => Ok(connection),
            Err(ClientError::Refused(refusal)) => Err(refusal),
            Err(_) => Err(lost()),
        }
    }

    async fn offer_messages(
        &self,
        head: &Head,
        mut connection: Connection,
        slow_start: &mut SlowStart,
    ) -> Result<bool, StoreError> {
        let mut pipeline = Pipeline::new(self.store.disk.clone(), WINDOW);
        pipeline.slow_start = *slow_start;
        let confirmed = Mutex::new(Vec::new());
        let (any_confirmed, mut has_moved, mut any_queued) = (Notify::new(), false, false);
        let (feed, mut input) = mpsc::channel(16);
        let sending = pipeline.run(&mut connection, &mut input, |step| {
            if let Step::Taken(Outgoing { tag: seq, label, body, .. }, code) = step {
                let is_queued = code == Some(Code::Queued);
                confirmed.lock().push(Confirmed {
                    seq,
                    is_handed_on: is_queued || label.is_repeat,
                    has_file: matches!(body, Body::Large(_)),
                });
                has_moved = true;
                any_queued |= is_queued;
                any_confirmed.notify_one();
            }
        });
        // The list keeps them until they are dropped, since this may be cancelled halfway.
        let drop_confirmed = || async {
            let some = confirmed.lock().clone();
            self.store.drop_confirmed(head, &some).await?;
            confirmed.lock().drain(..some.len());
            Ok::<_, StoreError>(())
        };
        let dropping = async {
            loop {
                any_confirmed.notified().await;
                drop_confirmed().await?;
                sleep(BETWEEN_DROPS).await;
            }
        };
        let feeding = async {
            self.feed(head, feed).await?;
            pending().await
        };
        let outcome = tokio::select! {
            biased;
            outcome = sending => outcome,
            failed = dropping => return failed,
            failed = feeding => return failed,
        };
        *slow_start = pipeline.slow_start;
        drop_confirmed().await?;

        let Err(error) = outcome else {
            if any_queued {
                say_dropped(pipeline, connection).await;
            }
            return Ok(has_moved);
        };
        let in_doubt = pipeline.unanswered.iter().rfind(|message| message.is_in_doubt);
        let (verdict, kind) = match &error {
            ClientError::Refused(refusal) => (Verdict(refusal).to_string(), refusal.failure_kind()),
            ClientError::Message(error) if error.kind() == io::ErrorKind::InvalidData => (
                format!("damaged at {}: {}", self.node.context.name, describe(error)),
                FailureKind::Final,
            ),
            error => (error.to_string(), FailureKind::Temporary),
        };
        self.store
            .end_try(head, in_doubt.map_or(0, |message| message.tag), self.cause(&verdict))
            .await?;
        match pipeline.unanswered.front().filter(|_| kind != FailureKind::Temporary) {
            Some(message) => {
                self.store.give_up(head, Some(message.tag), verdict).await.map(|()| true)
            }
            None => Ok(has_moved),
        }
    }

    /// Ends when the queue has no more for this session.
    async fn feed(&self, head: &Head, feed: mpsc::Sender<Outgoing<i64>>) -> Result<(), StoreError> {
        let mut last = 0;
        loop {
            let batch = self.store.next_messages(head, last).await?;
            if batch.is_empty() {
                return Ok(());
            }
            for Queued { seq, label, body } in batch {
                let body = match body {
                    StoredBody::Bytes(bytes) => Body::Bytes(bytes),
                    StoredBody::File(file) => Body::Large(Arc::new(file)),
                };
                // A try that was cut has left a part of the first message, if of any.
                let may_resume = last == 0;
                _ = feed.send(Outgoing { may_resume, ..Outgoing::new(seq, label, body) }).await;
                last = seq;
            }
        }
    }
}

/// Lets the next store know that its copies are the only ones. Without this it only doubts more.
async fn say_dropped(mut pipeline: Pipeline<i64>, mut connection: Connection) {
    let label = Label { verb: Verb::Dropped, ..Label::default() };
    pipeline.unanswered.push_back(Outgoing::new(0, label, Body::Bytes(Vec::new())));
    _ = pipeline.run(&mut connection, &mut mpsc::channel(1).1, |_| {}).await;
}

impl Source for QueuedBody {
    fn digest(&self) -> io::Result<Digest> {
        Ok(self.digest)
    }

    fn read_from(&self, offset: u64) -> io::Result<Box<dyn Read + Send>> {
        Ok(Box::new(Self::read_from(self, offset)?))
    }
}
