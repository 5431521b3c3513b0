//! The memory that one node's resumable streams share.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// What each direction of a stream may always hold, so that a full budget stops none.
pub(crate) const FREE_WINDOW: usize = 64 * 1024;

/// The most that one direction of a stream holds.
pub(crate) const LARGEST_WINDOW: usize = 16 * 1024 * 1024;

/// The bytes that no stream has taken.
#[derive(Clone, Debug)]
pub(crate) struct WindowBudget(Arc<AtomicUsize>);

impl WindowBudget {
    pub(crate) fn new(bytes: usize) -> Self {
        Self(Arc::new(bytes.into()))
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn left(&self) -> usize {
        self.0.load(Relaxed)
    }
}

/// What one direction has taken of the budget. It goes back when this is dropped.
#[derive(Debug)]
pub(super) struct Share {
    budget: WindowBudget,
    taken: usize,
}

impl Share {
    pub(super) fn new(budget: &WindowBudget) -> Self {
        Self { budget: budget.clone(), taken: 0 }
    }

    /// Takes or gives back, so as to hold `bytes`. Returns how many of them it may hold.
    pub(super) fn resize(&mut self, bytes: usize) -> usize {
        let wanted = bytes.min(LARGEST_WINDOW).saturating_sub(FREE_WINDOW);
        if wanted < self.taken {
            self.budget.0.fetch_add(self.taken - wanted, Relaxed);
            self.taken = wanted;
        } else if wanted > self.taken {
            let more = wanted - self.taken;
            let take = |left: usize| Some(left.saturating_sub(more));
            let (Ok(left) | Err(left)) = self.budget.0.fetch_update(Relaxed, Relaxed, take);
            self.taken += more.min(left);
        }
        bytes.min(FREE_WINDOW + self.taken)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.resize(0);
    }
}
