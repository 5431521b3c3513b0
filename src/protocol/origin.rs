//! Where a session entered the network.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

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

impl Serialize for Origin {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Origin {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        Self::parse(&String::deserialize(value)?).ok_or_else(|| D::Error::custom("no origin"))
    }
}
