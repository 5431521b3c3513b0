//! The words of a `WITH` line, which say what the next `TO` asks for.

use std::{fmt, mem, time::Duration};

use super::{down::DownLinks, kind::MessageKind, label::Timestamp, name::Name, origin::Origin};
use crate::text::{parse_duration, quoted};

/// In `WITH` it proposes that both ends leave their link's TLS, and in the reply it agrees.
pub(super) const TLS_OFF: &str = "tls=off";

/// The most milliseconds that the next node can read, which make 584 years.
const LONGEST_HOLD_MS: u128 = u64::MAX as u128 / 1_000_000;

/// Who is at the other end of a connection, which decides whose words are believed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Caller {
    Client,
    /// Another node of the network file.
    Neighbour,
    /// This node itself, offering what its store holds.
    Forwarder,
    /// The first node of a sealed session, from inside the seal.
    Seal,
}

/// What a session carries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Mode {
    #[default]
    Messages,
    /// Messages, and the application's output back.
    Answer,
    /// Raw bytes, both ways.
    Stream,
    /// The node's report on itself.
    Status,
    /// Messages with ids, each delivered at most once.
    Once,
    /// The same, and a store may queue them.
    Hold,
}

impl Mode {
    /// Its word in `WITH`.
    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Messages => "",
            Self::Answer => "answer",
            Self::Stream => "stream",
            Self::Status => "status",
            Self::Once => "once",
            Self::Hold => "hold",
        }
    }

    pub(crate) fn has_ids(self) -> bool {
        matches!(self, Self::Once | Self::Hold)
    }
}

/// A parsed `WITH` line. It displays as its words.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct With {
    pub(crate) mode: Mode,
    /// How long the node before will still wait for the answer to this `TO`.
    pub(crate) within: Option<Duration>,
    pub(crate) origin: Option<Origin>,
    pub(crate) down: DownLinks,
    /// For a seal's path, on one link: the node before would leave the link's TLS after the reply.
    pub(crate) leaves_tls: bool,
    /// Boxed, since only a session with ids has any.
    pub(crate) custody: Option<Box<Custody>>,
}

/// The words that only a session with ids has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Custody {
    /// The time in a queue that the sender has asked for.
    pub(crate) hold: Option<Duration>,
    /// The one node where the session may end.
    pub(crate) end: Option<Name>,
    /// The node whose store is offering the messages.
    pub(crate) holder: Option<Name>,
    /// The holder's clock, by which the times in its `DATA` lines are.
    pub(crate) clock: Option<Timestamp>,
    pub(crate) kind: MessageKind,
}

/// Why a `WITH` line cannot be followed. It reads on from a node's name.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum BadWord {
    #[error("does not know the word {0}")]
    Unknown(String),
    #[error("needs a time such as 3d in {0}")]
    NoTime(String),
    #[error("cannot do both `{}` and `{}`", .0.word(), .1.word())]
    TwoModes(Mode, Mode),
}

impl With {
    /// A client's copies of the nodes' own words are ignored. So is a neighbour's unknown
    /// `key=value`, which lets a later version add one.
    pub(crate) fn parse(line: &[u8], caller: Caller) -> Result<Self, BadWord> {
        let mut with = Self::default();
        for word in line.split(|&byte| byte == b' ').filter(|_| !line.is_empty()) {
            let unknown = || BadWord::Unknown(quoted(word));
            let text = str::from_utf8(word).map_err(|_| unknown())?;
            let modes = [Mode::Answer, Mode::Stream, Mode::Status, Mode::Once, Mode::Hold];
            if let Some(mode) = modes.into_iter().find(|mode| mode.word() == text) {
                with.set_mode(mode)?;
            } else if let Some(time) = text.strip_prefix("hold=") {
                let time = parse_duration(time).ok().filter(|time| !time.is_zero());
                with.custody_mut().hold = Some(time.ok_or_else(|| BadWord::NoTime(quoted(word)))?);
                with.set_mode(Mode::Hold)?;
            } else if MessageKind::Call.word() == Some(text) {
                with.custody_mut().kind = MessageKind::Call;
                with.set_mode(Mode::Once)?;
            } else {
                with.add(text, caller).ok_or_else(unknown)?;
            }
        }
        Ok(with)
    }

