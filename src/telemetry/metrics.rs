//! The metrics. Their labels come from the network file and from fixed lists, never from the wire.

use std::collections::HashMap;

use parking_lot::Mutex;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry, TextEncoder, core::Collector,
};
use tokio::runtime::Handle;

use crate::{
    identity::{Expiry, unix_now},
    protocol::{Code, Command, Name, Port, QueueSummary},
    transport::Meter,
};

const COMMANDS: [&str; 6] = ["DATA", "TO", "QUIT", "VIA", "WITH", "other"];
const SECONDS: [f64; 10] = [0.0001, 0.0005, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0];

pub(super) struct Families {
    registry: Registry,
    commands: IntCounterVec,
    replies: IntCounterVec,
    confirmed: IntCounterVec,
    bytes_received: IntCounterVec,
    bytes_sent: IntCounterVec,
    dial_failures: IntCounterVec,
    sessions: IntGaugeVec,
    latency: HistogramVec,
    streams: IntGaugeVec,
    seals: IntGaugeVec,
    seal_moves: IntCounterVec,
    link_up: IntGaugeVec,
    queue_messages: IntGaugeVec,
    queue_bytes: IntGaugeVec,
    queue_age: IntGaugeVec,
    store_alarms: IntGaugeVec,
    tasks: IntGauge,
    pub(super) reload_failures: IntCounter,
    expiry: IntGaugeVec,
    expiring: IntGaugeVec,
    /// The node, the label `certificate`, and the expiry.
    certificates: Mutex<Vec<(Name, &'static str, Expiry)>>,
}

impl Families {
    pub(super) fn new() -> Self {
        fn add<C: Collector + Clone + 'static>(
            registry: &Registry,
            family: prometheus::Result<C>,
        ) -> C {
            let registered = family
                .and_then(|family| registry.register(Box::new(family.clone())).map(|()| family));
            registered.expect("the names are fixed, valid and distinct")
        }
        let registry = Registry::new();
        let counter = |name: &str, help: &str, label: &[&str]| {
            add(
                &registry,
                IntCounterVec::new(Opts::new(name, help), &[&["node", "port"], label].concat()),
            )
        };
        let of_certificate = |name: &str, help: &str| {
            add(&registry, IntGaugeVec::new(Opts::new(name, help), &["node", "certificate"]))
        };
        let of_queue = |name: &str, help: &str, labels: &[&str]| {
            add(&registry, IntGaugeVec::new(Opts::new(name, help), labels))
        };
        let sessions = Opts::new("outernet_open_sessions", "Open sessions that came in on a port.");
        let streams = Opts::new("outernet_open_streams", "Those open sessions that are streams.");
        let seals = Opts::new("outernet_open_seals", "Seals of this node whose path uses a port.");
        let link_up = Opts::new("outernet_link_up", "1 while a port's neighbour can be reached.");
        let latency = HistogramOpts::new(
            "outernet_reply_latency_seconds",
            "Time from a TO or DATA line to its reply, for one command of a connection at a time.",
        );
        Self {
            commands: counter(
                "outernet_commands_total",
                "Commands that came in on a port.",
                &["command"],
            ),
            replies: counter(
                "outernet_replies_total",
                "Replies to the commands that came in on a port.",
                &["code"],
            ),
            confirmed: counter(
                "outernet_confirmed_messages_total",
                "Messages routed to a port and accepted there.",
                &[],
            ),
            bytes_received: counter(
                "outernet_received_bytes_total",
                "Bytes read on a port, inside any TLS.",
                &[],
            ),
            bytes_sent: counter(
                "outernet_sent_bytes_total",
                "Bytes written on a port, inside any TLS.",
                &[],
            ),
            dial_failures: counter(
                "outernet_dial_failures_total",
                "Sessions that could not reach a port's peer.",
                &[],
            ),
            sessions: add(&registry, IntGaugeVec::new(sessions, &["node", "port"])),
            latency: add(
                &registry,
                HistogramVec::new(latency.buckets(SECONDS.into()), &["node", "port"]),
            ),
            streams: add(&registry, IntGaugeVec::new(streams, &["node", "port"])),
            seals: add(&registry, IntGaugeVec::new(seals, &["node", "port"])),
            seal_moves: counter(
                "outernet_seal_moves_total",
                "Seals of this node that have resumed on a new path, by that path's port.",
                &[],
            ),
            link_up: add(&registry, IntGaugeVec::new(link_up, &["node", "port"])),
            queue_messages: of_queue(
                "outernet_queue_messages",
                "The messages and reports in a node's store.",
                &["node", "state"],
            ),
            queue_bytes: of_queue(
                "outernet_queue_bytes",
                "What a node's store holds, of its queue limit.",
                &["node"],
            ),
            queue_age: of_queue(
                "outernet_queue_age_seconds",
                "How long the oldest waiting message of a node has been queued.",
                &["node"],
            ),
            store_alarms: of_queue(
                "outernet_store_alarms",
                "What is wrong with a node's store until an operator acts.",
                &["node"],
            ),
            tasks: add(
                &registry,
                IntGauge::new("outernet_tasks", "Asynchronous tasks alive in the process."),
            ),
            reload_failures: add(
                &registry,
                IntCounter::new(
                    "outernet_reload_failures_total",
                    "Reloads that left the old network in place.",
                ),
            ),
            expiry: of_certificate(
                "outernet_certificate_expiry_timestamp_seconds",
                "When a node's certificate, or the first of its authorities, expires.",
            ),
            expiring: of_certificate(
                "outernet_certificate_expiring",
                "1 from 30 days before that expiry, and 0 until then.",
            ),
            certificates: Mutex::default(),
            registry,
        }
    }

