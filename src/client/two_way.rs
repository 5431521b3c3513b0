//! The sessions that bring bytes back: calls, streams and reports.

use std::{future::poll_fn, io, pin::pin};

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::{Client, ClientError, connection::on_path, pipeline::send_one};
use crate::protocol::{AnswerFrame, Code, Mode, Reply, Report};

impl Client {
    /// Sends `message` to an application that answers, and writes its output to `stdout` and
    /// `stderr` as that comes. Gives its exit status.
    ///
    /// The output is whole only if this succeeds. A status other than 0 is no error.
    pub async fn call(
        &mut self,
        destination: &str,
        message: impl AsyncRead,
        stdout: impl AsyncWrite,
        stderr: impl AsyncWrite,
    ) -> Result<u8, ClientError> {
        let (mut connection, route) = self.open(Mode::Answer, destination).await?;
        // An ordinary close would pass for a half-close, and leave the program running.
        connection.stream.duplex().abort_on_close(true);
        // The last node answers from here on, and does not know the path before it.
        let on_route = |error| match error {
            ClientError::Refused(mut refusal) if !route.path.is_empty() => {
                refusal.path = route.path.clone();
                ClientError::Refused(refusal)
            }
            error => error,
        };
        send_one(&mut connection, Mode::Answer, message).await.map_err(on_route)?;
        connection.stream.set_read_size(4 * AnswerFrame::LARGEST);
        let (mut stdout, mut stderr, mut status) = (pin!(stdout), pin!(stderr), None);
        loop {
            let frame = connection.stream.decode(AnswerFrame::decode);
            let frame = on_path(self.timeout, "gave no answer", frame).await;
            let frame = frame.and_then(|frame| frame.map_err(io::Error::other));
            match frame.map_err(ClientError::NoReply)? {
                Some(AnswerFrame::Out(bytes)) => write_now(&mut stdout, &bytes).await?,
                Some(AnswerFrame::Err(bytes)) => write_now(&mut stderr, &bytes).await?,
                Some(AnswerFrame::Exit(number)) => status = Some(number),
                None => break,
            }
        }
        let reply = connection.reply().await;
        connection.stream.duplex().abort_on_close(reply.is_err());
        match (reply.map_err(ClientError::NoReply)?, status) {
            (reply, Some(0)) if reply.code.is_accepted() => Ok(0),
            (reply, Some(status @ 1..)) if reply.code == Code::ApplicationFailed => Ok(status),
            (reply, _) if reply.code.is_accepted() => {
                Err(ClientError::NoReply(io::Error::other("the answer had no status")))
            }
            (refusal, _) => Err(on_route(ClientError::Refused(refusal))),
        }
    }

    /// The report of the node that `destination` leads to, with the path there. An empty
    /// destination is the node that this client talks to.
    pub(crate) async fn report(
        &mut self,
        destination: &str,
    ) -> Result<(Reply, Report), ClientError> {
        let (mut connection, route) = self.open(Mode::Status, destination).await?;
        let mut text = Vec::new();
        let reading = async {
            while text.len() <= Report::LARGEST
                && let Some(input) = poll_fn(|cx| connection.stream.poll_input(cx)).await?
            {
                text.extend_from_slice(input.bytes());
            }
            Report::parse(&text).ok_or_else(|| io::Error::other("its report is not whole"))
        };
        Ok((
            route,
            on_path(self.timeout, "gave no report", reading)
                .await
                .map_err(ClientError::Connection)?,
        ))
    }
}

async fn write_now(
    output: &mut (impl AsyncWrite + Unpin),
    bytes: &[u8],
) -> Result<(), ClientError> {
    output.write_all(bytes).await.and(output.flush().await).map_err(ClientError::Output)
}
