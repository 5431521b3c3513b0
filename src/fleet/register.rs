//! The changes to a fleet's members: inviting, joining, removing, and merging after a restore.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{home::Home, plan::Plan, token::Token, view::View};
use crate::{
    identity::SecretKey,
    network::{Invitation, InvitationState, MOST_NODES, Member, Members, Network},
    protocol::{Name, Port, PublicKey},
    text::{describe, some_of},
};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct InviteRequest {
    pub(crate) names: Vec<Name>,
    pub(crate) groups: Vec<Name>,
    pub(crate) lifetime: Duration,
    /// A member is invited again, and its key ends.
    pub(crate) replaces: bool,
}

/// What a good request to join comes to.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Enrolment {
    New(Name),
    /// That key has joined by that token before.
    Repeated(Name),
}

impl Members {
    /// Adds an invitation for each name, and gives their tokens. `now` is in seconds since 1970.
    pub(crate) fn invite(
        &mut self,
        request: &InviteRequest,
        plan: &Plan,
        home: &Home,
        now: u64,
    ) -> Result<Vec<Token>, String> {
        let open = self.invitations.values().filter(|it| it.state == InvitationState::Open);
        if self.members.len() + open.count() + request.names.len() > MOST_NODES {
            return Err(format!("a fleet may have at most {MOST_NODES} members and invitations"));
        }
        let (mut free_ports, mut tokens) = (self.free_ports(), Vec::<Token>::new());
        let mut new = Self::default();
        for name in &request.names {
            if tokens.iter().any(|token| token.name == *name) {
                return Err(format!("{name} is named twice"));
            }
            if self.members.contains_key(name) && !request.replaces && *name != plan.owner {
                return Err(format!(
                    "{name} is a member; --replace invites it again, and ends its key"
                ));
            }
            let (port, groups) = self.place_of(name).unzip();
            let groups = choose_groups(name, &request.groups, groups, plan)?;
            self.end(name, &plan.owner)?;
            let port = port.or_else(|| free_ports.next());
            let invitation = Invitation {
                name: name.clone(),
                port: port.ok_or("no port number is free")?,
                groups,
                expires: now.saturating_add(request.lifetime.as_secs()).min(i64::MAX as u64),
                state: InvitationState::Open,
            };
            let key = SecretKey::generate().map_err(|error| describe(&error))?;
            new.invitations.insert(key.public(), invitation);
            tokens.push(token(name, key, plan));
        }
        // Two groups may disagree, and that must show before anybody holds a token.
        Network::rehearse(plan.applied.source.clone(), home.path(), &new)
            .map_err(|error| error.to_string())?;
        self.invitations.append(&mut new.invitations);
        Ok(tokens)
    }

    /// The port and the groups that `name` has as a member, or by a token that is not used yet.
    fn place_of(&self, name: &Name) -> Option<(Port, Vec<Name>)> {
        let mut open = self.invitations.values().filter(|it| it.state == InvitationState::Open);
        match self.members.get(name) {
            Some(member) => Some((member.port, member.groups.clone())),
            None => open.find(|it| it.name == *name).map(|it| (it.port, it.groups.clone())),
        }
    }

    /// Ends the key of `name`, and withdraws its invitations. Tells whether it had either.
    pub(crate) fn end(&mut self, name: &Name, owner: &Name) -> Result<bool, String> {
        if name == owner {
            return Err(format!("{name} is the owner, and keeps its key"));
        }
        let key = self.members.remove(name).map(|member| member.key);
        self.removed.extend(key);
        let mut was_invited = false;
        for invitation in self.invitations.values_mut() {
            if invitation.name == *name && invitation.state == InvitationState::Open {
                invitation.state = InvitationState::Withdrawn;
                was_invited = true;
            }
        }
        Ok(key.is_some() || was_invited)
    }

