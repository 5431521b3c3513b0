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
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx, target))?;
        self.reserved = None;
        match self.state {
            State::Closed => return Poll::Pending,
            State::Closing => {
                ready!(target.poll_shutdown(cx))?;
                self.state = State::Closed;
                return Poll::Ready(Ok(()));
            }
            State::Open => {}
        }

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
