//! One timer for all that a connection can be waiting for.
//!
//! The clock is read once, just before the task rests, and the timer is set again only when it is
//! due too late. So the cost does not grow with the number of messages.

use std::{
    pin::{Pin, pin},
    task::{Context, Poll},
};

use tokio::{
    task::unconstrained,
    time::{Instant, Sleep, sleep_until},
};

use crate::engine::{Deadlines, Timeouts, Wait};

/// Without memory on a connection that has been idle for a while.
#[derive(Default)]
pub(super) struct Timer {
    deadlines: Option<Box<Deadlines>>,
    sleep: Option<Pin<Box<Sleep>>>,
}

impl Timer {
    /// Gives a wait that has lasted too long, or else has the task woken when one will have.
    /// `progress` has a counter for each wait that is in force, in the order of [`Wait::ALL`].
    pub(super) fn poll_expired(
        &mut self,
        cx: &mut Context<'_>,
        progress: [Option<u64>; Wait::ALL.len()],
        timeouts: &Timeouts,
    ) -> Poll<Wait> {
        if progress.iter().all(Option::is_none) {
            // The timer is left to run out, because the next message would only set another.
            self.sleep.take_if(|sleep| sleep.is_elapsed());
            self.deadlines = None;
            return Poll::Pending;
        }
        let (now, deadlines) = (Instant::now(), self.deadlines.get_or_insert_default());
        for (wait, counter) in Wait::ALL.into_iter().zip(progress) {
            match counter {
                Some(counter) => {
                    deadlines.update(wait, counter, || (now + timeouts.of(wait)).into_std());
                }
                None => deadlines.cancel(wait),
            }
        }
        let Some((deadline, wait)) = deadlines.first() else { return Poll::Pending };
        let sleep = self.sleep.get_or_insert_with(|| Box::pin(sleep_until(now)));
        if deadline > now.into_std()
            && poll_until(sleep.as_mut(), cx, deadline.into(), now).is_pending()
        {
            return Poll::Pending;
        }
        deadlines.cancel(wait);
        Poll::Ready(wait)
    }
}

/// Has the task woken at `deadline` or before.
fn poll_until(
    mut sleep: Pin<&mut Sleep>,
    cx: &mut Context<'_>,
    deadline: Instant,
    now: Instant,
) -> Poll<()> {
    if now < sleep.deadline() && sleep.deadline() <= deadline {
        return Poll::Pending;
    }
    sleep.as_mut().reset(deadline);
    // This is the only poll, so tokio must not put it off to let other tasks run.
    pin!(unconstrained(sleep)).poll(cx)
}
