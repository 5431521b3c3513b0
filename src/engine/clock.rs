//! A store's time, which does not step when the machine's clock is set.

use crate::protocol::{History, Timestamp};

/// A longer stop is taken for a clock that was set meanwhile.
const LONGEST_STOP: Timestamp = 366 * 24 * 3600 * 1000;
/// Two clocks that are closer than this are taken to agree, since a line takes time to arrive.
const TOLERANCE: u64 = 5000;

/// A store's clocks at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Moment {
    /// Moves only while the node runs, so no mistake can make it forget an id early.
    pub(crate) running: Timestamp,
    /// Moves while the node is stopped too, since a destination forgets ids meanwhile.
    pub(crate) elapsed: Timestamp,
    /// The machine's clock, for people and other nodes.
    pub(crate) wall: Timestamp,
}

impl Moment {
    /// For a store with no clocks yet, whose `latest` record may be ahead of the machine's clock.
    pub(crate) fn first(wall: Timestamp, latest: Timestamp) -> Self {
        Self { running: wall.max(latest), elapsed: wall.max(latest), wall }
    }

    /// The moment after a stop that began at this one.
    pub(crate) fn resumed(self, wall: Timestamp) -> Self {
        let stop = wall.saturating_sub(self.wall);
        let stop = if (0..=LONGEST_STOP).contains(&stop) { stop } else { 0 };
        Self { elapsed: self.elapsed.saturating_add(stop), wall, ..self }
    }

    /// The moment after the node has run for `milliseconds` more.
    pub(crate) fn advanced(self, milliseconds: i64, wall: Timestamp) -> Self {
        let running = self.running.saturating_add(milliseconds);
        Self { running, elapsed: self.elapsed.saturating_add(milliseconds), wall }
    }

    /// Whether the machine's clock has been set since `earlier`.
    pub(crate) fn has_stepped_since(self, earlier: Self) -> bool {
        self.wall.abs_diff(earlier.on_wall(self.elapsed)) > 1000
    }

    pub(crate) fn on_wall(self, elapsed: Timestamp) -> Timestamp {
        shift(elapsed, self.elapsed, self.wall)
    }

    pub(crate) fn in_store(self, wall: Timestamp) -> Timestamp {
        shift(wall, self.wall, self.elapsed)
    }
}

/// Moves `time` from a clock that shows `from` to one that shows `to`.
fn shift(time: Timestamp, from: Timestamp, to: Timestamp) -> Timestamp {
    time.saturating_add(to.saturating_sub(from))
}

/// A holder's `history` on this machine's clock, which shows `own` while the holder's shows `theirs`.
pub(crate) fn on_own_clock(history: History, theirs: Timestamp, own: Timestamp) -> History {
    if theirs.abs_diff(own) <= TOLERANCE {
        return history;
    }
    History {
        since: shift(history.since, theirs, own),
        expires: shift(history.expires, theirs, own),
        ..history
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TODAY: Timestamp = 1_800_000_000_000;

    #[test]
    fn a_step_moves_neither_clock_and_a_stop_moves_one() {
        let start = Moment::first(1000, 0);
        let stepped = start.advanced(10, TODAY);
        assert_eq!(stepped, Moment { running: 1010, elapsed: 1010, wall: TODAY });
        assert!(stepped.has_stepped_since(start));
        assert!(!start.advanced(5000, 6000).has_stepped_since(start));
        assert_eq!(stepped.on_wall(1000), TODAY - 10);

        let later = stepped.resumed(TODAY + 500);
        assert_eq!((later.running, later.elapsed), (1010, 1510));
        assert_eq!(stepped.resumed(0).elapsed, 1010);
        assert_eq!(start.resumed(TODAY).elapsed, 1000);
    }
}
