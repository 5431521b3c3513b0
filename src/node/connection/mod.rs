//! One task for one incoming connection.
//!
//! The task joins the engine's [`Downstream`](crate::engine::Downstream) to the `client`'s socket
//! and to the session's `outlet`. It polls both directions, so that it never stops reading answers
//! while it waits to write.

mod client;
mod custody;
mod driver;
mod forward;
mod opener;
mod outlet;
mod timer;
mod tunnel;
mod waits;

pub(super) use driver::{Admitted, QUIET, Source, spawn};
pub(super) use forward::spawn_forward;
