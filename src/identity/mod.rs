//! Who a node is and whom it trusts: keys, certificates and authorities.

mod algorithms;
mod audit;
mod certificates;
mod certified;
mod credentials;
#[cfg(feature = "certs")]
mod der;
mod encryption;
mod expiry;
#[cfg(feature = "certs")]
mod issuing;
mod key;
mod keyring;
mod known_keys;
mod own;
mod refusal;
mod trust;

pub(crate) use algorithms::KeyExchange;
pub(crate) use audit::audit;
pub(crate) use certificates::{Folder, subject_name};
pub(crate) use certified::Certified;
pub(crate) use credentials::{Credentials, SEAL_ALPN};
pub(crate) use encryption::{Decrypter, Encrypter};
pub(crate) use expiry::{Expiry, unix_now};
pub(crate) use key::{SecretKey, is_signed_by};
pub(crate) use keyring::{GUEST_ALPN, Keyring};
pub(crate) use known_keys::{KnownKeys, key_in};
pub(crate) use refusal::{Ends, is_certificate_refusal};
