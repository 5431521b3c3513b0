//! A queue whose destination is out of reach: its messages are sealed, and handed to a relay.
//!
//! They stay in the queue. Each try asks the relay for the oldest envelope, and hands over what the
//! relay lacks.

use std::{io, sync::Arc};

use tokio::{sync::mpsc, time::Instant};

use super::{Tried, Tries, Worker, offering::WINDOW};
use crate::{
    ClientError,
    client::{Body, Connection, Outgoing, Pipeline, Step},
    engine::{FOR_THE_RECEIPT, Verdict, is_overdue},
    identity::Keyring,
    node::config::RuntimeConfig,
    protocol::{History, Item, Label, Manifest, MessageKind, Mode, Name, PublicKey, Reply, Via},
    seal::envelope::seal_envelope,
    store::{Batch, Head, QueueKey, Queued, SealedBatch, StoreError, Unsent},
    text::describe,
};

/// The queue that the envelopes of `inside` have at a relay. Each has its own, so that a message
/// which must wait holds up the same others as it does here.
pub(in crate::node) fn lane(keyring: &Keyring, inside: &QueueKey) -> QueueKey {
    let QueueKey { destination, origin, end, kind } = inside;
    let word = keyring.own.pseudonym(&format!("{origin}\n{destination}\n{}", *kind as u8));
    let key = QueueKey::between(&origin.node, end, MessageKind::Envelope);
    QueueKey { destination: format!("{end}/{word}"), ..key }
}

/// One try at handing over the envelopes of a queue.
struct Handover<'a> {
    worker: &'a Worker,
    head: &'a Head,
    keyring: &'a Keyring,
    recipient: PublicKey,
}

impl Worker {
    /// `verdict` says why the destination cannot be reached.
    pub(super) async fn carry(
        &self,
        head: &Head,
        tries: &mut Tries,
        verdict: Option<String>,
    ) -> Result<Tried, StoreError> {
        let config = self.node.config();
        let (keyring, recipient) = match check_allowed(&config, &head.key) {
            Ok(keys) => keys,
            Err(why) => return self.store.give_up(head, None, why).await.map(|()| Tried::Moved),
        };
        let handover = Handover { worker: self, head, keyring, recipient };
        let failure = handover.run(&config, tries).await?;
        let failure = failure.map(|why| format!("its envelope was not handed over: {why}"));
        if let Some(cause) = failure.or(verdict).and_then(|why| self.cause(&why)) {
            self.store.note_failure(head, cause).await?;
        }
        Ok(Tried::OutOfReach)
    }
}

/// Gives the keys for a queue's envelopes, unless this node's view shows that they would be refused.
fn check_allowed<'a>(
    config: &'a RuntimeConfig,
    key: &QueueKey,
) -> Result<(&'a Keyring, PublicKey), String> {
    let keys = config.keyring().and_then(|keyring| Some((keyring, keyring.key_of(&key.end)?)));
    let keys = keys.ok_or_else(|| format!("{} is no member", key.end))?;
    if matches!(key.kind, MessageKind::Message | MessageKind::Call) {
        let allowed = config.check_terms_at(key);
        allowed.map_err(|refusal| Verdict(&refusal.after(&key.end, None)).to_string())?;
    }
    Ok(keys)
}

