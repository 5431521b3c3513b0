//! The daemon: listeners, admission, and the drivers that join the engine to sockets.
//!
//! A [`Node`] is what its connections share. It takes streams through [`attach`] and opens them
//! through its [`Dialler`](crate::transport::Dialler); listening is left to [`Daemon`].

mod admission;
mod bursts;
mod config;
mod connection;
mod control;
mod daemon;
#[cfg(feature = "cli")]
pub(crate) mod fleet;
mod forwarder;
mod listen;
mod reception;
mod registry;
mod renewal;
mod report;
#[cfg(test)]
mod simulation;
mod state;

pub(crate) use admission::{attach, attach_admitted};
pub(crate) use config::Setup;
pub use daemon::{Daemon, DaemonBuilder, StartError};
pub(crate) use state::{Node, Running};
