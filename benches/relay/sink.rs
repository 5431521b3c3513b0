//! The far end for every relay: it finds the end of each command, and confirms it.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::OnceLock,
    thread,
};

use memchr::{memchr, memmem::Finder};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpSocket, TcpStream},
};

use crate::client::{read, runtime};

/// The sink on loopback, which the first call starts.
pub(crate) fn address() -> SocketAddr {
    static ADDRESS: OnceLock<SocketAddr> = OnceLock::new();
    *ADDRESS.get_or_init(|| start(Ipv4Addr::LOCALHOST))
}

/// Starts a sink on a thread of its own.
pub(crate) fn start(host: Ipv4Addr) -> SocketAddr {
    let runtime = runtime();
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind((host, 0).into()).unwrap();
    let listener = runtime.block_on(async { socket.listen(8192) }).unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        runtime.block_on(async {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(serve(stream));
            }
        });
    });
    address
}

async fn serve(mut stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut scanner = Scanner { end: Finder::new(b".\n"), in_body: false, kept: Vec::new() };
    let mut replies = Vec::new();
    loop {
        let take = |input: &[u8]| scanner.scan(input, &mut replies);
        if !read(&mut stream, take).await? {
            return Ok(());
        }
        stream.write_all(&replies).await?;
        replies.clear();
    }
}

struct Scanner {
    end: Finder<'static>,
    in_body: bool,
    /// An unfinished line, or the dots and backslashes that a body's last read ended in.
    kept: Vec<u8>,
}

impl Scanner {
    fn scan(&mut self, mut input: &[u8], replies: &mut Vec<u8>) {
        while !self.kept.is_empty()
            && let Some(byte) = input.split_off_first()
        {
            let joined = [&self.kept[..], &[*byte]].concat();
            self.scan_whole(&joined, replies);
        }
        if !input.is_empty() {
            self.scan_whole(input, replies);
        }
    }

    fn scan_whole(&mut self, mut input: &[u8], replies: &mut Vec<u8>) {
        let escapes =
            |before: &[u8]| before.iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1;
        loop {
            if self.in_body {
                let Some(dot) = self.end.find(input) else { break };
                self.in_body = escapes(&input[..dot]);
                replies.extend_from_slice(if self.in_body { b"" } else { b"100\n" });
                input = &input[dot + 2..];
            } else if let Some(rest) = input.strip_prefix(b"DATA\n") {
                (self.in_body, input) = (true, rest);
            } else {
                let Some(lf) = memchr(b'\n', input) else { break };
                replies.extend_from_slice(if input.starts_with(b"QUIT") {
                    b"200\n"
                } else {
                    b"100\n"
                });
                input = &input[lf + 1..];
            }
        }
        self.kept = match input {
            _ if !self.in_body => input.into(),
            [before @ .., b'.'] if !escapes(before) => b".".into(),
            _ if escapes(input) => b"\\".into(),
            _ => Vec::new(),
        };
    }
}
