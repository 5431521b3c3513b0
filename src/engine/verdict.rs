//! A reply and its path, in words.

use std::fmt;

use crate::protocol::{Code, Hop, Reply};

/// Says what became of a session or a message, and at which node.
pub(crate) struct Verdict<'a>(pub(crate) &'a Reply);

impl fmt::Display for Verdict<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(reply) = self;
        let code = reply.code;
        let Some(Hop { node, port }) = reply.path.last() else {
            return write!(f, "answered {code} ({}), with no path", code.meaning());
        };
        match (code, port.filter(|port| !port.is_local())) {
            (Code::Forwarded | Code::Delivered, None) => write!(f, "delivered to {node}"),
            (Code::Forwarded | Code::Delivered, Some(port)) => {
                write!(f, "handed over by {node} on port {port}")
            }
            (Code::NoRoute, None) => write!(f, "unable to route at {node}"),
            (Code::Loop, None) => write!(f, "circular routing detected by {node}"),
            (Code::SamePort, Some(port)) => {
                write!(f, "{node} would send it back out of port {port}, where it came in")
            }
            (Code::Unreachable, Some(port)) => write!(f, "{node} cannot reach its port {port}"),
            (Code::Unreachable, None) => write!(f, "stopped at {node}"),
            (Code::Unconfirmed, Some(port)) => {
                write!(f, "{node} got no confirmation from its port {port}")
            }
            (Code::ApplicationFailed, None) => write!(f, "the application failed at {node}"),
            (Code::OverLimit, _) => write!(f, "over a limit at {node}"),
            (_, Some(port)) => write!(f, "{} beyond port {port} of {node}", code.meaning()),
            (_, None) => write!(f, "{} at {node}", code.meaning()),
        }?;
        reply.reason().map_or(Ok(()), |reason| write!(f, ": {reason}"))
    }
}
