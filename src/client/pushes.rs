//! What a push or a pull asks of the node that the client talks to.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Client, ClientError, connection::on_path};
use crate::{
    folder::OwnFiles,
    protocol::{Mode, PUSHES_APPLICATION},
    text::printable,
};

const LONGEST_ANSWER: u64 = 4 << 20;

impl Client {
    pub(crate) async fn own_files(&mut self) -> Result<OwnFiles, ClientError> {
        Ok(OwnFiles::from_bytes(&self.ask_own_node("own").await?))
    }

    /// The number for a new push, which is 0 if the node has no store.
    pub(crate) async fn next_push(&mut self) -> Result<u64, ClientError> {
        let answer = self.ask_own_node("next").await?;
        String::from_utf8_lossy(&answer)
            .parse()
            .map_err(|error| ClientError::NoReply(io::Error::other(error)))
    }

    /// Has the node keep only the newest waiting push of a `series` for each destination.
    pub(crate) async fn drop_replaced_pushes(&mut self, series: &str) -> Result<(), ClientError> {
        self.ask_own_node(&format!("replace {series}")).await.map(drop)
    }

    async fn ask_own_node(&mut self, line: &str) -> Result<Vec<u8>, ClientError> {
        let destination = format!("{}/{PUSHES_APPLICATION}", self.report("").await?.1.name);
        // The node speaks only when it is asked, so nothing is unread.
        let mut stream = self.open(Mode::Stream, &destination).await?.0.stream.into_inner();
        let asking = async {
            let mut answer = Vec::new();
            stream.write_all(format!("{line}\n").as_bytes()).await?;
            (&mut stream).take(LONGEST_ANSWER).read_to_end(&mut answer).await?;
            match answer.split_first() {
                Some((b'+', value)) => Ok(value.into()),
                Some((_, why)) => Err(io::Error::other(printable(why, 400))),
                None => Err(io::ErrorKind::UnexpectedEof.into()),
            }
        };
        on_path(self.timeout, "gave no answer", asking).await.map_err(ClientError::NoReply)
    }
}
