//! What port 0 does with a message before it answers 101.

pub(crate) mod budget;
mod exec;
mod inbox;
mod mailbox;
mod print;
mod spool;
pub(crate) mod terminal;

use std::{fmt, io, sync::Arc};

pub(crate) use exec::Exec;
pub(crate) use inbox::Inbox;
pub(crate) use mailbox::MailboxSender;
pub use mailbox::{Delivery, Mailbox};
pub(crate) use print::print;
pub(crate) use print::write_to_stdout;
pub(crate) use spool::Spool;

use crate::{
    network::{AppSpec, Limits},
    protocol::{Code, Name, Reply, Via},
};

#[derive(Clone)]
pub(crate) enum App {
    Print,
    Discard,
    Inbox(Arc<Inbox>),
    Exec(Arc<Exec>),
    Mailbox(MailboxSender),
}

impl App {
    /// Makes `spec` ready. Work that runs `before` a reload stays counted by the same app.
    pub(crate) async fn prepare(
        spec: &AppSpec,
        node: &Name,
        limits: &Limits,
        before: Option<&Self>,
    ) -> io::Result<Self> {
        Ok(match (spec, before) {
            (AppSpec::Print, _) => Self::Print,
            (AppSpec::Discard, _) => Self::Discard,
            (AppSpec::Inbox(folder), Some(kept @ Self::Inbox(inbox)))
                if inbox.folder() == folder =>
            {
                kept.clone()
            }
            (AppSpec::Inbox(folder), _) => {
                Self::Inbox(Arc::new(Inbox::open(folder.clone(), node.clone()).await?))
            }
            (AppSpec::Exec(program), Some(Self::Exec(before))) => {
                Self::Exec(Arc::new(Exec::new(program.clone(), limits, Some(before))))
            }
            (AppSpec::Exec(program), _) => {
                Self::Exec(Arc::new(Exec::new(program.clone(), limits, None)))
            }
        })
    }
}

/// Whom a message is for, and how it came.
#[derive(Clone, Debug)]
pub(crate) struct Envelope {
    pub(crate) node: Name,
    pub(crate) destination: Box<str>,
    /// Every node that it passed, this one last.
    pub(crate) path: Via,
}

fn failed(reason: impl fmt::Display) -> Reply {
    Reply::from(Code::ApplicationFailed).because(reason)
}

/// For work that was started, cannot be called back, and has not finished in time.
fn unconfirmed(reason: impl fmt::Display) -> Reply {
    Reply::from(Code::Unconfirmed).because(reason)
}
