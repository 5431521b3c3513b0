use std::time::Duration;

use super::reply;
use crate::engine::{Failure, Remedy, Timeouts, Wait};

const SECOND: Duration = Duration::from_secs(1);

fn usual() -> Timeouts {
    Timeouts {
        stall: 60 * SECOND,
        delivery: 600 * SECOND,
        link: 16 * SECOND,
        hops: 0,
        may_abandon: false,
        is_dropping: false,
    }
}

#[test]
fn a_stalled_body_is_refused_once_and_then_its_connection_is_closed() {
    let refusal = reply("403 -- the body stalled for 60.0s");
    assert_eq!(usual().expired(Wait::BodyBytes).0, Remedy::RefuseBody(refusal));
    let refused = Timeouts { is_dropping: true, ..usual() };
    assert_eq!(refused.expired(Wait::BodyBytes).0, Remedy::Finish);
}

#[test]
fn a_peer_that_stands_still_fails_unless_nobody_waits_for_it() {
    let failure = Failure::WriteTimeout(60 * SECOND);
    assert_eq!(usual().expired(Wait::PeerToRead), (Remedy::FailOutlet(failure), None));
    let orphaned = Timeouts { may_abandon: true, ..usual() };
    assert_eq!(orphaned.of(Wait::PeerToRead), 3 * SECOND);
    assert_eq!(orphaned.expired(Wait::PeerToRead).0, Remedy::AbandonOutlet);
}
