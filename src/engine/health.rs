//! Whether one direction of a link works, and when to dial it again.

use std::time::Duration;

use super::failure::Failure;

/// What a node knows about reaching one peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum LinkState {
    /// Nothing is known yet.
    Unknown,
    Up,
    /// The peer keeps no heartbeat, so only sessions show how the link is.
    Unwatched,
    /// It is down, but a dial fails at once. So each session tries one, and finds a peer that has
    /// just started.
    Refused(Box<str>),
    /// It is down, and a session would wait in vain.
    Silent(Box<str>),
}

impl LinkState {
    /// The state after a dial that took `elapsed` to fail. A failure that is slower than a
    /// `heartbeat` is not worth every session's time.
    pub(crate) fn after_failed_dial(why: &Failure, elapsed: Duration, heartbeat: Duration) -> Self {
        let why = why.to_string().into();
        if elapsed < heartbeat { Self::Refused(why) } else { Self::Silent(why) }
    }

    /// Why the link is down.
    pub(crate) fn outage(&self) -> Option<&str> {
        match self {
            Self::Refused(why) | Self::Silent(why) => Some(why),
            Self::Unknown | Self::Up | Self::Unwatched => None,
        }
    }

    /// The failure that a new session gets without a try.
    pub(crate) fn refusal(&self) -> Option<Failure> {
        if let Self::Silent(why) = self { Some(Failure::Down(why.clone())) } else { None }
    }
}

/// The pauses between tries, which double up to a limit.
#[derive(Debug)]
pub(crate) struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    const FIRST: Duration = Duration::from_millis(50);
    const LONGEST: Duration = Duration::from_secs(3);

    /// A link that heals is dialled again within two heartbeats.
    pub(crate) fn new(heartbeat: Duration) -> Self {
        Self::up_to((2 * heartbeat).min(Self::LONGEST))
    }

    pub(crate) fn up_to(longest: Duration) -> Self {
        Self::between(Self::FIRST.min(longest), longest)
    }

    pub(crate) fn between(first: Duration, longest: Duration) -> Self {
        Self { next: first, longest }
    }

    /// `jitter` is from 0 to 1, and keeps a hub's neighbours from all dialling at once.
    pub(crate) fn pause(&mut self, jitter: f32) -> Duration {
        let pause = self.next.mul_f32(0.5 + jitter / 2.0);
        self.next = (2 * self.next).min(self.longest);
        pause
    }
}
