//! The algorithms of TLS, and the settings that every handshake of a node shares.

use std::sync::Arc;

use rustls::{
    ClientConfig, ServerConfig,
    client::{ResolvesClientCert, Resumption, danger::ServerCertVerifier},
    crypto::{
        CryptoProvider,
        ring::{self, kx_group},
    },
    server::{NoServerSessionStorage, ResolvesServerCert, danger::ClientCertVerifier},
    version::TLS13,
};

#[expect(deprecated, reason = "ring has no post-quantum key exchange; docs/security.md says so")]
pub(super) fn all() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

pub(super) fn client(
    verifier: Arc<dyn ServerCertVerifier>,
    own: Arc<dyn ResolvesClientCert>,
) -> ClientConfig {
    let mut provider = Arc::unwrap_or_clone(all());
    // A rustls server picks P-384 whenever it is offered, which costs several times as much.
    provider.kx_groups = vec![kx_group::X25519, kx_group::SECP256R1];
    let mut client = ClientConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&TLS13])
        .expect("ring has TLS 1.3")
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_client_cert_resolver(own);
    // A resumed session would skip the proof of each end, and so outlive its key.
    client.resumption = Resumption::disabled();
    client
}

pub(super) fn server(
    verifier: Arc<dyn ClientCertVerifier>,
    own: Arc<dyn ResolvesServerCert>,
) -> ServerConfig {
    let mut server = ServerConfig::builder_with_provider(all())
        .with_protocol_versions(&[&TLS13])
        .expect("ring has TLS 1.3")
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(own);
    server.session_storage = Arc::new(NoServerSessionStorage {});
    server.send_tls13_tickets = 0;
    server
}
