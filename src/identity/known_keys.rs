//! The check of a bare public key in TLS (RFC 7250). It needs no authority and no clock.

use std::sync::Arc;

use foldhash::HashSet;
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::verify_tls13_signature_with_raw_key,
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};

use super::algorithms;
use crate::protocol::PublicKey;

/// What stands before an Ed25519 key in its SubjectPublicKeyInfo (RFC 8410).
const SPKI_START: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

/// The keys that the other end of a handshake may have.
#[derive(Clone, Debug)]
pub(crate) enum KnownKeys {
    /// It must still prove that it has the key that it shows.
    Any,
    Only(Arc<HashSet<PublicKey>>),
}

/// `key` as TLS carries it.
pub(super) fn subject_key(key: PublicKey) -> CertificateDer<'static> {
    [SPKI_START, &key.0].concat().into()
}

/// The reverse of [`subject_key`].
pub(crate) fn key_in(shown: &CertificateDer<'_>) -> Option<PublicKey> {
    shown.strip_prefix(SPKI_START)?.try_into().ok().map(PublicKey)
}

impl FromIterator<PublicKey> for KnownKeys {
    fn from_iter<I: IntoIterator<Item = PublicKey>>(keys: I) -> Self {
        Self::Only(Arc::new(keys.into_iter().collect()))
    }
}

impl KnownKeys {
    fn check(&self, shown: &CertificateDer<'_>) -> Result<(), Error> {
        match (self, key_in(shown).ok_or(CertificateError::BadEncoding)?) {
            (Self::Only(known), key) if !known.contains(&key) => {
                Err(CertificateError::UnknownIssuer.into())
            }
            _ => Ok(()),
        }
    }
}

/// rustls has a trait for each end, and both ask for these.
macro_rules! signature_checks {
    () => {
        algorithms::refuse_tls_12!();

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            shown: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &algorithms::all().signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(message, &shown[..].into(), signature, algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for KnownKeys {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        _chain: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _ocsp: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(shown).map(|()| ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for KnownKeys {
    fn verify_client_cert(
        &self,
        shown: &CertificateDer<'_>,
        _chain: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(shown).map(|()| ClientCertVerified::assertion())
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    signature_checks!();
}
