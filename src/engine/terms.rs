//! Which sessions an application takes.

use crate::protocol::{Code, MessageKind, Mode, Origin, Reason, Reply, With};

/// What an application can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ability {
    Messages,
    /// Messages, with its output for those who ask.
    Answers,
    Streams,
    /// Streams, and if it is writable, messages with ids, which are queued pushes.
    Folder {
        is_writable: bool,
    },
    /// It is another node's, and a view does not say.
    Unknown,
}

/// The terms on which one application takes a session.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms<'a> {
    pub(crate) ability: Ability,
    /// `None` for any origin.
    pub(crate) from: Option<&'a [Origin]>,
}

/// The applications of the numbered nodes of one network file.
pub(crate) trait Applications {
    /// Those of the application with this `name`, or of the node's main one.
    fn terms(&self, node: usize, name: Option<&str>) -> Result<Terms<'_>, Reply>;
}

impl Terms<'_> {
    /// The refusal of a `TO` for an `application` that the node does not have.
    pub(crate) fn missing(application: &str) -> Reply {
        Reply::from(Code::NoRoute).because(format_args!("it has no application {application}"))
    }

    /// The refusal of a `TO` that names no application, at a node that has only named ones.
    pub(crate) fn no_main() -> Reply {
        Reply::from(Code::NoRoute).because(Reason::NoMainApplication)
    }

    /// Those of another node's application, from the names that this node's view `offers` there.
    pub(crate) fn offered(offers: &[String], name: Option<&str>) -> Result<Self, Reply> {
        if offers.iter().any(|offer| offer == name.unwrap_or_default()) {
            return Ok(Self { ability: Ability::Unknown, from: None });
        }
        Err(Reply::from(Code::Forbidden).because("it has no such application for this node"))
    }

    /// The origin comes first, so that a stranger learns nothing else about the application.
    pub(crate) fn check(self, with: &With) -> Result<(), Reply> {
        let refuse = |code, why: &str| Err(Reply::from(code).because(why));
        match (self.from, &with.origin) {
            (Some(_), None) => {
                return refuse(
                    Code::Forbidden,
                    "the application takes only known origins, and this one is unknown",
                );
            }
            (Some(allowed), Some(origin)) if !allowed.contains(origin) => {
                return refuse(
                    Code::Forbidden,
                    &format!("the application takes nothing from {origin}"),
                );
            }
            _ => {}
        }
        let is_call = with.custody().kind == MessageKind::Call;
        match (if is_call { Mode::Answer } else { with.mode }, self.ability) {
            (Mode::Messages | Mode::Once | Mode::Hold, Ability::Messages | Ability::Answers)
            | (Mode::Answer, Ability::Answers)
            | (Mode::Stream, Ability::Streams | Ability::Folder { .. })
            | (Mode::Once | Mode::Hold, Ability::Folder { is_writable: true })
            | (Mode::Status, _)
            | (_, Ability::Unknown) => Ok(()),
            (Mode::Messages, Ability::Streams) => {
                Err(Reply::from(Code::ApplicationFailed).because(Reason::OnlyStreams))
            }
            (Mode::Once | Mode::Hold, Ability::Streams) => {
                Err(Reply::from(Code::Unsupported).because(Reason::OnlyStreams))
            }
            (Mode::Messages, Ability::Folder { .. }) => {
                Err(Reply::from(Code::ApplicationFailed).because(Reason::OnlyTransfers))
            }
            (Mode::Once | Mode::Hold, Ability::Folder { .. }) => {
                refuse(Code::Forbidden, "the folder has no `writable = true`")
            }
            (Mode::Answer, _) => {
                refuse(Code::Unsupported, "only a program with `answer = true` gives an answer")
            }
            (Mode::Stream, _) => {
                refuse(Code::Unsupported, "only a `tcp` application takes a stream")
            }
        }
    }
}

/// Refuses a session that needs more of `what` than messages.
pub(crate) fn only_messages(mode: Mode, what: impl std::fmt::Display) -> Result<(), Reply> {
    if mode == Mode::Messages {
        return Ok(());
    }
    let why = format!("{what} carries only messages, and cannot do `{}`", mode.word());
    Err(Reply::from(Code::Unsupported).because(why))
}
