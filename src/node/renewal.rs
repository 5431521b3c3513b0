//! Reminders in the log that a node's certificates are flawed or near their end.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use crate::{
    identity::{Certified, Credentials, unix_now},
    protocol::Name,
};

const REPEAT_SECONDS: u64 = 24 * 3600;

/// Certificates go by the wall clock, which can be set, and runs on while a machine is suspended.
const LONGEST_SLEEP_SECONDS: u64 = 60;

/// Warns at once. The future warns again each day, and whenever there is something new to say.
pub(super) fn remind(node: Name, credentials: Arc<Credentials>) -> impl Future<Output = ()> {
    let remind_now = move || Some(warn(&node, credentials.certified()?));
    let mut due = remind_now();
    async move {
        while let Some(time) = due {
            match time.saturating_sub(unix_now()) {
                0 => due = remind_now(),
                left => sleep(Duration::from_secs(left.min(LONGEST_SLEEP_SECONDS))).await,
            }
        }
    }
}

/// Gives the time of the next reminder.
fn warn(node: &Name, credentials: &Certified) -> u64 {
    let now = unix_now();
    if let Some(flaw) = credentials.flaw() {
        tracing::warn!(%node, "neighbours will refuse this node: {flaw}");
    }
    credentials.warnings(now).for_each(|warning| tracing::warn!(%node, "{warning}"));
    credentials.next_change(now).unwrap_or(u64::MAX).min(now + REPEAT_SECONDS)
}
