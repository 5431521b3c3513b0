//! The certificates of a world that has TLS, and the keys of one that is a fleet.

use std::{
    fs,
    sync::{Arc, LazyLock},
};

use pem::Pem;

use super::NODES;
use crate::{
    identity::{Credentials, Folder, Keyring, SecretKey},
    network::{AUTHORITY, Fleet},
    protocol::Name,
};

/// The keys are fixed, and Ed25519's signatures have one length, so a seed repeats its run.
pub(super) static CREDENTIALS: LazyLock<Vec<Arc<Credentials>>> = LazyLock::new(|| {
    const PKCS8_START: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
    let home = tempfile::tempdir().unwrap();
    let folder = Folder(home.path().into());
    let names: Vec<_> = (0..NODES).map(name_of).collect();
    for (owner, seed) in names.iter().map(Name::as_str).chain([AUTHORITY]).zip(1..) {
        let key = Pem::new("PRIVATE KEY", [PKCS8_START, &[seed; 32]].concat());
        fs::write(folder.key(owner), key.to_string()).unwrap();
    }
    folder.complete(&names.iter().collect::<Vec<_>>(), 100).unwrap();
    names.iter().map(|name| Arc::new(Credentials::load(&folder, name).unwrap())).collect()
});

pub(super) static KEYRINGS: LazyLock<Vec<Arc<Credentials>>> = LazyLock::new(|| {
    let keyring = |node| Keyring::new(name_of(node), key_of(node), &fleet());
    (0..NODES).map(|node| Credentials::Keys(keyring(node)).into()).collect()
});

pub(super) fn fleet() -> Fleet {
    Fleet {
        owner: name_of(0),
        home: "/".into(),
        keys: (0..NODES).map(|node| (name_of(node), key_of(node).public())).collect(),
        guests: Default::default(),
        absent: Vec::new(),
    }
}

pub(super) fn name_of(node: usize) -> Name {
    Name::parse(format!("N{node}").as_bytes()).unwrap()
}

fn key_of(node: usize) -> SecretKey {
    SecretKey::from_seed([node as u8; 32])
}
