//! How long each wait may last, and which deadline comes first. The caller reads the clock.

use std::time::{Duration, Instant};

use super::{failure::Failure, receiver::ReceiverState};
use crate::protocol::{Code, Reply};

/// How long a node that is `hops` links from the sender waits, out of `timeout`.
///
/// Each hop waits less than the one before, so the node beside a fault is the one that reports
/// it. The share never falls to a half, however long the path.
pub(crate) fn hop_timeout(timeout: Duration, hops: usize) -> Duration {
    timeout.mul_f64(0.5 + 4.0 / (8.0 + hops as f64))
}

/// How often a connection with work in hand looks at its sockets, and tells the node before it so.
/// That is often enough to leave each hop's share of `stall_timeout` apart from the next one's.
fn check_interval(stall_timeout: Duration, link_timeout: Duration) -> Duration {
    (stall_timeout / 32)
        .min(link_timeout / 4)
        .clamp(Duration::from_millis(10), Duration::from_secs(2))
}

/// How long a next hop may stand still once the client has gone, and nobody waits for its answer.
const ORPHAN_STALL: Duration = Duration::from_secs(3);

/// The longest that a reply is kept back to share a write with the next.
const REPLY_DELAY: Duration = Duration::from_millis(1);

/// The limits that bound one connection's waits.
#[derive(Clone, Copy)]
pub(crate) struct Timeouts {
    pub(crate) stall: Duration,
    pub(crate) delivery: Duration,
    pub(crate) link: Duration,
    /// How far the session has come from its sender.
    pub(crate) hops: usize,
    /// The client has gone, and the next hop may be given up.
    pub(crate) may_abandon: bool,
    /// The body that is being read has been refused already.
    pub(crate) is_dropping: bool,
}

impl Timeouts {
    pub(crate) fn of(&self, wait: Wait) -> Duration {
        match wait {
            Wait::FirstLine => ReceiverState::SILENCE,
            Wait::BodyBytes | Wait::ClientToRead => self.stall,
            Wait::PeerToRead if self.may_abandon => ORPHAN_STALL.min(self.stall),
            Wait::PeerToRead => hop_timeout(self.stall, self.hops),
            Wait::PeerToAnswer => hop_timeout(self.delivery, self.hops),
            Wait::PeerToReport => self.link,
            Wait::NextReply => REPLY_DELAY,
            Wait::Check => check_interval(self.stall, self.link),
        }
    }

    /// What `wait` means once it has lasted too long, and what to warn of.
    pub(crate) fn expired(&self, wait: Wait) -> (Remedy, Option<String>) {
        let waited = self.of(wait);
        let stall = |what| Some(format!("{what} for the stall_timeout of {waited:.1?}"));
        match wait {
            Wait::NextReply => (Remedy::SendReplies, None),
            Wait::Check => (Remedy::CheckStreams, None),
            Wait::FirstLine => (Remedy::BecomeReceiver, None),
            Wait::PeerToRead if self.may_abandon => {
                let what =
                    "dropped the input of a client that has reset, since its peer stands still";
                (Remedy::AbandonOutlet, Some(what.into()))
            }
            Wait::PeerToRead => (Remedy::FailOutlet(Failure::WriteTimeout(waited)), None),
            Wait::PeerToAnswer => (Remedy::FailOutlet(Failure::DeliveryTimeout(waited)), None),
            Wait::PeerToReport => (Remedy::FailOutlet(Failure::LinkTimeout(waited)), None),
            Wait::BodyBytes if self.is_dropping => {
                (Remedy::Finish, stall("closed a connection whose refused body stood still"))
            }
            Wait::BodyBytes => {
                let why = format!("the body stalled for {waited:.1?}");
                let refusal = Reply::from(Code::OverLimit).because(why);
                (Remedy::RefuseBody(refusal), stall("refused a body that stood still"))
            }
            Wait::ClientToRead => {
                (Remedy::DropClient, stall("closed a connection that read nothing"))
            }
        }
    }
}

/// What the driver must do about a wait that has lasted too long.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Remedy {
    SendReplies,
    CheckStreams,
    BecomeReceiver,
    FailOutlet(Failure),
    RefuseBody(Reply),
    /// Take no more input.
    Finish,
    /// The same, and write nothing more.
    DropClient,
    /// The same, and close the outlet with all that it has yet to take.
    AbandonOutlet,
}

/// Something that a connection can be waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// For a new connection to a terminal to say anything.
    FirstLine,
    BodyBytes,
    ClientToRead,
    PeerToRead,
    PeerToAnswer,
    /// For any bytes from a neighbour that owes an answer.
    PeerToReport,
    /// For the reply to a pipelined command, so that those before it share its write.
    NextReply,
    /// For the next look at the sockets of a connection that has work in hand.
    Check,
}

impl Wait {
    pub(crate) const ALL: [Self; 8] = [
        Self::FirstLine,
        Self::BodyBytes,
        Self::ClientToRead,
        Self::PeerToRead,
        Self::PeerToAnswer,
        Self::PeerToReport,
        Self::NextReply,
        Self::Check,
    ];
}

/// The deadline of each wait that is in force. Any progress starts a wait afresh.
#[derive(Debug, Default)]
pub(crate) struct Deadlines([Option<LastProgress>; Wait::ALL.len()]);

#[derive(Clone, Copy, Debug)]
struct LastProgress {
    counter: u64,
    deadline: Instant,
}

impl Deadlines {
    /// `counter` moves with progress. `deadline` is asked only if it has moved.
    #[inline]
    pub(crate) fn update(&mut self, wait: Wait, counter: u64, deadline: impl FnOnce() -> Instant) {
        let last = &mut self.0[wait as usize];
        if last.is_none_or(|last| last.counter != counter) {
            *last = Some(LastProgress { counter, deadline: deadline() });
        }
    }

    #[inline]
    pub(crate) fn cancel(&mut self, wait: Wait) {
        self.0[wait as usize] = None;
    }

    #[inline]
    pub(crate) fn first(&self) -> Option<(Instant, Wait)> {
        let in_force = self.0.iter().zip(Wait::ALL);
        in_force.filter_map(|(last, wait)| Some(((*last)?.deadline, wait))).min_by_key(|due| due.0)
    }
}
