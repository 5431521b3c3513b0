//! One item of a node's `allow` list.

use std::{net::IpAddr, str::FromStr};

use ipnet::{IpNet, Ipv4Net};

use crate::text::quoted;

/// An address, or a range of them. IPv4 is in its own form, as a caller's address will be.
#[derive(Clone, PartialEq)]
pub(super) struct Allowed(pub(super) IpNet);

impl Allowed {
    /// A warning for a range that is written like one address in it.
    pub(super) fn host_bits(&self) -> Option<String> {
        let (Self(written), range) = (self, self.0.trunc());
        (*written != range).then(|| {
            format!(
                "{written} in `allow` admits all of {range}; write that, or {} for one address",
                written.addr()
            )
        })
    }
}

impl FromStr for Allowed {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let range = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
        let range = range.ok_or_else(|| {
            format!(
                "{} is no IP address, and no range such as 10.0.0.0/8 or fd00::/8",
                quoted(text)
            )
        })?;
        Ok(Self(unmapped(range).map_or(range, IpNet::V4)))
    }
}

/// `::ffff:10.0.0.0/104` is `10.0.0.0/8`. A range that reaches beyond `::ffff:0:0/96` stays IPv6.
fn unmapped(range: IpNet) -> Option<Ipv4Net> {
    let IpNet::V6(range) = range else { return None };
    Ipv4Net::new(range.addr().to_ipv4_mapped()?, range.prefix_len().checked_sub(96)?).ok()
}
