//! Mutual TLS on links. Each end proves a node's name, never a host name, so nodes can move.

use std::{io, path::Path, sync::Arc};

use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName,
    Error, RootCertStore, ServerConfig, SignatureScheme,
    client::{Resumption, danger::HandshakeSignatureValid, verify_server_name},
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::{
        NoServerSessionStorage, ParsedCertificate, WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::{CertifiedKey, SingleCertAndKey},
    version::TLS13,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::{
    certificates::{Folder, subject_name, unusable},
    late_errors::LateErrors,
    stream::{Duplex, Stream},
};
use crate::{protocol::Name, text::FileError};

/// What one node needs: its own certificate and key, and the authority's certificate.
pub(crate) struct Credentials {
    provider: Arc<CryptoProvider>,
    own: Arc<SingleCertAndKey>,
    authority: Arc<dyn ClientCertVerifier>,
    trusted: Vec<CertificateDer<'static>>,
    connector: TlsConnector,
    /// Why neighbours will refuse this node's own certificate.
    pub(crate) flaw: Option<String>,
}

impl Credentials {
    /// This blocks.
    pub(crate) fn load(folder: &Folder, node: &Name) -> Result<Self, FileError> {
        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange; docs/security.md says so"
        )]
        let provider = Arc::new(ring::default_provider());
        let (authority_path, key_path) = (folder.authority_certificate(), folder.key(node));
        let mut roots = RootCertStore::empty();
        let trusted = certificates(&authority_path)?;
        for certificate in &trusted {
            roots.add(certificate.clone()).map_err(|error| unusable(&authority_path, error))?;
        }
        let roots = Arc::new(roots);
        let authority =
            WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build();
        let authority = authority.map_err(|error| unusable(&authority_path, error))?;

        let chain = certificates(&folder.certificate(node))?;
        let flaw = OneNode { authority: authority.clone(), name: subject_name(node) }
            .verify_client_cert(&chain[0], &chain[1..], UnixTime::now())
            .err()
            .map(|error| explain(&error));
        let key = PrivateKeyDer::from_pem_slice(Folder::read(&key_path)?.bytes())
            .map_err(|_| unusable(&key_path, "it holds no private key in PEM form"))?;
        let own = CertifiedKey::from_der(chain, key, &provider).map_err(|error| {
            unusable(&key_path, format_args!("it does not fit {node}.crt: {error}"))
        })?;
        let own = Arc::new(SingleCertAndKey::from(own));

        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])
            .expect("ring has TLS 1.3")
            .with_root_certificates(roots)
            .with_client_cert_resolver(own.clone());
        // A resumed session would skip the certificates, and so outlive them.
        client.resumption = Resumption::disabled();
        Ok(Self { provider, own, authority, trusted, connector: Arc::new(client).into(), flaw })
    }

    /// Whether every authority that `older` trusted is trusted still.
    pub(crate) fn trusts_all_of(&self, older: &Self) -> bool {
        older.trusted.iter().all(|authority| self.trusted.contains(authority))
    }

    /// Secures a dialled stream, if `neighbour` is at its other end.
    pub(crate) async fn connect(&self, neighbour: &Name, stream: Stream) -> io::Result<Stream> {
        Ok(Box::new(LateErrors::new(
            self.connector.connect(subject_name(neighbour), stream).await?,
        )))
    }

    /// Secures an accepted stream, if `neighbour` is at its other end.
    pub(crate) async fn accept(&self, neighbour: &Name, stream: Stream) -> io::Result<Stream> {
        let verifier = OneNode { authority: self.authority.clone(), name: subject_name(neighbour) };
        let mut server = ServerConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])
            .expect("ring has TLS 1.3")
            .with_client_cert_verifier(Arc::new(verifier))
            .with_cert_resolver(self.own.clone());
        (server.session_storage, server.send_tls13_tickets) =
            (Arc::new(NoServerSessionStorage {}), 0);
        Ok(Box::new(TlsAcceptor::from(Arc::new(server)).accept(stream).await?))
    }
}

impl Duplex for tokio_rustls::server::TlsStream<Stream> {
    fn socket(&self) -> Option<&tokio::net::TcpStream> {
        self.get_ref().0.socket()
    }
}

impl Duplex for tokio_rustls::client::TlsStream<Stream> {
    fn socket(&self) -> Option<&tokio::net::TcpStream> {
        self.get_ref().0.socket()
    }
}

/// At least one.
fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, FileError> {
    let found =
        CertificateDer::pem_slice_iter(Folder::read(path)?.bytes()).collect::<Result<Vec<_>, _>>();
    found
        .ok()
        .filter(|found| !found.is_empty())
        .ok_or_else(|| unusable(path, "it holds no certificate in PEM form"))
}

/// Why a connection failed, in an operator's words if TLS was the cause.
pub(crate) fn describe_failure(error: &io::Error) -> String {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(error) => format!("TLS: {}", explain(error)),
        None if error.kind() == io::ErrorKind::UnexpectedEof => "connection closed".into(),
        None => crate::text::describe(error),
    }
}

fn explain(error: &Error) -> String {
    use {AlertDescription as Alert, CertificateError as Flaw};
    match error {
        Error::InvalidCertificate(Flaw::Expired | Flaw::ExpiredContext { .. }) => {
            "its certificate has expired"
        }
        Error::InvalidCertificate(Flaw::NotValidYet | Flaw::NotValidYetContext { .. }) => {
            "its certificate is not valid yet; check the clocks"
        }
        Error::InvalidCertificate(Flaw::UnknownIssuer | Flaw::BadSignature) => {
            "its certificate is from another authority"
        }
        Error::InvalidCertificate(Flaw::NotValidForName | Flaw::NotValidForNameContext { .. }) => {
            "its certificate is for another node's name"
        }
        Error::NoCertificatesPresented => "it showed no certificate",
        Error::InvalidMessage(_) => "it spoke plain text or another protocol, as does a node that is over its connection limit",
        Error::AlertReceived(Alert::CertificateExpired) => {
            "it refused this node's certificate as expired"
        }
        Error::AlertReceived(Alert::UnknownCA | Alert::DecryptError) => {
            "it refused this node's certificate as from another authority"
        }
        Error::AlertReceived(Alert::BadCertificate) => {
            "it refused this node's certificate, and may expect another node's"
        }
        other => return other.to_string(),
    }
    .into()
}

/// Accepts the authority's certificate for one node, and no other.
#[derive(Debug)]
struct OneNode {
    authority: Arc<dyn ClientCertVerifier>,
    name: ServerName<'static>,
}

impl ClientCertVerifier for OneNode {
    fn verify_client_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let verified = self.authority.verify_client_cert(own, chain, now)?;
        verify_server_name(&ParsedCertificate::try_from(own)?, &self.name).map(|()| verified)
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.authority.root_hint_subjects()
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(Error::General("TLS 1.2 is not offered".into()))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.authority.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.authority.supported_verify_schemes()
    }
}
