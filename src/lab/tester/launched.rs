//! A server that the tester has started itself.

use std::{ffi::OsString, io, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    process::Child,
    task::JoinSet,
    time::timeout,
};

use super::program::{Group, STDERR, spawn};
use crate::app::ended_in_words;

/// Dropping it kills the server with all that it has started.
pub(super) struct Launched {
    group: Option<Group>,
    child: Child,
    /// The end of what it has written to either output.
    output: Arc<Mutex<Vec<u8>>>,
    pipes: JoinSet<()>,
}

impl Launched {
    /// The server gets its `table` on standard input.
    pub(super) fn start(command: &[OsString], table: String) -> io::Result<Self> {
        let (mut child, group) = spawn(command)?;
        let (output, mut pipes) = (Arc::<Mutex<Vec<u8>>>::default(), JoinSet::new());
        if let Some(mut stdin) = child.stdin.take() {
            // One that reads none of it will not listen where it should, and that is reported.
            pipes.spawn(async move { _ = stdin.write_all(table.as_bytes()).await });
        }
        pipes.extend(child.stdout.take().map(|pipe| keep_end(pipe, output.clone())));
        pipes.extend(child.stderr.take().map(|pipe| keep_end(pipe, output.clone())));
        Ok(Self { group: Some(group), child, output, pipes })
    }

    /// How it has ended, if it does within `wait`.
    pub(super) async fn ending(&mut self, wait: Duration) -> Option<String> {
        let status = timeout(wait, self.child.wait()).await.ok()?.ok()?;
        Some(format!("the server {}", ended_in_words(status)))
    }

    /// Gives the end of its output.
    pub(super) async fn stop(mut self) -> Vec<u8> {
        self.group.take();
        self.ending(Duration::from_secs(1)).await;
        _ = timeout(Duration::from_secs(1), self.pipes.join_all()).await;
        std::mem::take(&mut self.output.lock())
    }
}

async fn keep_end(mut pipe: impl AsyncRead + Unpin, end: Arc<Mutex<Vec<u8>>>) {
    let mut buffer = vec![0; 16 * 1024];
    while let Ok(length @ 1..) = pipe.read(&mut buffer).await {
        let mut end = end.lock();
        end.extend_from_slice(&buffer[..length]);
        let surplus = end.len().saturating_sub(STDERR);
        end.drain(..surplus);
    }
}
