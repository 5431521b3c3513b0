//! The kinds of application, and the sink that each gives.

use std::{collections::HashMap, io, sync::Arc};

use super::{
    exec::Exec,
    folder::Folder,
    inbox::Inbox,
    mailbox::MailboxSender,
    once::Once,
    print,
    sink::{Outcome, Sink, SinkContext, failed},
    terminal::Terminal,
};
use crate::{
    network::{AppSpec, Network, NodeSpec},
    protocol::{Endpoint, Name, Reply},
    routing::Reach,
};

/// Something at a node that takes messages.
#[derive(Clone)]
pub(crate) enum App {
    Print,
    Discard,
    Inbox {
        inbox: Arc<Inbox>,
        keeps_names: bool,
    },
    Exec(Arc<Exec>),
    Mailbox(MailboxSender),
    /// One session with ids: the store, in front of one of the others or as a queue.
    Once(Arc<Once>),
    Terminal(Arc<Terminal>),
    /// It takes streams, which the node joins to this address.
    Tcp(Endpoint),
    /// It takes streams, which the node joins to the address that each names.
    Exit(Arc<Reach>),
    /// It takes streams, and queued pushes.
    Folder(Arc<Folder>),
}

/// The applications of one node.
#[derive(Clone)]
pub(crate) struct Apps {
    pub(crate) unnamed: App,
    pub(crate) named: HashMap<Name, App>,
}

impl Apps {
    pub(crate) fn get(&self, name: Option<&str>) -> Option<&App> {
        name.map_or(Some(&self.unnamed), |name| self.named.get(name))
    }
}

impl From<App> for Apps {
    fn from(unnamed: App) -> Self {
        Self { unnamed, named: HashMap::new() }
    }
}

impl App {
    /// Makes `spec` ready. Work that runs `before` a reload stays counted by the same app.
    pub(crate) async fn prepare(
        spec: &AppSpec,
        node: &NodeSpec,
        network: &Network,
        before: Option<&Self>,
    ) -> io::Result<Self> {
        let limits = &network.limits;
        Ok(match (spec, before) {
            (AppSpec::Print, _) => Self::Print,
            (AppSpec::Discard, _) => Self::Discard,
            (AppSpec::Exit(reach), _) => Self::Exit(reach.clone()),
            (AppSpec::Tcp(target), _) => Self::Tcp(target.clone()),
            (&AppSpec::Inbox { ref folder, keeps_names }, before) => {
                let inbox = match before {
                    Some(Self::Inbox { inbox, .. }) if inbox.folder() == folder => inbox.clone(),
                    _ => Inbox::open(folder.clone(), node.name.clone()).await?,
                };
                Self::Inbox { inbox, keeps_names }
            }
            (AppSpec::Folder { root, is_writable }, before) => {
                let before =
                    if let Some(Self::Folder(before)) = before { Some(&**before) } else { None };
                Self::Folder(
                    Folder::open((root.clone(), *is_writable), node, network, before).await?,
                )
            }
            (AppSpec::Exec(program), Some(Self::Exec(before))) => {
                Self::Exec(Arc::new(Exec::new(program.clone(), limits, Some(before))))
            }
            (AppSpec::Exec(program), _) => {
                Self::Exec(Arc::new(Exec::new(program.clone(), limits, None)))
            }
        })
    }

    /// Starts a message. Only a session with ids has a `label`.
    pub(super) fn begin(
        &self,
        context: &Arc<SinkContext>,
        label: Option<&[u8]>,
    ) -> Result<Box<dyn Sink>, Reply> {
        Ok(match self {
            Self::Print => print::begin(context),
            Self::Discard => Box::new(Discard),
            Self::Inbox { inbox, .. } => inbox.begin(context),
            Self::Once(once) => once.begin(context, label.unwrap_or_default())?,
            Self::Exec(exec) => exec.begin(context),
            Self::Mailbox(mailbox) => mailbox.begin(context),
            Self::Terminal(terminal) => terminal.begin(context)?,
            Self::Tcp(_) | Self::Exit(_) | Self::Folder(_) => {
                return Err(failed("it takes no messages"));
            }
        })
    }
}

struct Discard;

impl Sink for Discard {
    fn write(&mut self, _: &[u8], _: u64) -> Result<(), Reply> {
        Ok(())
    }

    fn finish(self: Box<Self>) -> Outcome {
        Outcome::Known(Ok(()))
    }
}
