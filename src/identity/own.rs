//! A node's own certificate and key, and what its neighbours will make of them.

use std::path::PathBuf;

use rustls::{
    crypto::CryptoProvider,
    pki_types::{CertificateDer, UnixTime},
    server::ParsedCertificate,
    sign::CertifiedKey,
};

use super::{
    certificates::{Folder, UNSUPPORTED_KEY, shown, subject_name, unusable},
    expiry::Validity,
    refusal::{Flaw, describe_flaw},
    trust::{Authorities, Side},
};
use crate::{protocol::Name, text::FileError};

/// The contents of `NODE.crt`.
pub(super) struct Identity {
    pub(super) node: Name,
    pub(super) validity: Validity,
    path: PathBuf,
    /// The node's certificate, and then any intermediates.
    chain: Vec<CertificateDer<'static>>,
}

impl Identity {
    /// This blocks.
    pub(super) fn load(folder: &Folder, node: &Name) -> Result<Self, FileError> {
        let path = folder.certificate(node);
        let chain = Folder::read_certificates(&path)?;
        if let Err(error) = ParsedCertificate::try_from(&chain[0]) {
            let why = match Flaw::of_form(&chain[0]) {
                Some(flaw @ Flaw::Version1) => format!(
                    "{flaw}; sign it again with the extension `subjectAltName = DNS:{}`",
                    subject_name(node).to_str()
                ),
                _ => describe_flaw(&error),
            };
            return Err(unusable(&path, format_args!("it {why}")));
        }
        Ok(Self { node: node.clone(), validity: Validity::of(&chain), path, chain })
    }

    /// Reads the key that goes with the certificate. This blocks.
    pub(super) fn load_key(
        &self,
        folder: &Folder,
        provider: &CryptoProvider,
    ) -> Result<CertifiedKey, FileError> {
        let path = folder.key(&self.node);
        let key = provider.key_provider.load_private_key(Folder::read_key(&path)?);
        let key = key.map_err(|_| unusable(&path, UNSUPPORTED_KEY))?;
        let certified = CertifiedKey::new(self.chain.clone(), key);
        certified.keys_match().map_err(|_| {
            unusable(
                &path,
                format_args!("it does not fit {}.crt, which is for another key", self.node),
            )
        })?;
        Ok(certified)
    }

    /// Why a neighbour that trusts `authorities` would refuse the certificate now.
    pub(super) fn flaw(&self, authorities: &Authorities) -> Option<String> {
        let (name, now) = (subject_name(&self.node), UnixTime::now());
        let verify = |side| authorities.verify(side, &name, &self.chain[0], &self.chain[1..], now);
        let error = verify(Side::Client).and_then(|()| verify(Side::Server)).err()?;
        Some(format!("{} {}", shown(&self.path), describe_flaw(&error)))
    }

    /// A warning in the certificate's last 30 days. After them it has a [flaw](Self::flaw).
    pub(super) fn warning(&self, now: u64) -> Option<String> {
        let expiry = self.validity.expiry;
        (expiry.is_near(now) && !expiry.has_passed(now))
            .then(|| format!("{} {}; renew it", shown(&self.path), expiry.describe(now)))
    }
}
