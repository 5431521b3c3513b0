//! The one way to send messages on an open session, for the client and the forwarder alike.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::BytesMut;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    sync::mpsc,
    time::{Instant, Sleep, sleep},
};

use super::{
    ClientError, Connection, LONGEST_REPLY, PathTimeout, READ_SIZE,
    outgoing::{Body, Outgoing, Piece, Source},
};
use crate::{
    engine::{Answer, Failure, SlowStart, Upstream},
    protocol::{Capabilities, Code, Label, Mode, Verb, escape},
    store::{Digest, Disk},
    transport::BufferedStream,
};

/// How much may wait for its answer.
#[derive(Clone, Copy)]
pub(crate) struct Window {
    pub(crate) messages: usize,
    /// Of the bodies that are kept in memory.
    pub(crate) bytes: usize,
}

#[expect(clippy::large_enum_variant, reason = "a box would cost each message an allocation")]
pub(crate) enum Step<'a, T> {
    /// So many bytes of this message are on their way.
    Sent(&'a T, u64),
    /// With 102 if it is queued. Otherwise the session's own code holds.
    Taken(Outgoing<T>, Option<Code>),
}

/// The messages that have no confirmation yet. They outlast a session, to be offered again in order.
pub(crate) struct Pipeline<T> {
    pub(crate) unanswered: VecDeque<Outgoing<T>>,
    pub(crate) window: Window,
    pub(crate) slow_start: SlowStart,
    /// Without, each message goes as a plain `DATA`, and loses its id.
    pub(crate) has_labels: bool,
    disk: Disk,
}

impl<T> Pipeline<T> {
    pub(crate) fn new(disk: Disk, window: Window) -> Self {
        let slow_start = SlowStart::default();
        Self { unanswered: VecDeque::new(), window, slow_start, has_labels: true, disk }
    }

