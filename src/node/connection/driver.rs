//! The loop of a connection's task: input to the engine, its actions to the outlet, answers back.
//!
//! Each round makes these calls, in this order:
//!
//! 1. `poll_opening` brings the answer to a `TO`. The engine may then make this a tunnel.
//! 2. `follow_node` notices a drain or a reload.
//! 3. `poll_answers` brings the outlet's answers, and notices that its path has failed.
//! 4. `poll_input` reads, and carries out the engine's action for each frame.
//! 5. `Outlet::poll_write` and `poll_replies` write what the round has queued.
//!
//! After a round with no progress, `poll_deadlines` sets the timer, and the task rests.

use std::{
    future::poll_fn,
    mem,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use tracing::{Instrument, Span};

use super::{
    Admitted, Arrival,
    client::{Client, MOST_UNSENT},
    opener::Opener,
    outlet::Outlet,
    timer::Timer,
    tunnel,
    waits::Waits,
};
use crate::{
    app::Receiver,
    engine::{
        Accepted, Action, AfterReload, ClientCheck, Decoded, Downstream, Failure, Ingress, Offered,
        Output, Phase, Remedy, Route, Timeouts, Wait, shutting_down,
    },
    node::config::PortTarget,
    peer::Upstream,
    protocol::{Caller, Frame, Notice, Reply},
    telemetry::{ConnectionMetrics, Topic},
    transport::{
        BoxFuture, BufferedStream, Input, Progress, ReadBudget, Reservation, can_leave_tls,
    },
};

/// After so many rounds with no wait, other tasks get the thread.
const ROUNDS_IN_A_TURN: usize = 16;

/// A client that has said nothing for this long has no input in flight to cause a reset.
pub(in crate::node) const QUIET: Duration = Duration::from_millis(100);

/// Serves `stream` on a task of its own.
pub(in crate::node) fn spawn(admitted: Admitted, stream: BufferedStream) {
    let node = admitted.node.clone();
    // Boxed, so that the task holds the state once and not again in each stage of the future.
    let mut connection = Box::new(Connection::new(admitted, stream));
    node.context.shutdown.tasks.spawn(async move {
        connection.admitted.permit.wake_this_task().await;
        match poll_fn(|cx| connection.poll(cx)).await {
            Ending::Graceful => connection.close().await,
            Ending::Abrupt => {}
            Ending::Tunnel => connection.tunnel().await,
        }
    });
}

struct Connection {
    admitted: Admitted,
    state: Downstream,
    client: Client,
    outlet: Outlet,
    /// Input rests until this pending operation is over.
    opening: Option<BoxFuture<Opened>>,
    timer: Timer,
    /// Of the port that the latest session went to.
    read_budget: Option<Arc<ReadBudget>>,
    /// For the last read, while it waits for the outlet.
    reserved: Option<Reservation>,
    /// Of the latest session, if the log wants it.
    span: Option<Box<Span>>,
}

/// What an opening brings back.
struct Opened {
    route: Box<Route>,
    offered: Offered<Outlet>,
    /// The old session, if the offer has followed on its connection and was refused.
    old: Option<Box<Upstream>>,
    /// Of the body that waits for the outlet.
    label: Option<Box<[u8]>>,
}

enum Ending {
    Graceful,
    Abrupt,
    Tunnel,
}

impl Connection {
    fn new(admitted: Admitted, stream: BufferedStream) -> Self {
        let Admitted { node, config, permit, port, arrival, .. } = &admitted;
        let (context, limits) = (&node.context, &config.limits);
        let receiver = match config.behind(*port) {
            Some(PortTarget::Terminal(terminal)) => {
                Some(Box::new(Receiver::new(terminal.clone(), permit.serial)))
            }
            _ => None,
        };
        let telemetry = context.telemetry.as_ref();
        let metrics = telemetry.and_then(|to| ConnectionMetrics::new(to, &context.name, *port));
        let metrics =
            metrics.map(|metrics| metrics.recorded(permit.serial, *arrival == Arrival::Forwarder));
        let ingress = match arrival {
            Arrival::Forwarder => Ingress { caller: Caller::Forwarder, ..config.ingress(*port) },
            Arrival::Seal => Ingress { caller: Caller::Seal, ..config.ingress(*port) },
            Arrival::Port | Arrival::Forward => config.ingress(*port),
        };
        Self {
            state: Downstream::new(ingress, limits.line, limits.message),
            client: Client {
                stream: match config.peer(*port) {
                    // Its bytes are counted on its paths.
                    _ if *arrival == Arrival::Seal => stream,
                    Some(peer) => peer.metered(stream),
                    None => context.metered(*port, stream),
                },
                port: *port,
                log: context.log.clone(),
                receiver,
                metrics: metrics.map(Box::new),
                has_typed_telnet: false,
                write_closed: false,
                is_due: false,
            },
            outlet: Outlet::None,
            opening: None,
            timer: Timer::default(),
            read_budget: None,
            reserved: None,
            span: None,
            admitted,
        }
    }

    /// The permit is held until the socket is closed.
    fn close(mut self: Box<Self>) -> BoxFuture<()> {
        self.state.say_closed(&mut self.client);
        let (stream, permit) = (self.client.stream, self.admitted.permit);
        Box::pin(async move {
            stream.close(QUIET).await;
            drop(permit);
        })
    }

    fn tunnel(self: Box<Self>) -> BoxFuture<()> {
        let Self { admitted, state, client: Client { stream, metrics, .. }, outlet, span, .. } =
            *self;
        let span = span.map_or(Span::none(), |span| *span);
        let route = state.session().route().expect("a tunnel is a session").clone();
        let tunnel = Box::pin(tunnel::run(admitted, route, stream, outlet).instrument(span));
        Box::pin(async move {
            tunnel.await;
            // They have kept the session in the metrics and on the map.
            drop(metrics);
        })
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Ending> {
        if self.admitted.node.context.shutdown.is_stopped() {
            self.abort();
            return Poll::Ready(Ending::Abrupt);
        }
        for _ in 0..ROUNDS_IN_A_TURN {
            let span = self.span.clone();
            let _entered = span.as_deref().map(Span::enter);
            let mut progress = self.poll_opening(cx);
            if self.state.phase() == Phase::Tunnel {
                return Poll::Ready(Ending::Tunnel);
            }
            // Nobody is left to take the output, so the program is stopped.
            if self.client.write_closed && self.state.session().is_call() {
                return Poll::Ready(Ending::Abrupt);
            }
            self.follow_node();
            progress |= self.poll_answers(cx);
            progress |= self.poll_input(cx);
            progress |= self.outlet.poll_write(cx);
            progress |= self.poll_replies(cx, progress);
            self.reserve_last_read();
            if progress == Progress::Made {
                continue;
            }
            if self.is_finished() {
                let is_abrupt = self.client.write_closed;
                return Poll::Ready(if is_abrupt { Ending::Abrupt } else { Ending::Graceful });
            }
            if self.poll_deadlines(cx) == Progress::Stalled {
                return Poll::Pending;
            }
        }
        _ = self.poll_replies(cx, Progress::Stalled);
        // A flood in one direction must not hide a silence in the other.
        _ = self.poll_deadlines(cx);
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Writes to the client, unless more replies are about to come: a write costs more than all
    /// else that a command needs. `round` is what the rest of this round has done.
    fn poll_replies(&mut self, cx: &mut Context<'_>, round: Progress) -> Progress {
        let may_wait = !self.client.is_due && self.client.keeps_up();
        if may_wait && (round == Progress::Made || self.waits().holds_replies()) {
            return Progress::Stalled;
        }
        self.client.poll_write(cx)
    }

    /// Counts the last read against the outlet's port for as long as it may be kept somewhere.
    fn reserve_last_read(&mut self) {
        let stream = &self.client.stream;
        if stream.unread() == 0 && self.outlet.has_room() {
            self.reserved = None;
        } else if let (None, Some(budget)) = (&self.reserved, &self.read_budget) {
            self.reserved = budget.reserve(stream.last_read());
        }
    }

    fn is_finished(&self) -> bool {
        self.state.phase() == Phase::Finishing
            && matches!(self.outlet, Outlet::None)
            && self.client.stream.is_flushed()
    }

    /// Notices a drain or a reload.
    fn follow_node(&mut self) {
        let Admitted { node, config, port, from, arrival, .. } = &mut self.admitted;
        if node.context.shutdown.is_draining() {
            self.state.drain();
        }
        let Some(new) = node.config_after(config).filter(|_| self.opening.is_none()) else {
            return;
        };
        let before = mem::replace(config, new);
        self.state.set_limits(config.limits.line, config.limits.message);
        config.apply_fault(*port, &mut self.client.stream);
        match &mut self.outlet {
            Outlet::None => {}
            Outlet::Local(deliveries) => deliveries.set_limits(config.limits.clone()),
            Outlet::Upstream(upstream) => upstream.follow_fault(),
        }
        // A seal's carrier checks its keys.
        let keeps_caller = *arrival == Arrival::Seal || config.keeps_caller(&before, *port, *from);
        let involves_seal = config.is_sealed() || self.outlet.is_sealed();
        let keeps_outlet = |port| !involves_seal && config.keeps_outlet(&before, port);
        match self.state.session().after_reload(&config.router(), keeps_caller, keeps_outlet) {
            AfterReload::GoesOn => {}
            AfterReload::Reopens => self.state.mark_stale(),
            AfterReload::Closes(refusal) => {
                self.refuse_body(refusal);
                self.finish();
            }
        }
    }

    fn poll_input(&mut self, cx: &mut Context<'_>) -> Progress {
        if !self.waits().wants_input() {
            return Progress::Stalled;
        }
        let Self { state, client, outlet, read_budget, reserved, .. } = self;
        if let Some(budget) = read_budget {
            client.stream.set_read_size(budget.read_size());
        }
        let received = client.stream.received();
        let mut relayed = false;
        let input = match outlet.upstream_mut() {
            Some(upstream) => client.stream.poll_relay(cx, &mut upstream.stream, |input| {
                let run = state.relay(input, &mut upstream.state);
                relayed = !run.bytes().is_empty();
                if let Some(metrics) = &mut client.metrics {
                    metrics.relayed(&run);
                }
            }),
            None => client.stream.poll_input(cx),
        };
        if client.stream.received() > received {
            *reserved = None;
        }
        match input {
            Poll::Ready(Ok(Some(input))) => {
                let mut progress = self.take_frames(cx, input);
                progress |= Progress::made_if(relayed);
                progress
            }
            Poll::Pending if self.state.phase() == Phase::Serving || self.has_work_in_flight() => {
                Progress::Stalled
            }
            Poll::Pending | Poll::Ready(Ok(None) | Err(_)) => {
                self.finish();
                Progress::Made
            }
        }
    }

    fn has_work_in_flight(&self) -> bool {
        !self.state.is_settled() || self.client.receiver.as_deref().is_some_and(Receiver::is_needed)
    }

    /// Acts on the frames of `input`, and keeps what must wait.
    fn take_frames(&mut self, cx: &mut Context<'_>, mut input: Input) -> Progress {
        let length = input.bytes().len();
        let needs_input = input.parse(|rest| {
            loop {
                // An opening may have the outlet, and bring it back.
                if !self.outlet.is_open() && self.opening.is_none() {
                    self.state.mark_stale();
                }
                let wire = *rest;
                let frame = match self.state.decode(rest) {
                    Decoded::Frame(frame) => frame,
                    stop => return stop == Decoded::NeedsInput,
                };
                self.take_frame(cx, frame, &wire[..wire.len() - rest.len()]);
                let has_room = match &mut self.outlet {
                    // What is already read may as well be queued.
                    Outlet::Upstream(upstream) => {
                        let run = self.state.relay(rest, &mut upstream.state);
                        upstream.stream.send(cx, run.bytes());
                        self.client.measure(|metrics| metrics.relayed(&run));
                        true
                    }
                    outlet => outlet.has_room(),
                };
                if !has_room || !self.client.keeps_up() {
                    return false;
                }
            }
        });
        let progress = Progress::made_if(needs_input || input.bytes().len() < length);
        if needs_input {
            self.client.stream.keep_fragment(input);
        } else {
            self.client.stream.keep(input);
        }
        progress
    }

    fn take_frame(&mut self, cx: &Context<'_>, frame: Frame<&[u8]>, wire: &[u8]) {
        let Self { admitted: Admitted { config, .. }, state, client, .. } = self;
        if !client.on_frame(cx, frame, wire) {
            return;
        }
        let action = match frame {
            Frame::Body { chunk, last } => state.chunk(config.name(), chunk, last, client),
            Frame::Command(command) => state.command(&config.router(), command, client),
        };
        self.act(action);
    }

    fn act(&mut self, action: Action<'_>) {
        match action {
            Action::None => {}
            Action::Open { route, may_follow } => {
                let span = self.admitted.span(&route);
                self.span = (!span.is_disabled()).then(|| Box::new(span));
                let last = if may_follow { self.outlet.take_to_follow() } else { Outlet::None };
                self.open(route, last, None);
            }
            Action::Reopen(route, label) => {
                self.outlet.release();
                self.open(route, Outlet::None, label.map(Box::from));
            }
            Action::BeginBody(label) => self.outlet.begin_body(label),
            Action::Write { chunk, last, size } => self.outlet.write_body(chunk, last, size),
            Action::AbortBody => self.outlet.abort_body(),
            Action::Close => self.close_session(),
            Action::AbortAndClose => {
                self.outlet.abort_body();
                self.close_session();
            }
        }
    }

    fn open(&mut self, mut route: Box<Route>, last: Outlet, label: Option<Box<[u8]>>) {
        let mut opener = Opener::new(&self.admitted, &self.client.stream, last);
        self.opening = Some(Box::pin(async move {
            let offered = opener.open(&mut route).await;
            Opened { route, offered, old: opener.follows, label }
        }));
    }

    fn poll_opening(&mut self, cx: &mut Context<'_>) -> Progress {
        let opened = self.opening.as_mut().map(|opening| opening.as_mut().poll(cx));
        let Some(Poll::Ready(Opened { mut route, offered, old, label })) = opened else {
            return Progress::Stalled;
        };
        self.opening = None;
        let config = &self.admitted.config;
        let answer = match offered {
            Ok(Accepted { mut reply, over }) => {
                route.with.leaves_tls &=
                    route.is_seal_path() && can_leave_tls(self.client.stream.duplex());
                reply.leaves_tls = route.with.leaves_tls;
                self.outlet.release();
                self.outlet = over;
                self.read_budget = Some(config.budgets(route.port).reads);
                reply
            }
            Err(refusal) => {
                if let Some(old) = old {
                    self.outlet = Outlet::Upstream(old);
                }
                refusal
            }
        };
        let (node, port) = (config.name(), route.port.number());
        tracing::debug!(%node, port, "TO:{} is answered {answer}", route.destination);
        let is_for_to = self.state.is_opening_for_to();
        let is_sealed = self.admitted.arrival == Arrival::Seal || self.outlet.is_sealed();
        self.client.measure(|metrics| metrics.offered(&route, &answer, is_for_to, is_sealed));
        let action = self.state.opened(node, *route, answer, label.as_deref(), &mut self.client);
        if self.state.phase() == Phase::Tunnel || self.state.session().is_call() {
            self.client.measure(ConnectionMetrics::leaves_commands);
        }
        self.act(action);
        Progress::Made
    }

    /// Passes back what the outlet has answered, and lets go of one that has nothing more to do.
    fn poll_answers(&mut self, cx: &mut Context<'_>) -> Progress {
        let Self { admitted: Admitted { config, .. }, state, client, outlet, .. } = self;
        let mut progress = Progress::Stalled;
        while client.keeps_up() {
            if let Some(frame) = outlet.poll_output(cx) {
                frame.encode(client.stream.queue());
                progress = Progress::Made;
                continue;
            }
            let most = state.answers_wanted().min(MOST_UNSENT as u64 / 4);
            match outlet.poll_answer(cx, most, config.limits.reply_line()) {
                Poll::Ready(Some(answer)) => state.answered(config.name(), answer, client),
                Poll::Ready(None) => {
                    state.on_path_failed(client);
                    outlet.release();
                }
                Poll::Pending => break,
            }
            if state.is_settled() && state.session().route().is_none() {
                client.measure(ConnectionMetrics::session_closed);
                outlet.release();
            }
            progress = Progress::Made;
        }
        client.is_due |= progress == Progress::Made && client.stream.unsent() > 0;
        if outlet.upstream().is_some_and(Upstream::is_stale) {
            state.on_path_failed(client);
        }
        progress
    }

    fn waits(&self) -> Waits<'_> {
        let Self { admitted, state, client, outlet, .. } = self;
        Waits { state, client, outlet, is_orphan: admitted.permit.is_orphan() }
    }

    /// Sets the timer for the first deadline, or acts on one that has passed.
    fn poll_deadlines(&mut self, cx: &mut Context<'_>) -> Progress {
        let (limits, waits) = (&self.admitted.config.limits, self.waits());
        let timeouts = Timeouts {
            stall: limits.stall_timeout,
            delivery: limits.delivery_timeout,
            link: limits.link_timeout,
            hops: self.state.hops(),
            may_abandon: waits.may_abandon_upstream(),
            is_dropping: !self.state.is_carrying(),
        };
        let progress = Wait::ALL.map(|wait| waits.progress(wait));
        let Poll::Ready(wait) = self.timer.poll_expired(cx, progress, &timeouts) else {
            return Progress::Stalled;
        };
        let (remedy, warning) = timeouts.expired(wait);
        if let Some(warning) = warning {
            self.client.log.warn(Topic::Stall, self.client.port, warning);
        }
        match remedy {
            Remedy::SendReplies => self.client.is_due = true,
            Remedy::CheckStreams => self.check_streams(),
            Remedy::BecomeReceiver => self.client.become_receiver(cx),
            Remedy::FailOutlet(failure) => self.outlet.fail(failure),
            Remedy::RefuseBody(refusal) => self.refuse_body(refusal),
            Remedy::Finish => self.finish(),
            Remedy::DropClient | Remedy::AbandonOutlet => {
                if remedy == Remedy::AbandonOutlet {
                    self.outlet = Outlet::None;
                }
                self.client.close_writing();
                self.finish();
            }
        }
        Progress::Made
    }

    /// Catches up with what the streams know, and have not woken the task for.
    fn check_streams(&mut self) {
        if let Some(upstream) = self.outlet.upstream_mut() {
            upstream.stream.check_socket();
        }
        let Admitted { config, permit, port, arrival, .. } = &mut self.admitted;
        let (session, stream) = (self.state.session(), &mut self.client.stream);
        stream.check_socket();
        _ = stream.check_arrivals();
        let has_gone = self.client.write_closed || stream.duplex().is_aborted();
        match self.state.check_client(has_gone, stream.is_flushed()) {
            ClientCheck::Nothing => {}
            ClientCheck::EndCall => self.client.close_writing(),
            ClientCheck::Orphan => permit.make_orphan(config.limits.connections),
            ClientCheck::SayBusy => self.client.notice(Notice::Busy),
        }
        let longest = config.limits.longest_silence();
        let is_silent = *arrival != Arrival::Seal
            && config.peer(*port).is_some_and(|peer| peer.health.silence() >= longest);
        if is_silent && session.takes_notices() && self.waits().progress(Wait::BodyBytes).is_some()
        {
            let event = "dropped a body, because its link has been silent for the link_timeout";
            self.client.log.warn(Topic::Link, self.client.port, event);
            self.finish();
        }
    }

    /// Sends `QUIT` where the session went.
    fn close_session(&mut self) {
        self.client.measure(ConnectionMetrics::session_closed);
        if self.state.is_settled() { self.outlet.release() } else { self.outlet.quit() }
    }

    /// Answers the body in progress, if there is one, and delivers none of it.
    fn refuse_body(&mut self, refusal: Reply) {
        let action = self.state.refuse_body(self.admitted.config.name(), refusal, &mut self.client);
        self.act(action);
    }

    fn finish(&mut self) {
        if let Some(receiver) = &mut self.client.receiver {
            receiver.stop_receiving();
        }
        self.opening = None;
        let action = self.state.finish();
        self.act(action);
    }

    /// Tells a sender in mid-body, if the socket takes it at once, that it may safely send again.
    fn abort(&mut self) {
        self.refuse_body(shutting_down());
        self.outlet.fail(Failure::ShuttingDown);
        _ = self.poll_answers(&mut Context::from_waker(Waker::noop()));
        self.client.stream.flush_now();
    }
}
