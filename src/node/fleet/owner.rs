//! The owner's part: one task makes each change to the fleet, and records it before anybody hears.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{Notify, mpsc, oneshot, watch},
    task::JoinSet,
    time::{MissedTickBehavior, interval},
};

use super::{
    Launch,
    commands::{Command, Denial, Done, Request},
    former::{Proof, has_link, still_needed},
    guest::Party,
    ledger::{Entry, Ledger, Standing},
    listen, on_disk, receive_visitors,
    talk::Welcome,
};
use crate::{
    fleet::{
        Applied, Enrolment, Home, Membership, Plan, View, check_stranding, describe_changes,
        relays_dialled,
    },
    identity::unix_now,
    network::{Former, InvitationState, Members, Network},
    node::{Daemon, Node, StartError},
    protocol::{Name, PublicKey, Report},
    text::FileError,
};

/// How often the owner records what members dial, and looks at its own former links.
const TICK: Duration = Duration::from_secs(1);

const RESTORED: &str = "this home is from a backup, so the fleet gets the backup's settings; \
    bring network.toml up to date, and run `outernet apply`";

/// What the owner's tasks share.
pub(super) struct Office {
    pub(super) node: Arc<Node>,
    pub(super) own: Party,
    pub(super) plan: watch::Sender<Arc<Plan>>,
    pub(super) ledger: watch::Sender<Ledger>,
    /// Ends the pauses between tries to reach members.
    pub(super) retry: Notify,
    has_former_dials: AtomicBool,
    changes: mpsc::Sender<Change>,
}

pub(super) enum Change {
    Command { request: Request, done: oneshot::Sender<Result<Done, Denial>> },
    Enrol { invited: PublicKey, key: PublicKey, done: oneshot::Sender<Result<Name, Welcome>> },
    Merge { name: Name, view: View, done: oneshot::Sender<Result<(), String>> },
}

impl Office {
    pub(super) fn plan(&self) -> Arc<Plan> {
        self.plan.borrow().clone()
    }

    pub(super) async fn change<T>(
        &self,
        change: impl FnOnce(oneshot::Sender<T>) -> Change,
    ) -> io::Result<T> {
        let (done, outcome) = oneshot::channel();
        _ = self.changes.send(change(done)).await;
        outcome.await.map_err(|_| io::Error::other("the owner is stopping"))
    }

    /// Writes in the ledger what has been heard of the member with `key`.
    pub(super) fn note(&self, key: PublicKey, write: impl FnOnce(&mut Entry)) {
        let plan = self.plan();
        self.ledger.send_modify(|ledger| {
            write(ledger.entries.entry(key).or_default());
            ledger.check_merged(&plan);
        });
    }

    pub(super) fn is_settled(&self) -> bool {
        let plan = self.plan();
        !self.has_former_dials.load(Relaxed) && self.ledger.borrow().is_settled(&plan)
    }

    fn annotate(&self, report: &mut Report) {
        let plan = self.plan();
        let ledger = self.ledger.borrow();
        for name in plan.others() {
            let why = match ledger.refusal(&plan, name) {
                _ if ledger.standing(&plan, name) == Standing::Applied => continue,
                Some(why) => format!("it keeps its last view: {why}"),
                None => "it is not known to run its newest view".into(),
            };
            report.behind.insert(name.clone(), why);
        }
        let invitations = plan.members.invitations.values();
        let open =
            invitations.filter(|it| it.state == InvitationState::Open && unix_now() < it.expires);
        report.invited = open.map(|invitation| invitation.name.clone()).collect();
        report.invited.sort();
        if !ledger.has_merged {
            report.warnings.push(self.why_not_signing());
        }
        if ledger.was_restored {
            report.warnings.push(RESTORED.into());
        }
    }

    pub(super) fn why_not_signing(&self) -> String {
        format!(
            "{} signs nothing until a relay has told it what has changed since it last ran",
            self.own.name
        )
    }
}

