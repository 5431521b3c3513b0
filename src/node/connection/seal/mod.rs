//! Sealed sessions at their two ends.
//!
//! The first node has `offer` open the session, over a path from `dial`. At the last node, `accept`
//! takes each path. At both, a `carrier` task moves the seal's bytes and replaces a lost path.

mod accept;
mod carrier;
mod dial;
mod offer;

pub(super) use accept::accept;
