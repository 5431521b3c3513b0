use std::time::{Duration, Instant};

use crate::engine::{EndProgress, EndState, TunnelTimeouts, tunnel::EndFault};

const SECOND: Duration = Duration::from_secs(1);

/// Looks at an end whenever that is due, for an hour. Gives its fault, and the second of it.
fn first_fault(end: impl Fn(Duration) -> EndState) -> Option<(EndFault, u64)> {
    let timeouts = TunnelTimeouts { stall: 60 * SECOND, link: 16 * SECOND, heartbeat: SECOND };
    let (start, mut elapsed) = (Instant::now(), Duration::ZERO);
    let mut progress = EndProgress::new(start);
    while elapsed < 3600 * SECOND {
        match progress.check(start + elapsed, end(elapsed), timeouts) {
            Ok(rest) => elapsed += rest,
            Err(fault) => return Some((fault, elapsed.as_secs())),
        }
    }
    None
}

#[test]
fn an_end_stalls_only_if_it_takes_none_of_what_waits_for_it() {
    let (idle, is_blocked) = (EndState::default(), true);
    assert_eq!(first_fault(|_| idle), None);
    assert_eq!(
        first_fault(|time| EndState { taken: time.as_secs() / 50, is_blocked, ..idle }),
        None
    );
    assert_eq!(first_fault(|_| EndState { is_blocked, ..idle }), Some((EndFault::Stalled, 60)));
}

#[test]
fn a_neighbour_is_silent_if_its_link_is_or_if_it_acknowledges_nothing() {
    let heard = EndState { silence: Some(Duration::ZERO), ..EndState::default() };
    assert_eq!(first_fault(|_| heard), None);
    let silent = |time| EndState { silence: Some(SECOND + time), ..heard };
    assert_eq!(first_fault(silent), Some((EndFault::Silent, 15)));
    let unheard = EndState { is_retransmitting: true, ..heard };
    assert_eq!(first_fault(|_| unheard), Some((EndFault::Silent, 16)));
    assert_eq!(
        first_fault(|_| EndState { silence: None, ..unheard }),
        Some((EndFault::Stalled, 60))
    );
}
