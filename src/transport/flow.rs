//! One direction of a tunnel: raw bytes from one stream to another, and then its end.

use std::{
    io,
    sync::Arc,
    task::{Context, Poll, ready},
};

use super::{
    buffered::BufferedStream,
    read_budget::{ReadBudget, Reservation},
    splice::Pipe,
};

/// From this size of read, the next bytes are spliced.
const BULK: usize = 16 * 1024;

/// Bytes on their way in one direction.
#[derive(Default)]
pub(crate) struct Flow {
    state: State,
    /// Holds spliced bytes that the target has yet to take.
    pipe: Option<Pipe>,
    reserved: Option<Reservation>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Open,
    /// The source has ended, and the target is yet to be told.
    Closing,
    Closed,
    /// The source has failed, so the target must not be told of a clean end.
    Cut,
}

/// Which stream of a flow has failed.
pub(crate) enum Broken {
    Source(io::Error),
    Target(io::Error),
}

impl Flow {
    pub(crate) fn is_closed(&self) -> bool {
        self.state == State::Closed
    }

    /// Whether it needs the target's bare socket, for bytes that it has spliced.
    pub(crate) fn is_splicing(&self) -> bool {
        self.pipe.is_some()
    }

    /// Whether there are bytes that `target` has not taken.
    pub(crate) fn is_blocked(&self, target: &BufferedStream) -> bool {
        self.pipe.is_some() || !target.is_flushed()
    }

    /// Takes one step, and is ready if that has changed anything. A half-close passes through.
    pub(crate) fn poll_step(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut BufferedStream,
        target: &mut BufferedStream,
        budget: &Arc<ReadBudget>,
    ) -> Poll<Result<(), Broken>> {
        ready!(self.poll_flush(cx, target)).map_err(Broken::Target)?;
        self.reserved = None;
        match self.state {
            State::Closed | State::Cut => return Poll::Pending,
            State::Closing => {
                ready!(target.poll_shutdown(cx)).map_err(Broken::Target)?;
                self.state = State::Closed;
            }
            State::Open => {
                if let Err(error) = ready!(self.poll_read(cx, source, target, budget)) {
                    self.state = State::Cut;
                    return Poll::Ready(Err(Broken::Source(error)));
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Passes on what came from `source` before it failed, but not its end: once a write has taken
    /// a socket's error, its reads end as if all were well. An error is the target's.
    pub(crate) fn poll_rest(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut BufferedStream,
        target: &mut BufferedStream,
        budget: &Arc<ReadBudget>,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!(self.poll_flush(cx, target))?;
            if self.state != State::Open {
                return Poll::Ready(Ok(()));
            }
            if ready!(self.poll_read(cx, source, target, budget)).is_err() {
                self.state = State::Cut;
            }
        }
    }

    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut BufferedStream,
        target: &mut BufferedStream,
        budget: &Arc<ReadBudget>,
    ) -> Poll<io::Result<()>> {
        if source.last_read() >= BULK
            && source.unread() == 0
            && let Some((socket, _)) = source.bare_socket().zip(target.bare_socket())
        {
            ready!(socket.poll_read_ready(cx))?;
            // With nothing to splice, a read tells an empty socket from its end or an error.
            if let Some(pipe) = Pipe::filled_from(socket)? {
                source.note_read(pipe.len());
                self.pipe = Some(pipe);
                return Poll::Ready(Ok(()));
            }
        }
        source.set_read_size(budget.read_size());
        match ready!(source.poll_input(cx))? {
            Some(input) => target.send(cx, input.bytes()),
            None => self.state = State::Closing,
        }
        self.reserved = budget.reserve(target.unsent());
        Poll::Ready(Ok(()))
    }

    fn poll_flush(
        &mut self,
        cx: &mut Context<'_>,
        target: &mut BufferedStream,
    ) -> Poll<io::Result<()>> {
        while let Some((pipe, socket)) = self.pipe.as_mut().zip(target.bare_socket()) {
            let count = ready!(pipe.poll_empty_into(cx, socket))?;
            target.note_written(count);
            self.pipe.take_if(|pipe| pipe.len() == 0);
        }
        target.poll_flush(cx)
    }
}