    /// Sends what is unanswered, and then all of `input`, on the session that `connection` has open.
    /// An error ends that session, and is about the first message that is still unanswered.
    pub(crate) async fn run(
        &mut self,
        connection: &mut Connection,
        input: &mut mpsc::Receiver<Outgoing<T>>,
        observe: impl FnMut(Step<'_, T>),
    ) -> Result<(), ClientError> {
        let mut session = Session::new(self, connection, observe);
        let sent = session.send_all(input).await;
        session.finish(sent).await
    }
}

/// Sends one message with no id, as it is read. The answer to a call is left on the connection.
pub(super) async fn send_one(
    connection: &mut Connection,
    mode: Mode,
    message: impl AsyncRead,
) -> Result<(), ClientError> {
    let mut pipeline = Pipeline::new(Disk::new(), Window { messages: 1, bytes: 0 });
    pipeline.unanswered.push_back(Outgoing::new((), Label::default(), Body::Bytes(Vec::new())));
    let mut session = Session::new(&mut pipeline, connection, |_| {});
    session.is_call = mode == Mode::Answer;
    let sent = session.send_as_read(pin!(message)).await;
    session.finish(sent).await
}

enum Stop {
    /// [`Session::error`] says how.
    Failed,
    /// The next message cannot be sent.
    Unfit(ClientError),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Question {
    None,
    Asked,
    Answered(u64),
}

struct Session<'a, T, F> {
    pipeline: &'a mut Pipeline<T>,
    stream: &'a mut BufferedStream,
    state: Upstream,
    observe: F,
    /// How many of the unanswered have gone out in this session, and how many of those have failed.
    begun: usize,
    failed: usize,
    /// Of all the unanswered.
    memory: usize,
    is_in_body: bool,
    is_call: bool,
    question: Question,
    timeout: Duration,
    deadline: Pin<Box<Sleep>>,
    /// The stream's bytes, when the deadline was set.
    moved: u64,
    /// The first failure.
    error: Option<ClientError>,
}

impl<'a, T, F: FnMut(Step<'_, T>)> Session<'a, T, F> {
    fn new(pipeline: &'a mut Pipeline<T>, connection: &'a mut Connection, observe: F) -> Self {
        let Connection { stream, node, timeout } = connection;
        stream.set_read_size(16 * 1024);
        // A sender gets a 402 in mid-body as soon as it has said `VIA`.
        let node = Capabilities { with: node.via, ..*node };
        Self {
            state: Upstream::new(node, stream.written()),
            timeout: *timeout,
            deadline: Box::pin(sleep(*timeout)),
            memory: pipeline.unanswered.iter().map(Outgoing::memory).sum(),
            pipeline,
            stream,
            observe,
            begun: 0,
            failed: 0,
            is_in_body: false,
            is_call: false,
            question: Question::None,
            moved: 0,
            error: None,
        }
    }

    /// Gives up an unfinished body, and waits for the answers to the others.
    async fn finish(mut self, sent: Result<(), Stop>) -> Result<(), ClientError> {
        if self.is_in_body && !self.state.is_settled() {
            self.state.abort_body();
        }
        poll_fn(|cx| {
            self.poll_io(cx);
            if self.state.is_settled() || self.has_called() {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
        self.pipeline.slow_start.on_session_end(self.failed > 0);
        match (sent, self.error) {
            (Err(Stop::Unfit(error)), _) if self.failed == 0 => Err(error),
            // The node may close the connection after its last answer.
            (Ok(()), _) if self.failed == 0 => Ok(()),
            (_, error) => error.map_or(Ok(()), Err),
        }
    }

    /// Whether what comes next is a call's answer, which is not read here.
    fn has_called(&self) -> bool {
        self.is_call && self.state.has_sent_bodies()
    }

    async fn send_as_read(&mut self, mut message: Pin<&mut impl AsyncRead>) -> Result<(), Stop> {
        let mut plain = Vec::with_capacity(READ_SIZE);
        let mut escaped = BytesMut::new();
        self.begin_body(&Label::default());
        while self.is_in_body {
            self.until(Self::has_room).await?;
            let read = self.during(message.read_buf(&mut plain)).await?;
            let length = read.map_err(|error| Stop::Unfit(ClientError::Message(error)))?;
            escape(&plain, &mut escaped);
            self.write_body(&escaped, length == 0);
            plain.clear();
            escaped.clear();
        }
        Ok(())
    }

    fn begin_body(&mut self, label: &Label) {
        let has_words = label.id.is_some() || label.verb == Verb::Dropped;
        let words = has_words.then(|| label.to_string());
        let words = words.as_deref().map(|words| words.trim_start().as_bytes());
        self.state.begin_body(words, self.stream.queue());
        self.begun += 1;
        self.is_in_body = true;
    }

    fn write_body(&mut self, escaped: &[u8], is_last: bool) {
        self.state.write_body(escaped, is_last, self.stream.queue());
        self.is_in_body = !is_last;
    }

    async fn send_all(&mut self, input: &mut mpsc::Receiver<Outgoing<T>>) -> Result<(), Stop> {
        loop {
            self.until(Self::may_begin).await?;
            if self.begun == self.pipeline.unanswered.len() {
                self.until(|own| own.begun == 0 || own.memory < own.pipeline.window.bytes).await?;
                let Some(message) = self.during(input.recv()).await? else { return Ok(()) };
                self.memory += message.memory();
                self.pipeline.unanswered.push_back(message);
            }
            self.send_next().await?;
        }
    }

    fn has_room(&self) -> bool {
        self.stream.unsent() < READ_SIZE / 2
    }

    fn may_begin(&self) -> bool {
        let Pipeline { window, slow_start, .. } = &*self.pipeline;
        self.has_room() && self.begun < window.messages && slow_start.has_room()
    }

    /// Counts more bytes of the message that was begun last.
    fn count_sent(&mut self, bytes: u64) {
        self.pipeline.unanswered[self.begun - 1].in_flight += bytes;
        self.pipeline.slow_start.on_sent(bytes);
    }

    async fn send_next(&mut self) -> Result<(), Stop> {
        let message = &mut self.pipeline.unanswered[self.begun];
        message.label.is_repeat |= message.is_in_doubt;
        message.was_resumed = false;
        message.in_flight = 0;
        if !self.pipeline.has_labels {
            message.label = Label::default();
        }
        message.label.check().map_err(|why| Stop::Unfit(ClientError::Usage(why)))?;
        let mut label = message.label.clone();
        let source = match &message.body {
            Body::Large(source) => source.clone(),
            Body::Bytes(bytes) => {
                let mut chunk = BytesMut::with_capacity(bytes.len() + bytes.len() / 16);
                escape(bytes, &mut chunk);
                (self.observe)(Step::Sent(&message.tag, bytes.len() as u64));
                self.begin_body(&label);
                self.write_body(&chunk, true);
                self.count_sent(SlowStart::OVERHEAD + chunk.len() as u64);
                return Ok(());
            }
        };
        if message.may_resume && label.id.is_some() {
            let own = source.clone();
            let Digest { size, hash } = self.on_disk(move || own.digest()).await?;
            let asked = Label { verb: Verb::Ask, hash: Some(hash), ..label.clone() };
            match self.ask(&asked).await? {
                None => return Ok(()),
                Some(offset) if offset > size => {}
                Some(offset) => {
                    (label.offset, label.hash) = (offset, Some(hash).filter(|_| offset > 0))
                }
            }
        }
        self.send_large(&label, source).await
    }

    /// How much the receiver has, or `None` if it has confirmed the message.
    async fn ask(&mut self, label: &Label) -> Result<Option<u64>, Stop> {
        self.begin_body(label);
        self.write_body(b"", true);
        self.question = Question::Asked;
        self.until(|own| own.state.is_settled()).await?;
        Ok(match std::mem::replace(&mut self.question, Question::None) {
            Question::Answered(offset) => Some(offset),
            Question::None | Question::Asked => None,
        })
    }

    async fn send_large(&mut self, label: &Label, source: Arc<dyn Source>) -> Result<(), Stop> {
        let mut position = label.offset;
        let mut piece = self.on_disk(move || Piece::read(source.read_from(position)?)).await?;
        let message = &mut self.pipeline.unanswered[self.begun];
        (message.may_resume, message.was_resumed) = (true, position > 0);
        self.begin_body(label);
        self.count_sent(SlowStart::OVERHEAD);
        loop {
            let Piece { escaped, length, rest } = piece;
            position += length;
            self.count_sent(length);
            (self.observe)(Step::Sent(&self.pipeline.unanswered[self.begun - 1].tag, position));
            self.write_body(&escaped, rest.is_none());
            let Some(reader) = rest else { return Ok(()) };
            // The next piece is read while this one goes out.
            piece = self.on_disk(|| Piece::read(reader)).await?;
            self.until(Self::has_room).await?;
        }
    }

    async fn on_disk<R: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> io::Result<R> + Send + 'static,
    ) -> Result<R, Stop> {
        let (disk, wait) = (self.pipeline.disk.clone(), self.timeout);
        self.during(disk.run(wait, work))
            .await?
            .map_err(|error| Stop::Unfit(ClientError::Message(error.into())))
    }

    /// Moves bytes both ways for as long as `work` has to wait, so that many messages share a write.
    async fn during<R>(&mut self, work: impl Future<Output = R>) -> Result<R, Stop> {
        let mut work = pin!(work);
        poll_fn(|cx| {
            if let Poll::Ready(result) = work.as_mut().poll(cx) {
                return Poll::Ready(Ok(result));
            }
            self.poll_io(cx);
            if self.error.is_some() { Poll::Ready(Err(Stop::Failed)) } else { Poll::Pending }
        })
        .await
    }

    async fn until(&mut self, holds: impl Fn(&Self) -> bool) -> Result<(), Stop> {
        poll_fn(|cx| {
            if !holds(self) {
                self.poll_io(cx);
            }
            match self.error {
                Some(_) => Poll::Ready(Err(Stop::Failed)),
                None if holds(self) => Poll::Ready(Ok(())),
                None => Poll::Pending,
            }
        })
        .await
    }

    fn poll_io(&mut self, cx: &mut Context<'_>) {
        let flushed = match self.state.wants_shutdown() {
            true => self.stream.poll_shutdown(cx),
            false => self.stream.poll_flush(cx),
        };
        self.state.on_written(self.stream.written());
        let mut lost = match flushed {
            Poll::Ready(Err(error)) => Some(error),
            Poll::Ready(Ok(())) => {
                self.state.on_shutdown();
                None
            }
            Poll::Pending => None,
        };
        // A node that has gone may have answered first.
        while (self.state.is_open() || !self.state.is_settled()) && !self.has_called() {
            let Self { stream, state, .. } = self;
            let answer =
                stream.poll_decode(cx, |input| state.decode(input, u64::MAX, LONGEST_REPLY));
            let Poll::Ready(answer) = answer else { break };
            let garbled = |failure| io::Error::new(io::ErrorKind::InvalidData, failure);
            match answer.and_then(|answer| answer.map_err(garbled)) {
                Ok(answer) => self.on_answer(answer),
                Err(error) => {
                    lost.get_or_insert(error);
                    break;
                }
            }
        }
        if let Some(error) = lost.or_else(|| self.poll_deadline(cx)) {
            self.on_loss(error);
        }
    }

    fn poll_deadline(&mut self, cx: &mut Context<'_>) -> Option<io::Error> {
        let (moved, wait) = (self.stream.written() + self.stream.received(), self.timeout);
        // While the only body waits for its own input, the node owes nothing.
        if self.state.is_settled()
            || (self.is_in_body && self.begun == 1 && self.stream.is_flushed())
        {
            self.moved = u64::MAX;
            return None;
        }
        if std::mem::replace(&mut self.moved, moved) != moved {
            self.deadline
                .as_mut()
                .reset(Instant::now() + wait.min(Duration::from_secs(u32::MAX.into())));
        }
        let what = if self.stream.is_flushed() {
            "gave no confirmation"
        } else {
            "took no more of the message"
        };
        self.deadline.as_mut().poll(cx).is_ready().then(|| PathTimeout { what, wait }.into())
    }

    fn on_answer(&mut self, answer: Answer) {
        match answer {
            Answer::Confirmed(count) => (0..count).for_each(|_| self.take(None)),
            Answer::Stored(reply) if reply.code == Code::Queued => self.take(Some(reply.code)),
            Answer::Stored(reply)
                if self.question == Question::Asked && self.state.is_settled() =>
            {
                (self.question, self.begun) = (Question::Answered(reply.offset), self.begun - 1);
            }
            Answer::Stored(reply) | Answer::Refused(reply) => {
                self.fail_next(reply.code == Code::Unconfirmed || reply.code == Code::Noted);
                self.error.get_or_insert(ClientError::Refused(reply));
            }
        }
    }

    fn take(&mut self, code: Option<Code>) {
        if self.failed > 0 {
            // It has overtaken one that failed, and will be offered again.
            return self.fail_next(true);
        }
        if let Some(message) = self.pipeline.unanswered.pop_front() {
            (self.begun, self.memory) = (self.begun - 1, self.memory - message.memory());
            self.pipeline.slow_start.on_confirmed(message.in_flight);
            (self.observe)(Step::Taken(message, code));
        }
    }

    fn fail_next(&mut self, may_have_arrived: bool) {
        if let Some(message) = self.pipeline.unanswered.get_mut(self.failed) {
            message.is_in_doubt |= may_have_arrived;
        }
        self.failed += 1;
    }

    fn on_loss(&mut self, error: io::Error) {
        self.state.fail(Failure::Lost("".into()));
        self.stream.discard_unsent();
        let mut any_in_doubt = false;
        while let Some(Answer::Refused(refusal)) = self.state.answer_by_counts(None) {
            any_in_doubt |= refusal.code == Code::Unconfirmed;
            self.fail_next(refusal.code == Code::Unconfirmed);
        }
        let error =
            if any_in_doubt { ClientError::NoReply(error) } else { ClientError::Connection(error) };
        self.error.get_or_insert(error);
    }
}
