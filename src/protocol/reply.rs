//! Reply lines: a code, and for clients that sent `VIA` a path and a reason.

use std::fmt;

use bytes::BytesMut;
use memchr::memchr;

use super::{
    capabilities::Capabilities,
    down::DownLinks,
    encoder::{start_lines, write_line},
    name::{Name, Port},
    notice::Notice,
    reason::Reason,
    with::TLS_OFF,
};
use crate::text::printable;

/// The three digits that start a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u16)]
pub enum Code {
    /// 100: routed onward, and accepted at the far end.
    Forwarded = 100,
    /// 101: accepted by this node's own application.
    Delivered = 101,
    /// 102: queued on a node's disk, and not yet delivered.
    Queued = 102,
    /// 103: the answer to a `DATA` line that brought no message, such as a question before resuming.
    Noted = 103,
    /// 200: the session has ended.
    SessionEnded = 200,
    /// 300: the line is no command.
    UnknownCommand = 300,
    /// 301: no route to the destination.
    NoRoute = 301,
    /// 302: no session is open.
    NoSession = 302,
    /// 303: the route leads back out of the port that the session came in on.
    SamePort = 303,
    /// 304: a routing loop, or too many hops.
    Loop = 304,
    /// 400: a next hop is unreachable or silent, and the message was not delivered.
    Unreachable = 400,
    /// 401: a next hop failed after the whole body went out, so it may have been delivered.
    Unconfirmed = 401,
    /// 402: the application failed.
    ApplicationFailed = 402,
    /// 403: over a limit.
    OverLimit = 403,
    /// 404: the path or the application cannot do what `WITH` asks.
    Unsupported = 404,
    /// 405: the application does not take sessions from this origin.
    Forbidden = 405,
}

impl Code {
    pub(crate) const ALL: [Self; 16] = [
        Self::Forwarded,
        Self::Delivered,
        Self::Queued,
        Self::Noted,
        Self::SessionEnded,
        Self::UnknownCommand,
        Self::NoRoute,
        Self::NoSession,
        Self::SamePort,
        Self::Loop,
        Self::Unreachable,
        Self::Unconfirmed,
        Self::ApplicationFailed,
        Self::OverLimit,
        Self::Unsupported,
        Self::Forbidden,
    ];

    /// The code as a number.
    pub fn number(self) -> u16 {
        self as u16
    }

    /// Whether this is 100 or 101.
    pub fn is_accepted(self) -> bool {
        matches!(self, Self::Forwarded | Self::Delivered)
    }

    /// Whether this is 102 or 103, which only a store says.
    pub(crate) fn is_from_store(self) -> bool {
        matches!(self, Self::Queued | Self::Noted)
    }

    /// Whether this is a 4xx: the request was sound, and something else went wrong.
    pub(crate) fn is_fault(self) -> bool {
        self.number() >= 400
    }

    /// Whether any client must expect this before the end of its body.
    pub(crate) fn may_come_early(self) -> bool {
        matches!(self, Self::Unreachable | Self::OverLimit)
    }

    /// The nearest code that a client which has not sent `WITH` can read.
    pub(crate) fn as_released(self) -> Self {
        match self {
            Self::Queued | Self::Noted => Self::Unconfirmed,
            Self::Unsupported => Self::Unreachable,
            Self::Forbidden => Self::ApplicationFailed,
            code => code,
        }
    }

    pub(crate) fn is_released(self) -> bool {
        self.as_released() == self
    }

    /// The whole reply line of a client that has not sent `VIA`.
    pub(crate) fn line(self) -> [u8; 4] {
        let digit = |place: u16| b'0' + (self.number() / place % 10) as u8;
        [digit(100), digit(10), digit(1), b'\n']
    }

    pub(crate) fn meaning(self) -> &'static str {
        match self {
            Self::Forwarded => "sent on",
            Self::Delivered => "delivered here",
            Self::Queued => "queued",
            Self::Noted => "noted",
            Self::SessionEnded => "session ended",
            Self::UnknownCommand => "unknown command",
            Self::NoRoute => "no route",
            Self::NoSession => "no session",
            Self::SamePort => "would go back the way it came",
            Self::Loop => "routing loop",
            Self::Unreachable => "next hop unavailable",
            Self::Unconfirmed => "no confirmation",
            Self::ApplicationFailed => "application failed",
            Self::OverLimit => "over a limit",
            Self::Unsupported => "not supported",
            Self::Forbidden => "not allowed",
        }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number().fmt(f)
    }
}

