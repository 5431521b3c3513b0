//! What the owner tells one member, signed and numbered.
//!
//! The signature and the head keep their form in every version, so that a node which cannot use a
//! view still learns which keys are removed. The content follows an empty line.

use std::collections::{BTreeMap, BTreeSet};

use bytesize::ByteSize;
use data_encoding::BASE32_DNSSEC;
use serde::{Deserialize, Serialize};

use super::home::{Home, Membership};
use crate::{
    identity::{SecretKey, is_signed_by},
    network::{FormatVersion, Invitation, Member, Members, Network, Offers, Own, Relay, Roster},
    protocol::{Name, PublicKey},
    text::{Source, printable},
};

/// The first line that is signed, so that no other signature of the owner can pass for a view.
const LABEL: &str = "outernet view\n";

/// A view whose signature is good.
#[derive(Clone, Debug)]
pub(crate) struct View {
    text: String,
    content_start: usize,
    pub(crate) number: u64,
    pub(crate) removed: BTreeSet<PublicKey>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Content {
    pub(super) version: FormatVersion,
    /// A network file with the member's own table, and an outline of each other node.
    pub(super) network: String,
    pub(super) members: BTreeMap<Name, Member>,
    pub(super) offers: Offers,
    /// Every `public` node, joined or not.
    pub(crate) relays: Vec<Relay>,
    /// Only for a relay.
    pub(super) invitations: BTreeMap<PublicKey, Invitation>,
    /// Only for a relay: how many keys are removed, so that each removal is news to it.
    pub(super) removals: usize,
}

impl View {
    pub(crate) const LARGEST: ByteSize = ByteSize::mib(16);

    pub(crate) fn sign(
        key: &SecretKey,
        number: u64,
        name: &Name,
        removed: &BTreeSet<PublicKey>,
        content: &str,
    ) -> String {
        let removed: String = removed.iter().map(|key| format!("removed {key}\n")).collect();
        let signed = format!("{LABEL}number {number}\nfor {name}\n{removed}\n{content}\n");
        format!("{}\n{signed}", BASE32_DNSSEC.encode(&key.sign(signed.as_bytes())))
    }

    /// Checks that the `owner` has signed `text` for the member `name`.
    pub(crate) fn open(text: String, owner: PublicKey, name: &Name) -> Result<Self, String> {
        let (signature, signed) = text.split_once('\n').unwrap_or_default();
        let signature = BASE32_DNSSEC.decode(signature.as_bytes()).unwrap_or_default();
        if !signed.starts_with(LABEL) || !is_signed_by(owner, signed.as_bytes(), &signature) {
            return Err("the view is damaged, or its signature is not the owner's".into());
        }
        let (head, content) = signed.split_once("\n\n").unwrap_or_default();
        let values = |key| head.lines().filter_map(move |line| line.strip_prefix(key));
        if values("for ").next() != Some(name.as_str()) {
            return Err(format!("the view is not for {name}"));
        }
        let number = values("number ").next().and_then(|number| number.parse().ok());
        Ok(Self {
            number: number.ok_or("the view has no number")?,
            removed: values("removed ").map(str::parse).collect::<Result<_, _>>()?,
            content_start: text.len() - content.len(),
            text,
        })
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    fn content_text(&self) -> &str {
        self.text[self.content_start..].trim_end()
    }

    /// Is the same for two views that differ only in their heads.
    pub(crate) fn digest(&self) -> String {
        digest(self.content_text())
    }

    pub(crate) fn content(&self) -> Result<Content, String> {
        serde_json::from_str(self.content_text()).map_err(too_old)
    }
}

pub(super) fn digest(content: &str) -> String {
    blake3::hash(content.as_bytes()).to_hex()[..32].into()
}

/// The owner has checked what it signs, so this version must be missing something.
fn too_old(cause: impl ToString) -> String {
    let cause = cause.to_string();
    let cause = printable(cause.lines().next().unwrap_or_default().as_bytes(), 100);
    format!("outernet {} is too old for its view; upgrade it ({cause})", env!("CARGO_PKG_VERSION"))
}

impl Content {
    /// The network that the member runs. It lacks each node whose key has ever been removed.
    pub(crate) fn network(&self, home: &Home, membership: &Membership) -> Result<Network, String> {
        let Membership { name, removed, former, .. } = membership;
        let mut members = Members {
            members: self.members.clone(),
            invitations: self.invitations.clone(),
            ..Members::default()
        };
        members.members.retain(|_, member| !removed.contains(&member.key));
        members.check()?;
        if !members.members.contains_key(name) {
            return Err(format!("the view has no {name}, or its key was removed"));
        }
        let own = Some(Own { name, former, offers: Some(&self.offers) });
        let source = Source::new("view", self.network.clone().into()).map_err(too_old)?;
        Network::of_fleet(source, home.path(), Roster { members: &members, own }).map_err(too_old)
    }

    /// The same, but `name` has its links and nothing else.
    pub(crate) fn with_links_only(mut self, name: &Name) -> Self {
        const OF_LINKS: [&str; 5] = ["public", "dials", "bind", "allow", "transit"];
        let mut file: toml::Table = self.network.parse().unwrap_or_default();
        let own = file.get_mut("nodes").and_then(|nodes| nodes.get_mut(name.as_str()));
        if let Some(own) = own.and_then(toml::Value::as_table_mut) {
            own.retain(|key, _| OF_LINKS.contains(&key));
            self.network = file.to_string();
        }
        self
    }

    pub(crate) fn key_of(&self, name: &Name) -> Option<PublicKey> {
        self.members.get(name).map(|member| member.key)
    }
}
