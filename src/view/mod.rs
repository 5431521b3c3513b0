//! What people and monitors see of a network: drawings, and the pages of the admin address.
//!
//! Nothing here can change a network, and no body comes here.

#[cfg(feature = "admin")]
mod data;
mod graph;
#[cfg(feature = "admin")]
mod http;
mod layout;
#[cfg(feature = "admin")]
mod outlook;
#[cfg(feature = "admin")]
mod pages;
#[cfg(feature = "admin")]
mod renderer;
mod sequence;
mod space;
#[cfg(feature = "admin")]
mod surveyor;
mod svg;
#[cfg(test)]
mod tests;

pub(crate) use graph::Graph;
#[cfg(feature = "admin")]
pub(crate) use http::Admin;
pub(crate) use sequence::{Lifeline, Sequence};
pub(crate) use svg::Escaped;