    fn set_mode(&mut self, mode: Mode) -> Result<(), BadWord> {
        self.mode = match (self.mode, mode) {
            (Mode::Once, Mode::Hold) | (Mode::Hold, Mode::Once) => Mode::Hold,
            (before, _) if [Mode::Messages, mode].contains(&before) => mode,
            (before, _) => return Err(BadWord::TwoModes(before, mode)),
        };
        Ok(())
    }

    pub(crate) fn custody(&self) -> &Custody {
        static NONE: Custody = Custody {
            hold: None,
            end: None,
            holder: None,
            clock: None,
            kind: MessageKind::Message,
        };
        self.custody.as_deref().unwrap_or(&NONE)
    }

    pub(crate) fn custody_mut(&mut self) -> &mut Custody {
        self.custody.get_or_insert_default()
    }

    /// Whether raw bytes may follow the next `TO`, even if the rest of `line` cannot be read.
    pub(crate) fn mentions_stream(line: &[u8]) -> bool {
        line.split(|&byte| byte == b' ').any(|word| word == Mode::Stream.word().as_bytes())
    }

    fn add(&mut self, word: &str, caller: Caller) -> Option<()> {
        let name = |name: &str| Name::parse(name.as_bytes());
        match (word.split_once('=')?, caller) {
            (
                ("within" | "from" | "down" | "end" | "holder" | "clock" | "for", _),
                Caller::Client,
            ) => {}
            (_, Caller::Client) => return None,
            (("within", ms), _) => self.within = Some(Duration::from_millis(ms.parse().ok()?)),
            (("clock", ms), _) => self.custody_mut().clock = Some(ms.parse().ok()?),
            (("from", origin), _) => self.origin = Some(Origin::parse(origin)?),
            (("down", list), _) => self.down = DownLinks::parse(list.as_bytes())?,
            (("end", node), _) => self.custody_mut().end = Some(name(node)?),
            (("holder", node), _) => self.custody_mut().holder = Some(name(node)?),
            (("tls", "off"), _) => self.leaves_tls = true,
            (("for", _), _) => {
                let kind = MessageKind::ALL.into_iter().find(|kind| kind.word() == Some(word));
                if let Some(kind) = kind {
                    self.custody_mut().kind = kind;
                }
            }
            _ => {}
        }
        Some(())
    }
}

impl fmt::Display for With {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut gap = "";
        let mut word =
            |word: fmt::Arguments<'_>| write!(f, "{}{word}", mem::replace(&mut gap, " "));
        let Custody { hold, end, holder, clock, kind } = self.custody();
        match (self.mode, hold) {
            (Mode::Messages, _) => {}
            (Mode::Hold, Some(time)) => {
                word(format_args!("hold={}ms", time.as_millis().clamp(1, LONGEST_HOLD_MS)))?;
            }
            (mode, _) => word(format_args!("{}", mode.word()))?,
        }
        end.iter().try_for_each(|end| word(format_args!("end={end}")))?;
        holder.iter().try_for_each(|holder| word(format_args!("holder={holder}")))?;
        if let Some(clock) = clock {
            word(format_args!("clock={clock}"))?;
        }
        if let Some(kind) = kind.word() {
            word(format_args!("{kind}"))?;
        }
        if self.leaves_tls {
            word(format_args!("{TLS_OFF}"))?;
        }
        self.within
            .iter()
            .try_for_each(|wait| word(format_args!("within={}", wait.as_millis())))?;
        self.origin.iter().try_for_each(|origin| word(format_args!("from={origin}")))?;
        if self.down.is_empty() { Ok(()) } else { word(format_args!("{}", self.down)) }
    }
}
