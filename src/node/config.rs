//! One version of a node's configuration, ready to use.

use std::{collections::HashMap, net::IpAddr, sync::Arc};

use super::{App, terminal::Terminal};
use crate::{
    engine::Router,
    network::{Limits, NodeSpec, PeerSpec, Role},
    protocol::{Name, Port},
    transport::Credentials,
};

/// All that a node is started or reloaded with.
pub(crate) struct Setup {
    pub(crate) spec: Arc<NodeSpec>,
    pub(crate) limits: Limits,
    pub(crate) app: App,
    /// With these, every link to another node of the file is TLS.
    pub(crate) credentials: Option<Credentials>,
}

pub(super) struct RuntimeConfig {
    pub(super) version: u64,
    pub(super) spec: Arc<NodeSpec>,
    pub(super) limits: Limits,
    pub(super) app: App,
    credentials: Option<Credentials>,
    pub(super) terminals: HashMap<Port, Arc<Terminal>>,
}

impl RuntimeConfig {
    /// A port that was a terminal `before`, and still is, keeps its receivers.
    pub(super) fn new(
        Setup { spec, limits, app, credentials }: Setup,
        before: Option<&Self>,
    ) -> Self {
        let terminal = |port| before.and_then(|before| before.terminals.get(&port)).cloned();
        let terminals = (spec.ports.iter())
            .filter(|(_, details)| details.role == Role::Terminal)
            .map(|(&port, _)| (port, terminal(port).unwrap_or_default()))
            .collect();
        let version = before.map_or(0, |before| before.version + 1);
        Self { version, spec, limits, app, credentials, terminals }
    }

    pub(super) fn router(&self) -> Router<'_> {
        self.spec.router(&self.limits)
    }

    pub(super) fn role(&self, port: Port) -> Option<&Role> {
        self.spec.ports.get(&port).map(|details| &details.role)
    }

    /// For a TLS link: this node's credentials, and the name that the other end must prove.
    pub(super) fn tls(&self, port: Port) -> Option<(&Credentials, &Name)> {
        Some((self.credentials.as_ref()?, &self.spec.neighbour(port)?.node))
    }

    /// Whether what went out of `port` under the config `before` may go on as it is.
    pub(super) fn keeps_outlet(&self, before: &Self, port: Port) -> bool {
        self.role(port) == before.role(port) && self.keeps_proof(before, port)
    }

    /// Whether a connection that came in on `port` under the config `before` would get in now.
    pub(super) fn keeps_caller(&self, before: &Self, port: Port, from: Option<IpAddr>) -> bool {
        let same_kind = match (self.role(port), before.role(port)) {
            (Some(Role::Link(PeerSpec { dialect, .. })), Some(Role::Link(old))) => {
                *dialect == old.dialect
            }
            (role, old) => role == old,
        };
        same_kind
            && self.keeps_proof(before, port)
            && from.is_none_or(|from| self.spec.admits(port, from))
    }

    /// Whether a handshake on `port` under the config `before` proved what is asked now.
    fn keeps_proof(&self, before: &Self, port: Port) -> bool {
        match (self.tls(port), before.tls(port)) {
            (Some((new, name)), Some((old, proven))) => name == proven && new.trusts_all_of(old),
            (new, old) => new.is_none() && old.is_none(),
        }
    }
}
