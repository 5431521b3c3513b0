//! How much of the protocol one end of a connection knows.

/// What a port is set to take, or what a peer or a client has shown that it can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Capabilities {
    /// It answers each command.
    pub(crate) replies: bool,
    /// `VIA`, and the paths and reasons of replies. Without it, words after a code are no path.
    pub(crate) via: bool,
    /// `WITH`, the words after `DATA`, and the codes that came with them.
    pub(crate) with: bool,
    /// Notices, and the links that are down.
    pub(crate) notices: bool,
}

impl Capabilities {
    /// `TO`, `DATA` and `QUIT` alone, and replies that nobody waits for.
    pub(crate) const PLAIN: Self = Self { replies: false, via: false, with: false, notices: false };
    /// A proxy that follows the problem's statement.
    pub(crate) const STATEMENT: Self = Self { replies: true, ..Self::PLAIN };
    /// A node of the first release.
    pub(crate) const VIA: Self = Self { via: true, ..Self::STATEMENT };
    pub(crate) const ALL: Self = Self { with: true, notices: true, ..Self::VIA };

    pub(crate) fn is_plain(self) -> bool {
        !self.replies
    }
}
