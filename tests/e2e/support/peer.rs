//! The test's own end of a connection.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
};

use socket2::SockRef;

use super::TIMEOUT;

pub(crate) struct Peer(pub(crate) BufReader<TcpStream>);

impl Peer {
    pub(crate) fn connect(address: SocketAddr) -> Self {
        Self::new(TcpStream::connect(address).unwrap())
    }

    pub(crate) fn new(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(TIMEOUT)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(BufReader::new(stream))
    }

    pub(crate) fn stream(&self) -> &TcpStream {
        self.0.get_ref()
    }

    #[track_caller]
    pub(crate) fn say(&mut self, bytes: impl AsRef<[u8]>) {
        self.stream().write_all(bytes.as_ref()).unwrap();
    }

    /// The next line, without its end.
    #[track_caller]
    pub(crate) fn line(&mut self) -> String {
        (&mut self.0).lines().next().expect("the connection is open").unwrap()
    }

    /// Reads these lines. One that ends in `*` gives only the start.
    #[track_caller]
    pub(crate) fn hear(&mut self, lines: &[&str]) {
        for due in lines {
            let mut line = String::new();
            self.0.read_line(&mut line).unwrap();
            match due.strip_suffix('*') {
                Some(start) => assert!(line.starts_with(start), "{line:?} is not {due:?}"),
                None => assert_eq!(line, format!("{due}\n")),
            }
        }
    }

    #[track_caller]
    pub(crate) fn ask(&mut self, bytes: impl AsRef<[u8]>, replies: &[&str]) {
        self.say(bytes);
        self.hear(replies);
    }

    pub(crate) fn half_close(&self) {
        self.stream().shutdown(Shutdown::Write).unwrap();
    }

    /// All that comes until the other side closes.
    #[track_caller]
    pub(crate) fn rest(&mut self) -> String {
        let mut rest = String::new();
        self.0.read_to_string(&mut rest).unwrap();
        rest
    }
}

/// A neighbour that the test plays by hand.
pub(crate) struct Mock(TcpListener);

impl Mock {
    pub(super) fn listen(address: SocketAddr) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        SockRef::from(&listener).set_read_timeout(Some(TIMEOUT)).unwrap();
        Self(listener)
    }

    #[track_caller]
    pub(crate) fn accept(&self) -> Peer {
        Peer::new(self.0.accept().unwrap().0)
    }

    /// Takes a connection, and accepts its `VIA` and `TO`.
    #[track_caller]
    pub(crate) fn accept_session(&self) -> Peer {
        let mut peer = self.accept();
        peer.hear(&["VIA:*", "TO:*"]);
        peer.say("100\n101\n");
        peer
    }
}
