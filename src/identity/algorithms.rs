//! The algorithms of TLS, and the settings that every handshake of a node shares.

use std::sync::{Arc, LazyLock};

use rustls::{
    ClientConfig, ServerConfig,
    client::{ResolvesClientCert, Resumption, danger::ServerCertVerifier},
    crypto::{
        CryptoProvider,
        aws_lc_rs::{self, cipher_suite, kx_group},
        ring,
    },
    server::{NoServerSessionStorage, ResolvesServerCert, danger::ClientCertVerifier},
    version::TLS13,
};

/// What the end that dials offers. A rustls server would pick P-384 whenever it was among these,
/// which costs several times as much.
#[derive(Clone, Copy)]
pub(crate) enum KeyExchange {
    /// For links, which may be metered, and whose far end may be of an older release.
    Classical,
    /// Keeps a recording secret from a later quantum computer, for 2 KiB more in the handshake.
    PostQuantum,
}

/// Ciphers and key exchanges are those of aws-lc, which is faster and has ML-KEM. Keys and
/// signatures are ring's, so that a node accepts the very certificates that older releases do.
pub(super) fn all() -> Arc<CryptoProvider> {
    static ALL: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        #[expect(deprecated, reason = "that is for its key exchanges, which are replaced here")]
        let mut provider = ring::default_provider();
        provider.kx_groups = aws_lc_rs::DEFAULT_KX_GROUPS.into();
        provider.cipher_suites = vec![
            cipher_suite::TLS13_AES_128_GCM_SHA256,
            cipher_suite::TLS13_AES_256_GCM_SHA384,
            cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
        ];
        Arc::new(provider)
    });
    ALL.clone()
}

pub(super) fn client(
    verifier: Arc<dyn ServerCertVerifier>,
    own: Arc<dyn ResolvesClientCert>,
    exchange: KeyExchange,
) -> ClientConfig {
    let mut provider = Arc::unwrap_or_clone(all());
    provider.kx_groups = match exchange {
        KeyExchange::Classical => vec![kx_group::X25519, kx_group::SECP256R1],
        KeyExchange::PostQuantum => vec![kx_group::X25519MLKEM768],
    };
    let mut client = ClientConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&TLS13])
        .expect("the ciphers are those of TLS 1.3")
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
        .expect("the ciphers are those of TLS 1.3")
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(own);
    server.session_storage = Arc::new(NoServerSessionStorage {});
    server.send_tls13_tickets = 0;
    server
}

/// The method for TLS 1.2 that each of rustls's verifiers must have.
macro_rules! refuse_tls_12 {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(Error::General("TLS 1.2 is not offered".into()))
        }
    };
}
pub(super) use refuse_tls_12;
