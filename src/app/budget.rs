//! Bodies that a node keeps in memory until they are complete, under `held_total`.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

/// The bytes that one node holds.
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

    /// Takes `bytes` more, unless the node would then hold over `limit`.
    #[must_use]
    pub(crate) fn grow(&mut self, bytes: u64, limit: u64) -> bool {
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
