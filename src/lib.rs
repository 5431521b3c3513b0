//! Outernet relays messages between machines that cannot reach each other directly.
//!
//! A [`Network`] is a checked network file. A [`Daemon`] runs its nodes, a [`Client`] talks to any
//! of their ports, and a [`Mailbox`] receives what reaches a node's port 0. A [`Batch`] replays a
//! batch file through real nodes.
//!
//! ```no_run
#![doc = include_str!("../examples/hello.rs")]
//! ```
//!
//! A program that only uses the library can leave out the default features `cli`, `admin` and
//! `certs`.

// Parts of the lower folders serve only what those features add.
#![cfg_attr(not(all(feature = "admin", feature = "certs")), allow(dead_code, unused_imports))]

mod app;
#[cfg(feature = "cli")]
mod cli;
mod client;
mod engine;
#[cfg(feature = "cli")]
mod fleet;
mod folder;
#[cfg(fuzzing)]
pub mod fuzzing;
#[cfg(all(test, not(fuzzing)))]
mod fuzzing;
mod identity;
#[cfg(feature = "cli")]
mod lab;
mod network;
mod node;
mod peer;
mod protocol;
mod reading;
mod replay;
mod routing;
mod seal;
mod store;
mod telemetry;
#[cfg(test)]
mod testing;
mod text;
mod transport;
mod view;

pub use app::{Delivery, Mailbox};
#[cfg(feature = "cli")]
pub use cli::run_command_line;
pub use client::{Client, ClientError, Message, Receipt, SendOptions};
pub use network::Network;
pub use node::{Daemon, DaemonBuilder, StartError};
pub use protocol::{Code, Hop, Reply};
pub use replay::{Batch, ReplayError};
pub use text::FileError;
