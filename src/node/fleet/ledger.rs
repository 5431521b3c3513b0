//! What the owner has heard from each member, in a talk or by a receipt.

use foldhash::HashMap;

use super::talk::{Refusal, State};
use crate::{
    fleet::Plan,
    network::Members,
    protocol::{Name, PublicKey},
};

#[derive(Default)]
pub(super) struct Ledger {
    /// By key, so that a name which is invited again starts afresh.
    pub(super) entries: HashMap<PublicKey, Entry>,
    /// The owner may sign. It cannot know that it was not restored from a backup, so it first
    /// merges what its relays know.
    pub(super) has_merged: bool,
    /// It has tried the relays whose keys it lacks.
    pub(super) has_asked: bool,
    /// A member has shown a later view than the home knew of, and no `apply` has followed.
    pub(super) was_restored: bool,
}

#[derive(Default)]
pub(super) struct Entry {
    /// As it has told in a talk, since the owner started and since a view was last queued for it.
    pub(super) state: Option<State>,
    /// The digest of the view that it is known to run.
    pub(super) runs: Option<String>,
    /// The digest of the view that it was given when it joined, which needs no envelope.
    pub(super) welcomed_with: Option<String>,
    pub(super) refusal: Option<Refusal>,
    /// Why the last try to reach it failed.
    pub(super) failure: Option<String>,
    /// Its view has been merged.
    pub(super) has_shown: bool,
}

/// How one member stands to the view that it should run.
#[derive(PartialEq, Eq)]
pub(super) enum Standing<'a> {
    Applied,
    Refused(&'a str),
    Off(&'a str),
    Pending,
}

impl Ledger {
    /// With what the owner knew when it stopped.
    pub(super) fn of(members: &Members) -> Self {
        let known = members.members.values().filter(|member| member.runs.is_some());
        let entries = known
            .map(|member| (member.key, Entry { runs: member.runs.clone(), ..Entry::default() }));
        Self { entries: entries.collect(), ..Self::default() }
    }

    pub(super) fn entry(&self, plan: &Plan, name: &Name) -> Option<&Entry> {
        self.entries.get(&plan.key_of(name)?)
    }

    pub(super) fn standing(&self, plan: &Plan, name: &Name) -> Standing<'_> {
        let Some(wanted) = plan.digest(name) else { return Standing::Applied };
        let Some(entry) = self.entry(plan, name) else { return Standing::Pending };
        match (&entry.failure, self.refusal(plan, name)) {
            _ if entry.runs.as_deref() == Some(wanted) => Standing::Applied,
            (Some(why), _) => Standing::Off(why),
            (None, Some(why)) => Standing::Refused(why),
            (None, None) => Standing::Pending,
        }
    }

    /// Why a member does not run its newest view, if it has said so.
    pub(super) fn refusal(&self, plan: &Plan, name: &Name) -> Option<&str> {
        let refusal = self.entry(plan, name)?.refusal.as_ref()?;
        (plan.digest(name) == Some(&refusal.digest)).then_some(&refusal.reason)
    }

    /// Forgets the failures so far, so that the next that show are new.
    pub(super) fn expect_news(&mut self) {
        for entry in self.entries.values_mut() {
            entry.failure = None;
            entry.refusal = None;
        }
    }

    /// A backup does not know what members run now.
    pub(super) fn note_restored(&mut self) {
        self.was_restored = true;
        for entry in self.entries.values_mut().filter(|entry| entry.state.is_none()) {
            entry.runs = None;
        }
    }

    /// Sets `has_merged` once one relay has shown its view, and each other one has or is off.
    pub(super) fn check_merged(&mut self, plan: &Plan) {
        let entries: Vec<_> = plan.relays().map(|relay| self.entry(plan, relay)).collect();
        let is_any_shown = entries.iter().flatten().any(|entry| entry.has_shown);
        let is_tried =
            |entry: &Option<&Entry>| entry.is_some_and(|it| it.has_shown || it.failure.is_some());
        let has_heard = entries.is_empty() || (is_any_shown && entries.iter().all(is_tried));
        self.has_merged |= self.has_asked && has_heard;
    }

    /// Whether every member runs its view, and dials no former address.
    pub(super) fn is_settled(&self, plan: &Plan) -> bool {
        plan.others().all(|name| {
            let state = self.entry(plan, name).and_then(|entry| entry.state.as_ref());
            state.is_some_and(|state| {
                state.digest.as_deref() == plan.digest(name) && !state.has_former_dials
            })
        })
    }
}
