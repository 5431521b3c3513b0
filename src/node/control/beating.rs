//! A control connection, from its greeting to its end.

use std::{fmt, mem, time::Duration};

use socket2::SockRef;
use tokio::time::{Instant, sleep_until, timeout};

use super::{Link, returns::announce};
use crate::{
    engine::{Failure, Heartbeat, LinkState, Pulse},
    network::Dials,
    peer::lost,
    protocol::{ControlLine, write_line},
    telemetry::Topic,
    transport::BufferedStream,
};

/// With this many bytes unsent, the other end has stopped reading.
const MOST_UNSENT: usize = 4096;

/// What one end of a control connection does, beside beating.
pub(super) struct Duties<F> {
    /// This connection shows the health of this node's direction.
    pub(super) shows_health: bool,
    /// Opens so many spares.
    pub(super) open_spares: F,
}

/// Why a control connection has ended.
pub(super) enum Ended {
    /// By this node's own doing.
    Stopped,
    Silent(Duration),
    Bye,
    /// The connection has failed, which need not mean that the link has.
    Lost(Failure),
}

impl fmt::Display for Ended {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stopped => Failure::ShuttingDown.fmt(f),
            Self::Silent(silence) => write!(f, "no heartbeat for {silence:.1?}"),
            Self::Bye => f.write_str("the peer is shutting down"),
            Self::Lost(failure) => failure.fmt(f),
        }
    }
}

pub(super) async fn beat(
    link: &Link,
    mut stream: BufferedStream,
    mut heartbeat: Heartbeat,
    mut duties: Duties<impl FnMut(usize)>,
) -> Ended {
    let Link { node, peer, stop } = link;
    let keeps_spares = peer.config().spec.dials == Dials::FarEnd;
    let dead = || Ended::Lost(Failure::Lost("the control connection has gone dead".into()));
    let mut was_resting = false;
    let mut is_confirmed = false;
    if let Some(socket) =
        stream.duplex().socket().filter(|_| peer.config().limits.idle_beat().is_some())
    {
        // Its probes would cost a resting link more than the beats do.
        _ = SockRef::from(socket).set_keepalive(false);
    }
    loop {
        let used = peer.health.use_begins.notified();
        heartbeat.on_use(peer.health.used.get().into());
        if was_resting != heartbeat.is_resting() {
            was_resting = !was_resting;
            peer.health.control.set(heartbeat.silent_since().into());
            if was_resting {
                peer.spares.rest();
            }
        }
        let (limits, last_data) = (peer.config().limits.clone(), peer.health.data.get());
        let wake =
            match heartbeat.poll(Instant::now().into(), last_data.into(), limits.link_timeout) {
                Pulse::WaitUntil(wake) => wake,
                Pulse::LinkSilent => {
                    return Ended::Silent(Heartbeat::silence(heartbeat.interval()));
                }
                Pulse::ConnectionDead => return dead(),
                Pulse::Beat => {
                    write_line(heartbeat.beat(Instant::now().into()), stream.queue());
                    continue;
                }
            };
        if keeps_spares && let count @ 1.. = peer.spares.shortfall(limits.connect_timeout) {
            write_line(ControlLine::Spare(count), stream.queue());
        }
        if duties.shows_health && stream.unsent() < MOST_UNSENT / 4 {
            for name in peer.health.returns.take() {
                write_line(ControlLine::Back(name), stream.queue());
            }
        }
        stream.flush_now();
        if stream.unsent() > MOST_UNSENT {
            return dead();
        }

        let line = tokio::select! {
            biased;
            () = stop.cancelled() => break,
            line = stream.decode_while_writing(ControlLine::decode) => line,
            () = peer.spares.demand.notified(), if keeps_spares => continue,
            () = peer.health.returns.added.notified(), if duties.shows_health => continue,
            () = used, if was_resting => continue,
            () = sleep_until(wake.into()) => continue,
        };
        let line = match line {
            Err(error) => return Ended::Lost(lost(error)),
            Ok(Ok(ControlLine::Bye)) => return Ended::Bye,
            Ok(Ok(ControlLine::Back(name))) => {
                let waiting = peer.health.awaited.lock().on_back(&name);
                announce(node, waiting);
                continue;
            }
            Ok(Ok(line)) => line,
            Ok(Err(garbled)) => {
                let event = format!("ignored a {garbled} on the control connection");
                node.context.log.warn(Topic::Control, peer.port, event);
                continue;
            }
        };
        if let ControlLine::Spare(count) = line {
            (duties.open_spares)(count);
        }
        if duties.shows_health {
            link.set_state(LinkState::Up);
            if !mem::replace(&mut is_confirmed, true) {
                let waiting = peer.health.awaited.lock().on_link_up();
                announce(node, waiting);
            }
        }
        let now = Instant::now().into();
        if heartbeat.on_line(line, now) {
            write_line(heartbeat.beat(now), stream.queue());
        }
        peer.health.control.set(heartbeat.silent_since().into());
    }
    if node.context.shutdown.is_draining() {
        write_line(ControlLine::Bye, stream.queue());
        stream.flush_now();
    }
    linger(link, stream, heartbeat.interval());
    Ended::Stopped
}

/// For a control connection that a reload has stopped. The neighbour of an `outbound` node would take
/// its close for an outage, so it stays open until the next one replaces it.
pub(super) fn linger(link: &Link, mut stream: BufferedStream, interval: Duration) {
    let (shutdown, config) = (&link.node.context.shutdown, link.peer.config());
    if config.spec.dials == Dials::ThisEnd && !shutdown.is_draining() {
        let wait = interval.min(config.limits.connect_timeout);
        let replaced = async move { while stream.decode(ControlLine::decode).await.is_ok() {} };
        shutdown.spawn(async move { _ = timeout(wait, replaced).await });
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::transport::MemoryStream;

    #[tokio::test(start_paused = true)]
    async fn a_line_that_finds_no_room_does_not_wait_for_the_next_beat() {
        let (near, mut far) = MemoryStream::pair(4);
        let mut near = BufferedStream::new(Box::new(near));
        write_line(ControlLine::Spare(12), near.queue());
        let neighbour = async {
            far.read_exact(&mut [0; "SPARE 12\n".len()]).await.unwrap();
            far.write_all(b"BYE\n").await.unwrap();
        };
        let both =
            async { tokio::join!(near.decode_while_writing(ControlLine::decode), neighbour) };
        let (line, ()) = timeout(Duration::from_secs(1), both).await.unwrap();
        assert_eq!(line.unwrap(), Ok(ControlLine::Bye));
    }
}
