use std::time::{Duration, Instant};

use crate::{
    engine::{Backoff, Heartbeat, Pulse},
    protocol::ControlLine,
};

const SECOND: Duration = Duration::from_secs(1);

/// Runs a heartbeat that hears no line, and gives its beats and its end, in milliseconds.
fn run(mut heartbeat: Heartbeat, start: Instant, has_data: bool) -> (Vec<u128>, u128, Pulse) {
    let (mut now, mut beats) = (start, Vec::new());
    loop {
        match heartbeat.poll(now, if has_data { now } else { start - 60 * SECOND }, 5 * SECOND) {
            Pulse::WaitUntil(wake) => now = wake,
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
    assert!(!Heartbeat::dialling(SECOND, start, start).on_line(ControlLine::Beat, start + SECOND));
    let mut accepting = Heartbeat::accepting(SECOND, start, start);
    assert_eq!(
        [(); 2].map(|()| accepting.on_line(ControlLine::Beat, start + SECOND)),
        [true, false]
    );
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

/// The dialling and the accepting end of one connection, on which lines take no time.
struct Link {
    ends: [Heartbeat; 2],
    now: Instant,
    lines: Vec<ControlLine>,
}

impl Link {
    fn new([dialling, accepting]: [Option<Duration>; 2]) -> Self {
        let now = Instant::now() + 3600 * SECOND;
        let ends = [
            Heartbeat::dialling(SECOND, now, now).with_rest(dialling),
            Heartbeat::accepting(SECOND, now, now).with_rest(accepting),
        ];
        Self { ends, now, lines: Vec::new() }
    }

    /// Gives the lines that pass in so many `seconds`.
    fn run(&mut self, seconds: u32) -> Vec<ControlLine> {
        for _ in 0..8 * seconds {
            for mut end in 0..2 {
                let mut beats =
                    match self.ends[end].poll(self.now, self.now - 3600 * SECOND, 30 * SECOND) {
                        Pulse::Beat => true,
                        Pulse::WaitUntil(_) => false,
                        end => panic!("{end:?}"),
                    };
                while beats {
                    let line = self.ends[end].beat(self.now);
                    self.lines.push(line.clone());
                    end = 1 - end;
                    beats = self.ends[end].on_line(line, self.now);
                }
            }
            self.now += SECOND / 8;
        }
        std::mem::take(&mut self.lines)
    }

    /// How long `end` takes to give the link up, if it hears nothing more.
    fn time_to_silence(mut self, end: usize) -> Duration {
        let (start, heartbeat) = (self.now, &mut self.ends[end]);
        loop {
            match heartbeat.poll(self.now, start - 3600 * SECOND, 30 * SECOND) {
                Pulse::Beat => _ = heartbeat.beat(self.now),
                Pulse::WaitUntil(wake) => self.now = wake,
                _ => return self.now - start,
            }
        }
    }
}

fn resting() -> Link {
    let mut link = Link::new([Some(60 * SECOND); 2]);
    link.run(40);
    link
}

#[test]
fn an_idle_link_beats_once_a_minute_until_either_end_uses_it() {
    for end in 0..2 {
        let mut link = resting();
        assert_eq!(link.run(600), vec![ControlLine::Rest; 20]);
        link.ends[end].on_use(link.now);
        assert!(link.run(20).len() >= 2 * 19);
        link.run(15);
        assert_eq!(link.run(600).len(), 20);
    }
}

#[test]
fn a_resting_link_that_has_died_is_found_in_three_beats_once_it_is_used() {
    for end in 0..2 {
        assert!((40..=63).contains(&resting().time_to_silence(end).as_secs()));
        let mut link = resting();
        link.ends[end].on_use(link.now);
        assert_eq!(link.time_to_silence(end), 3 * SECOND);
    }
}

#[test]
fn a_neighbour_that_knows_no_rest_never_hears_of_one() {
    let lines = Link::new([Some(60 * SECOND), None]).run(100);
    assert!(lines.len() >= 2 * 99 && !lines.contains(&ControlLine::Rest));
}