pub(super) struct Owner {
    home: Home,
    membership: Membership,
    /// As the disk has them. The plan's own copy may lag in what members dial and run.
    members: Members,
    office: Arc<Office>,
    changes: mpsc::Receiver<Change>,
    _tasks: JoinSet<()>,
}

impl Owner {
    pub(super) async fn start(
        home: Home,
        membership: Membership,
        launch: Launch,
    ) -> Result<(Daemon, Self), StartError> {
        let (own, key) = (membership.clone(), launch.key.public());
        let (plan, is_first_run) = on_disk(&home, move |home| {
            let (members, last) = (home.members()?, home.applied()?);
            if members.members.get(&own.name).map(|owner| owner.key) != Some(key)
                || own.owner != key
            {
                return Err(FileError::whole_file(
                    &home.shown(),
                    "has the key of another fleet than its members.toml",
                ));
            }
            let is_first_run = last.is_none();
            let applied = Applied::check(last.map_or_else(|| home.edited(), Ok)?, home)?;
            Ok((
                Plan::new(applied.into(), members, home, (&own.name, &own.former), None)?,
                is_first_run,
            ))
        })
        .await?;
        let control = listen(&home.control(), home.file_mode())?;
        let own = Party { name: launch.name.clone(), key: launch.key.clone() };
        let daemon = launch.start(plan.network.clone()).await?;
        if is_first_run {
            let applied = plan.applied.clone();
            on_disk(&home, move |home| home.save_applied(&applied.source)).await?;
        }

        let members = plan.members.clone();
        let (sender, changes) = mpsc::channel(16);
        let office = Arc::new(Office {
            node: daemon.first_node(),
            own,
            plan: watch::Sender::new(plan.into()),
            ledger: watch::Sender::new(Ledger::of(&members)),
            retry: Notify::new(),
            has_former_dials: (!membership.former.dials.is_empty()).into(),
            changes: sender,
        });
        let (reporter, host) = (Arc::downgrade(&office), office.clone());
        let annotate = move |report: &mut Report| {
            if let Some(office) = reporter.upgrade() {
                office.annotate(report);
            }
        };
        let mut tasks = JoinSet::new();
        tasks.spawn(receive_visitors(&office.node, annotate, move |visitor| {
            host.clone().receive(visitor)
        }));
        tasks.spawn(office.clone().ask_relays());
        tasks.spawn(office.clone().deliver_views());
        tasks.spawn(office.clone().dial_invited_relays());
        tasks.spawn(office.clone().take_commands(control));
        Ok((daemon, Self { home, membership, members, office, changes, _tasks: tasks }))
    }

    /// Never ends.
    pub(super) async fn run(mut self, daemon: &mut Daemon) {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // Each looks at the former links of one moment.
        let mut probes = JoinSet::new();
        loop {
            tokio::select! {
                Some(change) = self.changes.recv() => self.make(daemon, change).await,
                _ = ticks.tick() => {
                    self.record_what_members_know().await;
                    if probes.is_empty() && self.membership.former != Former::default() {
                        probes.spawn(probe(self.office.clone(), self.membership.former.clone()));
                    }
                }
                Some(Ok((plan, needed))) = probes.join_next() => {
                    let is_current = Arc::ptr_eq(&plan, &self.office.plan());
                    if is_current && needed != self.membership.former {
                        _ = self.drop_former(daemon, needed).await;
                    }
                }
            }
        }
    }

    async fn make(&mut self, daemon: &mut Daemon, change: Change) {
        // One that has stopped waiting asks again.
        match change {
            Change::Command { request, done } => _ = done.send(self.obey(daemon, request).await),
            Change::Enrol { invited, key, done } => {
                _ = done.send(self.enrol(daemon, invited, key).await)
            }
            Change::Merge { name, view, done } => {
                _ = done.send(
                    self.merge(daemon, &name, &view).await.map_err(|denial| denial.to_string()),
                );
            }
        }
    }

