//! What people and monitors see of a network: drawings, and the pages of the admin address.
//!
//! Nothing here can change a network, and no body comes here.

mod data;
mod graph;
mod http;
mod layout;
mod pages;
mod sequence;
mod svg;
#[cfg(test)]
mod tests;

pub(crate) use graph::Graph;
pub(crate) use http::{Admin, DEFAULT_ADMIN};
pub(crate) use sequence::Sequence;
