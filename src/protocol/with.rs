//! The words of a `WITH` line, which say what the next `TO` asks for.

use std::{fmt, mem, time::Duration};

use super::{down::DownLinks, origin::Origin};
use crate::text::quoted;

/// Who is at the other end of a connection, which decides whose words are believed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Caller {
    Client,
    /// Another node of the network file.
    Neighbour,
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
}

impl Mode {
    /// Its word in `WITH`.
    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Messages => "",
            Self::Answer => "answer",
            Self::Stream => "stream",
            Self::Status => "status",
        }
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
}

/// Why a `WITH` line cannot be followed. It reads on from a node's name.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum BadWord {
    #[error("does not know the word {0}")]
    Unknown(String),
    #[error("cannot do both `{}` and `{}`", .0.word(), .1.word())]
    TwoModes(Mode, Mode),
}

impl With {
    /// A client's copies of the nodes' own words are ignored. So is a neighbour's unknown
    /// `key=value`, which lets a later version add one.
    pub(crate) fn parse(line: &[u8], caller: Caller) -> Result<Self, BadWord> {
        let mut with = Self::default();
        for word in line.split(|&byte| byte == b' ').filter(|_| !line.is_empty()) {
            let modes = [Mode::Answer, Mode::Stream, Mode::Status];
            match modes.into_iter().find(|mode| mode.word().as_bytes() == word) {
                Some(mode) if [Mode::Messages, mode].contains(&with.mode) => with.mode = mode,
                Some(mode) => return Err(BadWord::TwoModes(with.mode, mode)),
                None => {
                    let known = str::from_utf8(word).ok().and_then(|word| with.add(word, caller));
                    known.ok_or_else(|| BadWord::Unknown(quoted(word)))?;
                }
            }
        }
        Ok(with)
    }

    /// Whether raw bytes may follow the next `TO`, even if the rest of `line` cannot be read.
    pub(crate) fn mentions_stream(line: &[u8]) -> bool {
        line.split(|&byte| byte == b' ').any(|word| word == Mode::Stream.word().as_bytes())
    }

    fn add(&mut self, word: &str, caller: Caller) -> Option<()> {
        match (word.split_once('=')?, caller) {
            (("within" | "from" | "down", _), Caller::Client) => {}
            (("within", ms), Caller::Neighbour) => {
                self.within = Some(Duration::from_millis(ms.parse().ok()?));
            }
            (("from", origin), Caller::Neighbour) => self.origin = Some(Origin::parse(origin)?),
            (("down", list), Caller::Neighbour) => self.down = DownLinks::parse(list.as_bytes())?,
            (_, Caller::Neighbour) => {}
            (_, Caller::Client) => return None,
        }
        Some(())
    }
}

impl fmt::Display for With {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut gap = "";
        let mut word =
            |word: fmt::Arguments<'_>| write!(f, "{}{word}", mem::replace(&mut gap, " "));
        if self.mode != Mode::Messages {
            word(format_args!("{}", self.mode.word()))?;
        }
        self.within
            .iter()
            .try_for_each(|wait| word(format_args!("within={}", wait.as_millis())))?;
        self.origin.iter().try_for_each(|origin| word(format_args!("from={origin}")))?;
        if self.down.is_empty() { Ok(()) } else { word(format_args!("{}", self.down)) }
    }
}
