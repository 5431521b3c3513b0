//! A bound on each thing that a connection can be waiting for.
//!
//! The clock is read once, just before the task rests, and the timer is set again only when it is
//! due too late. So the cost does not grow with the number of messages.

use std::{pin::Pin, task::Context, time::Duration};

use tokio::time::{Instant, Sleep, sleep_until};

use super::{Connection, bodies::Body};
use crate::{
    node::{journal::Topic, terminal::Receiver},
    protocol::{Code, Reply},
};

#[derive(Clone, Copy)]
enum Wait {
    /// For a new connection to a terminal to say anything.
    FirstWord,
    BodyBytes,
    ClientToRead,
    PeerToRead,
    PeerToAnswer,
}

const WAITS: [Wait; 5] =
    [Wait::FirstWord, Wait::BodyBytes, Wait::ClientToRead, Wait::PeerToRead, Wait::PeerToAnswer];

/// Empty, and without memory, on a connection that has been idle for a while.
#[derive(Default)]
pub(super) struct Deadlines(Option<Box<Watch>>);

struct Watch {
    /// For each of [`WAITS`] in force: its progress counter, and since when that has stood still.
    stills: [Option<(u64, Instant)>; WAITS.len()],
    timer: Pin<Box<Sleep>>,
}

impl Connection {
    /// If the connection is in this wait: a counter that moves with progress, and its patience.
    fn waiting(&self, wait: Wait) -> Option<(u64, Duration)> {
        let limits = &self.plan.limits;
        // While the client is not reading, neither is this node, and the peer is not to blame.
        let link = || self.link().filter(|_| self.client_keeps_up());
        match wait {
            Wait::FirstWord => {
                let silent = self.client.received() == 0 && self.receiver.as_ref()?.is_candidate();
                silent.then_some((0, Receiver::SILENCE))
            }
            Wait::BodyBytes => (!matches!(self.body, Body::None) && self.wants_input())
                .then(|| (self.client.received(), limits.stall_timeout)),
            Wait::ClientToRead => {
                (!self.client.is_flushed()).then(|| (self.client.written(), limits.stall_timeout))
            }
            Wait::PeerToRead => link().filter(|link| link.is_congested()).map(|link| {
                (link.written() + link.answered(), link.patience(limits.stall_timeout))
            }),
            Wait::PeerToAnswer => link()
                .filter(|link| link.awaits_answer())
                .map(|link| (link.answered(), link.patience(limits.delivery_timeout))),
        }
    }

    /// Sets the timer for the first deadline, or acts on one that has passed and says so.
    pub(super) fn poll_deadlines(&mut self, cx: &mut Context<'_>) -> bool {
        let waiting = WAITS.map(|wait| self.waiting(wait));
        if waiting.iter().all(Option::is_none) {
            self.deadlines.0 = None;
            return false;
        }
        let now = Instant::now();
        let stills = self.deadlines.0.as_ref().map_or([None; WAITS.len()], |watch| watch.stills);
        let stills = std::array::from_fn(|index| {
            let (progress, _) = waiting[index]?;
            stills[index].filter(|(before, _)| *before == progress).or(Some((progress, now)))
        });
        let deadlines = (0..WAITS.len())
            .filter_map(|index| Some((stills[index]?.1 + waiting[index]?.1, index)));
        let Some((deadline, index)) = deadlines.min() else { return false };

        let new = || Box::new(Watch { stills, timer: Box::pin(sleep_until(deadline)) });
        let watch = self.deadlines.0.get_or_insert_with(new);
        watch.stills = stills;
        if deadline <= now {
            watch.stills[index] = None;
            self.give_up(
                cx,
                WAITS[index],
                waiting[index].map_or(Duration::ZERO, |(_, patience)| patience),
            );
            return true;
        }
        if watch.timer.deadline() > deadline || watch.timer.is_elapsed() {
            watch.timer.as_mut().reset(deadline);
        }
        watch.timer.as_mut().poll(cx).is_ready()
    }

    fn give_up(&mut self, cx: &Context<'_>, wait: Wait, waited: Duration) {
        let report = |what| {
            let event = format_args!("{what} for the stall_timeout of {waited:.1?}");
            self.seat.node.journal.warn(Topic::Stall, self.port, event);
        };
        match wait {
            Wait::FirstWord => self.receiver.iter_mut().for_each(|receiver| receiver.start(cx)),
            Wait::BodyBytes if self.body.is_wanted() => {
                report("refused a body that stood still");
                let reason = format_args!("the body stalled for {waited:.1?}");
                self.refuse_body(Reply::from(Code::OverLimit).because(reason));
            }
            Wait::BodyBytes => {
                report("closed a connection whose refused body stood still");
                self.finish();
            }
            Wait::ClientToRead => {
                report("closed a connection that read nothing");
                self.stop_writing();
                self.finish();
            }
            Wait::PeerToRead | Wait::PeerToAnswer => {
                let lack = if matches!(wait, Wait::PeerToRead) {
                    "read nothing"
                } else {
                    "gave no answer"
                };
                if let Some(link) = self.link_mut() {
                    link.fail(format_args!("the peer {lack} for {waited:.1?}"));
                }
            }
        }
    }
}
