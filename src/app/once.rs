//! A session with ids, where it ends or is queued. Each body is whole and hashed before anything
//! else happens to it.

use std::{io, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{
    application::App,
    arrived::Arrived,
    batch::Whole,
    budget::{Budget, Share},
    held::{check_held_size, check_size},
    sink::{Outcome, Sink, SinkContext, failed_for_now},
    spool::{Spool, Spooler, not_stored, spooled},
};
use crate::{
    engine::{Answer, bad_message, check_no_body, noted, queue_full, read_label},
    protocol::{Code, FailureKind, Label, MessageKind, Origin, Reply, Timestamp, Verb, Via},
    store::{Content, Digest, Disk, DiskError, DropOnDisk, Key, Part, QueueKey, Store, new_id},
    transport::BoxFuture,
};

/// What the messages of one session with ids share.
pub(crate) struct Once {
    pub(crate) store: Arc<Store>,
    pub(crate) origin: Origin,
    pub(crate) target: Target,
    /// With `hold`, a message that has no id gets one.
    pub(crate) makes_ids: bool,
}

pub(crate) enum Target {
    App(App),
    /// A program, whose answers are queued for the caller.
    Call(App),
    Queue(QueueTarget),
    /// The store itself, for what later stores report.
    Reports,
    /// The same, for the answers to its calls.
    Answers,
    /// The node, which opens each and delivers its messages.
    Envelopes(Box<TakeEnvelope>),
}

type TakeEnvelope =
    dyn Fn(DropOnDisk<Content>, Digest) -> BoxFuture<Result<(), Reply>> + Send + Sync;

impl Target {
    /// The kind of the messages that end here. None end in a queue.
    pub(super) fn delivers(&self) -> Option<MessageKind> {
        match self {
            Self::App(_) => Some(MessageKind::Message),
            Self::Call(_) => Some(MessageKind::Call),
            Self::Reports => Some(MessageKind::Report),
            Self::Answers => Some(MessageKind::Answer),
            Self::Envelopes(_) => Some(MessageKind::Envelope),
            Self::Queue(_) => None,
        }
    }

    /// Whether many messages share their syncs.
    pub(super) fn takes_batches(&self) -> bool {
        matches!(self, Self::Queue(_) | Self::App(App::Inbox { .. } | App::Discard))
    }

    pub(super) fn keeps_names(&self) -> bool {
        matches!(self, Self::App(App::Inbox { keeps_names: true, .. }))
    }
}

pub(crate) struct QueueTarget {
    pub(crate) key: QueueKey,
    pub(crate) via: Via,
    /// As the sender has asked.
    pub(crate) hold: Option<Duration>,
    /// Stands for this session, if it is another store's.
    pub(crate) handover: Option<i64>,
    /// What that store's clock showed, and when.
    pub(crate) holders_clock: Option<(Timestamp, Instant)>,
    /// The node's large bodies that are on their way into the queue.
    pub(crate) arriving: Arc<Budget>,
}

/// One message of such a session.
pub(super) struct Incoming {
    pub(super) once: Arc<Once>,
    /// It has an id.
    label: Arc<Label>,
    key: Key,
    /// The sender knows the id, and so could resume.
    is_resumable: bool,
    share: Mutex<Option<Share>>,
}

impl Once {
    pub(super) fn begin(
        self: &Arc<Self>,
        context: &Arc<SinkContext>,
        words: &[u8],
    ) -> Result<Box<dyn Sink>, Reply> {
        let keeps_names = self.target.keeps_names();
        let mut label = read_label(words, self.makes_ids, keeps_names, context.limits.remember)?;
        if label.verb == Verb::Dropped {
            return Ok(Box::new(NoMessage(Box::pin(self.clone().end_handover()))));
        }
        let is_resumable = label.id.is_some();
        let id = label.id.get_or_insert_with(|| new_id().into());
        let key = Key::new(&self.origin, &context.heading.destination, id);
        let message = Arc::new(Incoming {
            once: self.clone(),
            label: label.into(),
            key,
            is_resumable,
            share: None.into(),
        });
        if message.label.verb == Verb::Ask {
            return Ok(Box::new(NoMessage(Box::pin(message.ask(context.clone())))));
        }
        Ok(spooled(&message, context))
    }

    /// A queue is no application, so a disk that fails it counts as one of its limits.
    pub(super) fn adapt(&self, refusal: &mut Reply) {
        let is_the_disks =
            refusal.code == Code::ApplicationFailed && refusal.kind == Some(FailureKind::Temporary);
        if is_the_disks && matches!(self.target, Target::Queue(_)) {
            refusal.code = Code::OverLimit;
        }
    }

    async fn end_handover(self: Arc<Self>) -> Answer {
        if let Target::Queue(QueueTarget { handover: Some(handover), .. }) = self.target
            && let Err(error) = self.store.end_handover(handover).await
        {
            return Answer::Refused(error.refusal());
        }
        noted(0)
    }

    /// Gives the messages up to the first that cannot be had, and that one's refusal.
    async fn collect(
        &self,
        context: &SinkContext,
        batch: Vec<(Arc<Incoming>, Spool<Incoming>)>,
    ) -> Result<(DropOnDisk<Vec<Arrived>>, Option<Reply>), Reply> {
        let disk = self.store.disk.clone();
        let collected = self.store.disk.run(context.limits.stall_timeout, move || {
            let mut arrived = Vec::with_capacity(batch.len());
            let whole = batch.into_iter().try_for_each(|(message, spool)| {
                message.collect(spool).map(|message| arrived.push(message))
            });
            Ok((disk.guard(arrived), whole.err()))
        });
        collected.await.map_err(not_stored)
    }

    /// For the queue, an inbox or `discard`. The messages after the last answer were not tried.
    pub(super) async fn deliver_all(
        self: Arc<Self>,
        context: Arc<SinkContext>,
        batch: Vec<(Arc<Incoming>, Spool<Incoming>)>,
    ) -> Vec<Answer> {
        let (arrived, refusal) = match self.collect(&context, batch).await {
            Ok((arrived, refusal)) => (arrived.into_inner(), refusal),
            Err(refusal) => (Vec::new(), Some(refusal)),
        };
        let outcomes = self.deliver_together(context, arrived).await;
        let refusal = refusal.filter(|_| outcomes.iter().all(Result::is_ok));
        let answer = |outcome| match (outcome, &self.target) {
            (Ok(()), Target::Queue(_)) => Answer::Stored(Code::Queued.into()),
            (outcome, _) => outcome.into(),
        };
        outcomes.into_iter().chain(refusal.map(Err)).map(answer).collect()
    }

    /// For the other targets.
    async fn deliver_one(
        &self,
        context: Arc<SinkContext>,
        message: (Arc<Incoming>, Spool<Incoming>),
    ) -> Result<(), Reply> {
        let (mut arrived, refusal) = self.collect(&context, vec![message]).await?;
        match arrived.pop() {
            Some(message) => self.deliver_alone(context, message).await,
            None => refusal.map_or(Ok(()), Err),
        }
    }
}

impl Incoming {
    pub(super) fn is_for_inbox(&self) -> bool {
        matches!(self.once.target, Target::App(App::Inbox { .. }))
    }

    /// This blocks.
    fn collect(&self, spool: Spool<Self>) -> Result<Arrived, Reply> {
        let Label { offset, hash, .. } = *self.label;
        let is_small =
            offset == 0 && !spool.has_file() && spool.memory() <= Content::LARGEST_IN_MEMORY;
        let (mut content, digest) = if is_small {
            self.once.store.parts.forget(self.key);
            let bytes = spool.into_bytes();
            let digest = Digest::of(&bytes);
            (Content::Bytes(bytes), digest)
        } else {
            spool
                .into_file(self)
                .and_then(Part::finish)
                .map_err(|error| not_stored(DiskError::Failed(error)))?
        };
        if hash.is_some_and(|hash| hash != digest.hash) {
            content.discard();
            return Err(match offset {
                0 => bad_message("the body does not match its hash"),
                _ => failed_for_now(
                    "the part that was kept is of other content, so the message must start again",
                ),
            });
        }
        Ok(Arrived { label: self.label.clone(), key: self.key, content, digest })
    }

    /// Answers as for the message itself if its id is known, and else with the size of its part.
    async fn ask(self: Arc<Self>, context: Arc<SinkContext>) -> Answer {
        let asking = async {
            self.wait_for_writer(&context).await?;
            if let (Target::App(_) | Target::Call(_), Some(hash)) =
                (&self.once.target, self.label.hash)
                && let Some(outcome) = self.once.store.recall(self.key, hash).await?.outcome()
            {
                return outcome.map(|()| Answer::Confirmed(1));
            }
            if self.is_queued_envelope().await? {
                return Ok(Answer::Stored(Code::Queued.into()));
            }
            let (parts, key) = (self.once.store.parts.clone(), self.key);
            let length =
                self.disk().run(context.limits.stall_timeout, move || Ok(parts.length(key)));
            length.await.map(noted).map_err(not_stored)
        };
        asking.await.unwrap_or_else(Answer::Refused)
    }

    /// An envelope's origin asks again and again whether this store still has it.
    async fn is_queued_envelope(&self) -> Result<bool, Reply> {
        let (Target::Queue(queue), Some(id)) = (&self.once.target, &self.label.id) else {
            return Ok(false);
        };
        if !queue.key.kind.is_encrypted() {
            return Ok(false);
        }
        let hash = self.once.store.waiting_hash(queue.key.clone(), id.clone()).await;
        Ok(hash.map_err(|error| error.refusal())? == self.label.hash)
    }

    /// Another copy that is still coming in may finish. One that stands still has lost its link.
    async fn wait_for_writer(&self, context: &SinkContext) -> Result<(), Reply> {
        const STANDSTILL: Duration = Duration::from_secs(1);
        let (start, mut last) = (Instant::now(), (None, Instant::now()));
        while last.1.elapsed() < STANDSTILL && start.elapsed() < context.delivery_timeout() / 2 {
            let (parts, key) = (self.once.store.parts.clone(), self.key);
            let progress =
                self.disk().run(context.limits.stall_timeout, move || Ok(parts.progress(key)));
            match progress.await.map_err(not_stored)? {
                None => break,
                size if size != last.0 => last = (size, Instant::now()),
                _ => {}
            }
            sleep(STANDSTILL / 50).await;
        }
        Ok(())
    }
}

impl Spooler for Incoming {
    type File = Part;

    fn disk(&self) -> &Disk {
        &self.once.store.disk
    }

    fn check_size(&self, SinkContext { limits, .. }: &SinkContext, size: u64) -> Result<(), Reply> {
        let size = size.saturating_add(self.label.offset);
        check_size("larger than the message limit", size, limits.message)?;
        match &self.once.target {
            Target::App(App::Print | App::Mailbox(_)) | Target::Reports => {
                check_held_size(limits, size)
            }
            Target::Queue(queue) if size > Content::LARGEST_IN_MEMORY as u64 => {
                let mut share = self.share.lock();
                let share = share.get_or_insert_with(|| Share::new(&queue.arriving));
                share
                    .grow_to(size, self.once.store.parts.room())
                    .then_some(())
                    .ok_or_else(|| queue_full(size, limits.queue))
            }
            _ => Ok(()),
        }
    }

    fn create_file(&self) -> io::Result<Part> {
        let mut part = match self.label.offset {
            0 => self.once.store.parts.create(self.is_resumable.then_some(self.key)),
            offset => self.once.store.parts.resume(self.key, offset),
        }?;
        part.is_transient = matches!(self.once.target, Target::Envelopes(_));
        Ok(part)
    }

    fn deliver(self: Arc<Self>, context: Arc<SinkContext>, spool: Spool<Self>) -> Outcome {
        if self.once.target.takes_batches() {
            return Outcome::Batched(Whole::WithId(self, spool));
        }
        Outcome::later(async move { self.once.clone().deliver_one(context, (self, spool)).await })
    }
}

/// The sink for a `DATA` line that brings no message.
struct NoMessage(BoxFuture<Answer>);

impl Sink for NoMessage {
    fn write(&mut self, _: &[u8], size: u64) -> Result<(), Reply> {
        check_no_body(size)
    }

    fn finish(self: Box<Self>) -> Outcome {
        Outcome::Pending(self.0)
    }
}
