//! The credentials of a node whose file has `[tls]`.

use std::sync::Arc;

use rustls::{ClientConfig, ServerConfig, sign::SingleCertAndKey};

use super::{
    algorithms::{self, KeyExchange},
    certificates::{Folder, subject_name},
    expiry::Expiry,
    own::Identity,
    refusal::Ends,
    trust::{Authorities, OneNode},
};
use crate::{protocol::Name, text::FileError};

/// What one node needs: its own certificate and key, and the authority's certificate.
pub(crate) struct Certified {
    identity: Identity,
    key: Arc<SingleCertAndKey>,
    authorities: Arc<Authorities>,
}

impl Certified {
    /// This blocks.
    pub(super) fn load(folder: &Folder, node: &Name) -> Result<Self, FileError> {
        let authorities = Arc::new(Authorities::load(folder)?);
        let identity = Identity::load(folder, node)?;
        let key =
            Arc::new(SingleCertAndKey::from(identity.load_key(folder, &authorities.provider)?));
        Ok(Self { identity, key, authorities })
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
    pub(super) fn trusts_all_of(&self, older: &Self) -> bool {
        let (now, before) = (&self.authorities.all, &older.authorities.all);
        before.iter().all(|old| now.iter().any(|new| new.certificate == old.certificate))
    }

    /// For dialling. The server's name says which node must answer.
    pub(super) fn client(&self, exchange: KeyExchange) -> ClientConfig {
        algorithms::client(self.authorities.clone(), self.key.clone(), exchange)
    }

    pub(super) fn server(&self, caller: &Name) -> ServerConfig {
        let verifier =
            OneNode { authorities: self.authorities.clone(), name: subject_name(caller) };
        algorithms::server(Arc::new(verifier), self.key.clone())
    }

    pub(super) fn ends(&self, neighbour: &Name) -> Ends {
        let Identity { node, validity, .. } = &self.identity;
        Ends {
            own: node.as_str().into(),
            peer: neighbour.as_str().into(),
            validity: Some(*validity),
        }
    }
}
