//! The network file, checked into a [`Network`].
//!
//! Nothing here opens a socket or looks up a host name.

mod allow;
mod app_file;
mod applications;
mod auto_routes;
mod build;
mod check;
mod fault;
mod file;
mod limits;
mod link_faults;
mod listeners;
mod load;
#[cfg(test)]
mod mesh_tests;
mod model;
mod parse;
mod paths;
mod port_lists;
mod size;
mod spec;
#[cfg(test)]
mod tests;
mod warnings;

pub(crate) use build::AUTHORITY;
pub(crate) use check::{Severity, check};
pub(crate) use limits::Limits;
pub(crate) use link_faults::LinkFault;
pub use model::Network;
pub(crate) use spec::{
    AppSpec, Application, Dials, Entrance, Listen, NodeSpec, PeerSpec, PortSpec, Program, Role,
};
