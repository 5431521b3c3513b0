//! Opening a session's outlet: its port, and then each other one that the engine finds.

use std::{convert::identity, io::Cursor, mem, ops::ControlFlow, sync::Arc, time::Duration};

use tokio::{
    io::{join, sink},
    time::Instant,
};

use super::{Admitted, Arrival, outlet::Outlet};
use crate::{
    app::{App, Deliveries, Heading, SinkContext},
    engine::{
        Accepted, Bearer, Failover, Failure, Offered, Passage, Route, Session, only_messages,
    },
    node::{
        config::{PortTarget, RuntimeConfig},
        reception::Visitor,
        state::Node,
    },
    peer::{Request, Upstream},
    protocol::{Capabilities, Code, Endpoint, Mode, Name, Port, Reply},
    seal::Seal,
    telemetry::{Topic, log_delivery},
    text::{describe, printable},
    transport::{BufferedStream, MemoryStream, within},
};

/// Opens one outlet for one connection.
pub(super) struct Opener {
    pub(super) node: Arc<Node>,
    pub(super) config: Arc<RuntimeConfig>,
    /// The connection's serial number.
    client: u64,
    pub(super) arrived_on: Port,
    /// The old session at the same next hop. After a refusal it is here again, if it stands.
    pub(super) follows: Option<Box<Upstream>>,
    /// The old session was at the same terminal or application.
    follows_locally: bool,
    pub(super) entry: Entry,
    /// The last nodes that have been tried through a seal, each with what came of that.
    pub(super) unreached: Vec<(Name, Reply)>,
}

/// How a session has come to this node.
pub(super) enum Entry {
    ThisNode,
    Link,
    Seal(Arc<Seal>),
}

impl Opener {
    /// `last` is what [`Outlet::take_to_follow`] gave.
    pub(super) fn new(admitted: &Admitted, client: &BufferedStream, last: Outlet) -> Self {
        let Admitted { node, config, permit, port, arrival, .. } = admitted;
        let entry = match arrival {
            Arrival::Seal => Seal::of(client).cloned().map_or(Entry::Link, Entry::Seal),
            _ if config.spec.neighbour(*port).is_some() => Entry::Link,
            _ => Entry::ThisNode,
        };
        Self {
            node: node.clone(),
            config: config.clone(),
            client: permit.serial,
            arrived_on: *port,
            follows_locally: matches!(last, Outlet::Local(_)),
            follows: if let Outlet::Upstream(last) = last { Some(last) } else { None },
            entry,
            unreached: Vec::new(),
        }
    }

    /// For a stream that starts at port 0, and follows no other session.
    pub(super) fn of_node(node: &Arc<Node>, config: &Arc<RuntimeConfig>) -> Self {
        Self {
            node: node.clone(),
            config: config.clone(),
            client: 0,
            arrived_on: Port::LOCAL,
            follows_locally: false,
            follows: None,
            entry: Entry::ThisNode,
            unreached: Vec::new(),
        }
    }

    /// Leaves `route` with the port that gave the answer.
    pub(super) async fn open(&mut self, route: &mut Route) -> Offered<Outlet> {
        if let Entry::Seal(seal) = &self.entry {
            seal.begin_session(route.with.mode, &self.config.limits);
        }
        if route.with.mode.has_ids() {
            Box::pin(self.open_with_ids(route)).await
        } else if route.waits_its_turn() {
            Box::pin(self.open_in_turn(route)).await
        } else {
            self.try_ports(route, Duration::ZERO).await
        }
    }

    async fn open_in_turn(&mut self, route: &mut Route) -> Offered<Outlet> {
        let time = route.time_to_answer(self.config.limits.answer_timeout);
        let node = self.node.clone();
        let Some(ticket) = node.bursts.wait(&route.destination, time).await else {
            return Err(Failure::OfferTimeout(time).reply(Code::Unreachable, None));
        };
        let accepted = self.try_ports(route, ticket.start.elapsed()).await?;
        ticket.accepted();
        Ok(accepted)
    }

    /// `waited` counts against the time to answer.
    pub(super) async fn try_ports(
        &mut self,
        route: &mut Route,
        waited: Duration,
    ) -> Offered<Outlet> {
        let start = Instant::now();
        let time = route.time_to_answer(self.config.limits.answer_timeout);
        let mut tries = Failover::default();
        let mut spent = waited;
        let offered = loop {
            let refusal = match self.offer(route, spent).await {
                Err(refusal) => refusal,
                accepted => break accepted,
            };
            let next = tries.answered(route, &self.config.router(), self.arrived_on, refusal);
            if let ControlFlow::Break(refusal) = next {
                break Err(refusal);
            }
            if let Some(old) = self.follows.take() {
                old.release();
            }
            spent = waited + start.elapsed();
            if spent >= time {
                break Err(tries.give_up(route));
            }
        };
        tries.finish(route);
        offered
    }

