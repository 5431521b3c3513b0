//! Mutual TLS on links. Each end proves a node's name, never a host name, so nodes can move.

use std::{io, sync::Arc};

use rustls::{
    ClientConfig, ServerConfig, client::Resumption, server::NoServerSessionStorage,
    sign::SingleCertAndKey, version::TLS13,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::{
    certificates::{Folder, subject_name},
    expiry::Expiry,
    identity::Identity,
    late_errors::LateErrors,
    plain_answer::ExpectsTls,
    refusal::Ends,
    stream::{Duplex, Stream},
    trust::{Authorities, OneNode},
};
use crate::{protocol::Name, text::FileError};

/// What one node needs: its own certificate and key, and the authority's certificate.
pub(crate) struct Credentials {
    identity: Identity,
    key: Arc<SingleCertAndKey>,
    authorities: Arc<Authorities>,
    connector: TlsConnector,
}

impl Credentials {
    /// This blocks.
    pub(crate) fn load(folder: &Folder, node: &Name) -> Result<Self, FileError> {
        let authorities = Arc::new(Authorities::load(folder)?);
        let identity = Identity::load(folder, node)?;
        let key =
            Arc::new(SingleCertAndKey::from(identity.load_key(folder, &authorities.provider)?));

        let mut client = ClientConfig::builder_with_provider(authorities.provider.clone())
            .with_protocol_versions(&[&TLS13])
            .expect("ring has TLS 1.3")
            .dangerous()
            // It makes rustls's own checks, and adds the authority's expiry.
            .with_custom_certificate_verifier(authorities.clone())
            .with_client_cert_resolver(key.clone());
        // A resumed session would skip the certificates, and so outlive them.
        client.resumption = Resumption::disabled();
        Ok(Self { identity, key, authorities, connector: Arc::new(client).into() })
    }

    /// Why neighbours would refuse this node's own certificate now.
    pub(crate) fn flaw(&self) -> Option<String> {
        self.identity.flaw(&self.authorities)
    }

    /// What expires within 30 days of `now`.
    pub(crate) fn warnings(&self, now: u64) -> impl Iterator<Item = String> {
        self.identity.warning(now).into_iter().chain(self.authorities.warnings(now))
    }

    /// The first time after `now` at which there is a new warning or flaw.
    pub(crate) fn next_change(&self, now: u64) -> Option<u64> {
        let expiries = self.authority_expiries().chain([self.expiry()]);
        expiries.filter_map(|expiry| expiry.next_change(now)).min()
    }

    pub(crate) fn expiry(&self) -> Expiry {
        self.identity.validity.expiry
    }

    pub(crate) fn authority_expiries(&self) -> impl Iterator<Item = Expiry> {
        self.authorities.all.iter().map(|authority| authority.expiry)
    }

    /// Whether every authority that `older` trusted is trusted still.
    pub(crate) fn trusts_all_of(&self, older: &Self) -> bool {
        let (now, before) = (&self.authorities.all, &older.authorities.all);
        before.iter().all(|old| now.iter().any(|new| new.certificate == old.certificate))
    }

    /// Secures a dialled stream, if `neighbour` is at its other end.
    pub(crate) async fn connect(&self, neighbour: &Name, stream: Stream) -> io::Result<Stream> {
        let ends = self.ends(neighbour);
        let secured =
            self.connector.connect(subject_name(neighbour), ExpectsTls::new(stream)).await;
        Ok(Box::new(LateErrors::new(secured.map_err(|error| ends.explain(error))?, ends)))
    }

    /// Secures an accepted stream, if `neighbour` is at its other end.
    pub(crate) async fn accept(&self, neighbour: &Name, stream: Stream) -> io::Result<Stream> {
        let verifier =
            OneNode { authorities: self.authorities.clone(), name: subject_name(neighbour) };
        let mut server = ServerConfig::builder_with_provider(self.authorities.provider.clone())
            .with_protocol_versions(&[&TLS13])
            .expect("ring has TLS 1.3")
            .with_client_cert_verifier(Arc::new(verifier))
            .with_cert_resolver(self.key.clone());
        (server.session_storage, server.send_tls13_tickets) =
            (Arc::new(NoServerSessionStorage {}), 0);
        let secured = TlsAcceptor::from(Arc::new(server)).accept(stream).await;
        let ends = self.ends(neighbour);
        Ok(Box::new(LateErrors::new(secured.map_err(|error| ends.explain(error))?, ends)))
    }

    fn ends(&self, neighbour: &Name) -> Ends {
        let Identity { node, validity, .. } = &self.identity;
        Ends { own: node.clone(), peer: neighbour.clone(), validity: *validity }
    }
}

impl Duplex for tokio_rustls::server::TlsStream<Stream> {
    fn socket(&self) -> Option<&tokio::net::TcpStream> {
        self.get_ref().0.socket()
    }
}

impl Duplex for tokio_rustls::client::TlsStream<ExpectsTls> {
    fn socket(&self) -> Option<&tokio::net::TcpStream> {
        self.get_ref().0.socket()
    }
}
