//! What the messages of a session with ids, or of a queue, are.

use serde::{Deserialize, Serialize};

/// Stores and envelopes hold these numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum MessageKind {
    /// For an application. A queued push is one of these.
    #[default]
    Message = 0,
    /// From a later store to the first, on a message that it has given up.
    Report = 1,
    /// For a program whose status and output go back to the caller's store.
    Call = 2,
    /// The status and output of such a program.
    Answer = 3,
    /// Another node's, which this one cannot read.
    Envelope = 4,
    /// From the owner of a fleet. It travels only inside an envelope.
    View = 5,
    /// What became of the messages of an envelope. It is queued as an envelope of its own.
    Receipt = 6,
}

impl MessageKind {
    pub(crate) const ALL: [Self; 7] = [
        Self::Message,
        Self::Report,
        Self::Call,
        Self::Answer,
        Self::Envelope,
        Self::View,
        Self::Receipt,
    ];

    /// Its word in `WITH`.
    pub(super) fn word(self) -> Option<&'static str> {
        match self {
            Self::Message => None,
            Self::Report => Some("for=store"),
            Self::Call => Some("call"),
            Self::Answer => Some("for=caller"),
            Self::Envelope | Self::View | Self::Receipt => Some("for=key"),
        }
    }

    /// Whether its body is encrypted to the node where it ends, so that it needs no seal.
    pub(crate) fn is_encrypted(self) -> bool {
        matches!(self, Self::Envelope | Self::Receipt)
    }

    /// Whether it is the node's own business, which no operator needs to see.
    pub(crate) fn is_hidden(self) -> bool {
        matches!(self, Self::View | Self::Receipt)
    }

    /// Whether one that cannot be delivered is simply dropped, since it is made again if need be.
    pub(crate) fn is_expendable(self) -> bool {
        self.is_encrypted() || self.is_hidden()
    }
}
