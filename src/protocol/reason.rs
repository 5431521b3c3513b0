//! The reasons in a reply that programs act on. Their words are fixed, since they cross the wire.

use std::fmt;

use super::name::Name;

const SHUTTING_DOWN: &str = "shutting down";
const ONLY_STREAMS: &str = "a `tcp` application takes streams, not messages";
const NO_MAIN_APPLICATION: &str = "it has no main application; name one, as in NODE/APP";
const ONLY_TRANSFERS: &str = "a `folder` takes only `outernet push` and `outernet pull`";
const OVERTAKEN: &str = "a later message has gone ahead of it";
const SEALED: &str = "sealed";
const NEXT_HOP: &str = " (next hop ";

/// What follows `--` in a reply. It displays as it stands there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason<'a> {
    ShuttingDown,
    OnlyStreams,
    OnlyTransfers,
    NoMainApplication,
    /// The message has expired by its destination's clock.
    Overtaken,
    /// With the first node's acceptance of a `TO`.
    Sealed,
    /// A path shows only the port, so the reason names the neighbour there.
    AtNextHop {
        cause: &'a str,
        neighbour: &'a str,
    },
    /// Words for people.
    Other(&'a str),
}

impl<'a> Reason<'a> {
    pub(super) fn parse(text: &'a str) -> Self {
        match (text, text.strip_suffix(')').and_then(|rest| rest.rsplit_once(NEXT_HOP))) {
            (SHUTTING_DOWN, _) => Self::ShuttingDown,
            (OVERTAKEN, _) => Self::Overtaken,
            (SEALED, _) => Self::Sealed,
            (NO_MAIN_APPLICATION, _) => Self::NoMainApplication,
            (ONLY_STREAMS, _) => Self::OnlyStreams,
            (ONLY_TRANSFERS, _) => Self::OnlyTransfers,
            (_, Some((cause, neighbour))) if Name::is_valid(neighbour.as_bytes()) => {
                Self::AtNextHop { cause, neighbour }
            }
            _ => Self::Other(text),
        }
    }
}

impl fmt::Display for Reason<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ShuttingDown => f.write_str(SHUTTING_DOWN),
            Self::OnlyStreams => f.write_str(ONLY_STREAMS),
            Self::OnlyTransfers => f.write_str(ONLY_TRANSFERS),
            Self::NoMainApplication => f.write_str(NO_MAIN_APPLICATION),
            Self::Overtaken => f.write_str(OVERTAKEN),
            Self::Sealed => f.write_str(SEALED),
            Self::AtNextHop { cause, neighbour } => write!(f, "{cause}{NEXT_HOP}{neighbour})"),
            Self::Other(words) => f.write_str(words),
        }
    }
}
