//! How much a connection may read at once.
//!
//! A read may have to be kept until a slow receiver takes it. So the reads of those who send to one
//! place shrink as more of them wait there, and everyone else's stay large.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

pub(super) const LARGEST_READ: usize = 512 * 1024;
pub(super) const SMALLEST_READ: usize = 8 * 1024;

const FOR_ONE_PLACE: usize = 8 * 1024 * 1024;
const FOR_THE_PROCESS: usize = 256 * 1024 * 1024;

static RESERVED: AtomicUsize = AtomicUsize::new(0);

/// The bytes that have been read for one place, and are waiting for it.
#[derive(Debug, Default)]
pub(crate) struct ReadBudget(AtomicUsize);

impl ReadBudget {
    pub(crate) fn read_size(&self) -> usize {
        let own = FOR_ONE_PLACE.saturating_sub(self.0.load(Relaxed));
        let free = own.min(FOR_THE_PROCESS.saturating_sub(RESERVED.load(Relaxed)));
        (free / 8).clamp(SMALLEST_READ, LARGEST_READ)
    }

    /// Counts a read that must wait. `None` for one of the size that is always allowed.
    pub(crate) fn reserve(self: &Arc<Self>, bytes: usize) -> Option<Reservation> {
        (bytes > SMALLEST_READ).then(|| {
            self.0.fetch_add(bytes, Relaxed);
            RESERVED.fetch_add(bytes, Relaxed);
            Reservation { budget: self.clone(), bytes }
        })
    }
}

/// A part of a [`ReadBudget`], given back on drop.
pub(crate) struct Reservation {
    budget: Arc<ReadBudget>,
    bytes: usize,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.bytes, Relaxed);
        RESERVED.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn senders_that_wait_shrink_only_the_reads_for_the_same_place() {
        let [slow, other] = [(); 2].map(|()| Arc::<ReadBudget>::default());
        let waiting: Vec<_> = (0..1100).filter_map(|_| slow.reserve(slow.read_size())).collect();
        assert!(waiting.iter().map(|read| read.bytes).sum::<usize>() <= FOR_ONE_PLACE);
        assert_eq!([slow.read_size(), other.read_size()], [SMALLEST_READ, LARGEST_READ]);
        drop(waiting);
        assert_eq!(slow.read_size(), LARGEST_READ);
    }
}
