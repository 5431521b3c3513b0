//! Delivering messages with ids whose bodies are whole, from a session or out of an envelope.

use std::{future::poll_fn, path::PathBuf, slice, sync::Arc};

use bytes::BytesMut;

use super::{
    answer::AnswerSender,
    application::App,
    folder::Folder,
    inbox::Inbox,
    once::{Once, QueueTarget, Target},
    sink::{Outcome, Sink, SinkContext},
    spool::not_stored,
};
use crate::{
    engine::{
        Answer, Memory, after, bad_message, can_be_overtaken, history, on_own_clock, overtaken,
        refused_before, relative_path, time_left,
    },
    protocol::{Bounce, Code, FailureKind, Label, Reply, escape},
    store::{Attempt, Claim, Content, Digest, DropOnDisk, Key, NewFile, NewMessage},
    telemetry::Topic,
    text::quoted,
};

/// A message whose body is whole.
pub(super) struct Arrived {
    pub(super) label: Arc<Label>,
    pub(super) key: Key,
    pub(super) content: Content,
    pub(super) digest: Digest,
}

impl Once {
    /// For a target that takes batches. The messages after the last outcome were not tried.
    pub(super) async fn deliver_together(
        &self,
        context: Arc<SinkContext>,
        arrived: Vec<Arrived>,
    ) -> Vec<Result<(), Reply>> {
        let mut arrived = self.store.disk.guard(arrived);
        let (_turn, first_overtaken) = match self.take_turn(&context, &arrived).await {
            Ok(turn) => turn,
            Err(refusal) => return vec![Err(refusal)],
        };
        let Some(place) = first_overtaken else {
            return self.deliver_batch(context, arrived.into_inner()).await;
        };
        let mut rest = self.store.disk.guard(arrived.split_off(place));
        rest[0].content.discard();
        let mut outcomes = self.deliver_batch(context, arrived.into_inner()).await;
        if outcomes.len() == place && outcomes.iter().all(Result::is_ok) {
            outcomes.push(Err(overtaken()));
        }
        outcomes
    }

    /// Keeps the envelopes of the same queue waiting, and finds the first message that one of them
    /// has overtaken. Only a message with an `attempt` can have been in any.
    async fn take_turn(
        &self,
        context: &SinkContext,
        arrived: &[Arrived],
    ) -> Result<(Option<Claim>, Option<usize>), Reply> {
        let Some(kind) = self.target.delivers().filter(|&kind| can_be_overtaken(kind)) else {
            return Ok((None, None));
        };
        let attempt_of = |(place, Arrived { label, key, digest, .. }): (usize, &Arrived)| {
            Some((place, Attempt { key: *key, number: label.attempt?, hash: digest.hash }))
        };
        let attempts: Vec<_> = arrived.iter().enumerate().filter_map(attempt_of).collect();
        if attempts.is_empty() {
            return Ok((None, None));
        }
        let queue = Key::of_queue(&self.origin, &context.heading.destination, kind);
        let turn = self.store.claim(vec![queue]).await?;
        let first = self.store.first_overtaken(attempts).await.map_err(|error| error.refusal())?;
        Ok((Some(turn), first))
    }

    async fn deliver_batch(
        &self,
        context: Arc<SinkContext>,
        arrived: Vec<Arrived>,
    ) -> Vec<Result<(), Reply>> {
        match &self.target {
            _ if arrived.is_empty() => Vec::new(),
            Target::Queue(queue) => self.enqueue(&context, queue, arrived).await,
            Target::App(App::Inbox { inbox, keeps_names }) => {
                self.file(context, inbox.clone(), *keeps_names, arrived).await
            }
            _ => {
                let mut arrived = self.store.disk.guard(arrived);
                for message in arrived.iter_mut() {
                    message.content.discard();
                }
                let ids = arrived.iter().map(|message| (message.key, message.digest.hash));
                self.store.note_delivered(ids.collect()).await
            }
        }
    }

