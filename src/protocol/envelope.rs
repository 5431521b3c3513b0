//! What an envelope says about its messages, and the bodies of receipts and of answers.
//!
//! All of these are written in the Postcard format, so the order of their fields is fixed.

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    kind::MessageKind,
    label::{Label, Timestamp},
    origin::Origin,
};

/// The signed list of an envelope's messages, whose bodies follow it in order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Manifest {
    /// The key of the node that may open it, so that this node cannot pass it on to another.
    pub(crate) recipient: [u8; 32],
    pub(crate) origin: Origin,
    pub(crate) destination: String,
    pub(crate) kind: MessageKind,
    /// When it was sealed, on the clock that the two nodes share.
    pub(crate) time: Timestamp,
    /// The number of a view that was on its way when the owner sealed this, or else 0.
    pub(crate) after_view: u64,
    pub(crate) items: Vec<Item>,
}

/// One message of an envelope.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Item {
    /// Its number in its origin's store, which `queue --retry` changes.
    pub(crate) attempt: i64,
    pub(crate) id: Vec<u8>,
    pub(crate) name: Option<Vec<u8>>,
    pub(crate) expires: Timestamp,
    pub(crate) size: u64,
    pub(crate) hash: [u8; 32],
}

/// What became of the messages of one envelope, whose manifest has the first three fields too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct EnvelopeReceipt {
    pub(crate) origin: Origin,
    pub(crate) destination: String,
    pub(crate) kind: MessageKind,
    pub(crate) findings: Vec<Finding>,
}

/// What became of one [`Item`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Finding {
    pub(crate) attempt: i64,
    pub(crate) id: Vec<u8>,
    pub(crate) hash: [u8; 32],
    pub(crate) fate: Fate,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Fate {
    Delivered,
    /// By its destination's clock, which may be ahead of its origin's.
    Expired,
    /// For good, with the verdict.
    Refused(String),
}

/// The body of a message that answers a queued call.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CallAnswer {
    pub(crate) origin: Origin,
    pub(crate) destination: String,
    pub(crate) id: Vec<u8>,
    pub(crate) output: CallOutput,
}

/// How a program has ended, and what it has written.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct CallOutput {
    /// It is the first byte, which a store reads alone.
    pub(crate) status: u8,
    /// The program wrote more than [`Self::LARGEST`].
    pub(crate) is_cut: bool,
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: Vec<u8>,
}

impl CallOutput {
    /// Of both outputs together.
    pub(crate) const LARGEST: usize = 1 << 20;
}

impl Manifest {
    /// The most bytes of a manifest, a receipt or an answer.
    pub(crate) const LARGEST: u64 = 4 << 20;
    pub(crate) const MOST_ITEMS: usize = 1000;

    /// The most bytes in all the bodies of an envelope that has several, and in each of them.
    pub(crate) const LARGEST_BATCH: u64 = 1 << 20;
    pub(crate) const LARGEST_IN_BATCH: u64 = 64 * 1024;

    /// Whether it keeps to its limits, and has only what a session could have carried.
    pub(crate) fn is_sound(&self) -> bool {
        let size = self.items.iter().fold(0, |sum, item| item.size.saturating_add(sum));
        let is_batch = size <= Self::LARGEST_BATCH
            && self.items.iter().all(|item| item.size <= Self::LARGEST_IN_BATCH);
        (1..=Self::MOST_ITEMS).contains(&self.items.len())
            && (self.items.len() == 1 || is_batch)
            && self.items.iter().all(|item| item.label().check().is_ok())
            && Label::is_text(self.destination.as_bytes())
    }
}

impl Item {
    pub(crate) fn label(&self) -> Label {
        Label {
            id: Some(self.id.clone()),
            name: self.name.clone(),
            attempt: Some(self.attempt),
            ..Label::default()
        }
    }
}

pub(crate) fn to_postcard(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("each list has a known length")
}

pub(crate) fn from_postcard<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::from_bytes(bytes).ok()
}
