//! Why TLS failed, in an operator's words: who refused whose certificate, and for what.

use std::{io, sync::Arc};

use rustls::{AlertDescription, CertificateError, Error, OtherError, pki_types::CertificateDer};
use smol_str::SmolStr;
use x509_parser::{parse_x509_certificate, x509::X509Version};

use super::expiry::{Expiry, Validity, date, unix_now};

const NOT_TLS: &str = "it spoke plain text or another protocol";

/// The faults of a certificate that rustls has no name for. Each continues "the certificate …".
#[derive(Debug, thiserror::Error)]
pub(super) enum Flaw {
    #[error("is from an authority that expired on {}", date(.0.0))]
    AuthorityExpired(Expiry),
    #[error("is an X.509 version 1 certificate, with no subjectAltName to name a node")]
    Version1,
    #[error("is marked as an authority's (CA:TRUE), not a node's")]
    IsAuthority,
}

impl Flaw {
    /// What makes `certificate` unfit for any node, whoever signed it.
    pub(super) fn of_form(certificate: &CertificateDer<'_>) -> Option<Self> {
        let (_, parsed) = parse_x509_certificate(certificate).ok()?;
        if parsed.version() == X509Version::V1 {
            return Some(Self::Version1);
        }
        parsed.is_ca().then_some(Self::IsAuthority)
    }
}

impl From<Flaw> for Error {
    fn from(flaw: Flaw) -> Self {
        CertificateError::Other(OtherError(Arc::new(flaw))).into()
    }
}

/// Continues "the certificate …", for one that was refused with `error`.
pub(super) fn describe_flaw(error: &Error) -> String {
    use CertificateError::*;
    let Error::InvalidCertificate(flaw) = error else { return format!("is not valid: {error}") };
    match flaw {
        ExpiredContext { not_after, .. } => format!("expired on {}", date(not_after.as_secs())),
        Expired => "has expired".into(),
        NotValidYetContext { not_before, .. } => {
            format!("is not valid until {}; check the clocks", date(not_before.as_secs()))
        }
        UnknownIssuer | BadSignature => "is from another authority".into(),
        NotValidForNameContext { expected, presented } if presented.is_empty() => {
            format!("lacks the subjectAltName DNS:{}", expected.to_str())
        }
        NotValidForNameContext { expected, .. } => {
            format!("is for another node's name, not {}", expected.to_str())
        }
        InvalidPurpose | InvalidPurposeContext { .. } => {
            "is not for both server and client use (extendedKeyUsage)".into()
        }
        UnsupportedSignatureAlgorithmContext { .. } => {
            "is signed with an algorithm that is not supported, such as SHA-1".into()
        }
        UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => {
            "is from another authority, or its hash does not suit the authority's key".into()
        }
        BadEncoding => "is damaged".into(),
        Other(OtherError(cause)) if cause.is::<Flaw>() => cause.to_string(),
        Other(OtherError(cause)) => format!("is not valid: {cause}"),
        other => format!("is not valid: {other}"),
    }
}

/// A failure of TLS, with the words for it.
#[derive(Debug, thiserror::Error)]
#[error("TLS: {words}")]
struct Explained {
    words: String,
    cause: Error,
}

/// Whether a handshake failed because one end refused the certificate that the other showed.
pub(crate) fn is_certificate_refusal(error: &io::Error) -> bool {
    use AlertDescription::*;
    let explained = error.get_ref().and_then(|inner| inner.downcast_ref::<Explained>());
    matches!(
        explained.map(|explained| &explained.cause),
        Some(
            Error::InvalidCertificate(_)
                | Error::AlertReceived(
                    CertificateExpired
                        | UnknownCA
                        | DecryptError
                        | BadCertificate
                        | UnsupportedCertificate
                        | CertificateUnknown
                )
        )
    )
}

/// The two nodes of a TLS connection.
pub(crate) struct Ends {
    pub(super) own: SmolStr,
    pub(super) peer: SmolStr,
    /// Of this node's certificate. A fleet has keys alone.
    pub(super) validity: Option<Validity>,
}

impl Ends {
    pub(crate) fn with_keys(own: &str, peer: &str) -> Self {
        Self { own: own.into(), peer: peer.into(), validity: None }
    }

    /// `error`, reworded if TLS was its cause.
    pub(crate) fn explain(&self, error: io::Error) -> io::Error {
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(cause) => {
                let words = match self.validity {
                    Some(validity) => self.describe(cause, validity),
                    None => self.describe_for_keys(cause),
                };
                io::Error::new(error.kind(), Explained { words, cause: Error::clone(cause) })
            }
            None => error,
        }
    }

    fn describe_for_keys(&self, error: &Error) -> String {
        let Self { own, peer, .. } = self;
        match error {
            Error::InvalidCertificate(_) => {
                format!("{own} does not know the key that {peer} showed")
            }
            Error::AlertReceived(AlertDescription::UnknownCA) => format!(
                "{peer} does not know the key of {own}; that was removed, or {peer} has yet to hear of it"
            ),
            Error::InvalidMessage(_) => NOT_TLS.into(),
            other => other.to_string(),
        }
    }

    fn describe(&self, error: &Error, validity: Validity) -> String {
        use {AlertDescription::*, CertificateError::*};
        let Self { own, peer, .. } = self;
        let refused = |why: &str| format!("{peer} refused {own}'s certificate{why}");
        match error {
            Error::InvalidCertificate(flaw) => {
                let clock = match flaw {
                    ExpiredContext { time, .. } | NotValidYetContext { time, .. } => {
                        format!(" ({own}'s clock says {})", date(time.as_secs()))
                    }
                    _ => String::new(),
                };
                format!("{own} refused {peer}'s certificate, which {}{clock}", describe_flaw(error))
            }
            Error::NoCertificatesPresented => {
                format!("{own} refused the caller, as it showed no certificate")
            }
            Error::InvalidMessage(_) => NOT_TLS.into(),
            Error::AlertReceived(CertificateExpired) => refused(&self.why_out_of_date(validity)),
            Error::AlertReceived(UnknownCA | DecryptError) => refused(" as from another authority"),
            Error::AlertReceived(BadCertificate) => refused(", and may expect another node's"),
            Error::AlertReceived(UnsupportedCertificate) => {
                refused(" as not for both server and client use")
            }
            Error::AlertReceived(CertificateUnknown) => {
                refused(&format!(", perhaps for an expired authority; {peer}'s log has the cause"))
            }
            other => other.to_string(),
        }
    }

    /// TLS has one alert for "expired" and "not valid yet", so this node's clock must tell which.
    fn why_out_of_date(&self, Validity { start, expiry }: Validity) -> String {
        let (Self { own, peer, .. }, now) = (self, unix_now());
        if expiry.has_passed(now) {
            format!(", which {}", expiry.describe(now))
        } else if now < start {
            format!(", which is not valid until {}; check the clocks", date(start))
        } else {
            format!(
                " for its dates, but by {own}'s clock it is valid; check {peer}'s clock ({} to {})",
                date(start),
                date(expiry.0)
            )
        }
    }
}
