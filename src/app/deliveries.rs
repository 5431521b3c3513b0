//! The messages of one session that ends at this node, and their answers in order.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll},
};

use tokio::sync::mpsc;

use super::{
    answer::AnswerSender,
    application::App,
    batch::Whole,
    budget::Share,
    sink::{Outcome, Sink, SinkContext},
};
use crate::{
    engine::{Answer, InOrder},
    network::Limits,
    protocol::{AnswerFrame, Code, Mode, Reply},
    telemetry::{Topic, log_delivery},
    transport::{BoxFuture, Progress},
};

/// Answers that may wait to be passed back.
const MOST_KNOWN: usize = 1024;
/// The weight at which a session, or any at the node, reads no more until its batch has started.
const HEAVIEST_BATCH: u64 = 2 << 20;
const MOST_BATCHED: u64 = 16 << 20;

/// A session at an application or a terminal.
pub(crate) struct Deliveries {
    app: App,
    context: Arc<SinkContext>,
    body: Body,
    /// Oldest first.
    answers: VecDeque<Answer>,
    /// The messages after those, each with its size. Only the first can be at work.
    waiting: VecDeque<(Outcome, u64)>,
    /// Comes between `answers` and `waiting`.
    batch: Option<Box<Batch>>,
    /// For the batched messages in `waiting`.
    share: Share,
    weight: u64,
    is_full: bool,
    order: InOrder,
    /// Of the latest body, so far.
    size: u64,
    /// For a sender who has asked for the application's output.
    output: Option<mpsc::Receiver<AnswerFrame>>,
}

/// Messages that are being delivered together.
struct Batch {
    answers: BoxFuture<Vec<Answer>>,
    sizes: Vec<u64>,
    _share: Option<Share>,
}

enum Body {
    /// There is none, or it has been refused.
    None,
    Ready(Box<dyn Sink>),
    /// The sink is to be polled before it gets more.
    Written(Box<dyn Sink>),
}