    pub(super) fn for_port(&self, node: &Name, port: Port) -> PortMetrics {
        let port = port.to_string();
        let labels @ [node, port] = [node.as_str(), &port];
        PortMetrics {
            commands: COMMANDS
                .map(|command| self.commands.with_label_values(&[node, port, command])),
            replies: Code::ALL
                .map(|code| self.replies.with_label_values(&[node, port, &code.to_string()])),
            confirmed: self.confirmed.with_label_values(&labels),
            bytes_received: self.bytes_received.with_label_values(&labels),
            bytes_sent: self.bytes_sent.with_label_values(&labels),
            dial_failures: self.dial_failures.with_label_values(&labels),
            sessions: self.sessions.with_label_values(&labels),
            streams: self.streams.with_label_values(&labels),
            seals: self.seals.with_label_values(&labels),
            seal_moves: self.seal_moves.with_label_values(&labels),
            latency: self.latency.with_label_values(&labels),
            link: Mutex::default(),
        }
    }

    /// Undoes [`Self::for_port`]. Whoever still holds the port's metrics counts unseen.
    pub(super) fn remove_port(&self, node: &Name, port: Port) {
        let port = port.to_string();
        let labels @ [node, port] = [node.as_str(), &port];
        for command in COMMANDS {
            _ = self.commands.remove_label_values(&[node, port, command]);
        }
        for code in Code::ALL {
            _ = self.replies.remove_label_values(&[node, port, &code.to_string()]);
        }
        for family in [&self.confirmed, &self.bytes_received, &self.bytes_sent, &self.dial_failures]
        {
            _ = family.remove_label_values(&labels);
        }
        _ = self.sessions.remove_label_values(&labels);
        _ = self.streams.remove_label_values(&labels);
        _ = self.seals.remove_label_values(&labels);
        _ = self.seal_moves.remove_label_values(&labels);
        _ = self.latency.remove_label_values(&labels);
    }

