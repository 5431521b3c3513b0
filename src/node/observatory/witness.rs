//! One connection's reports to the observatory. Pipelined messages are counted a batch at a time.

use std::{
    sync::Arc,
    time::{Instant, SystemTime},
};

use super::{Observatory, OpenSession, PortMeters};
use crate::{
    engine::Route,
    protocol::{Code, Command, Name, Port},
    text::printable,
};

const LONGEST_DESTINATION: usize = 100;

pub(in crate::node) struct Witness {
    observatory: Arc<Observatory>,
    node: Name,
    port: Port,
    meters: Arc<PortMeters>,
    /// Of the port that the latest session went to. They stay for the bodies still unanswered.
    outlet: Option<Arc<PortMeters>>,
    /// The key of the open session.
    session: Option<usize>,
    asked: u64,
    answered: u64,
    /// The number of the command that is being timed, and when it came.
    timed: Option<(u64, Instant)>,
}

impl Witness {
    pub(in crate::node) fn new(
        observatory: &Arc<Observatory>,
        node: &Name,
        port: Port,
    ) -> Option<Self> {
        let (meters, observatory, node) =
            (observatory.meters(node, port)?, observatory.clone(), node.clone());
        Some(Self {
            observatory,
            node,
            port,
            meters,
            outlet: None,
            session: None,
            asked: 0,
            answered: 0,
            timed: None,
        })
    }

    pub(in crate::node) fn commands(&mut self, command: Command<&[u8]>, count: u64) {
        self.meters.commands(command).inc_by(count);
        if self.timed.is_none() && matches!(command, Command::To(_) | Command::Data) {
            self.timed = Some((self.asked, Instant::now()));
        }
        self.asked += count;
    }

    pub(in crate::node) fn replies(&mut self, code: Code, count: u64) {
        self.meters.replies(code).inc_by(count);
        self.answered += count;
        if let Some((_, since)) = self.timed.take_if(|(number, _)| *number < self.answered) {
            self.meters.latency.observe(since.elapsed().as_secs_f64());
        }
    }

    pub(in crate::node) fn confirmed(&self, count: u64) {
        self.outlet.iter().for_each(|outlet| outlet.confirmed.inc_by(count));
    }

    /// Perhaps makes an event of how a `TO` was answered.
    pub(in crate::node) fn routed(&self, destination: &[u8], code: Code) {
        if self.observatory.wants_sample() {
            let text = format_args!(
                "TO:{} → {code} {}",
                printable(destination, LONGEST_DESTINATION),
                code.meaning()
            );
            self.observatory.record(&self.node, self.port, !code.is_accepted(), text);
        }
    }

    pub(in crate::node) fn session_opened(&mut self, route: &Route) {
        self.session_closed();
        self.outlet = self.observatory.meters(&self.node, route.port);
        let session = OpenSession {
            node: self.node.clone(),
            arrived_on: self.port,
            port: route.port,
            destination: printable(route.destination.as_bytes(), LONGEST_DESTINATION),
            since: SystemTime::now(),
        };
        self.session = Some(self.observatory.sessions.lock().insert(session));
        self.meters.sessions.inc();
    }

    pub(in crate::node) fn session_closed(&mut self) {
        if let Some(key) = self.session.take() {
            self.observatory.sessions.lock().remove(key);
            self.meters.sessions.dec();
        }
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.session_closed();
    }
}
