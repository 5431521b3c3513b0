//! Relays that do what they like with the envelopes and receipts in their stores.

use std::{io::Read, sync::Arc, time::Duration};

use fastrand::Rng;
use tokio::time::sleep;

use super::{NODES, REMEMBER, World, keys::name_of};
use crate::{
    protocol::{History, MessageKind, Via},
    store::{Batch, Confirmed, Content, Digest, NewMessage, QueueKey, Store, StoredBody},
};

/// An envelope that a relay has kept for itself.
#[derive(Clone)]
pub(in crate::node::simulation) struct Loot {
    relay: usize,
    key: QueueKey,
    via: Via,
    id: Vec<u8>,
    bytes: Vec<u8>,
}

impl World {
    /// Goes on until the world is healed, and gives all that it has seen.
    pub(in crate::node::simulation) async fn tamper(self: Arc<Self>) -> Vec<Loot> {
        let (mut random, mut seen) = (self.random(), Vec::<Loot>::new());
        while !self.state.lock().healed {
            sleep(Duration::from_millis(random.u64(..500))).await;
            if let Some(old) = random.choice(&seen).filter(|_| random.u8(..12) == 0) {
                self.plant(old.clone(), "replayed").await;
            }
            let Some(mut loot) = self.take_envelope(random.usize(..NODES), &mut random).await
            else {
                continue;
            };
            seen.push(loot.clone());
            let at = random.usize(..loot.bytes.len().max(1));
            match random.u8(..6) {
                0 => self.count("envelopes dropped"),
                1 => {
                    self.plant(loot.clone(), "repeated").await;
                    self.plant(loot, "repeated").await;
                }
                2 => {
                    loot.bytes.truncate(at);
                    self.plant(loot, "truncated").await;
                }
                3 if !loot.bytes.is_empty() => {
                    loot.bytes[at] ^= 1 << random.u8(..8);
                    self.plant(loot, "altered").await;
                }
                4 => {
                    loot.key.end = name_of(random.usize(..NODES));
                    loot.key.destination = format!("{}/lane", loot.key.end);
                    self.plant(loot, "misdirected").await;
                }
                _ => self.plant(loot, "moved to the end").await,
            }
        }
        seen
    }

    /// Waits until the destinations may have forgotten every id.
    pub(in crate::node::simulation) async fn replay_late(&self, seen: Vec<Loot>) {
        if !seen.is_empty() && self.network.limits.remember == REMEMBER {
            sleep(REMEMBER + Duration::from_secs(30)).await;
        }
        for loot in seen {
            self.plant(loot, "replayed late").await;
        }
    }

    fn store_of(&self, node: usize) -> Option<Arc<Store>> {
        self.life(node)?.node.config().store.clone()
    }

    async fn take_envelope(&self, relay: usize, random: &mut Rng) -> Option<Loot> {
        let store = self.store_of(relay)?;
        let mut heads = Vec::new();
        for queue in store.waiting_queues().await.ok()?.0 {
            let head = store.head(queue).await.ok()?;
            heads.extend(head.filter(|head| head.key.kind == MessageKind::Envelope));
        }
        let head = random.choice(heads)?;
        let envelope = random.choice(store.next_messages(&head, 0, Batch::Session).await.ok()?)?;
        let mut bytes = Vec::new();
        envelope.body.reader().ok()?.read_to_end(&mut bytes).ok()?;
        let has_file = matches!(envelope.body, StoredBody::File(_));
        let taken = Confirmed { seq: envelope.seq, is_handed_on: false, has_file };
        store.drop_confirmed(&head, &[taken]).await.ok()?;
        Some(Loot { relay, key: head.key, via: head.via, id: envelope.label.id?, bytes })
    }

    /// Queues it with a fresh expiry and a hash that fits, so that only its destination can object.
    async fn plant(&self, Loot { relay, key, via, id, bytes }: Loot, how: &str) {
        let Some(store) = self.store_of(relay) else { return };
        let now = store.wall_time();
        let history =
            History { first_store: key.origin.node.clone(), since: now, expires: now + 20_000 };
        let digest = Digest::of(&bytes);
        let message = NewMessage {
            id,
            name: None,
            history,
            is_repeat: true,
            digest,
            body: Content::Bytes(bytes),
        };
        let queued = store.enqueue(key, via, None, now, vec![message]).await;
        self.count_if(&format!("envelopes {how}"), queued.iter().all(Result::is_ok));
    }
}
