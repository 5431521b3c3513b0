use bytes::BytesMut;
use proptest::{collection::vec, prelude::*};

use super::{port_1, red, reply};
use crate::{
    engine::{Action, Answer, Downstream, Ending, Failure, Topology, Upstream},
    protocol::{Capabilities, Command},
    testing::seeded,
};

/// A session with one body sent whole, and a second begun.
fn in_second_body(capabilities: Capabilities) -> Upstream {
    let (mut upstream, mut out) = (Upstream::new(capabilities, 0), BytesMut::new());
    for last in [true, false] {
        upstream.begin_body(None, &mut out);
        upstream.write_body(b"x", last, &mut out);
    }
    upstream.on_written(out.len() as u64);
    upstream
}

fn hear(upstream: &mut Upstream, line: &str) -> Result<Answer, Failure> {
    upstream.decode(&mut format!("{line}\n").as_bytes(), 9, 99).unwrap()
}

#[test]
fn only_some_refusals_may_come_before_a_bodys_end() {
    for (capabilities, line, is_legal) in [
        (Capabilities::VIA, "400", true),
        (Capabilities::VIA, "403", true),
        (Capabilities::VIA, "402", false),
        (Capabilities::ALL, "402", true),
        (Capabilities::ALL, "401", false),
        (Capabilities::ALL, "100", false),
    ] {
        let mut upstream = in_second_body(capabilities);
        assert_eq!(hear(&mut upstream, "101"), Ok(Answer::Confirmed(1)));
        assert_eq!(hear(&mut upstream, line).is_ok(), is_legal, "{line}");
        assert_eq!(upstream.wants_shutdown(), is_legal, "{line}");
    }
    for line in ["200", "300", "404", "HTTP"] {
        assert!(hear(&mut in_second_body(Capabilities::VIA), line).is_err(), "{line}");
    }
}

#[test]
fn the_words_of_a_peer_that_does_not_know_via_are_no_path() {
    let answer = hear(&mut in_second_body(Capabilities::STATEMENT), "402 Sorry, no");
    assert_eq!(answer, Ok(Answer::Refused(reply("402 -- Sorry, no"))));
}

#[test]
fn only_a_session_that_ends_between_bodies_gives_its_connection_back() {
    let mut cut = in_second_body(Capabilities::VIA);
    cut.abort_body();
    let (mut whole, mut plain) =
        (Upstream::new(Capabilities::VIA, 0), Upstream::new(Capabilities::PLAIN, 0));
    let mut out = BytesMut::new();
    [&mut cut, &mut whole, &mut plain].into_iter().for_each(|upstream| upstream.quit(&mut out));
    assert_eq!(out, "QUIT\nQUIT\n");
    let due = [Ending::Close, Ending::Reuse(Capabilities::VIA), Ending::Linger];
    assert_eq!([cut, whole, plain].map(Upstream::into_ending), due);
}

#[test]
fn a_peer_that_says_it_has_closed_leaves_no_body_in_doubt() {
    let mut upstream = in_second_body(Capabilities::ALL);
    assert_eq!(upstream.decode(&mut &b"+busy\n+later\n+sta"[..], 9, 99), None);
    assert!(!upstream.is_stale());
    assert_eq!(upstream.decode(&mut &b"+stale\n"[..], 9, 99), None);
    assert!(upstream.is_stale());
    assert!(hear(&mut upstream, "+closed").is_err());
    let refused = || Some(Answer::Refused(reply("400 -- the peer closed the connection")));
    assert_eq!([(); 3].map(|()| upstream.answer_by_counts(None)), [refused(), refused(), None]);
    assert!(hear(&mut in_second_body(Capabilities::VIA), "+busy").is_err());
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_body_is_401_exactly_when_its_last_byte_was_written(
        sizes in vec(0..700_usize, 1..12),
        written in 0..4000_usize,
        as_a_run in any::<bool>(),
    ) {
        let (mut upstream, mut out) = (Upstream::new(Capabilities::VIA, 7), BytesMut::new());
        let mut queued = Upstream::new(Capabilities::VIA, 7);
        let mut ends = Vec::new();
        for &size in &sizes {
            queued.begin_body(None, &mut out);
            queued.write_body(&vec![b'x'; size], true, &mut out);
            ends.push(out.len());
        }
        if as_a_run {
            let (network, replies) = (red(), &mut Vec::new());
            let (router, mut client) = (network.router(0), Downstream::new(port_1(Capabilities::ALL), 64, 999));
            let Action::Open { route, .. } = client.command(&router, Command::To(b"ON"), replies) else {
                panic!("there is a route")
            };
            _ = client.opened(router.name, *route, reply("100"), None, replies);
            let run = client.relay(&mut &out[..], &mut upstream);
            prop_assert_eq!((run.bodies, run.bytes()), (sizes.len() as u64, &out[..]));
            let frames: Vec<_> = run.frames().map(|(_, wire)| wire).collect();
            prop_assert_eq!((frames.len(), &frames.concat()[..]), (2 * sizes.len(), &out[..]));
        } else {
            upstream = queued;
        }
        upstream.on_written(7 + written as u64);
        upstream.fail(Failure::ShuttingDown);
        for end in ends {
            let due = if end <= written { "401 -- shutting down" } else { "400 -- shutting down" };
            prop_assert_eq!(upstream.answer_by_counts(None), Some(Answer::Refused(reply(due))));
        }
        prop_assert_eq!(upstream.answer_by_counts(None), None);
    }
}
