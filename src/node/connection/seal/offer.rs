//! Offering a session to its last node, inside a seal.

use std::{pin::Pin, sync::Arc, time::Duration};

use tokio::time::{Instant, timeout_at};

use super::{
    carrier::Carrier,
    dial::{PathFinder, suspect},
};
use crate::{
    engine::{Accepted, Course, Failure, Offer, Offered, Route, Step, from_node_behind},
    node::connection::{opener::Opener, outlet::Outlet},
    peer::{SealLease, Upstream, lost},
    protocol::{Capabilities, Code, Name, Reason, Reply},
    seal::{Seal, SealedStream},
    transport::BufferedStream,
};

/// An offer is made on so many seals: one that was idle, and new ones on other paths.
const MOST_TRIES: usize = 3;

/// A seal with a path and no session.
struct Ready {
    stream: BufferedStream,
    seal: Arc<Seal>,
    course: Arc<Course>,
}

impl Opener {
    /// Leaves `route` with the port that the seal's path goes out of.
    pub(in crate::node::connection) fn offer_sealed<'a>(
        &'a mut self,
        route: &'a mut Route,
        spent: Duration,
    ) -> Pin<Box<dyn Future<Output = Offered<Outlet>> + Send + 'a>> {
        // Boxed, since a seal's path is opened by an offer too.
        Box::pin(self.offer_once(route, spent))
    }

    async fn offer_once(&mut self, route: &mut Route, spent: Duration) -> Offered<Outlet> {
        let last = self.config.last_node(route)?;
        // Every way to that node has been tried.
        if let Some((_, refusal)) = self.unreached.iter().find(|(node, _)| *node == last) {
            return Err(refusal.clone());
        }
        let offered = self.offer_to(&last, route, spent).await;
        if let Err(refusal) = &offered {
            self.unreached.push((last, refusal.clone()));
        }
        offered
    }

    async fn offer_to(&self, last: &Name, route: &mut Route, spent: Duration) -> Offered<Outlet> {
        let Self { node, config, .. } = self;
        let limits = &config.limits;
        let time = route.time_to_answer(limits.answer_timeout).saturating_sub(spent);
        let deadline = Instant::now() + time;
        let key = config.seal_key(&node.context, last);
        let mut idle = node.context.pool.take(key).and_then(Ready::from_idle);
        let mut tries = 0;
        let (reply, Ready { stream, seal, course }) = loop {
            let mut ready = match idle.take() {
                Some(ready) => ready,
                None => self.new_seal(last, route, deadline).await?,
            };
            route.port = ready.course.first_port();
            let failure = match self.exchange(&mut ready, route, time, deadline).await {
                Ok(reply) => break (reply, ready),
                Err(failure) => failure,
            };
            ready.stream.duplex().abort_on_close(true);
            if matches!(failure, Failure::OfferTimeout(_)) {
                suspect(node, config, last, &ready.course);
            }
            tries += 1;
            if tries == MOST_TRIES || Instant::now() >= deadline {
                return Err(failure.reply(Code::Unreachable, Some(last)));
            }
        };
        let reply = course.lengthen(reply);
        if !reply.code.is_accepted() {
            node.context.keep_idle(key, stream);
            let is_behind = config.view_allows(last, route);
            return Err(if is_behind { from_node_behind(reply) } else { reply });
        }
        seal.begin_session(route.with.mode, limits);
        let (node, limits) = (node.context.clone(), limits.clone());
        let lease = SealLease { node, limits, key, last: last.clone(), course };
        let upstream = Upstream::sealed(stream, lease);
        Ok(Accepted { reply: reply.because(Reason::Sealed), over: Outlet::Upstream(upstream) })
    }

    async fn new_seal(
        &self,
        last: &Name,
        route: &mut Route,
        deadline: Instant,
    ) -> Result<Ready, Reply> {
        let (node, config) = (self.node.clone(), self.config.clone());
        let hello = node.seals.hello(config.limits.heartbeat, config.limits.idle_beat());
        let mut finder = PathFinder { node, config, last: last.clone(), hello };
        let time = deadline.saturating_duration_since(Instant::now());
        let (path, course) = finder.dial(time).await.map_err(|(refusal, port)| {
            route.port = port.unwrap_or(route.port);
            refusal
        })?;
        let seal = self.node.seals.open_to(last.clone());
        seal.set_course(Some(course.clone()));
        Carrier::spawn(finder.node, finder.config, seal.clone(), hello, path);
        Ok(Ready { stream: SealedStream::buffered(seal.clone()), seal, course })
    }

    /// The last node's answer. The whole offer has `time`, which ends at the `deadline`.
    async fn exchange(
        &self,
        Ready { stream, course, .. }: &mut Ready,
        route: &Route,
        time: Duration,
        deadline: Instant,
    ) -> Result<Reply, Failure> {
        let limits = &self.config.limits;
        let offer = Offer::new(self.config.name(), route, limits.answer_timeout, Duration::ZERO);
        let left = deadline.saturating_duration_since(Instant::now());
        let mut handshake = offer.write_in_seal(course, limits.hops, left, stream.queue());
        // A node answers `VIA` at once, so silence means that the path swallows what it is given.
        let mut by = deadline.min(Instant::now() + limits.connect_timeout);
        loop {
            let step = async {
                stream.flush().await?;
                stream.decode(|input| handshake.decode(input, limits.reply_line())).await
            };
            let step = timeout_at(by, step).await.map_err(|_| Failure::OfferTimeout(time))?;
            match step.map_err(lost)?? {
                Step::Answered(reply) if handshake.peer() == Capabilities::ALL => return Ok(reply),
                Step::Answered(refusal) if !refusal.code.is_accepted() => return Ok(refusal),
                Step::Answered(_) => return Err(Failure::Protocol("it knows no WITH".into())),
                Step::Alive => by = deadline,
            }
        }
    }
}

impl Ready {
    /// A new `TO` does not wait for a seal to find a path.
    fn from_idle(stream: BufferedStream) -> Option<Self> {
        let seal = Seal::of(&stream)?.clone();
        seal.set_patience(Duration::ZERO);
        Some(Self { course: seal.course()?, seal, stream })
    }
}