    /// Offers `route` to what is behind its port.
    async fn offer(&mut self, route: &mut Route, spent: Duration) -> Offered<Outlet> {
        if self.passage(route)? == Passage::Sealed {
            return self.offer_sealed(route, spent).await;
        }
        let after_quit = mem::take(&mut self.follows_locally);
        let mode = route.with.mode;
        let app = match self.config.behind(route.port) {
            Some(PortTarget::Link(peer, _)) => {
                let request =
                    Request { route, client: self.client, follows: &mut self.follows, spent };
                let offered = peer.open(request).await;
                if let Err(refusal) = &offered {
                    peer.health.awaited.lock().on_refusal(route, self.arrived_on, refusal);
                }
                return Ok(offered?.map(Outlet::Upstream));
            }
            Some(PortTarget::Terminal(terminal)) => {
                only_messages(mode, "a terminal").map(|()| App::Terminal(terminal.clone()))?
            }
            None if route.is_seal_path() => return self.accept_seal_path(route),
            None if route.is_for_fleet() => return self.receive_member(route),
            None if route.is_for_pushes() => return self.order_pushes(route),
            None if mode == Mode::Status => return Ok(Box::pin(self.report(route)).await),
            None => self.application(route).map_err(|refusal| self.log_refusal(route, refusal))?,
        };
        match app {
            App::Tcp(target) => Box::pin(self.dial_target(&target, route)).await,
            // It dials once the stream has named its target.
            App::Exit(_) => Ok(Accepted { reply: Code::Delivered.into(), over: Outlet::None }),
            App::Folder(folder) => {
                let origin =
                    route.with.origin.as_ref().map(ToString::to_string).unwrap_or_default();
                let stream = folder.accept(origin, self.node.context.log.clone())?;
                Ok(raw_end(self.node.context.metered(Port::LOCAL, BufferedStream::new(stream))))
            }
            app => self.deliver_to(app, route, after_quit).await,
        }
    }

    fn passage(&self, route: &Route) -> Result<Passage, Reply> {
        let bearer = match &self.entry {
            Entry::Seal(seal) => Bearer::Seal(&seal.far),
            _ if !self.config.is_sealed() => return Ok(Passage::AsItIs),
            Entry::Link => Bearer::Neighbour,
            Entry::ThisNode => Bearer::ThisNode,
        };
        let passage = route.passage(self.config.router().place, bearer);
        passage.map_err(|refusal| self.log_refusal(route, refusal))
    }

    /// The connection goes on to the seal's handshake, and needs no outlet.
    fn accept_seal_path(&self, route: &Route) -> Offered<Outlet> {
        let refuse = |why| Err(Reply::from(Code::Unsupported).because(why));
        match (&self.entry, &self.config.credentials, &route.with.origin) {
            (_, None, _) => refuse("it has no [tls], so it cannot open a seal"),
            (Entry::Link, _, Some(_)) => {
                Ok(Accepted { reply: Code::Delivered.into(), over: Outlet::None })
            }
            _ => refuse("a seal must come from another node of the file"),
        }
    }

    fn receive_member(&self, route: &Route) -> Offered<Outlet> {
        const BUFFER: usize = 64 * 1024;
        let origin = route.with.origin.as_ref().filter(|origin| origin.port.is_local());
        let (Entry::Seal(seal), Some(_)) = (&self.entry, origin) else {
            return Err(Reply::from(Code::Forbidden).because("that is for a fleet's other nodes"));
        };
        let (near, far) = MemoryStream::pair(BUFFER);
        if !self.node.receive(Visitor::Member(seal.far.clone(), Box::new(far))) {
            return Err(Reply::from(Code::Unreachable).because("it is busy, or in no fleet"));
        }
        Ok(raw_end(BufferedStream::new(Box::new(near))))
    }

    fn application(&self, route: &Route) -> Result<App, Reply> {
        if route.with.mode.has_ids() {
            Ok(App::Once(self.end_with_ids(route)?.into()))
        } else {
            self.config.application(route).cloned()
        }
    }

    fn log_refusal(&self, Route { destination, with, .. }: &Route, refusal: Reply) -> Reply {
        let event = format!("refused a session for {destination} with {refusal}");
        let event = printable(event.as_bytes(), 400);
        self.node.context.log.warn(Topic::Application, Port::LOCAL, event);
        log_delivery(self.config.name(), with.origin.as_ref(), destination, 0, &refusal);
        refusal
    }

    async fn report(&self, route: &Route) -> Accepted<Outlet> {
        let report = self.config.report(&self.node, route).await.to_string();
        raw_end(BufferedStream::new(Box::new(join(Cursor::new(report), sink()))))
    }

    /// The target is dialled before the stream is accepted, so that its refusal is the `TO`'s.
    async fn dial_target(&self, target: &Endpoint, route: &Route) -> Offered<Outlet> {
        let (context, limits) = (&self.node.context, &self.config.limits);
        let time = route.time_to_answer(limits.answer_timeout);
        let dialling = context.dial(Port::LOCAL, target, time.mul_f32(0.9), limits, identity);
        let stream = within(time, "no connection", dialling).await.map_err(|error| {
            let why = format!("cannot reach {target}: {}", describe(&error));
            self.log_refusal(route, Reply::from(Code::ApplicationFailed).because(why))
        })?;
        Ok(raw_end(context.metered(Port::LOCAL, stream)))
    }

    pub(super) async fn deliver_to(
        &self,
        app: App,
        route: &Route,
        after_quit: bool,
    ) -> Offered<Outlet> {
        let mut deliveries =
            Box::new(Deliveries::new(app, self.sink_context(route), route.with.mode));
        deliveries.open(after_quit).await?;
        let reply = Session::confirmation(route.port).into();
        Ok(Accepted { reply, over: Outlet::Local(deliveries) })
    }

    pub(super) fn sink_context(&self, route: &Route) -> SinkContext {
        let Self { node, config, .. } = self;
        let name = config.name();
        SinkContext {
            heading: Heading {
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
        }
    }
}

/// A stream of this node's own, at which a tunnel ends.
pub(super) fn raw_end(stream: BufferedStream) -> Accepted<Outlet> {
    let upstream = Box::new(Upstream::new(stream, Capabilities::PLAIN));
    Accepted { reply: Code::Delivered.into(), over: Outlet::Upstream(upstream) }
}
