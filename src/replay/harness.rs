//! A real node behind real sockets, and an observer on each of them.
//!
//! All that the observer is told was read from a socket. A reply says what went out, and the
//! sockets say where. The harness never sleeps and never looks at the routing table.

use std::{
    collections::HashMap,
    future::poll_fn,
    io,
    mem::{self, MaybeUninit},
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::BytesMut;
use parking_lot::Mutex;
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, ReadBuf},
    net::TcpStream,
};
use tokio_util::codec::Decoder;

use super::{
    driver::{Driver, Observer, Request, proxy_name},
    loopback::{LONGEST_LINE, Loopback, MOST_IDLE, TIMEOUT},
};
use crate::{
    engine::Dialect,
    node::{Running, attach},
    peer::poll_reply,
    protocol::{Code, Codec, Command, Frame, Port, Reply, Vocabulary},
    routing::Table,
    text::quoted,
    transport::{BoxFuture, BufferedStream, Dialler, Stream, within},
};

pub(super) struct Harness {
    node: Running,
    dialler: HarnessDialler,
    callers: HashMap<Port, Caller>,
    /// With this many callers, those with no session are closed to save descriptors.
    sweep_at: usize,
}

/// Takes the node's dials.
#[derive(Clone)]
struct HarnessDialler {
    loopback: Arc<Loopback>,
    dialled: Arc<Mutex<Option<Onward>>>,
}

impl Dialler for HarnessDialler {
    fn dial(&self, port: Port, _: Vec<SocketAddr>) -> BoxFuture<io::Result<Stream>> {
        let Self { loopback, dialled } = self.clone();
        Box::pin(async move {
            let (theirs, stream) = loopback.pair_for_node().await?;
            match dialled.lock().replace(Onward { port, stream, heard: Vec::new() }) {
                None => Ok(Box::new(theirs) as Stream),
                Some(_) => Err(io::Error::other("two dials for one command")),
            }
        })
    }
}

/// The harness as the neighbour that sends commands to one port.
struct Caller {
    stream: BufferedStream,
    in_session: bool,
    onward: Option<Onward>,
}

/// The harness as the neighbour that one session is forwarded to.
struct Onward {
    port: Port,
    stream: TcpStream,
    heard: Vec<u8>,
}

impl Driver for Harness {
    async fn start(table: Table) -> io::Result<Self> {
        let loopback = Loopback::new().await?;
        let dialler = HarnessDialler { loopback: loopback.clone(), dialled: Arc::default() };
        let links: Vec<_> = table.entries().iter().map(|entry| entry.port).collect();
        let node =
            loopback.node(proxy_name(), table, links.into_iter(), Dialect::Plain, dialler.clone());
        Ok(Self { node: Running(node), dialler, callers: HashMap::new(), sweep_at: MOST_IDLE })
    }

    async fn ask(
        &mut self,
        request: Request<'_>,
        observer: &mut (impl Observer + Send),
    ) -> io::Result<()> {
        within(TIMEOUT, "no answer", self.observe(request, observer)).await
    }

    async fn finish(mut self) -> io::Result<()> {
        for (_, caller) in self.callers.drain() {
            within(TIMEOUT, "no end of a connection", caller.hang_up()).await?;
        }
        self.dialler.expect_no_dial()
    }
}

impl Harness {
    async fn observe(
        &mut self,
        request: Request<'_>,
        observer: &mut impl Observer,
    ) -> io::Result<()> {
        let mut caller = match self.callers.remove(&request.port) {
            Some(caller) => caller,
            None => self.connect(request.port).await?,
        };
        caller.stream.queue().extend_from_slice(request.wire);
        let reply =
            self.dialler.loopback.expect_no_fault(poll_fn(|cx| caller.poll_reply(cx)).await?)?;

        let is_to = matches!(request.command, Command::To(_));
        if reply.code == Code::SessionEnded || (is_to && reply.code.is_accepted()) {
            caller.in_session = is_to;
            if let Some(old) = &mut caller.onward {
                old.report_command(observer).await?;
            }
            let new = self.dialler.dialled.lock().take();
            let stays = new.is_none() && reply.code == Code::Forwarded;
            if !stays && let Some(old) = mem::replace(&mut caller.onward, new) {
                old.expect_end(b"").await?;
            }
        }
        if reply.code == Code::Forwarded {
            let nowhere = || io::Error::other("the node answered 100 and sent nothing on");
            caller.onward.as_mut().ok_or_else(nowhere)?.report_command(observer).await?;
        }
        observer.replied(request.port, &reply);
        self.callers.insert(request.port, caller);
        self.dialler.expect_no_dial()
    }

