//! The sink for a body on its way to a file, written off the runtime's threads in large pieces.

use std::{
    io::{self, Write},
    mem,
    sync::Arc,
    task::{Context, Poll, ready},
};

use super::sink::{Outcome, Sink, SinkContext, failed_for_now};
use crate::{
    protocol::{Reply, unescape},
    store::{Disk, DiskError, DropOnDisk, NOT_ANSWERING},
    text::describe,
    transport::BoxFuture,
};

const SPILL_FROM: usize = 16 * 1024;

/// An application that takes its messages as files.
pub(super) trait Spooler: Sized + Send + Sync + 'static {
    /// Dropping it removes it.
    type File: Write + Send + 'static;

    fn disk(&self) -> &Disk;

    /// May refuse a body that has grown to `size`.
    fn check_size(&self, _context: &SinkContext, _size: u64) -> Result<(), Reply> {
        Ok(())
    }

    /// This blocks.
    fn create_file(&self) -> io::Result<Self::File>;

    fn deliver(self: Arc<Self>, context: Arc<SinkContext>, spool: Spool<Self>) -> Outcome;
}

/// Part or all of a body. Dropping it removes what was written.
pub(super) struct Spool<S: Spooler> {
    file: Option<DropOnDisk<S::File>>,
    unwritten: Vec<u8>,
}

impl<S: Spooler> Spool<S> {
    fn new(file: Option<DropOnDisk<S::File>>) -> Self {
        Self { file, unwritten: Vec::new() }
    }

    /// The bytes that it holds in memory.
    pub(super) fn memory(&self) -> usize {
        self.unwritten.capacity()
    }

    /// Gives back the memory that a body which is whole has no use for.
    pub(super) fn shrink(&mut self) {
        self.unwritten.shrink_to_fit();
    }

    pub(super) fn has_file(&self) -> bool {
        self.file.is_some()
    }

    /// For a spool that has no file.
    pub(super) fn into_bytes(self) -> Vec<u8> {
        self.unwritten
    }

    /// The file, with all of the body in it. This blocks.
    pub(super) fn into_file(self, owner: &S) -> io::Result<S::File> {
        let mut file = match self.file {
            Some(file) => file.into_inner(),
            None => owner.create_file()?,
        };
        file.write_all(&self.unwritten)?;
        Ok(file)
    }

    /// Moves what is in memory to the file.
    pub(super) async fn spill(
        self,
        owner: Arc<S>,
        context: Arc<SinkContext>,
    ) -> Result<Self, Reply> {
        let (disk, wait) = (owner.disk().clone(), context.limits.stall_timeout);
        let file = disk.run(wait, move || Ok(owner.disk().guard(self.into_file(&owner)?)));
        Ok(Self::new(Some(file.await.map_err(not_stored)?)))
    }
}

struct SpoolSink<S: Spooler> {
    owner: Arc<S>,
    context: Arc<SinkContext>,
    /// Empty while it is `spilling`.
    spool: Spool<S>,
    spilling: Option<BoxFuture<Result<Spool<S>, Reply>>>,
}

pub(super) fn spooled<S: Spooler>(owner: &Arc<S>, context: &Arc<SinkContext>) -> Box<dyn Sink> {
    let (owner, context) = (owner.clone(), context.clone());
    Box::new(SpoolSink { owner, context, spool: Spool::new(None), spilling: None })
}

impl<S: Spooler> Sink for SpoolSink<S> {
    fn write(&mut self, chunk: &[u8], size: u64) -> Result<(), Reply> {
        self.owner.check_size(&self.context, size)?;
        self.spool.unwritten.reserve(chunk.len());
        unescape(chunk, &mut self.spool.unwritten);
        Ok(())
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Reply>> {
        if self.spool.unwritten.len() >= SPILL_FROM {
            let spool = mem::replace(&mut self.spool, Spool::new(None));
            self.spilling = Some(Box::pin(spool.spill(self.owner.clone(), self.context.clone())));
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

/// The reply when work that delivers nothing by itself has failed.
pub(super) fn not_stored(error: DiskError) -> Reply {
    match error {
        DiskError::Failed(error) => {
            failed_for_now(format_args!("cannot store the message: {}", describe(&error)))
        }
        DiskError::NotStarted | DiskError::Unfinished => failed_for_now(NOT_ANSWERING),
    }
}
