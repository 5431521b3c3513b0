//! One version of the whole fleet, as its owner knows it, and the view of each member.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use foldhash::HashMap;
use toml::{Table, Value};

use super::{
    home::Home,
    view::{Content, View, digest},
};
use crate::{
    identity::SecretKey,
    network::{
        FormatVersion, Former, Member, Members, Network, Offers, Own, Public, Relay, Roster,
    },
    protocol::{Name, PublicKey},
    text::{FileError, Source},
};

/// The keys of a table that other nodes need, to find their way to its node.
const OUTLINE: [&str; 9] =
    ["public", "dials", "transit", "subnet", "routes", "terminals", "ports", "address", "bind"];

/// A network file that has passed its checks.
pub(crate) struct Applied {
    pub(crate) source: Source,
    pub(super) file: Table,
    /// The fleet with no member but those that the file provides for.
    pub(super) rehearsal: Network,
}

impl Applied {
    pub(crate) fn check(source: Source, home: &Home) -> Result<Self, FileError> {
        let rehearsal = Network::rehearse(source.clone(), home.path(), &Members::default())?;
        let file = toml::from_slice(source.bytes());
        let file = file.map_err(|error| FileError::whole_file(source.name(), error.message()))?;
        Ok(Self { source, file, rehearsal })
    }

    pub(crate) fn owner(&self) -> &Name {
        &self.rehearsal.fleet.as_ref().expect("only a fleet's file passes a rehearsal").owner
    }

    /// Each `public` node, joined or not.
    pub(crate) fn public_nodes(&self) -> impl Iterator<Item = (&Name, &Public)> {
        self.rehearsal.nodes.iter().filter_map(|node| Some((&node.name, node.public.as_ref()?)))
    }

    pub(crate) fn relays(&self) -> impl Iterator<Item = Relay> {
        let relay = |(name, public): (&Name, &Public)| Relay {
            name: name.clone(),
            address: public.address.clone(),
        };
        self.public_nodes().map(relay)
    }

    /// Those of the relays that a member has `claimed` to dial which are in the file, or which it
    /// was `known` to dial. So it cannot fill the owner's disk with its own words.
    pub(crate) fn credible(&self, claimed: &[Relay], known: &[Relay]) -> Vec<Relay> {
        let mut credible = Vec::new();
        for relay in claimed {
            let is_real = known.contains(relay) || self.relays().any(|it| it == *relay);
            if is_real && !credible.contains(relay) {
                credible.push(relay.clone());
            }
        }
        credible
    }

    pub(super) fn has_table(&self, name: &Name) -> bool {
        self.file.get("nodes").and_then(|nodes| nodes.get(name.as_str())).is_some()
    }
}

pub(crate) struct Plan {
    pub(crate) applied: Arc<Applied>,
    pub(crate) members: Members,
    /// As the owner runs it.
    pub(crate) network: Arc<Network>,
    pub(crate) owner: Name,
    /// By member: what it may use at others.
    offers: HashMap<Name, Offers>,
    /// Of the view of each member but the owner.
    digests: HashMap<Name, String>,
    /// The contents of the relays' views, which are large, and are sent after every change.
    for_relays: HashMap<Name, String>,
}

impl Plan {
    /// The plan `before` saves working out the views that cannot have changed.
    pub(crate) fn new(
        applied: Arc<Applied>,
        members: Members,
        home: &Home,
        (owner, former): (&Name, &Former),
        before: Option<&Self>,
    ) -> Result<Self, FileError> {
        if applied.owner() != owner {
            let why = format_args!("`owner` must stay {owner}, whose key this home has");
            return Err(FileError::whole_file(applied.source.name(), why));
        }
        let own = Some(Own { name: owner, former, offers: None });
        let roster = Roster { members: &members, own };
        let network = Network::of_fleet(applied.source.clone(), home.path(), roster)?;
        let offers = offers(&network);
        let (network, owner) = (Arc::new(network), owner.clone());
        let (digests, for_relays) = Default::default();
        let mut plan = Self { applied, members, network, owner, offers, digests, for_relays };
        let relays = plan.others().filter(|name| plan.is_relay(name));
        plan.for_relays = relays.map(|name| (name.clone(), plan.new_content(name))).collect();
        let stale = before.and_then(|before| plan.touched_since(before));
        let digest_of = |name: &Name| {
            let is_fresh = stale.as_ref().is_some_and(|stale| !stale.contains(name));
            let known = before.filter(|_| is_fresh).and_then(|before| before.digests.get(name));
            known.cloned().unwrap_or_else(|| digest(&plan.content(name)))
        };
        plan.digests = plan.others().map(|name| (name.clone(), digest_of(name))).collect();
        Ok(plan)
    }

    /// The members whose views may differ from those `before`. `None` stands for all.
    fn touched_since(&self, before: &Self) -> Option<BTreeSet<Name>> {
        if !Arc::ptr_eq(&self.applied, &before.applied) {
            return None;
        }
        let mut touched: BTreeSet<_> = self.applied.relays().map(|relay| relay.name).collect();
        for (one, other) in [(self, before), (before, self)] {
            for (name, member) in &one.members.members {
                if other.key_of(name) == Some(member.key) {
                    continue;
                }
                if one.is_relay(name) {
                    return None;
                }
                touched.extend(one.acquaintances(name).into_iter().cloned());
            }
        }
        Some(touched)
    }

    pub(crate) fn key_of(&self, name: &Name) -> Option<PublicKey> {
        self.members.members.get(name).map(|member| member.key)
    }

