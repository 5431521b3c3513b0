//! When a tunnel is cut for an end that has stalled or gone silent. Idleness is no fault.

use std::time::{Duration, Instant};

/// The limits that a tunnel's ends are held to.
#[derive(Clone, Copy)]
pub(crate) struct TunnelTimeouts {
    pub(crate) stall: Duration,
    pub(crate) link: Duration,
    pub(crate) heartbeat: Duration,
}

/// What one look at an end shows.
#[derive(Clone, Copy, Default)]
pub(crate) struct EndState {
    /// A counter that moves when it takes bytes.
    pub(crate) taken: u64,
    /// There are bytes for it that its socket has no room for.
    pub(crate) is_blocked: bool,
    pub(crate) is_retransmitting: bool,
    /// On a link with a heartbeat: for how long nothing has come from the neighbour.
    pub(crate) silence: Option<Duration>,
    /// Since the last look, data has come that may be waiting behind a lost packet.
    pub(crate) has_arrivals: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum EndFault {
    #[error("took nothing for the stall_timeout")]
    Stalled,
    #[error("has been silent for the link_timeout")]
    Silent,
}

/// When one end last made progress, or had none to make.
pub(crate) struct EndProgress {
    taken: u64,
    at: Instant,
}

impl EndProgress {
    const SHORTEST_REST: Duration = Duration::from_millis(10);

    /// How long an end may take nothing, while it is owed the last bytes of one that has failed.
    const LAST_BYTES: Duration = Duration::from_secs(5);

    pub(crate) fn new(now: Instant) -> Self {
        Self { taken: 0, at: now }
    }

    /// For an end whose other end has failed: the time until the next look, or `None` if it is
    /// given up. No event says that bytes are acknowledged, so the first looks are close together.
    pub(crate) fn check_last_bytes(
        &mut self,
        now: Instant,
        taken: u64,
        stall: Duration,
    ) -> Option<Duration> {
        if taken != self.taken {
            *self = Self { taken, at: now };
        }
        let stalled = now - self.at;
        (stalled < stall.min(Self::LAST_BYTES)).then(|| (stalled / 4).max(Self::SHORTEST_REST))
    }

    /// Gives the time until the next look.
    pub(crate) fn check(
        &mut self,
        now: Instant,
        end: EndState,
        timeouts: TunnelTimeouts,
    ) -> Result<Duration, EndFault> {
        if end.taken != self.taken || !(end.is_blocked || end.is_retransmitting) {
            *self = Self { taken: end.taken, at: now };
        }
        let stalled = now - self.at;
        if stalled >= timeouts.stall {
            return Err(EndFault::Stalled);
        }
        let mut rest = timeouts.link.min(timeouts.stall) / 8;
        if let Some(silence) = end.silence {
            // The link's other connections may work while this one gets no acknowledgement.
            let silence = if end.is_retransmitting { silence.max(stalled) } else { silence };
            if silence >= timeouts.link {
                return Err(EndFault::Silent);
            }
            rest = rest.min(timeouts.link - silence);
            if end.has_arrivals {
                rest = rest.min(timeouts.heartbeat);
            }
        }
        Ok(rest.max(Self::SHORTEST_REST))
    }
}
