//! The keys of a mesh: `outbound`, `single_port`, `transit`, `failover` and lists of ports.

use std::time::Duration;

use super::*;
use crate::{
    engine::{Verdict, walk, walk_round},
    protocol::{Capabilities, DownLinks, Name, Port},
    routing::Destination,
};

/// A square, A-B-D-C-A, in five lines. Each node has a loopback address of its own.
const SQUARE: &str = "links = [['A:1', 'B:1'], ['A:2', 'C:1'], ['B:2', 'D:1'], ['C:2', 'D:2']]
nodes.A.address = '127.0.0.1:7100'
nodes.B.address = '127.0.0.2:7100'
nodes.C.address = '127.0.0.3:7100'
nodes.D.address = '127.0.0.4:7100'
";

fn square(more: &str) -> Network {
    Network::parse(&format!("{SQUARE}{more}")).unwrap()
}

fn findings(network: &Network) -> Vec<String> {
    let line = |finding: &check::Finding| format!("{}: {}", finding.severity, finding.message);
    check(network).findings.iter().map(line).collect()
}

fn port(number: u16) -> Port {
    Port::new(number).unwrap()
}

#[test]
fn a_bad_key_gives_the_line_and_the_cause() {
    let route = |port| format!("nodes.A.routes = [{{ to = 'X', port = {port} }}]");
    for (more, cause) in [
        ("nodes.A.outbound = [3]", "port 3 of A cannot be `outbound`: it is not in `links`"),
        ("nodes.A.outbound = [0]", "port 0 of A cannot be `outbound`: it is not in `links`"),
        ("nodes.A.outbound = [3]\nnodes.A.terminals = [3]", "it is not in `links`"),
        ("nodes.A.outbound = [3]\nnodes.A.ports.3.peer = 'p:1'", "it is not in `links`"),
        ("nodes.A.outbound = [1, 1]", "port 1 is listed twice"),
        ("nodes.A.outbound = 1", "expected true, false, or a list of link ports"),
        (
            "nodes.A.outbound = true\nnodes.B.outbound = [1]",
            "A:1 to B:1 is `outbound` at both ends",
        ),
        ("nodes.A.outbound = true\nnodes.A.ports.1.plain = true", "`outbound`: it is `plain`"),
        ("nodes.A.outbound = true\nnodes.B.ports.1.plain = true", "both `plain` and `outbound`"),
        ("nodes.A.outbound = true\nnodes.A.ports.1.listen = 'a:1'", "`outbound`: it has `listen`"),
        ("nodes.A.outbound = true\nnodes.B.ports.1.peer = 'a:1'", "is never dialled"),
        ("nodes.E.outbound = false", "missing key `address` for E"),
        (&route("[]"), "a route needs at least one port"),
        (&route("[1, 2, 1]"), "port 1 is listed twice"),
        (&route("[1, 9]"), "uses port 9, which A does not have"),
        (&route("[1, '2']"), "a port is a number, without quotes"),
        (&route("[1, 32768]"), "ports run from 0 to 32767"),
        (&route("true"), "expected a port, or a list"),
        (
            "nodes.D.ports.2.listen = '127.0.0.4:7101'\nnodes.D.single_port = true",
            "port 2 of D and port 1 of D would both listen on 127.0.0.4:7101",
        ),
        ("nodes.A.single_port = 7101", "expected a boolean"),
        ("nodes.A.transit = 'no'", "expected a boolean"),
        ("failover = 0", "expected a boolean"),
        ("limits.heartbeat = '9ms'", "`heartbeat` must be from 10ms to 1h"),
        ("limits.heartbeat = '61m'", "`heartbeat` must be from 10ms to 1h"),
        ("limits.link_timeout = 30", "expected a time"),
    ] {
        let error = Network::parse(&format!("{SQUARE}{more}")).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(error.line(), Some(6), "{error}");
    }
    for (text, milliseconds) in [("10ms", 10), ("1h", 3_600_000)] {
        let limits = square(&format!("limits.heartbeat = '{text}'")).limits;
        assert_eq!(limits.heartbeat, Duration::from_millis(milliseconds));
    }
}

