//! One node whose ports are all plain links, as the outernet and portal formats need it.

use std::io;

use bytes::BytesMut;
use foldhash::HashMap;

use crate::{
    engine::{Decision, Dialect, Ingress, Router, Session},
    protocol::{
        BODY_END, Caller, Command, DATA_LINE, Name, Port, Reply, write_chunk, write_command,
    },
    routing::Table,
};

/// One whole command of a batch file.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) port: Port,
    pub(crate) command: Command<&'a [u8]>,
    /// Still escaped, without its terminator.
    pub(crate) body: &'a [u8],
    /// All of it, as it stands in the file.
    pub(crate) wire: &'a [u8],
}

/// Is told what comes out of the node's ports, in order.
pub(crate) trait Observer {
    /// A whole command.
    fn sent_on(&mut self, port: Port, command: &[u8]);
    fn replied(&mut self, port: Port, reply: &Reply);
}

pub(super) trait Driver: Sized {
    fn start(table: Table) -> impl Future<Output = io::Result<Self>> + Send;

    fn ask(
        &mut self,
        request: Request<'_>,
        observer: &mut (impl Observer + Send),
    ) -> impl Future<Output = io::Result<()>> + Send;

    /// Hangs up on every port, which no observer sees.
    fn finish(self) -> impl Future<Output = io::Result<()>> + Send;
}

pub(super) fn proxy_name() -> Name {
    Name::parse(b"PROXY").expect("it is made of letters")
}

/// The engine with no sockets, where every port accepts what it is given.
pub(crate) struct Offline {
    name: Name,
    table: Table,
    sessions: HashMap<Port, Session>,
    /// The command that is being sent on.
    onward: BytesMut,
}

impl Driver for Offline {
    async fn start(table: Table) -> io::Result<Self> {
        Ok(Self::new(table))
    }

    async fn ask(
        &mut self,
        request: Request<'_>,
        observer: &mut (impl Observer + Send),
    ) -> io::Result<()> {
        self.answer(request, observer);
        Ok(())
    }

    async fn finish(self) -> io::Result<()> {
        Ok(())
    }
}

impl Offline {
    pub(crate) fn new(table: Table) -> Self {
        Self { name: proxy_name(), table, sessions: HashMap::default(), onward: BytesMut::new() }
    }

    #[inline]
    pub(crate) fn answer(&mut self, request: Request<'_>, observer: &mut impl Observer) {
        let Self { name, table, sessions, onward } = self;
        let Request { port: from, command, body, wire } = request;
        let session = sessions.entry(from).or_insert_with(|| {
            Session::new(Ingress { port: from, dialect: Dialect::Plain, caller: Caller::Client })
        });
        let mut send_on = |port: Port, command: Command<&str>| {
            if port.is_local() {
                return;
            }
            // A command with LF line ends goes on as it stands.
            let is_unchanged = match command {
                Command::Data => wire.len() == DATA_LINE.len() + body.len() + BODY_END.len(),
                Command::To(destination) => wire.len() == "TO:\n".len() + destination.len(),
                _ => wire == b"QUIT\n",
            };
            if is_unchanged {
                return observer.sent_on(port, wire);
            }
            onward.clear();
            write_command(command, onward);
            if command == Command::Data {
                write_chunk(body, true, onward);
            }
            observer.sent_on(port, onward);
        };
        let reply =
            match session.command(&Router { name, table, hop_limit: 0, place: None }, command) {
                Decision::Reply(reply) | Decision::DropBody(reply) => reply,
                Decision::Open(route) => {
                    let port = route.port;
                    let (ended, reply) =
                        session.opened(name, route, Session::confirmation(port).into());
                    ended.into_iter().for_each(|old| send_on(old, Command::Quit));
                    let destination = session.route().map_or("", |route| &route.destination);
                    send_on(port, Command::To(destination));
                    reply
                }
                Decision::Carry(port) => {
                    send_on(port, Command::Data);
                    session.carried(name, port, Session::confirmation(port).into())
                }
                Decision::End(port, reply) => {
                    send_on(port, Command::Quit);
                    reply
                }
            };
        observer.replied(from, &reply);
    }
}
