//! Opening a session's outlet: its port, and then each other one that the engine finds.

use std::{convert::identity, io::Cursor, mem, ops::ControlFlow, sync::Arc, time::Duration};

use tokio::{
    io::{join, sink},
    time::Instant,
};

use super::{driver::Admitted, outlet::Outlet};
use crate::{
    app::{App, Deliveries, Envelope, SinkContext},
    engine::{Failover, Failure, Route, Session, only_messages},
    node::{
        config::{PortTarget, RuntimeConfig},
        state::Node,
    },
    peer::Request,
    protocol::{Code, Endpoint, Mode, Port, Reply},
    telemetry::{Topic, log_delivery},
    text::{describe, printable},
    transport::{BufferedStream, within},
};

/// Opens an outlet for one connection.
pub(super) struct Opener {
    pub(super) node: Arc<Node>,
    pub(super) config: Arc<RuntimeConfig>,
    /// The connection's serial number.
    client: u64,
    pub(super) arrived_on: Port,
}

/// The answer to a `TO`, and the route that gave it.
pub(super) struct Offered {
    pub(super) route: Route,
    pub(super) answer: Reply,
    /// After a refusal this is `None`, or the old session's if the offer has followed on it.
    pub(super) outlet: Outlet,
    /// Of the body that waits for the outlet.
    pub(super) label: Option<Box<[u8]>>,
}

impl Opener {
    pub(super) fn new(Admitted { node, config, permit, port, .. }: &Admitted) -> Self {
        Self {
            node: node.clone(),
            config: config.clone(),
            client: permit.serial,
            arrived_on: *port,
        }
    }

    /// `last` is what [`Outlet::take_to_follow`] gave.
    pub(super) async fn open(
        self,
        route: Box<Route>,
        last: Outlet,
        label: Option<Box<[u8]>>,
    ) -> Offered {
        let offered = if route.with.mode.has_ids() {
            Box::pin(self.open_with_ids(route)).await
        } else if route.is_tunnel() && route.via.hops() == 0 {
            Box::pin(self.start_tunnel(route)).await
        } else {
            self.try_ports(route, last).await
        };
        Offered { label, ..offered }
    }

    /// Offers a tunnel that starts at this node, when its turn has come.
    async fn start_tunnel(&self, route: Box<Route>) -> Offered {
        let time = route.time_to_answer(self.config.limits.answer_timeout);
        let Some(ticket) = self.node.bursts.wait(&route.destination, time).await else {
            let answer = Failure::OfferTimeout(time).reply(Code::Unreachable, None);
            return Offered { route: *route, answer, outlet: Outlet::None, label: None };
        };
        let offered = self.try_ports_after(route, Outlet::None, ticket.start.elapsed()).await;
        if offered.answer.code.is_accepted() {
            ticket.accepted();
        }
        offered
    }

    pub(super) fn try_ports(
        &self,
        route: Box<Route>,
        last: Outlet,
    ) -> impl Future<Output = Offered> {
        self.try_ports_after(route, last, Duration::ZERO)
    }

    /// `waited` counts against the time to answer.
    async fn try_ports_after(
        &self,
        route: Box<Route>,
        mut last: Outlet,
        waited: Duration,
    ) -> Offered {
        let (start, time) =
            (Instant::now(), route.time_to_answer(self.config.limits.answer_timeout));
        let (mut tries, mut spent) = (Failover::new(*route), waited);
        let (answer, outlet) = loop {
            let (answer, mut outlet) = self.offer(tries.route(), mem::take(&mut last), spent).await;
            if let ControlFlow::Break(answer) =
                tries.answered(&self.config.router(), self.arrived_on, answer)
            {
                break (answer, outlet);
            }
            outlet.release();
            spent = waited + start.elapsed();
            if spent >= time {
                break (tries.give_up(), outlet);
            }
        };
        Offered { route: tries.into_route(), answer, outlet, label: None }
    }

