use std::time::{Duration, Instant};

use crate::engine::{Backoff, Heartbeat, Pulse};

const SECOND: Duration = Duration::from_secs(1);

/// Runs a heartbeat that hears no line, and gives its beats and its end, in milliseconds.
fn run(mut heartbeat: Heartbeat, start: Instant, has_data: bool) -> (Vec<u128>, u128, Pulse) {
    let (mut now, mut beats) = (start, Vec::new());
    loop {
        match heartbeat.poll(now, if has_data { now } else { start - 60 * SECOND }, 5 * SECOND) {
            Pulse::RestUntil(wake) => now = wake,
            Pulse::Beat => beats.push((now - start).as_millis()),
            end => return (beats, (now - start).as_millis(), end),
        }
    }
}

#[test]
fn a_link_is_silent_after_three_beats_unless_sessions_bring_bytes() {
    let start = Instant::now() + 60 * SECOND;
    let [dialling, accepting] =
        [Heartbeat::dialling, Heartbeat::accepting].map(|new| new(SECOND, start, start));
    assert_eq!(run(dialling, start, false), (vec![1000, 2000], 3000, Pulse::LinkSilent));
    assert_eq!(run(accepting, start, true), (vec![1500, 3000, 4500], 5000, Pulse::ConnectionDead));
}

#[test]
fn a_node_that_was_suspended_listens_before_it_blames_the_link() {
    let start = Instant::now();
    let (beats, end, pulse) =
        run(Heartbeat::dialling(SECOND, start, start), start + 60 * SECOND, false);
    assert_eq!((beats[0], pulse), (0, Pulse::LinkSilent));
    assert!(end >= 2000);
}

#[test]
fn only_the_accepting_end_answers_beats_and_not_a_flood_of_them() {
    let start = Instant::now();
    assert!(!Heartbeat::dialling(SECOND, start, start).on_line(start + SECOND));
    let mut accepting = Heartbeat::accepting(SECOND, start, start);
    assert_eq!([(); 2].map(|()| accepting.on_line(start + SECOND)), [true, false]);
}

#[test]
fn redials_back_off_to_two_heartbeats_or_three_seconds() {
    for (heartbeat, longest) in [(SECOND / 5, SECOND * 2 / 5), (60 * SECOND, 3 * SECOND)] {
        let mut backoff = Backoff::new(heartbeat);
        let pauses: Vec<_> = (0..20).map(|_| backoff.pause(1.0)).collect();
        assert!(pauses.is_sorted() && pauses[0] < SECOND / 10);
        assert!(pauses[19].abs_diff(longest) < SECOND / 1000);
        assert!(backoff.pause(0.0).abs_diff(longest / 2) < SECOND / 1000);
    }
}
