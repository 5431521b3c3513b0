//! The `print` application.

use std::{io::IsTerminal, sync::Arc};

use super::{
    console::with_stdout,
    held::{Form, HeldBody, held},
    sink::{Heading, Outcome, Sink, SinkContext},
};
use crate::{
    protocol::Reply,
    text::{counted, for_terminal},
};

/// A body up to this size goes out in one write with its heading.
const JOINED_UP_TO: usize = 8 * 1024;

pub(super) fn begin(context: &Arc<SinkContext>) -> Box<dyn Sink> {
    held(context, Form::Unescaped, |context, body| Outcome::later(print(context, body)))
}

async fn print(context: Arc<SinkContext>, body: HeldBody) -> Result<(), Reply> {
    let (Heading { node, destination, path, .. }, HeldBody { bytes: body, share }) =
        (&context.heading, body);
    let wait = context.delivery_timeout().min(context.limits.stall_timeout);
    // A client can put any names before the origin's.
    let first = context.heading.first_node();
    let from =
        if path.nodes().next() == Some(first) { "".into() } else { format!(" from {first}") };
    let heading = format!(
        "--- {node} got {}{from} for {destination}, by way of {}\n",
        counted(body.len(), "byte"),
        path.as_str()
    );
    with_stdout(wait, move |stdout| {
        let _held_until_written = share;
        let shown = stdout.file.is_terminal().then(|| for_terminal(&body));
        let body = shown.as_ref().map_or(&body[..], String::as_bytes);
        let end: &[u8] = if body.is_empty() || body.ends_with(b"\n") { b"" } else { b"\n" };
        let parts = [heading.as_bytes(), body, end];
        stdout.end_line()?;
        match body.len() <= JOINED_UP_TO {
            true => stdout.write(&parts.concat()),
            false => parts.iter().try_for_each(|part| stdout.write(part)),
        }
    })
    .await
}
