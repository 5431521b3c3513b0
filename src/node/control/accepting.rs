//! The end of a link that its neighbour greets: with a control connection, or with a spare.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{
    Link,
    beating::{Duties, Ended, beat},
};
use crate::{
    engine::{Heartbeat, LinkState},
    network::{Dials, PeerSpec},
    protocol::{ControlLine, Greeting, Purpose, write_line},
    transport::BufferedStream,
};

/// For an `outbound` neighbour: marks the link down unless it dials in soon.
pub(super) async fn expect_greeting(link: Link) {
    let wait = link.peer.config().limits.connect_timeout;
    link.stop.run_until_cancelled(sleep(wait)).await;
    if !link.peer.has_greeted() {
        link.set_state(LinkState::Silent("the peer has not dialled in".into()));
    }
}

/// Takes a connection that has sent `greeting`, or gives it back with the reason for refusing it.
pub(in crate::node) fn serve_greeting(
    link: Link,
    greeting: &Greeting,
    stream: BufferedStream,
) -> Result<(), (Box<BufferedStream>, String)> {
    let (config, own) = (link.peer.config(), &link.node.context.name);
    let PeerSpec { neighbour, dials, .. } = &config.spec;
    let Greeting { node, port, purpose } = greeting;
    let refusal = match purpose {
        _ if neighbour.as_ref().is_none_or(|far| (&far.node, far.port) != (node, *port)) => {
            format!("{own}:{} is not linked to {node}:{port}", link.peer.port)
        }
        Purpose::Spare if *dials != Dials::FarEnd => {
            format!("{node}:{port} is not `outbound` in the file of {own}")
        }
        _ if link.stop.is_cancelled() => format!("{own} is reloading or shutting down"),
        Purpose::Spare => {
            link.peer.spares.park(link.peer.metered(stream));
            return Ok(());
        }
        Purpose::Control { interval, run, idle } => {
            link.peer.on_greeting(*run);
            let (node, link) = (link.node.clone(), Link { stop: link.stop.child_token(), ..link });
            link.peer.replace_accepted(link.stop.clone());
            node.context.shutdown.spawn(serve_control(link, stream, *interval, *idle));
            return Ok(());
        }
    };
    Err((Box::new(stream), refusal))
}

async fn serve_control(
    link: Link,
    mut stream: BufferedStream,
    interval: Duration,
    idle: Option<Duration>,
) {
    let Link { node, peer, .. } = &link;
    let is_reversed = peer.config().spec.dials == Dials::FarEnd;
    peer.health.control.set_to_now();
    if is_reversed {
        // What came with the last control connection has probably gone with it.
        peer.distrust_connections();
        if peer.set_state(LinkState::Up) == LinkState::Up {
            node.registry.wake_all();
        }
    } else {
        peer.on_sign_of_life();
    }
    write_line(ControlLine::Beat, stream.queue());
    let heartbeat =
        Heartbeat::accepting(interval, node.context.started.into(), Instant::now().into());
    let heartbeat =
        heartbeat.with_rest(idle.filter(|_| peer.config().limits.idle_beat().is_some()));
    let duties = Duties { shows_health: is_reversed, open_spares: |_| {} };
    match beat(&link, stream, heartbeat, duties).await {
        Ended::Stopped => {}
        ended if is_reversed => link.set_state(LinkState::Silent(ended.to_string().into())),
        _ => {}
    }
}
