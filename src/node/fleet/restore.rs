//! How an owner learns from a relay that it has no link to.
//!
//! A backup may be older than the key of each relay. The relays still know the owner's key, and
//! the owner knows its own signature. So it asks for their views as a guest.

use std::{io, sync::Arc, time::Duration};

use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    guest::STEP,
    on_disk,
    owner::Office,
    talk::{LARGE, hear, in_time, say},
    tasks::Tasks,
};
use crate::{
    engine::Backoff,
    fleet::Home,
    network::Relay,
    transport::{Stream, connect_to_node, within},
};

/// An owner that knows no relay's key signs after so long. Most likely its fleet is new.
const FOR_UNKNOWN_RELAYS: Duration = Duration::from_secs(2);

const LONGEST_PAUSE: Duration = Duration::from_secs(30);

impl Office {
    /// Keeps a task at each `public` node, until that has shown its view. Never ends.
    pub(super) async fn ask_relays(self: Arc<Self>) {
        let mut plans = self.plan.subscribe();
        let mut tasks = Tasks::new();
        _ = timeout(FOR_UNKNOWN_RELAYS, self.ask_unknown_relays()).await;
        self.ledger.send_modify(|ledger| {
            ledger.has_asked = true;
            ledger.check_merged(&self.plan());
        });
        loop {
            let plan = plans.borrow_and_update().clone();
            let relays = plan.applied.relays().filter(|relay| relay.name != plan.owner);
            tasks.follow(relays, |relay| self.clone().keep_asking(relay));
            _ = plans.changed().await;
        }
    }

    async fn ask_unknown_relays(self: &Arc<Self>) {
        let (plan, mut tries) = (self.plan(), JoinSet::new());
        for relay in plan.applied.relays().filter(|relay| plan.key_of(&relay.name).is_none()) {
            let office = self.clone();
            tries.spawn(async move { office.ask(&relay).await });
        }
        while tries.join_next().await.is_some() {}
    }

    async fn keep_asking(self: Arc<Self>, relay: Relay) {
        let mut pauses = Backoff::up_to(LONGEST_PAUSE);
        loop {
            sleep(pauses.pause(fastrand::f32())).await;
            let plan = self.plan();
            let is_left_to_courier = match self.ledger.borrow().entry(&plan, &relay.name) {
                Some(entry) if entry.has_shown => return,
                Some(entry) => entry.failure.is_none(),
                None => plan.key_of(&relay.name).is_some(),
            };
            if !is_left_to_courier && self.ask(&relay).await.is_ok() {
                return;
            }
        }
    }

    async fn ask(&self, Relay { name, address }: &Relay) -> io::Result<()> {
        let visit = async { self.own.visit(name, connect_to_node(address).await?).await };
        let mut stream = within(STEP, "no answer", visit).await?;
        self.merge(name, in_time(hear(&mut stream, LARGE)).await?).await
    }
}

/// The relay's part. The owner sees any failure, and tries again.
pub(super) async fn show_view(home: &Home, mut owner: Stream) {
    if let Ok(view) = on_disk(home, |home| home.view(&home.membership()?)).await {
        _ = in_time(say(&mut owner, &view.text())).await;
    }
}
