//! A connection's wait for an outlet, and what it does with the answer.

use std::task::{Context, Poll};

use super::{
    driver::Connection,
    opener::{Offered, Opener},
    outlet::Outlet,
};
use crate::{
    engine::{Opened, Route, Session},
    protocol::Mode,
    telemetry::Happening,
    transport::Progress,
};

impl Connection {
    pub(super) fn open(&mut self, route: Box<Route>, last: Outlet, label: Option<Box<[u8]>>) {
        self.opening = Some(Box::pin(Opener::new(&self.admitted).open(route, last, label)));
    }

    pub(super) fn poll_opening(&mut self, cx: &mut Context<'_>) -> Progress {
        let offered = self.opening.as_mut().map(|opening| opening.as_mut().poll(cx));
        let Some(Poll::Ready(Offered { route, answer, mut outlet, label })) = offered else {
            return Progress::Stalled;
        };
        self.opening = None;
        let (node, port, hops) = (self.admitted.config.name(), route.port, route.via.hops());
        tracing::debug!(%node, port = port.number(), "TO:{} is answered {answer}", route.destination);
        self.client.measure(|metrics| {
            let accepted = answer.code.is_accepted();
            let code = if accepted { Session::confirmation(port) } else { answer.code };
            // The map's own questions would crowd out every other event.
            if route.with.mode != Mode::Status {
                metrics.routed(route.destination.as_bytes(), code);
            }
            if accepted {
                metrics.session_opened(&route);
            }
        });
        let is_raw =
            answer.code.is_accepted() && (route.is_tunnel() || route.with.mode == Mode::Answer);
        if self.state.is_opening_for_to()
            && let Some(recorder) = self.client.recorder()
        {
            recorder.routed(port, answer.path());
        }
        let opened = self.state.opened(node, route, answer, &mut self.client);
        self.client
            .recorder()
            .filter(|_| is_raw)
            .into_iter()
            .for_each(|recorder| recorder.add(Happening::Raw));
        match opened {
            Opened::Refused if matches!(outlet, Outlet::None) => {}
            Opened::Refused => self.outlet = outlet,
            Opened::RefusedAndEnded => {
                outlet.release();
                self.close_session();
            }
            opened @ (Opened::Adopt | Opened::AdoptAndBegin | Opened::Tunnel) => {
                self.outlet.release();
                (self.outlet, self.hops) = (outlet, hops);
                self.read_budget = Some(self.admitted.config.budgets(port).reads);
                if opened == Opened::AdoptAndBegin {
                    self.outlet.begin_body(label.as_deref());
                }
            }
        }
        Progress::Made
    }
}
