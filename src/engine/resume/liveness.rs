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
}

/// What [`Liveness::check`] asks for.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Watch {
    Beat,
    RestUntil(Instant),
    /// Nothing has come for this long.
    Silent(Duration),
}

impl Liveness {
    pub(crate) fn new(heartbeat: Duration, now: Instant) -> Self {
        let heartbeat = heartbeat.clamp(Heartbeat::SHORTEST, Heartbeat::LONGEST);
        let silence = Heartbeat::silence(heartbeat);
        Self { heartbeat, silence, start: (now, 0), heard: now, next_beat: now + heartbeat }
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
    }

    pub(crate) fn check(&mut self, now: Instant) -> Watch {
        let deadline = self.heard + self.silence;
        if now >= deadline {
            Watch::Silent(self.silence)
        } else if now >= self.next_beat {
            self.next_beat = now + self.heartbeat;
            Watch::Beat
        } else {
            Watch::RestUntil(deadline.min(self.next_beat))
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
        let mut liveness = Liveness::new(second, now);
        let mut waits = Vec::new();
        for progress in [0, 0, 0, 0, 0, 7, 7] {
            waits.push(loop {
                match liveness.check(now) {
                    Watch::Beat => {}
                    Watch::RestUntil(time) => now = time,
                    Watch::Silent(wait) => break wait.as_secs(),
                }
            });
            liveness.on_new_path(now, progress, 30 * second);
        }
        assert_eq!(waits, [3, 6, 12, 24, 30, 30, 3]);
    }
}
