//! The shape of the TOML. Each value is checked alone here; `build` checks them together.

use std::{collections::BTreeMap, fmt, path::PathBuf};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
use toml::Spanned;

use super::{
    allow::Allowed,
    app_file::AppFile,
    limits::Limits,
    link_faults::FaultFile,
    port_lists::{Outbound, Ports},
};
use crate::{
    protocol::{Endpoint, Host, Name, Origin, Port, PublicKey},
    routing::{AddressRange, Pattern, Subnet, short_name},
    text::quoted,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NetworkFile {
    pub(super) owner: Option<Spanned<Name>>,
    #[serde(default)]
    pub(super) links: Vec<Spanned<Vec<Spanned<LinkEnd>>>>,
    #[serde(default)]
    pub(super) faults: Vec<FaultFile>,
    pub(super) auto_routes: Option<bool>,
    pub(super) failover: Option<bool>,
    #[serde(default)]
    pub(super) nodes: BTreeMap<Spanned<String>, NodeFile>,
    #[serde(default)]
    pub(super) groups: BTreeMap<Spanned<Name>, NodeFile>,
    #[serde(default, deserialize_with = "checked")]
    pub(super) limits: Limits,
    pub(super) tls: Option<TlsFile>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `dir`")]
pub(super) struct TlsFile {
    pub(super) dir: Spanned<PathBuf>,
    #[serde(default)]
    pub(super) sealed: bool,
}

/// The table of a node or of a group.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a node's table, such as [nodes.RED]")]
pub(super) struct NodeFile {
    pub(super) address: Option<Spanned<Endpoint>>,
    pub(super) bind: Option<Host>,
    pub(super) allow: Option<Vec<Spanned<Allowed>>>,
    pub(super) terminals: Option<Vec<Spanned<Port>>>,
    pub(super) routes: Option<Vec<RouteFile>>,
    #[serde(default)]
    pub(super) ports: BTreeMap<Spanned<String>, PortFile>,
    pub(super) subnet: Option<Spanned<Subnet>>,
    pub(super) app: Option<Spanned<AppFile>>,
    #[serde(default)]
    pub(super) apps: BTreeMap<Spanned<String>, Spanned<AppFile>>,
    pub(super) forwards: Option<Vec<ForwardFile>>,
    pub(super) outbound: Option<Spanned<Outbound>>,
    pub(super) transit: Option<bool>,
    pub(super) store: Option<Spanned<PathBuf>>,
    pub(super) single_port: Option<bool>,
    pub(super) public: Option<Spanned<Endpoint>>,
    pub(super) dials: Option<Spanned<Vec<Spanned<Name>>>>,
    pub(super) groups: Option<Spanned<Vec<Spanned<Name>>>>,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a route, such as { to = \"GREEN\", port = 2 }")]
pub(super) struct RouteFile {
    pub(super) to: Spanned<Pattern>,
    pub(super) port: Spanned<Ports>,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `listen`, `peer` or `plain`")]
pub(super) struct PortFile {
    pub(super) listen: Option<Endpoint>,
    pub(super) peer: Option<Endpoint>,
    #[serde(default)]
    pub(super) plain: bool,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a forward, such as { listen = \"127.0.0.1:2222\", to = \"LAB/ssh\" }"
)]
pub(super) struct ForwardFile {
    pub(super) listen: Spanned<Endpoint>,
    pub(super) to: Spanned<String>,
}

fn checked<'de, D: Deserializer<'de>>(value: D) -> Result<Limits, D::Error> {
    let limits = Limits::deserialize(value)?;
    limits.check().map(|()| limits).map_err(D::Error::custom)
}

/// One item of a `from` list.
#[derive(Clone, PartialEq)]
pub(super) enum Sender {
    One(Origin),
    Group(Name),
}

impl Sender {
    fn parse(text: &str) -> Result<Self, String> {
        let sender = match text.strip_prefix('@') {
            Some(group) => Name::parse(group.as_bytes()).map(Self::Group),
            None => Origin::parse(text).map(Self::One),
        };
        sender.ok_or_else(|| {
            format!("{} is no origin: write NODE or NODE:PORT, or @GROUP", quoted(text))
        })
    }
}

impl fmt::Display for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(origin) => origin.fmt(f),
            Self::Group(group) => write!(f, "@{group}"),
        }
    }
}

/// `NODE:PORT`.
pub(super) struct LinkEnd {
    pub(super) node: Name,
    pub(super) port: Port,
}

impl LinkEnd {
    fn parse(text: &str) -> Result<Self, String> {
        let (node, port) = text
            .split_once(':')
            .ok_or_else(|| format!("{} is no end of a link: write NODE:PORT", quoted(text)))?;
        Ok(Self { node: short_name(node)?, port: port_number(port)? })
    }
}

pub(super) fn port_number(text: &str) -> Result<Port, String> {
    Port::parse(text.as_bytes())
        .ok_or_else(|| format!("{} is no port: ports run from 0 to {}", quoted(text), Port::MAX))
}

impl<'de> Deserialize<'de> for Port {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        let number =
            i64::deserialize(value).map_err(|_| "a port is a number, without quotes".into());
        number.and_then(|number| port_number(&number.to_string())).map_err(D::Error::custom)
    }
}

macro_rules! deserialize_from_text {
    ($($type:ty => $parse:expr),* $(,)?) => {$(
        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
                $parse(&String::deserialize(value)?).map_err(D::Error::custom)
            }
        }
    )*};
}

deserialize_from_text! {
    AddressRange => Self::parse,
    Allowed => str::parse::<Self>,
    Endpoint => str::parse::<Self>,
    Host => str::parse::<Self>,
    LinkEnd => Self::parse,
    Name => short_name,
    Pattern => Self::parse,
    PublicKey => str::parse::<Self>,
    Sender => Self::parse,
    Subnet => Self::parse,
}

macro_rules! serialize_as_text {
    ($($type:ty),*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                out.collect_str(self)
            }
        }
    )*};
}

serialize_as_text!(Endpoint, Name, PublicKey);

impl Serialize for Port {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_u16(self.number())
    }
}
