//! Routing round failures, heartbeats, and nodes that only dial out.

use std::{thread, time::Duration};

use rustix::process::Signal;

use crate::{
    released::{FIRST_RELEASE, up_with},
    support::{Lab, Process, chain, eventually},
};

/// A reaches Z by the relay R, or else by S.
fn diamond(more: &str) -> Lab {
    Lab::with(&format!(
        "links = [['A:1', 'R:1'], ['A:2', 'S:1'], ['R:2', 'Z:1'], ['S:2', 'Z:2']]\n\
         nodes.A.address = '@0'\nnodes.R.address = '@10'\nnodes.S.address = '@20'\n\
         nodes.Z.address = '@30'\nnodes.Z.app.inbox = 'in'\n{more}"
    ))
}

/// All of a [`diamond`] but R, with the admin address.
fn up_without_relay(lab: &Lab) -> Process {
    lab.start("exec outernet up net.toml --node A --node S --node Z --admin @80")
}

#[track_caller]
fn link_becomes(lab: &Lab, node: &str, port: u16, value: usize) {
    let series = format!("link_up{{node=\"{node}\",port=\"{port}\"}}");
    eventually(&format!("{series} is {value}"), || lab.metric(&series) == value);
}

#[track_caller]
fn path_is(lab: &Lab, from: u16, to: &str, reply: &str) {
    lab.connect(from).ask(format!("VIA:\nTO:{to}\n"), &["100", reply]);
}

#[test]
fn new_and_open_sessions_go_round_a_dead_relay_and_new_ones_come_back() {
    let lab = diamond("");
    let (relay, rest) = (lab.up_node("R"), up_without_relay(&lab));
    let mut open = lab.session(0, "Z");
    open.ask("DATA\none.\n", &["100"]);
    link_becomes(&lab, "A", 1, 1);
    drop(relay);
    path_is(&lab, 0, "Z", "100 A:2 S:2 Z:0");
    link_becomes(&lab, "A", 1, 0);
    rest.log.wait_for("the link to R is down: connection ");
    open.ask("DATA\ntwo.\n", &["100"]);
    assert_eq!(lab.inbox("in"), ["one", "two"]);

    let _relay = lab.up_node("R");
    path_is(&lab, 0, "Z", "100 A:1 R:2 Z:0");
    link_becomes(&lab, "A", 1, 1);
    rest.log.wait_for("the link to R is up");
}

#[test]
fn a_silent_relay_is_left_by_a_waiting_to_and_by_an_open_sessions_next_body() {
    let lab =
        diamond("limits = { heartbeat = '300ms', answer_timeout = '1h', connect_timeout = '1h' }");
    let (relay, rest) = (lab.up_node("R"), up_without_relay(&lab));
    link_becomes(&lab, "A", 1, 1);
    let mut open = lab.session(0, "Z");
    relay.signal(Signal::STOP);
    path_is(&lab, 0, "Z", "100 A:2 S:2 Z:0");
    rest.log.wait_for("the link to R is down: no heartbeat for 900.0ms");
    open.ask("DATA\nround.\n", &["100"]);
    relay.signal(Signal::CONT);
    link_becomes(&lab, "A", 1, 1);
}

#[test]
fn a_failure_beyond_the_next_hop_is_handed_back_and_moves_an_open_session() {
    let lab = diamond("nodes.R.ports.2.peer = '@60'\nlimits.heartbeat = '300ms'");
    let (line, _nodes) =
        (lab.forwarder(60, 31), lab.start("exec outernet up net.toml --admin @80"));
    link_becomes(&lab, "R", 2, 1);
    let mut open = lab.session(0, "Z");
    line.freeze_open_connections();
    drop(line);
    link_becomes(&lab, "R", 2, 0);
    // R cannot go back through A, which has passed the session on already.
    path_is(&lab, 0, "Z", "100 A:2 S:2 Z:0");
    open.ask("DATA\nround.\n", &["100"]);
}

#[test]
fn the_last_refusal_names_the_failure_on_the_preferred_path() {
    let lab = diamond("");
    let _nodes = lab.start("exec outernet up net.toml --node A --node R --node S");
    path_is(&lab, 0, "Z", "400 A:1 R:2 -- connection refused (next hop Z)");
    // A client's own list counts for nothing, and it is shown none.
    let mut client = lab.connect(0);
    client
        .ask("VIA:\nWITH:down=A:1\nTO:Z\n", &["100", "100", "400 A:1 R:2 -- connection refused*"]);
}

