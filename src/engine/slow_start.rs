//! How far a sender of messages with ids runs ahead of its answers, once one has failed.

/// A failure ends the session, and all that was in flight behind it must be sent again. So from
/// then on, only half as much may be in flight as has been confirmed since. However many messages
/// fail, that wastes about one full window, and half the size of the messages that arrive.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SlowStart {
    /// The bytes confirmed since the latest failure, if there has been one.
    confirmed: Option<u64>,
    in_flight: u64,
}

impl SlowStart {
    /// What a message counts beside its body, for its `DATA` line.
    pub(crate) const OVERHEAD: u64 = 64;

    /// Whether another message may begin. One always may when nothing is in flight.
    pub(crate) fn has_room(&self) -> bool {
        self.confirmed.is_none_or(|confirmed| self.in_flight <= confirmed / 2)
    }

    pub(crate) fn on_sent(&mut self, bytes: u64) {
        self.in_flight += bytes;
    }

    pub(crate) fn on_confirmed(&mut self, bytes: u64) {
        self.in_flight -= bytes;
        if let Some(confirmed) = &mut self.confirmed {
            *confirmed += bytes;
        }
    }

    pub(crate) fn on_session_end(&mut self, has_failed: bool) {
        self.in_flight = 0;
        if has_failed {
            self.confirmed = Some(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends at most 4,096 messages, has them all confirmed, and gives their number.
    fn round_trip(window: &mut SlowStart) -> u64 {
        let mut count = 0;
        while count < 4096 && window.has_room() {
            window.on_sent(1000);
            count += 1;
        }
        window.on_confirmed(count * 1000);
        count
    }

    #[test]
    fn only_a_failure_shrinks_the_window_and_it_grows_again() {
        let mut window = SlowStart::default();
        assert_eq!(round_trip(&mut window), 4096);
        window.on_session_end(false);
        assert_eq!(round_trip(&mut window), 4096);
        window.on_sent(1000);
        window.on_session_end(true);
        let counts = [(); 23].map(|()| round_trip(&mut window));
        assert_eq!(counts[..6], [1, 1, 2, 3, 4, 6]);
        assert_eq!(counts[21..], [4046, 4096]);
    }
}
