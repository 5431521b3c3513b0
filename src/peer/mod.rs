//! The far end of one link: dialling, TLS, health, idle connections, and the sessions opened there.
//!
//! A [`Peer`] outlives a reload, and opens an [`Upstream`] for any caller.

mod context;
mod dial;
mod dial_queue;
mod faulty;
mod health;
mod link;
mod open;
mod pending;
mod pool;
mod returns;
mod spares;
mod upstream;

pub(crate) use context::NodeContext;
pub(crate) use link::{Peer, PeerConfig};
pub(crate) use open::{Request, poll_reply};
pub(crate) use pool::PoolKey;
pub(crate) use spares::MOST_SPARES;
pub(crate) use upstream::{SealLease, Upstream, lost};
