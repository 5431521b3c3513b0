//! The one interface to all that takes a message at a node.

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use super::{answer::AnswerSender, batch::Whole, budget::Budget};
use crate::{
    engine::{Answer, hop_timeout},
    network::Limits,
    protocol::{Code, FailureKind, Label, Name, Origin, Port, Reply, Via},
    telemetry::RateLimitedLog,
    transport::BoxFuture,
};

/// Takes one message. [`App::begin`](super::App::begin) makes it, and dropping it before
/// [`finish`](Self::finish) delivers nothing. Each error is the sender's reply.
pub(super) trait Sink: Send {
    /// `chunk` is still escaped. `size` is that of the body so far, unescaped.
    fn write(&mut self, chunk: &[u8], size: u64) -> Result<(), Reply>;

    /// Ready when the sink has room for another chunk.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Reply>> {
        Poll::Ready(Ok(()))
    }

    /// Delivers the message, which is now whole.
    fn finish(self: Box<Self>) -> Outcome;
}

/// What becomes of a message.
pub(super) enum Outcome {
    Known(Result<(), Reply>),
    Pending(BoxFuture<Answer>),
    /// It is to be delivered with others, which share its syncs.
    Batched(Whole),
}

impl Outcome {
    pub(super) fn later(work: impl Future<Output = Result<(), Reply>> + Send + 'static) -> Self {
        Self::Pending(Box::pin(async { work.await.into() }))
    }
}

/// Whom a session's messages are for, and how they came.
#[derive(Clone, Debug)]
pub(crate) struct Heading {
    pub(crate) node: Name,
    pub(crate) destination: Box<str>,
    /// Every node that they passed, this one last.
    pub(crate) path: Via,
    /// `None` if it is unknown.
    pub(crate) origin: Option<Origin>,
    /// Of one message in a session with ids.
    pub(crate) label: Option<Arc<Label>>,
}

impl Heading {
    pub(super) fn id(&self) -> Option<&[u8]> {
        self.label.as_ref()?.id.as_deref()
    }

    pub(super) fn name(&self) -> Option<&[u8]> {
        self.label.as_ref()?.name.as_deref()
    }

    /// The origin's node, or else the first that the path claims.
    pub(super) fn first_node(&self) -> &str {
        let claimed = || self.path.nodes().next().unwrap_or_default();
        self.origin.as_ref().map_or_else(claimed, |origin| origin.node.as_str())
    }
}

/// What the sinks of one session share.
#[derive(Clone)]
pub(crate) struct SinkContext {
    pub(crate) heading: Heading,
    pub(crate) port: Port,
    pub(crate) limits: Arc<Limits>,
    /// The node's held bodies that are not yet whole.
    pub(crate) arriving: Arc<Budget>,
    /// The whole ones that wait for this port's receiver.
    pub(crate) waiting: Arc<Budget>,
    /// The node's whole bodies that wait for a batch.
    pub(crate) batched: Arc<Budget>,
    pub(crate) log: Arc<RateLimitedLog>,
    /// For a sender who has asked for the application's output.
    pub(crate) answer: Option<AnswerSender>,
}

impl SinkContext {
    /// This node's share of `timeout`.
    pub(super) fn share_of(&self, timeout: Duration) -> Duration {
        hop_timeout(timeout, self.heading.path.hops() - 1)
    }

    /// How long a whole message may take to be delivered.
    pub(super) fn delivery_timeout(&self) -> Duration {
        self.share_of(self.limits.delivery_timeout)
    }
}

pub(super) fn failed(reason: impl fmt::Display) -> Reply {
    Reply::from(Code::ApplicationFailed).because(reason)
}

/// For a failure that is not the message's own, so that a later try may succeed.
pub(super) fn failed_for_now(reason: impl fmt::Display) -> Reply {
    failed(reason).of_kind(FailureKind::Temporary)
}

/// For work that was started, cannot be called back, and has not finished in time.
pub(super) fn unconfirmed(reason: impl fmt::Display) -> Reply {
    Reply::from(Code::Unconfirmed).because(reason)
}
