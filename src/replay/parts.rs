//! Plays a long case offline on several threads, where its items do not depend on each other.

use std::{num::NonZero, panic::resume_unwind, thread};

use super::{Playback, ReplayError};

/// A thread is not worth starting for fewer.
const FEWEST_IN_A_PART: usize = 16 * 1024;

/// Each thread reads past the parts before its own, so more would gain little.
const MOST_PARTS: usize = 4;

/// The messages or queries that are left of a case.
pub(super) trait Items: Copy + Send + Sync {
    fn left(&self) -> usize;

    /// The `count` items after the next `skipped`. If one of those is broken, the part that has it
    /// says so, and this one does not matter.
    fn part(self, skipped: usize, count: usize) -> Self;
}

/// Has the effect of one call of `play`, which must take all the items that it is given.
pub(super) fn play_in_parts<I: Items>(
    items: &mut I,
    playback: &mut Playback<'_>,
    play: impl Fn(&mut I, &mut Playback<'_>) -> Result<(), ReplayError> + Sync,
) -> Result<(), ReplayError> {
    let (all, most) = (*items, MOST_PARTS.min(items.left() / FEWEST_IN_A_PART));
    if most < 2 || playback.needs_one_pass() {
        return play(items, playback);
    }
    let parts = most.min(thread::available_parallelism().map_or(1, NonZero::get));
    let start = |part: usize| all.left().div_ceil(parts).saturating_mul(part).min(all.left());
    let part = |number| all.part(start(number), start(number + 1) - start(number));
    let play_apart = &|number| {
        let mut items = part(number);
        let mut playback = Playback::new(&|_, _| {});
        play(&mut items, &mut playback).map(|()| (items, playback.transcript))
    };
    thread::scope(|scope| {
        let spawn = |number| thread::Builder::new().spawn_scoped(scope, move || play_apart(number));
        let threads: Vec<_> = (1..parts).map(spawn).collect();
        *items = part(0);
        play(items, playback)?;
        for (thread, number) in threads.into_iter().zip(1..) {
            let (end, transcript) = match thread {
                Ok(thread) => thread.join().unwrap_or_else(|panic| resume_unwind(panic)),
                Err(_no_thread) => play_apart(number),
            }?;
            *items = end;
            playback.transcript.extend_from_slice(&transcript);
        }
        Ok(())
    })
}