#[test]
fn an_outbound_node_that_has_lost_its_links_needs_no_address() {
    for outbound in ["true", "[1, 2]"] {
        assert_eq!(
            findings(&square(&format!("nodes.E.outbound = {outbound}"))),
            ["warning: partition: no path of links leads from E to A, B, C, D"]
        );
    }
}

#[test]
fn only_a_node_whose_links_are_all_outbound_may_lack_an_address() {
    let file = |outbound| {
        let file = SQUARE.replace("nodes.A.address = '127.0.0.1:7100'", outbound);
        Network::parse(
            &file.replace("nodes.D.address = '127.0.0.4:7100'", "nodes.D.outbound = true"),
        )
    };
    let network = file("nodes.A.outbound = true").unwrap();
    for device in [0, 3].map(|node| &network.nodes[node]) {
        let listeners: Vec<_> = device.listeners().map(|(_, at)| at.to_string()).collect();
        assert_eq!(listeners, ["127.0.0.1:7100"]);
    }
    let dials = |node: usize| network.nodes[node].peer(port(1)).unwrap().dials;
    assert_eq!([dials(0), dials(1)], [Dials::ThisEnd, Dials::FarEnd]);
    for outbound in ["nodes.A.outbound = [1]", "nodes.A.outbound = false"] {
        let error = file(outbound).unwrap_err().to_string();
        assert!(error.contains("missing key `address` for A"), "{error}");
    }
}

#[test]
fn single_port_gives_all_links_one_listener_which_no_terminal_may_have() {
    let network = square("nodes.D.single_port = true\nnodes.D.terminals = [3]");
    let listeners: Vec<_> = network.nodes[3].listeners().map(|(_, at)| at.port).collect();
    assert_eq!(listeners, [7100, 7101, 7103]);
    let peer = network.nodes[2].peer(port(2)).unwrap();
    assert_eq!((peer.address.to_string().as_str(), peer.shares_port), ("127.0.0.4:7101", true));

    let file = SQUARE.replace("D:1", "D:3") + "nodes.D.single_port = true\nnodes.D.terminals = [1]";
    let error = Network::parse(&file).unwrap_err().to_string();
    assert!(error.contains("port 2 of D and port 1 of D would both listen"), "{error}");
}

#[test]
fn automatic_routes_go_to_and_from_a_node_without_transit_but_not_through_it() {
    let network = square("nodes.B.transit = false");
    let path = |start, to| walk(&network, start, Destination::parse(to)).to_string();
    assert_eq!(path(0, "D"), "100 A:2 C:2 D:0");
    assert_eq!(path(0, "B"), "100 A:1 B:0");
    assert_eq!(path(1, "C"), "100 B:1 A:2 C:0");
}

#[test]
fn without_failover_only_a_written_list_goes_round() {
    let path = |more| {
        let down = |node, tried| ((node, tried) == (0, port(1))).then(|| "cut".into());
        walk_round(&square(more), 0, "D", down).to_string()
    };
    assert_eq!(path(""), "100 A:2 C:2 D:0");
    assert_eq!(path("failover = false"), "400 A:1 -- cut");
    let listed = "failover = false\nnodes.A.routes = [{ to = 'D', port = [1, 2] }]";
    assert_eq!(path(listed), "100 A:2 C:2 D:0");
}

/// The findings but for the note.
fn faults(more: &str) -> Vec<String> {
    findings(&square(more)).into_iter().filter(|line| !line.starts_with("note")).collect()
}

#[test]
fn a_written_route_through_a_node_without_transit_is_a_dead_end() {
    let more = "nodes.B.transit = false\nnodes.A.routes = [{ to = 'D', port = 1 }]";
    let due = "error: dead end: A sends D out of port 1, and it is unable to route at B, which has transit = false";
    assert_eq!(faults(more), [due]);
    let verdict = Verdict(&walk(&square(more), 0, Destination::parse("D"))).to_string();
    assert_eq!(verdict, "unable to route at B: it has transit = false");

    let to_its_terminal = "nodes.B.transit = false\nnodes.B.terminals = [9]\n\
        nodes.B.routes = [{ to = 'T', port = 9 }]\nnodes.A.routes = [{ to = 'T', port = 1 }]";
    assert_eq!(faults(to_its_terminal), [""; 0]);
}

