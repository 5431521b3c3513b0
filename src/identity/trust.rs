//! The authorities that a node trusts, and the check of a certificate against them.

use std::{path::PathBuf, slice, sync::Arc};

use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore,
    SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{CryptoProvider, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, TrustAnchor, UnixTime},
    server::{
        ParsedCertificate, WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
};
use x509_parser::parse_x509_certificate;

use super::{
    algorithms,
    certificates::{Folder, shown, unusable},
    expiry::{Expiry, Validity},
    refusal::Flaw,
};
use crate::text::{FileError, quoted};

/// The certificates of `outernet-ca.crt`. There are two while one takes over from the other.
#[derive(Debug)]
pub(super) struct Authorities {
    pub(super) provider: Arc<CryptoProvider>,
    path: PathBuf,
    /// At least one.
    pub(super) all: Vec<Authority>,
    subjects: Vec<DistinguishedName>,
}

#[derive(Debug)]
pub(super) struct Authority {
    pub(super) certificate: CertificateDer<'static>,
    pub(super) expiry: Expiry,
    anchor: TrustAnchor<'static>,
}

/// The end of a connection that shows a certificate.
#[derive(Clone, Copy)]
pub(super) enum Side {
    Client,
    Server,
}

impl Authorities {
    /// This blocks.
    pub(super) fn load(folder: &Folder) -> Result<Self, FileError> {
        let provider = algorithms::all();
        let path = folder.authority_certificate();
        let certificates = Folder::read_certificates(&path)?;
        let mut roots = RootCertStore::empty();
        for certificate in &certificates {
            roots.add(certificate.clone()).map_err(|_| unusable(&path, "it is damaged"))?;
        }
        let subjects = roots.subjects();
        let all = certificates.into_iter().zip(roots.roots).map(|(certificate, anchor)| {
            let expiry = Validity::of(slice::from_ref(&certificate)).expiry;
            Authority { certificate, expiry, anchor }
        });
        Ok(Self { provider, path, all: all.collect(), subjects })
    }

    /// One for each authority that has expired or soon will.
    pub(super) fn warnings(&self, now: u64) -> impl Iterator<Item = String> {
        self.all.iter().filter(move |authority| authority.expiry.is_near(now)).map(
            move |authority| {
                let subject = parse_x509_certificate(&authority.certificate)
                    .map_or(String::new(), |(_, parsed)| parsed.subject().to_string());
                format!(
                    "the authority {} in {} {}; roll over to a new one, and remove it",
                    quoted(subject),
                    shown(&self.path),
                    authority.expiry.describe(now)
                )
            },
        )
    }

    /// Whether an authority that has not expired vouches for `own` as the certificate of `name`.
    pub(super) fn verify(
        &self,
        side: Side,
        name: &ServerName<'_>,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        let signed_by = |authorities: &[&Authority]| {
            let roots = authorities.iter().map(|authority| authority.anchor.clone()).collect();
            self.verify_chain(side, roots, own, chain, now)
        };
        let all: Vec<_> = self.all.iter().collect();
        signed_by(&all).map_err(|error| Flaw::of_form(own).map_or(error, Error::from))?;
        // rustls keeps only the name and key of an authority, so its dates are checked here.
        let (expired, current): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|authority| authority.expiry.has_passed(now.as_secs()));
        if !expired.is_empty() && signed_by(&current).is_err() {
            let issuer = expired.iter().find(|authority| signed_by(&[authority]).is_ok());
            return Err(Flaw::AuthorityExpired(issuer.unwrap_or(&expired[0]).expiry).into());
        }
        verify_server_name(&ParsedCertificate::try_from(own)?, name)
    }

    fn verify_chain(
        &self,
        side: Side,
        roots: RootCertStore,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        match side {
            Side::Server => {
                let own = ParsedCertificate::try_from(own)?;
                let algorithms = self.provider.signature_verification_algorithms.all;
                verify_server_cert_signed_by_trust_anchor(&own, &roots, chain, now, algorithms)
            }
            Side::Client => {
                WebPkiClientVerifier::builder_with_provider(roots.into(), self.provider.clone())
                    .build()
                    .map_err(|_no_roots| CertificateError::UnknownIssuer)?
                    .verify_client_cert(own, chain, now)
                    .map(drop)
            }
        }
    }
}

impl ServerCertVerifier for Authorities {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify(Side::Server, name, own, chain, now).map(|()| ServerCertVerified::assertion())
    }

    algorithms::refuse_tls_12!();

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        verify_tls13_signature(message, certificate, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

/// Accepts a caller with the certificate of one node, and no other.
#[derive(Debug)]
pub(super) struct OneNode {
    pub(super) authorities: Arc<Authorities>,
    pub(super) name: ServerName<'static>,
}

impl ClientCertVerifier for OneNode {
    fn verify_client_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.authorities.verify(Side::Client, &self.name, own, chain, now)?;
        Ok(ClientCertVerified::assertion())
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.authorities.subjects
    }

    algorithms::refuse_tls_12!();

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.authorities.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.authorities.supported_verify_schemes()
    }
}
