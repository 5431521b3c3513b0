//! Every rule of the protocol, with no socket, clock or disk.
//!
//! [`Downstream`] is one client's connection, and [`Upstream`] is one session at a next hop. Both
//! take bytes and events, and say what to do. Moving the bytes is left to their drivers: the
//! daemon, the client, offline replay and the route checker.

mod awaited;
mod clock;
mod custody;
mod downstream;
mod envelopes;
mod failover;
mod failure;
mod fleet;
mod forwarding;
mod handshake;
mod health;
mod heartbeat;
mod in_order;
mod loop_guard;
mod mesh;
mod offered;
mod once;
mod receiver;
mod reply_order;
mod resume;
mod routing;
mod seal;
mod session;
mod slow_start;
mod terms;
#[cfg(test)]
mod tests;
mod timeouts;
mod tunnel;
mod twins;
mod upstream;
mod verdict;
mod walk;
mod walk_round;

pub(crate) use awaited::Awaited;
pub(crate) use clock::{Moment, on_own_clock};
pub(crate) use custody::{Custodian, Takeover, check_call, check_end, no_store, unknown_origin};
pub(crate) use downstream::{
    Action, ClientCheck, Decoded, Downstream, Event, Output, Phase, Run, shutting_down,
};
pub(crate) use envelopes::{
    FOR_THE_RECEIPT, can_be_overtaken, check_view, earliest_overtaken, has_expired, is_for_later,
    is_overdue, is_refused_before, needs_envelope, not_now, outdates_envelopes, overtaken,
    refused_before,
};
pub(crate) use failover::Failover;
pub(crate) use failure::Failure;
pub(crate) use fleet::{from_node_behind, gets_whole_report};
pub(crate) use forwarding::NextTry;
pub(crate) use handshake::{Handshake, Offer, OldSession, Step};
pub(crate) use health::{Backoff, LinkState};
pub(crate) use heartbeat::{Heartbeat, Pulse};
pub(crate) use in_order::InOrder;
pub(crate) use loop_guard::LoopGuard;
pub(crate) use mesh::{Link, Member, Mesh, Place};
pub(crate) use offered::{Accepted, Offered};
pub(crate) use once::{
    Memory, QueueCount, Usage, after, bad_message, check_no_body, check_report, history, noted,
    queue_full, read_label, relative_path, time_left,
};
pub(crate) use receiver::{ReceiverState, Role as ReceiverRole, TerminalCommand};
#[cfg(any(test, fuzzing))]
pub(crate) use resume::exercise as exercise_resumable;
pub(crate) use resume::{Liveness, Resumable, SealError, SealSide, Watch, WindowBudget};
pub(crate) use routing::Router;
pub(crate) use seal::{Bearer, Course, Passage, Suspects, from_outside, patience};
pub(crate) use session::{AfterReload, Decision, Ingress, Route, Session};
pub(crate) use slow_start::SlowStart;
pub(crate) use terms::{Ability, Applications, Terms, only_messages};
pub(crate) use timeouts::{Deadlines, Remedy, Timeouts, Wait, hop_timeout};
pub(crate) use tunnel::{EndProgress, EndState, TunnelTimeouts};
pub(crate) use twins::Twins;
pub(crate) use upstream::{Answer, Ending, Upstream};
pub(crate) use verdict::Verdict;
#[cfg(feature = "cli")]
pub(crate) use verdict::is_refusal_by_application;
pub(crate) use walk::{FarEnd, Topology, walk};
pub(crate) use walk_round::walk_round;
