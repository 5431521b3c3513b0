//! What a caller and an exit say at the start of their stream: a greeting, a target and an answer.

use std::fmt;

use memchr::memchr;

use crate::text::printable;

/// The exit speaks first, so that no target is sent to another kind of application.
pub(crate) const EXIT_GREETING: &str = "outernet exit 1";

/// The answer after which the stream is the target's.
pub(crate) const CONNECTED: &str = "connected";

const LONGEST_LINE: usize = 512;

/// Takes a line off `input`, or as much as a line may have. `None` asks for more bytes.
pub(crate) fn decode_exit_line(input: &mut &[u8]) -> Option<String> {
    let window = &input[..input.len().min(LONGEST_LINE)];
    let end = memchr(b'\n', window).map(|lf| lf + 1);
    let line =
        input.split_off(..end.or((window.len() == LONGEST_LINE).then_some(LONGEST_LINE))?)?;
    Some(printable(line.trim_ascii_end(), LONGEST_LINE))
}

/// Why an exit has no connection to a target. It displays as the exit's answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ExitRefusal {
    pub(crate) obstacle: Obstacle,
    pub(crate) reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Obstacle {
    /// By `reach`, `ports` or `from`.
    Forbidden,
    /// The target has answered that nothing listens there.
    Refused,
    /// Its name does not resolve, or it does not answer.
    NoHost,
    /// No route leads there, or to the exit.
    NoNetwork,
    Failed,
}

impl Obstacle {
    const ALL: [Self; 5] =
        [Self::Forbidden, Self::Refused, Self::NoHost, Self::NoNetwork, Self::Failed];

    fn word(self) -> &'static str {
        match self {
            Self::Forbidden => "forbidden",
            Self::Refused => "refused",
            Self::NoHost => "no-host",
            Self::NoNetwork => "no-network",
            Self::Failed => "failed",
        }
    }

    pub(crate) fn because(self, reason: impl fmt::Display) -> ExitRefusal {
        ExitRefusal { obstacle: self, reason: reason.to_string() }
    }
}

impl ExitRefusal {
    pub(crate) fn parse(line: &str) -> Self {
        let (word, reason) = line.split_once(' ').unwrap_or_default();
        match Obstacle::ALL.into_iter().find(|obstacle| obstacle.word() == word) {
            Some(obstacle) => obstacle.because(reason),
            None => Obstacle::Failed.because(line),
        }
    }
}

impl fmt::Display for ExitRefusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.obstacle.word(), printable(self.reason.as_bytes(), 400))
    }
}
