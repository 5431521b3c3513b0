use std::time::Duration;

use super::*;
use crate::{
    Network,
    protocol::{Codec, Frame, Port, Reply},
};

/// Plays `steps` at port 1 of RED. Each is a line, the next hop's answer, and the reply that is due.
fn play(dialect: Dialect, steps: &[(&str, &str, &str)]) {
    let file = r#"
        limits.hops = 2
        [nodes.RED]
        address = "127.0.0.1:7100"
        terminals = [1, 2]
        routes = [{ to = "BACK", port = 1 }, { to = "ON", port = 2 }]
    "#;
    let network = Network::parse(file).unwrap();
    let router = network.router(0);
    let mut session = Session::new(Port::new(1).unwrap(), dialect);
    for (line, answer, due) in steps {
        let (wire, answer) = (format!("{line}\n"), format!("{answer}\n"));
        let answer = || Reply::decode(&mut answer.as_bytes(), 99).unwrap().unwrap();
        let Some(Frame::Command(command)) = Codec::new(20).next(&mut wire.as_bytes()) else {
            panic!("{line}")
        };
        let reply = match session.command(&router, command) {
            Action::Reply(reply) | Action::DropBody(reply) | Action::End(_, reply) => reply,
            Action::Open(route) => session.opened(router.name, route, answer()).1,
            Action::Carry(port) => session.carried(router.name, port, answer()),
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
    play(Dialect::WithVia, &steps);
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
    play(Dialect::WithVia, &steps);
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
    play(Dialect::WithVia, &steps);
}

#[test]
fn a_plain_port_does_not_know_via() {
    play(Dialect::Plain, &[("VIA:RED", "", "300"), ("TO:ON", "100", "100")]);
}

#[test]
fn each_hop_waits_less_than_the_one_before() {
    let waits: Vec<_> = (0..100).map(|hops| hop_timeout(Duration::from_secs(10), hops)).collect();
    assert_eq!(waits[0], Duration::from_secs(10));
    assert!(waits.windows(2).all(|pair| pair[1] < pair[0] && pair[1] > Duration::from_secs(5)));
}
