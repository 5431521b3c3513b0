//! What a program writes, passed on in whole lines so that it mixes with nothing else.

use std::{
    io,
    os::fd::AsFd,
    sync::{Arc, OnceLock},
    time::Duration,
};

use memchr::memrchr;
use rustix::io::ioctl_fionread;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    sync::Semaphore,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::{
    console::{with_stdout, write_to_stderr},
    sink::SinkContext,
};
use crate::{protocol::Reply, telemetry::Topic};

/// The most that is held of one stream, and so the longest line that stays whole.
const LARGEST_PIECE: usize = 64 * 1024;
/// Lines are held this long, so that the output of a quick program stays together.
const GATHERING: Duration = Duration::from_secs(1);
/// The pipes of one application that are still read after their programs have ended.
pub(super) const MOST_LEFT_OPEN: usize = 512;

/// One line of a program's standard error.
pub(crate) struct ErrorLine<'a> {
    pub(crate) node: &'a str,
    pub(crate) program: &'a str,
    pub(crate) text: &'a str,
}

static FORMAT: OnceLock<fn(&ErrorLine<'_>) -> String> = OnceLock::new();

/// Makes programs' standard error fit a structured log. Without this it is passed on as it is.
pub(crate) fn format_error_lines(format: fn(&ErrorLine<'_>) -> String) {
    FORMAT.get_or_init(|| format);
}

#[derive(Clone, Copy)]
pub(super) enum Stream {
    Stdout,
    Stderr,
}

/// The reading end of a program's standard output or error.
pub(super) struct Output<P> {
    pipe: P,
    stream: Stream,
    program: String,
    context: Arc<SinkContext>,
    held: Vec<u8>,
}

impl<P: AsyncRead + AsFd + Unpin + Send + 'static> Output<P> {
    pub(super) fn new(pipe: P, stream: Stream, program: &str, context: &Arc<SinkContext>) -> Self {
        Self { pipe, stream, program: program.into(), context: context.clone(), held: Vec::new() }
    }

    /// Passes on all that was written before the program `ended`. A process that it left running
    /// may keep the pipe, and is then followed in the background, with a permit of `left_open`.
    ///
    /// An error closes the pipe, so the program learns of it as it would without a node between.
    pub(super) async fn pass_on(
        mut self,
        ended: &CancellationToken,
        left_open: &Arc<Semaphore>,
    ) -> Result<(), Reply> {
        self.follow(ended).await?;
        let mut unread = ioctl_fionread(&self.pipe).map_or(0, |bytes| bytes as usize);
        while unread > 0
            && let Ok(read @ 1..) = self.read().await
        {
            unread = unread.saturating_sub(read);
            self.make_room().await?;
        }
        self.pass(self.held.len()).await?;

        let mut next = [0];
        // The pipe does not block.
        match rustix::io::read(&self.pipe, &mut next) {
            Ok(0) => return Ok(()),
            Ok(_) => self.held = next.into(),
            Err(_) => self.held = Vec::new(),
        }
        let Ok(permit) = left_open.clone().try_acquire_owned() else {
            self.warn(format_args!("is closed, as {MOST_LEFT_OPEN} pipes are left open already"));
            return Ok(());
        };
        tokio::spawn(async move {
            let _permit = permit;
            let passed = match self.follow(&CancellationToken::new()).await {
                Ok(()) => self.pass(self.held.len()).await,
                failure => failure,
            };
            if let Err(failure) = passed {
                self.warn(format_args!("is lost: {}", failure.reason().unwrap_or_default()));
            }
        });
        Ok(())
    }

    /// Passes on whole lines until the pipe closes, or until `stop`.
    async fn follow(&mut self, stop: &CancellationToken) -> Result<(), Reply> {
        let mut due = None;
        loop {
            due = self.whole_lines().map(|_| due.unwrap_or_else(|| Instant::now() + GATHERING));
            tokio::select! {
                biased;
                () = stop.cancelled() => return Ok(()),
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                    self.pass(self.whole_lines().unwrap_or(0)).await?;
                }
                read = self.read() => match read {
                    Ok(1..) => self.make_room().await?,
                    Ok(0) | Err(_) => return Ok(()),
                },
            }
        }
    }

    async fn read(&mut self) -> io::Result<usize> {
        let room = LARGEST_PIECE - self.held.len();
        (&mut self.pipe).take(room as u64).read_buf(&mut self.held).await
    }

    /// The length of what is held, up to its last line end.
    fn whole_lines(&self) -> Option<usize> {
        memrchr(b'\n', &self.held).map(|at| at + 1)
    }

    async fn make_room(&mut self) -> Result<(), Reply> {
        match self.held.len() {
            LARGEST_PIECE.. => self.pass(self.whole_lines().unwrap_or(LARGEST_PIECE)).await,
            _ => Ok(()),
        }
    }

    /// Writes the first `length` bytes that are held, as one piece.
    async fn pass(&mut self, length: usize) -> Result<(), Reply> {
        let piece: Vec<u8> = self.held.drain(..length).collect();
        match self.stream {
            _ if piece.is_empty() => Ok(()),
            Stream::Stdout => {
                let wait = self.context.limits.stall_timeout;
                with_stdout(wait, move |stdout| stdout.write(&piece)).await
            }
            Stream::Stderr => {
                if !write_to_stderr(self.as_log_lines(piece)).await {
                    self.warn(format_args!("lost lines, because standard error was too slow"));
                }
                Ok(())
            }
        }
    }

    fn as_log_lines(&self, mut piece: Vec<u8>) -> Vec<u8> {
        let Some(format) = FORMAT.get() else {
            piece.extend((!piece.ends_with(b"\n")).then_some(b'\n'));
            return piece;
        };
        let (node, program) = (self.context.heading.node.as_str(), &*self.program);
        let text = String::from_utf8_lossy(&piece);
        let lines = text.lines().filter(|text| !text.is_empty());
        lines
            .map(|text| format(&ErrorLine { node, program, text }) + "\n")
            .collect::<String>()
            .into()
    }

    fn warn(&self, what: std::fmt::Arguments<'_>) {
        let SinkContext { log, port, .. } = &*self.context;
        log.warn(Topic::Application, *port, format_args!("the output of {} {what}", self.program));
    }
}
