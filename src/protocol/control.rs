//! The lines with which two neighbours keep up their link. None of them is part of a session.

use std::{fmt, time::Duration};

use memchr::memchr;

use super::{
    capabilities::Capabilities,
    name::{Name, Port},
    reply::{Hop, MalformedReply, Reply},
};
use crate::text::printable;

/// No line here is longer.
const LONGEST_LINE: usize = 256;

/// A line that is none of those expected.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("garbled line \"{0}\"")]
pub(crate) struct Garbled(String);

/// Takes a line off `input` and reads it with `parse`. `None` asks for more bytes.
fn decode<T>(
    input: &mut &[u8],
    parse: impl FnOnce(&str) -> Option<T>,
) -> Option<Result<T, Garbled>> {
    let window = &input[..input.len().min(LONGEST_LINE)];
    let end = match memchr(b'\n', window) {
        Some(lf) => lf + 1,
        None if window.len() == LONGEST_LINE => LONGEST_LINE,
        None => return None,
    };
    *input = &input[end..];
    let line = window[..end].trim_ascii_end();
    Some(str::from_utf8(line).ok().and_then(parse).ok_or_else(|| Garbled(printable(line, 40))))
}

/// `PORT:3`, which picks a link at a node whose links share one TCP port. It comes before any TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Selector(pub(crate) Port);

impl Selector {
    /// The length of the shortest one.
    pub(crate) const SHORTEST: usize = "PORT:1\n".len();

    pub(crate) fn decode(input: &mut &[u8]) -> Option<Result<Self, Garbled>> {
        if input.len() >= Self::SHORTEST && !input.starts_with(b"PORT:") {
            return Some(Err(Garbled(printable(input, 40))));
        }
        decode(input, |line| Port::parse(line.strip_prefix("PORT:")?.as_bytes()).map(Self))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PORT:{}", self.0)
    }
}

/// The first line of a connection that is for the link itself: `LINK:edge:1 control 1000`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Greeting {
    /// The caller's end of the link.
    pub(crate) node: Name,
    pub(crate) port: Port,
    pub(crate) purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Heartbeats. A caller that has dialled before gives the same `run` each time, until it
    /// restarts or reloads. With `idle`, it can rest for so long between beats.
    Control { interval: Duration, run: Option<u64>, idle: Option<Duration> },
    /// It waits for a session towards the caller.
    Spare,
}

impl Greeting {
    const START: &str = "LINK:";

    /// Reads how a connection to a link port starts. A command stays in `input`, as `Ok(None)`.
    pub(crate) fn decode(input: &mut &[u8]) -> Option<Result<Option<Self>, Garbled>> {
        if input.iter().zip(Self::START.bytes()).any(|(&came, due)| came != due) {
            return Some(Ok(None));
        }
        decode(input, |line| Self::parse(line).map(Some))
    }

    /// Reads the answer to a greeting. A node that takes it sends its first beat, which stays in
    /// `input`, as `Ok(None)`.
    pub(crate) fn decode_answer(
        input: &mut &[u8],
    ) -> Option<Result<Option<Reply>, MalformedReply>> {
        match input.first()? {
            b'B' => Some(Ok(None)),
            _ => {
                Some(Capabilities::STATEMENT.decode(input, 4 * LONGEST_LINE).transpose()?.map(Some))
            }
        }
    }

    fn parse(line: &str) -> Option<Self> {
        let mut words = line.strip_prefix(Self::START)?.split(' ');
        let Hop { node, port } = Hop::parse(words.next()?.as_bytes())?;
        let purpose = match words.next()? {
            "control" => Purpose::Control {
                interval: Duration::from_millis(words.next()?.parse().ok()?),
                idle: words
                    .clone()
                    .find_map(|word| word.strip_prefix("idle=")?.parse().ok())
                    .map(Duration::from_millis),
                run: words
                    .find_map(|word| u64::from_str_radix(word.strip_prefix("run=")?, 16).ok()),
            },
            "spare" => Purpose::Spare,
            _ => return None,
        };
        Some(Self { node, port: port?, purpose })
    }
}

impl fmt::Display for Greeting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}:{} ", Self::START, self.node, self.port)?;
        match self.purpose {
            Purpose::Control { interval, run, idle } => {
                write!(f, "control {}", interval.as_millis())?;
                if let Some(idle) = idle {
                    write!(f, " idle={}", idle.as_millis())?;
                }
                run.map_or(Ok(()), |run| write!(f, " run={run:016x}"))
            }
            Purpose::Spare => f.write_str("spare"),
        }
    }
}

/// A line on a control connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ControlLine {
    Beat,
    /// A beat from an end that has no use for the link.
    Rest,
    /// Asks the end that dials out for so many more spare connections.
    Spare(usize),
    /// A node that the sender could not reach is worth another try.
    Back(Name),
    /// The sender is shutting down.
    Bye,
}

impl ControlLine {
    pub(crate) fn decode(input: &mut &[u8]) -> Option<Result<Self, Garbled>> {
        decode(input, |line| match line {
            "BEAT" => Some(Self::Beat),
            "REST" => Some(Self::Rest),
            "BYE" => Some(Self::Bye),
            _ => match line.split_once(' ')? {
                ("SPARE", count) => count.parse().ok().map(Self::Spare),
                ("BACK", node) => Name::parse(node.as_bytes()).map(Self::Back),
                _ => None,
            },
        })
    }
}

impl fmt::Display for ControlLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Beat => f.write_str("BEAT"),
            Self::Rest => f.write_str("REST"),
            Self::Spare(count) => write!(f, "SPARE {count}"),
            Self::Back(node) => write!(f, "BACK {node}"),
            Self::Bye => f.write_str("BYE"),
        }
    }
}
