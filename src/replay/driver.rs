//! One node whose ports are all plain links, as the outernet and portal formats need it.

use std::io;

use bytes::BytesMut;
use foldhash::HashMap;

use super::{ReplayError, no_file};
use crate::{
    engine::{Decision, Ingress, Session},
    protocol::{
        BODY_END, Caller, Capabilities, Code, Command, DATA_LINE, Name, Port, write_chunk,
        write_command,
    },
    routing::Table,
    text::FileError,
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
    fn replied(&mut self, port: Port, code: Code);
}

/// The commands of one case. A copy reads on by itself, so that a driver can look ahead.
pub(super) trait Script: Copy + Send {
    /// The next command, and its offset in the file.
    fn next(&mut self) -> Result<Option<(Request<'_>, usize)>, FileError>;
}

/// Turns what is observed for each command of a [`Script`] into the transcript.
pub(super) trait Transcriber: Observer + Send {
    fn asked(&mut self, request: &Request<'_>, offset: usize);
    /// All that the command has caused is observed.
    fn answered(&mut self, request: &Request<'_>, offset: usize) -> io::Result<()>;
}

pub(super) fn proxy_name() -> Name {
    Name::parse(b"PROXY").expect("it is made of letters")
}

/// The engine with no sockets, where every port accepts what it is given.
pub(crate) struct Offline<'a> {
    name: Name,
    table: &'a Table,
    sessions: HashMap<Port, Session>,
    /// The command that is being sent on.
    onward: BytesMut,
}

impl<'a> Offline<'a> {
    pub(crate) fn new(table: &'a Table) -> Self {
        Self { name: proxy_name(), table, sessions: HashMap::default(), onward: BytesMut::new() }
    }

    pub(super) fn play(
        mut self,
        script: &mut impl Script,
        transcriber: &mut impl Transcriber,
    ) -> Result<(), ReplayError> {
        while let Some((request, offset)) = script.next()? {
            transcriber.asked(&request, offset);
            self.answer(request, transcriber);
            transcriber.answered(&request, offset)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn answer(&mut self, request: Request<'_>, observer: &mut impl Observer) {
        let Self { name, table, sessions, onward } = self;
        let Request { port: from, command, body, wire } = request;
        let session = sessions.entry(from).or_insert_with(|| {
            Session::new(Ingress {
                port: from,
                capabilities: Capabilities::PLAIN,
                caller: Caller::Client,
            })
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
        let router = no_file::router(name, table, 0);
        // A plain port's replies are no more than their codes.
        let code = match session.command(&router, command) {
            Decision::Reply(ref reply) | Decision::DropBody(ref reply) => reply.code,
            Decision::Open(route) => {
                let port = route.port;
                let (ended, reply) =
                    session.opened(name, route, Session::confirmation(port).into());
                ended.into_iter().for_each(|old| send_on(old, Command::Quit));
                let destination = session.route().map_or("", |route| &route.destination);
                send_on(port, Command::To(destination));
                reply.code
            }
            Decision::Carry(port) => {
                send_on(port, Command::Data);
                session.carried(name, port, Session::confirmation(port).into()).code
            }
            Decision::End(port, ref reply) => {
                send_on(port, Command::Quit);
                reply.code
            }
        };
        observer.replied(from, code);
    }
}
