//! Whole messages that go to disk together, so that they share their syncs.

use std::{iter, sync::Arc};

use super::{inbox::Inbox, once::Incoming, sink::SinkContext, spool::Spool};
use crate::{engine::Answer, transport::BoxFuture};

/// A message that waits for its batch.
pub(super) enum Whole {
    /// For an inbox, with no id.
    File(Arc<Inbox>, Spool<Inbox>),
    WithId(Arc<Incoming>, Spool<Incoming>),
}

impl Whole {
    /// Its memory, and more for an open file, so that one bound serves for both.
    pub(super) fn weight(&self) -> u64 {
        let (memory, has_file) = match self {
            Self::File(_, spool) => (spool.memory(), spool.has_file()),
            Self::WithId(_, spool) => (spool.memory(), spool.has_file()),
        };
        memory as u64 + if has_file { 256 * 1024 } else { 512 }
    }

    /// A file costs a sync of its own, so a long batch of those would only delay its answers.
    pub(super) fn longest_batch(&self) -> usize {
        match self {
            Self::WithId(message, _) if !message.is_for_inbox() => 2048,
            _ => 256,
        }
    }

    /// Delivers this and the `rest` of its session's batch. In a session with ids, the messages
    /// after the last answer were not tried.
    pub(super) fn deliver(
        self,
        rest: impl Iterator<Item = Self>,
        context: Arc<SinkContext>,
    ) -> BoxFuture<Vec<Answer>> {
        match self {
            Self::File(inbox, first) => {
                let rest = rest.filter_map(|whole| match whole {
                    Self::File(_, spool) => Some(spool),
                    Self::WithId(..) => None,
                });
                let outcomes = inbox.deliver_all(context, iter::once(first).chain(rest).collect());
                Box::pin(async { outcomes.await.into_iter().map(Answer::from).collect() })
            }
            Self::WithId(message, first) => {
                let rest = rest.filter_map(|whole| match whole {
                    Self::WithId(message, spool) => Some((message, spool)),
                    Self::File(..) => None,
                });
                let once = message.once.clone();
                Box::pin(
                    once.deliver_all(context, iter::once((message, first)).chain(rest).collect()),
                )
            }
        }
    }
}
