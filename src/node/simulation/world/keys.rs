//! The certificates of a world that has TLS.

use std::{
    fs,
    sync::{Arc, LazyLock},
};

use pem::Pem;

use super::NODES;
use crate::{
    identity::{Credentials, Folder},
    network::AUTHORITY,
    protocol::Name,
};

/// The keys are fixed, and Ed25519's signatures have one length, so a seed repeats its run.
pub(super) static CREDENTIALS: LazyLock<Vec<Arc<Credentials>>> = LazyLock::new(|| {
    const PKCS8_START: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
    let home = tempfile::tempdir().unwrap();
    let folder = Folder(home.path().into());
    let names: Vec<_> =
        (0..NODES).map(|node| Name::parse(format!("N{node}").as_bytes()).unwrap()).collect();
    for (owner, seed) in names.iter().map(Name::as_str).chain([AUTHORITY]).zip(1..) {
        let key = Pem::new("PRIVATE KEY", [PKCS8_START, &[seed; 32]].concat());
        fs::write(folder.key(owner), key.to_string()).unwrap();
    }
    folder.complete(&names.iter().collect::<Vec<_>>(), 100).unwrap();
    names.iter().map(|name| Arc::new(Credentials::load(&folder, name).unwrap())).collect()
});