    async fn enqueue(
        &self,
        context: &SinkContext,
        queue: &QueueTarget,
        arrived: Vec<Arrived>,
    ) -> Vec<Result<(), Reply>> {
        let (now, longest) = (self.store.wall_time(), context.limits.hold);
        let holders_now = queue.holders_clock.map_or(now, |(clock, at)| after(clock, at.elapsed()));
        let message = |Arrived { label, content, digest, .. }| {
            let Label { id, name, is_repeat, age, history: holders, .. } =
                Arc::unwrap_or_clone(label);
            let holders = holders.filter(|_| queue.handover.is_some());
            let holders = holders.map(|history| on_own_clock(history, holders_now, now));
            let asked = queue
                .hold
                .unwrap_or(longest)
                .min(time_left(age, context.limits.remember).unwrap_or_default());
            let history = history(&context.heading.node, now, [asked, longest], holders);
            NewMessage {
                id: id.unwrap_or_default(),
                name,
                history,
                is_repeat,
                digest,
                body: content,
            }
        };
        let messages = arrived.into_iter().map(message).collect();
        self.store
            .enqueue(queue.key.clone(), queue.via.clone(), queue.handover, now, messages)
            .await
    }

    async fn file(
        &self,
        context: Arc<SinkContext>,
        inbox: Arc<Inbox>,
        keeps_names: bool,
        arrived: Vec<Arrived>,
    ) -> Vec<Result<(), Reply>> {
        let origin = PathBuf::from(self.origin.to_string());
        let file = |Arrived { label, key, content, digest }| {
            let name = label
                .name
                .as_deref()
                .filter(|_| keeps_names)
                .and_then(|name| relative_path(name).ok());
            NewFile { key, hash: digest.hash, content, name: name.map(|name| origin.join(name)) }
        };
        let (folder, files) = (inbox.folder().into(), arrived.into_iter().map(file).collect());
        self.store.deliver_files(folder, files, move || inbox.next_name(&context.heading)).await
    }

    /// For the other targets.
    pub(super) async fn deliver_alone(
        &self,
        mut context: Arc<SinkContext>,
        message: Arrived,
    ) -> Result<(), Reply> {
        let mut message = self.store.disk.guard(message);
        let (_turn, first_overtaken) = self.take_turn(&context, slice::from_ref(&message)).await?;
        if first_overtaken.is_some() {
            message.content.discard();
            return Err(overtaken());
        }
        let Arrived { label, key, content, digest } = message.into_inner();
        let content = self.store.disk.guard(content);
        let attempt = label.attempt.map(|attempt| key.of_attempt(attempt));
        Arc::make_mut(&mut context).heading.label = Some(label);
        let (app, frames) = match &self.target {
            Target::Envelopes(take) => return take(content, digest).await,
            Target::Answers => return self.take_answer(&context, key, digest, content).await,
            Target::Reports | Target::Queue(_) => {
                return self.take_report(&context, key, digest, content).await;
            }
            Target::App(App::Folder(folder)) => {
                return self.unpack(folder, &context, key, digest, content).await;
            }
            Target::App(app) => (app, None),
            Target::Call(app) => {
                let (sender, frames) = AnswerSender::with_receiver();
                Arc::make_mut(&mut context).answer = Some(sender);
                (app, Some(frames))
            }
        };
        let (sink, mut content) = self.fill(app, &context, content).await?;
        let running = async {
            match frames {
                Some(frames) => self.queue_answer(&context, key, finish(sink), frames).await,
                None => finish(sink).await,
            }
        };
        let outcome = self.run_once(&context, key, attempt, digest, running).await;
        if !outcome.as_ref().is_err_and(|refusal| refusal.failure_kind() == FailureKind::Temporary)
        {
            content.discard();
        }
        outcome
    }

