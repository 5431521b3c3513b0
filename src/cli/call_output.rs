//! Where a call's output goes when it cannot simply pass: into JSON, or among that of other nodes.

use std::{
    borrow::Cow,
    io::{self, Write},
    pin::Pin,
    task::{Context, Poll},
};

use bytesize::ByteSize;
use tokio::io::AsyncWrite;

use crate::{protocol::Name, text::for_terminal};

/// A longer line is broken, so that one node cannot fill the memory.
const LONGEST_LINE: usize = 64 * 1024;

const MOST_CAPTURED: ByteSize = ByteSize::mib(16);

/// Writes whole lines, each after a node's name. Control characters are spelled out, so that no node
/// can write in another's name.
pub(super) struct NamedLines<'a, W: Write> {
    name: &'a Name,
    output: W,
    line: Vec<u8>,
}

impl<'a, W: Write> NamedLines<'a, W> {
    pub(super) fn new(name: &'a Name, output: W) -> Self {
        Self { name, output, line: Vec::new() }
    }

    fn take(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut text = String::new();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend_from_slice(piece);
            if piece.ends_with(b"\n") || self.line.len() >= LONGEST_LINE {
                let line = self.line.strip_suffix(b"\n").unwrap_or(&self.line);
                let line = line.strip_suffix(b"\r").unwrap_or(line);
                text += &format!("{}: {}\n", self.name, for_terminal(line));
                self.line.clear();
            }
        }
        self.output.write_all(text.as_bytes())
    }
}

impl<W: Write> Drop for NamedLines<'_, W> {
    fn drop(&mut self) {
        if !self.line.is_empty() {
            _ = self.take(b"\n");
        }
    }
}

#[derive(Default)]
pub(super) struct Capture(Vec<u8>);

impl Capture {
    pub(super) fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.0)
    }

    fn take(&mut self, bytes: &[u8]) -> io::Result<()> {
        if (self.0.len() + bytes.len()) as u64 > MOST_CAPTURED.0 {
            return Err(io::Error::other(format!(
                "--json holds at most {MOST_CAPTURED} of each output"
            )));
        }
        self.0.extend_from_slice(bytes);
        Ok(())
    }
}

/// Each takes all that it is given, at once.
macro_rules! write_by_taking {
    () => {
        fn poll_write(
            self: Pin<&mut Self>,
            _: &mut Context<'_>,
            bytes: &[u8],
        ) -> Poll<io::Result<usize>> {
            Poll::Ready(self.get_mut().take(bytes).map(|()| bytes.len()))
        }

        fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
            Poll::Ready(Ok(()))
        }

        fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
            Poll::Ready(Ok(()))
        }
    };
}

impl<W: Write + Unpin> AsyncWrite for NamedLines<'_, W> {
    write_by_taking!();
}

impl AsyncWrite for Capture {
    write_by_taking!();
}
