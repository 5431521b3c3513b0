//! The words of a `WITH` line, which say what the next `TO` asks for.

use std::{fmt, time::Duration};

use super::down::DownLinks;
use crate::text::quoted;

/// Who is at the other end of a connection, which decides whose words are believed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Caller {
    Client,
    /// Another node of the network file.
    Neighbour,
}

/// A parsed `WITH` line. It displays as its words.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct With {
    /// How long the node before will still wait for the answer to this `TO`.
    pub(crate) within: Option<Duration>,
    pub(crate) down: DownLinks,
}

/// A word of a `WITH` line that this version cannot read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("does not know the word {0}")]
pub(crate) struct UnknownWord(String);

impl With {
    /// A client's copies of the nodes' own words are ignored. So is a neighbour's unknown
    /// `key=value`, which lets a later version add one.
    pub(crate) fn parse(line: &[u8], caller: Caller) -> Result<Self, UnknownWord> {
        let mut with = Self::default();
        for word in line.split(|&byte| byte == b' ').filter(|_| !line.is_empty()) {
            let known = str::from_utf8(word).ok().and_then(|word| with.add(word, caller));
            known.ok_or_else(|| UnknownWord(quoted(word)))?;
        }
        Ok(with)
    }

    fn add(&mut self, word: &str, caller: Caller) -> Option<()> {
        match (word.split_once('=')?, caller) {
            (("within" | "down", _), Caller::Client) => {}
            (("down", list), Caller::Neighbour) => self.down = DownLinks::parse(list.as_bytes())?,
            (("within", ms), Caller::Neighbour) => {
                self.within = Some(Duration::from_millis(ms.parse().ok()?));
            }
            (_, Caller::Neighbour) => {}
            (_, Caller::Client) => return None,
        }
        Some(())
    }
}

impl fmt::Display for With {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut gap = "";
        if let Some(wait) = self.within {
            write!(f, "within={}", wait.as_millis())?;
            gap = " ";
        }
        if self.down.is_empty() { Ok(()) } else { write!(f, "{gap}{}", self.down) }
    }
}
