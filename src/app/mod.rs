//! Where a session ends at a node: port 0's application, or a terminal.
//!
//! Each takes a message through a [`Sink`](sink::Sink), and [`Deliveries`] drives the sinks of one
//! session.

mod answer;
mod application;
mod arrived;
mod batch;
mod budget;
mod console;
mod deliveries;
mod exec;
mod folder;
mod held;
mod inbox;
mod mailbox;
mod offspring;
mod once;
mod opened;
mod print;
mod program;
mod program_output;
mod queued_calls;
mod sink;
mod spool;
mod terminal;
mod unfinished;

pub(crate) use application::{App, Apps};
pub(crate) use budget::Budget;
pub(crate) use console::{write_to_stdout, write_whole};
pub(crate) use deliveries::Deliveries;
pub(crate) use exec::ended_in_words;
#[cfg(test)]
pub(crate) use inbox::Inbox;
pub(crate) use mailbox::MailboxSender;
pub use mailbox::{Delivery, Mailbox};
pub(crate) use once::{Once, QueueTarget, Target};
pub(crate) use program_output::{ErrorLine, format_error_lines};
pub(crate) use sink::{Heading, SinkContext};
pub(crate) use terminal::{Receiver, Terminal};