impl Handover<'_> {
    /// Gives the failure of a relay that was reached.
    async fn run(
        &self,
        config: &RuntimeConfig,
        tries: &mut Tries,
    ) -> Result<Option<String>, StoreError> {
        let Ok((mut connection, reply)) = self.open(config).await else { return Ok(None) };
        let carrier = reply.path.last().map(|hop| hop.node.clone());
        // If the destination itself has answered, the next try needs no envelope.
        let Some(carrier) = carrier.filter(|carrier| *carrier != self.head.key.end) else {
            return Ok(None);
        };
        let store = &self.worker.store;
        let mut handed = None;
        if let Unsent::Sealed(oldest) = store.unsent_after(self.head, 0, self.recipient).await?
            && oldest.carrier.as_deref() == Some(carrier.as_str())
        {
            match connection.holds(self.label_of(&oldest), oldest.body.digest.hash).await {
                Ok(true) => handed = Some(store.last_carried(self.head).await?),
                Ok(false) if awaits_receipt(tries, &oldest) => return Ok(None),
                Ok(false) => {}
                Err(error) => return Ok(Some(describe_failure(&error))),
            }
        }
        tries.missing = None;
        if handed.is_none() {
            store.forget_carrier(self.head).await?;
        }
        self.hand_over(connection, handed.unwrap_or(0), &carrier, tries).await
    }

    async fn open(&self, config: &RuntimeConfig) -> Result<(Connection, Reply), Reply> {
        let Self { worker, head, .. } = self;
        let (key, via, now) = (lane(self.keyring, &head.key), Via::default(), worker.store.now());
        let with = worker.words_for(&key, &via, Mode::Hold, head.moment.on_wall(now));
        if is_overdue(head.since, head.next_expiry, now)
            && let Some(usual) = config.first_port_to(&key.end)
        {
            let mut detour = with.clone();
            detour.down.add(config.name(), usual);
            if let Ok(opened) = worker.open(&key, &via, detour).await {
                return Ok(opened);
            }
        }
        worker.open(&key, &via, with).await
    }

    /// Sends all that follows the message at `seq`, and gives any failure.
    async fn hand_over(
        &self,
        mut connection: Connection,
        seq: i64,
        carrier: &Name,
        tries: &mut Tries,
    ) -> Result<Option<String>, StoreError> {
        let store = &self.worker.store;
        let mut pipeline = Pipeline::new(store.disk.clone(), WINDOW);
        pipeline.slow_start = tries.slow_start;
        let (feed, mut input) = mpsc::channel(1);
        // It has no more than the pipeline's window, and what is confirmed during one commit.
        let (taken, mut confirmed) = mpsc::unbounded_channel();
        let sending = async {
            let sent = pipeline.run(&mut connection, &mut input, move |step| {
                if let Step::Taken(envelope, _) = step {
                    _ = taken.send(envelope.tag);
                }
            });
            let sent = sent.await;
            input.close();
            sent
        };
        let noting = async move {
            let (mut lasts, mut has_noted) = (Vec::new(), false);
            while confirmed.recv_many(&mut lasts, WINDOW.messages).await > 0 {
                store.note_carried(std::mem::take(&mut lasts), carrier).await?;
                has_noted = true;
            }
            Ok::<_, StoreError>(has_noted)
        };
        // An envelope that is being sealed is finished and kept, whatever becomes of the session.
        let (sent, fed, noted) = tokio::join!(biased; sending, self.feed(seq, feed), noting);
        tries.slow_start = pipeline.slow_start;
        tries.was_cut_short = noted? && sent.is_err();
        let unsealed = fed?;
        if let (Err(ClientError::Message(error)), Some(envelope)) =
            (&sent, pipeline.unanswered.front())
            && error.kind() == io::ErrorKind::InvalidData
        {
            store.drop_envelope(self.head, envelope.tag).await?;
        }
        Ok(sent.err().map(|error| describe_failure(&error)).or(unsealed))
    }

    /// Gives the reason why a message could not be sealed.
    async fn feed(
        &self,
        mut seq: i64,
        feed: mpsc::Sender<Outgoing<i64>>,
    ) -> Result<Option<String>, StoreError> {
        let store = &self.worker.store;
        while let Ok(slot) = feed.reserve().await {
            let (envelope, is_new) = match store
                .unsent_after(self.head, seq, self.recipient)
                .await?
            {
                Unsent::Nothing => break,
                Unsent::Sealed(envelope) => (envelope, false),
                Unsent::Plain { before } => {
                    let messages =
                        store.next_messages(self.head, seq, Batch::Envelope { before }).await?;
                    let Some(first) = messages.first().map(|message| message.seq) else { break };
                    match self.seal(messages).await? {
                        Ok(envelope) => (envelope, true),
                        // Only a body in a file is found damaged this late, and that goes alone.
                        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                            let node = &self.worker.node.context.name;
                            let verdict = format!("damaged at {node}: {}", describe(&error));
                            store.give_up(self.head, Some(first), verdict).await?;
                            continue;
                        }
                        Err(error) => return Ok(Some(describe(&error))),
                    }
                }
            };
            seq = envelope.last;
            let label = self.label_of(&envelope);
            let outgoing = Outgoing::new(seq, label, Body::Large(Arc::new(envelope.body)));
            slot.send(Outgoing { may_resume: !is_new, ..outgoing });
        }
        Ok(None)
    }

    async fn seal(&self, messages: Vec<Queued>) -> Result<io::Result<SealedBatch>, StoreError> {
        let store = &self.worker.store;
        let QueueKey { destination, origin, end, kind } = self.head.key.clone();
        let time = store.time_with(&end, &self.keyring.owner, None).await?;
        let after_view = match kind {
            MessageKind::View => 0,
            _ => store.waiting_view(&end).await?.map_or(0, |view| view.id.number),
        };
        let (now, own, recipient) = (store.now(), self.keyring.own.clone(), self.recipient);
        let item = move |Queued { seq, expires, label, body }: &Queued| {
            let digest = body.digest();
            Item {
                attempt: *seq,
                id: label.id.clone().unwrap_or_default(),
                name: label.name.clone(),
                expires: time.saturating_add(expires.saturating_sub(now)),
                size: digest.size,
                hash: digest.hash.into(),
            }
        };
        let kept = store.keep_envelope(self.head, messages, recipient, move |messages, output| {
            let items = messages.iter().map(item).collect();
            let manifest = Manifest {
                recipient: recipient.0,
                origin,
                destination,
                kind,
                time,
                after_view,
                items,
            };
            seal_envelope(
                &manifest,
                &own,
                messages.iter().map(|message| message.body.reader()),
                output,
            )
        });
        kept.await
    }

    fn label_of(&self, envelope: &SealedBatch) -> Label {
        let Self { worker, head, .. } = self;
        let history = History {
            first_store: worker.node.context.name.clone(),
            since: head.moment.on_wall(worker.store.now()),
            expires: head.moment.on_wall(envelope.expires),
        };
        let id = Some(envelope.body.digest.short_hash().into());
        Label { id, history: Some(history), ..Label::default() }
    }
}

/// Whether it is too soon to hand over again the `oldest` envelope, which its relay no longer has.
fn awaits_receipt(tries: &mut Tries, oldest: &SealedBatch) -> bool {
    let known = tries.missing.filter(|(last, _)| *last == oldest.last);
    let (_, since) = tries.missing.insert(known.unwrap_or((oldest.last, Instant::now())));
    since.elapsed() < FOR_THE_RECEIPT
}

fn describe_failure(error: &ClientError) -> String {
    match error {
        ClientError::Refused(refusal) => Verdict(refusal).to_string(),
        error => error.to_string(),
    }
}
