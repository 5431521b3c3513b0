//! The `print` application, and the one way that a running daemon writes to standard output.

use std::{
    fs::File,
    io::{self, IsTerminal, Write},
    os::fd::AsFd,
    sync::Arc,
    time::Duration,
};

use tokio::{sync::Mutex, task::spawn_blocking, time::timeout};

use super::{
    held::{Form, HeldBody, held},
    sink::{Envelope, Outcome, Sink, SinkContext, failed, unconfirmed},
};
use crate::{
    protocol::Reply,
    text::{counted, describe, for_terminal},
};

/// Keeps messages whole, and lets a blocked output take up only one thread.
static TURN: Mutex<()> = Mutex::const_new(());

pub(super) fn begin(context: &Arc<SinkContext>) -> Box<dyn Sink> {
    held(context, Form::Unescaped, |context, body| Outcome::later(print(context, body)))
}

async fn print(context: Arc<SinkContext>, body: HeldBody) -> Result<(), Reply> {
    let (Envelope { node, destination, path }, HeldBody { bytes: body, share }) =
        (&context.envelope, body);
    let wait = context.delivery_timeout().min(context.limits.stall_timeout);
    let heading = format!(
        "--- {node} got {} for {destination}, by way of {}\n",
        counted(body.len(), "byte"),
        path.as_str()
    );
    with_stdout(wait, move |stdout| {
        let _held_until_written = share;
        let shown = stdout.is_terminal().then(|| for_terminal(&body));
        let body = shown.as_ref().map_or(&body[..], String::as_bytes);
        let end: &[u8] = if body.is_empty() || body.ends_with(b"\n") { b"" } else { b"\n" };
        let mut stdout = io::BufWriter::new(stdout);
        [heading.as_bytes(), body, end].iter().try_for_each(|part| stdout.write_all(part))?;
        stdout.flush()
    })
    .await
}

/// Writes `text` between messages. The error says why it could not.
pub(crate) async fn write_to_stdout(text: String, wait: Duration) -> Result<(), Reply> {
    with_stdout(wait, move |stdout| stdout.write_all(text.as_bytes())).await
}

async fn with_stdout(
    wait: Duration,
    write: impl FnOnce(&mut File) -> io::Result<()> + Send + 'static,
) -> Result<(), Reply> {
    const BLOCKED: &str = "standard output is blocked";
    let deadline = tokio::time::Instant::now() + wait;
    let turn = timeout(wait, TURN.lock()).await.map_err(|_| failed(BLOCKED))?;
    let writing = spawn_blocking(move || {
        let _turn = turn;
        // `Stdout` itself would keep what it failed to write, and would hide a closed descriptor.
        write(&mut File::from(io::stdout().as_fd().try_clone_to_owned()?))
    });
    let written =
        tokio::time::timeout_at(deadline, writing).await.map_err(|_| unconfirmed(BLOCKED))?;
    (written.unwrap_or_else(|error| Err(error.into()))).map_err(|error| {
        failed(format_args!("cannot write to standard output: {}", describe(&error)))
    })
}
