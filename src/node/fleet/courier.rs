//! The owner's talks with its members, and the tasks that bring each its view.

use std::{io, sync::Arc, time::Duration};

use foldhash::HashSet;
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    ledger::Standing,
    owner::{Change, Office},
    talk::{LARGE, Opening, Order, SMALL, State, call, hear, in_time, say},
};
use crate::{
    engine::Backoff,
    fleet::{Plan, View},
    protocol::{Name, PublicKey},
    transport::{Stream, describe_failure},
};

/// So many devices are called at a time. Relays never wait for them.
const AT_ONCE: usize = 64;

/// A member that comes back calls by itself, so these tries only make sure.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE_FOR_RELAY: Duration = Duration::from_secs(2);

/// A new key waits so long for the relays to hear of it. Otherwise its first dials would be refused.
const FOR_THE_RELAYS: Duration = Duration::from_secs(2);

impl Office {
    /// Until each relay that is up has the view of `plan`, but for one that is only `joining`.
    pub(super) async fn await_relays(&self, plan: &Plan, joining: Option<&Name>) {
        let mut ledgers = self.ledger.subscribe();
        let have_heard = ledgers.wait_for(|ledger| {
            let mut relays = plan.relays().filter(|relay| Some(*relay) != joining);
            relays.all(|relay| {
                let state = ledger.entry(plan, relay).and_then(|entry| entry.state.as_ref());
                state.is_some_and(|state| state.number >= plan.members.serial)
                    || ledger.standing(plan, relay) != Standing::Pending
            })
        });
        _ = timeout(FOR_THE_RELAYS, have_heard).await;
    }

    /// Keeps a task at each member that is behind. Never ends.
    pub(super) async fn deliver_views(self: Arc<Self>) {
        let (mut plans, mut ledgers) = (self.plan.subscribe(), self.ledger.subscribe());
        let (mut tasks, mut busy) = (JoinSet::new(), HashSet::default());
        let turns = Arc::new(Semaphore::new(AT_ONCE));
        loop {
            let plan = plans.borrow_and_update().clone();
            ledgers.mark_unchanged();
            for name in plan.others() {
                if !busy.contains(name) && self.needs_call(&plan, name) {
                    busy.insert(name.clone());
                    tasks.spawn(self.clone().deliver(name.clone(), turns.clone()));
                }
            }
            tokio::select! {
                _ = plans.changed() => {}
                _ = ledgers.changed() => {}
                Some(Ok(name)) = tasks.join_next() => { busy.remove(&name); }
            }
            // Each round looks at every member, so news is let gather.
            tokio::task::yield_now().await;
            while let Some(Ok(name)) = tasks.try_join_next() {
                busy.remove(&name);
            }
        }
    }

    fn needs_call(&self, plan: &Plan, name: &Name) -> bool {
        let ledger = self.ledger.borrow();
        let has_talked = ledger.entry(plan, name).is_some_and(|entry| entry.state.is_some());
        let is_known = has_talked && ledger.standing(plan, name) == Standing::Applied;
        !is_known && (ledger.has_merged || plan.is_relay(name))
    }

    async fn deliver(self: Arc<Self>, name: Name, turns: Arc<Semaphore>) -> Name {
        let is_relay = self.plan().is_relay(&name);
        let new_pauses =
            || Backoff::up_to(if is_relay { LONGEST_PAUSE_FOR_RELAY } else { LONGEST_PAUSE });
        let mut pauses = new_pauses();
        loop {
            let turn = if is_relay { None } else { turns.acquire().await.ok() };
            let (plan, retry) = (self.plan(), self.retry.notified());
            let Some(key) = plan.key_of(&name).filter(|_| self.needs_call(&plan, &name)) else {
                return name;
            };
            let called = match call(&self.node, &name, Opening::Owner).await {
                Ok((stream, _)) => self.talk(&name, stream).await,
                Err(error) => {
                    self.queue_view(&name).await;
                    Err(error)
                }
            };
            if let Err(error) = called {
                self.note(key, |entry| entry.failure = Some(describe_failure(&error)));
            }
            drop(turn);
            let (wanted, mut plans) = (plan.digest(&name), self.plan.subscribe());
            if !self.needs_call(&plan, &name) {
                continue;
            }
            // It is tried again, since what it lacked may have been mended.
            if matches!(self.ledger.borrow().standing(&plan, &name), Standing::Refused(_)) {
                pauses = Backoff::between(LONGEST_PAUSE, LONGEST_PAUSE);
            }
            tokio::select! {
                () = sleep(pauses.pause(fastrand::f32())) => continue,
                () = retry => {}
                _ = async { plans.wait_for(|new| new.digest(&name) != wanted).await.is_ok() } => {}
            }
            pauses = new_pauses();
        }
    }

    /// Hears how the member `name` is, and gives it its view if it lacks that.
    pub(super) async fn talk(&self, name: &Name, mut stream: Stream) -> io::Result<()> {
        let key = self.plan().key_of(name).ok_or_else(|| io::Error::other("it is no member"))?;
        in_time(async {
            let mut state: State = hear(&mut stream, SMALL).await?;
            if self.needs_its_view(name, &state) {
                say(&mut stream, &Order::Show).await?;
                self.merge(name, hear(&mut stream, LARGE).await?).await?;
                self.note(key, |entry| entry.has_shown = true);
            }
            // A view that a relay still carries must not come after this one with a higher number.
            let is_carried = self.has_queued_view(name).await;
            let plan = self.plan();
            let is_outdated = plan.digest(name) != state.digest.as_deref()
                || (is_carried && state.number < plan.members.serial);
            if is_outdated && plan.key_of(name) == Some(key) && self.ledger.borrow().has_merged {
                say(&mut stream, &Order::Take(plan.signed_view(name, &self.own.key))).await?;
                state = hear(&mut stream, SMALL).await?;
            }
            let claim = if is_carried { self.claim_view_queue(name).await } else { None };
            if is_carried && state.number >= plan.members.serial {
                self.drop_queued_view(name).await;
            }
            self.note_state(&plan, name, key, state);
            drop(claim);
            // Only a relay asks, and the answer takes a look at every member.
            let is_settled = plan.is_relay(name) && self.is_settled();
            let time = self.node.config().store.as_ref().map(|store| store.wall_time());
            say(&mut stream, &Order::Done { is_settled, time }).await
        })
        .await
    }

    /// Whether the view that a member runs may hold something that the owner has lost.
    fn needs_its_view(&self, name: &Name, state: &State) -> bool {
        let (plan, ledger) = (self.plan(), self.ledger.borrow());
        let has_shown = ledger.entry(&plan, name).is_some_and(|entry| entry.has_shown);
        let is_other =
            state.number == plan.members.serial && plan.digest(name) != state.digest.as_deref();
        (plan.is_relay(name) && !has_shown) || state.number > plan.members.serial || is_other
    }

    pub(super) async fn merge(&self, name: &Name, text: String) -> io::Result<()> {
        let view = View::open(text, self.own.key.public(), name).map_err(io::Error::other)?;
        let merged = self.change(|done| Change::Merge { name: name.clone(), view, done }).await?;
        merged.map_err(io::Error::other)
    }

    fn note_state(&self, plan: &Plan, name: &Name, key: PublicKey, state: State) {
        let mut was_off = false;
        self.note(key, |entry| {
            was_off = entry.failure.take().is_some();
            entry.runs.clone_from(&state.digest);
            entry.refusal.clone_from(&state.refusal);
            entry.state = Some(state);
        });
        // Those behind that relay may be within reach again.
        if was_off && plan.is_relay(name) {
            self.retry.notify_waiters();
        }
    }
}
