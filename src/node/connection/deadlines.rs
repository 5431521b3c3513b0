//! A bound on each thing that a connection can be waiting for.
//!
//! The clock is read once, just before the task rests, and the timer is set again only when it is
//! due too late. So the cost does not grow with the number of messages.

use std::{
    pin::{Pin, pin},
    task::Context,
    time::Duration,
};

use tokio::{
    task::unconstrained,
    time::{Instant, Sleep, sleep_until},
};

use super::{Connection, bodies::Body};
use crate::{
    node::{log::Topic, terminal::Receiver, upstream::Link},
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
    /// For each of [`WAITS`] in force: its progress counter, and when it is too late if that stays.
    stills: [Option<(u64, Instant)>; WAITS.len()],
    timer: Pin<Box<Sleep>>,
    /// When `timer` will wake the task.
    set_for: Option<Instant>,
}

impl Watch {
    fn new(now: Instant) -> Box<Self> {
        Box::new(Self {
            stills: [None; WAITS.len()],
            timer: Box::pin(sleep_until(now)),
            set_for: None,
        })
    }

    /// Has the task woken at `deadline` or before. Says whether that time has just come.
    fn wake_by(&mut self, cx: &mut Context<'_>, deadline: Instant, now: Instant) -> bool {
        if self.set_for.is_some_and(|time| now < time && time <= deadline) {
            return false;
        }
        self.set_for = Some(deadline);
        self.timer.as_mut().reset(deadline);
        // This is the only poll, so tokio must not put it off to let other tasks run.
        pin!(unconstrained(self.timer.as_mut())).poll(cx).is_ready()
    }
}

impl Connection {
    /// If the connection is in this wait: a counter that moves with progress.
    #[inline(always)]
    fn progress(&self, wait: Wait) -> Option<u64> {
        // While the client is not reading, neither is this node, and the peer is not to blame.
        let link = |waits: fn(&Link) -> bool| {
            self.link().filter(|link| waits(link) && self.client_keeps_up())
        };
        match wait {
            Wait::FirstWord => {
                (self.receiver.as_ref()?.is_candidate() && self.client.received() == 0).then_some(0)
            }
            Wait::BodyBytes => (!matches!(self.body, Body::None) && self.wants_input())
                .then(|| self.client.received()),
            Wait::ClientToRead => (!self.client.is_flushed()).then(|| self.client.written()),
            Wait::PeerToRead => {
                link(Link::is_congested).map(|link| link.written() + link.answered())
            }
            Wait::PeerToAnswer => link(Link::awaits_answer).map(Link::answered),
        }
    }

    fn patience(&self, wait: Wait) -> Duration {
        let limits = &self.config.limits;
        let on_link = |timeout| self.link().map_or(timeout, |link| link.patience(timeout));
        match wait {
            Wait::FirstWord => Receiver::SILENCE,
            Wait::BodyBytes | Wait::ClientToRead => limits.stall_timeout,
            Wait::PeerToRead => on_link(limits.stall_timeout),
            Wait::PeerToAnswer => on_link(limits.delivery_timeout),
        }
    }

    /// Sets the timer for the first deadline, or acts on one that has passed and says so.
    pub(super) fn poll_deadlines(&mut self, cx: &mut Context<'_>) -> bool {
        let (mut watch, mut clock, mut first) = (self.deadlines.0.take(), None, None);
        for (index, wait) in WAITS.into_iter().enumerate() {
            let Some(progress) = self.progress(wait) else {
                watch.iter_mut().for_each(|watch| watch.stills[index] = None);
                continue;
            };
            let now = *clock.get_or_insert_with(Instant::now);
            let still = &mut watch.get_or_insert_with(|| Watch::new(now)).stills[index];
            still.take_if(|(before, _)| *before != progress);
            let (_, deadline) = *still.get_or_insert_with(|| (progress, now + self.patience(wait)));
            if first.is_none_or(|(earlier, _)| deadline < earlier) {
                first = Some((deadline, index));
            }
        }
        let (Some(mut watch), Some((deadline, index)), Some(now)) =
            (watch.take_if(|_| first.is_some()), first, clock)
        else {
            // The timer is left to run out, because the next message would only set another.
            self.deadlines.0 = watch.filter(|watch| !watch.timer.is_elapsed());
            return false;
        };
        let is_due = deadline <= now;
        if is_due {
            watch.stills[index] = None;
            self.give_up(cx, WAITS[index], self.patience(WAITS[index]));
        }
        let must_go_on = is_due || watch.wake_by(cx, deadline, now);
        self.deadlines.0 = Some(watch);
        must_go_on
    }

    fn give_up(&mut self, cx: &Context<'_>, wait: Wait, waited: Duration) {
        let report = |what| {
            let event = format_args!("{what} for the stall_timeout of {waited:.1?}");
            self.permit.node.log.warn(Topic::Stall, self.port, event);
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
