//! Where a session ends at a node: port 0's application, or a terminal.
//!
//! Each takes a message through a [`Sink`](sink::Sink), and [`Deliveries`] drives the sinks of one
//! session.

mod application;
mod budget;
mod deliveries;
mod exec;
mod held;
mod inbox;
mod mailbox;
mod print;
mod sink;
mod spool;
mod terminal;

pub(crate) use application::App;
pub(crate) use budget::Budget;
pub(crate) use deliveries::Deliveries;
pub(crate) use mailbox::MailboxSender;
pub use mailbox::{Delivery, Mailbox};
pub(crate) use print::write_to_stdout;
pub(crate) use sink::{Envelope, SinkContext};
pub(crate) use terminal::{Receiver, Terminal};
