//! How a store can fail, and what a sender hears of it.

use std::io;

use rusqlite::ErrorCode;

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
    /// The reply for a message that has gone no further.
    pub(crate) fn refusal(&self) -> Reply {
        self.reply(Code::ApplicationFailed)
    }

    /// The reply for a message whose commit has failed. A failed sync confirms nothing, and yet
    /// what it wrote may be there at the next start.
    pub(super) fn after_commit(&self) -> Reply {
        self.reply(if matches!(self, Self::Full) {
            Code::ApplicationFailed
        } else {
            Code::Unconfirmed
        })
    }

    pub(super) fn reply(&self, code: Code) -> Reply {
        Reply::from(code)
            .of_kind(FailureKind::Temporary)
            .because(format_args!("cannot store the message: {self}"))
    }
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DiskFull) => Self::Full,
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) | None => {
                Self::Damaged(error.to_string())
            }
            Some(_) => Self::Failed(format!("store.db: {error}")),
        }
    }
}

impl From<io::Error> for StoreError {
    fn from(error: io::Error) -> Self {
        Self::Failed(describe(&error))
    }
}

impl From<DiskError> for StoreError {
    fn from(error: DiskError) -> Self {
        io::Error::from(error).into()
    }
}
