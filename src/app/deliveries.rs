//! The messages of one session that ends at this node, and their answers in order.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll, ready},
};

use tokio::sync::mpsc;

use super::{
    answer::AnswerSender,
    application::App,
    sink::{Outcome, Sink, SinkContext},
};
use crate::{
    engine::Answer,
    network::Limits,
    protocol::{AnswerFrame, Reply},
    telemetry::{Topic, log_delivery},
    transport::Progress,
};

/// Outcomes that may wait to be passed back.
const MOST_KNOWN: usize = 1024;

/// A session at an application or a terminal.
pub(crate) struct Deliveries {
    app: App,
    context: Arc<SinkContext>,
    body: Body,
    /// Oldest first.
    outcomes: VecDeque<Outcome>,
    /// Of the latest body, so far.
    size: u64,
    /// For a sender who has asked for the application's output.
    output: Option<mpsc::Receiver<AnswerFrame>>,
}

enum Body {
    /// There is none, or it has been refused.
    None,
    Ready(Box<dyn Sink>),
    /// The sink is to be polled before it gets more.
    Written(Box<dyn Sink>),
}

impl Deliveries {
    pub(crate) fn new(app: App, context: SinkContext, wants_answers: bool) -> Self {
        let (answer, output) = wants_answers.then(AnswerSender::with_receiver).unzip();
        let context = Arc::new(SinkContext { answer, ..context });
        Self { app, context, body: Body::None, outcomes: VecDeque::new(), size: 0, output }
    }

    /// The next piece of the application's output. All of it comes before the message's answer.
    pub(crate) fn poll_output(&mut self, cx: &mut Context<'_>) -> Option<AnswerFrame> {
        let output = self.output.as_mut()?;
        // tokio may put a poll off, and the answer must not overtake what is there.
        output.try_recv().ok().or_else(|| match output.poll_recv(cx) {
            Poll::Ready(frame) => frame,
            Poll::Pending => None,
        })
    }

    /// Offers the session to the application. Only a terminal has anything to do for that.
    /// `after_quit`: it takes the place of the same client's last session there.
    pub(crate) async fn open(&mut self, after_quit: bool) -> Result<(), Reply> {
        match &self.app {
            App::Terminal(terminal) => terminal.open(&self.context, after_quit).await,
            _ => Ok(()),
        }
    }

    /// The limits of a reload, which hold from the next message on.
    pub(crate) fn set_limits(&mut self, limits: Arc<Limits>) {
        Arc::make_mut(&mut self.context).limits = limits;
    }

    /// Ends a session whose messages are all answered.
    pub(crate) fn close(self) {
        if let App::Terminal(terminal) = &self.app {
            terminal.quit();
        }
    }

    /// Whether it can take more input. One message is delivered at a time, which keeps the order.
    pub(crate) fn has_room(&self) -> bool {
        !matches!(self.body, Body::Written(_))
            && !matches!(self.outcomes.back(), Some(Outcome::Pending(_)))
            && self.outcomes.len() < MOST_KNOWN
    }

    pub(crate) fn begin_body(&mut self) {
        self.size = 0;
        match self.app.begin(&self.context) {
            Ok(sink) => self.body = Body::Ready(sink),
            Err(refusal) => self.refuse(refusal),
        }
    }

    pub(crate) fn write_body(&mut self, chunk: &[u8], last: bool, size: u64) {
        let Some(mut sink) = self.take_sink() else { return };
        self.size = size;
        match sink.write(chunk, size) {
            Ok(()) if last => self.push(sink.finish()),
            Ok(()) => self.body = Body::Written(sink),
            Err(refusal) => self.refuse(refusal),
        }
    }

    pub(crate) fn abort_body(&mut self) {
        if self.take_sink().is_none() {
            // Its refusal was yet to be passed back.
            self.outcomes.pop_back();
        }
    }

    fn take_sink(&mut self) -> Option<Box<dyn Sink>> {
        match std::mem::replace(&mut self.body, Body::None) {
            Body::Ready(sink) | Body::Written(sink) => Some(sink),
            Body::None => None,
        }
    }

    fn refuse(&mut self, refusal: Reply) {
        self.push(Outcome::Known(Err(refusal)));
    }

    fn push(&mut self, outcome: Outcome) {
        if let Outcome::Known(result) = &outcome {
            log(&self.context, self.size, result);
        }
        self.outcomes.push_back(outcome);
    }

    /// Drives the sink and the oldest delivery. This goes on while nobody takes the answers.
    pub(crate) fn poll_work(&mut self, cx: &mut Context<'_>) -> Progress {
        let mut progress = Progress::Stalled;
        if let Body::Written(sink) = &mut self.body
            && let Poll::Ready(ready) = sink.poll_ready(cx)
        {
            match (self.take_sink(), ready) {
                (Some(sink), Ok(())) => self.body = Body::Ready(sink),
                (_, ready) => self.push(Outcome::Known(ready)),
            }
            progress = Progress::Made;
        }
        if let Some(outcome) = self.outcomes.back_mut()
            && let Outcome::Pending(delivery) = outcome
            && let Poll::Ready(result) = delivery.as_mut().poll(cx)
        {
            log(&self.context, self.size, &result);
            (*outcome, progress) = (Outcome::Known(result), Progress::Made);
        }
        progress
    }

    /// The answer to the oldest message, or to at most `most` that were all delivered.
    pub(crate) fn next_answer(&mut self, most: u64) -> Poll<Answer> {
        let is_delivered = |outcome: &&Outcome| matches!(outcome, Outcome::Known(Ok(())));
        let answer = match self.outcomes.iter().take(most as usize).take_while(is_delivered).count()
        {
            0 => Answer::Refused(ready!(self.next_refusal())),
            count => {
                self.outcomes.drain(..count);
                Answer::Confirmed(count as u64)
            }
        };
        if self.outcomes.is_empty() {
            self.outcomes.shrink_to(4);
        }
        Poll::Ready(answer)
    }

    fn next_refusal(&mut self) -> Poll<Reply> {
        let Some(Outcome::Known(Err(refusal))) = self.outcomes.front() else {
            return Poll::Pending;
        };
        let (refusal, SinkContext { log, port, .. }) = (refusal.clone(), &*self.context);
        self.outcomes.pop_front();
        let (code, reason) = (refusal.code, refusal.reason().unwrap_or_default());
        log.warn(Topic::Application, *port, format_args!("answered {code}: {reason}"));
        Poll::Ready(refusal)
    }
}

#[inline]
fn log(SinkContext { envelope, .. }: &SinkContext, size: u64, result: &Result<(), Reply>) {
    let outcome: &dyn std::fmt::Display =
        result.as_ref().err().map_or(&"delivered", |refusal| refusal);
    log_delivery(&envelope.node, envelope.origin.as_ref(), &envelope.destination, size, outcome);
}
