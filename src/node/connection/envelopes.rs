//! An envelope at its destination: it is opened, its messages are delivered, and a receipt is queued.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};

use super::opener::Opener;
use crate::{
    engine::{
        Route, Verdict, bad_message, can_be_overtaken, check_view, has_expired, is_for_later,
        not_now,
    },
    identity::Keyring,
    node::{config::RuntimeConfig, forwarder::lane, reception::Visitor, state::Node},
    protocol::{
        Code, Custody, EnvelopeReceipt, Fate, Finding, Item, Manifest, MessageKind, Mode, Port,
        Reply, Timestamp, Via, With, from_postcard, to_postcard,
    },
    seal::envelope::{EnvelopeError, open_envelope, seal_envelope},
    store::{Content, Digest, DiskError, DropOnDisk, QueueKey, Store, StoreError},
    telemetry::Topic,
    text::{counted, printable},
};

type Messages = DropOnDisk<VecDeque<(Item, Content)>>;

/// The node at which an envelope has arrived.
struct Recipient<'a> {
    node: &'a Arc<Node>,
    config: &'a Arc<RuntimeConfig>,
    keyring: &'a Keyring,
    store: &'a Arc<Store>,
}

/// The reply is for the relay, and so says nothing of what is inside.
pub(super) async fn take_envelope(
    node: Arc<Node>,
    content: DropOnDisk<Content>,
    digest: Digest,
) -> Result<(), Reply> {
    let config = node.config();
    let (Some(keyring), Some(store)) = (config.keyring(), &config.store) else {
        return Err(Reply::from(Code::Unsupported).because("only a fleet has envelopes"));
    };
    let recipient = Recipient { node: &node, config: &config, keyring, store };
    let (manifest, bodies, mut content) = recipient.open(content).await?;
    if let Err(refusal) = recipient.take(&manifest, bodies, digest).await {
        let Manifest { origin, destination, .. } = &manifest;
        let event = format!("an envelope from {origin} for {destination} must wait: {refusal}");
        node.context.log.warn(Topic::Application, Port::LOCAL, printable(event.as_bytes(), 600));
        return Err(not_now());
    }
    content.discard();
    Ok(())
}

fn not_stored(error: DiskError) -> Reply {
    StoreError::from(error).refusal()
}

