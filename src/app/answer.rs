//! An application's output, on its way to a sender who has asked for it.

use std::{io, os::unix::process::ExitStatusExt, process::ExitStatus};

use tokio::{
    io::{AsyncRead, AsyncReadExt},
    sync::mpsc,
};

use crate::protocol::AnswerFrame;

/// The application's end. It waits while the sender is not reading.
#[derive(Clone, Debug)]
pub(crate) struct AnswerSender(mpsc::Sender<AnswerFrame>);

impl AnswerSender {
    pub(super) fn with_receiver() -> (Self, mpsc::Receiver<AnswerFrame>) {
        let (sender, receiver) = mpsc::channel(2);
        (Self(sender), receiver)
    }

    pub(super) async fn send(&self, frame: AnswerFrame) -> io::Result<()> {
        self.0.send(frame).await.map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    /// Whether the sender has fallen behind with its reading.
    pub(super) fn is_backed_up(&self) -> bool {
        self.0.capacity() == 0
    }

    /// Sends all that comes from `pipe`, in frames of one kind.
    pub(super) async fn pass_on(
        &self,
        mut pipe: impl AsyncRead + Unpin,
        frame: fn(Vec<u8>) -> AnswerFrame,
    ) -> io::Result<()> {
        loop {
            let mut bytes = Vec::with_capacity(AnswerFrame::LARGEST);
            match (&mut pipe).take(AnswerFrame::LARGEST as u64).read_buf(&mut bytes).await? {
                0 => return Ok(()),
                _ => self.send(frame(bytes)).await?,
            }
        }
    }

    /// A program that a signal killed gets 128 and that signal's number, as in a shell.
    pub(super) async fn exit(&self, status: ExitStatus) -> io::Result<()> {
        let number = status.code().or(status.signal().map(|signal| 128 + signal));
        self.send(AnswerFrame::Exit(
            number.and_then(|number| number.try_into().ok()).unwrap_or(u8::MAX),
        ))
        .await
    }
}
