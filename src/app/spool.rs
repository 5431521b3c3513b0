//! The sink for a body on its way to a file, written off the runtime's threads in large pieces.

use std::{
    fs::File,
    io::{self, Write},
    mem,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use tempfile::TempPath;
use tokio::{task::spawn_blocking, time::timeout};

use super::sink::{Outcome, Sink, SinkContext, failed};
use crate::{
    protocol::{Reply, unescape},
    text::describe,
    transport::BoxFuture,
};

const SPILL_FROM: usize = 16 * 1024;

/// An application that takes its messages as files.
pub(super) trait Spooler: Send + Sync + 'static {
    /// A new file, and its path if it has one. This blocks.
    fn create_file(&self) -> io::Result<(File, Option<TempPath>)>;

    fn deliver(self: Arc<Self>, context: Arc<SinkContext>, spool: Spool) -> Outcome;
}

/// Part or all of a body. Dropping it removes what was written.
#[derive(Default)]
pub(super) struct Spool {
    file: Option<(File, Option<TempPath>)>,
    unwritten: Vec<u8>,
}

impl Spool {
    /// The file, with all of the body in it. This blocks.
    pub(super) fn into_file(self, owner: &impl Spooler) -> io::Result<(File, Option<TempPath>)> {
        let (mut file, path) = self.file.map_or_else(|| owner.create_file(), Ok)?;
        file.write_all(&self.unwritten)?;
        Ok((file, path))
    }
}

struct SpoolSink<S> {
    owner: Arc<S>,
    context: Arc<SinkContext>,
    /// Empty while it is `spilling`.
    spool: Spool,
    spilling: Option<BoxFuture<Result<Spool, Reply>>>,
}

pub(super) fn spooled<S: Spooler>(owner: &Arc<S>, context: &Arc<SinkContext>) -> Box<dyn Sink> {
    let (owner, context) = (owner.clone(), context.clone());
    Box::new(SpoolSink { owner, context, spool: Spool::default(), spilling: None })
}

impl<S: Spooler> Sink for SpoolSink<S> {
    fn write(&mut self, chunk: &[u8], _: u64) -> Result<(), Reply> {
        self.spool.unwritten.reserve(chunk.len());
        unescape(chunk, &mut self.spool.unwritten);
        Ok(())
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Reply>> {
        if self.spool.unwritten.len() >= SPILL_FROM {
            let (spool, owner) = (mem::take(&mut self.spool), self.owner.clone());
            let wait = self.context.limits.stall_timeout;
            self.spilling = Some(Box::pin(async move {
                let file = on_disk(wait, move || spool.into_file(&*owner)).await;
                let file = file.unwrap_or_else(|| Err(failed(NOT_ANSWERING)))?;
                Ok(Spool { file: Some(file), unwritten: Vec::new() })
            }));
        }
        if let Some(spilling) = &mut self.spilling {
            self.spool = ready!(spilling.as_mut().poll(cx))?;
            self.spilling = None;
        }
        Poll::Ready(Ok(()))
    }

    fn finish(self: Box<Self>) -> Outcome {
        self.owner.deliver(self.context, self.spool)
    }
}

pub(super) const NOT_ANSWERING: &str = "the disk is not answering";

/// Runs blocking file work. `None` if it is still running after `wait`.
pub(super) async fn on_disk<T: Send + 'static>(
    wait: Duration,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Option<Result<T, Reply>> {
    let done =
        timeout(wait, spawn_blocking(work)).await.ok()?.unwrap_or_else(|error| Err(error.into()));
    let cannot_store =
        |error| failed(format_args!("cannot store the message: {}", describe(&error)));
    Some(done.map_err(cannot_store))
}
