//! When a control connection beats, and when its silence means an outage. The caller reads the clock.
//!
//! An end that has no use for the link says so in its beats. While the last beat of each end has
//! said that, the link *rests*, and beats seldom. Either end wakes it with an ordinary beat.

use std::time::{Duration, Instant};

use crate::protocol::ControlLine;

/// So many heartbeats may pass in silence before a link is down.
const MISSED: u32 = 3;

/// Beats fall on so many steps of each interval, so that those of many links share a wake-up.
const STEPS: u32 = 8;

/// So many heartbeats pass after a link or a seal was last used, before it counts as idle.
const BEFORE_IDLE: u32 = 30;

/// The timing of one end of a control connection.
#[derive(Debug)]
pub(crate) struct Heartbeat {
    interval: Duration,
    /// How long after a beat the next is due, if the other end does not prompt one.
    period: Duration,
    /// Where the steps are counted from.
    origin: Instant,
    last_sent: Instant,
    /// Silence counts from here: the last line, or during a rest, when the next is due.
    last_heard: Instant,
    /// When this end was last due to look again.
    waits_until: Instant,
    rest: Option<Rest>,
}

/// What the two ends of a connection that may rest have told each other.
#[derive(Debug)]
struct Rest {
    interval: Duration,
    /// The other end is known to understand it.
    is_agreed: bool,
    has_said_idle: bool,
    has_heard_idle: bool,
    last_used: Instant,
}

/// What a [`Heartbeat`] asks for.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Pulse {
    /// With the line that [`Heartbeat::beat`] gives.
    Beat,
    WaitUntil(Instant),
    /// Nothing at all has come from the neighbour.
    LinkSilent,
    /// The neighbour is heard on other connections, and this one has gone dead.
    ConnectionDead,
}

impl Heartbeat {
    pub(crate) const SHORTEST: Duration = Duration::from_millis(10);
    pub(crate) const LONGEST: Duration = Duration::from_secs(3600);

    pub(crate) fn dialling(interval: Duration, origin: Instant, now: Instant) -> Self {
        let interval = interval.clamp(Self::SHORTEST, Self::LONGEST);
        Self {
            interval,
            period: interval,
            origin,
            last_sent: now,
            last_heard: now,
            waits_until: now,
            rest: None,
        }
    }

    /// This end mostly answers the other's beats, which halves its wake-ups. It still beats by
    /// itself, because on a full link the other's may be late.
    pub(crate) fn accepting(interval: Duration, origin: Instant, now: Instant) -> Self {
        let dialling = Self::dialling(interval, origin, now);
        Self { period: dialling.interval * 3 / 2, ..dialling }
    }

    /// Lets it rest for `idle` between beats. The end that accepts knows from the greeting that the
    /// other can, and so is the first to say that it is idle.
    pub(crate) fn with_rest(self, idle: Option<Duration>) -> Self {
        let rest = idle.filter(|idle| *idle > self.interval).map(|idle| Rest {
            interval: idle.min(Self::LONGEST),
            is_agreed: self.is_accepting(),
            has_said_idle: false,
            has_heard_idle: false,
            last_used: self.last_sent,
        });
        Self { rest, ..self }
    }

    /// How long something that beats at `interval`, or else at `idle`, must be unused to be idle.
    pub(crate) fn time_to_idle(interval: Duration, idle: Duration) -> Duration {
        (BEFORE_IDLE * interval).min(idle)
    }

    fn is_accepting(&self) -> bool {
        self.period > self.interval
    }

    /// The time between beats, while the link rests.
    fn resting(&self) -> Option<Duration> {
        self.rest
            .as_ref()
            .filter(|rest| rest.has_said_idle && rest.has_heard_idle)
            .map(|rest| rest.interval)
    }

    pub(crate) fn is_resting(&self) -> bool {
        self.resting().is_some()
    }

    /// Since when the other end has been silent. During a rest, that is yet to come.
    pub(crate) fn silent_since(&self) -> Instant {
        self.last_heard
    }

    /// Notes when a session has last used the link.
    pub(crate) fn on_use(&mut self, last_used: Instant) {
        if let Some(rest) = &mut self.rest {
            rest.last_used = rest.last_used.max(last_used);
        }
    }

    fn is_idle(&self, now: Instant) -> bool {
        let is_unused =
            |rest: &Rest| now >= rest.last_used + Self::time_to_idle(self.interval, rest.interval);
        self.rest.as_ref().is_some_and(|rest| rest.is_agreed && is_unused(rest))
    }

    /// The line for a beat that is sent `now`.
    pub(crate) fn beat(&mut self, now: Instant) -> ControlLine {
        let (is_idle, was_resting) = (self.is_idle(now), self.is_resting());
        if let Some(rest) = &mut self.rest {
            rest.has_said_idle = is_idle;
        }
        match (was_resting, self.resting()) {
            (false, Some(idle)) => self.last_heard = now + idle,
            (true, None) => self.last_heard = self.last_heard.min(now),
            _ => {}
        }
        if is_idle { ControlLine::Rest } else { ControlLine::Beat }
    }

    /// The silence after which a link is down.
    pub(crate) fn silence(interval: Duration) -> Duration {
        MISSED * interval
    }

    pub(crate) fn interval(&self) -> Duration {
        self.interval
    }

    /// Notes a line from the other end, and tells whether to answer it with a beat.
    pub(crate) fn on_line(&mut self, line: ControlLine, now: Instant) -> bool {
        let was_resting = self.is_resting();
        if let Some(rest) = &mut self.rest {
            rest.has_heard_idle = line == ControlLine::Rest;
            rest.is_agreed |= rest.has_heard_idle;
        }
        self.last_heard = now + self.resting().unwrap_or_default();
        let is_woken = was_resting && !self.is_resting();
        let answers =
            is_woken || (self.is_accepting() && now >= self.last_sent + self.interval / 2);
        if answers {
            self.last_sent = now;
        }
        answers
    }

    /// `last_data` is when a session last brought bytes from the neighbour.
    pub(crate) fn poll(
        &mut self,
        now: Instant,
        last_data: Instant,
        link_timeout: Duration,
    ) -> Pulse {
        let silence = Self::silence(self.interval);
        if now > self.waits_until + self.interval {
            // This node was not running, so it cannot know that the other was silent.
            self.last_heard = self.last_heard.max(now - self.interval);
        }
        self.waits_until = now;
        let silent_at = self.last_heard.max(last_data) + silence;
        let dead_at = self.last_heard + link_timeout.max(silence);
        let pause = self.resting().map_or(self.period, |idle| idle + self.period - self.interval);
        let due = self.last_sent + pause;
        let past_step = (due - self.origin).as_nanos() % (self.interval / STEPS).as_nanos();
        let due = due - Duration::from_nanos(past_step as u64);
        if now >= silent_at {
            Pulse::LinkSilent
        } else if now >= dead_at {
            Pulse::ConnectionDead
        } else if now >= due || (self.is_resting() && !self.is_idle(now)) {
            self.last_sent = now;
            Pulse::Beat
        } else {
            self.waits_until = due.min(silent_at).min(dead_at);
            Pulse::WaitUntil(self.waits_until)
        }
    }
}
