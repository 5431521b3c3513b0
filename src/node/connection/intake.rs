//! A body that ends at this node: collected as it arrives, and handed over once it is whole.

use std::sync::Arc;

use bytesize::ByteSize;

use crate::{
    engine::{Route, hop_timeout},
    network::Limits,
    node::{
        App, Node,
        app::{self, Envelope, Exec, Inbox, MailboxSender, Spool},
        budget::Share,
        config::RuntimeConfig,
        log::Topic,
        terminal::{Expected, Terminal, TerminalFrame, Undelivered},
    },
    protocol::{Code, Port, Reply, unescape},
};

pub(super) enum Intake {
    Held { body: Vec<u8>, share: Share, reader: Reader },
    Spooled { spool: Spool, keeper: Keeper },
}

/// Takes a body from memory.
pub(super) enum Reader {
    Terminal(Expected),
    Print,
    Mailbox(MailboxSender),
}

/// Takes a body from a file.
pub(super) enum Keeper {
    Inbox(Arc<Inbox>),
    Exec(Arc<Exec>),
}

impl Intake {
    /// `None` for an application that needs no bytes.
    pub(super) fn for_app(app: &App, node: &Node) -> Option<Self> {
        let spooled = |inbox, keeper| Self::Spooled { spool: Spool::new(inbox), keeper };
        Some(match app {
            App::Discard => return None,
            App::Print => Self::held(node, Reader::Print),
            App::Mailbox(sender) => Self::held(node, Reader::Mailbox(sender.clone())),
            App::Inbox(inbox) => spooled(Some(inbox.clone()), Keeper::Inbox(inbox.clone())),
            App::Exec(exec) => spooled(None, Keeper::Exec(exec.clone())),
        })
    }

    pub(super) fn for_terminal(terminal: &Arc<Terminal>, node: &Node) -> Self {
        Self::held(node, Reader::Terminal(Expected::new(terminal)))
    }

    fn held(node: &Node, reader: Reader) -> Self {
        Self::Held { body: Vec::new(), share: Share::new(&node.held), reader }
    }

    pub(super) fn is_held(&self) -> bool {
        matches!(self, Self::Held { .. })
    }

    /// The error is a reason for 403.
    pub(super) fn push(&mut self, chunk: &[u8], limits: &Limits) -> Result<(), String> {
        let (body, share, reader) = match self {
            Self::Held { body, share, reader } => (body, share, reader),
            Self::Spooled { spool, .. } => {
                spool.push(chunk);
                return Ok(());
            }
        };
        let before = body.len();
        match reader {
            Reader::Terminal(_) => body.extend_from_slice(chunk),
            Reader::Print | Reader::Mailbox(_) => unescape(chunk, body),
        }
        match share.grow((body.len() - before) as u64, limits.held_total) {
            true => Ok(()),
            false => {
                Err(format!("the node holds its held_total of {}", ByteSize(limits.held_total)))
            }
        }
    }

    pub(super) fn should_spill(&self) -> bool {
        matches!(self, Self::Spooled { spool, .. } if spool.should_spill())
    }

    pub(super) async fn spill(self, node: &Node, limits: &Limits) -> Result<Self, Reply> {
        let Self::Spooled { spool, keeper } = self else { return Ok(self) };
        let spilled = spool.spill(limits.stall_timeout).await;
        Ok(Self::Spooled { spool: spilled.inspect_err(|failure| report(node, failure))?, keeper })
    }

    pub(super) async fn hand_over(
        self,
        node: &Node,
        config: &RuntimeConfig,
        route: Route,
    ) -> Result<(), Reply> {
        let Route { destination, via, port } = route;
        let limits = &config.limits;
        let wait = hop_timeout(limits.delivery_timeout, via.hops());
        let stall = wait.min(limits.stall_timeout);
        let envelope =
            Envelope { node: node.name.clone(), destination, path: via.through(&node.name) };
        let outcome = match self {
            Self::Held { body, share, reader: Reader::Terminal(Expected(ref terminal)) } => {
                let frame = TerminalFrame::Data { destination: envelope.destination, body, share };
                return terminal.write(frame, wait).await.map_err(|why| {
                    let code = if why == Undelivered::StillWriting {
                        Code::Unconfirmed
                    } else {
                        Code::Unreachable
                    };
                    terminal_failure(node, config, port, code, why)
                });
            }
            Self::Held { body, share, reader: Reader::Print } => {
                app::print(&envelope, body, share, stall).await
            }
            Self::Held { body, share, reader: Reader::Mailbox(sender) } => {
                sender.deliver(envelope, body, share, wait).await
            }
            Self::Spooled { spool, keeper: Keeper::Inbox(inbox) } => {
                inbox.store(envelope, spool, wait).await
            }
            Self::Spooled { spool, keeper: Keeper::Exec(exec) } => {
                exec.run(&envelope, spool, limits).await
            }
        };
        outcome.inspect_err(|failure| report(node, failure))
    }
}

fn report(node: &Node, failure: &Reply) {
    let event = format_args!("answered {}: {}", failure.code, failure.reason().unwrap_or_default());
    node.log.warn(Topic::Application, Port::LOCAL, event);
}

/// Logs why a terminal did not take something, with the way to mend it, and gives the answer.
pub(super) fn terminal_failure(
    node: &Node,
    config: &RuntimeConfig,
    port: Port,
    code: Code,
    why: Undelivered,
) -> Reply {
    match config.spec.ports.get(&port).filter(|_| why == Undelivered::NoReceiver) {
        Some(terminal) => {
            let event = format!(
                "this terminal has no receiver; to be one, run: {}",
                terminal.listen.netcat()
            );
            node.log.warn(Topic::Terminal, port, event);
        }
        None => node.log.warn(Topic::Terminal, port, why),
    }
    Reply::from(code).because(why)
}
