//! A real node behind real sockets, and an observer on each of them.
//!
//! Every command and reply that the observer is told was read from a socket. A reply says what went
//! out, and the node's dials say where. The harness never sleeps and never looks at the routing table.

use std::{
    collections::HashMap,
    future::poll_fn,
    io, mem,
    task::{Context, Poll},
};

use super::{
    ReplayError,
    driver::{Observer, Request, Script, Transcriber, proxy_name},
    loopback::{LONGEST_LINE, Loopback, MOST_IDLE, TIMEOUT},
    onward::{Onward, OnwardDialler},
};
use crate::{
    node::{Running, attach},
    peer::poll_reply,
    protocol::{Capabilities, Code, Command, Port, Reply},
    routing::Table,
    text::{FileError, quoted},
    transport::{BufferedStream, within},
};

/// Commands are sent without a wait for their replies, until they fill this many bytes.
const MOST_AHEAD: usize = 32 * 1024;

pub(super) struct Harness {
    node: Running,
    dialler: OnwardDialler,
    callers: HashMap<Port, Sender>,
    /// With this many callers, those with no session are closed to save descriptors.
    sweep_at: usize,
}

/// The harness as the neighbour that sends commands to one port.
struct Sender {
    stream: BufferedStream,
    /// The reply to its opening line is yet to come.
    is_new: bool,
    in_session: bool,
    onward: Option<Onward>,
}

impl Harness {
    pub(super) async fn start(table: Table) -> io::Result<Self> {
        let loopback = Loopback::new().await?;
        let dialler = OnwardDialler::new(loopback.clone());
        let links: Vec<_> = table.entries().iter().map(|entry| entry.port).collect();
        let node = loopback.node(
            proxy_name(),
            table,
            links.into_iter(),
            Capabilities::PLAIN,
            dialler.clone(),
        );
        let (node, callers) = (Running(node), HashMap::new());
        Ok(Self { node, dialler, callers, sweep_at: MOST_IDLE })
    }

    pub(super) async fn play(
        mut self,
        script: &mut impl Script,
        transcriber: &mut impl Transcriber,
    ) -> Result<(), ReplayError> {
        let mut ahead = *script;
        while let Some((Request { port, .. }, _)) = ahead.next()? {
            let mut caller = match self.callers.remove(&port) {
                Some(caller) => caller,
                None => within(TIMEOUT, "no connection", self.connect(port)).await?,
            };
            // These are all for one port, so each dial belongs to that port's caller.
            for _ in 0..caller.send(port, *script)? {
                let (request, offset) = script.next()?.expect("a copy has just read it");
                transcriber.asked(&request, offset);
                within(TIMEOUT, "no answer", caller.observe(request, &self.dialler, transcriber))
                    .await?;
                transcriber.answered(&request, offset)?;
            }
            self.dialler.expect_no_dial()?;
            self.callers.insert(port, caller);
            ahead = *script;
        }
        *script = ahead;
        // No observer sees what hanging up causes.
        for (_, caller) in self.callers.drain() {
            within(TIMEOUT, "no end of a connection", caller.hang_up()).await?;
        }
        Ok(self.dialler.expect_no_dial()?)
    }

    async fn connect(&mut self, port: Port) -> io::Result<Sender> {
        if self.callers.len() >= self.sweep_at {
            let idle: Vec<_> = self.callers.extract_if(|_, caller| !caller.in_session).collect();
            for (_, caller) in idle {
                caller.hang_up().await?;
            }
            self.sweep_at = self.callers.len() + MOST_IDLE;
        }
        let (theirs, ours) = self.dialler.loopback.pair().await?;
        attach(&self.node.0, port, Box::new(theirs), None);
        // A node hangs up on a first line that looks like HTTP or TLS, and the statement's does not.
        let mut stream = BufferedStream::new(Box::new(ours));
        stream.queue().extend_from_slice(b"\n");
        Ok(Sender { stream, is_new: true, in_session: false, onward: None })
    }
}

impl Sender {
    /// Queues some of the commands that `script` has next for `port`, and gives their number.
    fn send(&mut self, port: Port, mut script: impl Script) -> Result<usize, FileError> {
        let (queue, mut count) = (self.stream.queue(), 0);
        while queue.len() < MOST_AHEAD
            && let Some((request, _)) = script.next()?.filter(|(next, _)| next.port == port)
        {
            queue.extend_from_slice(request.wire);
            count += 1;
        }
        Ok(count)
    }

    /// Tells the observer all that the node has done for `request`.
    async fn observe(
        &mut self,
        request: Request<'_>,
        dialler: &OnwardDialler,
        observer: &mut impl Observer,
    ) -> io::Result<()> {
        if mem::take(&mut self.is_new) {
            poll_fn(|cx| self.poll_reply(cx)).await?;
        }
        let reply = dialler.loopback.expect_no_fault(poll_fn(|cx| self.poll_reply(cx)).await?)?;
        let is_to = matches!(request.command, Command::To(_));
        if reply.code == Code::SessionEnded || (is_to && reply.code.is_accepted()) {
            self.in_session = is_to;
            if let Some(mut old) = self.onward.take() {
                old.report_command(observer).await?;
                // A session for the same port follows on the old one's connection.
                match reply.code == Code::Forwarded && !old.has_ended().await? {
                    true => self.onward = Some(old),
                    false => old.expect_end(b"").await?,
                }
            }
            if reply.code == Code::Forwarded && self.onward.is_none() {
                self.onward = dialler.take();
            }
        }
        if reply.code == Code::Forwarded {
            let nowhere = || io::Error::other("the node answered 100 and sent nothing on");
            self.onward.as_mut().ok_or_else(nowhere)?.report_command(observer).await?;
        }
        observer.replied(request.port, reply.code);
        Ok(())
    }

    /// While a long body goes in it must also be taken out, or the node would stop reading.
    fn poll_reply(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Reply>> {
        _ = self.stream.poll_flush(cx)?;
        let reply = poll_reply(&mut self.stream, cx, Capabilities::VIA, LONGEST_LINE);
        if let (Poll::Pending, Some(onward)) = (&reply, &mut self.onward) {
            _ = onward.poll_rest(cx, usize::MAX)?;
        }
        reply
    }

    async fn hang_up(mut self) -> io::Result<()> {
        poll_fn(|cx| self.stream.poll_shutdown(cx)).await?;
        if let Some(onward) = self.onward {
            onward.expect_end(b"QUIT\n").await?;
        }
        match poll_fn(|cx| self.stream.poll_input(cx)).await? {
            None => Ok(()),
            Some(extra) => {
                Err(io::Error::other(format!("a reply was left over: {}", quoted(extra.bytes()))))
            }
        }
    }
}
