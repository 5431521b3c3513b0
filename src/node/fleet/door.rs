//! The owner's side of joining, and of the calls that members make.

use std::{io, sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{
    guest::{STEP, admit},
    owner::{Change, Office},
    talk::{Opening, SMALL, Welcome, hear, in_time, say},
    tasks::Tasks,
};
use crate::{
    engine::{Backoff, LinkState},
    identity::KnownKeys,
    network::InvitationState,
    node::reception::Visitor,
    protocol::{Endpoint, Name, Port, PublicKey},
    telemetry::Topic,
    transport::{KeyHolder, Stream, connect_to_node, describe_failure, within},
};

impl Office {
    /// Whoever is at the other end sees any failure, and tries again.
    pub(super) async fn receive(self: Arc<Self>, visitor: Visitor) {
        _ = in_time(async {
            match visitor {
                Visitor::Guest(_, mut stream) => {
                    admit(&mut stream).await?;
                    self.receive_guest(stream).await
                }
                Visitor::Member(name, mut stream) => match hear(&mut stream, SMALL).await? {
                    Opening::Member => self.talk(&name, stream).await,
                    Opening::Guest if self.plan().is_relay(&name) => {
                        self.receive_guest(stream).await
                    }
                    _ => Ok(()),
                },
                Visitor::ViewReceipt(name, findings, _claim) => {
                    for finding in findings {
                        self.note_view_receipt(&name, finding);
                    }
                    Ok(())
                }
                Visitor::View(..) => Ok(()),
            }
        })
        .await;
    }

    async fn receive_guest(&self, stream: Stream) -> io::Result<()> {
        self.serve_guest(self.own.accept(KnownKeys::Any, stream).await?).await
    }

    async fn serve_guest(&self, guest: KeyHolder) -> io::Result<()> {
        let KeyHolder { mut stream, key, .. } = guest;
        match hear(&mut stream, SMALL).await? {
            Opening::Join(new) => {
                let welcome = self.welcome(key, new).await?;
                say(&mut stream, &welcome).await
            }
            Opening::Member => {
                let plan = self.plan();
                let Some(name) = plan.others().find(|name| plan.key_of(name) == Some(key)) else {
                    return Ok(());
                };
                self.talk(name, stream).await
            }
            Opening::Owner | Opening::Guest => Ok(()),
        }
    }

    async fn welcome(&self, invited: PublicKey, key: PublicKey) -> io::Result<Welcome> {
        let name = match self.change(|done| Change::Enrol { invited, key, done }).await? {
            Ok(name) => name,
            Err(refusal) => return Ok(refusal),
        };
        let plan = self.plan();
        self.await_relays(&plan, Some(&name)).await;
        if plan.key_of(&name) != Some(key) {
            return Ok(Welcome::Refused(format!("{name} has been removed")));
        }
        Ok(Welcome::View(plan.signed_view(&name, &self.own.key)))
    }

    /// Keeps a task at each `public` node that holds a token. Never ends.
    pub(super) async fn dial_invited_relays(self: Arc<Self>) {
        let mut plans = self.plan.subscribe();
        let mut tasks = Tasks::new();
        loop {
            let plan = plans.borrow_and_update().clone();
            let jobs = plan.applied.public_nodes().filter_map(|(name, public)| {
                let invitations = plan.members.invitations.iter();
                let keys: Vec<_> =
                    invitations.filter(|(_, it)| it.name == *name).map(|(key, _)| *key).collect();
                (!keys.is_empty()).then(|| (name.clone(), public.address.clone(), keys))
            });
            tasks.follow(jobs, |job| self.clone().dial_invited(job));
            _ = plans.changed().await;
        }
    }

    /// A token that has ended is dialled too, so that its holder learns why, or can ask again.
    async fn dial_invited(
        self: Arc<Self>,
        (name, address, keys): (Name, Endpoint, Vec<PublicKey>),
    ) {
        let (mut pauses, mut told) = (Backoff::up_to(Duration::from_secs(1)), String::new());
        loop {
            if !self.is_in_touch_with(&name) {
                let dial = async {
                    let stream = within(STEP, "no connection", connect_to_node(&address)).await?;
                    let relay =
                        self.own.connect(&name, keys.iter().copied().collect(), stream).await?;
                    in_time(self.serve_guest(relay)).await
                };
                let failure = dial.await.err().map(|error| describe_failure(&error));
                let invitations = &self.plan().members.invitations;
                let is_open = keys
                    .iter()
                    .filter_map(|key| invitations.get(key))
                    .any(|it| it.state == InvitationState::Open);
                if let Some(why) = failure.filter(|why| is_open && *why != told) {
                    let event = format!(
                        "waiting for {name} to join at {address} ({why}); run its `outernet join` there, and open that port"
                    );
                    self.node.context.log.info(Topic::Dial, Port::LOCAL, event);
                    told = why;
                }
            }
            sleep(pauses.pause(fastrand::f32())).await;
        }
    }

    fn is_in_touch_with(&self, relay: &Name) -> bool {
        let config = self.node.config();
        match config.port_to(relay).and_then(|port| config.peer(port)) {
            Some(peer) if !peer.config().spec.is_standby => peer.health.state() == LinkState::Up,
            _ => self
                .ledger
                .borrow()
                .entry(&self.plan(), relay)
                .is_some_and(|entry| entry.state.is_some()),
        }
    }
}
