//! A connection to a forward's address, which becomes a stream to the forward's destination.

use std::sync::Arc;

use tracing::{Instrument, Span};

use super::{Admitted, opener::Opener, outlet::Outlet, tunnel};
use crate::{
    engine::{Route, Session, Verdict},
    node::state::Node,
    protocol::{Code, Port, Reply},
    telemetry::{ConnectionMetrics, Topic},
    transport::{BufferedStream, Stream},
};

/// Serves `stream` on a task of its own.
pub(in crate::node) fn spawn_forward(admitted: Admitted, stream: BufferedStream, to: Arc<str>) {
    let node = admitted.node.clone();
    node.clone().context.shutdown.spawn(async move {
        let (context, port) = (&node.context, admitted.port);
        let (route, outlet, span) = match Box::pin(open(&admitted, &to)).await {
            Ok(opened) => opened,
            Err(refusal) => {
                let event = format!("the forward to {to} failed: {}", Verdict(&refusal));
                return context.log.warn(Topic::Stream, port, event);
            }
        };
        let telemetry = context.telemetry.as_ref();
        let mut metrics = telemetry.and_then(|to| ConnectionMetrics::new(to, &context.name, port));
        if let Some(metrics) = &mut metrics {
            metrics.session_opened(&route, outlet.is_sealed());
        }
        admitted.permit.wake_this_task().await;
        let stream = context.metered(port, stream);
        tunnel::run(admitted, route, stream, outlet).instrument(span).await;
    });
}

/// A stream of the node's own to `to`, and the port that it leaves by. This end must speak first.
pub(in crate::node) async fn open_stream(
    node: &Arc<Node>,
    to: &str,
) -> Result<(Stream, Port), Reply> {
    let config = node.config();
    let mut session = Session::new(config.ingress(Port::LOCAL));
    let mut route = session.route_stream(&config.router(), to)?;
    match Opener::of_node(node, &config).open(&mut route).await.map(|accepted| accepted.over) {
        Ok(Outlet::Upstream(far)) => Ok((far.stream.into_inner(), route.port)),
        Ok(_) => Err(Code::Unsupported.into()),
        Err(refusal) => Err(session.opened(config.name(), route, refusal).1),
    }
}

async fn open(admitted: &Admitted, to: &str) -> Result<(Route, Outlet, Span), Reply> {
    let config = &admitted.config;
    let mut session = Session::new(config.ingress(admitted.port));
    let mut route = session.route_stream(&config.router(), to)?;
    let span = admitted.span(&route);
    match Opener::of_node(&admitted.node, config).open(&mut route).instrument(span.clone()).await {
        Ok(accepted) => Ok((route, accepted.over, span)),
        Err(refusal) => Err(session.opened(config.name(), route, refusal).1),
    }
}
