//! The order of a burst of dials to one neighbour.
//!
//! Dials that start together also send a lost SYN again together, so a router that limits new
//! connections lets few of them through. Handshakes that start together all end late.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout},
};

/// So many dials start at once. The number grows for as long as they succeed.
const FIRST_WINDOW: usize = 16;

/// The most TLS handshakes that are under way, and the largest window.
const MOST_AT_ONCE: usize = 256;

/// Dials beyond the window are spread over this time, which is TCP's wait for a lost SYN.
const SPREAD: Duration = Duration::from_secs(1);

pub(super) struct DialQueue {
    window: Semaphore,
    handshakes: Semaphore,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// What the window has grown by.
    growth: usize,
    last_success: Option<Instant>,
}

impl DialQueue {
    pub(super) fn new() -> Self {
        Self {
            window: Semaphore::new(FIRST_WINDOW),
            handshakes: Semaphore::new(MOST_AT_ONCE),
            state: Mutex::default(),
        }
    }

    /// Runs `dial` when its turn has come.
    pub(super) async fn run<T, E>(
        &self,
        is_tls: bool,
        dial: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        if !self.has_succeeded_within(SPREAD) {
            let mut state = self.state.lock();
            state.growth -= self.window.forget_permits(state.growth);
        }
        let _in_window = timeout(jitter(), self.window.acquire()).await;
        let _handshake = if is_tls { self.handshakes.acquire().await.ok() } else { None };
        let dialled = dial.await?;

        let mut state = self.state.lock();
        state.last_success = Some(Instant::now());
        if self.window.available_permits() == 0 && FIRST_WINDOW + state.growth < MOST_AT_ONCE {
            state.growth += 1;
            self.window.add_permits(1);
        }
        Ok(dialled)
    }

    pub(super) fn has_succeeded_within(&self, time: Duration) -> bool {
        self.state.lock().last_success.is_some_and(|success| success.elapsed() < time)
    }

    /// Keeps dials that have failed together from starting again together.
    pub(super) async fn pause(&self) {
        sleep(jitter()).await;
    }
}

fn jitter() -> Duration {
    SPREAD.mul_f32(fastrand::f32())
}
