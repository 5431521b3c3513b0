//! A body on its way to a file, written off the runtime's threads in large pieces.

use std::{
    fs::File,
    io::{self, Write},
    sync::Arc,
    time::Duration,
};

use tempfile::TempPath;
use tokio::{task::spawn_blocking, time::timeout};

use super::{Inbox, failed};
use crate::{
    protocol::{Reply, unescape},
    text::describe,
};

const SPILL_FROM: usize = 16 * 1024;

/// Dropping it removes what was written.
pub(crate) struct Spool {
    /// `None` for a file with no name, in the system's temporary folder.
    inbox: Option<Arc<Inbox>>,
    file: Option<(File, Option<TempPath>)>,
    unwritten: Vec<u8>,
}

impl Spool {
    pub(crate) fn new(inbox: Option<Arc<Inbox>>) -> Self {
        Self { inbox, file: None, unwritten: Vec::new() }
    }

    pub(crate) fn push(&mut self, chunk: &[u8]) {
        self.unwritten.reserve(chunk.len());
        unescape(chunk, &mut self.unwritten);
    }

    pub(crate) fn should_spill(&self) -> bool {
        self.unwritten.len() >= SPILL_FROM
    }

    pub(crate) async fn spill(self, wait: Duration) -> Result<Self, Reply> {
        let inbox = self.inbox.clone();
        let spilled = on_disk(wait, || self.into_file()).await;
        let file = spilled.unwrap_or_else(|| Err(failed("the disk is not answering")))?;
        Ok(Self { inbox, file: Some(file), unwritten: Vec::new() })
    }

    /// The file, with all that was pushed in it. This blocks.
    pub(super) fn into_file(self) -> io::Result<(File, Option<TempPath>)> {
        let (mut file, path) = match (self.file, self.inbox) {
            (Some(file), _) => file,
            (None, Some(inbox)) => inbox.start_file().map(|(file, path)| (file, Some(path)))?,
            (None, None) => (tempfile::tempfile()?, None),
        };
        file.write_all(&self.unwritten)?;
        Ok((file, path))
    }
}

/// Runs blocking file work. `None` if it is still running after `wait`.
pub(super) async fn on_disk<T: Send + 'static>(
    wait: Duration,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Option<Result<T, Reply>> {
    let done =
        timeout(wait, spawn_blocking(work)).await.ok()?.unwrap_or_else(|error| Err(error.into()));
    Some(
        done.map_err(|error| {
            failed(format_args!("cannot store the message: {}", describe(&error)))
        }),
    )
}
