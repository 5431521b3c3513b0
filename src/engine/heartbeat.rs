//! When a control connection beats, and when its silence means an outage. The caller reads the clock.

use std::time::{Duration, Instant};

/// So many heartbeats may pass in silence before a link is down.
const MISSED: u32 = 3;

/// Beats fall on so many steps of each interval, so that those of many links share a wake-up.
const STEPS: u32 = 8;

/// The timing of one end of a control connection.
#[derive(Debug)]
pub(crate) struct Heartbeat {
    interval: Duration,
    /// How long after a beat the next is due, if the other end does not prompt one.
    period: Duration,
    /// Where the steps are counted from.
    origin: Instant,
    last_sent: Instant,
    last_heard: Instant,
    /// When this end was last due to look again.
    rests_until: Instant,
}

/// What a [`Heartbeat`] asks for.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Pulse {
    Beat,
    RestUntil(Instant),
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
            rests_until: now,
        }
    }

    /// This end mostly answers the other's beats, which halves its wake-ups. It still beats by
    /// itself, because on a full link the other's may be late.
    pub(crate) fn accepting(interval: Duration, origin: Instant, now: Instant) -> Self {
        let dialling = Self::dialling(interval, origin, now);
        Self { period: dialling.interval * 3 / 2, ..dialling }
    }

    /// The silence after which a link is down.
    pub(crate) fn silence(interval: Duration) -> Duration {
        MISSED * interval
    }

    pub(crate) fn interval(&self) -> Duration {
        self.interval
    }

    /// Notes a line from the other end, and tells whether to answer it with a beat.
    pub(crate) fn on_line(&mut self, now: Instant) -> bool {
        self.last_heard = now;
        let answers = self.period > self.interval && now >= self.last_sent + self.interval / 2;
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
        if now > self.rests_until + self.interval {
            // This node was not running, so it cannot know that the other was silent.
            self.last_heard = self.last_heard.max(now - self.interval);
        }
        self.rests_until = now;
        let silent_at = self.last_heard.max(last_data) + silence;
        let dead_at = self.last_heard + link_timeout.max(silence);
        let due = self.last_sent + self.period;
        let past_step = (due - self.origin).as_nanos() % (self.interval / STEPS).as_nanos();
        let due = due - Duration::from_nanos(past_step as u64);
        if now >= silent_at {
            Pulse::LinkSilent
        } else if now >= dead_at {
            Pulse::ConnectionDead
        } else if now >= due {
            self.last_sent = now;
            Pulse::Beat
        } else {
            self.rests_until = due.min(silent_at).min(dead_at);
            Pulse::RestUntil(self.rests_until)
        }
    }
}
