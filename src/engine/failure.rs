//! The ways in which a next hop can fail, as opposed to answering with a refusal.

use std::time::Duration;

use crate::protocol::{Code, MalformedReply, Name, Reason, Reply};

/// Why a next hop gave no usable answer. It displays as the reason in a reply.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Failure {
    /// The lookup, the dial or the TLS handshake failed. Nothing was sent.
    #[error("{0}")]
    Connect(Box<str>),
    /// The connection broke or was closed.
    #[error("{0}")]
    Lost(Box<str>),
    /// The peer sent something that the protocol does not allow there.
    #[error("{0}")]
    Protocol(Box<str>),
    /// The peer is alive, and has no room for another connection.
    #[error("the peer is over a limit")]
    OverLimit,
    /// A `TO` was not answered in time.
    #[error("no answer within {0:.1?}")]
    OfferTimeout(Duration),
    /// The peer stopped taking a body.
    #[error("the peer read nothing for {0:.1?}")]
    WriteTimeout(Duration),
    /// A whole body was not answered in time.
    #[error("the peer gave no answer for {0:.1?}")]
    DeliveryTimeout(Duration),
    /// The link is known to be down, and was not tried.
    #[error("{0}")]
    Down(Box<str>),
    /// A neighbour that reports while it is at work has fallen silent on this connection.
    #[error("nothing came from the peer for the link_timeout of {0:.1?}")]
    LinkTimeout(Duration),
    /// The fault is this node's own.
    #[error("{}", Reason::ShuttingDown)]
    ShuttingDown,
}

impl Failure {
    /// The reply for it, where the next hop is `neighbour`.
    pub(crate) fn reply(&self, code: Code, neighbour: Option<&Name>) -> Reply {
        match (self, neighbour) {
            (Self::OverLimit | Self::ShuttingDown, _) | (_, None) => {
                Reply::from(code).because(self)
            }
            (_, Some(name)) => Reply::from(code)
                .because(Reason::AtNextHop { cause: &self.to_string(), neighbour: name.as_str() }),
        }
    }

    pub(super) fn out_of_place(code: Code, command: &str) -> Self {
        Self::Protocol(format!("the peer answered {command} with {code}").into())
    }
}

impl From<MalformedReply> for Failure {
    fn from(malformed: MalformedReply) -> Self {
        Self::Protocol(malformed.to_string().into())
    }
}
