//! The task of one seal: it moves the bytes, watches the path, and replaces one that is lost.

use std::{
    future::poll_fn,
    io, mem,
    pin::{Pin, pin},
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, Sleep, sleep},
};

use super::dial::{Found, PathFinder, suspect};
use crate::{
    engine::{Backoff, Liveness, Resumable, SealError, SealSide, Watch},
    node::{config::RuntimeConfig, connection::QUIET, state::Node},
    protocol::{Hello, Port},
    seal::{Path, Seal},
    telemetry::{PortMetrics, Topic},
    transport::{BoxFuture, Progress, describe_failure},
};

/// After so many steps with no wait, other tasks get the thread.
const STEPS_IN_A_TURN: usize = 16;

pub(super) struct Carrier {
    node: Arc<Node>,
    config: Arc<RuntimeConfig>,
    seal: Arc<Seal>,
    /// In the node's list of seals.
    key: usize,
    side: SealSide,
    /// That of the latest path.
    hello: Hello,
    path: Option<Box<Path>>,
    /// Of the latest path, which the metrics count the seal on.
    port: Port,
    metrics: Option<Arc<PortMetrics>>,
    liveness: Liveness,
    /// Since when the other end has not been heard, and the pauses between paths that fail too.
    outage: Option<(Instant, Backoff)>,
    redial: Option<BoxFuture<Found>>,
    /// Since when the session has gone.
    lingering: Option<(Instant, OwnedSemaphorePermit)>,
}

impl Carrier {
    /// Carries `seal` on a task of its own, starting with `path`.
    pub(super) fn spawn(
        node: Arc<Node>,
        config: Arc<RuntimeConfig>,
        seal: Arc<Seal>,
        hello: Hello,
        path: Box<Path>,
    ) {
        let mut carrier = Box::new(Self {
            node: node.clone(),
            config,
            key: node.seals.list(seal.clone()),
            side: seal.with_machine(|machine| machine.side()),
            seal,
            hello,
            port: path.port,
            path: Some(path),
            metrics: None,
            liveness: Liveness::new(hello.heartbeat, hello.idle, Instant::now().into_std()),
            outage: None,
            redial: None,
            lingering: None,
        });
        carrier.count_on(Some(carrier.port));
        node.context.shutdown.spawn_with_grace(async move {
            let mut timer = pin!(sleep(Duration::ZERO));
            poll_fn(|cx| carrier.poll(cx, timer.as_mut())).await;
            let path = carrier.path.take();
            drop(carrier);
            if let Some(path) = path {
                Box::pin(path.close(&[], QUIET)).await;
            }
        });
    }

    fn poll(&mut self, cx: &mut Context<'_>, mut timer: Pin<&mut Sleep>) -> Poll<()> {
        loop {
            match self.poll_round(cx, timer.as_mut()) {
                Ok(Poll::Ready(Progress::Made)) => {}
                Ok(Poll::Ready(Progress::Stalled)) if self.is_over() => return Poll::Ready(()),
                Ok(_) => return Poll::Pending,
                Err(cut) => {
                    self.give_up(cut);
                    return Poll::Ready(());
                }
            }
        }
    }

    /// Progress asks for another round. It is pending while there is more to send.
    fn poll_round(
        &mut self,
        cx: &mut Context<'_>,
        mut timer: Pin<&mut Sleep>,
    ) -> Result<Poll<Progress>, SealError> {
        self.follow_node()?;
        self.poll_new_path(cx);
        let flushed = match self.poll_exchange(cx) {
            Poll::Ready(Err(error)) => {
                self.lose_path(&describe_failure(&error));
                return Ok(Poll::Ready(Progress::Made));
            }
            flushed => flushed.map(|_| Progress::Stalled),
        };
        let Some(deadline) = self.check_time()? else { return Ok(Poll::Ready(Progress::Made)) };
        // A deadline that has only moved away is left to pass, which spares a reset for each read.
        if deadline < timer.deadline() || timer.is_elapsed() {
            timer.as_mut().reset(deadline);
        }
        if timer.poll(cx).is_ready() {
            return Ok(Poll::Ready(Progress::Made));
        }
        Ok(flushed)
    }

    fn is_over(&self) -> bool {
        self.seal.with_machine(|machine| machine.is_over())
    }

    /// Notices a reload, before any more bytes pass.
    fn follow_node(&mut self) -> Result<(), SealError> {
        let Some(new) = self.node.config_after(&self.config) else { return Ok(()) };
        let before = mem::replace(&mut self.config, new);
        if !self.config.keeps_seal(&before, &self.seal.far) {
            return Err(SealError::Revoked);
        }
        match &mut self.path {
            Some(path) if self.config.keeps_link(&before, path.port) => {
                self.config.apply_fault(path.port, &mut path.raw);
            }
            Some(_) => self.lose_path("a reload has changed its link"),
            None => {}
        }
        Ok(())
    }

    fn poll_new_path(&mut self, cx: &mut Context<'_>) {
        let mut path = self.seal.poll_offered_path(cx);
        if let Some(redial) = &mut self.redial
            && let Poll::Ready((dialled, course)) = redial.as_mut().poll(cx)
        {
            self.redial = None;
            self.seal.set_course(Some(course));
            path = Some(dialled);
        }
        let Some(path) = path else { return };
        self.start_outage();
        let progress = self.seal.with_machine(|machine| {
            machine.on_new_path();
            machine.progress()
        });
        let (now, longest) = (Instant::now().into_std(), self.config.limits.link_timeout);
        self.liveness.on_new_path(now, progress, longest);
        self.port = path.port;
        self.path = Some(path);
    }

