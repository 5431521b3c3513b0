//! `members.toml`: who belongs to a fleet, who may join it, and who has left.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use bytesize::ByteSize;
use foldhash::HashSet;
use serde::{Deserialize, Serialize};

use super::parse::read_toml;
use crate::{
    protocol::{Endpoint, Name, Port, PublicKey},
    text::{FileError, Source},
};

/// The lowest port of a member. Those below it are left for terminals and outside peers.
pub(super) const FIRST_MEMBER_PORT: u16 = 101;

pub(super) fn is_of_member(port: Port) -> bool {
    port.number() >= FIRST_MEMBER_PORT
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Members {
    pub(crate) version: FormatVersion,
    /// The number of the newest views.
    pub(crate) serial: u64,
    /// The keys that no node takes again.
    #[serde(default)]
    pub(crate) removed: BTreeSet<PublicKey>,
    #[serde(default)]
    pub(crate) members: BTreeMap<Name, Member>,
    /// By one-use key.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) invitations: BTreeMap<PublicKey, Invitation>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Member {
    pub(crate) key: PublicKey,
    /// The port that leads to it, at each of its neighbours.
    pub(crate) port: Port,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) groups: Vec<Name>,
    /// The relays that it dials, as it last told the owner.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) knows: Vec<Relay>,
    /// The digest of its newest view, if it is known to run that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) runs: Option<String>,
}

impl Member {
    /// One that has not been heard from.
    pub(crate) fn new(key: PublicKey, port: Port, groups: Vec<Name>) -> Self {
        Self { key, port, groups, knows: Vec::new(), runs: None }
    }
}

/// A `public` node, and an address at which it is or was.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Relay {
    pub(crate) name: Name,
    pub(crate) address: Endpoint,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Invitation {
    pub(crate) name: Name,
    pub(crate) port: Port,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) groups: Vec<Name>,
    /// In seconds since 1970, by the owner's clock.
    pub(crate) expires: u64,
    pub(crate) state: InvitationState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum InvitationState {
    Open,
    Withdrawn,
    UsedBy(PublicKey),
}

/// The key `version` of a fleet's files. It is 1, and a later one is refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "u32", try_from = "u32")]
pub(crate) struct FormatVersion;

impl From<FormatVersion> for u32 {
    fn from(_: FormatVersion) -> Self {
        1
    }
}

impl TryFrom<u32> for FormatVersion {
    type Error = String;

    fn try_from(version: u32) -> Result<Self, String> {
        if version == u32::from(Self) {
            return Ok(Self);
        }
        Err(format!("this is format {version}, and this outernet reads format 1; upgrade it"))
    }
}

impl Members {
    pub(crate) const FILE: &str = "members.toml";
    const LARGEST_FILE: ByteSize = ByteSize::mib(16);

    /// Those of the network file in `folder`. A fleet that has never run has none.
    pub(crate) fn load(folder: &Path) -> Result<Self, FileError> {
        let path = folder.join(Self::FILE);
        if matches!(path.try_exists(), Ok(false)) {
            return Ok(Self::default());
        }
        Self::open(&path)
    }

    pub(crate) fn open(path: &Path) -> Result<Self, FileError> {
        Self::from_source(&Source::open(path, Self::LARGEST_FILE)?)
    }

    /// A fleet that has just been founded.
    pub(crate) fn of_owner(name: Name, key: PublicKey) -> Self {
        let port = Port::new(FIRST_MEMBER_PORT).expect("it is a port");
        let owner = Member::new(key, port, Vec::new());
        Self { members: [(name, owner)].into(), ..Self::default() }
    }

    pub(crate) fn from_source(source: &Source) -> Result<Self, FileError> {
        let members: Self = read_toml(source)?;
        members.check().map_err(|cause| FileError::whole_file(source.name(), cause))?;
        Ok(members)
    }

    /// No two members may pass for each other.
    pub(crate) fn check(&self) -> Result<(), String> {
        let (mut keys, mut ports) = (HashSet::default(), HashSet::default());
        for (name, Member { key, port, .. }) in &self.members {
            if !keys.insert(key) || self.removed.contains(key) {
                return Err(format!("{name} has a key that is another member's, or was removed"));
            }
            if !ports.insert(port) || !is_of_member(*port) {
                return Err(format!(
                    "{name} has port {port}, which is another member's, or below {FIRST_MEMBER_PORT}"
                ));
            }
        }
        Ok(())
    }

    /// Those that no member has, and no invitation that is still open.
    pub(crate) fn free_ports(&self) -> impl Iterator<Item = Port> + use<> {
        let open = self.invitations.values().filter(|it| it.state == InvitationState::Open);
        let taken: HashSet<_> =
            self.members.values().map(|member| member.port).chain(open.map(|it| it.port)).collect();
        (FIRST_MEMBER_PORT..=Port::MAX).filter_map(Port::new).filter(move |it| !taken.contains(it))
    }
}
