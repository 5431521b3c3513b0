//! One version of a node's configuration, ready to use.

use std::{collections::HashMap, sync::Arc};

use super::{App, terminal::Terminal};
use crate::{
    engine::Router,
    network::{Limits, NodeSpec, Role},
    protocol::Port,
};

pub(super) struct Plan {
    pub(super) version: u64,
    pub(super) spec: Arc<NodeSpec>,
    pub(super) limits: Limits,
    pub(super) app: App,
    pub(super) terminals: HashMap<Port, Arc<Terminal>>,
}

impl Plan {
    /// A port that was a terminal `before`, and still is, keeps its receivers.
    pub(super) fn new(
        spec: Arc<NodeSpec>,
        limits: Limits,
        app: App,
        before: Option<&Self>,
    ) -> Self {
        let terminal = |port| before.and_then(|before| before.terminals.get(&port)).cloned();
        let terminals = (spec.ports.iter())
            .filter(|(_, details)| details.role == Role::Terminal)
            .map(|(&port, _)| (port, terminal(port).unwrap_or_default()))
            .collect();
        Self {
            version: before.map_or(0, |before| before.version + 1),
            spec,
            limits,
            app,
            terminals,
        }
    }

    pub(super) fn router(&self) -> Router<'_> {
        self.spec.router(&self.limits)
    }

    pub(super) fn role(&self, port: Port) -> Option<&Role> {
        self.spec.ports.get(&port).map(|details| &details.role)
    }
}
