//! A reply and its path, in words.

use std::fmt;

use crate::protocol::{Code, Hop, Reason, Reply};

const APPLICATION_FAILED: &str = "the application failed at";

/// Whether a verdict that was kept as text is of a message that its application has seen.
#[cfg(feature = "cli")]
pub(crate) fn is_refusal_by_application(verdict: &str) -> bool {
    verdict.starts_with(APPLICATION_FAILED)
}

/// Says what became of a session or a message, and at which node.
pub(crate) struct Verdict<'a>(pub(crate) &'a Reply);

impl fmt::Display for Verdict<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(reply) = self;
        let code = reply.code;
        let Some(Hop { node, port }) = reply.path.last() else {
            return write!(f, "answered {code} ({}), with no path", code.meaning());
        };
        let is_sealed = code.is_accepted() && reply.typed_reason() == Some(Reason::Sealed);
        let (cause, neighbour) = match reply.typed_reason() {
            Some(Reason::ShuttingDown) => return write!(f, "{node} is shutting down"),
            Some(why @ Reason::Overtaken) => return write!(f, "expired at {node}: {why}"),
            Some(Reason::AtNextHop { cause, neighbour }) => (Some(cause), Some(neighbour)),
            _ => (reply.reason(), None),
        };
        let beyond = |port| match neighbour {
            Some(neighbour) => format!("{neighbour} on port {port}"),
            None => format!("its port {port}"),
        };
        match (code, port.filter(|port| !port.is_local())) {
            (Code::Forwarded | Code::Delivered, None) => write!(f, "delivered to {node}"),
            (Code::Forwarded | Code::Delivered, Some(port)) => {
                write!(f, "handed over by {node} on port {port}")
            }
            (Code::Queued, _) => write!(f, "queued at {node}"),
            (Code::NoRoute, None) => write!(f, "unable to route at {node}"),
            (Code::Loop, None) => write!(f, "circular routing detected by {node}"),
            (Code::SamePort, Some(port)) => {
                write!(f, "{node} would send it back out of port {port}, where it came in")
            }
            (Code::Unreachable, Some(port)) => write!(f, "{node} cannot reach {}", beyond(port)),
            (Code::Unreachable, None) => write!(f, "stopped at {node}"),
            (Code::Unconfirmed, Some(port)) => {
                write!(f, "{node} got no confirmation from {}", beyond(port))
            }
            (Code::ApplicationFailed, None) => write!(f, "{APPLICATION_FAILED} {node}"),
            (Code::Forbidden, _) => write!(f, "refused by {node}"),
            (Code::Unsupported, Some(port)) => write!(f, "not possible on port {port} of {node}"),
            (Code::OverLimit, _) => write!(f, "over a limit at {node}"),
            (_, Some(port)) => write!(f, "{} beyond port {port} of {node}", code.meaning()),
            (_, None) => write!(f, "{} at {node}", code.meaning()),
        }?;
        if is_sealed {
            return write!(f, ", sealed from {} to {node}", reply.path[0].node);
        }
        cause.map_or(Ok(()), |cause| write!(f, ": {cause}"))
    }
}
