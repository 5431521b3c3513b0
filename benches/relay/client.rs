//! The sender for every relay. A message counts only once its reply has been read and checked.

use std::{
    cell::RefCell,
    future::poll_fn,
    io,
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::ready,
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf},
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    runtime::{Builder, Runtime},
    task::JoinSet,
};

pub(crate) const RUN: Duration = Duration::from_secs(1);
const READ_SIZE: usize = 256 * 1024;

pub(crate) fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Reads what has arrived into one buffer for each thread. `false` at the end of the stream.
pub(crate) async fn read(
    stream: &mut (impl AsyncRead + Unpin),
    mut take: impl FnMut(&[u8]),
) -> io::Result<bool> {
    thread_local!(static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; READ_SIZE]));
    poll_fn(|cx| {
        BUFFER.with_borrow_mut(|buffer| {
            let mut space = ReadBuf::new(buffer);
            ready!(Pin::new(&mut *stream).poll_read(cx, &mut space))?;
            take(space.filled());
            Ok(!space.filled().is_empty()).into()
        })
    })
    .await
}

/// `DATA`, `plain` escaped, and the terminator.
pub(crate) fn message(plain: impl IntoIterator<Item = u8>) -> Vec<u8> {
    let escaped = plain
        .into_iter()
        .flat_map(|byte| [matches!(byte, b'.' | b'\\').then_some(b'\\'), Some(byte)]);
    b"DATA\n".iter().copied().chain(escaped.flatten()).chain(*b".\n").collect()
}

pub(crate) fn random_bytes(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

/// What one connection sends, over and over.
pub(crate) struct Load {
    /// The messages of one write.
    batch: Vec<u8>,
    in_a_batch: usize,
    /// The most that may be unanswered.
    window: usize,
    reply_size: usize,
    /// The right reply, repeated past the size of a read. Empty if replies are only counted.
    replies: Vec<u8>,
}

impl Load {
    pub(crate) fn new(message: &[u8], in_a_batch: usize, window: usize, reply: &[u8]) -> Self {
        let replies = reply.repeat(READ_SIZE / reply.len() + 2);
        Self {
            batch: message.repeat(in_a_batch),
            in_a_batch,
            window,
            reply_size: reply.len(),
            replies,
        }
    }

    /// For NATS, whose pings may fall between two messages.
    pub(crate) fn unchecked(self) -> Self {
        Self { replies: Vec::new(), ..self }
    }

    async fn drive(&self, (mut reader, mut writer): Halves, until: Instant) -> usize {
        let (mut unwritten, mut sent, mut heard) = (&[][..], 0, 0);
        loop {
            let unanswered = sent - heard / self.reply_size;
            if unwritten.is_empty()
                && unanswered + self.in_a_batch <= self.window
                && Instant::now() < until
            {
                (unwritten, sent) = (&self.batch, sent + self.in_a_batch);
            } else if unanswered == 0 {
                return sent;
            }
            let check = |input: &[u8]| {
                assert!(
                    self.replies.is_empty()
                        || self.replies[heard % self.reply_size..].starts_with(input),
                    "a wrong reply"
                );
                heard += input.len();
            };
            tokio::select! {
                biased;
                open = read(&mut reader, check) => assert!(open.unwrap(), "the relay hung up"),
                written = writer.write(unwritten), if !unwritten.is_empty() => unwritten = &unwritten[written.unwrap()..],
            }
        }
    }
}

pub(crate) type Halves = (OwnedReadHalf, OwnedWriteHalf);

/// A connection that has said `greeting`, and read up to a line that ends in `answer`.
pub(crate) async fn connect(address: SocketAddr, greeting: &str, answer: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.set_nodelay(true).unwrap();
    stream.write_all(greeting.as_bytes()).await.unwrap();
    let mut heard = Vec::new();
    while !heard.ends_with(answer.as_bytes()) {
        assert!(stream.read_buf(&mut heard).await.unwrap() > 0 && heard[0] != b'4', "{heard:?}");
    }
    stream
}

/// Messages confirmed, and the seconds from the first write to the last reply.
pub(crate) async fn run(load: &Arc<Load>, connections: Vec<Halves>) -> (f64, f64) {
    run_for(RUN, load, connections).await
}

pub(crate) async fn run_for(
    time: Duration,
    load: &Arc<Load>,
    connections: Vec<Halves>,
) -> (f64, f64) {
    let start = Instant::now();
    let drive = |halves| {
        let load = load.clone();
        async move { load.drive(halves, start + time).await }
    };
    let counts = connections.into_iter().map(drive).collect::<JoinSet<_>>().join_all().await;
    (counts.iter().sum::<usize>() as f64, start.elapsed().as_secs_f64())
}