    async fn take_report(
        &self,
        context: &SinkContext,
        key: Key,
        digest: Digest,
        mut content: DropOnDisk<Content>,
    ) -> Result<(), Reply> {
        content.discard();
        let bounce = if let Content::Bytes(body) = &*content { Bounce::parse(body) } else { None };
        let bounce = bounce.ok_or_else(|| bad_message("this is no report"))?;
        let event = format!(
            "the message {} for {} is undeliverable: {}",
            quoted(&bounce.id),
            quoted(&bounce.destination),
            bounce.verdict
        );
        self.store.take_report(key, digest, bounce).await?;
        context.log.warn(Topic::Undeliverable, context.port, event);
        Ok(())
    }

    /// A push that was cut off may simply be done again, so its id is noted only afterwards.
    async fn unpack(
        &self,
        folder: &Arc<Folder>,
        context: &SinkContext,
        key: Key,
        digest: Digest,
        mut content: DropOnDisk<Content>,
    ) -> Result<(), Reply> {
        let _claim = self.store.claim(vec![key]).await?;
        let memory = self.store.memory_of(key, digest.hash).await;
        if let Some(outcome) = memory.map_err(|error| error.refusal())?.outcome() {
            content.discard();
            return outcome;
        }
        folder.clone().unpack(context, self.origin.to_string(), content).await?;
        self.store.note_delivered(vec![(key, digest.hash)]).await.into_iter().collect()
    }

    /// A sink of `app` that has all of the body, and has yet to deliver it.
    async fn fill(
        &self,
        app: &App,
        context: &Arc<SinkContext>,
        mut content: DropOnDisk<Content>,
    ) -> Result<(Box<dyn Sink>, DropOnDisk<Content>), Reply> {
        let (mut sink, mut size, mut chunk) = (app.begin(context, None)?, 0, BytesMut::new());
        loop {
            let reading = self
                .store
                .disk
                .run(context.limits.stall_timeout, move || Ok((content.piece(size)?, content)));
            let piece;
            (piece, content) = reading.await.map_err(not_stored)?;
            if piece.is_empty() {
                return Ok((sink, content));
            }
            size += piece.len() as u64;
            chunk.clear();
            escape(&piece, &mut chunk);
            sink.write(&chunk, size)?;
            poll_fn(|cx| sink.poll_ready(cx)).await?;
        }
    }

    /// An outcome that is never noted leaves the id as started, and then nothing runs again.
    async fn run_once(
        &self,
        context: &SinkContext,
        key: Key,
        attempt: Option<Key>,
        Digest { hash, .. }: Digest,
        running: impl Future<Output = Result<(), Reply>>,
    ) -> Result<(), Reply> {
        let _claim = self.store.claim(vec![key]).await?;
        if let Some(attempt) = attempt
            && self.store.memory_of(attempt, hash).await.map_err(|error| error.refusal())?
                == Memory::Delivered
        {
            return Err(refused_before());
        }
        let memory = self.store.note_start(key, hash).await;
        if let Some(outcome) = memory.map_err(|error| error.refusal())?.outcome() {
            return outcome;
        }
        let outcome = running.await;
        let noted = match (&outcome, attempt) {
            (Err(refusal), _) if refusal.code == Code::Unconfirmed => {
                return Err(refusal.clone().of_kind(FailureKind::Unknown));
            }
            (Err(refusal), Some(attempt)) if refusal.failure_kind() == FailureKind::Final => {
                self.store.note_refusal(key, attempt, hash).await
            }
            _ => self.store.note_outcome(key, outcome.is_ok()).await,
        };
        if let Err(error) = noted {
            let event = format!("cannot note what became of a message: {error}");
            context.log.warn(Topic::Store, context.port, event);
        }
        outcome
    }
}

async fn finish(sink: Box<dyn Sink>) -> Result<(), Reply> {
    match sink.finish() {
        Outcome::Known(outcome) => outcome,
        Outcome::Pending(delivery) => match delivery.await {
            Answer::Refused(refusal) => Err(refusal),
            Answer::Confirmed(_) | Answer::Stored(_) => Ok(()),
        },
        Outcome::Batched(_) => unreachable!("an inbox takes messages with ids in batches"),
    }
}
