//! The first node's search for a path to a seal's last node.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout};

use crate::{
    engine::{Accepted, Backoff, Course, Failure, Route, from_outside},
    node::{
        config::RuntimeConfig,
        connection::{opener::Opener, outlet::Outlet},
        state::Node,
    },
    protocol::{Code, Hello, Name, Port, Reply},
    seal::Path,
    telemetry::Topic,
    transport::{describe_failure, within},
};

/// So many ways are tried for one path.
const MOST_TRIES: usize = 4;

/// A path, and the way that it takes.
pub(super) type Found = (Box<Path>, Arc<Course>);

/// Dials the paths of one seal.
pub(super) struct PathFinder {
    pub(super) node: Arc<Node>,
    pub(super) config: Arc<RuntimeConfig>,
    pub(super) last: Name,
    pub(super) hello: Hello,
}

/// Has the next paths to `last` avoid `course` for a while, if they can.
pub(super) fn suspect(node: &Node, config: &RuntimeConfig, last: &Name, course: &Course) {
    let until = Instant::now() + config.limits.link_timeout;
    let mut suspects = node.seals.suspects.lock();
    suspects.entry(last.clone()).or_default().add(
        config.router().place,
        course,
        last,
        until.into_std(),
    );
}

impl PathFinder {
    /// Tries until a path is found. Whoever waits for that bounds the wait.
    pub(super) async fn resume(mut self) -> Found {
        let node = self.node.clone();
        let mut pauses = Backoff::new(self.config.limits.heartbeat);
        loop {
            let link_is_up = node.context.retry.notified();
            self.config = node.config();
            if let Ok(found) = self.dial(self.config.limits.answer_timeout).await {
                return found;
            }
            _ = timeout(pauses.pause(fastrand::f32()), link_is_up).await;
        }
    }

    /// Tries one way after another, for at most `time`. The refusal is that of the way which got
    /// furthest, with its first port.
    pub(super) async fn dial(&mut self, time: Duration) -> Result<Found, (Reply, Option<Port>)> {
        let deadline = Instant::now() + time;
        let mut tried = Vec::new();
        let mut furthest = None::<(Reply, Course)>;
        loop {
            let mut route = self.next_route().map_err(|refusal| (refusal, None))?;
            let left = deadline.saturating_duration_since(Instant::now());
            let is_spent = tried.contains(&route.with.down) || tried.len() == MOST_TRIES;
            if let Some((refusal, course)) = furthest.take_if(|_| is_spent || left.is_zero()) {
                return Err((refusal, Some(course.first_port())));
            }
            tried.push(route.with.down.clone());
            route.with.within = Some(left);
            let (refusal, course) = match self.try_route(&mut route, deadline).await {
                Ok(found) => return Ok(found),
                Err(failed) => failed,
            };
            suspect(&self.node, &self.config, &self.last, &course);
            let length = |course: &Course| course.relays().count();
            if furthest.as_ref().is_none_or(|(_, best)| length(&course) > length(best)) {
                furthest = Some((refusal, course));
            }
        }
    }

    fn next_route(&self) -> Result<Route, Reply> {
        let mut suspects = self.node.seals.suspects.lock();
        let suspects = suspects.entry(self.last.clone()).or_default();
        suspects.route(&self.config.router(), &self.last, Instant::now().into_std())
    }

    async fn try_route(
        &mut self,
        route: &mut Route,
        deadline: Instant,
    ) -> Result<Found, (Reply, Course)> {
        let Self { node, config, last, hello } = self;
        let offered = Opener::of_node(node, config).open(route).await;
        let course =
            |reply: &Reply| Course::new(config.router().place, route.port, reply.path(), last);
        let (course, raw, credentials) = match (offered, &config.credentials) {
            (Ok(Accepted { reply, over: Outlet::Upstream(far) }), Some(credentials)) => {
                (course(&reply), far.stream, credentials)
            }
            (Ok(Accepted { reply, .. }), _) => {
                let why = format!("the name {last} does not lead to that node");
                return Err((Reply::from(Code::Unreachable).because(why), course(&reply)));
            }
            (Err(refusal), _) => {
                let course = course(&refusal);
                return Err((from_outside(refusal, last), course));
            }
        };
        let left = deadline.saturating_duration_since(Instant::now());
        let wait = config.limits.connect_timeout.min(left);
        let handshake = Path::connect(raw, route.port, credentials, last, *hello);
        match within(wait, "no handshake", handshake).await {
            Ok(path) => Ok((path, Arc::new(course))),
            Err(error) => {
                let why = format!("cannot seal to {last}: {}", describe_failure(&error));
                node.context.log.warn(Topic::Seal, route.port, &why);
                Err((Failure::Connect(why.into()).reply(Code::Unreachable, None), course))
            }
        }
    }
}
