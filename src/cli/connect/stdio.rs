//! Standard input and output, joined to one stream.

use std::{
    fs::File,
    io::{self, IsTerminal, Read, Write},
    net::Shutdown,
    os::fd::AsFd,
    thread,
};

use rustix::{fs::fstat, stdio::dup2_stdout};
use socket2::SockRef;

use crate::transport::BlockingSocket;

const BUFFER: usize = 256 * 1024;

/// Runs until both directions have ended, or the far one has while a person is at the keyboard.
///
/// Standard input and output may be files or terminals, which only a thread can wait on.
pub(super) fn join(mut socket: BlockingSocket, first_bytes: &[u8]) -> io::Result<()> {
    let sender = socket.writer()?;
    let sending = thread::spawn(move || {
        let sent = copy(io::stdin().lock(), &sender);
        // After a failure, this wakes the reading thread.
        _ = sender.shutdown(if sent.is_ok() { Shutdown::Write } else { Shutdown::Read });
        sent
    });
    copy(first_bytes.chain(&mut socket), File::from(io::stdout().as_fd().try_clone_to_owned()?))?;
    close_stdout()?;
    if sending.is_finished() || !io::stdin().is_terminal() {
        sending.join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))?;
    }
    socket.finish()
}

fn close_stdout() -> io::Result<()> {
    let (stdin, stdout) = (fstat(io::stdin())?, fstat(io::stdout())?);
    // A socket that is also standard input stays open, and only a shutdown ends one direction. A
    // socket for output alone is left as it is, since others may still write to it.
    if (stdin.st_dev, stdin.st_ino) == (stdout.st_dev, stdout.st_ino) {
        // It fails on a terminal, or if the other side has gone.
        _ = SockRef::from(&io::stdout()).shutdown(Shutdown::Write);
    }
    Ok(dup2_stdout(File::options().write(true).open("/dev/null")?)?)
}

fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER];
    loop {
        match from.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(length) => to.write_all(&buffer[..length])?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}
