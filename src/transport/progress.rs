//! The result of one round of hand-written polling.

use std::ops::BitOrAssign;

/// Whether a step changed anything, so that the other steps of its task must be polled again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(crate) enum Progress {
    Made,
    /// The task will be woken when there is more to do.
    Stalled,
}

impl Progress {
    pub(crate) fn made_if(changed: bool) -> Self {
        if changed { Self::Made } else { Self::Stalled }
    }
}

impl BitOrAssign for Progress {
    fn bitor_assign(&mut self, other: Self) {
        if other == Self::Made {
            *self = Self::Made;
        }
    }
}
