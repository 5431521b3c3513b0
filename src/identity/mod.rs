//! Who a node is and whom it trusts: keys, certificates and authorities.

mod algorithms;
mod audit;
mod certificates;
mod credentials;
#[cfg(feature = "certs")]
mod der;
mod expiry;
#[cfg(feature = "certs")]
mod issuing;
mod own;
mod refusal;
mod trust;

pub(crate) use audit::audit;
pub(crate) use certificates::{Folder, subject_name};
pub(crate) use credentials::{Credentials, SEAL_ALPN};
pub(crate) use expiry::{Expiry, unix_now};
pub(crate) use refusal::{Ends, is_certificate_refusal};
