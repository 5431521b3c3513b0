//! The first node's part in a push or a pull.
//!
//! The client says one line: `own` for the node's own files, `next` for the number of a new push, or
//! `replace SERIES` to drop those that a queued push replaces. The answer is `+` and a value, or `-`
//! and a reason.

use std::io;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::{
    opener::{Entry, Opener, raw_end},
    outlet::Outlet,
};
use crate::{
    engine::{Offered, Route},
    folder::{OwnFiles, PushNumbers},
    node::config::RuntimeConfig,
    protocol::{Code, Origin, Reply},
    text::describe,
    transport::{BufferedStream, MemoryStream, within},
};

const LONGEST_LINE: usize = 256;

impl Opener {
    pub(super) fn order_pushes(&self, route: &Route) -> Offered<Outlet> {
        let (Entry::ThisNode, Some(origin)) = (&self.entry, route.with.origin.clone()) else {
            return Err(Reply::from(Code::Forbidden).because("that is for a node's own clients"));
        };
        let (config, (near, far)) = (self.config.clone(), MemoryStream::pair(LONGEST_LINE));
        self.node.context.shutdown.spawn(async move {
            // The client sees any failure.
            _ = within(config.limits.stall_timeout, "no answer", serve(far, &config, &origin))
                .await;
        });
        Ok(raw_end(BufferedStream::new(Box::new(near))))
    }
}

async fn serve(
    mut stream: MemoryStream,
    config: &RuntimeConfig,
    origin: &Origin,
) -> io::Result<()> {
    let mut line = String::new();
    BufReader::new(&mut stream).take(LONGEST_LINE as u64).read_line(&mut line).await?;
    let line = line.strip_suffix('\n').ok_or(io::ErrorKind::UnexpectedEof)?;
    let answer = match answer(line, config, origin).await {
        Ok(value) => [b"+", &value[..]].concat(),
        Err(why) => format!("-{why}").into(),
    };
    stream.write_all(&answer).await?;
    stream.shutdown().await
}

async fn answer(line: &str, config: &RuntimeConfig, origin: &Origin) -> Result<Vec<u8>, String> {
    let number = match (line, line.strip_prefix("replace "), &config.store) {
        ("own", ..) if origin.port.is_local() => {
            return Ok(OwnFiles::of(&config.network).to_bytes());
        }
        // Any other port may be open to other machines.
        ("own", ..) => return Ok(Vec::new()),
        ("next", _, None) => 0,
        ("next", _, Some(store)) => {
            let numbers = PushNumbers::in_store(store.folder());
            let next = store.disk.run(config.limits.stall_timeout, move || numbers.next()).await;
            next.map_err(|error| format!("cannot number the push: {}", describe(&error.into())))?
        }
        (_, Some(series), Some(store)) if series.starts_with("push-") => {
            store.drop_replaced(origin, series).await.map_err(|error| error.to_string())?
        }
        _ => return Err("it does not know that question".into()),
    };
    Ok(number.to_string().into())
}
