//! The end of a link that dials its control connection, and dials again whenever that ends.

use std::{hash::BuildHasher, iter, time::Duration};

use fastrand::Rng;
use foldhash::fast::FixedState;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::{
    Link,
    beating::{Duties, Ended, beat, linger},
};
use crate::{
    engine::{Backoff, Failure, Heartbeat, LinkState},
    network::Dials,
    node::admission::admit_spare,
    peer::{MOST_SPARES, lost},
    protocol::{Code, Greeting, Purpose, write_line},
    telemetry::Topic,
    transport::{BufferedStream, within},
};

/// Keeps the link's control connection up until the link is stopped.
pub(super) async fn keep_up(link: Link) {
    let Link { node, peer, stop } = &link;
    let interval = peer.config().limits.heartbeat;
    // Jitter must differ between links, and need not between runs.
    let mut random =
        Rng::with_seed(FixedState::default().hash_one((&node.context.name, peer.port)));
    let mut backoff = Backoff::new(interval);
    // It shows the neighbour which process has come back, so the first greeting needs none.
    let mut runs = iter::once(None).chain(iter::repeat(Some(fastrand::u64(..))));
    loop {
        let purpose = Purpose::Control {
            interval,
            run: runs.next().flatten(),
            idle: peer.config().limits.idle_beat(),
        };
        let (start, was_silent) = (Instant::now(), peer.health.state().refusal().is_some());
        let mut unanswered = None;
        let greeted = tokio::select! {
            biased;
            () = stop.cancelled() => {
                // The neighbour may have taken it already.
                if let Some(stream) = unanswered {
                    linger(&link, stream, interval);
                }
                return;
            }
            () = peer.health.redial.notified(), if was_silent => continue,
            greeted = Box::pin(greet(&link, purpose, &mut unanswered)) => greeted,
        };
        drop(unanswered);
        match greeted {
            Ok(Some(stream)) => match watch(&link, stream, interval).await {
                Ended::Stopped => return,
                // The next dial shows whether more than this connection has failed.
                Ended::Lost(_) if start.elapsed() >= interval => backoff = Backoff::new(interval),
                ended @ Ended::Silent(_) => {
                    backoff = Backoff::new(interval);
                    link.set_state(LinkState::Silent(ended.to_string().into()));
                }
                ended => link.set_state(LinkState::Refused(ended.to_string().into())),
            },
            Ok(None) => link.set_state(LinkState::Unwatched),
            Err(failure) => on_failed_dial(&link, &failure, start.elapsed(), interval),
        }

        // A hub that is too busy to answer must not be dialled again at once by all its devices.
        let is_outbound = peer.config().spec.dials == Dials::ThisEnd;
        let start = if is_outbound { Instant::now() } else { start };
        let pause = async {
            tokio::select! {
                biased;
                () = peer.health.redial.notified() => {}
                () = sleep_until(start + backoff.pause(random.f32())) => {}
            }
            peer.health.until(|state| (*state != LinkState::Unwatched).then_some(())).await;
        };
        if stop.run_until_cancelled(pause).await.is_none() {
            return;
        }
    }
}

fn on_failed_dial(link: &Link, failure: &Failure, elapsed: Duration, interval: Duration) {
    let (health, new) =
        (&link.peer.health, LinkState::after_failed_dial(failure, elapsed, interval));
    let is_busy = health.data.get().elapsed() < Heartbeat::silence(interval);
    match (health.state(), &new) {
        // A slow link that is full of data is not down.
        (LinkState::Up, LinkState::Silent(_)) if is_busy => {}
        // A session has got through meanwhile, to a peer that may take one connection at a time.
        (LinkState::Unwatched, _) => {}
        _ => link.set_state(new),
    }
}

/// A connection with the greeting for `purpose` sent.
async fn dial(link: &Link, purpose: Purpose) -> Result<BufferedStream, Failure> {
    let (Link { node, peer, .. }, config) = (link, link.peer.config());
    let mut stream = match purpose {
        Purpose::Control { .. } => peer.dial(&config, config.limits.answer_timeout).await?,
        Purpose::Spare => peer.dial_for_spare(&config).await?,
    };
    let greeting = Greeting { node: node.context.name.clone(), port: peer.port, purpose };
    write_line(greeting, stream.queue());
    within(config.limits.connect_timeout, "no connection", stream.flush()).await.map_err(lost)?;
    Ok(stream)
}

/// `None` for a neighbour that keeps no heartbeat: a released node, or somebody's own proxy.
/// The connection is in `unanswered` meanwhile, so that it outlives a greeting that is cancelled.
async fn greet(
    link: &Link,
    purpose: Purpose,
    unanswered: &mut Option<BufferedStream>,
) -> Result<Option<BufferedStream>, Failure> {
    let (stream, config) = (unanswered.insert(dial(link, purpose).await?), link.peer.config());
    let answer = stream.decode(Greeting::decode_answer);
    let answer =
        within(config.limits.connect_timeout, "no answer", answer).await.map_err(lost)??;
    let Some(reply) = answer else { return Ok(unanswered.take()) };
    let refused = |why: &str| Err(Failure::Connect(why.trim_start_matches("-- ").into()));
    match reply.code {
        Code::OverLimit => Err(Failure::OverLimit),
        Code::Unreachable => refused(reply.reason().unwrap_or("the peer refused the link")),
        _ if config.spec.dials == Dials::ThisEnd => {
            refused("the peer does not know `outbound` links, so it cannot reach this node")
        }
        _ => Ok(None),
    }
}

async fn watch(link: &Link, stream: BufferedStream, interval: Duration) -> Ended {
    let is_outbound = link.peer.config().spec.dials == Dials::ThisEnd;
    // They are dropped with the control connection.
    let mut spares = JoinSet::new();
    let open_spares = |count: usize| {
        while spares.try_join_next().is_some() {}
        let room = if is_outbound { 2 * MOST_SPARES - spares.len() } else { 0 };
        (0..count.min(room)).for_each(|_| _ = spares.spawn(offer_spare(link.clone())));
    };
    let (origin, now) = (link.node.context.started.into(), Instant::now().into());
    let heartbeat =
        Heartbeat::dialling(interval, origin, now).with_rest(link.peer.config().limits.idle_beat());
    beat(link, stream, heartbeat, Duties { shows_health: true, open_spares }).await
}

/// Opens a connection, and serves it as any other once the neighbour starts a session on it.
async fn offer_spare(link: Link) {
    let Link { node, peer, .. } = &link;
    match Box::pin(dial(&link, Purpose::Spare)).await {
        Ok(mut stream) => {
            match stream.decode(|input| input.first().copied()).await {
                // Answering a reply as if it were a command would go back and forth for ever.
                Ok(b'0'..=b'9') => {
                    let event = "the peer has refused a spare connection";
                    node.context.log.warn(Topic::Dial, peer.port, event);
                }
                Ok(_) => admit_spare(node, peer.port, stream),
                Err(_closed) => {}
            }
        }
        Err(failure) => {
            let event = format!("cannot open a spare connection: {failure}");
            node.context.log.warn(Topic::Dial, peer.port, event);
        }
    }
}