impl Recipient<'_> {
    /// Gives `content` back, so that it stays as a part if the envelope has to come again.
    async fn open(
        &self,
        mut content: DropOnDisk<Content>,
    ) -> Result<(Manifest, DropOnDisk<Vec<Content>>, DropOnDisk<Content>), Reply> {
        let (config, store, own) =
            (self.config.clone(), self.store.clone(), self.keyring.own.clone());
        let opened = self.store.disk.run(self.config.limits.delivery_timeout, move || {
            let key_of = |name: &_| config.keyring()?.key_of(name);
            let opened = open_envelope(content.reader(), &own, key_of, |item, body| {
                Content::read(&store.parts, item.size, body)
                    .map(|(body, digest)| (body, digest.hash))
            });
            Ok(match opened {
                Ok((manifest, bodies)) => Ok((manifest, store.disk.guard(bodies), content)),
                Err(EnvelopeError::Disk(error)) => return Err(error),
                Err(error @ EnvelopeError::Stranger) => Err(not_now().because(error)),
                Err(error @ EnvelopeError::Bad(_)) => {
                    content.discard();
                    Err(bad_message(format_args!("the envelope is refused: {error}")))
                }
            })
        });
        opened.await.map_err(not_stored)?
    }

    /// Each error is a refusal for now.
    async fn take(
        &self,
        manifest: &Manifest,
        bodies: DropOnDisk<Vec<Content>>,
        envelope: Digest,
    ) -> Result<(), Reply> {
        let now =
            self.store.time_with(&manifest.origin.node, &self.keyring.owner, Some(manifest.time));
        let now = now.await.map_err(|error| error.refusal())?;
        let is_receipt = manifest.kind == MessageKind::Receipt;
        let is_live = |item: &Item| {
            is_receipt || !has_expired(manifest, item, self.config.limits.remember, now)
        };
        let all = manifest.items.iter().cloned().zip(bodies.into_inner());
        let (live, expired): (VecDeque<_>, VecDeque<_>) = all.partition(|(item, _)| is_live(item));
        drop(self.store.disk.guard(expired));
        let live = self.store.disk.guard(live);
        if is_receipt {
            return self.take_receipt(manifest, live).await;
        }

        if !live.is_empty() {
            check_view(manifest, &self.keyring.owner, self.node.newest_view.load(Relaxed))?;
        }
        if can_be_overtaken(manifest.kind) {
            self.store.note_lapses(manifest, is_live).await.map_err(|error| error.refusal())?;
        }
        let mut outcomes = self.deliver(manifest, live).await?.into_iter();
        let finding = |item: &Item| {
            let fate = match is_live(item).then(|| outcomes.next()).flatten() {
                None => Fate::Expired,
                Some(Ok(())) => Fate::Delivered,
                Some(Err(refusal)) => {
                    Fate::Refused(Verdict(&refusal.after(self.config.name(), None)).to_string())
                }
            };
            Finding { attempt: item.attempt, id: item.id.clone(), hash: item.hash, fate }
        };
        let receipt = EnvelopeReceipt {
            origin: manifest.origin.clone(),
            destination: manifest.destination.clone(),
            kind: manifest.kind,
            findings: manifest.items.iter().map(finding).collect(),
        };
        self.queue_receipt(&receipt, envelope, now).await
    }

    async fn deliver(
        &self,
        manifest: &Manifest,
        messages: Messages,
    ) -> Result<Vec<Result<(), Reply>>, Reply> {
        let refuse_all = |refusal: Reply| vec![Err(refusal); messages.len()];
        match manifest.kind {
            _ if messages.is_empty() => return Ok(Vec::new()),
            MessageKind::Message | MessageKind::Call | MessageKind::Answer => {}
            MessageKind::View if manifest.origin.node == self.keyring.owner => {
                return self.take_views(messages).await;
            }
            _ => return Ok(refuse_all(bad_message("no envelope of that node may hold this"))),
        }
        let custody = Custody {
            end: Some(self.config.name().clone()),
            kind: manifest.kind,
            ..Custody::default()
        };
        let with = With {
            mode: Mode::Once,
            origin: Some(manifest.origin.clone()),
            custody: Some(custody.into()),
            ..With::default()
        };
        let via = Via::default().through(&manifest.origin.node);
        let route = Route {
            destination: manifest.destination.as_str().into(),
            via,
            with,
            port: Port::LOCAL,
        };
        let opener = Opener::of_node(self.node, self.config);
        let once = match opener.end_with_ids(&route) {
            Ok(once) => once,
            Err(refusal) if is_for_later(&refusal) => return Err(refusal),
            Err(refusal) => return Ok(refuse_all(refusal)),
        };
        // The relay waits for one answer to all of them, and its loss would cut a program short.
        let deadline = Instant::now() + self.config.limits.delivery_timeout / 4;
        let goes_on = || Instant::now() < deadline && !self.node.context.shutdown.is_draining();
        once.deliver_opened(opener.sink_context(&route).into(), messages, goes_on).await
    }

    async fn take_views(&self, views: Messages) -> Result<Vec<Result<(), Reply>>, Reply> {
        let mut outcomes = Vec::new();
        for text in self.read_all(views).await? {
            let (done, outcome) = oneshot::channel();
            self.node.receive(Visitor::View(String::from_utf8_lossy(&text).into(), done));
            let Ok(Ok(outcome)) = timeout(self.config.limits.delivery_timeout / 2, outcome).await
            else {
                return Err(not_now().because("the node is busy with another view"));
            };
            outcomes.push(outcome.map_err(bad_message));
        }
        Ok(outcomes)
    }

    /// For receipts and views. A longer one is cut, and then cannot be read.
    async fn read_all(&self, messages: Messages) -> Result<Vec<Vec<u8>>, Reply> {
        const LARGEST: u64 = 16 << 20;
        let read = move || messages.iter().map(|(_, content)| content.to_bytes(LARGEST)).collect();
        self.store.disk.run(self.config.limits.stall_timeout, read).await.map_err(not_stored)
    }

    async fn take_receipt(&self, manifest: &Manifest, receipts: Messages) -> Result<(), Reply> {
        let end = &manifest.origin.node;
        for body in self.read_all(receipts).await? {
            let Some(EnvelopeReceipt { origin, destination, kind, findings }) =
                from_postcard(&body)
            else {
                continue;
            };
            let shown = printable(destination.as_bytes(), 200);
            // Only a queue that ends at the node which has signed this is looked at.
            let queue = QueueKey { destination, origin, end: end.clone(), kind };
            let view_claim = match kind {
                MessageKind::View => Some(self.store.claim_view_queue(end).await?),
                _ => None,
            };
            let news = self.store.settle(queue, findings).await.map_err(|error| error.refusal())?;
            let count = news.iter().filter(|finding| finding.fate == Fate::Delivered).count();
            if let Some(claim) = view_claim {
                self.node.receive(Visitor::ViewReceipt(end.clone(), news, claim));
            } else if count > 0 {
                let event =
                    format!("{end} has confirmed {} for {shown}", counted(count, "message"));
                self.node.context.log.info(Topic::Store, Port::LOCAL, event);
            }
        }
        Ok(())
    }

    /// Copies of an `envelope` share the receipt that still waits here.
    async fn queue_receipt(
        &self,
        receipt: &EnvelopeReceipt,
        envelope: Digest,
        now: Timestamp,
    ) -> Result<(), Reply> {
        let end = &receipt.origin.node;
        let Some(recipient) = self.keyring.key_of(end) else { return Ok(()) };
        let inside = QueueKey::between(self.config.name(), end, MessageKind::Receipt);
        let queue = QueueKey { kind: MessageKind::Receipt, ..lane(self.keyring, &inside) };
        let id = envelope.short_hash().into_bytes();
        let waiting = self.store.waiting_hash(queue.clone(), id.clone()).await;
        if waiting.map_err(|error| error.refusal())?.is_some() {
            return Ok(());
        }
        let body = to_postcard(receipt);
        let Digest { size, hash } = Digest::of(&body);
        let item =
            Item { attempt: 0, id: id.clone(), name: None, expires: now, size, hash: hash.into() };
        let manifest = Manifest {
            recipient: recipient.0,
            origin: inside.origin,
            destination: inside.destination,
            kind: MessageKind::Receipt,
            time: now,
            after_view: 0,
            items: vec![item],
        };
        let mut sealed = Vec::new();
        seal_envelope(&manifest, &self.keyring.own, [Ok(&body[..])], &mut sealed)
            .map_err(|error| not_now().because(error))?;
        self.store.enqueue_own(queue, id, sealed).await
    }
}