impl Deliveries {
    pub(crate) fn new(app: App, context: SinkContext, mode: Mode) -> Self {
        let (answer, output) = (mode == Mode::Answer).then(AnswerSender::with_receiver).unzip();
        let context = Arc::new(SinkContext { answer, ..context });
        Self {
            app,
            share: Share::new(&context.batched),
            context,
            body: Body::None,
            answers: VecDeque::new(),
            waiting: VecDeque::new(),
            batch: None,
            weight: 0,
            is_full: false,
            order: InOrder::new(mode),
            size: 0,
            output,
        }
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

    /// Whether it can take more input. One message or batch is delivered at a time, which keeps the
    /// order.
    pub(crate) fn has_room(&self) -> bool {
        !matches!(self.body, Body::Written(_))
            && !matches!(self.waiting.back(), Some((Outcome::Pending(_), _)))
            && !self.is_full
            && self.answers.len().max(self.waiting.len() / 2) < MOST_KNOWN
    }

    pub(crate) fn begin_body(&mut self, label: Option<&[u8]>) {
        self.size = 0;
        match self.app.begin(&self.context, label) {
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
        // With no sink, its refusal was yet to be passed back.
        if self.take_sink().is_none() && self.waiting.pop_back().is_none() {
            self.answers.pop_back();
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

    #[inline]
    fn push(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::Known(result) if self.waiting.is_empty() && self.batch.is_none() => {
                return self.settle(Some(result.into()), self.size);
            }
            Outcome::Batched(ref whole) => {
                self.weight += whole.weight();
                self.is_full = self.weight >= HEAVIEST_BATCH
                    || self.waiting.len() + 1 >= whole.longest_batch()
                    || !self.share.grow_to(self.weight, MOST_BATCHED);
            }
            _ => {}
        }
        self.waiting.push_back((outcome, self.size));
    }

    /// `None` for a message that was not tried.
    #[inline]
    fn settle(&mut self, answer: Option<Answer>, size: u64) {
        let mut answer = self.order.settle(answer);
        if let Answer::Refused(refusal) = &mut answer {
            match &self.app {
                App::Once(once) => once.adapt(refusal),
                _ => refusal.kind = None,
            }
        }
        log(&self.context, size, &answer);
        match (self.answers.back_mut(), answer) {
            (Some(Answer::Confirmed(count)), Answer::Confirmed(more)) => *count += more,
            (_, answer) => self.answers.push_back(answer),
        }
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
        while self.poll_oldest(cx) == Progress::Made {
            progress = Progress::Made;
        }
        progress
    }

    fn poll_oldest(&mut self, cx: &mut Context<'_>) -> Progress {
        if let Some(batch) = &mut self.batch {
            let Poll::Ready(answers) = batch.answers.as_mut().poll(cx) else {
                return Progress::Stalled;
            };
            let (mut answers, sizes) = (answers.into_iter(), std::mem::take(&mut batch.sizes));
            self.batch = None;
            sizes.into_iter().for_each(|size| self.settle(answers.next(), size));
            return Progress::Made;
        }
        let Some((outcome, size)) = self.waiting.pop_front() else { return Progress::Stalled };
        match outcome {
            _ if !self.order.may_try_next() => self.settle(None, size),
            Outcome::Known(result) => self.settle(Some(result.into()), size),
            Outcome::Pending(mut delivery) => match delivery.as_mut().poll(cx) {
                Poll::Ready(answer) => self.settle(Some(answer), size),
                Poll::Pending => {
                    self.waiting.push_front((Outcome::Pending(delivery), size));
                    return Progress::Stalled;
                }
            },
            Outcome::Batched(first) => self.start_batch(first, size),
        }
        if self.waiting.is_empty() {
            self.waiting.shrink_to(4);
            if self.weight > 0 {
                let share = std::mem::replace(&mut self.share, Share::new(&self.context.batched));
                if let Some(batch) = &mut self.batch {
                    batch._share = Some(share);
                }
                (self.weight, self.is_full) = (0, false);
            }
        }
        Progress::Made
    }

    fn start_batch(&mut self, first: Whole, size: u64) {
        let is_batched = |(outcome, _): &&(Outcome, u64)| matches!(outcome, Outcome::Batched(_));
        let more = self.waiting.iter().take_while(is_batched).count();
        let sizes =
            [size].into_iter().chain(self.waiting.range(..more).map(|entry| entry.1)).collect();
        let rest = self.waiting.drain(..more).filter_map(|(outcome, _)| match outcome {
            Outcome::Batched(whole) => Some(whole),
            Outcome::Known(_) | Outcome::Pending(_) => None,
        });
        let answers = first.deliver(rest, self.context.clone());
        self.batch = Some(Box::new(Batch { answers, sizes, _share: None }));
    }

    /// The answer to the oldest message, or to at most `most` that were all delivered.
    pub(crate) fn next_answer(&mut self, most: u64) -> Poll<Answer> {
        if let Some(Answer::Confirmed(count)) = self.answers.front_mut()
            && *count > most
        {
            *count -= most;
            return Poll::Ready(Answer::Confirmed(most));
        }
        let Some(answer) = self.answers.pop_front() else { return Poll::Pending };
        if self.answers.is_empty() {
            self.answers.shrink_to(4);
        }
        if let Answer::Refused(refusal) = &answer
            && refusal.code != Code::NoSession
        {
            let SinkContext { log, port, .. } = &*self.context;
            let (code, reason) = (refusal.code, refusal.reason().unwrap_or_default());
            log.warn(Topic::Application, *port, format_args!("answered {code}: {reason}"));
        }
        Poll::Ready(answer)
    }
}

#[inline]
fn log(SinkContext { heading, .. }: &SinkContext, size: u64, answer: &Answer) {
    let outcome: &dyn std::fmt::Display = match answer {
        Answer::Confirmed(_) => &"delivered",
        Answer::Stored(reply) if reply.code == Code::Queued => &"queued",
        Answer::Stored(_) => return,
        Answer::Refused(refusal) => refusal,
    };
    log_delivery(&heading.node, heading.origin.as_ref(), &heading.destination, size, outcome);
}
