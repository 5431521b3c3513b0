//! Sending messages with ids: one session after another, until each has its receipt.

use std::{io, time::Duration};

use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

use super::{
    Client, ClientError,
    message::{Message, Receipt},
    outgoing::Outgoing,
    pipeline::{Pipeline, Step, Window},
};
use crate::{
    engine::Backoff,
    protocol::{Code, FailureKind, MessageKind, Mode, Reply, With},
    store::Disk,
};

const WINDOW: Window = Window { messages: 4096, bytes: 16 << 20 };
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// How [`Client::send_all`] sends. By default it tries once, and waits for the far end.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct SendOptions {
    pub(crate) queue: bool,
    pub(crate) retry: Duration,
    /// Where ids cannot be had, the messages go without, one at a time.
    pub(crate) may_drop_ids: bool,
    pub(crate) kind: MessageKind,
}

impl SendOptions {
    /// Lets the first store on the way take the messages over.
    pub fn queue(self) -> Self {
        Self { queue: true, ..self }
    }

    /// After a temporary failure, tries again and resumes, until there has been no progress for
    /// so long.
    pub fn retry_for(self, time: Duration) -> Self {
        Self { retry: time, ..self }
    }
}

pub(crate) enum Event<'a, T> {
    /// So many bytes of this message are on their way.
    Sent(&'a T, u64),
    Done(T, Receipt),
    Retrying(&'a ClientError),
    /// Ids cannot be had, for this reason.
    WithoutIds(&'a ClientError),
}

impl Client {
    /// Sends `messages` to `destination` in order, many at a time, and gives a receipt for each.
    ///
    /// Each has an id and is delivered at most once, which takes a store at the destination's node.
    /// A message that is refused for good does not stop the later ones.
    pub async fn send_all(
        &mut self,
        destination: &str,
        messages: impl IntoIterator<Item = Message>,
        options: SendOptions,
    ) -> Vec<Receipt> {
        let ((feed, mut input), mut receipts) = (mpsc::channel(64), Vec::new());
        let feeding = async move {
            for message in messages {
                _ = feed.send(message.into_outgoing(())).await;
            }
        };
        let sending = async {
            self.send_from(destination, &mut input, options, |event| {
                if let Event::Done((), receipt) = event {
                    receipts.push(receipt);
                }
            })
            .await;
            while let Some(message) = input.recv().await {
                receipts.push(message.into_receipt(Err(ClientError::NotTried)).1);
            }
        };
        tokio::join!(feeding, sending);
        receipts
    }

    /// Each message that is taken from `input` gets its receipt, in order. If this has to give up,
    /// the rest stay there.
    pub(crate) async fn send_from<T>(
        &mut self,
        destination: &str,
        input: &mut mpsc::Receiver<Outgoing<T>>,
        options: SendOptions,
        mut observe: impl FnMut(Event<'_, T>),
    ) {
        let mut pipeline = Pipeline::new(Disk::new(), WINDOW);
        let mut mode = if options.queue { Mode::Hold } else { Mode::Once };
        let (mut trouble, mut backoff) = (None, Backoff::up_to(LONGEST_PAUSE));
        let mut furthest = 0;
        loop {
            if pipeline.unanswered.is_empty() {
                let Some(message) = input.recv().await else { return };
                pipeline.unanswered.push_back(message);
            }
            let mut with = With { mode, ..With::default() };
            with.custody_mut().kind = options.kind;
            let (error, is_about_message) = match self.open_with(&with, destination).await {
                Ok((mut connection, route)) => {
                    pipeline.has_labels = mode.has_ids();
                    for message in
                        pipeline.unanswered.iter_mut().filter(|message| message.is_in_doubt)
                    {
                        message.label.age = message.since.elapsed().ok();
                    }
                    let sent = pipeline.run(&mut connection, input, |step| match step {
                        Step::Sent(tag, bytes) => {
                            // A message that gets further than in any try before is not stuck.
                            if bytes > furthest {
                                (furthest, trouble) = (bytes, None);
                            }
                            observe(Event::Sent(tag, bytes));
                        }
                        Step::Taken(message, code) => {
                            (trouble, backoff) = (None, Backoff::up_to(LONGEST_PAUSE));
                            furthest = 0;
                            let mut reply = route.clone();
                            reply.code = code.unwrap_or(route.code);
                            let (tag, receipt) = message.into_receipt(Ok(reply));
                            observe(Event::Done(tag, receipt));
                        }
                    });
                    let Err(error) = sent.await else { return };
                    (error, true)
                }
                Err(error) => (error, false),
            };

            // A connection that ends between two messages has lost nothing.
            let Some(first) = pipeline.unanswered.front_mut() else { continue };
            let must_start_again = std::mem::take(&mut first.was_resumed)
                && matches!(&error, ClientError::Refused(reply) if reply.code == Code::ApplicationFailed);
            let is_temporary = is_temporary(&error, mode);
            let is_first_trouble = trouble.is_none();
            let waited = trouble.get_or_insert_with(Instant::now).elapsed();
            if mode.has_ids()
                && options.may_drop_ids
                && lacks_ids(&error)
                && !is_about_message
                && pipeline.unanswered.iter().all(|message| !message.is_in_doubt)
            {
                observe(Event::WithoutIds(&error));
                (mode, pipeline.window.messages, trouble) = (Mode::Messages, 1, None);
            } else if is_temporary && must_start_again && is_first_trouble {
                // The receiver's part was of no use, which is no failure of this try.
            } else if is_temporary && waited < options.retry {
                if is_first_trouble {
                    observe(Event::Retrying(&error));
                }
                sleep(backoff.pause(fastrand::f32()).min(options.retry - waited)).await;
            } else {
                let gives_up = is_temporary || !is_about_message;
                let count = if gives_up { pipeline.unanswered.len() } else { 1 };
                let mut error = Some(error);
                for message in pipeline.unanswered.drain(..count) {
                    let (tag, receipt) =
                        message.into_receipt(Err(error.take().unwrap_or(ClientError::NotTried)));
                    observe(Event::Done(tag, receipt));
                }
                if gives_up {
                    return;
                }
                trouble = None;
            }
        }
    }
}

impl<T> Outgoing<T> {
    pub(crate) fn into_receipt(self, outcome: Result<Reply, ClientError>) -> (T, Receipt) {
        let (id, is_in_doubt) = (self.label.id.unwrap_or_default(), self.is_in_doubt);
        (self.tag, Receipt { id, outcome, is_in_doubt })
    }
}

/// Whether another try is both safe and of any use.
fn is_temporary(error: &ClientError, mode: Mode) -> bool {
    let may_pass = match error {
        ClientError::Refused(refusal) => refusal.failure_kind() == FailureKind::Temporary,
        ClientError::Connection(cause) => cause.kind() != io::ErrorKind::Unsupported,
        ClientError::NoReply(_) => true,
        _ => false,
    };
    may_pass && (mode.has_ids() || !error.may_have_arrived())
}

fn lacks_ids(error: &ClientError) -> bool {
    match error {
        ClientError::Refused(refusal) => refusal.code == Code::Unsupported,
        ClientError::Connection(cause) => cause.kind() == io::ErrorKind::Unsupported,
        _ => false,
    }
}
