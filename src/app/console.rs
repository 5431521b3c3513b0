//! The one way that a running daemon writes to standard output and error: whole pieces, in turn.

use std::{
    fs::File,
    io::{self, ErrorKind, Write},
    os::fd::AsFd,
    sync::LazyLock,
    thread,
    time::Duration,
};

use rustix::fs::fstat;
use tokio::{
    sync::Mutex,
    task::spawn_blocking,
    time::{Instant, timeout_at},
};

use super::sink::{failed_for_now, unconfirmed};
use crate::{protocol::Reply, text::describe};

/// Whether both streams lead to one terminal, pipe or file, where each could tear the other.
static ARE_JOINED: LazyLock<bool> = LazyLock::new(|| {
    let both = fstat(io::stdout()).ok().zip(fstat(io::stderr()).ok());
    both.is_some_and(|(out, error)| (out.st_dev, out.st_ino) == (error.st_dev, error.st_ino))
});

/// Standard output, for whoever has the turn.
pub(super) struct Stdout<'a> {
    pub(super) file: File,
    is_mid_line: &'a mut bool,
}

impl Stdout<'_> {
    pub(super) fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        *self.is_mid_line = bytes.last().map_or(*self.is_mid_line, |&last| last != b'\n');
        write_whole(&mut self.file, bytes)
    }

    /// Ends a line that was left open.
    pub(super) fn end_line(&mut self) -> io::Result<()> {
        if *self.is_mid_line { self.write(b"\n") } else { Ok(()) }
    }
}

/// Writes `text` between messages. The error says why it could not.
pub(crate) async fn write_to_stdout(text: String, wait: Duration) -> Result<(), Reply> {
    with_stdout(wait, move |stdout| stdout.write(text.as_bytes())).await
}

pub(super) async fn with_stdout(
    wait: Duration,
    write: impl FnOnce(&mut Stdout<'_>) -> io::Result<()> + Send + 'static,
) -> Result<(), Reply> {
    const BLOCKED: &str = "standard output is blocked";
    /// Keeps pieces whole, and lets a blocked output take up only one thread. It holds whether the
    /// last piece ended in mid-line.
    static TURN: Mutex<bool> = Mutex::const_new(false);
    let deadline = Instant::now() + wait;
    let mut turn = timeout_at(deadline, TURN.lock()).await.map_err(|_| failed_for_now(BLOCKED))?;
    let writing = spawn_blocking(move || {
        let log = ARE_JOINED.then(|| io::stderr().lock());
        // `io::Stdout` would keep what it failed to write, and would hide a closed descriptor.
        let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let mut stdout = Stdout { file, is_mid_line: &mut turn };
        write(&mut stdout)?;
        // The next line of the log must start a line.
        if log.is_some() { stdout.end_line() } else { Ok(()) }
    });
    let written = timeout_at(deadline, writing).await.map_err(|_| unconfirmed(BLOCKED))?;
    (written.unwrap_or_else(|error| Err(error.into()))).map_err(|error| {
        failed_for_now(format_args!("cannot write to standard output: {}", describe(&error)))
    })
}

/// Writes whole `lines` between those of the log. As with the log, a blocked standard error costs
/// lines and holds nobody up: `false` says that these were dropped.
pub(super) async fn write_to_stderr(lines: Vec<u8>) -> bool {
    /// A write that lasts this long counts as blocked, and nobody waits behind it any more.
    const PATIENCE: Duration = Duration::from_secs(2);
    static TURN: Mutex<()> = Mutex::const_new(());
    static WRITING_SINCE: parking_lot::Mutex<Option<Instant>> = parking_lot::Mutex::new(None);
    let deadline = WRITING_SINCE.lock().unwrap_or_else(Instant::now) + PATIENCE;
    let Ok(turn) = timeout_at(deadline, TURN.lock()).await else { return false };
    *WRITING_SINCE.lock() = Some(Instant::now());
    let writing = spawn_blocking(move || {
        // There is nowhere to say that this failed.
        _ = write_whole(&mut io::stderr().lock(), &lines);
        *WRITING_SINCE.lock() = None;
        drop(turn);
    });
    _ = timeout_at(deadline, writing).await;
    true
}

/// `write_all` that blocks even if another process has made the stream non-blocking.
pub(crate) fn write_whole(stream: &mut impl Write, mut bytes: &[u8]) -> io::Result<()> {
    const RETRY: Duration = Duration::from_millis(2);
    while !bytes.is_empty() {
        match stream.write(bytes) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => bytes = &bytes[written..],
            Err(error) if error.kind() == ErrorKind::WouldBlock => thread::sleep(RETRY),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
