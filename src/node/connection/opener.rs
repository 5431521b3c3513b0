//! Opening a session's outlet: its port, and then each other one that the engine finds.

use std::{mem, ops::ControlFlow, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::outlet::Outlet;
use crate::{
    app::{App, Deliveries, Envelope, SinkContext},
    engine::{Failover, Route},
    node::{
        config::{PortTarget, RuntimeConfig},
        state::Node,
    },
    peer::Request,
    protocol::{Code, Port, Reply},
};

/// Opens an outlet for one connection.
pub(super) struct Opener {
    pub(super) node: Arc<Node>,
    pub(super) config: Arc<RuntimeConfig>,
    /// The connection's serial number.
    pub(super) client: u64,
    pub(super) arrived_on: Port,
}

/// The answer to a `TO`, and the route that gave it.
pub(super) struct Offered {
    pub(super) route: Route,
    pub(super) answer: Reply,
    /// `None` unless the answer accepts.
    pub(super) outlet: Outlet,
}

impl Opener {
    /// `last` is what [`Outlet::take_shared`] gave.
    pub(super) async fn open(self, route: Box<Route>, mut last: Outlet) -> Offered {
        let (start, time) =
            (Instant::now(), route.time_to_answer(self.config.limits.answer_timeout));
        let (mut tries, mut spent) = (Failover::new(*route), Duration::ZERO);
        let (answer, outlet) = loop {
            let (answer, outlet) = self.offer(tries.route(), mem::take(&mut last), spent).await;
            if let ControlFlow::Break(answer) =
                tries.answered(&self.config.router(), self.arrived_on, answer)
            {
                break (answer, outlet);
            }
            spent = start.elapsed();
            if spent >= time
                && let Some(answer) = tries.give_up()
            {
                break (answer, outlet);
            }
        };
        Offered { route: tries.into_route(), answer, outlet }
    }

    async fn offer(&self, route: &Route, last: Outlet, spent: Duration) -> (Reply, Outlet) {
        let Self { node, config, client, .. } = self;
        let (app, acceptance) = match config.behind(route.port) {
            Some(PortTarget::Link(peer, link)) => {
                let follows = if let Outlet::Upstream(last) = last { Some(last) } else { None };
                return match peer.open(Request { route, client: *client, follows, spent }).await {
                    Ok((answer, upstream)) => {
                        (answer, upstream.map_or(Outlet::None, Outlet::Upstream))
                    }
                    Err(failure) => {
                        (failure.reply(Code::Unreachable, link.neighbour()), Outlet::None)
                    }
                };
            }
            Some(PortTarget::Terminal(terminal)) => {
                (App::Terminal(terminal.clone()), Code::Forwarded)
            }
            None => (config.app.clone(), Code::Delivered),
        };
        let name = config.name();
        let context = SinkContext {
            envelope: Envelope {
                node: name.clone(),
                destination: route.destination.clone(),
                path: route.via.through(name),
            },
            port: route.port,
            limits: config.limits.clone(),
            arriving: node.arriving.clone(),
            waiting: config.budgets(route.port).held,
            log: node.context.log.clone(),
        };
        let mut deliveries = Box::new(Deliveries::new(app, context));
        match deliveries.open(matches!(last, Outlet::Local(_))).await {
            Ok(()) => (acceptance.into(), Outlet::Local(deliveries)),
            Err(refusal) => (refusal, Outlet::None),
        }
    }
}
