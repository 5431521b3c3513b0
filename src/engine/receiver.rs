//! A connection to a terminal port, in its part as the receiver of what is routed there.

use std::time::Duration;

use bytes::BytesMut;

use crate::protocol::{Command, write_chunk, write_command};

/// One whole command of a session that ends at a terminal.
#[derive(Debug)]
pub(crate) enum TerminalCommand {
    /// `after_quit`: it follows a session of the same client.
    To {
        destination: Box<str>,
        after_quit: bool,
    },
    /// The body is still escaped.
    Data {
        destination: Box<str>,
        body: Vec<u8>,
    },
    Quit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Has yet to show whether it is a person or a program that sends `VIA`.
    Candidate,
    /// A receiver by its silence alone, which may yet turn out to be a slow program.
    Presumed,
    Receiver,
    SenderOnly,
}

impl Role {
    pub(crate) fn receives(self) -> bool {
        matches!(self, Self::Presumed | Self::Receiver)
    }
}

/// Whether a connection is a receiver, and what it has been sent.
#[derive(Debug)]
pub(crate) struct ReceiverState {
    role: Role,
    /// The name in the last `TO` written, unless a `QUIT` has followed.
    pointing_at: Option<Box<str>>,
    unanswered: u64,
}

impl ReceiverState {
    /// A connection that says nothing for this long is taken for someone waiting to receive.
    pub(crate) const SILENCE: Duration = Duration::from_millis(250);

    pub(crate) fn new() -> Self {
        Self { role: Role::Candidate, pointing_at: None, unanswered: 0 }
    }

    pub(crate) fn role(&self) -> Role {
        self.role
    }

    pub(crate) fn on_silence(&mut self) {
        if self.role == Role::Candidate {
            self.role = Role::Presumed;
        }
    }

    /// Gives `command` back, unless it answers something written, and so gets no reply.
    pub(crate) fn on_command<B>(&mut self, command: Command<B>) -> Option<Command<B>> {
        if matches!(command, Command::Digits) && self.unanswered > 0 {
            self.unanswered -= 1;
            return None;
        }
        if command.is_foreign() {
            self.stop_receiving();
        } else if matches!(self.role, Role::Candidate | Role::Presumed) {
            let is_program = matches!(command, Command::Via(_) | Command::With(_));
            self.role = if is_program { Role::SenderOnly } else { Role::Receiver };
        }
        Some(command)
    }

    pub(crate) fn stop_receiving(&mut self) {
        self.role = Role::SenderOnly;
    }

    /// Sessions share a receiver, so `TO` is repeated whenever the destination changes.
    pub(crate) fn write(&mut self, command: TerminalCommand, out: &mut BytesMut) {
        self.role = Role::Receiver;
        match command {
            TerminalCommand::Quit => self.point_at(None, out),
            TerminalCommand::To { destination, after_quit } => {
                if after_quit {
                    self.point_at(None, out);
                }
                self.point_at(Some(destination), out);
            }
            TerminalCommand::Data { destination, body } => {
                if self.pointing_at.as_ref() != Some(&destination) {
                    self.point_at(Some(destination), out);
                }
                self.unanswered += 1;
                out.reserve(body.len() + 8);
                write_command(Command::Data, out);
                write_chunk(&body, true, out);
            }
        }
    }

    fn point_at(&mut self, destination: Option<Box<str>>, out: &mut BytesMut) {
        write_command(destination.as_deref().map_or(Command::Quit, Command::To), out);
        self.pointing_at = destination;
        self.unanswered += 1;
    }
}
