//! A queued call's answer: queued where the program has run, and kept where the call was made.

use std::pin::pin;

use tokio::sync::mpsc;

use super::{
    once::Once,
    sink::{SinkContext, unconfirmed},
    spool::not_stored,
};
use crate::{
    engine::bad_message,
    protocol::{
        AnswerFrame, CallAnswer, CallOutput, Label, Manifest, MessageKind, Reply, from_postcard,
        to_postcard,
    },
    store::{Content, Digest, DropOnDisk, Key, QueueKey},
    text::printable,
};

/// What a program has said so far.
#[derive(Default)]
struct Collected {
    output: CallOutput,
    has_ended: bool,
}

impl Collected {
    fn take(&mut self, frame: AnswerFrame) {
        let CallOutput { status, is_cut, stdout, stderr } = &mut self.output;
        let room = CallOutput::LARGEST - stdout.len() - stderr.len();
        let (kept, bytes) = match frame {
            AnswerFrame::Out(bytes) => (stdout, bytes),
            AnswerFrame::Err(bytes) => (stderr, bytes),
            AnswerFrame::Exit(number) => {
                *status = number;
                self.has_ended = true;
                return;
            }
        };
        *is_cut |= bytes.len() > room;
        kept.extend(bytes.iter().take(room));
    }
}

impl Once {
    /// Collects the `frames` of the program that is `running`. With a status of any value, the call
    /// counts as delivered.
    pub(super) async fn queue_answer(
        &self,
        context: &SinkContext,
        key: Key,
        running: impl Future<Output = Result<(), Reply>>,
        mut frames: mpsc::Receiver<AnswerFrame>,
    ) -> Result<(), Reply> {
        let (mut running, mut collected) = (pin!(running), Collected::default());
        let outcome = loop {
            tokio::select! {
                biased;
                Some(frame) = frames.recv() => collected.take(frame),
                outcome = &mut running => break outcome,
            }
        };
        while let Ok(frame) = frames.try_recv() {
            collected.take(frame);
        }
        if !collected.has_ended {
            return outcome;
        }
        let answer = CallAnswer {
            origin: self.origin.clone(),
            destination: context.heading.destination.to_string(),
            id: context.heading.id().unwrap_or_default().into(),
            output: collected.output,
        };
        let queue =
            QueueKey::between(&context.heading.node, &self.origin.node, MessageKind::Answer);
        let queued =
            self.store.enqueue_own(queue, format!("answer-{key}").into(), to_postcard(&answer));
        queued.await.map_err(|refusal| {
            let (status, why) = (answer.output.status, refusal.reason().unwrap_or_default());
            unconfirmed(format_args!(
                "it ended with status {status}, but its answer is lost: {why}"
            ))
        })
    }

    pub(super) async fn take_answer(
        &self,
        context: &SinkContext,
        key: Key,
        digest: Digest,
        mut content: DropOnDisk<Content>,
    ) -> Result<(), Reply> {
        content.discard();
        let read = move || content.to_bytes(Manifest::LARGEST);
        let body =
            self.store.disk.run(context.limits.stall_timeout, read).await.map_err(not_stored)?;
        let answer = from_postcard(&body).filter(is_sound);
        let mut answer = answer.ok_or_else(|| bad_message("this is no answer"))?;
        answer.destination = printable(answer.destination.as_bytes(), 8192);
        self.store.take_answer(key, digest, self.origin.node.clone(), answer).await
    }
}

fn is_sound(CallAnswer { id, output, .. }: &CallAnswer) -> bool {
    Label { id: Some(id.clone()), ..Label::default() }.check().is_ok()
        && output.stdout.len() + output.stderr.len() <= CallOutput::LARGEST
}
