//! When a stream beats, and when silence means that its path is lost. The caller reads the clock.

use std::time::{Duration, Instant};

use crate::engine::Heartbeat;

/// The timing of one end of a stream.
#[derive(Debug)]
pub(crate) struct Liveness {
    heartbeat: Duration,
    /// How long the present path may be silent.
    silence: Duration,
    /// When the present path was taken up, and the stream's progress then.
    start: (Instant, u64),
    heard: Instant,
    next_beat: Instant,
    /// The heartbeat of an idle stream, if that is longer.
    idle: Option<Duration>,
    /// When the stream was last used, and its count of bytes since then.
    used: (Instant, u64),
    is_resting: bool,
}

/// What [`Liveness::check`] asks for.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Watch {
    Beat,
    WaitUntil(Instant),
    /// Nothing has come for this long.
    Silent(Duration),
}

impl Liveness {
    pub(crate) fn new(heartbeat: Duration, idle: Option<Duration>, now: Instant) -> Self {
        let heartbeat = heartbeat.clamp(Heartbeat::SHORTEST, Heartbeat::LONGEST);
        let silence = Heartbeat::silence(heartbeat);
        Self {
            heartbeat,
            silence,
            start: (now, 0),
            heard: now,
            next_beat: now + heartbeat,
            idle: idle.filter(|idle| *idle > heartbeat).map(|idle| idle.min(Heartbeat::LONGEST)),
            used: (now, 0),
            is_resting: false,
        }
    }

    /// Each end rests by its own count, so then a beat must ask the other for an answer.
    pub(crate) fn may_rest(&self) -> bool {
        self.idle.is_some()
    }

    /// `bytes` counts all that the stream has been given to send, and has received.
    pub(crate) fn on_count(&mut self, now: Instant, bytes: u64) {
        if bytes != self.used.1 {
            self.used.1 = bytes;
            self.wake(now);
        }
    }

    fn wake(&mut self, now: Instant) {
        self.used.0 = now;
        if self.is_resting {
            self.is_resting = false;
            self.heard = now;
            self.next_beat = now;
        }
    }

    /// Any byte counts, even a part of a record.
    pub(crate) fn on_bytes(&mut self, now: Instant) {
        self.heard = now;
    }

    /// If the last path got nothing through in a short life, the link may only be slow. So the next
    /// may be silent for twice as long, up to `longest`.
    pub(crate) fn on_new_path(&mut self, now: Instant, progress: u64, longest: Duration) {
        let (start, progress_at_start) = self.start;
        let has_worked = progress != progress_at_start || self.heard - start > self.silence;
        let usual = Heartbeat::silence(self.heartbeat);
        self.silence = if has_worked { usual } else { (2 * self.silence).min(longest).max(usual) };
        self.start = (now, progress);
        self.heard = now;
        self.wake(now);
    }

    pub(crate) fn check(&mut self, now: Instant) -> Watch {
        let rest = self.idle.filter(|_| self.is_resting).unwrap_or_default();
        let deadline = self.heard + rest + self.silence;
        if now >= deadline {
            Watch::Silent(rest + self.silence)
        } else if now >= self.next_beat {
            let idle = self
                .idle
                .filter(|idle| now >= self.used.0 + Heartbeat::time_to_idle(self.heartbeat, *idle));
            self.is_resting = idle.is_some();
            self.next_beat = now + idle.unwrap_or(self.heartbeat);
            Watch::Beat
        } else {
            Watch::WaitUntil(deadline.min(self.next_beat))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_doubles_while_paths_get_nothing_through() {
        let second = Duration::from_secs(1);
        let mut now = Instant::now();
        let mut liveness = Liveness::new(second, None, now);
        let mut waits = Vec::new();
        for progress in [0, 0, 0, 0, 0, 7, 7] {
            waits.push(loop {
                match liveness.check(now) {
                    Watch::Beat => {}
                    Watch::WaitUntil(time) => now = time,
                    Watch::Silent(wait) => break wait.as_secs(),
                }
            });
            liveness.on_new_path(now, progress, 30 * second);
        }
        assert_eq!(waits, [3, 6, 12, 24, 30, 30, 3]);
    }

    #[test]
    fn an_idle_stream_beats_seldom_and_its_next_byte_brings_the_quick_beat_back() {
        let second = Duration::from_secs(1);
        let (start, mut beats) = (Instant::now(), 0);
        let (mut now, mut liveness) = (start, Liveness::new(second, Some(60 * second), start));
        while now < start + 630 * second {
            match liveness.check(now) {
                Watch::Beat => {
                    beats += 1;
                    liveness.on_bytes(now);
                }
                Watch::WaitUntil(time) => now = time,
                Watch::Silent(_) => panic!("its beats were answered"),
            }
        }
        assert_eq!(beats, 30 + 9);
        liveness.on_count(now, 1);
        assert_eq!(liveness.check(now), Watch::Beat);
        assert_eq!(liveness.check(now + 3 * second), Watch::Silent(3 * second));
    }
}
