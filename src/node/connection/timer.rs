//! One timer for all that a connection can be waiting for.
//!
//! The clock is read once, just before the task rests, and the timer is set again only when it is
//! due too late. So the cost does not grow with the number of messages.

use std::{
    pin::{Pin, pin},
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    task::unconstrained,
    time::{Instant, Sleep, sleep_until},
};

use crate::engine::{Deadlines, Wait};

/// Empty, and without memory, on a connection that has been idle for a while.
#[derive(Default)]
pub(super) struct Timer(Option<Box<Running>>);

struct Running {
    deadlines: Deadlines,
    sleep: Pin<Box<Sleep>>,
    /// When `sleep` will wake the task.
    set_for: Option<Instant>,
}

impl Timer {
    /// Gives a wait that has lasted too long, or else has the task woken when one will have.
    /// `progress` has a counter for each wait that is in force, in the order of [`Wait::ALL`].
    pub(super) fn poll_expired(
        &mut self,
        cx: &mut Context<'_>,
        progress: [Option<u64>; Wait::ALL.len()],
        timeout: impl Fn(Wait) -> Duration,
    ) -> Poll<Wait> {
        if progress.iter().all(Option::is_none) {
            // The timer is left to run out, because the next message would only set another.
            self.0.take_if(|running| running.sleep.is_elapsed());
            self.0.iter_mut().for_each(|running| running.deadlines = Deadlines::default());
            return Poll::Pending;
        }
        let now = Instant::now();
        let running = self.0.get_or_insert_with(|| {
            let sleep = Box::pin(sleep_until(now));
            Box::new(Running { deadlines: Deadlines::default(), sleep, set_for: None })
        });
        for (wait, counter) in Wait::ALL.into_iter().zip(progress) {
            match counter {
                Some(counter) => {
                    running.deadlines.update(wait, counter, || (now + timeout(wait)).into_std());
                }
                None => running.deadlines.cancel(wait),
            }
        }
        let Some((deadline, wait)) = running.deadlines.first() else { return Poll::Pending };
        if deadline > now.into_std() && running.poll_until(cx, deadline.into(), now).is_pending() {
            return Poll::Pending;
        }
        running.deadlines.cancel(wait);
        Poll::Ready(wait)
    }
}

impl Running {
    /// Has the task woken at `deadline` or before.
    fn poll_until(&mut self, cx: &mut Context<'_>, deadline: Instant, now: Instant) -> Poll<()> {
        if self.set_for.is_some_and(|time| now < time && time <= deadline) {
            return Poll::Pending;
        }
        self.set_for = Some(deadline);
        self.sleep.as_mut().reset(deadline);
        // This is the only poll, so tokio must not put it off to let other tasks run.
        pin!(unconstrained(self.sleep.as_mut())).poll(cx)
    }
}
