//! One reply for each command, in order, whether it comes from this node or from the far end.

use std::collections::VecDeque;

use crate::protocol::Reply;

/// Replies that may wait behind bodies which the far end has yet to answer.
const MOST_HELD: usize = 256;

/// Holds this node's own replies until the bodies before them are answered.
#[derive(Debug, Default)]
pub(super) struct ReplyOrder {
    begun: u64,
    answered: u64,
    /// `None` while it is empty, as it is on nearly every connection.
    held: Option<Box<Held>>,
}

/// Replies, each of which waits until so many bodies are answered.
#[derive(Debug, Default)]
struct Held(VecDeque<(u64, Reply)>);

impl ReplyOrder {
    /// Bodies that have gone to an outlet, or are on their way there, and have no answer.
    pub(super) fn owed(&self) -> u64 {
        self.begun - self.answered
    }

    pub(super) fn has_room(&self) -> bool {
        self.held.as_ref().is_none_or(|held| held.0.len() < MOST_HELD)
    }

    pub(super) fn begin(&mut self, bodies: u64) {
        self.begun += bodies;
    }

    /// The newest body will get no answer from its outlet.
    pub(super) fn withdraw(&mut self) {
        self.begun -= 1;
    }

    /// Gives `reply` back if it is due now, and else keeps it for [`Self::answer`].
    pub(super) fn push(&mut self, reply: Reply) -> Option<Reply> {
        if self.owed() == 0 {
            return Some(reply);
        }
        self.held.get_or_insert_default().0.push_back((self.begun, reply));
        None
    }

    /// How many bodies may be answered before a held reply is due.
    pub(super) fn until_held(&self) -> u64 {
        self.held
            .as_ref()
            .and_then(|held| held.0.front())
            .map_or(u64::MAX, |(after, _)| after - self.answered)
    }

    /// Counts answers that have been written, and gives `write` the replies that waited for them.
    pub(super) fn answer(&mut self, bodies: u64, mut write: impl FnMut(&Reply)) {
        self.answered += bodies;
        while self.until_held() == 0
            && let Some((_, reply)) = self.held.as_mut().and_then(|held| held.0.pop_front())
        {
            write(&reply);
            self.held.take_if(|held| held.0.is_empty());
        }
    }
}