    async fn obey(&mut self, daemon: &mut Daemon, request: Request) -> Result<Done, Denial> {
        self.record_what_members_know().await;
        let (old, mut members) = (self.office.plan(), self.members.clone());
        let (mut applied, mut done) = (old.applied.clone(), Done::after(old.clone()));
        match &request.command {
            Command::Invite(invite) => {
                done.tokens = members
                    .invite(invite, &old, &self.home, unix_now())
                    .map_err(Denial::BadInput)?;
            }
            Command::Remove(name) => {
                if !members.end(name, &old.owner).map_err(Denial::BadInput)? {
                    return Err(Denial::Refused(format!(
                        "{name} is no member, and is not invited"
                    )));
                }
            }
            Command::Apply { .. } => {
                let all = members.clone();
                let check = move |home: &Home| {
                    let source = home.edited()?;
                    Network::rehearse(source.clone(), home.path(), &all)?;
                    Applied::check(source, home)
                };
                applied = on_disk(&self.home, check).await?.into();
            }
        }
        let (new, former) = self.draft(applied, members).await?;
        if matches!(request.command, Command::Apply { .. }) {
            done.changes = describe_changes(&old, &new);
        }
        // A member whose relay is invited again asks the owner for its new key.
        if !request.is_forced && !matches!(request.command, Command::Invite(_)) {
            check_stranding(&old, &new, &self.members).map_err(Denial::Refused)?;
        }
        if !request.command.is_dry_run() {
            self.commit(daemon, new, former).await?;
            self.office.ledger.send_modify(|ledger| {
                ledger.has_merged = true;
                ledger.was_restored &= !matches!(request.command, Command::Apply { .. });
            });
        }
        Ok(done)
    }

    async fn enrol(
        &mut self,
        daemon: &mut Daemon,
        invited: PublicKey,
        key: PublicKey,
    ) -> Result<Name, Welcome> {
        let (plan, mut members) = (self.office.plan(), self.members.clone());
        let has_merged = self.office.ledger.borrow().has_merged;
        match members.enrol(invited, key, unix_now()) {
            // It may be the very relay that the owner waits to hear from.
            Ok(Enrolment::Repeated(name)) if has_merged || plan.is_relay(&name) => Ok(name),
            _ if !has_merged => Err(Welcome::Later(self.office.why_not_signing())),
            Ok(Enrolment::New(name) | Enrolment::Repeated(name)) => {
                let later = |denial: Denial| {
                    Welcome::Later(format!("{} cannot take it: {denial}", plan.owner))
                };
                let (mut new, former) =
                    self.draft(plan.applied.clone(), members).await.map_err(later)?;
                let knows = relays_dialled(&new.network, &name);
                new.members.members.entry(name.clone()).and_modify(|member| member.knows = knows);
                self.office
                    .note(key, |entry| entry.welcomed_with = new.digest(&name).map(Into::into));
                self.commit(daemon, new, former).await.map_err(later)?;
                tracing::info!(node = %plan.owner, "{name} has joined");
                Ok(name)
            }
            Err(why) => Err(Welcome::Refused(why)),
        }
    }

    async fn merge(&mut self, daemon: &mut Daemon, name: &Name, view: &View) -> Result<(), Denial> {
        let (plan, mut members) = (self.office.plan(), self.members.clone());
        if view.number > members.serial && !self.office.ledger.borrow().was_restored {
            tracing::warn!(node = %plan.owner, "{RESTORED}");
            self.office.ledger.send_modify(Ledger::note_restored);
        }
        members.merge(view);
        let remember = plan.network.limits.remember;
        members.forget_invitations(unix_now(), remember);
        // A member takes only a higher number than it has.
        let needs_number =
            view.number == members.serial && plan.digest(name) != Some(&view.digest());
        if members != self.members || needs_number {
            let (new, former) = self.draft(plan.applied.clone(), members).await?;
            self.commit(daemon, new, former).await?;
        }
        Ok(())
    }

