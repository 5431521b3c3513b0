//! Nothing overtakes a failed message that has an id. Its sender offers it again, before the rest.

use super::upstream::Answer;
use crate::protocol::{Code, Mode};

/// Follows the answers of one session, for whoever takes its messages ahead of them.
#[derive(Debug)]
pub(crate) struct InOrder {
    mode: Mode,
    has_failed: bool,
}

impl InOrder {
    pub(crate) fn new(mode: Mode) -> Self {
        Self { mode, has_failed: false }
    }

    /// Whether a failed message is the last of such a session.
    pub(super) fn ends_at_failure(mode: Mode) -> bool {
        mode.has_ids()
    }

    pub(crate) fn may_try_next(&self) -> bool {
        !self.has_failed
    }

    /// The answer to the next message, which is `None` if that was not tried.
    #[inline]
    pub(crate) fn settle(&mut self, answer: Option<Answer>) -> Answer {
        let answer = answer.unwrap_or_else(|| Answer::Refused(Code::NoSession.into()));
        self.has_failed |= matches!(answer, Answer::Refused(_)) && Self::ends_at_failure(self.mode);
        answer
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_failure_with_ids_stops_the_later_messages() {
        for (mode, goes_on) in [(Mode::Messages, true), (Mode::Once, false), (Mode::Hold, false)] {
            let mut order = InOrder::new(mode);
            order.settle(Some(Answer::Confirmed(1)));
            assert!(order.may_try_next());
            order.settle(Some(Answer::Refused(Code::ApplicationFailed.into())));
            assert_eq!(order.may_try_next(), goes_on);
            assert_eq!(order.settle(None), Answer::Refused(Code::NoSession.into()));
        }
    }
}
