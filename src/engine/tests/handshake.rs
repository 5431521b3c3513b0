use std::time::Duration;

use bytes::BytesMut;

use crate::{
    engine::{Failure, Offer, OldSession, Route, Step},
    protocol::{Capabilities, Name, Port, Via, With},
};

const TEN: Duration = Duration::from_secs(10);

fn route(via: &str, with: With) -> Route {
    let via = Via::parse(via.as_bytes()).unwrap();
    Route { destination: "FAR".into(), via, with, port: Port::new(1).unwrap() }
}

fn offer(route: &Route) -> Offer<'_> {
    Offer::new(&Name::parse(b"RED").unwrap(), route, TEN, Duration::ZERO)
}

/// What a neighbour's `replies` come to.
fn outcome(replies: &str) -> Result<(String, Capabilities), String> {
    let route = route("", With::default());
    let mut handshake = offer(&route).write_to_neighbour(TEN, false, &mut BytesMut::new());
    let mut input = replies.as_bytes();
    loop {
        let closed = Err(handshake.explain(Failure::Lost("closed".into())));
        match handshake.decode(&mut input, 99).unwrap_or(closed) {
            Ok(Step::Alive) => {}
            Ok(Step::Answered(reply)) => return Ok((reply.to_string(), handshake.peer())),
            Err(failure) => return Err(failure.to_string()),
        }
    }
}

#[test]
fn the_replies_show_what_a_peer_knows() {
    let too_long = "403 failure=final -- the VIA line is too long for the next hop";
    for (replies, due) in [
        ("100\n100\n101 FAR:0\n", Ok(("101 FAR:0", Capabilities::ALL))),
        ("100\n300\n101 FAR:0\n", Ok(("101 FAR:0", Capabilities::VIA))),
        ("300 What?\n300 What?\n100 OK\n", Ok(("100", Capabilities::STATEMENT))),
        ("403\n100\n403\n", Ok((too_long, Capabilities::STATEMENT))),
        ("403\n", Err("the peer is over a limit")),
        ("301\n", Err("the peer answered VIA with 301")),
        ("100\n100\n200\n", Err("the peer answered TO with 200")),
    ] {
        let due = due.map(|(line, knows)| (line.to_owned(), knows)).map_err(String::from);
        assert_eq!(outcome(replies), due);
    }
}

#[test]
fn a_neighbour_is_told_the_time_that_is_left_and_an_outsider_is_not() {
    let route = route("A", With { within: Some(Duration::from_secs(4)), ..With::default() });
    let (offer, mut out) = (offer(&route), BytesMut::new());
    assert_eq!(offer.timeout, Duration::from_secs(4));
    _ = offer.write_to_outsider(&mut out);
    _ = offer.write_to_neighbour(Duration::from_secs(3), false, &mut out);
    assert_eq!(out, "VIA:A RED\nTO:FAR\nVIA:A RED\nWITH:within=2555\nTO:FAR\n");
}

#[test]
fn a_via_that_would_not_fit_is_refused_before_it_is_sent() {
    let route = route("ABCDEFGH", With::default());
    assert_eq!([15, 16].map(|limit| offer(&route).check_size(limit).is_err()), [true, false]);
}

#[test]
fn a_timeout_that_the_node_before_cut_short_is_not_the_links_fault() {
    for (seconds, is_blamed) in [(1, false), (9, true)] {
        let route =
            route("A", With { within: Some(Duration::from_secs(seconds)), ..With::default() });
        let offer = offer(&route);
        assert_eq!(offer.blames_link(&Failure::OfferTimeout(offer.timeout)), is_blamed);
        assert!(offer.blames_link(&Failure::Connect("refused".into())));
    }
}

#[test]
fn only_the_first_node_waits_afresh_for_a_released_peer() {
    let restarts = |via, peer| offer(&route(via, With::default())).restarts_timeout(peer);
    assert!(restarts("", Capabilities::VIA));
    assert!(!restarts("A", Capabilities::VIA) && !restarts("", Capabilities::ALL));
}

#[test]
fn replies_are_taken_as_far_as_they_have_come_and_no_further_than_the_answer() {
    let route = route("", With::default());
    let mut handshake = offer(&route).write_to_neighbour(TEN, false, &mut BytesMut::new());
    let mut input = &b"100\n100\n101 F"[..];
    assert_eq!(handshake.decode(&mut input, 99).unwrap().unwrap(), Step::Alive);
    assert_eq!(input, b"101 F");
    let mut input = &b"101 FAR:0\n200\n"[..];
    assert!(matches!(handshake.decode(&mut input, 99), Some(Ok(Step::Answered(_)))));
    assert_eq!(input, b"200\n");
}

#[test]
fn notices_about_the_old_session_may_come_among_the_replies() {
    for (replies, is_stale) in [
        ("+busy\n100\n100\n301 FAR\n", false),
        ("+stale\n100\n100\n301 FAR\n", true),
        ("100\n100\n+stale\n301 FAR\n", true),
    ] {
        let route = route("", With::default());
        let old = OldSession { peer: Capabilities::ALL, is_stale: false };
        let handshake = offer(&route).write_to_neighbour(TEN, false, &mut BytesMut::new());
        let (mut handshake, mut input) = (handshake.following(Some(old)), replies.as_bytes());
        assert!(handshake.decode(&mut &b"+sta"[..], 99).is_none());
        let last = handshake.decode(&mut input, 99).unwrap().unwrap();
        assert!(matches!(last, Step::Answered(reply) if reply.to_string() == "301 FAR"));
        assert_eq!(handshake.old_session().unwrap().is_stale, is_stale, "{replies}");
    }
}

#[test]
fn a_dead_idle_connection_earns_a_new_one_and_a_slow_or_broken_peer_does_not() {
    for (failure, if_silent, if_alive) in [
        (Failure::Lost("closed".into()), true, true),
        (Failure::OfferTimeout(TEN), true, false),
        (Failure::Protocol("nonsense".into()), false, false),
    ] {
        assert_eq!(Offer::is_retried(&failure, false), if_silent, "{failure}");
        assert_eq!(Offer::is_retried(&failure, true), if_alive, "{failure}");
    }
}
