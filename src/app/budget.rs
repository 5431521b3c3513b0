//! Bodies that a node keeps in memory until they are complete, under `held_total`.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

/// The bytes that are held: by a node while they arrive, or for one receiver once they are whole.
#[derive(Debug, Default)]
pub(crate) struct Budget(AtomicU64);

/// A share of a [`Budget`], given back on drop.
#[derive(Debug)]
pub(crate) struct Share {
    budget: Arc<Budget>,
    bytes: u64,
}

impl Share {
    pub(crate) fn new(budget: &Arc<Budget>) -> Self {
        Self { budget: budget.clone(), bytes: 0 }
    }

    /// Grows to `size` bytes, unless the budget would then be over `limit`.
    #[must_use]
    pub(crate) fn grow_to(&mut self, size: u64, limit: u64) -> bool {
        let bytes = size.saturating_sub(self.bytes);
        let add = |held: u64| held.checked_add(bytes).filter(|&total| total <= limit);
        let grown = self.budget.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok();
        self.bytes += if grown { bytes } else { 0 };
        grown
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
