//! The memory that one node's resumable streams share.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// What each direction of a stream may always hold, so that a full budget stops none.
pub(crate) const FREE_WINDOW: usize = 64 * 1024;

/// The most that one direction of a stream holds.
pub(crate) const LARGEST_WINDOW: usize = 16 * 1024 * 1024;

/// What a new tunnel is offered unasked, while the budget has six times as much left.
/// It fills a path of 80 MiB/s with a round trip of 100 ms.
pub(crate) const HEAD_START: usize = 8 * 1024 * 1024;

/// One direction takes at most one in so many of the bytes that the others have left.
const PARTS: usize = 4;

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

    pub(super) fn can_spare_head_start(&self) -> bool {
        self.budget.0.load(Relaxed) >= 6 * HEAD_START
    }

    /// Goes on holding `held` bytes, and takes room for up to `wanted` in all, or gives back what is
    /// over. Returns how many it may hold.
    ///
    /// It takes only a part of what is left, so busy streams end up with equal shares.
    pub(super) fn resize(&mut self, held: usize, wanted: usize) -> usize {
        let fair = FREE_WINDOW + (self.taken + self.budget.0.load(Relaxed)) / PARTS;
        let bytes = wanted.min(fair).min(LARGEST_WINDOW).max(held);
        let wanted = bytes.saturating_sub(FREE_WINDOW);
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
        self.resize(0, 0);
    }
}
