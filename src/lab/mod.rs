//! For people who learn, teach or implement the protocol: a tester for other proxies, recordings,
//! and network files and deployments that are made from others.

pub(crate) mod convert;
pub(crate) mod deploy;
mod neighbour;
pub(crate) mod recording;
pub(crate) mod tester;