#[test]
fn a_to_with_no_path_left_ends_the_old_session() {
    let lab = diamond("");
    let _nodes = lab.start("exec outernet up net.toml --node R --node Z");
    let mut neighbour = lab.connect(11);
    neighbour.ask("VIA:A\nWITH:within=5000\nTO:Z\n", &["100", "100", "100 R:2 Z:0"]);
    let to = "VIA:A\nWITH:within=5000 down=R:2\nTO:Z\nDATA\nastray.\n";
    neighbour.ask(to, &["100", "100", "400 R -- every path*", "302*"]);
}

#[test]
fn only_the_paths_that_the_file_allows_are_taken() {
    let refused = "400 A:1 -- connection refused (next hop R)";
    for (more, reply) in [
        ("failover = false", refused),
        ("nodes.S.transit = false", refused),
        ("nodes.A.routes = [{ to = 'Z', port = 1 }]", refused),
        ("nodes.A.routes = [{ to = 'Z', port = [1, 2] }]\nfailover = false", "100 A:2 S:2 Z:0"),
        (
            "nodes.A.routes = [{ to = 'Z', port = 2 }]\nnodes.S.transit = false",
            "301 A:2 S -- it has transit = false",
        ),
        ("nodes.A.ports.2.plain = true\nnodes.S.ports.1.plain = true", refused),
    ] {
        let lab = diamond(more);
        let _nodes = up_without_relay(&lab);
        path_is(&lab, 0, "Z", reply);
    }
}

