//! Lines that a node sends its neighbour between replies, and that answer no command.

use memchr::memchr;

/// A line that starts with `+`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Notice {
    /// The node is at work on the session, and its own timeouts watch whatever it waits for.
    Busy,
    /// The session's path has failed further on, so its next body should look for another.
    Stale,
    /// The node is closing the connection, and delivers nothing that it has not answered.
    Closed,
}

impl Notice {
    pub(crate) fn line(self) -> &'static [u8] {
        match self {
            Self::Busy => b"+busy\n",
            Self::Stale => b"+stale\n",
            Self::Closed => b"+closed\n",
        }
    }

    /// Takes a whole notice off `input`. One from a later version counts as `Busy`.
    pub(crate) fn decode(input: &mut &[u8]) -> Option<Self> {
        let length = memchr(b'\n', input.strip_prefix(b"+")?)? + 2;
        let line = input.split_off(..length)?;
        let known = [Self::Stale, Self::Closed].into_iter().find(|notice| notice.line() == line);
        Some(known.unwrap_or(Self::Busy))
    }
}
