//! The rules of the protocol, with no socket and no clock.
//!
//! The engine says what a command means and what its reply is. Moving bytes is left to its
//! drivers: the daemon, offline replay and the route checker.

mod routing;
mod session;
#[cfg(test)]
mod tests;
mod verdict;
mod walk;

pub(crate) use routing::{Router, hop_timeout};
pub(crate) use session::{Action, Dialect, Route, Session};
pub(crate) use verdict::Verdict;
pub(crate) use walk::{Topology, walk};
