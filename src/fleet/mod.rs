//! A fleet's files and documents: the home, tokens, signed views, and the owner's plan.
//!
//! Nothing here opens a socket. `node/fleet/` does the talking.

mod changes;
mod former;
mod home;
mod members_file;
mod plan;
mod register;
#[cfg(test)]
mod tests;
mod token;
mod view;

pub(crate) use changes::{check_stranding, describe_changes, listed};
pub(crate) use former::relays_dialled;
pub(crate) use home::{Home, HomeLock, Membership};
pub(crate) use plan::{Applied, Plan};
pub(crate) use register::{Enrolment, InviteRequest};
pub(crate) use token::Token;
pub(crate) use view::View;
