//! The credentials of a fleet's node: its own key, and the public keys in its view.

use std::sync::Arc;

use foldhash::HashMap;
use rustls::ServerConfig;

use super::{key::SecretKey, known_keys::KnownKeys, refusal::Ends};
use crate::{
    network::Fleet,
    protocol::{Name, PublicKey},
};

/// At a `public` address, this asks for a stream to the owner in place of a link.
pub(crate) const GUEST_ALPN: &[u8] = b"outernet-guest/1";

pub(crate) struct Keyring {
    name: Name,
    pub(crate) owner: Name,
    pub(crate) own: SecretKey,
    keys: HashMap<Name, PublicKey>,
    names: HashMap<PublicKey, Name>,
    public: Arc<ServerConfig>,
}

impl Keyring {
    pub(crate) fn new(name: Name, own: SecretKey, fleet: &Fleet) -> Self {
        let mut public = own.server(fleet.keys.values().chain(&fleet.guests).copied().collect());
        public.alpn_protocols = vec![GUEST_ALPN.into()];
        let names = fleet.keys.iter().map(|(name, key)| (*key, name.clone())).collect();
        Self {
            name,
            owner: fleet.owner.clone(),
            own,
            keys: fleet.keys.clone(),
            names,
            public: public.into(),
        }
    }

    pub(crate) fn key_of(&self, node: &Name) -> Option<PublicKey> {
        self.keys.get(node).copied()
    }

    pub(crate) fn name_of(&self, key: PublicKey) -> Option<&Name> {
        self.names.get(&key)
    }

    /// No key at all, if `node` is not in the view.
    pub(super) fn only(&self, node: &Name) -> KnownKeys {
        self.key_of(node).into_iter().collect()
    }

    /// For the `public` address, which takes any member and any guest.
    pub(crate) fn public_config(&self) -> Arc<ServerConfig> {
        self.public.clone()
    }

    pub(crate) fn ends(&self, peer: &str) -> Ends {
        Ends::with_keys(self.name.as_str(), peer)
    }
}