/// What a failure means for a retry. It is said only in a session with ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailureKind {
    Temporary,
    Final,
    /// A program was started and never seen to end, so nothing may run again.
    Unknown,
}

impl FailureKind {
    const ALL: [Self; 3] = [Self::Temporary, Self::Final, Self::Unknown];

    fn word(self) -> &'static str {
        match self {
            Self::Temporary => "failure=temporary",
            Self::Final => "failure=final",
            Self::Unknown => "failure=unknown",
        }
    }
}

/// One node on a reply's path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hop {
    pub(crate) node: Name,
    pub(crate) port: Option<Port>,
}

impl Hop {
    /// The node's name.
    pub fn node(&self) -> &str {
        self.node.as_str()
    }

    /// The protocol port that the node chose, unless it refused to choose one.
    pub fn port(&self) -> Option<u16> {
        self.port.map(Port::number)
    }

    pub(super) fn parse(word: &[u8]) -> Option<Self> {
        let (node, port) = match memchr(b':', word) {
            Some(colon) => (&word[..colon], Some(Port::parse(&word[colon + 1..])?)),
            None => (word, None),
        };
        Some(Self { node: Name::parse(node)?, port })
    }
}

impl fmt::Display for Hop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) => [self.node(), ":", itoa::Buffer::new().format(port.number())]
                .into_iter()
                .try_for_each(|part| f.write_str(part)),
            None => self.node.fmt(f),
        }
    }
}

/// A node's answer to one command. It displays as it stands on the wire.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    pub(crate) code: Code,
    pub(crate) path: Vec<Hop>,
    /// Only between neighbours: what a refused `TO` has learnt.
    pub(crate) down: DownLinks,
    /// `None` where the code says enough.
    pub(crate) kind: Option<FailureKind>,
    /// With 103: how many bytes of the message the receiver has.
    pub(crate) offset: u64,
    /// Only between neighbours: this line is the last in the link's TLS.
    pub(crate) leaves_tls: bool,
    reason: Option<Box<str>>,
}

/// A line from a peer that is no reply.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed reply \"{0}\"")]
pub(crate) struct MalformedReply(String);

impl Reply {
    const LONGEST_REASON: usize = 200;

    /// The reply's code.
    pub fn code(&self) -> Code {
        self.code
    }

    /// The nodes that the session passed, the deciding one last.
    pub fn path(&self) -> &[Hop] {
        &self.path
    }

    /// A short reason for people, which a failure may carry. A sealed session's is `sealed`.
    pub fn reason(&self) -> Option<&str> {
        self.reason.as_deref()
    }

