//! The rules of envelopes: when one is made, how long it is good for, and what a refusal tells.

use std::time::Duration;

use super::{
    once::{after, bad_message},
    session::Route,
};
use crate::protocol::{
    Code, FailureKind, Item, Manifest, MessageKind, Mode, Name, Reason, Reply, Timestamp,
};

const REFUSED_BEFORE: &str = "it has refused another copy of this message";

/// A relay that lacks an envelope has most likely delivered it. The receipt gets so long to come.
pub(crate) const FOR_THE_RECEIPT: Duration = Duration::from_secs(5);

impl Route {
    /// Whether the session carries envelopes, which go without a seal so that a store can take them.
    pub(crate) fn is_for_envelopes(&self) -> bool {
        self.with.mode.has_ids() && self.with.custody().kind.is_encrypted()
    }

    /// Whether the session must not move to another path, where another relay might take the rest.
    /// An origin gives each relay a queue's envelopes from the oldest on, and so they keep their order.
    pub(super) fn keeps_to_one_store(&self) -> bool {
        self.is_for_envelopes() && self.with.mode == Mode::Hold
    }

    /// Whether no store on the way may take the messages from their `holder`. A relay that handed
    /// some envelopes on could then deliver later ones first.
    pub(super) fn stays_with(&self, holder: &Name) -> bool {
        let is_origin = self.with.origin.as_ref().is_some_and(|origin| origin.node == *holder);
        self.is_for_envelopes() && !is_origin
    }
}

/// Whether a queue of this `kind` goes into envelopes after the `refusal` of its sealed session.
/// A destination that has answered for itself would say the same to an envelope.
pub(crate) fn needs_envelope(kind: MessageKind, refusal: &Reply) -> bool {
    refusal.code == Code::Unreachable && !kind.is_encrypted()
}

/// Whether a message that was queued `since` then has waited for a quarter of its time. Its relay
/// may be withholding it, so another is tried.
pub(crate) fn is_overdue(since: Timestamp, expires: Timestamp, now: Timestamp) -> bool {
    now.saturating_sub(since) > expires.saturating_sub(since) / 4
}

/// Whether a `step` of the clock that two nodes share takes so much of its messages' time that an
/// envelope is better sealed again.
pub(crate) fn outdates_envelopes(step: Timestamp, hold: Duration) -> bool {
    step > after(0, hold / 4)
}

/// No message outlives the record of its id, which lasts for `remember`.
pub(crate) fn has_expired(
    manifest: &Manifest,
    item: &Item,
    remember: Duration,
    now: Timestamp,
) -> bool {
    item.expires.min(after(manifest.time, remember)) <= now
}

/// Whether an expired message of this `kind` must not follow a later one. Only an application
/// can tell the order of what it gets.
pub(crate) fn can_be_overtaken(kind: MessageKind) -> bool {
    matches!(kind, MessageKind::Message | MessageKind::Call)
}

/// An envelope overtakes the earlier messages that have expired since this time. Any that seem older
/// were sealed by a clock that has been set right since, and come again.
pub(crate) fn earliest_overtaken(manifest: &Manifest, hold: Duration) -> Timestamp {
    manifest.time.saturating_sub(after(0, hold))
}

/// For a message that has expired in its envelope, and comes again after a later one.
pub(crate) fn overtaken() -> Reply {
    bad_message(Reason::Overtaken)
}

/// Whether the destination leaves an envelope with the relay after this refusal of one of its
/// messages. It may yet get a view that allows the message.
pub(crate) fn is_for_later(refusal: &Reply) -> bool {
    matches!(refusal.code, Code::NoRoute | Code::Forbidden)
        || refusal.failure_kind() == FailureKind::Temporary
}

/// What the `owner` sends after a change is meant for the new settings, so it waits for that view.
pub(crate) fn check_view(manifest: &Manifest, owner: &Name, newest: u64) -> Result<(), Reply> {
    if manifest.origin.node == *owner && manifest.after_view > newest {
        return Err(not_now().because(format_args!("view {} must come first", manifest.after_view)));
    }
    Ok(())
}

/// All that the relay hears of such a refusal, whose reason could name the message.
pub(crate) fn not_now() -> Reply {
    let refusal = Reply::from(Code::ApplicationFailed).of_kind(FailureKind::Temporary);
    refusal.because("it cannot take the envelope now, and its log says why")
}

/// Without this, a relay could have a program run again at will, for a message that it has refused.
pub(crate) fn refused_before() -> Reply {
    bad_message(REFUSED_BEFORE)
}

/// Whether a `verdict` says less than that on the first copy.
pub(crate) fn is_refused_before(verdict: &str) -> bool {
    verdict.ends_with(REFUSED_BEFORE)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seal::envelope::tests::manifest_for;

    #[test]
    fn a_message_expires_when_it_says_or_before_its_id_is_forgotten() {
        let manifest = manifest_for(b"");
        let has_expired_at = |now, remember| {
            has_expired(&manifest, &manifest.items[0], Duration::from_millis(remember), now)
        };
        assert!(!has_expired_at(8, 100) && has_expired_at(9, 100));
        assert!(!has_expired_at(6, 2) && has_expired_at(7, 2));
    }

    #[test]
    fn only_a_destination_out_of_reach_gets_an_envelope() {
        assert!(needs_envelope(MessageKind::Call, &Code::Unreachable.into()));
        assert!(!needs_envelope(MessageKind::Message, &Code::OverLimit.into()));
        assert!(!needs_envelope(MessageKind::Envelope, &Code::Unreachable.into()));
    }
}
