//! Peers that are not nodes like this one: plain links, and proxies that do not know `VIA`.

use std::thread;

use crate::{links::chain_to_mock, support::Lab};

#[test]
fn check_and_trace_agree_on_a_link_that_is_plain_at_one_end() {
    for end in ["A.ports.2", "B.ports.1"] {
        let routes = "nodes.A.routes = [{ to = 'Z', port = 2 }]";
        let lab = Lab::chain(3, &format!("nodes.{end}.plain = true\n{routes}"));
        let _nodes = lab.up();
        let report = lab.run("outernet check --all net.toml").out;
        assert!(report.contains("warning: one-sided plain link"), "{report}");
        assert!(report.contains("A -> B: handed over by A on port 2\n"), "{report}");
        for (start, port) in [("A", 0), ("B", 10), ("C", 20)] {
            for to in ["A", "B", "C", "Z"] {
                let trace = lab.run(&format!("outernet trace --via @{port} {to}")).out;
                let line = format!("{start} -> {to}: {}\n", trace.lines().last().unwrap());
                assert!(report.contains(&line), "{line} is not in:\n{report}");
            }
        }
    }
}

#[test]
fn the_words_of_a_peer_that_does_not_know_via_are_no_path() {
    let lab = chain_to_mock("");
    let (mock, _nodes) = (lab.mock(50), lab.up());
    for (command, due) in [
        ("trace X", "handed over by B on port 2\n"),
        ("trace --via @50 X", "answered 100 (sent on), with no path\n"),
    ] {
        thread::scope(|scope| {
            scope.spawn(|| {
                let mut far = mock.accept();
                far.hear(&["VIA:*"]);
                far.ask("300 Unknown command.\n", &["TO:X"]);
                far.ask("100 OK\n", &["QUIT"]);
            });
            let verdict = lab.run(&format!("outernet {command}")).exits(0);
            assert!(verdict.ends_with(due), "{verdict}");
        });
    }
}

#[test]
fn a_loop_through_a_peer_that_does_not_know_via_is_stopped_and_named() {
    let lab = chain_to_mock("limits = { hops = 8, answer_timeout = '6s' }");
    let (mock, nodes) = (lab.mock(50), lab.up());
    let mut client = lab.connect(10);
    client.say("TO:X\n");
    let turn = |_| {
        let (mut from_node, mut to_node) = (mock.accept(), lab.connect(11));
        from_node.hear(&["VIA:B"]);
        from_node.ask("300\n", &["TO:X"]);
        to_node.say("TO:X\n");
        (from_node, to_node)
    };
    let turns: Vec<_> = (0..8).map(turn).collect();
    for (mut from_node, mut to_node) in turns.into_iter().rev() {
        to_node.hear(&["400"]);
        from_node.say("400\n");
    }
    client.hear(&["400"]);
    nodes.log.wait_for("likely a loop");
}

#[test]
fn many_senders_at_a_peer_that_does_not_know_via_are_no_loop() {
    let lab = chain_to_mock("limits.hops = 2");
    let (mock, _nodes) = (lab.mock(50), lab.up());
    let mut clients: Vec<_> = (0..20).map(|_| lab.connect(10)).collect();
    clients.iter_mut().for_each(|client| client.say("TO:X\n"));
    let answer = |_| {
        let mut far = mock.accept();
        far.hear(&["VIA:B", "TO:X"]);
        far.say("300\n100\n");
        far
    };
    let _sessions: Vec<_> = (0..20).map(answer).collect();
    clients.iter_mut().for_each(|client| client.hear(&["100"]));
}

#[test]
fn a_new_session_on_a_plain_link_waits_until_the_peer_has_read_the_last() {
    let lab = chain_to_mock("nodes.B.ports.2.plain = true\nlimits.answer_timeout = '1h'");
    let (mock, _nodes) = (lab.mock(50), lab.up());
    let mut client = lab.connect(10);
    client.ask("TO:X\nDATA\nfirst.\nQUIT\nTO:X\nDATA\nsecond.\n", &["100", "100", "200"]);
    let mut slow = mock.accept();
    // Another client is not held up, and its connection is the next to come.
    lab.connect(10).ask("TO:Y\n", &["100"]);
    assert_eq!(mock.accept().rest(), "TO:Y\nQUIT\n");
    assert_eq!(slow.rest(), "TO:X\nDATA\nfirst.\nQUIT\n");
    drop(slow);
    mock.accept().hear(&["TO:X", "DATA", "second."]);
    client.hear(&["100", "100"]);
}

#[test]
fn a_plain_peer_that_never_closes_is_waited_for_only_once() {
    let lab = chain_to_mock("nodes.B.ports.2.plain = true\nlimits.answer_timeout = '1s'");
    let (_never_accepts, nodes) = (lab.mock(50), lab.up());
    lab.connect(10).ask("TO:X\nDATA\nhi.\nQUIT\n".repeat(4), &["100", "100", "200"].repeat(4));
    assert_eq!(nodes.stop().log.matches("has not closed a session").count(), 1);
}
