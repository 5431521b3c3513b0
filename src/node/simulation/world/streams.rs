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
    io::{
        AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, Join, ReadHalf, WriteHalf, duplex,
        join, split,
    },
    time::sleep,
};
use tokio_util::sync::CancellationToken;

use super::{End, Life, PLAIN_LINK, World};
use crate::{
    node::attach,
    protocol::Port,
    transport::{BoxFuture, Dialler, Duplex, Stream},
};

impl World {
    /// A client's connection to port 0, and a token that is cancelled if a fault ends it.
    pub(in crate::node::simulation) fn call(
        self: &Arc<Self>,
        node: usize,
    ) -> Option<(DuplexStream, CancellationToken)> {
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
    ) -> DuplexStream {
        let size = 1 << self.random().u32(3..13);
        let ((near, near_pipe), (far, far_pipe)) = (duplex(size), duplex(size));
        let ((from_near, to_near), (from_far, to_far)) = (split(near_pipe), split(far_pipe));
        let (there, back) = (
            self.clone().pump([from, to], from_near, to_far),
            self.clone().pump([to, from], from_far, to_near),
        );
        tokio::spawn(async move {
            if tokio::try_join!(biased; there, back).is_err() {
                harmed.cancel();
            }
        });
        attach(&life.node, port, mortal(far, life.crashed.clone()), None);
        near
    }

    /// Carries one direction in pieces of any size. At some byte it may fail, or crash either end.
    async fn pump(
        self: Arc<Self>,
        [from, to]: [usize; 2],
        mut source: ReadHalf<DuplexStream>,
        mut sink: WriteHalf<DuplexStream>,
    ) -> io::Result<()> {
        let (mut random, mut buffer) = (self.random(), [0; 1024]);
        let reach = 1 << random.u32(3..if self.has_stores() { 17 } else { 12 });
        let mut fuse = if random.u8(..14) == 0 { random.usize(1..reach) } else { usize::MAX };
        loop {
            let most = fuse.min(1 << random.u32(..11));
            let length = source.read(&mut buffer[..most]).await?;
            if random.u8(..4) == 0 {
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
        let to = usize::from(port.number()) - 1;
        Box::pin(async move {
            if port.number() == PLAIN_LINK {
                let (near, far) = duplex(1 << world.random().u32(5..13));
                tokio::spawn(world.read_at(End::Plain(from), far));
                return Ok(mortal(near, crashed));
            }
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
pub(super) fn mortal(stream: DuplexStream, crashed: CancellationToken) -> Stream {
    let (reader, writer) = split(stream);
    Box::new(join(reader, MortalWriter { writer, crashed }))
}

impl Duplex for Join<ReadHalf<DuplexStream>, MortalWriter> {}

struct MortalWriter {
    writer: WriteHalf<DuplexStream>,
    crashed: CancellationToken,
}

impl AsyncWrite for MortalWriter {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        match self.crashed.is_cancelled() {
            true => Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())),
            false => Pin::new(&mut self.writer).poll_write(cx, bytes),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_shutdown(cx)
    }
}
