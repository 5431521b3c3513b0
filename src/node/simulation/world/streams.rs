//! The streams between a world's nodes, which misbehave.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf, split},
    time::sleep,
};
use tokio_util::sync::CancellationToken;

use super::{End, Life, PLAIN_LINK, World};
use crate::{
    node::attach,
    protocol::Port,
    transport::{BoxFuture, Dialler, Duplex, MemoryStream, Stream},
};

impl World {
    /// A client's connection to port 0, and a token that is cancelled if a fault ends it.
    pub(in crate::node::simulation) fn call(
        self: &Arc<Self>,
        node: usize,
    ) -> Option<(MemoryStream, CancellationToken)> {
        let life = self.life(node)?;
        let harmed = life.ended.child_token();
        Some((self.connect([node, node], &life, Port::LOCAL, harmed.clone()), harmed))
    }

    /// Attaches a new connection to `port` of the second node, and gives the first node's end.
    fn connect(
        self: &Arc<Self>,
        [from, to]: [usize; 2],
        life: &Life,
        port: Port,
        harmed: CancellationToken,
    ) -> MemoryStream {
        let size = 1 << self.random().u32(3..13);
        let (near, mut near_pipe) = MemoryStream::pair(size);
        let (far, mut far_pipe) = MemoryStream::pair(size);
        let world = self.clone();
        tokio::spawn(async move {
            let (from_near, to_near) = split(&mut near_pipe);
            let (from_far, to_far) = split(&mut far_pipe);
            let there = world.pump([from, to], from_near, to_far);
            let back = world.pump([to, from], from_far, to_near);
            if tokio::try_join!(biased; there, back).is_err() {
                near_pipe.abort_on_close(true);
                far_pipe.abort_on_close(true);
                harmed.cancel();
            }
        });
        attach(&life.node, port, mortal(far, life.crashed.clone()), None);
        near
    }

    /// Carries one direction in pieces of any size. At some byte it may fail, or crash either end.
    async fn pump(
        self: &Arc<Self>,
        [from, to]: [usize; 2],
        mut source: impl AsyncRead + Unpin,
        mut sink: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let (mut random, mut buffer) = (self.random(), [0; 1024]);
        let reach = 1 << random.u32(3..if self.has_stores() || self.has_tls { 17 } else { 12 });
        let mut fuse = if random.u8(..14) == 0 { random.usize(1..reach) } else { usize::MAX };
        loop {
            let most = fuse.min(1 << random.u32(..11));
            let length = source.read(&mut buffer[..most]).await?;
            // A healed link is quick, or the handshakes of a long sealed path could outlast a `TO`.
            if random.u8(..4) == 0 && !self.state.lock().healed {
                sleep(Duration::from_millis(random.u64(..20))).await;
            }
            self.until_clear(&[[from, to]]).await;
            if length == 0 {
                return sink.shutdown().await;
            }
            sink.write_all(&buffer[..length]).await?;
            fuse -= length;
            if fuse == 0 {
                fuse = usize::MAX;
                let healed = self.state.lock().healed;
                match random.u8(..4) {
                    _ if healed => {}
                    0 => self.end(from, true),
                    1 => self.end(to, true),
                    _ => {
                        self.count("broken connections");
                        return Err(io::ErrorKind::ConnectionReset.into());
                    }
                }
            }
        }
    }
}

pub(super) struct FaultyDialler {
    pub(super) world: Weak<World>,
    pub(super) from: usize,
    pub(super) crashed: CancellationToken,
}

impl Dialler for FaultyDialler {
    fn dial(&self, port: Port, _: Vec<SocketAddr>) -> BoxFuture<io::Result<Stream>> {
        let (world, from, crashed) =
            (self.world.upgrade().unwrap(), self.from, self.crashed.clone());
        Box::pin(async move {
            if port.number() == PLAIN_LINK {
                let (near, far) = MemoryStream::pair(1 << world.random().u32(5..13));
                tokio::spawn(world.read_at(End::Plain(from), far));
                return Ok(mortal(near, crashed));
            }
            let Some(to) = usize::from(port.number()).checked_sub(1) else {
                let (near, far) = MemoryStream::pair(1 << world.random().u32(5..13));
                tokio::spawn(world.echo(far));
                return Ok(mortal(near, crashed));
            };
            world.until_clear(&[[from, to], [to, from]]).await;
            let life = world.life(to).ok_or(io::ErrorKind::ConnectionRefused)?;
            let stream = world.connect(
                [from, to],
                &life,
                Port::new(from + 1).unwrap(),
                CancellationToken::new(),
            );
            Ok(mortal(stream, crashed))
        })
    }
}

/// A node's end of a stream. A node that has crashed gets no last words out.
pub(super) fn mortal(stream: MemoryStream, crashed: CancellationToken) -> Stream {
    Box::new(Mortal { stream, crashed })
}

struct Mortal {
    stream: MemoryStream,
    crashed: CancellationToken,
}

impl Duplex for Mortal {
    fn beneath(&self) -> Option<&dyn Duplex> {
        Some(&self.stream)
    }
}

impl AsyncRead for Mortal {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        space: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, space)
    }
}

impl AsyncWrite for Mortal {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        match self.crashed.is_cancelled() {
            true => Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())),
            false => Pin::new(&mut self.stream).poll_write(cx, bytes),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
