//! The client's side of a connection: where replies, and a terminal's frames, are written.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use bytesize::ByteSize;

use crate::{
    app::Receiver,
    engine::{Event, Output, Verdict},
    protocol::{Code, Command, Frame, Mistake, Notice, Port, Reply},
    telemetry::{ConnectionMetrics, ConnectionRecorder, Happening, RateLimitedLog, Topic},
    transport::{BufferedStream, Progress},
};

/// With this many bytes of replies unsent, the client gets nothing more done until it reads.
pub(super) const MOST_UNSENT: usize = 64 * 1024;

pub(super) struct Client {
    pub(super) stream: BufferedStream,
    pub(super) port: Port,
    pub(super) log: Arc<RateLimitedLog>,
    /// On a terminal port.
    pub(super) receiver: Option<Box<Receiver>>,
    pub(super) metrics: Option<Box<ConnectionMetrics>>,
    /// Writing has failed. What the client had already sent is still carried out.
    pub(super) write_closed: bool,
    /// What is queued must not wait for another reply: it has an outlet's answer or a notice, or
    /// has waited already.
    pub(super) is_due: bool,
    /// The next 300 is for a line with telnet options, and so for a person, who is told why.
    pub(super) has_typed_telnet: bool,
}

impl Client {
    pub(super) fn measure(&mut self, count: impl FnOnce(&mut ConnectionMetrics)) {
        if let Some(metrics) = &mut self.metrics {
            count(metrics);
        }
    }

    fn recorder(&mut self) -> Option<&mut ConnectionRecorder> {
        self.metrics.as_mut()?.recorder.as_deref_mut()
    }

    /// For a connection to a terminal that has said nothing.
    pub(super) fn become_receiver(&mut self, cx: &Context<'_>) {
        if let Some(receiver) = &mut self.receiver {
            receiver.on_silence(cx);
        }
        if let Some(recorder) = self.recorder() {
            recorder.add(Happening::Receiver);
        }
    }

    /// Whether the client is reading its replies.
    pub(super) fn keeps_up(&self) -> bool {
        let frame = self.receiver.as_ref().map_or(0, |receiver| receiver.unwritten(&self.stream));
        self.stream.unsent() < MOST_UNSENT + frame
    }

    /// Records `frame`, and tells whether it is for the engine. A receiver's answer is not.
    #[inline]
    pub(super) fn on_frame(&mut self, cx: &Context<'_>, frame: Frame<&[u8]>, wire: &[u8]) -> bool {
        if let Frame::Command(command) = frame {
            if self.receiver.as_mut().is_some_and(|own| own.on_command(cx, command).is_none()) {
                return false;
            }
            self.on_command(command);
        }
        if let Some(recorder) = self.recorder() {
            recorder.frame(frame, wire);
        }
        true
    }

    /// Counts `command`, and logs what three digits cannot tell a person at a keyboard.
    fn on_command(&mut self, command: Command<&[u8]>) {
        match command {
            Command::Unknown(Some(mistake)) => {
                self.has_typed_telnet |= mistake == Mistake::Telnet;
                log_mistake(&self.log, self.port, mistake);
            }
            Command::TooLong(start) => {
                let limit = ByteSize(start.len() as u64);
                let event = format!("refused a line over the line limit of {limit}");
                self.log.warn(Topic::LongLine, self.port, event);
            }
            _ => {}
        }
        self.measure(|metrics| metrics.commands(command, 1));
    }

    /// Progress is anything that makes room for other work.
    pub(super) fn poll_write(&mut self, cx: &mut Context<'_>) -> Progress {
        let was_full = !self.keeps_up();
        if self.write_closed {
            self.stream.discard_unsent();
        }
        let failed = matches!(self.stream.poll_flush(cx), Poll::Ready(Err(_)));
        self.is_due = !self.stream.is_flushed();
        let mut progress = Progress::made_if(failed);
        if let Some(receiver) = &mut self.receiver {
            if failed {
                // It may still confirm the frame that went out whole, and takes no other.
                receiver.stop_receiving();
            }
            progress |= receiver.serve(&mut self.stream);
        }
        if failed {
            self.close_writing();
        }
        progress |= Progress::made_if(was_full && self.keeps_up());
        progress
    }

    pub(super) fn close_writing(&mut self) {
        (self.write_closed, self.receiver) = (true, None);
        self.stream.discard_unsent();
    }
}

fn log_mistake(log: &RateLimitedLog, port: Port, mistake: Mistake) {
    let hint = match mistake {
        Mistake::Foreign(foreign) => {
            return log.warn(Topic::Foreign, port, format_args!("refused a connection: {foreign}"));
        }
        Mistake::FullStop => {
            "hint: a line that ends in a full stop ends the body, so the next line was read as a \
             command and got 300; type \\. for a full stop"
        }
        Mistake::Telnet => {
            "hint: a line got 300 because the client put telnet options before it; type the line \
             again, or in PuTTY choose the connection type Raw"
        }
        Mistake::ByteOrderMark => {
            "hint: a line got 300 because it starts with a byte order mark; send plain ASCII, or \
             UTF-8 without the mark"
        }
    };
    log.warn(Topic::Hint, port, hint);
}

impl Output for Client {
    fn reply(&mut self, reply: &Reply) {
        if reply.code == Code::UnknownCommand && std::mem::take(&mut self.has_typed_telnet) {
            let hint =
                "telnet options came before that line; type it again, or in PuTTY choose Raw";
            return self.reply(&reply.clone().because(hint));
        }
        reply.encode(self.stream.queue());
        self.measure(|metrics| metrics.reply(reply));
    }

    #[inline]
    fn confirm(&mut self, code: Code, count: u64) {
        self.measure(|metrics| metrics.confirmed(code, count));
        let queue = self.stream.queue();
        let start = queue.len();
        queue.resize(start + 4 * count as usize, 0);
        queue[start..].as_chunks_mut().0.fill(code.line());
    }

    fn notice(&mut self, notice: Notice) {
        self.stream.queue().extend_from_slice(notice.line());
        self.is_due = true;
    }

    fn event(&mut self, event: Event<'_>) {
        match event {
            Event::NotRouted { destination, reply } => {
                if reply.code == Code::Loop {
                    let event = format!("refused a session: {}", Verdict(reply));
                    self.log.warn(Topic::Loop, self.port, event);
                }
                self.measure(|metrics| metrics.routed(destination, reply.code));
            }
            Event::Oversize(refusal) => {
                let reason = refusal.reason().unwrap_or_default();
                self.log.warn(Topic::Oversize, self.port, format_args!("refused a body: {reason}"));
            }
        }
    }
}
