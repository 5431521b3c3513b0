//! The keys that take a list of ports or something shorter: a route's `port`, and `outbound`.

use std::fmt;

use foldhash::HashSet;
use serde::{
    Deserialize, Deserializer,
    de::{self, SeqAccess, Visitor},
};

use super::file::port_number;
use crate::protocol::Port;

/// A route's ports, in order of preference.
#[derive(Clone, PartialEq)]
pub(super) struct Ports {
    pub(super) first: Port,
    pub(super) fallbacks: Box<[Port]>,
}

/// Which of a node's links only dial out.
#[derive(Clone, PartialEq)]
pub(super) enum Outbound {
    All,
    These(Vec<Port>),
}

fn distinct_ports<'de, A: SeqAccess<'de>>(mut list: A) -> Result<Vec<Port>, A::Error> {
    let (mut ports, mut seen) = (Vec::new(), HashSet::default());
    while let Some(port) = list.next_element()? {
        if !seen.insert(port) {
            return Err(de::Error::custom(format_args!("port {port} is listed twice")));
        }
        ports.push(port);
    }
    Ok(ports)
}

struct PortsVisitor;

impl<'de> Visitor<'de> for PortsVisitor {
    type Value = Ports;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a port, or a list such as [2, 1]")
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Ports, E> {
        let first = port_number(&number.to_string()).map_err(E::custom)?;
        Ok(Ports { first, fallbacks: Box::default() })
    }

    fn visit_str<E: de::Error>(self, _: &str) -> Result<Ports, E> {
        Err(E::custom("a port is a number, without quotes"))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Ports, A::Error> {
        match distinct_ports(list)?.split_first() {
            Some((&first, rest)) => Ok(Ports { first, fallbacks: rest.into() }),
            None => Err(de::Error::custom("a route needs at least one port")),
        }
    }
}

impl<'de> Deserialize<'de> for Ports {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        value.deserialize_any(PortsVisitor)
    }
}

struct OutboundVisitor;

impl<'de> Visitor<'de> for OutboundVisitor {
    type Value = Outbound;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("true, false, or a list of link ports such as [1]")
    }

    fn visit_bool<E: de::Error>(self, all: bool) -> Result<Outbound, E> {
        Ok(if all { Outbound::All } else { Outbound::These(Vec::new()) })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Outbound, A::Error> {
        distinct_ports(list).map(Outbound::These)
    }
}

impl<'de> Deserialize<'de> for Outbound {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        value.deserialize_any(OutboundVisitor)
    }
}
