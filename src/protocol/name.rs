//! The small validated values that commands and replies are made of.

use std::{borrow::Borrow, fmt};

use smol_str::SmolStr;

/// A protocol port: 0 for a node's own application, 1 to 32767 for its neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Port(u16);

impl Port {
    pub(crate) const LOCAL: Self = Self(0);
    pub(crate) const MAX: u16 = 32767;

    pub(crate) fn new(number: impl TryInto<u16>) -> Option<Self> {
        number.try_into().ok().filter(|&number| number <= Self::MAX).map(Self)
    }

    /// Reads decimal digits, with no sign and no blanks.
    pub(crate) fn parse(digits: &[u8]) -> Option<Self> {
        let digit = |byte: &u8| byte.is_ascii_digit().then(|| u32::from(byte - b'0'));
        let push = |number: u32, byte| number.checked_mul(10)?.checked_add(digit(byte)?);
        Self::new(digits.iter().try_fold(0, push).filter(|_| !digits.is_empty())?)
    }

    pub(crate) fn number(self) -> u16 {
        self.0
    }

    pub(crate) fn is_local(self) -> bool {
        self == Self::LOCAL
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A letter or digit, and then those, `-` and `_`. So it is safe in a path, a log line or a file
/// name, and is never taken for a flag or for the `--` before a reason.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Name(SmolStr);

impl Name {
    /// The longest name in a network file. Batch files may go past it.
    pub(crate) const LONGEST: usize = 63;

    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        str::from_utf8(bytes).ok().filter(|_| Self::is_valid(bytes)).map(|name| Self(name.into()))
    }

    /// A name as the batch formats have it: letters and digits only.
    pub(crate) fn parse_alphanumeric(bytes: &[u8]) -> Option<Self> {
        Self::parse(bytes).filter(|_| bytes.iter().all(u8::is_ascii_alphanumeric))
    }

    pub(crate) fn is_valid(bytes: &[u8]) -> bool {
        bytes.first().is_some_and(u8::is_ascii_alphanumeric)
            && bytes.iter().all(|&byte| Self::may_hold(byte.into()))
    }

    /// Whether `c` may stand after a name's first character.
    pub(crate) fn may_hold(c: char) -> bool {
        c.is_ascii_alphanumeric() || matches!(c, '-' | '_')
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The nodes that a session has passed, first to last, as they stand in a `VIA` line.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Via(Box<str>);

impl Via {
    pub(crate) fn parse(list: &[u8]) -> Option<Self> {
        let valid = list.is_empty() || list.split(|&byte| byte == b' ').all(Name::is_valid);
        str::from_utf8(list).ok().filter(|_| valid).map(|list| Self(list.into()))
    }

    pub(crate) fn nodes(&self) -> impl DoubleEndedIterator<Item = &str> + Clone {
        self.0.split_ascii_whitespace()
    }

    pub(crate) fn hops(&self) -> usize {
        self.0.bytes().filter(|&byte| byte == b' ').count() + usize::from(!self.0.is_empty())
    }

    /// The list that `node` sends on.
    pub(crate) fn through(&self, node: &Name) -> Self {
        let gap = if self.0.is_empty() { "" } else { " " };
        Self([&self.0, gap, node.as_str()].concat().into())
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}