    pub(crate) fn typed_reason(&self) -> Option<Reason<'_>> {
        self.reason().map(Reason::parse)
    }

    /// Adds a reason, made safe for a single line.
    pub(crate) fn because(self, reason: impl fmt::Display) -> Self {
        let reason = printable(reason.to_string().as_bytes(), Self::LONGEST_REASON);
        Self { reason: Some(reason.into()), ..self }
    }

    pub(crate) fn of_kind(self, kind: FailureKind) -> Self {
        Self { kind: Some(kind), ..self }
    }

    /// For a reply that is a failure.
    pub(crate) fn failure_kind(&self) -> FailureKind {
        self.kind.unwrap_or(match self.code {
            Code::NoSession | Code::Unreachable | Code::Unconfirmed | Code::OverLimit => {
                FailureKind::Temporary
            }
            _ => FailureKind::Final,
        })
    }

    /// Puts `node` in front of the path.
    pub(crate) fn after(mut self, node: &Name, port: Option<Port>) -> Self {
        self.path.insert(0, Hop { node: node.clone(), port });
        self
    }

    pub(crate) fn without_path(self) -> Self {
        Self { path: Vec::new(), ..self }
    }

    pub(crate) fn without_down(self) -> Self {
        Self { down: DownLinks::default(), ..self }
    }

    pub(crate) fn encode(&self, wire: &mut BytesMut) {
        let has_words = self.kind.is_some() || self.offset > 0 || self.leaves_tls;
        if self.path.is_empty() && self.reason.is_none() && !has_words {
            start_lines(wire);
            wire.extend_from_slice(&self.code.line());
        } else {
            write_line(self, wire);
        }
    }

    /// Reads the words after the code: a path, then perhaps a reason.
    fn with_details(self, mut rest: &[u8]) -> Option<Self> {
        let mut reply = self;
        loop {
            if let Some(reason) = rest.strip_prefix(b"-- ") {
                return Some(reply.because(String::from_utf8_lossy(reason)));
            }
            let space = memchr(b' ', rest);
            let word = &rest[..space.unwrap_or(rest.len())];
            if let Some(hop) = Hop::parse(word) {
                reply.path.push(hop);
            } else if let Some(list) = word.strip_prefix(b"down=") {
                reply.down = DownLinks::parse(list)?;
            } else if let Some(offset) = word.strip_prefix(b"offset=") {
                reply.offset = str::from_utf8(offset).ok()?.parse().ok()?;
            } else if word == TLS_OFF.as_bytes() {
                reply.leaves_tls = true;
            } else {
                let mut kinds = FailureKind::ALL.into_iter();
                reply.kind = Some(kinds.find(|kind| kind.word().as_bytes() == word)?);
            }
            match space {
                Some(space) => rest = &rest[space + 1..],
                None => return Some(reply),
            }
        }
    }
}

impl Capabilities {
    /// Takes one reply line of at most `limit` bytes off `input`; `None` asks for more bytes.
    /// The links that are down do not count towards that.
    pub(crate) fn decode(
        self,
        input: &mut &[u8],
        limit: usize,
    ) -> Result<Option<Reply>, MalformedReply> {
        let limit = limit.saturating_add(if self.notices { DownLinks::LONGEST } else { 0 });
        let malformed = |line| MalformedReply(printable(line, 40));
        while self.notices && Notice::decode(input).is_some() {}
        let Some(lf) = memchr(b'\n', &input[..input.len().min(limit)]) else {
            // Garbage is known by its first bytes; waiting for its line end could take for ever.
            let may_be_notice = self.notices && input.starts_with(b"+");
            let may_be_reply = input.iter().take(3).all(u8::is_ascii_digit);
            let hopeless = input.len() >= limit || !(may_be_reply || may_be_notice);
            return if hopeless { Err(malformed(input)) } else { Ok(None) };
        };
        let line = &input[..lf];
        *input = &input[lf + 1..];
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        self.parse(line).map(Some).ok_or_else(|| malformed(line))
    }

    fn parse(self, line: &[u8]) -> Option<Reply> {
        let (digits, rest) = line.split_at_checked(3)?;
        let code = Code::ALL.into_iter().find(|code| code.line()[..3] == *digits);
        let reply = Reply::from(code.filter(|code| code.is_released() || self.with)?);
        if rest.is_empty() {
            return Some(reply);
        }
        let words = rest.strip_prefix(b" ")?;
        if self.via {
            reply.with_details(words)
        } else if reply.code.is_accepted() || words.is_empty() {
            Some(reply)
        } else {
            Some(reply.because(String::from_utf8_lossy(words)))
        }
    }
}

impl From<Code> for Reply {
    fn from(code: Code) -> Self {
        Self {
            code,
            path: Vec::new(),
            down: DownLinks::default(),
            kind: None,
            offset: 0,
            leaves_tls: false,
            reason: None,
        }
    }
}

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.code.fmt(f)?;
        self.path.iter().try_for_each(|hop| f.write_str(" ").and_then(|()| hop.fmt(f)))?;
        if !self.down.is_empty() {
            write!(f, " {}", self.down)?;
        }
        self.kind.iter().try_for_each(|kind| write!(f, " {}", kind.word()))?;
        if self.offset > 0 {
            write!(f, " offset={}", self.offset)?;
        }
        if self.leaves_tls {
            write!(f, " {TLS_OFF}")?;
        }
        self.reason.iter().try_for_each(|reason| write!(f, " -- {reason}"))
    }
}