    /// The next plan, and the former links that the owner has under it.
    async fn draft(
        &self,
        applied: Arc<Applied>,
        mut members: Members,
    ) -> Result<(Plan, Former), Denial> {
        let (old, Membership { name, former, .. }) = (self.office.plan(), self.membership.clone());
        members.serial += 1;
        members.forget_invitations(unix_now(), old.network.limits.remember);
        let draft = on_disk(&self.home, move |home| {
            let new = Plan::new(applied, members, home, (&name, &former), Some(&old))?;
            let kept = former.after(&old.network, &new.network, &name);
            if kept == former {
                return Ok((new, former));
            }
            let with_kept = Plan::new(
                new.applied.clone(),
                new.members.clone(),
                home,
                (&name, &kept),
                Some(&new),
            );
            Ok((with_kept?, kept))
        });
        Ok(draft.await?)
    }

    async fn drop_former(&mut self, daemon: &mut Daemon, needed: Former) -> Result<(), Denial> {
        let (old, members, kept) = (self.office.plan(), self.members.clone(), needed.clone());
        let draft = move |home: &Home| {
            Plan::new(old.applied.clone(), members, home, (&old.owner, &kept), Some(&old))
        };
        let new = on_disk(&self.home, draft).await?;
        self.commit(daemon, new, needed).await
    }

    /// Runs `new`, saves it, and only then lets the courier see it. After a failure, nothing has changed.
    async fn commit(
        &mut self,
        daemon: &mut Daemon,
        new: Plan,
        former: Former,
    ) -> Result<(), Denial> {
        let (old, new) = (self.office.plan(), Arc::new(new));
        let cannot_run = |error| Denial::Refused(format!("{} cannot run this: {error}", old.owner));
        daemon.reload(new.network.clone()).await.map_err(cannot_run)?;
        let membership = Membership { former, ..self.membership.clone() };
        let changed = (membership != self.membership).then(|| membership.clone());
        let (plan, is_new_file) = (new.clone(), !Arc::ptr_eq(&new.applied, &old.applied));
        let saved = on_disk(&self.home, move |home| {
            // In this order, a crash leaves only a spare link or a number that no view has.
            changed.iter().try_for_each(|membership| home.save_membership(membership))?;
            home.save_members(&plan.members)?;
            if is_new_file { home.save_applied(&plan.applied.source) } else { Ok(()) }
        });
        if let Err(error) = saved.await {
            _ = daemon.reload(old.network.clone()).await;
            return Err(Denial::Refused(error.to_string()));
        }
        self.office.has_former_dials.store(!membership.former.dials.is_empty(), Relaxed);
        self.membership = membership;
        self.members = new.members.clone();
        self.office.plan.send_replace(new);
        Ok(())
    }

    /// `apply` and `status` must know that for a member that is off, even after a restart.
    async fn record_what_members_know(&mut self) {
        let (plan, mut has_news) = (self.office.plan(), false);
        for (name, member) in &mut self.members.members {
            let ledger = self.office.ledger.borrow();
            let runs =
                plan.digest(name).filter(|_| ledger.standing(&plan, name) == Standing::Applied);
            if runs != member.runs.as_deref() {
                member.runs = runs.map(Into::into);
                has_news = true;
            }
            let state = ledger.entries.get(&member.key).and_then(|entry| entry.state.as_ref());
            if let Some(state) = state.filter(|state| state.knows != member.knows) {
                let knows = plan.applied.credible(&state.knows, &member.knows);
                has_news |= knows != member.knows;
                member.knows = knows;
            }
        }
        if has_news {
            let members = self.members.clone();
            if let Err(error) = on_disk(&self.home, move |home| home.save_members(&members)).await {
                tracing::error!(node = %self.membership.name, "{error}");
            }
        }
    }
}

/// Those of the `former` links that the owner still needs, under the plan that it gives too.
async fn probe(office: Arc<Office>, former: Former) -> (Arc<Plan>, Former) {
    let plan = office.plan();
    // A member that is behind may be within reach only of a former link.
    let is_settled = office.ledger.borrow().is_settled(&plan);
    let has_new_link = is_settled && has_link(&office.node, false);
    let proof = Proof { has_new_link, is_settled: is_settled && former.dials.is_empty() };
    let needed = still_needed(&office.node, &former, proof).await;
    (plan, needed)
}