    /// Replaces the ports that have `link_up`.
    pub(super) fn set_links<'a>(
        &self,
        links: impl Iterator<Item = (&'a (Name, Port), &'a PortMetrics)>,
    ) {
        self.link_up.reset();
        for ((node, port), metrics) in links {
            let gauge = self.link_up.with_label_values(&[node.as_str(), &port.to_string()]);
            gauge.set((*metrics.link.lock() == Some(Ok(()))).into());
        }
    }

    /// Replaces the nodes that have a queue.
    pub(super) fn set_queues(&self, queues: &HashMap<Name, QueueSummary>) {
        [&self.queue_messages, &self.queue_bytes, &self.queue_age]
            .into_iter()
            .for_each(IntGaugeVec::reset);
        for (node, &QueueSummary { waiting, undeliverable, reports, bytes, age, .. }) in queues {
            for (state, count) in
                [("waiting", waiting), ("undeliverable", undeliverable), ("report", reports)]
            {
                self.queue_messages.with_label_values(&[node.as_str(), state]).set(count as i64);
            }
            self.queue_bytes.with_label_values(&[node.as_str()]).set(bytes as i64);
            self.queue_age.with_label_values(&[node.as_str()]).set(age as i64);
        }
    }

    /// Replaces the nodes that have a store.
    pub(super) fn set_store_alarms(&self, alarms: &HashMap<Name, usize>) {
        self.store_alarms.reset();
        for (node, &count) in alarms {
            self.store_alarms.with_label_values(&[node.as_str()]).set(count as i64);
        }
    }

    pub(super) fn set_certificates(&self, certificates: Vec<(Name, &'static str, Expiry)>) {
        *self.certificates.lock() = certificates;
    }

    /// At each reading, because a certificate comes near its end with no event to say so.
    fn update_certificates(&self) {
        self.expiry.reset();
        self.expiring.reset();
        let now = unix_now();
        for (node, kind, expiry) in self.certificates.lock().iter() {
            let labels = [node.as_str(), kind];
            self.expiry.with_label_values(&labels).set(expiry.0 as i64);
            self.expiring.with_label_values(&labels).set(expiry.is_near(now).into());
        }
    }

    pub(super) fn encode(&self) -> String {
        self.update_certificates();
        self.tasks.set(
            Handle::try_current().map_or(0, |runtime| runtime.metrics().num_alive_tasks() as i64),
        );
        TextEncoder::new()
            .encode_to_string(&self.registry.gather())
            .expect("no family is empty or unnamed")
    }
}

pub(crate) struct PortMetrics {
    commands: [IntCounter; COMMANDS.len()],
    replies: [IntCounter; Code::ALL.len()],
    pub(crate) confirmed: IntCounter,
    pub(crate) bytes_received: IntCounter,
    pub(crate) bytes_sent: IntCounter,
    pub(crate) dial_failures: IntCounter,
    pub(crate) sessions: IntGauge,
    pub(crate) streams: IntGauge,
    pub(crate) seals: IntGauge,
    pub(crate) seal_moves: IntCounter,
    pub(super) latency: Histogram,
    /// `None` until something is known of the link.
    link: Mutex<Option<Result<(), String>>>,
}

impl PortMetrics {
    pub(super) fn commands(&self, command: Command<&[u8]>) -> &IntCounter {
        &self.commands[match command {
            Command::Data | Command::Labelled(_) => 0,
            Command::To(_) => 1,
            Command::Quit => 2,
            Command::Via(_) => 3,
            Command::With(_) => 4,
            Command::Digits | Command::Unknown { .. } | Command::TooLong(_) => 5,
        }]
    }

    pub(super) fn replies(&self, code: Code) -> &IntCounter {
        &self.replies[Code::ALL.iter().position(|known| *known == code).unwrap_or_default()]
    }

    pub(crate) fn bodies_received(&self) -> u64 {
        self.commands(Command::Data).get()
    }

    pub(crate) fn refusals(&self) -> u64 {
        Code::ALL
            .into_iter()
            .filter(|code| code.number() >= 300)
            .map(|code| self.replies(code).get())
            .sum()
    }

    /// Why the link is thought to be down.
    pub(crate) fn failure(&self) -> Option<String> {
        self.link.lock().clone()?.err()
    }

    /// Notes what the heartbeat, or else the latest session, has shown of the link.
    pub(crate) fn set_link(&self, failure: Option<String>) {
        *self.link.lock() = Some(failure.map_or(Ok(()), Err));
    }
}

impl Meter for PortMetrics {
    fn received(&self, bytes: u64) {
        self.bytes_received.inc_by(bytes);
    }

    fn sent(&self, bytes: u64) {
        self.bytes_sent.inc_by(bytes);
    }
}
