//! How a store can fail, and what a sender hears of it.

use std::io;

use rusqlite::{ErrorCode, ffi};

use super::disk::{DiskError, NOT_ANSWERING};
use crate::{
    protocol::{Code, FailureKind, Reply},
    text::describe,
};

/// It displays without the store's folder, which is not for a sender to see.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum StoreError {
    #[error("no space left on device")]
    Full,
    #[error("store.db is damaged: {0}")]
    Damaged(String),
    /// Damage where no checksum says what is sound.
    #[error("store.db is damaged: {0}")]
    BeyondSalvage(String),
    #[error("store.db is damaged, and its salvage has failed: {0}")]
    NotSalvaged(String),
    #[error("{0} has been deleted or replaced while the node was running")]
    Deleted(&'static str),
    /// The cause may be a quota.
    #[error("store.db: {0}")]
    NotWritten(String),
    #[error("it has format version {0}, which only a newer outernet can read")]
    Newer(i64),
    #[error("another process has it open")]
    Locked,
    #[error("it belongs to the node {0}")]
    OtherNode(String),
    #[error("{NOT_ANSWERING}")]
    NotAnswering,
    #[error("{0}")]
    Failed(String),
}

impl StoreError {
    /// A node with such a store still relays. The other errors are mistakes in its set-up.
    pub(super) fn lets_node_start(&self) -> bool {
        matches!(self, Self::Full | Self::Damaged(_) | Self::BeyondSalvage(_))
    }

    pub(super) fn beyond_salvage(self) -> Self {
        match self {
            Self::Damaged(how) => Self::BeyondSalvage(how),
            other => other,
        }
    }

    /// Whether the transaction that met it is certain to have left nothing.
    pub(super) fn has_rolled_back(&self) -> bool {
        matches!(
            self,
            Self::Full
                | Self::Damaged(_)
                | Self::BeyondSalvage(_)
                | Self::NotSalvaged(_)
                | Self::Deleted(_)
        )
    }

    /// The reply for a message that has gone no further.
    pub(crate) fn refusal(&self) -> Reply {
        self.reply(Code::ApplicationFailed)
    }

    /// The reply for a message whose commit has failed. A failed sync confirms nothing, and yet
    /// what it wrote may be there at the next start.
    pub(super) fn after_commit(&self) -> Reply {
        self.reply(if self.has_rolled_back() { Code::ApplicationFailed } else { Code::Unconfirmed })
    }

    pub(super) fn reply(&self, code: Code) -> Reply {
        Reply::from(code)
            .of_kind(FailureKind::Temporary)
            .because(format_args!("cannot store the message: {self}"))
    }
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        let detail = error.sqlite_error().map(|error| error.extended_code.get());
        match (error.sqlite_error_code(), detail) {
            (Some(ErrorCode::DiskFull), _) => Self::Full,
            (
                _,
                Some(ffi::SQLITE_IOERR_WRITE | ffi::SQLITE_IOERR_SHMSIZE | ffi::SQLITE_CANTOPEN),
            ) => Self::NotWritten(error.to_string()),
            // The statements are fixed, so only damage makes one wrong, or has a trigger refuse it.
            (Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) | None, _)
            | (_, Some(ffi::SQLITE_ERROR | ffi::SQLITE_TOOBIG | ffi::SQLITE_CONSTRAINT_TRIGGER)) => {
                Self::Damaged(error.to_string())
            }
            _ => Self::Failed(format!("store.db: {error}")),
        }
    }
}

impl From<io::Error> for StoreError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::Full,
            _ => Self::Failed(describe(&error)),
        }
    }
}

impl From<DiskError> for StoreError {
    fn from(error: DiskError) -> Self {
        io::Error::from(error).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quota_is_a_full_disk() {
        let error = io::Error::from(rustix::io::Errno::DQUOT);
        assert!(matches!(StoreError::from(error), StoreError::Full));
    }
}
