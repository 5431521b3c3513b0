//! Where a session entered the network.

use std::fmt;

use super::{
    name::{Name, Port},
    reply::Hop,
};

/// `NODE` for its port 0 and its forwards. `NODE:PORT` for a port that strangers may reach.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Origin {
    pub(crate) node: Name,
    pub(crate) port: Port,
}

impl Origin {
    pub(crate) fn parse(word: &str) -> Option<Self> {
        let Hop { node, port } = Hop::parse(word.as_bytes())?;
        Some(Self { node, port: port.unwrap_or(Port::LOCAL) })
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port.is_local() {
            true => self.node.fmt(f),
            false => write!(f, "{}:{}", self.node, self.port),
        }
    }
}
