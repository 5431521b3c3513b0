//! One try at a queue: a session to its destination or to a later store, and its messages in order.

use std::{
    future::pending,
    io::{self, Read},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, mpsc},
    time::sleep,
};

use super::{Tried, Tries, Worker};
use crate::{
    ClientError,
    client::{Body, Connection, Outgoing, Pipeline, Source, Step, Window},
    engine::{NextTry, SlowStart, Verdict, needs_envelope},
    network::Limits,
    node::admission::connect_forwarder,
    protocol::{
        Code, Custody, FailureKind, Label, MessageKind, Mode, Reply, Timestamp, Verb, Via, With,
    },
    store::{Batch, Confirmed, Digest, Head, QueueKey, Queued, QueuedBody, StoreError, StoredBody},
    text::describe,
};

/// Confirmed messages are dropped together, since a commit rewrites whole pages for even one.
const BETWEEN_DROPS: Duration = Duration::from_millis(50);

pub(super) const WINDOW: Window = Window { messages: 1024, bytes: 1 << 20 };

impl Worker {
    pub(super) async fn try_once(
        &self,
        head: &Head,
        tries: &mut Tries,
    ) -> Result<Tried, StoreError> {
        let (config, key) = (self.node.config(), &head.key);
        let mut clock = head.moment.on_wall(self.store.now());
        match (config.keyring(), key.kind) {
            (Some(keyring), MessageKind::Envelope)
                if keyring.key_of(&key.origin.node).is_none() =>
            {
                self.store.give_up(head, None, "its origin has been removed".into()).await?;
                return Ok(Tried::Moved);
            }
            // While a path is up, the owner brings it in a talk.
            (Some(_), MessageKind::View) => return self.carry(head, tries, None).await,
            (Some(keyring), kind) if !kind.is_encrypted() => {
                clock = self.store.time_with(&key.end, &keyring.owner, None).await?;
            }
            _ => {}
        }
        let mut mode = NextTry::FIRST_MODE;
        loop {
            let refusal = match self
                .open(key, &head.via, self.words_for(key, &head.via, mode, clock))
                .await
            {
                Ok((connection, _)) => {
                    let has_moved =
                        self.offer_messages(head, connection, &mut tries.slow_start).await?;
                    return Ok(if has_moved { Tried::Moved } else { Tried::Stuck });
                }
                Err(refusal) => refusal,
            };
            let verdict = Verdict(&refusal).to_string();
            match NextTry::after(key.kind, mode, &refusal) {
                NextTry::AtOnce(_)
                    if config.keyring().is_some() && needs_envelope(key.kind, &refusal) =>
                {
                    return self.carry(head, tries, Some(verdict)).await;
                }
                NextTry::AtOnce(next) => mode = next,
                NextTry::AfterPause => {
                    return self
                        .store
                        .end_try(head, 0, self.cause(&verdict))
                        .await
                        .map(|()| Tried::Stuck);
                }
                NextTry::Never => {
                    return self.store.give_up(head, None, verdict).await.map(|()| Tried::Moved);
                }
            }
        }
    }

    /// For a session of the queue `key`, whose messages have come by `via`.
    pub(super) fn words_for(
        &self,
        key: &QueueKey,
        via: &Via,
        mode: Mode,
        clock: Timestamp,
    ) -> With {
        let config = self.node.config();
        let custody = Custody {
            hold: None,
            end: Some(key.end.clone()),
            holder: Some(config.name().clone()),
            clock: Some(clock),
            kind: key.kind,
        };
        With {
            mode,
            origin: Some(key.origin.clone()),
            down: config.custodian().first_down(&key.destination, via),
            custody: Some(Box::new(custody)),
            ..With::default()
        }
    }

    /// Gives the reply that has accepted the session too.
    pub(super) async fn open(
        &self,
        key: &QueueKey,
        via: &Via,
        with: With,
    ) -> Result<(Connection, Reply), Reply> {
        // The node's own timeouts are the ones that count.
        let Limits { answer_timeout, delivery_timeout, stall_timeout, .. } =
            *self.node.config().limits;
        let timeout = 2 * (answer_timeout + delivery_timeout + stall_timeout);
        let lost = || Reply::from(Code::Unreachable).because("the node is stopping");
        let stream = connect_forwarder(&self.node).ok_or_else(lost)?;
        let greeted = Connection::greet(stream, via.as_str(), timeout).await;
        let (mut connection, _) = greeted.map_err(|_| lost())?;
        match connection.open(&with, &key.destination).await {
            Ok(reply) => Ok((connection, reply)),
            Err(ClientError::Refused(refusal)) => Err(refusal),
            Err(_) => Err(lost()),
        }
    }

    /// Tells whether the queue has moved.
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
        let has_envelopes = self.node.config().keyring().is_some() && !head.key.kind.is_encrypted();
        let mut last = 0;
        loop {
            let batch = self.store.next_messages(head, last, Batch::Session).await?;
            if batch.is_empty() {
                return Ok(());
            }
            for Queued { seq, mut label, body, .. } in batch {
                let body = match body {
                    StoredBody::Bytes(bytes) => Body::Bytes(bytes),
                    StoredBody::File(file) => Body::Large(Arc::new(file)),
                };
                let may_be_carried = has_envelopes && label.is_repeat;
                label.attempt = may_be_carried.then_some(seq);
                // A try that was cut has left a part of the first message, if of any.
                let may_resume = last == 0 || may_be_carried;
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
