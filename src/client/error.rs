//! The ways in which a call to a node can fail.

use std::{io, time::Duration};

use crate::{
    engine::Verdict,
    protocol::{Code, Reply},
    text::describe,
};

/// Why a message was not confirmed, or a route not traced.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ClientError {
    /// The address or the destination cannot be used. Nothing was sent.
    #[error("{0}")]
    Usage(String),
    /// The node could not be reached, or was lost before the message was complete.
    #[error("{}", in_words("no connection to the node", .0))]
    Connection(io::Error),
    /// The message itself could not be read. No part of it is delivered.
    #[error("cannot read the message: {}", describe(.0))]
    Message(io::Error),
    /// The network answered with a failure.
    #[error("{} ({})", Verdict(.0), .0.code)]
    Refused(Reply),
    /// The node was lost after the whole message had gone out.
    #[error("{}", in_words("no reply from the node", .0))]
    NoReply(io::Error),
    /// The answer to a call could not be written. The message itself has arrived.
    #[error("cannot write the answer: {}", describe(.0))]
    Output(io::Error),
    /// Sending was given up at an earlier message, whose receipt says why.
    #[error("given up after an earlier message")]
    NotTried,
}

impl ClientError {
    /// Whether the message may have arrived, so that sending it again could deliver it twice.
    pub fn may_have_arrived(&self) -> bool {
        match self {
            Self::Refused(reply) => reply.code == Code::Unconfirmed,
            Self::NoReply(_) | Self::Output(_) => true,
            Self::Usage(_) | Self::Connection(_) | Self::Message(_) | Self::NotTried => false,
        }
    }
}

/// A wait ran out after the node had greeted, so the fault is likely to lie beyond it.
#[derive(Debug, thiserror::Error)]
#[error("the node answered at first, but then the path beyond it {what} for {wait:.1?}")]
pub(crate) struct PathTimeout {
    pub(super) what: &'static str,
    pub(super) wait: Duration,
}

impl PathTimeout {
    pub(crate) fn of(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }
}

impl From<PathTimeout> for io::Error {
    fn from(timeout: PathTimeout) -> Self {
        Self::new(io::ErrorKind::TimedOut, timeout)
    }
}

fn in_words(what: &str, cause: &io::Error) -> String {
    PathTimeout::of(cause)
        .map_or_else(|| format!("{what}: {}", describe(cause)), PathTimeout::to_string)
}
