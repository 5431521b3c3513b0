//! A node's own task: it accepts connections on each port, tends the pool and probes links.

use std::{future::pending, io, sync::Arc, time::Duration};

use tokio::{
    net::TcpListener,
    task::JoinSet,
    time::{interval, sleep},
};

use super::{Node, dial::probe, log::Topic};
use crate::{
    protocol::Port,
    text::describe,
    transport::{is_out_of_descriptors, tune},
};

const POOL_SWEEP: Duration = Duration::from_secs(1);
const PROBE_PAUSE: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// Runs until `stop` is ready, and by then has let go of every listener.
pub(super) async fn supervise(
    node: Arc<Node>,
    listeners: Vec<(Port, Arc<TcpListener>)>,
    stop: impl Future,
) {
    let mut accepting = JoinSet::new();
    for (port, listener) in listeners {
        accepting.spawn(accept(node.clone(), port, listener));
    }
    let tend_pool = async {
        let mut sweeps = interval(POOL_SWEEP);
        loop {
            sweeps.tick().await;
            node.pool.expire();
        }
    };
    tokio::select! {
        () = probe_links(&node) => {}
        _ = stop => {}
        () = tend_pool => {}
    }
    accepting.shutdown().await;
}

/// Only while someone has the map open, and never an outside peer, which may take one connection.
async fn probe_links(node: &Arc<Node>) {
    let Some(telemetry) = &node.telemetry else { return pending().await };
    loop {
        sleep(PROBE_PAUSE).await;
        if telemetry.has_visitor() {
            let config = node.config();
            let links =
                config.spec.ports.keys().filter(|&&port| config.spec.neighbour(port).is_some());
            links
                .map(|&port| probe(node.clone(), config.clone(), port))
                .collect::<JoinSet<_>>()
                .join_all()
                .await;
        }
    }
}

async fn accept(node: Arc<Node>, port: Port, listener: Arc<TcpListener>) {
    let mut pause = FIRST_PAUSE;
    loop {
        match listener.accept().await {
            Ok((stream, from)) => {
                pause = FIRST_PAUSE;
                // This fails on a connection that is already reset, which its first read will show.
                _ = tune(&stream);
                node.attach(port, Box::new(stream), Some(from));
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                let advice = if is_out_of_descriptors(&error) { "; raise ulimit -n" } else { "" };
                let event = format!(
                    "cannot accept a connection, backing off: {}{advice}",
                    describe(&error)
                );
                node.log.warn(Topic::Accept, port, event);
                node.pool.clear();
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        }
    }
}
