//! The start of a stream at an exit: its caller names a target, which is checked and dialled.

use std::{
    future::poll_fn,
    io::{self, ErrorKind},
    net::SocketAddr,
    task::Poll,
};

use super::{Admitted, QUIET};
use crate::{
    app::App,
    engine::Route,
    node::config::RuntimeConfig,
    protocol::{
        CONNECTED, EXIT_GREETING, Endpoint, ExitRefusal, Obstacle, Port, decode_exit_line,
        write_line,
    },
    telemetry::Topic,
    text::describe,
    transport::{BufferedStream, is_own_listener, within},
};

/// Gives the client back with the connection to its target, or else closes it.
pub(super) async fn connect(
    admitted: &Admitted,
    route: &Route,
    mut client: BufferedStream,
) -> Option<[BufferedStream; 2]> {
    let context = &admitted.node.context;
    write_line(EXIT_GREETING, client.queue());
    let stopping =
        poll_fn(|_| if context.shutdown.is_draining() { Poll::Ready(()) } else { Poll::Pending });
    // A caller opens streams ahead of need, so one that names no target is no fault. The node's
    // registry wakes this task when it stops.
    let asked = within(
        admitted.config.limits.stall_timeout,
        "no target",
        client.decode_while_writing(decode_exit_line),
    );
    let line = tokio::select! {
        biased;
        () = stopping => return None,
        line = asked => line.ok()?,
    };
    match dial(admitted, route, &line).await {
        Ok(target) => {
            write_line(CONNECTED, client.queue());
            Some([client, context.metered(Port::LOCAL, target)])
        }
        Err(refusal) => {
            let origin = route.with.origin.as_ref().map(ToString::to_string).unwrap_or_default();
            let event =
                format!("the exit {} has failed {origin}: {}", route.destination, refusal.reason);
            context.log.warn(Topic::Application, Port::LOCAL, event);
            write_line(refusal, client.queue());
            client.close(QUIET).await;
            None
        }
    }
}

/// Whether the application of `route` may be joined to `target`, if it is an exit.
pub(super) fn allows(config: &RuntimeConfig, route: &Route, target: SocketAddr) -> bool {
    matches!(config.application(route), Ok(App::Exit(reach)) if reach.allows(target))
}

/// A name is looked up once, and only addresses that were checked are dialled.
async fn dial(
    Admitted { node, .. }: &Admitted,
    route: &Route,
    line: &str,
) -> Result<BufferedStream, ExitRefusal> {
    let target: Endpoint = line.parse().map_err(|why| Obstacle::Failed.because(why))?;
    let (context, config) = (&node.context, node.config());
    let outside =
        || Obstacle::Forbidden.because(format_args!("{target} is outside its `reach` or `ports`"));
    if !matches!(config.application(route), Ok(App::Exit(reach)) if reach.allows_port(target.port))
    {
        return Err(outside());
    }
    let found = context.look_up(&target, config.limits.answer_timeout).await;
    let mut addresses = found.map_err(|error| Obstacle::NoHost.because(describe(&error)))?;
    addresses.retain(|address| allows(&config, route, *address));
    if addresses.is_empty() {
        return Err(outside());
    }
    // A connection from here would have this node's own origin.
    addresses.retain(|address| !is_own_listener(*address));
    if addresses.is_empty() {
        return Err(
            Obstacle::Forbidden.because(format_args!("{target} is a port of the node itself"))
        );
    }
    let dialled = context
        .dial_addresses(Port::LOCAL, addresses, &config.limits, std::convert::identity)
        .await;
    dialled.map_err(|error| {
        obstacle_of(&error).because(format_args!("cannot reach {target}: {}", describe(&error)))
    })
}

fn obstacle_of(error: &io::Error) -> Obstacle {
    match error.kind() {
        ErrorKind::ConnectionRefused => Obstacle::Refused,
        ErrorKind::HostUnreachable | ErrorKind::TimedOut => Obstacle::NoHost,
        ErrorKind::NetworkUnreachable => Obstacle::NoNetwork,
        _ => Obstacle::Failed,
    }
}
