//! All that a node proves its name with, and checks the names of others by.

use std::sync::Arc;

use rustls::{ClientConfig, ServerConfig, sign::SingleCertAndKey};

use super::{
    algorithms,
    certificates::{Folder, subject_name},
    expiry::Expiry,
    own::Identity,
    refusal::Ends,
    trust::{Authorities, OneNode},
};
use crate::{protocol::Name, text::FileError};

/// Tells the TLS of a seal from that of a link, which names no protocol.
pub(crate) const SEAL_ALPN: &[u8] = b"outernet-seal/1";

/// What one node needs: its own certificate and key, and the authority's certificate.
pub(crate) struct Credentials {
    identity: Identity,
    key: Arc<SingleCertAndKey>,
    authorities: Arc<Authorities>,
    client: Arc<ClientConfig>,
    seal_client: Arc<ClientConfig>,
}

impl Credentials {
    /// This blocks.
    pub(crate) fn load(folder: &Folder, node: &Name) -> Result<Self, FileError> {
        let authorities = Arc::new(Authorities::load(folder)?);
        let identity = Identity::load(folder, node)?;
        let key =
            Arc::new(SingleCertAndKey::from(identity.load_key(folder, &authorities.provider)?));

        let client = algorithms::client(authorities.clone(), key.clone());
        let mut seal_client = client.clone();
        seal_client.alpn_protocols = vec![SEAL_ALPN.into()];
        // A seal's handshake may cross links with no TLS round it.
        seal_client.enable_sni = false;
        Ok(Self {
            identity,
            key,
            authorities,
            client: client.into(),
            seal_client: seal_client.into(),
        })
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

    /// For dialling. The server's name says which node must answer.
    pub(crate) fn client_config(&self) -> Arc<ClientConfig> {
        self.client.clone()
    }

    pub(crate) fn seal_client_config(&self) -> Arc<ClientConfig> {
        self.seal_client.clone()
    }

    /// For a caller who must be `neighbour`.
    pub(crate) fn server_config(&self, neighbour: &Name) -> Arc<ServerConfig> {
        Arc::new(self.server_for(neighbour))
    }

    /// For a seal whose first node must be `first`.
    pub(crate) fn seal_server_config(&self, first: &Name) -> Arc<ServerConfig> {
        let mut server = self.server_for(first);
        server.alpn_protocols = vec![SEAL_ALPN.into()];
        Arc::new(server)
    }

    fn server_for(&self, caller: &Name) -> ServerConfig {
        let verifier =
            OneNode { authorities: self.authorities.clone(), name: subject_name(caller) };
        algorithms::server(Arc::new(verifier), self.key.clone())
    }

    pub(crate) fn ends(&self, neighbour: &Name) -> Ends {
        let Identity { node, validity, .. } = &self.identity;
        Ends { own: node.clone(), peer: neighbour.clone(), validity: *validity }
    }
}

#[cfg(test)]
mod tests {
    use rustls::{HandshakeKind, NamedGroup};
    use tokio::io::duplex;
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;

    #[tokio::test]
    async fn two_nodes_agree_on_x25519_in_one_round_trip() {
        let (home, name) = (tempfile::tempdir().unwrap(), Name::parse(b"A").unwrap());
        let folder = Folder(home.path().into());
        folder.complete(&[&name], 1).unwrap();
        let own = Credentials::load(&folder, &name).unwrap();
        let (near, far) = duplex(4096);
        let dialling = TlsConnector::from(own.client_config()).connect(subject_name(&name), near);
        let accepting = TlsAcceptor::from(own.server_config(&name)).accept(far);
        let (dialled, _accepted) = tokio::try_join!(dialling, accepting).unwrap();
        let (_, tls) = dialled.get_ref();
        assert_eq!(tls.negotiated_key_exchange_group().unwrap().name(), NamedGroup::X25519);
        assert_eq!(tls.handshake_kind(), Some(HandshakeKind::Full));
    }
}