    /// Makes `key` a member, for the holder of the one-use key `invited`. The error is for that holder.
    pub(crate) fn enrol(
        &mut self,
        invited: PublicKey,
        key: PublicKey,
        now: u64,
    ) -> Result<Enrolment, String> {
        let invitation =
            self.invitations.get_mut(&invited).ok_or("the owner does not know this token")?;
        let Invitation { name, port, groups, expires, state } = invitation;
        let is_member = self.members.get(name).is_some_and(|member| member.key == key);
        match *state {
            InvitationState::UsedBy(_) if is_member => {
                return Ok(Enrolment::Repeated(name.clone()));
            }
            InvitationState::UsedBy(user) if user == key => {
                return Err(format!("this token was used, and {name} has been removed since"));
            }
            InvitationState::UsedBy(_) => {
                return Err("this token has been used by another machine".into());
            }
            InvitationState::Withdrawn => return Err("this token has been withdrawn".into()),
            InvitationState::Open if now >= *expires => return Err("this token has expired".into()),
            InvitationState::Open => {}
        }
        let is_taken = |member: &Member| member.key == key || member.port == *port;
        if self.removed.contains(&key)
            || self.members.contains_key(name)
            || self.members.values().any(is_taken)
        {
            return Err("this token's name, its port or this machine's key is taken".into());
        }
        *state = InvitationState::UsedBy(key);
        let member = Member::new(key, *port, groups.clone());
        self.members.insert(name.clone(), member);
        Ok(Enrolment::New(name.clone()))
    }

    /// Drops the invitations that ended more than `remember` ago.
    pub(crate) fn forget_invitations(&mut self, now: u64, remember: Duration) {
        self.invitations.retain(|_, it| now < it.expires.saturating_add(remember.as_secs()));
    }

    /// Adds what a `view` that this owner once signed knows. A member leaves only by the removal of
    /// its key, and a token never opens again. So an old view takes nothing back.
    pub(crate) fn merge(&mut self, view: &View) {
        self.serial = self.serial.max(view.number);
        self.removed.extend(&view.removed);
        self.members.retain(|_, member| !self.removed.contains(&member.key));
        let Ok(content) = view.content() else { return };
        for (name, new) in content.members {
            let is_taken =
                || self.members.values().any(|old| old.key == new.key || old.port == new.port);
            if !self.members.contains_key(&name) && !self.removed.contains(&new.key) && !is_taken()
            {
                self.members.insert(name, new);
            }
        }
        for (key, new) in content.invitations {
            let own = self.invitations.entry(key).or_insert_with(|| new.clone());
            if own.state == InvitationState::Open {
                own.state = new.state;
            }
        }
    }
}

fn choose_groups(
    name: &Name,
    asked: &[Name],
    before: Option<Vec<Name>>,
    plan: &Plan,
) -> Result<Vec<Name>, String> {
    let known = &plan.applied.rehearsal.groups;
    if let Some(unknown) = asked.iter().find(|group| !known.contains_key(*group)) {
        return Err(format!(
            "there is no [groups.{unknown}]; add it to the file, and run `outernet apply`"
        ));
    }
    match before {
        _ if !asked.is_empty() => Ok(asked.into()),
        Some(groups) => Ok(groups),
        None if plan.applied.has_table(name) => Ok(Vec::new()),
        None if known.len() == 1 => Ok(known.keys().cloned().collect()),
        None if known.is_empty() => Err(format!(
            "the file has no [nodes.{name}] and no group; add one, and run `outernet apply`"
        )),
        None => Err(format!(
            "{name} needs --group, since the file has several: {}",
            some_of(known.keys())
        )),
    }
}

fn token(name: &Name, key: SecretKey, plan: &Plan) -> Token {
    let public = plan.applied.public_nodes().find(|(public, _)| *public == name);
    let mut relays: Vec<_> = plan.applied.relays().filter(|relay| relay.name != *name).collect();
    relays.sort_by_key(|relay| plan.key_of(&relay.name).is_none());
    relays.truncate(Token::MOST_RELAYS);
    Token {
        key,
        owner_key: plan.key_of(&plan.owner).expect("a plan has its owner"),
        name: name.clone(),
        owner: plan.owner.clone(),
        listen: public.map(|(_, public)| public.listens[0].clone()),
        relays,
    }
}