#[test]
fn a_refusal_from_the_end_is_final() {
    let lab = diamond("nodes.Z.terminals = [3]\nnodes.Z.routes = [{ to = 'DESK', port = 3 }]");
    let _nodes = lab.start("exec outernet up net.toml --admin @80");
    path_is(&lab, 0, "DESK", "400 A:1 R:2 Z:3 -- nobody is connected to this terminal");
    assert_eq!(lab.metric(r#"commands_total{command="TO",node="S",port="1"}"#), 0);
}

#[test]
fn heartbeats_count_in_no_released_metric_and_take_no_permit() {
    let lab = Lab::chain(2, "limits = { connections = 1, heartbeat = '200ms' }");
    let _near = lab.start("exec outernet up net.toml --node A --admin @80");
    let mut only = lab.session(0, "A");
    let _far = lab.up_node("B");
    link_becomes(&lab, "A", 2, 1);
    only.ask("TO:B\nDATA\nhi.\n", &["100 A:2 B:0", "100"]);
    // Both nodes are full now, and their link must stay up.
    assert_eq!(lab.connect(11).rest(), "403\n");
    link_becomes(&lab, "A", 2, 1);
    let on_link = |name: &str| lab.metric(&format!("{name}node=\"A\",port=\"2\"}}"));
    assert_eq!(on_link("received_bytes_total{"), "100\n100\n101 B:0\n101\n".len());
    assert_eq!(on_link("commands_total{command=\"other\",") + on_link("dial_failures_total{"), 0);
}

#[test]
fn a_body_on_a_connection_that_has_gone_dead_fails_while_a_slow_one_does_not() {
    let lab = Lab::chain(
        2,
        "nodes.A.ports.2.peer = '@60'\nnodes.B.app.exec = ['sh', '-c', 'sleep $(cat)']\n\
         limits = { link_timeout = '2s', heartbeat = '1h' }",
    );
    let (line, _nodes) = (lab.forwarder(60, 11), lab.up());
    let mut client = lab.session(0, "B");
    client.ask("DATA\n5.\n", &["100"]);
    line.freeze_open_connections();
    client.ask("DATA\n0.\n", &["401 A:2 -- nothing came from the peer for the link_timeout*"]);
    client.ask("DATA\n0.\n", &["100"]);
}

/// D dials out to the hub H, as E does too. H's links share `@11`.
fn hub(more: &str) -> Lab {
    let lab = Lab::with(&format!(
        "links = [['D:1', 'H:5'], ['E:1', 'H:7']]\n\
         nodes.D = {{ address = '@0', outbound = true, app.inbox = 'in' }}\n\
         nodes.E = {{ address = '@20', outbound = [1], app = 'discard' }}\n\
         nodes.H = {{ address = '@10', single_port = true, app = 'discard' }}\n{more}"
    ));
    if more.contains("tls") {
        lab.run("outernet certs net.toml").exits(0);
    }
    lab
}

const TRANSPORTS: [&str; 2] = ["", "tls.dir = 'certs'"];

#[test]
fn sessions_run_both_ways_over_outbound_links_on_a_single_port() {
    for transport in TRANSPORTS {
        let lab = hub(transport);
        let _nodes = ["H", "D", "E"].map(|name| lab.up_node(name));
        for unused in [1, 15, 17, 21] {
            assert!(std::net::TcpStream::connect(lab.address(unused)).is_err(), "{unused} listens");
        }
        path_is(&lab, 0, "E", "100 D:1 H:7 E:0");
        lab.run(
            "head -c 5000000 /dev/urandom > big; outernet send --via @20 D big && cmp big in/*",
        )
        .exits(0);
        // Far more sessions at once than there are spares.
        let mut clients: Vec<_> = (0..300).map(|_| lab.connect(10)).collect();
        clients.iter_mut().for_each(|client| client.say("TO:E\nDATA\nhi.\n"));
        clients.iter_mut().for_each(|client| client.hear(&["100", "100"]));
    }
}

#[test]
fn either_end_of_an_outbound_link_may_restart() {
    for transport in TRANSPORTS {
        let lab = hub(transport);
        let up_hub = || lab.start("exec outernet up net.toml --node H --admin @80");
        let (device, hub) = (lab.up_node("D"), up_hub());
        link_becomes(&lab, "H", 5, 1);
        let mut open = lab.session(10, "D");
        device.stop().exits(0);
        hub.log.wait_for("the link to D is down");
        path_is(&lab, 10, "D", "400 H:5 -- *");
        let _device = lab.up_node("D");
        link_becomes(&lab, "H", 5, 1);
        open.ask("DATA\nback.\n", &["100"]);
        drop(hub);
        let _hub = up_hub();
        link_becomes(&lab, "H", 5, 1);
        path_is(&lab, 10, "D", "100 H:5 D:0");
    }
}

#[test]
fn a_device_that_has_dialled_in_stays_up_until_its_first_slow_heartbeat() {
    let lab = hub("limits = { heartbeat = '1h', connect_timeout = '2s' }");
    let (hub, _device) = (lab.up_node("H"), lab.up_node("D"));
    eventually("D has dialled in", || lab.run("outernet trace --via @10 D").status == Some(0));
    // The hub then looks for its devices more than `connect_timeout` after it has heard D.
    hub.signal(Signal::STOP);
    thread::sleep(Duration::from_millis(2100));
    hub.signal(Signal::CONT);
    hub.log.wait_for("the link to E is down: the peer has not dialled in");
    path_is(&lab, 10, "D", "100 H:5 D:0");
}

#[test]
fn a_device_that_does_not_dial_in_after_a_reload_is_down_whatever_else_it_sends() {
    let file = |heartbeat: &str| {
        let limits = format!("limits = {{ heartbeat = '{heartbeat}', connect_timeout = '2s' }}");
        chain(2, &format!("nodes.B.outbound = true\n{limits}"))
    };
    let lab = Lab::with(&file("1h"));
    let hub = lab.start("exec outernet up net.toml --node A --admin @80");
    let mut control = lab.connect(2);
    control.ask("LINK:B:1 control 3600000\n", &["BEAT"]);
    let mut session = lab.session(2, "A");
    link_becomes(&lab, "A", 2, 1);
    lab.set_network(&file("30m"));
    hub.reload(1);
    eventually("the link is down", || {
        session.ask("TO:A\n", &["101 A:0"]);
        lab.metric(r#"link_up{node="A",port="2"}"#) == 0
    });
}

#[test]
fn a_reload_of_a_device_is_no_outage_at_its_hub() {
    let file = |heartbeat| {
        chain(2, &format!("nodes.B.outbound = true\nlimits.heartbeat = '{heartbeat}m'"))
    };
    let lab = Lab::with(&file(10));
    let (hub, device) = (lab.up_node("A"), lab.up_node("B"));
    for round in 1..=5 {
        path_is(&lab, 0, "B", "100 A:2 B:0");
        lab.set_network(&file(10 + round));
        device.reload(round);
    }
    path_is(&lab, 0, "B", "100 A:2 B:0");
    let log = hub.stop().log;
    assert!(!log.contains("is down"), "{log}");
}

#[test]
fn a_reload_leaves_open_a_control_connection_that_has_yet_to_be_answered() {
    let file = |heartbeat| {
        let limits = format!("limits = {{ heartbeat = '{heartbeat}m', connect_timeout = '1m' }}");
        chain(2, &format!("nodes.B.outbound = true\n{limits}"))
    };
    let lab = Lab::with(&file(10));
    let (hub, device) = (lab.mock(2), lab.up_node("B"));
    let mut old = hub.accept();
    old.hear(&["LINK:B:1 control 600000*"]);
    lab.set_network(&file(11));
    device.reload(1);
    let mut new = hub.accept();
    new.hear(&["LINK:B:1 control 660000*"]);
    new.say("BEAT\nSPARE 1\n");
    hub.accept().hear(&["LINK:B:1 spare"]);

    old.stream().set_nonblocking(true).unwrap();
    assert_eq!(old.stream().peek(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

#[test]
fn a_to_that_meets_a_dead_spare_takes_another() {
    let lab = Lab::chain(2, "nodes.B.outbound = true\nlimits.connect_timeout = '1s'");
    let _hub = lab.up_node("A");
    let greeting = |purpose: &str| {
        let mut connection = lab.connect(2);
        connection.say(format!("LINK:B:1 {purpose}\n"));
        connection
    };
    let mut control = greeting("control 3600000");
    control.hear(&["BEAT", "SPARE 2"]);
    let mut dead = greeting("spare");
    let mut client = lab.connect(0);
    client.say("TO:B\n");
    dead.hear(&["VIA:A", "WITH:within=*", "TO:B"]);
    assert_eq!(dead.rest(), "");
    let mut fresh = greeting("spare");
    fresh.hear(&["VIA:A", "WITH:within=*", "TO:B"]);
    fresh.say("100\n100\n101 B:0\n");
    client.hear(&["100"]);

    let mut newer = greeting("control 3600000");
    newer.hear(&["BEAT"]);
    assert!(control.rest().lines().all(|line| line.starts_with("SPARE")));
}

#[test]
fn a_refused_spare_is_closed_and_its_refusal_is_not_answered() {
    let lab = Lab::chain(2, "nodes.B.outbound = true\nlimits.heartbeat = '1h'");
    let (hub, device) = (lab.mock(2), lab.up_node("B"));
    let mut control = hub.accept();
    control.hear(&["LINK:B:1 control 3600000"]);
    control.say("BEAT\nSPARE 1\n");
    let mut spare = hub.accept();
    spare.ask("300\n", &["LINK:B:1 spare"]);
    assert_eq!(spare.rest(), "");
    device.log.wait_for("has refused a spare");
}

#[test]
fn bad_callers_are_told_why_and_harm_no_other_link() {
    let lab = hub("");
    let nodes = lab.start("exec outernet up net.toml --node H --node D");
    for (lines, reply) in [
        ("TO:H\nDATA\n", "400 -- H has `single_port`, and PORT:n was due*"),
        ("PORT:6\n", "400 -- H has no link 6 on its shared port"),
        ("PORT:0\n", "400 -- H has no link 0 on its shared port"),
        ("PORT:5\nLINK:E:1 control 1000\n", "400 -- H:5 is not linked to E:1"),
        ("PORT:7\nLINK:E:1 \x1b[2J\n", "400 -- garbled line*"),
        (&format!("PORT:7\nLINK:{}", "x".repeat(999)), "400 -- garbled line*"),
    ] {
        let mut caller = lab.connect(11);
        caller.ask(lines, &[reply]);
        assert_eq!(caller.rest(), "");
    }
    lab.connect(11).ask("PORT:7\nTO:H\nLINK:E:1 spare\n", &["101", "300"]);
    path_is(&lab, 10, "D", "100 H:5 D:0");
    assert!(!nodes.log.wait_for("is not linked to").contains('\x1b'));
}

/// A 300 would tell the neighbour that this node keeps no heartbeat, and it would stop watching.
#[test]
fn a_greeting_that_a_shutdown_overtakes_is_refused_as_a_greeting() {
    let lab = hub("limits.connect_timeout = '1h'");
    let node = lab.up_node("H");
    let [mut late, mut silent, mut control] = [(); 3].map(|()| lab.connect(11));
    silent.say("PORT:5\n");
    control.ask("PORT:7\nLINK:E:1 control 3600000\n", &["BEAT"]);
    node.signal(Signal::TERM);
    assert!(control.rest().ends_with("BYE\n"));
    assert_eq!(silent.rest(), "");
    late.say("PORT:5\nLINK:D:1 control 1000\n");
    assert_eq!(late.rest(), "400 -- H is reloading or shutting down\n");
}

#[test]
fn a_first_line_that_a_reload_overtakes_is_still_told_apart() {
    let file = |more| chain(2, &format!("limits.connect_timeout = '1h'\n{more}"));
    let lab = Lab::with(&file(""));
    let node = lab.up_node("A");
    let [mut neighbour, mut client, mut barred] = [(); 3].map(|()| lab.connect(2));
    // Its answer shows that the three before it have been accepted.
    lab.session(2, "A");
    lab.set_network(&file("limits.heartbeat = '1h'"));
    node.reload(1);
    neighbour.say("LINK:B:1 control 1000\n");
    assert_eq!(neighbour.rest(), "");
    client.ask("TO:A\n", &["101"]);

    lab.set_network(&file("nodes.A.allow = ['192.0.2.1']"));
    node.reload(2);
    assert_eq!(barred.rest(), "");
}

#[test]
fn a_garbled_control_line_is_logged_and_ignored() {
    let lab = Lab::chain(2, "");
    let node = lab.up_node("A");
    let mut control = lab.connect(2);
    control.ask("LINK:B:1 control 10000\nSPARE 99999\nWHAT\n", &["BEAT"]);
    node.log.wait_for("ignored a garbled line \"WHAT\"");
    lab.connect(2).ask("LINK:B:1 spare\n", &["400 -- B:1 is not `outbound` in the file of A"]);
    thread::spawn(move || node.stop().exits(0));
    assert!(control.rest().ends_with("BYE\n"));
}

#[test]
fn a_caller_with_a_valid_certificate_cannot_take_anothers_link() {
    let lab = hub("tls.dir = 'certs'");
    let nodes = lab.start("exec outernet up net.toml --node H --node D");
    let swapped =
        lab.read("net.toml").replace("H:5", "H:x").replace("H:7", "H:5").replace("H:x", "H:7");
    lab.write("swapped.toml", swapped);
    let _impostor = lab.start("exec outernet up swapped.toml --node E");
    nodes.log.wait_for("(the link that it asked for is for D)");
    path_is(&lab, 10, "D", "100 H:5 D:0");
}

#[test]
fn a_reload_can_turn_a_link_round_and_shut_a_device_out() {
    let lab = Lab::chain(2, "");
    let nodes = lab.start("exec outernet up net.toml --admin @80");
    let mut open = lab.session(0, "B");
    lab.set_network(&chain(2, "nodes.B.outbound = true"));
    nodes.reload(1);
    eventually("the link is turned round", || lab.run("outernet trace B").status == Some(0));
    open.ask("DATA\nstill here.\n", &["100"]);
    lab.set_network(&chain(2, "nodes.B.outbound = true\nnodes.A.allow = ['10.0.0.0/8']"));
    nodes.reload(2);
    open.ask("DATA\nshut out.\n", &["400*"]);
    link_becomes(&lab, "A", 2, 0);
}

#[test]
#[ignore = "needs the git history; run with --ignored"]
fn a_released_relay_carries_sessions_is_gone_round_and_can_be_upgraded() {
    for transport in TRANSPORTS {
        let lab = diamond(transport);
        if !transport.is_empty() {
            lab.run("outernet certs net.toml").exits(0);
        }
        let (relay, _rest) = (up_with(&lab, &FIRST_RELEASE, "--node R"), up_without_relay(&lab));
        link_becomes(&lab, "A", 1, 1);
        path_is(&lab, 0, "Z", "100 A:1 R:2 Z:0");
        relay.stop().exits(0);
        path_is(&lab, 0, "Z", "100 A:2 S:2 Z:0");
        let upgraded = lab.up_node("R");
        link_becomes(&lab, "A", 1, 1);
        // Only a heartbeat can show this.
        upgraded.signal(Signal::STOP);
        link_becomes(&lab, "A", 1, 0);
    }
}
