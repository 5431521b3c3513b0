use std::time::{Duration, Instant};

use crate::{
    Network,
    engine::{Course, Suspects, Topology, from_outside},
    protocol::{Capabilities, Code, FailureKind, Name, Port, Reply},
};

/// A reaches C through any of three relays, and the first two are linked.
fn network() -> Network {
    let links = (1..=3).map(|n| format!("['A:{n}', 'R{n}:1'], ['R{n}:2', 'C:{n}'],"));
    let node = |(name, n)| format!("nodes.{name}.address = 'host:{n}00'\n");
    let nodes = ["A", "R1", "R2", "R3", "C"].into_iter().zip(1..).map(node);
    let file = format!(
        "links = [['R1:3', 'R2:3'], {}]\n{}",
        links.collect::<String>(),
        nodes.collect::<String>()
    );
    Network::parse(&file).unwrap()
}

fn reply(line: &str) -> Reply {
    Capabilities::ALL.decode(&mut format!("{line}\n").as_bytes(), 1000).unwrap().unwrap()
}

fn last() -> Name {
    Name::parse(b"C").unwrap()
}

fn course(network: &Network, port: u16, claimed: &str) -> Course {
    let place = network.router(network.position("A").unwrap()).place;
    Course::new(place, Port::new(port).unwrap(), reply(&format!("100 {claimed}")).path(), &last())
}

#[test]
fn a_relays_path_is_believed_only_as_far_as_the_file_allows_it() {
    let network = network();
    for (claimed, believed) in [
        ("R1:2 C:0", "101 R1:2 C:0"),
        ("R2:2 C:0", "101 C:0"),
        ("R1:7 C:0", "101 C:0"),
        ("R1:2 C:2 R2:2 C:0", "101 R1:2 C:0"),
        ("R1:1 A:2 R2:2 C:0", "101 R1:1 C:0"),
    ] {
        assert_eq!(course(&network, 1, claimed).lengthen(reply("101 C:0")).to_string(), believed);
    }
}

#[test]
fn relays_that_fail_take_turns_and_are_forgiven_in_time() {
    let (network, now) = (network(), Instant::now());
    let router = network.router(network.position("A").unwrap());
    let (mut suspects, until) = (Suspects::default(), now + Duration::from_secs(1));
    let ports = [(); 5].map(|()| {
        let port = suspects.route(&router, &last(), now).unwrap().port.number();
        suspects.add(
            router.place,
            &course(&network, port, &format!("R{port}:2 C:0")),
            &last(),
            until,
        );
        port
    });
    assert_eq!(ports, [1, 2, 3, 1, 2]);
    assert_eq!(suspects.route(&router, &last(), until).unwrap().port.number(), 1);
}

#[test]
fn a_relay_that_blames_another_is_avoided_from_every_side() {
    let (network, now) = (network(), Instant::now());
    let router = network.router(network.position("A").unwrap());
    let (mut suspects, until) = (Suspects::default(), now + Duration::from_secs(1));
    suspects.add(router.place, &course(&network, 1, "R1:3 R2:2 C:0"), &last(), until);
    suspects.add(router.place, &course(&network, 3, "R3:2 C:0"), &last(), until);
    let route = suspects.route(&router, &last(), now).unwrap();
    let down = route.with.down.to_string();
    assert!(route.port.number() == 2 && down.contains("R2:3") && !down.contains("R2:2"), "{down}");
}

#[test]
fn whatever_is_said_outside_the_seal_is_a_passing_outage() {
    for code in Code::ALL.into_iter().filter(|code| !code.is_accepted()) {
        let refusal = from_outside(reply(&format!("{code} R1:2 C:0 failure=final")), &last());
        assert_eq!(
            (refusal.code, refusal.failure_kind()),
            (Code::Unreachable, FailureKind::Temporary)
        );
    }
}
