//! Warnings about traffic, at a rate that no client can drive up.

use std::{collections::HashMap, fmt, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Telemetry;
use crate::{
    protocol::{Name, Origin, Port},
    text::printable,
};

const LINES_IN_A_WINDOW: u32 = 5;
const WINDOW: Duration = Duration::from_secs(10);

/// Each topic has its own allowance, so a flood of one kind hides no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    Accept,
    Application,
    ConnectionLimit,
    Control,
    Dial,
    Foreign,
    Handshake,
    /// Each link has its own allowance, since each change matters.
    Health(Port),
    Hint,
    Link,
    LongLine,
    Loop,
    Move,
    Oversize,
    Seal,
    Stall,
    NotAllowed,
    Store,
    Stream,
    Terminal,
    Undeliverable,
}

/// The target of [`log_delivery`]'s lines, which are off unless it is turned on.
pub(crate) const DELIVERY_LOG: &str = "outernet::delivery";

/// One line for a message or a stream that has ended at `node`. It has no limit on its rate.
#[inline]
pub(crate) fn log_delivery(
    node: &Name,
    origin: Option<&Origin>,
    destination: &str,
    bytes: u64,
    outcome: &dyn fmt::Display,
) {
    tracing::debug!(
        target: DELIVERY_LOG,
        %node,
        origin = origin.map_or_else(|| "(unknown)".into(), Origin::to_string),
        destination = printable(destination.as_bytes(), 200),
        bytes,
        "{outcome}"
    );
}

pub(crate) struct RateLimitedLog {
    node: Name,
    telemetry: Option<Arc<Telemetry>>,
    windows: Mutex<HashMap<Topic, Window>>,
}

struct Window {
    opened: Instant,
    lines: u32,
    left_out: u64,
}

impl RateLimitedLog {
    pub(crate) fn new(node: Name, telemetry: Option<Arc<Telemetry>>) -> Self {
        Self { node, telemetry, windows: Mutex::default() }
    }

    pub(crate) fn warn(&self, topic: Topic, port: Port, event: impl fmt::Display) {
        let Some(left_out) = self.admit(topic) else { return };
        let similar_left_out = (left_out > 0).then_some(left_out);
        tracing::warn!(node = %self.node, port = port.number(), similar_left_out, "{event}");
        // The map shows the state of each link by itself.
        if let Some(telemetry) = &self.telemetry
            && !matches!(topic, Topic::Health(_))
        {
            telemetry.record(&self.node, port, true, event);
        }
    }

    /// The same as [`Self::warn`], for good news.
    pub(crate) fn info(&self, topic: Topic, port: Port, event: impl fmt::Display) {
        let Some(left_out) = self.admit(topic) else { return };
        let similar_left_out = (left_out > 0).then_some(left_out);
        tracing::info!(node = %self.node, port = port.number(), similar_left_out, "{event}");
    }

    /// If a line may be written now, how many were left out since the last.
    fn admit(&self, topic: Topic) -> Option<u64> {
        let now = Instant::now();
        let mut windows = self.windows.lock();
        let window = windows.entry(topic).or_insert(Window { opened: now, lines: 0, left_out: 0 });
        if now - window.opened >= WINDOW {
            (window.opened, window.lines) = (now, 0);
        }
        if window.lines == LINES_IN_A_WINDOW {
            window.left_out += 1;
            return None;
        }
        window.lines += 1;
        Some(std::mem::take(&mut window.left_out))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_is_cut_off_and_counted() {
        let log = RateLimitedLog::new(Name::parse(b"RED").unwrap(), None);
        assert_eq!((0..100).filter_map(|_| log.admit(Topic::Dial)).count(), 5);
        assert_eq!(log.admit(Topic::Stall), Some(0));
        tokio::time::advance(WINDOW).await;
        assert_eq!(log.admit(Topic::Dial), Some(95));
    }
}
