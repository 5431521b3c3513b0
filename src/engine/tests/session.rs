use std::time::Duration;

use super::{port_1, red, reply};
use crate::{
    engine::{AfterReload, Decision, Session, Topology, hop_timeout},
    protocol::{Capabilities, Codec, Command, Frame},
};

/// Plays `steps` at port 1 of RED. Each is a line, the next hop's answer, and the reply that is due.
fn play(capabilities: Capabilities, steps: &[(&str, &str, &str)]) {
    let network = red();
    let router = network.router(0);
    let mut session = Session::new(port_1(capabilities));
    for (line, answer, due) in steps {
        let (wire, answer) = (format!("{line}\n"), || reply(answer));
        let Some(Frame::Command(command)) = Codec::new(20).next(&mut wire.as_bytes()) else {
            panic!("{line}")
        };
        let reply = match session.command(&router, command) {
            Decision::Reply(reply) | Decision::DropBody(reply) | Decision::End(_, reply) => reply,
            Decision::Open(route) => session.opened(router.name, route, answer()).1,
            Decision::Carry(port) => session.carried(router.name, port, answer()),
        };
        assert_eq!(reply.to_string(), *due, "{line}");
    }
}

#[test]
fn a_3xx_keeps_the_session_and_a_4xx_ends_it() {
    let steps = [
        ("DATA", "", "302"),
        ("TO:RED", "101", "101"),
        ("TO:NOBODY", "", "301"),
        ("TO:BACK", "", "303"),
        ("TO:ON", "301 X", "301"),
        ("DATA", "101", "101"),
        ("TO:ON", "400 X:1 -- down", "400"),
        ("QUIT", "", "302"),
        ("TO:ON", "101", "100"),
        ("DATA", "402", "402"),
        ("QUIT", "", "200"),
    ];
    play(Capabilities::ALL, &steps);
}

#[test]
fn via_finds_loops_and_turns_on_paths() {
    let steps = [
        ("VIA:A RED", "", "100"),
        ("TO:ON", "", "304 RED"),
        ("TO:ON", "100 X:2 Y:0", "100 RED:2 X:2 Y:0"),
        ("DATA", "101", "100"),
        ("DATA", "402 X:0 -- full", "402 RED:2 X:0 -- full"),
        ("VIA:A", "", "100"),
        ("TO:BACK", "", "304 RED:1 A"),
        ("VIA:A B C", "", "100"),
        ("TO:RED", "", "304 RED -- over the limit of 2 hops"),
        ("VIA:A  B", "", "300"),
    ];
    play(Capabilities::ALL, &steps);
}

#[test]
fn an_unread_to_or_via_cannot_send_a_body_astray() {
    let steps = [
        ("TO:RED", "101", "101"),
        ("TO:ANAMETHATISOVERTHELIMIT", "", "403"),
        ("DATA", "", "302"),
        ("VIA:A B C D E F G H I J RED", "", "403"),
        ("TO:ON", "", "403"),
    ];
    play(Capabilities::ALL, &steps);
}

#[test]
fn a_with_that_is_refused_or_too_long_fails_the_next_to_alone() {
    let steps = [
        ("TO:RED", "101", "101"),
        ("WITH:magic", "", "404 -- RED does not know the word `magic`"),
        ("TO:RED", "", "404 -- RED does not know the word `magic`"),
        ("DATA", "", "302"),
        ("WITH:a line over the limit", "", "403"),
        ("TO:RED", "", "403"),
        ("WITH:within=1", "", "100"),
        ("TO:RED", "101", "101"),
    ];
    play(Capabilities::ALL, &steps);
}

#[test]
fn a_plain_port_does_not_know_via() {
    play(
        Capabilities::PLAIN,
        &[("VIA:RED", "", "300"), ("WITH:", "", "300"), ("TO:ON", "100", "100")],
    );
}

#[test]
fn each_hop_waits_less_than_the_one_before() {
    let waits: Vec<_> = (0..100).map(|hops| hop_timeout(Duration::from_secs(10), hops)).collect();
    assert_eq!(waits[0], Duration::from_secs(10));
    assert!(waits.windows(2).all(|pair| pair[1] < pair[0] && pair[1] > Duration::from_secs(5)));
}

#[test]
fn a_reload_keeps_only_a_session_without_ids_whose_port_and_caller_stand() {
    let network = red();
    let router = network.router(0);
    let after = |with: &str, keeps_caller, keeps_outlet| {
        let mut session = Session::new(port_1(Capabilities::ALL));
        session.command(&router, Command::With(with.as_bytes()));
        let Decision::Open(route) = session.command(&router, Command::To(b"ON")) else { panic!() };
        session.opened(router.name, route, reply("100"));
        session.after_reload(&router, keeps_caller, |_| keeps_outlet)
    };
    assert_eq!(after("", true, true), AfterReload::GoesOn);
    assert_eq!(after("", true, false), AfterReload::Reopens);
    assert_eq!(after("once", true, true), AfterReload::Reopens);
    let refusal = reply("400 -- a reload has closed this port to the sender");
    assert_eq!(after("", false, true), AfterReload::Closes(refusal));
}
