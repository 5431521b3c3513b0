//! One connection's reports to the telemetry. Pipelined messages are counted a batch at a time.

use std::{
    mem,
    sync::Arc,
    time::{Instant, SystemTime},
};

use super::{
    OpenSession, PortMetrics, Telemetry,
    recording::{ConnectionRecorder, Happening},
};
use crate::{
    engine::{Route, Run, Session},
    protocol::{Code, Command, Mode, Name, Port, Reply},
    text::{counted, printable},
};

const LONGEST_DESTINATION: usize = 100;

pub(crate) struct ConnectionMetrics {
    telemetry: Arc<Telemetry>,
    node: Name,
    port: Port,
    metrics: Arc<PortMetrics>,
    /// Of the port that the latest session went to. They stay for the bodies still unanswered.
    outlet: Option<Arc<PortMetrics>>,
    /// The key of the open session.
    session: Option<usize>,
    /// Of the latest session.
    destination: String,
    /// The next reply is a `TO`'s, and has had its event.
    is_routed: bool,
    pub(crate) recorder: Option<Box<ConnectionRecorder>>,
    asked: u64,
    answered: u64,
    /// The number of the command that is being timed, and when it came.
    timed: Option<(u64, Instant)>,
}

impl ConnectionMetrics {
    pub(crate) fn new(telemetry: &Arc<Telemetry>, node: &Name, port: Port) -> Option<Self> {
        let (metrics, telemetry, node) =
            (telemetry.metrics(node, port)?, telemetry.clone(), node.clone());
        Some(Self {
            telemetry,
            node,
            port,
            metrics,
            outlet: None,
            session: None,
            destination: String::new(),
            is_routed: false,
            recorder: None,
            asked: 0,
            answered: 0,
            timed: None,
        })
    }

    /// Records the connection with this number too, if the process is recording.
    pub(crate) fn recorded(mut self, connection: u64, is_forwarder: bool) -> Self {
        let (node, port) = (&self.node, self.port);
        let for_it = |recorder| {
            ConnectionRecorder::new(recorder, node.clone(), port, connection, is_forwarder)
        };
        self.recorder = self.telemetry.recorder.clone().map(for_it).map(Box::new);
        self
    }

    pub(crate) fn commands(&mut self, command: Command<&[u8]>, count: u64) {
        self.metrics.commands(command).inc_by(count);
        if self.timed.is_none()
            && matches!(command, Command::To(_) | Command::Data | Command::Labelled(_))
        {
            self.timed = Some((self.asked, Instant::now()));
        }
        self.asked += count;
    }

    pub(crate) fn relayed(&mut self, run: &Run<'_>) {
        if run.bodies > 0 {
            self.commands(Command::Data, run.bodies);
        }
        if let Some(recorder) = &mut self.recorder {
            for (frame, wire) in run.frames() {
                recorder.frame(frame, wire);
            }
        }
    }

    pub(crate) fn reply(&mut self, reply: &Reply) {
        self.replies(reply.code, 1);
        self.recorder.iter_mut().for_each(|recorder| recorder.reply(reply));
        let (code, is_news) = (reply.code, !mem::take(&mut self.is_routed));
        if is_news
            && (code == Code::Queued || code.number() >= 300)
            && self.telemetry.wants_sample()
        {
            let what = match code {
                Code::UnknownCommand => "a line".into(),
                Code::NoSession => "DATA or QUIT".into(),
                _ if self.destination.is_empty() => "a command".into(),
                _ => format!("a message for {}", self.destination),
            };
            let text = format_args!("{what} → {code} {}", code.meaning());
            self.telemetry.record(&self.node, self.port, code != Code::Queued, text);
        }
    }

    fn replies(&mut self, code: Code, count: u64) {
        self.metrics.replies(code).inc_by(count);
        self.answered += count;
        if let Some((_, since)) = self.timed.take_if(|(number, _)| *number < self.answered) {
            self.metrics.latency.observe(since.elapsed().as_secs_f64());
        }
    }

    pub(crate) fn confirmed(&mut self, code: Code, count: u64) {
        self.replies(code, count);
        if let Some(recorder) = &mut self.recorder {
            (0..count).for_each(|_| recorder.reply(&code.into()));
        }
        if self.telemetry.wants_sample() {
            let (messages, to) = (counted(count as usize, "message"), &self.destination);
            let text = format_args!("{messages} for {to} → {code} {}", code.meaning());
            self.telemetry.record(&self.node, self.port, false, text);
        }
        self.outlet.iter().for_each(|outlet| outlet.confirmed.inc_by(count));
    }

    /// Perhaps makes an event of how a `TO` was answered.
    pub(crate) fn routed(&mut self, destination: &[u8], code: Code) {
        self.is_routed = !code.is_accepted();
        if self.telemetry.wants_sample() {
            let text = format_args!(
                "TO:{} → {code} {}",
                printable(destination, LONGEST_DESTINATION),
                code.meaning()
            );
            self.telemetry.record(&self.node, self.port, !code.is_accepted(), text);
        }
    }

    /// Notes the `answer` that `route` has got, for a `TO` or else for a body that needed an outlet.
    pub(crate) fn offered(
        &mut self,
        route: &Route,
        answer: &Reply,
        is_for_to: bool,
        is_sealed: bool,
    ) {
        let is_accepted = answer.code.is_accepted();
        // The map's own questions would crowd out every other event.
        if route.with.mode != Mode::Status {
            let code = if is_accepted { Session::confirmation(route.port) } else { answer.code };
            self.routed(route.shown_destination().as_bytes(), code);
        }
        if is_accepted {
            self.session_opened(route, is_sealed);
        }
        if is_for_to && let Some(recorder) = &mut self.recorder {
            recorder.routed(route.port, answer.path());
        }
    }

    /// From here on the connection carries more than commands and replies.
    pub(crate) fn leaves_commands(&mut self) {
        if let Some(recorder) = &mut self.recorder {
            recorder.add(Happening::Raw);
        }
    }

    pub(crate) fn session_opened(&mut self, route: &Route, is_sealed: bool) {
        self.session_closed();
        self.outlet = self.telemetry.metrics(&self.node, route.port);
        let session = OpenSession {
            node: self.node.clone(),
            arrived_on: self.port,
            port: route.port,
            destination: printable(route.shown_destination().as_bytes(), LONGEST_DESTINATION),
            is_sealed: is_sealed || route.is_seal_path(),
            mode: route.with.mode,
            origin: route.with.origin.clone(),
            since: SystemTime::now(),
        };
        self.destination.clone_from(&session.destination);
        self.metrics.streams.add((session.mode == Mode::Stream).into());
        self.session = Some(self.telemetry.sessions.lock().insert(session));
        self.metrics.sessions.inc();
    }

    pub(crate) fn session_closed(&mut self) {
        if let Some(key) = self.session.take() {
            let session = self.telemetry.sessions.lock().remove(key);
            self.metrics.streams.sub((session.mode == Mode::Stream).into());
            self.metrics.sessions.dec();
        }
    }
}

impl Drop for ConnectionMetrics {
    fn drop(&mut self) {
        self.session_closed();
    }
}