    /// Moves bytes both ways. It is ready once the path has taken all that there is to send.
    fn poll_exchange(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        for _ in 0..STEPS_IN_A_TURN {
            let Some(path) = &mut self.path else { return Poll::Ready(Ok(())) };
            let received = self.seal.poll_receive(cx, path)?;
            let sent = self.seal.poll_transmit(cx, path)?;
            if received == Progress::Made {
                self.liveness.on_bytes(Instant::now().into_std());
                if self.outage.is_some() && self.seal.with_machine(|machine| machine.is_in_step()) {
                    self.end_outage();
                }
            } else if sent != Poll::Ready(Progress::Made) {
                return sent.map(|_| Ok(()));
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Acts on a deadline that has passed, or else gives the next.
    fn check_time(&mut self) -> Result<Option<Instant>, SealError> {
        let now = Instant::now();
        let mut next = now + self.config.limits.resume_timeout;
        if self.path.is_some() {
            let may_rest = self.liveness.may_rest();
            if may_rest {
                self.liveness
                    .on_count(now.into_std(), self.seal.with_machine(|machine| machine.traffic()));
            }
            match self.liveness.check(now.into_std()) {
                Watch::WaitUntil(time) => next = time.into(),
                Watch::Beat => {
                    self.seal.with_machine(Resumable::on_beat);
                    if may_rest {
                        self.seal.with_machine(Resumable::ping);
                    }
                    return Ok(None);
                }
                Watch::Silent(time) => {
                    self.lose_path(&format!("nothing came for {time:.1?}"));
                    return Ok(None);
                }
            }
        }
        for (since, longest) in
            [self.check_lingering(now)?, self.check_outage()?].into_iter().flatten()
        {
            if now >= since + longest {
                return Err(SealError::NoPath(longest));
            }
            next = next.min(since + longest);
        }
        Ok(Some(next))
    }

    /// Since when the seal has waited for a path, and how long it may.
    fn check_outage(&self) -> Result<Option<(Instant, Duration)>, SealError> {
        let Some((since, _)) = &self.outage else { return Ok(None) };
        // A node that drains lets no path in, and dials none for a session that has gone.
        let is_wanted = self.side == SealSide::First && self.lingering.is_none();
        if !is_wanted && self.node.context.shutdown.is_draining() {
            return Err(SealError::PathLost);
        }
        Ok(Some((*since, self.seal.patience()?)))
    }

    /// Since when the seal has had no session, and how long it may go on sending.
    fn check_lingering(&mut self, now: Instant) -> Result<Option<(Instant, Duration)>, SealError> {
        if self.lingering.is_none() && self.seal.with_machine(|machine| machine.is_closed()) {
            self.lingering = Some((now, self.node.seals.linger().ok_or(SealError::Aborted)?));
        }
        let Some((since, _)) = self.lingering else { return Ok(None) };
        let patience = self.seal.patience().unwrap_or_default();
        Ok(Some((since, patience.max(self.config.limits.link_timeout))))
    }

    fn lose_path(&mut self, why: &str) {
        self.path = None;
        if self.is_over() {
            return;
        }
        let far = self.seal.far.clone();
        if self.outage.is_none() {
            let event = format!("a seal with {far} has lost its path: {why}");
            self.node.context.log.warn(Topic::Seal, self.port, event);
        }
        let pause = self.start_outage();
        if self.side == SealSide::Last {
            return;
        }
        if let Some(course) = self.seal.course() {
            suspect(&self.node, &self.config, &far, &course);
        }
        self.seal.set_course(None);
        self.hello.generation += 1;
        let (node, config) = (self.node.clone(), self.config.clone());
        let finder = PathFinder { node, config, last: far, hello: self.hello };
        self.redial = Some(Box::pin(async move {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            finder.resume().await
        }));
    }

    /// Gives the pause before the next dial, which is none at the start of an outage.
    fn start_outage(&mut self) -> Duration {
        if let Some((_, pauses)) = &mut self.outage {
            return pauses.pause(fastrand::f32());
        }
        self.node.seals.waiting.fetch_add(1, Relaxed);
        self.outage = Some((Instant::now(), Backoff::new(self.config.limits.heartbeat)));
        Duration::ZERO
    }

    fn end_outage(&mut self) {
        let Some((since, _)) = self.outage.take() else { return };
        self.node.seals.waiting.fetch_sub(1, Relaxed);
        self.node.seals.moves.fetch_add(1, Relaxed);
        self.count_on(Some(self.port));
        if let Some(metrics) = &self.metrics {
            metrics.seal_moves.inc();
        }
        let (far, pause) = (&self.seal.far, since.elapsed());
        let event = format!("a seal with {far} has moved to a new path, after {pause:.1?}");
        self.node.context.log.warn(Topic::Move, self.port, event);
    }

    fn give_up(&mut self, cut: SealError) {
        if self.lingering.is_none() && cut != SealError::PathLost {
            let event = format!("cut a seal with {}: {cut}", self.seal.far);
            self.node.context.log.warn(Topic::Seal, self.port, event);
        }
        self.seal.abandon(cut);
        self.path = None;
    }

    /// Moves the seal in the metrics to `port`.
    fn count_on(&mut self, port: Option<Port>) {
        if let Some(metrics) = self.metrics.take() {
            metrics.seals.dec();
        }
        self.metrics = port.and_then(|port| self.node.context.metrics(port));
        if let Some(metrics) = &self.metrics {
            metrics.seals.inc();
        }
    }
}

impl Drop for Carrier {
    fn drop(&mut self) {
        self.seal.abandon(SealError::Aborted);
        self.count_on(None);
        let seals = &self.node.seals;
        seals.unlist(self.key);
        seals.waiting.fetch_sub(self.outage.is_some().into(), Relaxed);
        if self.side == SealSide::Last {
            seals.remove(&self.seal, self.hello, self.config.limits.resume_timeout);
        }
    }
}
