//! The queue in which a burst of tunnels to one destination waits, at the node where they start.
//!
//! Each tunnel costs a new connection on every link, and a relay must answer in the time that it is
//! given. Only the first node can wait longer, so it offers a few at a time.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout_at},
};

/// So many offers may always be unanswered. A path that accepts them promptly gets more.
const LEAST_WINDOW: usize = 64;

/// An offer is prompt if it takes less than this part of its time.
const PROMPT: f32 = 1.0 / 8.0;

/// By destination. The `connections` limit bounds them.
#[derive(Default)]
pub(super) struct Bursts(Mutex<HashMap<Box<str>, Queue>>);

struct Queue {
    turns: Arc<Semaphore>,
    window: usize,
    tickets: usize,
    /// When a tunnel was last accepted, or else when the queue was made.
    last_moved: Instant,
}

/// One tunnel's place in its queue, until its offer is answered.
pub(super) struct Ticket<'a> {
    bursts: &'a Bursts,
    destination: Box<str>,
    time_to_answer: Duration,
    turn: Option<OwnedSemaphorePermit>,
    /// The tunnel's time runs from here: its arrival, or the queue's last move before its turn.
    pub(super) start: Instant,
}

impl Bursts {
    /// Waits for a turn. `None` if no tunnel to `destination` is accepted for `time_to_answer`.
    pub(super) async fn wait(
        &self,
        destination: &str,
        time_to_answer: Duration,
    ) -> Option<Ticket<'_>> {
        let start = Instant::now();
        let turns = {
            let mut queues = self.0.lock();
            let queue = queues.entry(destination.into()).or_insert_with(|| Queue {
                turns: Arc::new(Semaphore::new(LEAST_WINDOW)),
                window: LEAST_WINDOW,
                tickets: 0,
                last_moved: start,
            });
            queue.tickets += 1;
            queue.turns.clone()
        };
        let destination = destination.into();
        let mut ticket = Ticket { bursts: self, destination, time_to_answer, turn: None, start };
        let mut turn = std::pin::pin!(turns.acquire_owned());
        while ticket.turn.is_none() {
            let waited = timeout_at(ticket.start + time_to_answer, &mut turn).await;
            ticket.turn = waited.ok().and_then(Result::ok);
            ticket.start = ticket.start.max(self.0.lock().get(&ticket.destination)?.last_moved);
            if ticket.start.elapsed() >= time_to_answer {
                return None;
            }
        }
        Some(ticket)
    }
}

impl Ticket<'_> {
    pub(super) fn accepted(mut self) {
        let mut queues = self.bursts.0.lock();
        let Some(queue) = queues.get_mut(&self.destination) else { return };
        queue.last_moved = Instant::now();
        let is_prompt = self.start.elapsed() < self.time_to_answer.mul_f32(PROMPT);
        if is_prompt && queue.tickets > queue.window {
            queue.window += 1;
            queue.turns.add_permits(1);
        } else if !is_prompt
            && queue.window > LEAST_WINDOW
            && let Some(turn) = self.turn.take()
        {
            queue.window -= 1;
            turn.forget();
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut queues = self.bursts.0.lock();
        let Some(queue) = queues.get_mut(&self.destination) else { return };
        queue.tickets -= 1;
        if queue.tickets == 0 {
            queues.remove(&self.destination);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::{task::JoinSet, time::sleep};

    use super::*;

    const TIME: Duration = Duration::from_secs(10);

    /// Offers 2,000 tunnels, each of which is answered after `delay`. Gives how many were accepted,
    /// and the time for them all.
    async fn burst(delay: Duration) -> (usize, Duration) {
        let (bursts, start) = (Arc::new(Bursts::default()), Instant::now());
        let offer = |bursts: Arc<Bursts>| async move {
            let ticket = bursts.wait("D/ssh", TIME).await?;
            timeout_at(ticket.start + TIME, sleep(delay)).await.ok()?;
            ticket.accepted();
            Some(())
        };
        let offers: JoinSet<_> = (0..2000).map(|_| offer(bursts.clone())).collect();
        let accepted = offers.join_all().await.into_iter().flatten().count();
        assert!(bursts.0.lock().is_empty());
        (accepted, start.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_waits_while_its_queue_moves_and_no_longer() {
        let second = Duration::from_secs(1);
        assert_eq!(burst(5 * second).await, (2000, 32 * 5 * second));
        assert_eq!(burst(second).await, (2000, 6 * second));
        assert_eq!(burst(2 * TIME).await, (0, TIME));
    }
}
