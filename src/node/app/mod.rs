//! What port 0 does with a message before it answers 101.

mod exec;
mod inbox;
mod mailbox;
mod print;
mod spool;

use std::{fmt, io, sync::Arc};

pub(super) use exec::Exec;
pub(super) use inbox::Inbox;
pub(super) use mailbox::Postman;
pub use mailbox::{Delivery, Mailbox};
pub(super) use print::print;
pub(crate) use print::write_to_stdout;
pub(super) use spool::Spool;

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
    Mailbox(Postman),
}

impl App {
    /// Makes `spec` ready. Work that runs `before` a reload stays counted by the same app.
    pub(super) async fn prepare(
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
pub(super) struct Envelope {
    pub(super) node: Name,
    pub(super) destination: Box<str>,
    /// Every node that it passed, this one last.
    pub(super) path: Via,
}

fn failed(reason: impl fmt::Display) -> Reply {
    Reply::from(Code::ApplicationFailed).because(reason)
}

/// For work that was started, cannot be called back, and has not finished in time.
fn unconfirmed(reason: impl fmt::Display) -> Reply {
    Reply::from(Code::Unconfirmed).because(reason)
}
