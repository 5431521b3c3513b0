//! Opening a session with ids: to the next hop, into this node's queue, or at its end.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    opener::{Entry, Opener},
    outlet::Outlet,
};
use crate::{
    app::{App, Once, QueueTarget, Target},
    engine::{Offered, Route, Takeover, check_end, no_store, unknown_origin},
    protocol::{Mode, Reply},
    store::{QueueKey, Store},
};

impl Opener {
    pub(super) async fn open_with_ids(&mut self, route: &mut Route) -> Offered<Outlet> {
        let config = self.config.clone();
        let custodian = config.custodian();
        let queue = QueueKey {
            origin: route.with.origin.clone().ok_or_else(unknown_origin)?,
            end: custodian.fix_end(route)?,
            destination: route.destination.to_string(),
            is_report: route.with.custody().is_report,
        };
        let takeover = match self.entry {
            Entry::Seal(_) => Takeover::Never,
            Entry::Link if config.is_sealed() => Takeover::Never,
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

    /// What takes a session with ids at port 0.
    pub(super) fn end_with_ids(&self, route: &Route) -> Result<App, Reply> {
        check_end(self.config.name(), route)?;
        let target = if route.with.custody().is_report {
            Target::Reports
        } else {
            Target::App(self.config.application(route)?.clone())
        };
        Ok(App::Once(Arc::new(Once {
            store: self.config.store.clone().ok_or_else(|| no_store(self.config.name()))?,
            origin: route.with.origin.clone().ok_or_else(unknown_origin)?,
            target,
            makes_ids: route.with.mode == Mode::Hold,
        })))
    }
}
