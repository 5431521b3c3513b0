//! All that a node proves its name with, and checks the names of others by.

use std::sync::Arc;

use rustls::{ClientConfig, ServerConfig};

use super::{
    algorithms::KeyExchange, certificates::Folder, certified::Certified, keyring::Keyring,
    refusal::Ends,
};
use crate::{protocol::Name, text::FileError};

/// Tells the TLS of a seal from that of a link, which names no protocol.
pub(crate) const SEAL_ALPN: &[u8] = b"outernet-seal/1";

pub(crate) enum Credentials {
    Certified(Box<Certified>),
    Keys(Keyring),
}

impl Credentials {
    /// Reads the certificates of `node`. This blocks.
    pub(crate) fn load(folder: &Folder, node: &Name) -> Result<Self, FileError> {
        Ok(Self::Certified(Box::new(Certified::load(folder, node)?)))
    }

    /// `None` in a fleet, where nothing expires.
    pub(crate) fn certified(&self) -> Option<&Certified> {
        if let Self::Certified(certified) = self { Some(certified) } else { None }
    }

    /// `None` outside a fleet.
    pub(crate) fn keyring(&self) -> Option<&Keyring> {
        if let Self::Keys(keyring) = self { Some(keyring) } else { None }
    }

    /// Why neighbours would refuse this node's own certificate now.
    pub(crate) fn flaw(&self) -> Option<String> {
        self.certified()?.flaw()
    }

    /// Whether a handshake with `peer` under the `older` credentials would pass under these.
    pub(crate) fn keeps_proof(&self, older: &Self, peer: &Name) -> bool {
        match (self, older) {
            (Self::Certified(new), Self::Certified(old)) => new.trusts_all_of(old),
            (Self::Keys(new), Self::Keys(old)) => new.key_of(peer) == old.key_of(peer),
            _ => false,
        }
    }

    /// For dialling `peer`.
    pub(crate) fn client_config(&self, peer: &Name) -> Arc<ClientConfig> {
        Arc::new(self.client(peer, KeyExchange::Classical))
    }

    pub(crate) fn seal_client_config(&self, last: &Name) -> Arc<ClientConfig> {
        let mut client = self.client(last, KeyExchange::PostQuantum);
        client.alpn_protocols = vec![SEAL_ALPN.into()];
        // A seal's handshake may cross links with no TLS round it.
        client.enable_sni = false;
        Arc::new(client)
    }

    /// For a caller who must be `neighbour`.
    pub(crate) fn server_config(&self, neighbour: &Name) -> Arc<ServerConfig> {
        Arc::new(self.server(neighbour))
    }

    /// For a seal whose first node must be `first`.
    pub(crate) fn seal_server_config(&self, first: &Name) -> Arc<ServerConfig> {
        let mut server = self.server(first);
        server.alpn_protocols = vec![SEAL_ALPN.into()];
        Arc::new(server)
    }

    pub(crate) fn ends(&self, peer: &Name) -> Ends {
        match self {
            Self::Certified(certified) => certified.ends(peer),
            Self::Keys(keyring) => keyring.ends(peer.as_str()),
        }
    }

    fn client(&self, peer: &Name, exchange: KeyExchange) -> ClientConfig {
        match self {
            Self::Certified(certified) => certified.client(exchange),
            Self::Keys(keyring) => keyring.own.client(keyring.only(peer), exchange),
        }
    }

    fn server(&self, caller: &Name) -> ServerConfig {
        match self {
            Self::Certified(certified) => certified.server(caller),
            Self::Keys(keyring) => keyring.own.server(keyring.only(caller)),
        }
    }
}

#[cfg(test)]
mod tests {
    use rustls::{CipherSuite, HandshakeKind, NamedGroup};
    use tokio::io::duplex;
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;
    use crate::identity::subject_name;

    #[tokio::test]
    async fn links_agree_on_x25519_and_seals_on_ml_kem_in_one_round_trip() {
        let (home, name) = (tempfile::tempdir().unwrap(), Name::parse(b"A").unwrap());
        let folder = Folder(home.path().into());
        folder.complete(&[&name], 1).unwrap();
        let own = Credentials::load(&folder, &name).unwrap();
        for (client, server, group) in [
            (own.client_config(&name), own.server_config(&name), NamedGroup::X25519),
            (
                own.seal_client_config(&name),
                own.seal_server_config(&name),
                NamedGroup::X25519MLKEM768,
            ),
        ] {
            let (near, far) = duplex(4096);
            let dialling = TlsConnector::from(client).connect(subject_name(&name), near);
            let accepting = TlsAcceptor::from(server).accept(far);
            let (dialled, _accepted) = tokio::try_join!(dialling, accepting).unwrap();
            let (_, tls) = dialled.get_ref();
            assert_eq!(tls.negotiated_key_exchange_group().unwrap().name(), group);
            assert_eq!(tls.handshake_kind(), Some(HandshakeKind::Full));
            let cipher = tls.negotiated_cipher_suite().unwrap().suite();
            assert_eq!(cipher, CipherSuite::TLS13_AES_128_GCM_SHA256);
        }
    }
}
