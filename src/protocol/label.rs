//! The words after `DATA` in a session with ids.

use std::{fmt, time::Duration};

use blake3::Hash;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use super::name::Name;
use crate::text::quoted;

/// Milliseconds since 1970.
pub(crate) type Timestamp = i64;

/// What a `DATA` line is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Verb {
    #[default]
    Deliver,
    /// How much of this message does the receiver have?
    Ask,
    /// The holder has dropped its copies of all that this session has answered 102.
    Dropped,
}

/// A parsed `DATA` line. It displays as its words.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Label {
    pub(crate) verb: Verb,
    pub(crate) id: Option<Vec<u8>>,
    pub(crate) name: Option<Vec<u8>>,
    /// The body starts so many bytes into the message.
    pub(crate) offset: u64,
    /// Of the whole message.
    pub(crate) hash: Option<Hash>,
    /// An earlier copy may have arrived.
    pub(crate) is_repeat: bool,
    /// Of a message that may have arrived: how long ago its sender first tried it.
    pub(crate) age: Option<Duration>,
    /// Believed only in a holder's session.
    pub(crate) history: Option<History>,
    /// Of a message that may be in an envelope too. No copy with this number runs after a refusal.
    pub(crate) attempt: Option<i64>,
}

/// What the first store has fixed for a queued message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct History {
    pub(crate) first_store: Name,
    pub(crate) since: Timestamp,
    pub(crate) expires: Timestamp,
}

impl Label {
    /// Both fit a line of the default limit, even if every byte is encoded.
    pub(crate) const LONGEST_ID: usize = 1280;
    pub(crate) const LONGEST_NAME: usize = 1024;

    /// Whether `words` can be passed on as they are.
    pub(crate) fn is_text(words: &[u8]) -> bool {
        words.iter().all(|byte| !byte.is_ascii_control())
    }

    /// The error says which word is wrong, and why.
    pub(crate) fn parse(words: &[u8]) -> Result<Self, String> {
        let words = str::from_utf8(words).map_err(|_| "the DATA line is not UTF-8")?;
        let mut label = Self::default();
        for word in words.split_ascii_whitespace() {
            label.add(word).ok_or_else(|| format!("cannot read {} after DATA", quoted(word)))?;
        }
        label.check().map(|()| label)
    }

    fn add(&mut self, word: &str) -> Option<()> {
        match word.split_once('=').map_or((word, None), |(key, value)| (key, Some(value))) {
            ("id", Some(id)) if self.id.is_none() => self.id = Some(decode(id)?),
            ("name", Some(name)) if self.name.is_none() => self.name = Some(decode(name)?),
            ("offset", Some(offset)) => self.offset = offset.parse().ok()?,
            ("hash", Some(hash)) => self.hash = Some(hash.parse().ok()?),
            ("held", Some(history)) => self.history = Some(History::parse(history)?),
            ("age", Some(ms)) => self.age = Some(Duration::from_millis(ms.parse().ok()?)),
            ("try", Some(number)) => self.attempt = Some(number.parse().ok()?),
            ("again", None) => self.is_repeat = true,
            ("ask", None) => self.verb = Verb::Ask,
            ("dropped", None) => self.verb = Verb::Dropped,
            _ => return None,
        }
        Some(())
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let fields = [("id", &self.id, Self::LONGEST_ID), ("name", &self.name, Self::LONGEST_NAME)];
        for (what, value, longest) in fields {
            if value.as_ref().is_some_and(|v| v.is_empty() || v.len() > longest || v.contains(&0)) {
                return Err(format!("the {what} must have 1 to {longest} bytes, and no zero byte"));
            }
        }
        match (self.offset > 0 || self.verb == Verb::Ask, &self.id, self.hash) {
            (true, None, _) | (true, _, None) => {
                Err("`offset` and `ask` need an id and a hash".into())
            }
            _ => Ok(()),
        }
    }
}

impl History {
    fn parse(text: &str) -> Option<Self> {
        let (first_store, times) = text.split_once(',')?;
        let (since, expires) = times.split_once(',')?;
        Some(Self {
            first_store: Name::parse(first_store.as_bytes())?,
            since: since.parse().ok()?,
            expires: expires.parse().ok()?,
        })
    }
}

impl fmt::Display for Label {
    /// Each word has a space before it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.iter().try_for_each(|id| write!(f, " id={}", encode(id)))?;
        self.name.iter().try_for_each(|name| write!(f, " name={}", encode(name)))?;
        if self.offset > 0 {
            write!(f, " offset={}", self.offset)?;
        }
        self.hash.iter().try_for_each(|hash| write!(f, " hash={hash}"))?;
        if let Some(History { first_store, since, expires }) = &self.history {
            write!(f, " held={first_store},{since},{expires}")?;
        }
        self.age.iter().try_for_each(|age| write!(f, " age={}", age.as_millis()))?;
        if let Some(attempt) = self.attempt {
            write!(f, " try={attempt}")?;
        }
        f.write_str(if self.is_repeat { " again" } else { "" })?;
        f.write_str(match self.verb {
            Verb::Deliver => "",
            Verb::Ask => " ask",
            Verb::Dropped => " dropped",
        })
    }
}

pub(super) fn encode(bytes: &[u8]) -> impl fmt::Display {
    const ENCODED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'/');
    percent_encode(bytes, ENCODED)
}

/// A `%` that starts no escape is refused, or two spellings would be one id by accident.
pub(super) fn decode(text: &str) -> Option<Vec<u8>> {
    let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    text.split('%').skip(1).all(is_escape).then(|| percent_decode_str(text).collect())
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn a_label_comes_back_from_its_words(id in vec(1u8.., 1..40), name in vec(1u8.., 1..40), offset: u64) {
            let history = History::parse("RED,1,2");
            let (hash, id, name) = (Some(blake3::hash(&id)), Some(id), Some(name));
            let label = Label { verb: Verb::Ask, id, name, offset, hash, is_repeat: true, age: Some(Duration::from_secs(1)), history, attempt: Some(7) };
            let words = label.to_string();
            prop_assert!(words.is_ascii() && Label::is_text(words.as_bytes()));
            prop_assert_eq!(Label::parse(words.as_bytes()), Ok(label));
        }
    }

    #[test]
    fn a_bad_word_is_named() {
        for (words, cause) in [
            ("id=", "the id must have 1 to 1280 bytes"),
            ("id=a name=%00", "the name must have"),
            ("id=100%", "`id=100%`"),
            ("id=%zz", "`id=%zz`"),
            ("id=a id=b", "`id=b`"),
            ("id=a nam=b", "`nam=b`"),
            ("id=a offset=5", "need an id and a hash"),
        ] {
            let error = Label::parse(words.as_bytes()).unwrap_err();
            assert!(error.contains(cause), "{words}: {error}");
        }
    }
}