    pub(crate) fn is_relay(&self, name: &Name) -> bool {
        self.applied.public_nodes().any(|(public, _)| public == name)
    }

    /// The relays that have joined, but for the owner.
    pub(crate) fn relays(&self) -> impl Iterator<Item = &Name> {
        self.applied
            .public_nodes()
            .map(|(name, _)| name)
            .filter(|name| self.digests.contains_key(*name))
    }

    /// That of the view which `name` should run.
    pub(crate) fn digest(&self, name: &Name) -> Option<&str> {
        self.digests.get(name).map(String::as_str)
    }

    /// Every member but the owner, by name.
    pub(crate) fn others(&self) -> impl Iterator<Item = &Name> {
        self.members.members.keys().filter(|name| **name != self.owner)
    }

    pub(crate) fn signed_view(&self, name: &Name, key: &SecretKey) -> String {
        View::sign(key, self.members.serial, name, &self.members.removed, &self.content(name))
    }

    /// The members in the view of `name`.
    fn acquaintances<'a>(&'a self, name: &'a Name) -> BTreeSet<&'a Name> {
        let members = &self.members.members;
        if self.is_relay(name) {
            return members.keys().collect();
        }
        let relays = self.applied.public_nodes().map(|(name, _)| name);
        let callees = self.offers.get(name).into_iter().flat_map(Offers::keys);
        let own = self.network.node(name.as_str()).into_iter();
        let lists =
            own.flat_map(|node| node.applications()).filter_map(|(_, app)| app.from.as_deref());
        let callers = lists.flat_map(|from| &from.origins).map(|origin| &origin.node);
        let all = relays.chain(callees).chain(callers).chain([name, &self.owner]);
        all.filter(|name| members.contains_key(*name)).collect()
    }

    fn content(&self, name: &Name) -> Cow<'_, str> {
        self.for_relays.get(name).map_or_else(|| self.new_content(name).into(), Cow::from)
    }

    fn new_content(&self, name: &Name) -> String {
        let (known, is_relay) = (self.acquaintances(name), self.is_relay(name));
        let member = |name: &&Name| {
            let Member { key, port, .. } = self.members.members[*name];
            let groups = self.network.groups_of(name).cloned().collect();
            ((*name).clone(), Member::new(key, port, groups))
        };
        let content = Content {
            version: FormatVersion,
            network: self.file_for(name, &known),
            members: known.iter().map(member).collect(),
            offers: self.offers.get(name).cloned().unwrap_or_default(),
            relays: self.applied.relays().collect(),
            invitations: if is_relay { self.members.invitations.clone() } else { BTreeMap::new() },
            removals: if is_relay { self.members.removed.len() } else { 0 },
        };
        serde_json::to_string(&content).expect("each key of a map is text")
    }

    /// The network file of the member `own`, which knows the `others`.
    fn file_for(&self, own: &Name, others: &BTreeSet<&Name>) -> String {
        let mut text = String::new();
        for (key, value) in self.settings_for(own) {
            text += &format!("{key} = {value}\n");
        }
        text += "[nodes]\n";
        // `dials` may name a relay that has yet to join.
        let relays = self.applied.public_nodes().map(|(name, _)| name);
        let mut outlines = HashMap::default();
        for name in others.iter().copied().chain(relays.filter(|name| !others.contains(name))) {
            let table = if name == own {
                &Value::from(self.table_of(own)).to_string()
            } else if self.applied.has_table(name) {
                &self.outline_of(name)
            } else {
                let groups: Vec<_> = self.network.groups_of(name).collect();
                outlines.entry(groups).or_insert_with(|| self.outline_of(name))
            };
            text += &format!("{name} = {table}\n");
        }
        text
    }

    /// The keys of the file that are no node's. Of the faults, `name` gets its own.
    pub(super) fn settings_for(&self, name: &Name) -> Table {
        let shared = self
            .applied
            .file
            .iter()
            .filter(|(key, _)| !["nodes", "groups"].contains(&key.as_str()));
        let mut settings: Table = shared.map(|(key, value)| (key.clone(), value.clone())).collect();
        if let Some(Value::Array(mut faults)) = settings.remove("faults") {
            let start = format!("{name}:");
            faults.retain(|fault| {
                fault.get("link").and_then(Value::as_str).is_some_and(|end| end.starts_with(&start))
            });
            if !faults.is_empty() {
                settings.insert("faults".into(), faults.into());
            }
        }
        settings
    }

    /// All that the file sets for `name`.
    pub(super) fn table_of(&self, name: &Name) -> Table {
        // One that has yet to join is in no group of the network that runs.
        let is_member = self.members.members.contains_key(name);
        let network = if is_member { &self.network } else { &self.applied.rehearsal };
        let mut table = network.table_of(&self.applied.file, name);
        table.remove("groups");
        table
    }

    fn outline_of(&self, name: &Name) -> String {
        let mut table = self.table_of(name);
        table.retain(|key, _| OUTLINE.contains(&key));
        Value::from(table).to_string()
    }
}

fn offers(network: &Network) -> HashMap<Name, Offers> {
    let mut offers = HashMap::<Name, Offers>::default();
    for node in &network.nodes {
        for (name, app) in node.applications() {
            let name = name.map_or("", Name::as_str);
            for caller in app.from.iter().flat_map(|from| &from.origins) {
                let apps = offers.entry(caller.node.clone()).or_default().entry(node.name.clone());
                apps.or_default().push(name.into());
            }
        }
    }
    offers
}
