//! A connection that has become a two-way stream of raw bytes.

use std::{
    future::poll_fn,
    io, mem,
    net::SocketAddr,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::{Instant, Sleep, sleep};

use super::{Admitted, Arrival, exit, outlet::Outlet, seal};
use crate::{
    app::App,
    engine::{EndProgress, EndState, Route, TunnelTimeouts},
    protocol::{Mode, Port},
    telemetry::{Topic, log_delivery},
    text::describe,
    transport::{Broken, BufferedStream, Flow, Progress, ReadBudget, leave_tls, within},
};

/// After so many steps with no wait, other tasks get the thread.
const STEPS_IN_A_TURN: usize = 16;

struct Tunnel {
    admitted: Admitted,
    route: Route,
    /// The client's, and then the far one.
    ends: [End; 2],
    /// What an exit has dialled.
    target: Option<Box<SocketAddr>>,
}

struct End {
    stream: BufferedStream,
    port: Port,
    /// Of the bytes that go to this end.
    flow: Flow,
    budget: Arc<ReadBudget>,
    progress: EndProgress,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Near,
    Far,
}

/// Why a tunnel has ended early.
struct Cut {
    error: io::Error,
    /// The end whose connection has failed. `None` if this node has cut the tunnel.
    failed: Option<Side>,
}

impl Cut {
    fn of_flow(broken: Broken, source: Side, target: Side) -> Self {
        match broken {
            Broken::Source(error) => Self { error, failed: Some(source) },
            Broken::Target(error) => Self { error, failed: Some(target) },
        }
    }
}

/// Joins a `client` to the `outlet` of its session.
pub(super) async fn run(
    admitted: Admitted,
    route: Route,
    mut client: BufferedStream,
    outlet: Outlet,
) {
    if route.with.leaves_tls {
        // The reply is the last that goes through the link's TLS.
        let wait = admitted.config.limits.connect_timeout;
        if within(wait, "no room for the reply", client.flush()).await.is_err() {
            return client.duplex().abort_on_close(true);
        }
        client.wrap(leave_tls);
    }
    if route.is_seal_path() && route.port.is_local() {
        return Box::pin(seal::accept(admitted, route, client)).await;
    }
    let (client, far, target) = match outlet {
        Outlet::Upstream(far) => (client, far.stream, None),
        _ if matches!(admitted.config.application(&route), Ok(App::Exit(_))) => {
            let Some([client, far]) = Box::pin(exit::connect(&admitted, &route, client)).await
            else {
                return;
            };
            let target = far.duplex().socket().and_then(|socket| socket.peer_addr().ok());
            (client, far, target.map(Box::new))
        }
        // The replay of a recording has no targets.
        _ => return client.duplex().abort_on_close(true),
    };
    let end = |stream, port| End {
        stream,
        port,
        flow: Flow::default(),
        budget: admitted.config.budgets(port).reads,
        progress: EndProgress::new(Instant::now().into_std()),
    };
    let ends = [end(client, admitted.port), end(far, route.port)];
    Tunnel { admitted, route, ends, target }.run().await;
}

impl Tunnel {
    /// Runs until both directions have ended. After any failure, both ends get a reset, so that
    /// neither takes a stream that was cut for a whole one.
    async fn run(mut self) {
        self.ends.iter().for_each(|end| end.stream.duplex().abort_on_close(true));
        let mut timer = pin!(sleep(Duration::ZERO));
        let outcome = poll_fn(|cx| self.poll(cx, timer.as_mut())).await;
        // A caller that has gone wants its program stopped, and nothing more delivered.
        if let Err(Cut { failed: Some(side), .. }) = outcome
            && (side == Side::Far || self.route.with.mode == Mode::Stream)
        {
            for end in &mut self.ends {
                end.progress = EndProgress::new(Instant::now().into_std());
            }
            timer.as_mut().reset(Instant::now());
            poll_fn(|cx| self.poll_last_bytes(cx, side, timer.as_mut())).await;
        }
        self.ends.iter().for_each(|end| end.stream.duplex().abort_on_close(outcome.is_err()));

        let (Route { destination, with, port, .. }, far) = (&self.route, &self.ends[1].stream);
        if port.is_local() && with.mode == Mode::Stream {
            let outcome = outcome.map_or_else(
                |cut| format!("stream cut: {}", describe(&cut.error)),
                |()| "stream ended".into(),
            );
            let (node, bytes) = (self.admitted.config.name(), far.received() + far.written());
            log_delivery(node, with.origin.as_ref(), destination, bytes, &outcome);
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>, mut timer: Pin<&mut Sleep>) -> Poll<Result<(), Cut>> {
        self.follow_node().map_err(|why| self.cut(why))?;
        for End { stream, port, .. } in self.ends.iter_mut().filter(|end| !end.flow.is_splicing()) {
            self.admitted.config.apply_fault(*port, stream);
        }
        while timer.as_mut().poll(cx).is_ready() {
            let rest = self.check_ends().map_err(|why| self.cut(&why))?;
            if let Some(side) = self.find_reset() {
                return Poll::Ready(Err(Cut {
                    failed: Some(side),
                    ..self.cut("connection reset")
                }));
            }
            timer.as_mut().reset(Instant::now() + rest);
        }
        let [near, far] = &mut self.ends;
        for _ in 0..STEPS_IN_A_TURN {
            let onward = far.flow.poll_step(cx, &mut near.stream, &mut far.stream, &far.budget);
            let onward = onward.map_err(|broken| Cut::of_flow(broken, Side::Near, Side::Far))?;
            let back = near.flow.poll_step(cx, &mut far.stream, &mut near.stream, &near.budget);
            let back = back.map_err(|broken| Cut::of_flow(broken, Side::Far, Side::Near))?;
            if near.flow.is_closed() && far.flow.is_closed() {
                return Poll::Ready(Ok(()));
            }
            if onward.is_pending() && back.is_pending() {
                return Poll::Pending;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Is ready when all that the `failed` end had sent has reached the other, or that is given up.
    fn poll_last_bytes(
        &mut self,
        cx: &mut Context<'_>,
        failed: Side,
        mut timer: Pin<&mut Sleep>,
    ) -> Poll<()> {
        if self.follow_node().is_err() {
            return Poll::Ready(());
        }
        let [near, far] = &mut self.ends;
        let (source, target) = if failed == Side::Near { (near, far) } else { (far, near) };
        match target.flow.poll_rest(cx, &mut source.stream, &mut target.stream, &target.budget) {
            Poll::Ready(Ok(())) if target.stream.has_bytes_in_flight() => {}
            Poll::Ready(_) => return Poll::Ready(()),
            Poll::Pending => {}
        }
        // It may read only once it has sent everything, so its input is dropped. But one that has
        // been told of a clean end must not find all its writes succeed as well.
        if !target.flow.is_closed()
            && let Poll::Ready(Ok(Some(_))) = target.stream.poll_input(cx)
        {
            cx.waker().wake_by_ref();
        }
        while timer.as_mut().poll(cx).is_ready() {
            target.stream.check_socket();
            let (now, stall) = (Instant::now(), self.admitted.config.limits.stall_timeout);
            match target.progress.check_last_bytes(now.into_std(), target.stream.taken(), stall) {
                Some(rest) => timer.as_mut().reset(now + rest),
                None => return Poll::Ready(()),
            }
        }
        Poll::Pending
    }

    /// Logs why this node ends the stream.
    fn cut(&self, why: &str) -> Cut {
        let Admitted { node, port, .. } = &self.admitted;
        node.context.log.warn(Topic::Stream, *port, format_args!("cut a stream: {why}"));
        Cut { error: io::Error::other(why.to_owned()), failed: None }
    }

    /// Notices a stop, or a reload that would not have let this stream begin.
    fn follow_node(&mut self) -> Result<(), &'static str> {
        let Admitted { node, config, port, from, arrival, .. } = &mut self.admitted;
        if node.context.shutdown.is_stopped() {
            return Err("shutting down");
        }
        if node.context.shutdown.is_draining() && self.route.is_seal_path() {
            return Err("shutting down, so its seal must find another path");
        }
        let Some(new) = node.config_after(config) else { return Ok(()) };
        let before = mem::replace(config, new);
        // A seal's carrier checks its keys.
        let [comes_sealed, goes_sealed] =
            [0, 1].map(|end| self.ends[end].stream.duplex().is_end_to_end());
        let is_sealed = comes_sealed || goes_sealed || self.route.is_seal_path();
        let uses_link =
            [*port, self.route.port].iter().any(|&port| config.spec.neighbour(port).is_some());
        if config.is_sealed() && !before.is_sealed() && uses_link && !is_sealed {
            return Err("a reload demands the seal");
        }
        let keeps_outlet = match self.route.port.is_local() {
            true => {
                self.route.with.mode == Mode::Status
                    || self.route.is_for_fleet()
                    || self.route.is_for_pushes()
                    || config.application(&self.route).is_ok()
            }
            false => goes_sealed || config.keeps_outlet(&before, self.route.port),
        };
        let keeps_target =
            self.target.as_ref().is_none_or(|target| exit::allows(config, &self.route, **target));
        let keeps_caller = match *from {
            Some(from) if *arrival == Arrival::Forward => config.spec.allows(from),
            from => comes_sealed || config.keeps_caller(&before, *port, from),
        };
        if keeps_outlet && keeps_target && keeps_caller {
            Ok(())
        } else {
            Err("a reload no longer allows it")
        }
    }

    /// Fails if an end has stalled or gone, and else says when to look again.
    fn check_ends(&mut self) -> Result<Duration, String> {
        let (config, now) = (&self.admitted.config, Instant::now().into_std());
        let limits = &config.limits;
        let timeouts = TunnelTimeouts {
            stall: limits.stall_timeout,
            link: limits.longest_silence(),
            heartbeat: limits.heartbeat,
        };
        let mut rest = Duration::MAX;
        for End { stream, port, flow, progress, .. } in &mut self.ends {
            stream.check_socket();
            let neighbour = config.peer(*port).filter(|peer| {
                peer.config().spec.has_heartbeat() && !stream.duplex().is_end_to_end()
            });
            // This may end the neighbour's silence.
            let has_arrivals = neighbour.is_some() && stream.check_arrivals() == Progress::Made;
            let end = EndState {
                taken: stream.taken(),
                is_blocked: flow.is_blocked(stream),
                is_retransmitting: stream.is_retransmitting(),
                silence: neighbour.map(|peer| peer.health.silence()),
                has_arrivals,
            };
            let next = progress.check(now, end, timeouts);
            rest = rest.min(next.map_err(|fault| format!("port {port} {fault}"))?);
        }
        Ok(rest)
    }

    /// An end that is not being read shows its reset in no other way. One that had finished
    /// sending may only have closed, so all that it sent is passed on first.
    fn find_reset(&self) -> Option<Side> {
        let [near, far] = &self.ends;
        let has_reset = |source: &End, target: &End| {
            if target.flow.is_closed() {
                source.stream.duplex().is_aborted() && target.stream.has_delivered_all()
            } else {
                target.flow.is_blocked(&target.stream) && source.stream.is_input_cut()
            }
        };
        if has_reset(near, far) {
            return Some(Side::Near);
        }
        has_reset(far, near).then_some(Side::Far)
    }
}
