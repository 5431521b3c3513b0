//! When a store offers a queue again, and when it gives the queue's messages up.

use std::time::Duration;

use super::health::Backoff;
use crate::protocol::{FailureKind, MessageKind, Mode, Reply};

/// What follows the refusal of a store's session.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum NextTry {
    AtOnce(Mode),
    AfterPause,
    Never,
}

impl NextTry {
    /// Later stores may take the messages only when no path at all leads to the end.
    pub(crate) const FIRST_MODE: Mode = Mode::Once;

    pub(crate) fn after(kind: MessageKind, mode: Mode, refusal: &Reply) -> Self {
        match (refusal.failure_kind(), mode) {
            // No later store takes one from a relay.
            (FailureKind::Temporary, _) if kind == MessageKind::Envelope => Self::AfterPause,
            (FailureKind::Temporary, Self::FIRST_MODE) => Self::AtOnce(Mode::Hold),
            (FailureKind::Temporary, _) => Self::AfterPause,
            (FailureKind::Final | FailureKind::Unknown, _) => Self::Never,
        }
    }

    /// The pauses of a queue that does not move.
    pub(crate) fn pauses() -> Backoff {
        Backoff::up_to(Duration::from_secs(30))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Code;

    #[test]
    fn an_outage_is_tried_with_later_stores_and_then_waited_out() {
        let after = |mode, code: Code| NextTry::after(MessageKind::Message, mode, &code.into());
        assert_eq!(after(NextTry::FIRST_MODE, Code::Unreachable), NextTry::AtOnce(Mode::Hold));
        assert_eq!(after(Mode::Hold, Code::Unreachable), NextTry::AfterPause);
        assert_eq!(after(NextTry::FIRST_MODE, Code::NoRoute), NextTry::Never);
        assert_eq!(after(Mode::Hold, Code::Forbidden), NextTry::Never);
    }

    #[test]
    fn a_relay_offers_an_envelope_to_no_later_store() {
        let next =
            NextTry::after(MessageKind::Envelope, NextTry::FIRST_MODE, &Code::Unreachable.into());
        assert_eq!(next, NextTry::AfterPause);
    }
}
