//! Port 0 for a Rust program: messages are handed over, and the program says what became of them.

use std::{fmt, io, sync::Arc};

use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout_at},
};

use super::{
    answer::AnswerSender,
    held::{Form, HeldBody, held},
    sink::{Heading, Outcome, Sink, SinkContext, failed, failed_for_now, unconfirmed},
};
use crate::protocol::{AnswerFrame, Origin, Reply};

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
    heading: Heading,
    body: HeldBody,
    answer: Option<AnswerSender>,
    verdict: oneshot::Sender<Result<(), Reply>>,
}

impl Delivery {
    /// The message, unescaped.
    pub fn body(&self) -> &[u8] {
        &self.body.bytes
    }

    /// What the sender wrote after `TO:`.
    pub fn destination(&self) -> &str {
        &self.heading.destination
    }

    /// The nodes that the message passed, this one last.
    pub fn path(&self) -> impl Iterator<Item = &str> {
        self.heading.path.nodes()
    }

    /// Where the message entered the network, as `NODE` or `NODE:PORT`, if that is known.
    pub fn origin(&self) -> Option<String> {
        self.heading.origin.as_ref().map(Origin::to_string)
    }

    /// The id of a message that came with one. No other message with it is handed over, unless this
    /// one is rejected.
    pub fn id(&self) -> Option<&[u8]> {
        self.heading.id()
    }

    /// The name that its sender gave it. It is any text, and no safe path.
    pub fn name(&self) -> Option<&[u8]> {
        self.heading.name()
    }

    /// Whether the sender is waiting for an [`answer`](Self::answer).
    pub fn wants_answer(&self) -> bool {
        self.answer.is_some()
    }

    /// Sends `bytes` back as standard output, and waits while the sender is not reading. The answer
    /// is whole, with status 0, at [`accept`](Self::accept).
    ///
    /// It fails if the sender did not ask for an answer, or no longer waits for it.
    pub async fn answer(&self, bytes: &[u8]) -> io::Result<()> {
        let sender = self.answer.as_ref().filter(|_| !self.verdict.is_closed());
        sender.ok_or(io::ErrorKind::BrokenPipe)?.pass_on(bytes, AnswerFrame::Out).await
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
            return Err(failed_for_now("the program is not taking messages"));
        };
        let (verdict, outcome) = oneshot::channel();
        let (heading, answer) = (context.heading.clone(), context.answer.clone());
        slot.send(Delivery { heading, body, answer, verdict });
        let accepted = async {
            outcome.await.unwrap_or_else(|_| Err(failed("the program dropped the message")))?;
            if let Some(answer) = &context.answer {
                // It fails only if the sender has gone.
                _ = answer.send(AnswerFrame::Exit(0)).await;
            }
            Ok(())
        };
        let late = |_| Err(unconfirmed("the program has not answered"));
        timeout_at(deadline, accepted).await.unwrap_or_else(late)
    }
}
