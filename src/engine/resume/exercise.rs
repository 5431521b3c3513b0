//! Drives two ends of a stream by a script of any bytes, for the fuzz target and the tests.

use std::collections::VecDeque;

use super::{Resumable, SealError, SealSide, WindowBudget, budget::FREE_WINDOW};

const BUDGET: usize = 300_000;

struct End {
    machine: Resumable,
    budget: WindowBudget,
    written: usize,
    has_finished: bool,
    read: usize,
    has_read_end: bool,
    /// On its way from this end.
    wire: VecDeque<u8>,
}

/// What the script has come to.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Exercised {
    Whole,
    Reset,
    /// An end was given bytes that the other never sent.
    Attacked,
}

/// The byte at `offset` of either stream.
fn byte(offset: usize) -> u8 {
    (offset % 251) as u8
}

impl End {
    fn new(side: SealSide) -> Self {
        let budget = WindowBudget::new(BUDGET);
        Self {
            machine: Resumable::new(side, &budget),
            budget,
            written: 0,
            has_finished: false,
            read: 0,
            has_read_end: false,
            wire: VecDeque::new(),
        }
    }

    fn write(&mut self, length: usize) {
        let bytes: Vec<_> = (self.written..self.written + length).map(byte).collect();
        self.written += self.machine.write(&bytes).unwrap_or(0);
    }

    fn read(&mut self, most: usize, is_honest: bool) {
        let read = &mut self.read;
        let check = |bytes: &[u8]| {
            assert!(!is_honest || bytes.iter().zip(*read..).all(|(&got, at)| got == byte(at)));
            *read += bytes.len();
        };
        self.has_read_end |= self.machine.read(most, check) == Ok(Some(0));
    }

    fn transmit(&mut self) {
        let has_output = self.machine.has_output();
        let transmit = self.machine.transmit();
        assert_eq!(has_output, !transmit.is_empty());
        self.wire.extend(transmit.parts().flatten());
    }

    fn deliver(&mut self, most: usize, to: &mut Self) {
        let piece: Vec<_> = self.wire.drain(..most.min(self.wire.len())).collect();
        to.machine.on_input(&piece);
    }

    fn check_memory(&self) {
        assert!(self.machine.held() <= 2 * FREE_WINDOW + BUDGET - self.budget.left());
    }
}

/// Each two bytes of `script` are a step. Whatever they are, memory stays within the budget. Unless
/// a step has forged input, both streams then arrive whole, or both ends see a reset.
pub(crate) fn exercise(mut script: &[u8]) -> Exercised {
    let mut ends = [End::new(SealSide::First), End::new(SealSide::Last)];
    let (mut is_honest, mut is_aborted) = (true, false);
    while let Some((&[step, size], rest)) = script.split_first_chunk() {
        script = rest;
        let [first, last] = &mut ends;
        let (own, other) = if step & 1 == 0 { (first, last) } else { (last, first) };
        let length = usize::from(size & 15 | 1) << (size >> 4).min(13);
        match step >> 1 {
            0..24 if !own.machine.is_closed() => own.write(length),
            24..52 if !own.machine.is_closed() => own.read(length, is_honest),
            52..80 => own.transmit(),
            80..112 => own.deliver(length, other),
            112..118 => own.machine.on_beat(),
            // A last node that has left is answered for by its table of seals.
            118..125 if !own.machine.is_over() && !other.machine.is_over() => {
                for end in [own, other] {
                    end.wire.clear();
                    end.machine.on_new_path();
                }
            }
            125 if !own.machine.is_closed() => own.has_finished |= own.machine.finish().is_ok(),
            126 if size < 128 => {
                is_aborted = true;
                own.machine.close(true);
            }
            127 if size < 128 => {
                is_honest = false;
                let forged;
                (forged, script) = script.split_at(script.len().min(size.into()));
                own.machine.on_input(forged);
            }
            _ => {}
        }
        ends.iter().for_each(End::check_memory);
    }
    settle(&mut ends, is_honest);
    let outcome = if is_honest { verify(&ends, is_aborted) } else { Exercised::Attacked };
    for End { machine, budget, .. } in ends {
        drop(machine);
        assert_eq!(budget.left(), BUDGET);
    }
    outcome
}

/// Has both ends finish and read, over a path that works.
fn settle([first, last]: &mut [End; 2], is_honest: bool) {
    for _ in 0..50 {
        for end in [&mut *first, &mut *last] {
            if !end.machine.is_closed() {
                end.has_finished |= end.machine.finish().is_ok();
                end.read(usize::MAX, is_honest);
            }
            end.transmit();
        }
        first.deliver(usize::MAX, last);
        last.deliver(usize::MAX, first);
    }
}

fn verify([first, last]: &[End; 2], is_aborted: bool) -> Exercised {
    for (reader, writer) in [(first, last), (last, first)] {
        assert!(reader.machine.is_over() && reader.read <= writer.written);
        assert!(!matches!(reader.machine.cut(), Some(SealError::Violation(_))));
        assert!(!reader.has_read_end || (writer.has_finished && reader.read == writer.written));
    }
    if first.has_read_end && last.has_read_end {
        return Exercised::Whole;
    }
    assert!(is_aborted && first.machine.cut().is_some() && last.machine.cut().is_some());
    Exercised::Reset
}
