//! Opening a session with ids: to the next hop, into this node's queue, or at its end.

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    opener::{Offered, Opener},
    outlet::Outlet,
};
use crate::{
    app::{App, Once, QueueTarget, Target},
    engine::{Route, Takeover, check_end, no_store, unknown_origin},
    protocol::{Mode, Reply},
    store::{QueueKey, Store},
};

impl Opener {
    pub(super) async fn open_with_ids(&self, mut route: Box<Route>) -> Offered {
        let queue = match self.prepare(&mut route) {
            Ok(queue) => queue,
            Err(answer) => {
                return Offered { route: *route, answer, outlet: Outlet::None, label: None };
            }
        };
        let takeover = self
            .config
            .custodian()
            .map_or(Takeover::Never, |own| own.takeover(&route, self.arrived_on));
        let Some(store) = self.config.store.as_ref().filter(|_| takeover != Takeover::Never) else {
            return self.try_ports(route, Outlet::None).await;
        };
        // A store that cannot tell takes the session, and then refuses its messages.
        if takeover == Takeover::AtOnce || store.has_waiting(queue.clone()).await.unwrap_or(true) {
            return self.open_queue(store, queue, *route).await;
        }
        match self.try_ports(route, Outlet::None).await {
            Offered { route, answer, .. } if takeover.follows(&answer) => {
                self.open_queue(store, queue, route).await
            }
            offered => offered,
        }
    }

    /// Fixes the session's end if this is its first node, and gives the queue that it would go to.
    fn prepare(&self, route: &mut Route) -> Result<QueueKey, Reply> {
        let custodian = self.config.custodian().ok_or_else(|| no_store(self.config.name()))?;
        let origin = route.with.origin.clone().ok_or_else(unknown_origin)?;
        let end = custodian.fix_end(route)?;
        let (destination, is_report) =
            (route.destination.to_string(), route.with.custody().is_report);
        Ok(QueueKey { destination, origin, end, is_report })
    }

    async fn open_queue(&self, store: &Arc<Store>, key: QueueKey, route: Route) -> Offered {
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
        let opened = self.deliver_to(app, &route, Outlet::None).await;
        let (answer, outlet) = opened.unwrap_or_else(|refusal| (refusal, Outlet::None));
        Offered { route, answer, outlet, label: None }
    }

    /// What takes a session with ids at port 0.
    pub(super) fn end_with_ids(&self, route: &Route) -> Result<App, Reply> {
        check_end(self.config.name(), route)?;
        let target = match route.with.custody().is_report {
            true => Target::Reports,
            false => Target::App(self.config.application(route)?.clone()),
        };
        Ok(App::Once(Arc::new(Once {
            store: self.config.store.clone().ok_or_else(|| no_store(self.config.name()))?,
            origin: route.with.origin.clone().ok_or_else(unknown_origin)?,
            target,
            makes_ids: route.with.mode == Mode::Hold,
        })))
    }
}
