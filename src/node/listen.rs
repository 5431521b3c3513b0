//! A node's own task: it accepts connections on each port, and tends the pool.

use std::{io, sync::Arc, time::Duration};

use tokio::{task::JoinSet, time::sleep};

use super::{
    admission::{attach, attach_forward, attach_public},
    state::Node,
};
use crate::{
    network::Entrance,
    telemetry::Topic,
    text::describe,
    transport::{Listener, is_out_of_descriptors, tune},
};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// Runs until `stop` is ready, and by then has let go of every listener.
pub(super) async fn supervise(
    node: Arc<Node>,
    listeners: Vec<(Entrance, Arc<Listener>)>,
    stop: impl Future,
) {
    let mut accepting = JoinSet::new();
    for (entrance, listener) in listeners {
        accepting.spawn(accept(node.clone(), entrance, listener));
    }
    tokio::select! {
        _ = stop => {}
        () = node.context.pool.tend() => {}
    }
    accepting.shutdown().await;
}

async fn accept(node: Arc<Node>, entrance: Entrance, listener: Arc<Listener>) {
    let mut pause = FIRST_PAUSE;
    loop {
        match listener.accept().await {
            Ok((stream, from)) => {
                pause = FIRST_PAUSE;
                // This fails on a connection that is already reset, which its first read will show.
                _ = tune(&stream);
                match &entrance {
                    Entrance::Port(port) => attach(&node, *port, Box::new(stream), Some(from)),
                    Entrance::Public => attach_public(&node, Box::new(stream), from),
                    Entrance::Forward(to) => {
                        attach_forward(&node, to.clone(), Box::new(stream), from)
                    }
                }
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                let advice = if is_out_of_descriptors(&error) { "; raise ulimit -n" } else { "" };
                let event = format!(
                    "cannot accept a connection, backing off: {}{advice}",
                    describe(&error)
                );
                node.context.log.warn(Topic::Accept, entrance.port(), event);
                node.context.pool.clear();
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        }
    }
}
