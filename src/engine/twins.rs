//! Noticing that two processes run as one neighbour, and take its link from each other.
//!
//! A process that dials its control connection again names its *run*, which a restart or a reload
//! ends. So a run that comes back after another's greeting was alive beside that other.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// So many runs are remembered, for a disk image that was copied more than once.
const MOST_RUNS: usize = 16;

/// A process that has lost the link dials again well within this time.
const QUIET: Duration = Duration::from_secs(10);

/// The greetings that one link has had.
#[derive(Debug, Default)]
pub(crate) struct Twins {
    /// The newest is last.
    runs: VecDeque<u64>,
    latest: Option<u64>,
    last_seen: Option<Instant>,
}

impl Twins {
    /// Notes a greeting, and tells whether it is the first sign of twins since they were last seen.
    pub(crate) fn on_greeting(&mut self, run: Option<u64>, now: Instant) -> bool {
        let before = std::mem::replace(&mut self.latest, run);
        let Some(run) = run.filter(|_| run != before) else { return false };
        if !self.runs.contains(&run) {
            if self.runs.len() == MOST_RUNS {
                self.runs.pop_front();
            }
            self.runs.push_back(run);
            return false;
        }
        let is_news = !self.are_seen(now);
        self.last_seen = Some(now);
        is_news
    }

    pub(crate) fn are_seen(&self, now: Instant) -> bool {
        self.last_seen.is_some_and(|seen| now < seen + QUIET)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_run_that_comes_back_is_a_twin() {
        let (mut twins, now) = (Twins::default(), Instant::now());
        // Restarts, reloads and lost connections.
        for run in [None, None, Some(1), Some(1), None, Some(2), None, Some(3)] {
            assert!(!twins.on_greeting(run, now) && !twins.are_seen(now));
        }
        // The other process may be of a version that names no run.
        let news = [None, Some(3), None, Some(3)].map(|run| twins.on_greeting(run, now));
        assert_eq!(news, [false, true, false, false]);
        assert!(twins.are_seen(now) && !twins.are_seen(now + QUIET));
    }
}