    async fn offer(&self, route: &Route, last: Outlet, spent: Duration) -> (Reply, Outlet) {
        let (config, mode) = (&self.config, route.with.mode);
        let opened = match config.behind(route.port) {
            Some(PortTarget::Link(peer, link)) => {
                let follows = if let Outlet::Upstream(last) = last { Some(last) } else { None };
                match peer.open(Request { route, client: self.client, follows, spent }).await {
                    Ok((answer, Some(upstream))) if route.is_tunnel() => {
                        Ok((answer, Outlet::Tunnel(Box::new(upstream.stream))))
                    }
                    Ok((answer, Some(upstream))) => Ok((answer, Outlet::Upstream(upstream))),
                    Ok((refusal, None)) => Err(refusal),
                    Err(failure) => Err(failure.reply(Code::Unreachable, link.neighbour())),
                }
            }
            Some(PortTarget::Terminal(terminal)) => match only_messages(mode, "a terminal") {
                Some(refusal) => Err(refusal),
                None => self.deliver_to(App::Terminal(terminal.clone()), route, last).await,
            },
            None if mode == Mode::Status => Ok(Box::pin(self.report(route)).await),
            None if mode.has_ids() => match self.end_with_ids(route) {
                Ok(app) => self.deliver_to(app, route, last).await,
                Err(refusal) => Err(self.log_refusal(route, refusal)),
            },
            None => match config.application(route) {
                Ok(App::Tcp(target)) => Box::pin(self.dial_target(target, route)).await,
                Ok(app) => self.deliver_to(app.clone(), route, last).await,
                Err(refusal) => Err(self.log_refusal(route, refusal)),
            },
        };
        opened.unwrap_or_else(|refusal| (refusal, Outlet::None))
    }

    fn log_refusal(&self, Route { destination, with, .. }: &Route, refusal: Reply) -> Reply {
        let event = format!("refused a session for {destination} with {refusal}");
        self.node.context.log.warn(
            Topic::Application,
            Port::LOCAL,
            printable(event.as_bytes(), 400),
        );
        log_delivery(self.config.name(), with.origin.as_ref(), destination, 0, &refusal);
        refusal
    }

    async fn report(&self, route: &Route) -> (Reply, Outlet) {
        let report = self.config.report(route.destination.is_empty()).await.to_string();
        let stream = BufferedStream::new(Box::new(join(Cursor::new(report), sink())));
        (Code::Delivered.into(), Outlet::Tunnel(Box::new(stream)))
    }

    /// The target is dialled before the stream is accepted, so that its refusal is the `TO`'s.
    async fn dial_target(
        &self,
        target: &Endpoint,
        route: &Route,
    ) -> Result<(Reply, Outlet), Reply> {
        let (context, limits) = (&self.node.context, &self.config.limits);
        let time = route.time_to_answer(limits.answer_timeout);
        let dialling = context.dial(Port::LOCAL, target, time.mul_f32(0.9), limits, identity);
        let stream = within(time, "no connection", dialling).await.map_err(|error| {
            let why = format!("cannot reach {target}: {}", describe(&error));
            self.log_refusal(route, Reply::from(Code::ApplicationFailed).because(why))
        })?;
        let stream = context.metered(Port::LOCAL, stream);
        Ok((Code::Delivered.into(), Outlet::Tunnel(Box::new(stream))))
    }

    pub(super) async fn deliver_to(
        &self,
        app: App,
        route: &Route,
        last: Outlet,
    ) -> Result<(Reply, Outlet), Reply> {
        let Self { node, config, .. } = self;
        let name = config.name();
        let context = SinkContext {
            envelope: Envelope {
                node: name.clone(),
                destination: route.destination.clone(),
                path: route.via.through(name),
                origin: route.with.origin.clone(),
                label: None,
            },
            port: route.port,
            limits: config.limits.clone(),
            arriving: node.arriving.clone(),
            waiting: config.budgets(route.port).held,
            batched: node.batched.clone(),
            log: node.context.log.clone(),
            answer: None,
        };
        let mut deliveries =
            Box::new(Deliveries::new(app, context, route.with.mode == Mode::Answer));
        deliveries.open(matches!(last, Outlet::Local(_))).await?;
        Ok((Session::confirmation(route.port).into(), Outlet::Local(deliveries)))
    }
}
