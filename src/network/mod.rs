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
mod fleet;
mod folds;
mod groups;
mod limits;
mod link_faults;
mod listeners;
mod load;
mod members;
#[cfg(test)]
mod mesh_tests;
mod model;
mod parse;
mod paths;
mod port_lists;
mod rate;
mod roster;
mod size;
mod spec;
#[cfg(test)]
mod tests;
mod warnings;

pub(crate) use build::{AUTHORITY, MOST_NODES};
pub(crate) use check::{Severity, check};
pub(crate) use fleet::{Fleet, Public, SOCKET, STORE, is_file_of_home};
pub(crate) use folds::{MOST_UNFOLDED, ShownRoute};
pub(crate) use groups::Groups;
pub(crate) use limits::Limits;
pub(crate) use link_faults::LinkFault;
pub(crate) use members::{FormatVersion, Invitation, InvitationState, Member, Members, Relay};
pub use model::Network;
pub(crate) use parse::read_toml;
pub(crate) use roster::{Former, Offers, Own, Roster};
pub(crate) use spec::{
    AppSpec, Application, Dials, Entrance, Listen, NodeSpec, PeerSpec, PortSpec, Program, Role,
};
