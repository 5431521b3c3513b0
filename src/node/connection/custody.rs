//! Opening a session with ids: to the next hop, into this node's queue, or at its end.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    envelopes::take_envelope,
    opener::{Entry, Opener},
    outlet::Outlet,
};
use crate::{
    app::{App, Once, QueueTarget, Target},
    engine::{Offered, Route, Takeover, check_call, check_end, no_store, unknown_origin},
    protocol::{FailureKind, MessageKind, Mode, Name, Origin, Reply, Timestamp},
    store::{QueueKey, Store},
};

impl Opener {
    pub(super) async fn open_with_ids(&mut self, route: &mut Route) -> Offered<Outlet> {
        let config = self.config.clone();
        let custodian = config.custodian();
        check_call(route, config.is_sealed())?;
        let queue = QueueKey {
            origin: origin_of(route)?,
            end: custodian.fix_end(route)?,
            destination: route.destination.to_string(),
            kind: route.with.custody().kind,
        };
        if let (Entry::Seal(seal), Some(clock)) = (&self.entry, route.with.custody().clock) {
            self.hear_clock(&seal.far, clock).await?;
        }
        let takeover = match self.entry {
            Entry::Seal(_) => Takeover::Never,
            Entry::Link if config.is_sealed() && !route.is_for_envelopes() => Takeover::Never,
            Entry::Link => custodian.takeover(route, self.arrived_on),
            Entry::ThisNode => {
                if config.is_sealed() {
                    custodian.check_sealed_queue(route)?;
                }
                custodian.takeover(route, self.arrived_on)
            }
        };
        let Some(store) = config.store.as_ref().filter(|_| takeover != Takeover::Never) else {
            return self.try_ports(route, Duration::ZERO).await;
        };
        // A store that cannot tell takes the session, and then refuses its messages.
        if takeover == Takeover::AtOnce || store.has_waiting(queue.clone()).await.unwrap_or(true) {
            return self.open_queue(store, queue, route).await;
        }
        match self.try_ports(route, Duration::ZERO).await {
            Err(refusal) if takeover.follows(&refusal) => {
                self.open_queue(store, queue, route).await
            }
            offered => offered,
        }
    }

    async fn open_queue(
        &self,
        store: &Arc<Store>,
        key: QueueKey,
        route: &Route,
    ) -> Offered<Outlet> {
        let (custody, origin) = (route.with.custody(), key.origin.clone());
        let target = Target::Queue(QueueTarget {
            key,
            via: route.via.clone(),
            hold: custody.hold,
            handover: custody.holder.as_ref().map(|_| fastrand::i64(..)),
            holders_clock: custody.clock.map(|clock| (clock, Instant::now())),
            arriving: self.node.queueing.clone(),
        });
        let app =
            App::Once(Arc::new(Once { store: store.clone(), origin, target, makes_ids: true }));
        self.deliver_to(app, route, false).await
    }

    /// These messages may come again in an envelope, which must expire before their ids are forgotten.
    async fn hear_clock(&self, origin: &Name, clock: Timestamp) -> Result<(), Reply> {
        if let (Some(keyring), Some(store)) = (self.config.keyring(), &self.config.store) {
            let heard = store.time_with(origin, &keyring.owner, Some(clock)).await;
            heard.map_err(|error| error.refusal())?;
        }
        Ok(())
    }

    /// What takes a session with ids at port 0.
    pub(super) fn end_with_ids(&self, route: &Route) -> Result<Once, Reply> {
        check_end(self.config.name(), route)?;
        let target = match route.with.custody().kind {
            MessageKind::Message => Target::App(self.config.application(route)?.clone()),
            MessageKind::Call => Target::Call(self.config.application(route)?.clone()),
            MessageKind::Report => Target::Reports,
            MessageKind::Answer => Target::Answers,
            MessageKind::Envelope | MessageKind::View | MessageKind::Receipt => {
                let node = self.node.clone();
                Target::Envelopes(Box::new(move |content, digest| {
                    Box::pin(take_envelope(node.clone(), content, digest))
                }))
            }
        };
        Ok(Once {
            store: self.config.store.clone().ok_or_else(|| no_store(self.config.name()))?,
            origin: origin_of(route)?,
            target,
            makes_ids: route.with.mode == Mode::Hold,
        })
    }
}

fn origin_of(route: &Route) -> Result<Origin, Reply> {
    match &route.with.origin {
        Some(origin) => Ok(origin.clone()),
        // The view that has its origin may be in the next envelope.
        None if route.is_for_envelopes() => Err(unknown_origin().of_kind(FailureKind::Temporary)),
        None => Err(unknown_origin()),
    }
}
