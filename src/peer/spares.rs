//! Connections that an `outbound` neighbour has opened, for this node's sessions towards it.

use std::{collections::VecDeque, pin::pin, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use crate::transport::BufferedStream;

/// So many wait unused, so that a session seldom waits for a dial.
const STOCK: usize = 2;

/// The most that may be waiting or on their way.
pub(crate) const MOST_SPARES: usize = 128;

/// The least time for which one is kept. Renewal finds one that a middlebox has forgotten.
const LIFETIME: Duration = Duration::from_secs(240);

/// The spare connections of one link.
#[derive(Default)]
pub(crate) struct Spares {
    state: Mutex<State>,
    arrived: Notify,
    /// Is held by the session that gets the next spare, so that none is passed over.
    first_in_line: tokio::sync::Mutex<()>,
    /// Is told when [`Self::shortfall`] may have grown.
    pub(crate) demand: Notify,
}

#[derive(Default)]
struct State {
    /// With the time when each is renewed.
    parked: VecDeque<(BufferedStream, Instant)>,
    sessions_waiting: usize,
    /// After a rest: how many more sessions must come, before the stock is whole again.
    sessions_to_stock: usize,
    /// How many are on their way, and when the last of them is given up.
    asked: Option<(usize, Instant)>,
}

impl State {
    fn wanted(&self) -> usize {
        (STOCK.saturating_sub(self.sessions_to_stock) + self.sessions_waiting).min(MOST_SPARES)
    }

    fn take(&mut self) -> Option<BufferedStream> {
        let mut newest_first = std::iter::from_fn(|| self.parked.pop_back());
        newest_first.find_map(|(mut stream, _)| stream.is_quiet().then_some(stream))
    }
}

impl Spares {
    /// Keeps `stream`, unless nobody has asked for it and there are enough.
    pub(crate) fn park(&self, stream: BufferedStream) {
        let mut state = self.state.lock();
        let was_asked_for = state.asked.is_some();
        state.asked =
            state.asked.map(|(count, by)| (count - 1, by)).filter(|(count, _)| *count > 0);
        if was_asked_for || state.parked.len() < state.wanted() {
            let lifetime = LIFETIME.mul_f32(1.0 + fastrand::f32() / 2.0);
            state.parked.push_back((stream, Instant::now() + lifetime));
            self.arrived.notify_one();
        }
    }

    /// How many more to ask for now. They count as on their way for `wait`.
    pub(crate) fn shortfall(&self, wait: Duration) -> usize {
        let (mut state, now) = (self.state.lock(), Instant::now());
        state.parked.retain_mut(|(stream, until)| now < *until && stream.is_quiet());
        state.asked.take_if(|(_, by)| now >= *by);
        let asked = state.asked.map_or(0, |(count, _)| count);
        let more = state.wanted().saturating_sub(state.parked.len() + asked);
        if more > 0 {
            state.asked = Some((asked + more, now + wait));
        }
        more
    }

    pub(super) async fn wait(&self) -> BufferedStream {
        let _waiting = Waiting::new(self);
        let _first = match self.first_in_line.try_lock() {
            Ok(first) => first,
            Err(_) => {
                self.demand.notify_one();
                self.first_in_line.lock().await
            }
        };
        loop {
            let mut arrived = pin!(self.arrived.notified());
            arrived.as_mut().enable();
            let spare = self.state.lock().take();
            self.demand.notify_one();
            match spare {
                Some(stream) => return stream,
                None => arrived.await,
            }
        }
    }

    /// A resting link keeps none, and a lone session on it asks only for its own.
    pub(crate) fn rest(&self) {
        let mut state = self.state.lock();
        state.parked.clear();
        state.sessions_to_stock = STOCK + 1;
    }

    pub(super) fn clear(&self) {
        let mut state = self.state.lock();
        (state.parked, state.asked) = (VecDeque::new(), None);
        self.demand.notify_one();
    }
}

/// One count in `sessions_waiting`.
struct Waiting<'a>(&'a Spares);

impl<'a> Waiting<'a> {
    fn new(spares: &'a Spares) -> Self {
        let mut state = spares.state.lock();
        state.sessions_waiting += 1;
        state.sessions_to_stock = state.sessions_to_stock.saturating_sub(1);
        Self(spares)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.state.lock().sessions_waiting -= 1;
    }
}