#[test]
fn check_follows_each_fallback_port() {
    let dead_end =
        |to| format!("dead end: A falls back on port 2 for {to}, and no path leads on from C");
    let to_b = "nodes.A.routes = [{ to = 'B', port = [1, 2] }]\n";
    // C's own route to B is back through A, so only a detour gets there.
    assert_eq!(faults(to_b), [""; 0]);
    for obstacle in [
        "failover = false",
        "nodes.C.transit = false",
        "nodes.D.transit = false",
        "nodes.C.routes = [{ to = 'B', port = 1 }]",
        "limits.hops = 2",
    ] {
        assert_eq!(faults(&format!("{to_b}{obstacle}")), [format!("error: {}", dead_end("B"))]);
    }
    let partly = "nodes.A.routes = [{ to = 'C=*', port = [1, 2] }]\n\
        nodes.B.routes = [{ to = 'C=*', port = 0 }]\nnodes.C.routes = [{ to = 'C=NO', port = 0 }]";
    let rest = "other destinations do arrive that way";
    assert_eq!(faults(partly), [format!("warning: {}; {rest}", dead_end("C=*;A=*;P=*;O=*"))]);
}

#[test]
fn check_tells_partitions_and_single_points_of_failure() {
    assert_eq!(findings(&square("")), [""; 0]);
    assert_eq!(
        findings(&square("nodes.E.address = '127.0.0.5:7100'")),
        ["warning: partition: no path of links leads from E to A, B, C, D"]
    );
    assert_eq!(
        findings(&square("nodes.A.transit = false")),
        ["note: single points of failure: losing any one would split the network\n    \
          1 node: D\n    2 links: B:2 - D:1, C:2 - D:2"]
    );
    assert_eq!(
        faults("nodes.A.transit = false\nnodes.D.transit = false"),
        [
            "warning: partition: no path of links leads from C to B without passing a node with transit = false"
        ]
    );
}

#[test]
fn an_outbound_link_beyond_loopback_needs_tls_whatever_is_allowed() {
    let warns = |more: &str| {
        let network = square(&format!("nodes.A.outbound = true\nnodes.B.allow = []\n{more}"));
        let at_start = |node: usize| {
            network.listener_warnings(&network.nodes[node], |_| Vec::new()).collect::<Vec<_>>()
        };
        [findings(&network), at_start(0), at_start(1)].map(|warnings| warnings.join("\n"))
    };
    for open in ["nodes.B.bind = '10.0.0.2'", "nodes.A.ports.1.peer = 'nat.example:9'"] {
        let [checked, caller, callee] = warns(open);
        assert!(caller.starts_with("A has outbound links to B:1 beyond loopback without [tls]"));
        assert!(callee.starts_with("B has outbound links from A:1 beyond loopback without [tls]"));
        assert_eq!(checked, format!("warning: {callee}"));
        assert_eq!(warns(&format!("{open}\ntls.dir = 'c'")), ["", "", ""]);
    }
    assert_eq!(warns(""), ["", "", ""]);
}

#[test]
fn only_a_peer_that_knows_with_has_room_in_a_reply_for_the_links_that_are_down() {
    let (limits, hop) = (Limits::default(), format!("{}:32767", "n".repeat(Name::LONGEST)));
    let [path, down] = [limits.hops + 1, DownLinks::MOST].map(|count| vec![hop.as_str(); count]);
    let reply = format!("400 {} down={} -- {}\n", path.join(" "), down.join(","), "x".repeat(200));
    let decode = |peer: Capabilities| peer.decode(&mut reply.as_bytes(), limits.reply_line());
    assert!(decode(Capabilities::ALL).unwrap().unwrap().down.is_full());
    assert!(decode(Capabilities::VIA).is_err());
}
