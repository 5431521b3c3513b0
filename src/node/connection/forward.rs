//! A connection to a forward's address, which becomes a stream to the forward's destination.

use std::sync::Arc;

use super::{
    driver::Admitted,
    opener::{Offered, Opener},
    outlet::Outlet,
    tunnel::Tunnel,
};
use crate::{
    engine::{Decision, Route, Session, Verdict},
    protocol::{Command, Mode, Reply},
    telemetry::{ConnectionMetrics, Topic},
    transport::BufferedStream,
};

/// Serves `stream` on a task of its own.
pub(in crate::node) fn spawn_forward(admitted: Admitted, stream: BufferedStream, to: Arc<str>) {
    let node = admitted.node.clone();
    node.clone().context.shutdown.spawn(async move {
        let (context, port) = (&node.context, admitted.port);
        let (route, far) = match Box::pin(open(&admitted, &to)).await {
            Ok(opened) => opened,
            Err(refusal) => {
                let event = format!("the forward to {to} failed: {}", Verdict(&refusal));
                return context.log.warn(Topic::Stream, port, event);
            }
        };
        let telemetry = context.telemetry.as_ref();
        let mut metrics = telemetry.and_then(|to| ConnectionMetrics::new(to, &context.name, port));
        metrics.iter_mut().for_each(|metrics| metrics.session_opened(&route));
        admitted.permit.wake_this_task().await;
        let streams = [context.metered(port, stream), far];
        Tunnel::new(admitted, route, streams, metrics.map(Box::new)).run().await;
    });
}

/// Does what a client at port 0 would, with `WITH:stream` and `TO`.
async fn open(admitted: &Admitted, to: &str) -> Result<(Route, BufferedStream), Reply> {
    let (config, name) = (&admitted.config, admitted.config.name());
    let mut session = Session::new(config.ingress(admitted.port));
    let route = {
        let mut say = |command| session.command(&config.router(), command);
        say(Command::Via(&b""[..]));
        say(Command::With(Mode::Stream.word().as_bytes()));
        match say(Command::To(to.as_bytes())) {
            Decision::Open(route) => route,
            Decision::Reply(refusal) | Decision::End(_, refusal) | Decision::DropBody(refusal) => {
                return Err(refusal);
            }
            Decision::Carry(_) => unreachable!("only DATA carries a body"),
        }
    };
    match Opener::new(admitted).open(Box::new(route), Outlet::None, None).await {
        Offered { route, outlet: Outlet::Tunnel(far), .. } => Ok((route, *far)),
        Offered { route, answer, .. } => Err(session.opened(name, route, answer).1),
    }
}
