//! Stops a loop through a peer that does not know `VIA`.
//!
//! Such a peer drops the list of nodes, so each turn of the loop looks like a new sender. What
//! gives it away is that offers for one destination pile up, and none of them is answered.

use crate::protocol::{Code, Reply};

/// Judges the offers to one peer.
#[derive(Clone, Copy, Default)]
pub(crate) struct LoopGuard {
    /// `None` until the peer has answered a `VIA`.
    pub(crate) peer_hides_loops: Option<bool>,
}

impl LoopGuard {
    pub(crate) fn counts_offers(self) -> bool {
        self.peer_hides_loops != Some(false)
    }

    /// `Some` if a new offer must wait until one of the `unanswered` is answered, with its refusal
    /// in case none is. That is a 400, which ends the old session, because a peer that is only
    /// stuck looks just the same. The other arguments are the node's limits.
    pub(crate) fn holds_back(
        self,
        unanswered: usize,
        hops: usize,
        connections: usize,
    ) -> Option<Reply> {
        let most = hops.min(connections.div_ceil(4));
        if self.peer_hides_loops != Some(true) || unanswered < most {
            return None;
        }
        Some(Reply::from(Code::Unreachable).because(format_args!(
            "likely a loop: {most} sessions for it are unanswered at a peer that does not know VIA"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_offers_that_pile_up_at_a_peer_without_via_are_held_back() {
        let holds = |peer_hides_loops, unanswered, connections| {
            LoopGuard { peer_hides_loops }.holds_back(unanswered, 32, connections).is_some()
        };
        assert!(holds(Some(true), 32, 1000) && !holds(Some(true), 31, 1000));
        assert!(holds(Some(true), 3, 10) && !holds(Some(true), 2, 10));
        assert!(!holds(Some(false), 999, 10) && !holds(None, 999, 10));
    }
}
