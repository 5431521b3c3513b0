//! The key of a fleet's node. It is the node's identity in TLS, and the owner signs views with it.

use std::{fmt, io, path::Path, sync::Arc};

use ring::{
    rand::{SecureRandom, SystemRandom},
    signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey},
};
use rustls::{
    ClientConfig, ServerConfig, client::AlwaysResolvesClientRawPublicKeys,
    crypto::ring::sign::any_eddsa_type, server::AlwaysResolvesServerRawPublicKeys,
    sign::CertifiedKey,
};

use super::{
    algorithms::{self, KeyExchange},
    certificates::{Folder, to_pem, unusable},
    known_keys::{KnownKeys, subject_key},
};
use crate::{protocol::PublicKey, text::FileError};

/// What stands before the seed in an Ed25519 key's PKCS#8 (RFC 8410).
const PKCS8_START: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// An Ed25519 key.
#[derive(Clone)]
pub(crate) struct SecretKey {
    seed: [u8; 32],
    pair: Arc<Ed25519KeyPair>,
    for_tls: Arc<CertifiedKey>,
}

impl SecretKey {
    pub(crate) fn generate() -> io::Result<Self> {
        let mut seed = [0; 32];
        let filled = SystemRandom::new().fill(&mut seed);
        filled.map_err(|_| io::Error::other("the system gives no random bytes"))?;
        Ok(Self::from_seed(seed))
    }

    pub(crate) fn from_seed(seed: [u8; 32]) -> Self {
        const VALID: &str = "any 32 bytes are a seed";
        let pair = Ed25519KeyPair::from_seed_unchecked(&seed).expect(VALID);
        let signer = any_eddsa_type(&[PKCS8_START, &seed].concat().into()).expect(VALID);
        let for_tls = CertifiedKey::new(vec![subject_key(public_of(&pair))], signer);
        Self { seed, pair: pair.into(), for_tls: for_tls.into() }
    }

    /// This blocks.
    pub(crate) fn load(path: &Path) -> Result<Self, FileError> {
        let key = Folder::read_key(path)?;
        let seed = key.secret_der().strip_prefix(PKCS8_START).and_then(|seed| seed.try_into().ok());
        seed.map(Self::from_seed).ok_or_else(|| unusable(path, "it is no Ed25519 key"))
    }

    pub(crate) fn to_pem(&self) -> String {
        to_pem("PRIVATE KEY", &[PKCS8_START, &self.seed].concat())
    }

    pub(crate) fn seed(&self) -> [u8; 32] {
        self.seed
    }

    pub(crate) fn public(&self) -> PublicKey {
        public_of(&self.pair)
    }

    /// What TLS 1.3 signs starts with 64 spaces, so `message` must not.
    pub(crate) fn sign(&self, message: &[u8]) -> Vec<u8> {
        self.pair.sign(message).as_ref().into()
    }

    /// A word that stands for `text`, and that tells nobody else anything about it.
    pub(crate) fn pseudonym(&self, text: &str) -> String {
        let key = blake3::derive_key("outernet pseudonym 1", &self.seed);
        blake3::keyed_hash(&key, text.as_bytes()).to_hex()[..16].into()
    }

    /// For dialling one of the `servers`.
    pub(crate) fn client(&self, servers: KnownKeys, exchange: KeyExchange) -> ClientConfig {
        let own = AlwaysResolvesClientRawPublicKeys::new(self.for_tls.clone());
        algorithms::client(Arc::new(servers), Arc::new(own), exchange)
    }

    /// For a call from one of the `callers`.
    pub(crate) fn server(&self, callers: KnownKeys) -> ServerConfig {
        let own = AlwaysResolvesServerRawPublicKeys::new(self.for_tls.clone());
        algorithms::server(Arc::new(callers), Arc::new(own))
    }
}

fn public_of(pair: &Ed25519KeyPair) -> PublicKey {
    PublicKey(pair.public_key().as_ref().try_into().expect("an Ed25519 key has 32 bytes"))
}

pub(crate) fn is_signed_by(key: PublicKey, message: &[u8], signature: &[u8]) -> bool {
    UnparsedPublicKey::new(&ED25519, key.0).verify(message, signature).is_ok()
}

impl fmt::Debug for SecretKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SecretKey({})", self.public())
    }
}
