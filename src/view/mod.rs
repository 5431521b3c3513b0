//! What people and monitors see of a network. Nothing here can change one.

mod http;

pub(crate) use http::{Admin, DEFAULT_ADMIN};
