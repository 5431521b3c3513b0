//! `send` with ids, names and many messages in flight.

use std::{ops::ControlFlow, os::unix::ffi::OsStrExt, time::Duration};

use tokio::{
    runtime::Handle,
    sync::mpsc,
    task::{JoinHandle, spawn_blocking},
};

use super::{
    Send,
    input::{Item, check_names, is_stdin, is_typed, measure, read_files, read_lines},
    report::{Reporter, status},
};
use crate::{
    ClientError, Message, Receipt, SendOptions,
    cli::{
        Failure,
        output::{self, Progress},
    },
    client::{Event, Outgoing},
    protocol::Label,
    text::counted,
};

/// The messages that are read before their turn.
const AHEAD: usize = 64;

/// The messages so far.
#[derive(Default)]
struct Tally {
    sent: usize,
    failed: usize,
    in_doubt: usize,
    status: u8,
    output: Option<Failure>,
}

impl Send {
    pub(super) async fn pipelined(self) -> Result<(), Failure> {
        let key =
            Label { id: self.id.as_ref().map(|key| key.as_bytes().into()), ..Label::default() };
        key.check().map_err(|why| Failure::BadInput(format!("--id: {why}")))?;
        if key.id.is_some() && !self.lines {
            check_names(&self.files)?;
        }
        let (count, size) = measure(&self.files, self.recursive)?;
        let is_typed = self.files.iter().any(|path| is_typed(path));
        if is_typed {
            output::note(if self.lines {
                "Type a message on each line, and end with Ctrl-D."
            } else {
                "Type the message, and end it with Ctrl-D."
            });
        }
        let options = SendOptions {
            queue: self.queue,
            retry: self.retry.unwrap_or(Duration::ZERO),
            may_drop_ids: !self.queue && self.id.is_none(),
            ..SendOptions::default()
        };
        let (mut input, reading) = self.start_reading(key.id);
        let progress =
            Progress::new(size).hidden_if(is_typed || self.lines || self.member.is_some());
        let mut tally = Tally::default();
        self.node.client().send_from(&self.destination, &mut input, options, |event| match event {
            Event::Sent(item, bytes) => {
                item.size.set(item.size.get().max(bytes));
                progress.reached(item.start + bytes);
            }
            Event::Done(item, receipt) => progress.above(|| self.count(&item, &receipt, &mut tally)),
            Event::Retrying(error) => progress.above(|| {
                self.note(format_args!("{}; trying again", self.node.explain(error)));
            }),
            Event::WithoutIds(error) => progress.above(|| {
                self.note(format_args!(
                    "warning: {}\nSending one message at a time, without ids or names, and retrying only what is safe.",
                    self.node.explain(error)
                ));
            }),
        })
        .await;
        drop(progress);

        // A pipe may never end, so only what has been read of it is reported as not tried.
        let is_cut_short = !input.is_closed() && (size.is_none() || !self.json);
        if is_cut_short {
            input.close();
        }
        while let Some(message) = input.recv().await {
            let (item, receipt) = message.into_receipt(Err(ClientError::NotTried));
            self.count(&item, &receipt, &mut tally);
        }
        if !is_cut_short && let Ok(Err(unreadable)) = reading.await {
            tally.note(&self, unreadable, 2);
        }
        tally.finish(&self, if self.lines { None } else { Some(count) })
    }

    fn start_reading(
        &self,
        key: Option<Vec<u8>>,
    ) -> (mpsc::Receiver<Outgoing<Item>>, JoinHandle<Result<(), String>>) {
        let (paths, is_recursive, by_lines) = (self.files.clone(), self.recursive, self.lines);
        let is_one = !by_lines && matches!(&paths[..], [path] if is_stdin(path) || !path.is_dir());
        let ((feed, input), mut start) = (mpsc::channel(AHEAD), 0);
        let runtime = Handle::current();
        // An id that was given for a file by name stands for all of that file.
        let may_grow = is_recursive || key.is_none();
        let mut take =
            move |item: Item, own_key: Vec<u8>, message: Message| {
                let message = match &key {
                    Some(key) if is_one => message.with_id(&key[..]),
                    Some(key) => message.with_id([key, &b"/"[..], &own_key].concat()),
                    None => message,
                };
                let item = Item { start, ..item };
                start += item.size.get();
                if by_lines {
                    // A long line waits for the room of many short ones, which bounds the memory.
                    drop(runtime.block_on(feed.reserve_many(
                        (item.size.get() / Message::SMALL).min(AHEAD as u64) as usize,
                    )));
                }
                feed.blocking_send(message.into_outgoing(item))
                    .map_or(ControlFlow::Break(()), ControlFlow::Continue)
            };
        let read = move || {
            if by_lines {
                return read_lines(&paths, &mut take);
            }
            _ = read_files(&paths, is_recursive, may_grow, &mut take);
            Ok(())
        };
        (input, spawn_blocking(read))
    }

    fn count(&self, item: &Item, receipt: &Receipt, tally: &mut Tally) {
        let reporter = Reporter(self);
        if let Err(failure) = reporter.print(item, receipt) {
            tally.output.get_or_insert(failure);
        }
        tally.in_doubt += usize::from(receipt.may_have_arrived());
        match receipt.outcome() {
            Ok(_) => tally.sent += 1,
            Err(ClientError::NotTried) => tally.failed += 1,
            Err(error) => {
                tally.failed += 1;
                tally.note(self, reporter.explain(item, receipt), status(error));
            }
        }
    }
}

impl Tally {
    fn note(&mut self, send: &Send, message: String, status: u8) {
        send.note(format_args!("error: {message}"));
        self.status = self.status.max(status);
    }

    /// `count` is the number of all messages, if that is known.
    fn finish(self, send: &Send, count: Option<usize>) -> Result<(), Failure> {
        if self.status == 0 {
            return self.output.map_or(Ok(()), Err);
        }
        // A folder may have changed since it was counted.
        let failed = count.unwrap_or(0).saturating_sub(self.sent).max(self.failed);
        if self.sent + failed > 1 || count.is_none() {
            let rest = if count.is_none() { " that were read" } else { "" };
            send.note(format_args!(
                "Of {}{rest}, {failed} failed or were not tried, and {} of those may have arrived.",
                counted(self.sent + failed, "message"),
                self.in_doubt
            ));
        }
        Err(Failure::Status(self.status, None))
    }
}