    async fn connect(&mut self, port: Port) -> io::Result<Caller> {
        if self.callers.len() >= self.sweep_at {
            let idle: Vec<_> = self.callers.extract_if(|_, caller| !caller.in_session).collect();
            for (_, caller) in idle {
                caller.hang_up().await?;
            }
            self.sweep_at = self.callers.len() + MOST_IDLE;
        }
        let (theirs, ours) = self.dialler.loopback.pair().await?;
        attach(&self.node.0, port, Box::new(theirs), None);
        Ok(Caller { stream: BufferedStream::new(Box::new(ours)), in_session: false, onward: None })
    }
}

impl HarnessDialler {
    fn expect_no_dial(&self) -> io::Result<()> {
        match &*self.dialled.lock() {
            None => Ok(()),
            Some(stray) => {
                Err(io::Error::other(format!("the node dialled port {} unasked", stray.port)))
            }
        }
    }
}

impl Caller {
    /// While a long body goes in it must also be taken out, or the node would stop reading.
    fn poll_reply(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Reply>> {
        _ = self.stream.poll_flush(cx)?;
        let reply = poll_reply(&mut self.stream, cx, Vocabulary::Via, LONGEST_LINE);
        if let (Poll::Pending, Some(onward)) = (&reply, &mut self.onward) {
            while matches!(onward.poll_more(cx)?, Poll::Ready(true)) {}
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

impl Onward {
    /// Adds to what was heard. `false` at the end of the stream.
    fn poll_more(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<bool>> {
        let mut space = [MaybeUninit::uninit(); 32 * 1024];
        let mut space = ReadBuf::uninit(&mut space);
        ready!(Pin::new(&mut self.stream).poll_read(cx, &mut space))?;
        self.heard.extend_from_slice(space.filled());
        Poll::Ready(Ok(!space.filled().is_empty()))
    }

    /// Reads one whole command, and tells the observer its bytes.
    async fn report_command(&mut self, observer: &mut impl Observer) -> io::Result<()> {
        let (mut codec, mut undecoded) = (Codec::new(LONGEST_LINE), BytesMut::from(&*self.heard));
        loop {
            match codec.decode(&mut undecoded)? {
                Some(Frame::Command(Command::Data) | Frame::Body { last: false, .. }) => {}
                Some(_) => break,
                None => {
                    let known = self.heard.len();
                    if !poll_fn(|cx| self.poll_more(cx)).await? {
                        let port = self.port;
                        return Err(io::Error::other(format!("port {port} closed in mid-command")));
                    }
                    undecoded.extend_from_slice(&self.heard[known..]);
                }
            }
        }
        observer.sent_on(self.port, &self.heard[..self.heard.len() - undecoded.len()]);
        self.heard = undecoded.into();
        Ok(())
    }

    async fn expect_end(mut self, last: &[u8]) -> io::Result<()> {
        while self.heard.len() <= last.len() && poll_fn(|cx| self.poll_more(cx)).await? {}
        if self.heard != last {
            let (port, heard, last) = (self.port, quoted(&self.heard), quoted(last));
            return Err(io::Error::other(format!(
                "port {port} ended with {heard} where {last} was due"
            )));
        }
        // Everything has been read, and a reset spares the node's end its minute in TIME_WAIT.
        SockRef::from(&self.stream).set_linger(Some(Duration::ZERO))
    }
}
