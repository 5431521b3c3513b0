//! Port 0 for a Rust program: messages are handed over, and the program says what became of them.

use std::{fmt, sync::Arc};

use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout_at},
};

use super::{
    held::{Form, HeldBody, held},
    sink::{Envelope, Outcome, Sink, SinkContext, failed, unconfirmed},
};
use crate::protocol::Reply;

/// The messages that reach one node's port 0. See [`DaemonBuilder::mailbox`].
///
/// [`DaemonBuilder::mailbox`]: crate::DaemonBuilder::mailbox
#[derive(Debug)]
pub struct Mailbox(mpsc::Receiver<Delivery>);

impl Mailbox {
    /// Waits for the next message. Gives `None` once the node has stopped.
    pub async fn recv(&mut self) -> Option<Delivery> {
        self.0.recv().await
    }
}

/// One whole message, whose sender is waiting to hear what became of it.
///
/// Dropping it counts as [`reject`](Self::reject).
#[derive(Debug)]
#[must_use = "the sender gets 402 unless the message is accepted"]
pub struct Delivery {
    envelope: Envelope,
    body: HeldBody,
    verdict: oneshot::Sender<Result<(), Reply>>,
}

impl Delivery {
    /// The message, unescaped.
    pub fn body(&self) -> &[u8] {
        &self.body.bytes
    }

    /// What the sender wrote after `TO:`.
    pub fn destination(&self) -> &str {
        &self.envelope.destination
    }

    /// The nodes that the message passed, this one last.
    pub fn path(&self) -> impl Iterator<Item = &str> {
        self.envelope.path.nodes()
    }

    /// Confirms the message to its sender, and gives up its bytes.
    pub fn accept(self) -> Vec<u8> {
        // A sender that has stopped waiting was told 401.
        _ = self.verdict.send(Ok(()));
        self.body.bytes
    }

    /// Answers the sender with 402 and `reason`.
    pub fn reject(self, reason: impl fmt::Display) {
        _ = self.verdict.send(Err(failed(reason)));
    }
}

/// The node's end of a [`Mailbox`].
#[derive(Clone, Debug)]
pub(crate) struct MailboxSender(mpsc::Sender<Delivery>);

impl MailboxSender {
    pub(crate) fn with_mailbox() -> (Self, Mailbox) {
        let (sender, receiver) = mpsc::channel(64);
        (Self(sender), Mailbox(receiver))
    }

    pub(super) fn begin(&self, context: &Arc<SinkContext>) -> Box<dyn Sink> {
        let mailbox = self.clone();
        held(context, Form::Unescaped, |context, body| {
            Outcome::later(mailbox.deliver(context, body))
        })
    }

    async fn deliver(self, context: Arc<SinkContext>, body: HeldBody) -> Result<(), Reply> {
        let deadline = Instant::now() + context.delivery_timeout();
        let Ok(Ok(slot)) = timeout_at(deadline, self.0.reserve()).await else {
            return Err(failed("the program is not taking messages"));
        };
        let (verdict, outcome) = oneshot::channel();
        slot.send(Delivery { envelope: context.envelope.clone(), body, verdict });
        match timeout_at(deadline, outcome).await {
            Ok(verdict) => {
                verdict.unwrap_or_else(|_| Err(failed("the program dropped the message")))
            }
            Err(_) => Err(unconfirmed("the program has not answered")),
        }
    }
}
