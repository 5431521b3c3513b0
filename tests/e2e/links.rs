//! Sessions across links: what goes out, and which reply comes back.

use std::{
    io::{BufRead, Read},
    thread,
};

use crate::support::{Lab, chain, eventually};

/// `B`'s port 2 leads to a mock at `@50`, which is called `X` and `Y`.
pub(crate) fn chain_to_mock(more: &str) -> Lab {
    let routes = r#"nodes.B.routes = [{ to = "X", port = 2 }, { to = "Y", port = 2 }]"#;
    Lab::chain(2, &format!("nodes.B.ports.2.peer = \"@50\"\n{routes}\n{more}"))
}

#[test]
fn a_client_that_half_closes_gets_all_of_its_replies() {
    let lab = Lab::chain(3, "");
    let nodes = lab.up();
    let mut client = lab.connect(0);
    client.say(format!(
        "TO:C\n{}nonsense\nQUIT\nQUIT\nTO:A\nDATA\nhome.\n",
        "DATA\nfar\\.\n.\n".repeat(500)
    ));
    client.half_close();
    assert_eq!(client.rest(), "100\n".repeat(501) + "300\n200\n302\n101\n101\n");
    assert_eq!(
        nodes.stop().exits(0).matches("--- C got 5 bytes for C, by way of A B C\nfar.\n").count(),
        500
    );
}

#[test]
fn nonsense_and_long_lines_get_a_reply_and_the_connection_lives_on() {
    let lab = Lab::chain(1, "");
    let node = lab.up();
    let mut client = lab.connect(0);
    client.ask(b"\xff\x00\n\nTO:\xff\n", &["300", "300", "301"]);
    client.ask("x".repeat(1_000_000), &["403"]);
    client.ask("QUIT\nTO:A\r\nDATA\r\nA sentence.\r\nMore\r\n", &["101", "101", "300"]);
    node.log.wait_for("hint: a line that ends in a full stop ends the body");
}

#[test]
fn the_reply_waits_for_the_far_end_and_carries_the_path() {
    let lab = chain_to_mock("");
    let (mock, _nodes) = (lab.mock(50), lab.up());
    let mut client = lab.connect(0);
    client.ask("VIA:\nTO:X\n", &["100"]);
    let mut far = mock.accept();
    far.hear(&["VIA:A B", "TO:X"]);
    far.say("100\n101 X:0\n");
    client.ask("DATA\r\na\\.b\r\n.\r\nDATA\n2.\nwhat\nDATA\n3.\n", &["100 A:2 B:2 X:0"]);
    far.hear(&["DATA", "a\\.b\r", ".", "DATA", "2.", "DATA", "3."]);
    far.say("101\n402 X:0 -- disk full\n100\n");
    client.hear(&["100", "402 A:2 B:2 X:0 -- disk full", "300", "100"]);
    drop(client);
    far.hear(&["QUIT"]);
}

#[test]
fn a_stock_proxy_that_does_not_know_via_works_as_a_peer() {
    let lab = chain_to_mock("");
    let (mock, _nodes) = (lab.mock(50), lab.up());
    let mut client = lab.connect(0);
    client.say("TO:X\nDATA\nhi.\n");
    let mut far = mock.accept();
    far.hear(&["VIA:A B", "TO:X"]);
    far.ask("300\n101\n", &["DATA", "hi."]);
    far.say("101\n");
    client.hear(&["100", "100"]);
}

#[test]
fn a_new_to_replaces_the_session_on_its_connection_and_a_3xx_leaves_it_open() {
    let lab = chain_to_mock("");
    let (mock, _nodes) = (lab.mock(50), lab.up());
    let mut client = lab.connect(0);
    client.say("TO:X\nTO:Y\nDATA\nfor X.\nTO:Y\nTO:X\nDATA\nfor nobody.\n");
    let mut far = mock.accept_session();
    far.hear(&["VIA:A B", "TO:Y"]);
    far.ask("100\n301\n", &["DATA", "for X."]);
    far.ask("101\n", &["VIA:A B", "TO:Y"]);
    far.ask("100\n101\n", &["VIA:A B", "TO:X"]);
    far.ask("100\n402\n", &["QUIT"]);
    client.hear(&["100", "301", "100", "100", "402", "302"]);
}

#[test]
fn a_peer_that_has_lost_the_session_gets_a_new_one_for_the_next_body() {
    let lab = chain_to_mock("");
    let (mock, _nodes) = (lab.mock(50), lab.up());
    let mut client = lab.connect(10);
    client.say("TO:X\nDATA\n1.\n");
    let mut far = mock.accept_session();
    far.hear(&["DATA", "1."]);
    far.say("302\n");
    client.hear(&["100", "302"]);
    client.say("DATA\n2.\n");
    mock.accept_session().hear(&["DATA", "2."]);
}

#[test]
fn a_to_that_finds_the_old_connection_closed_dials_again_and_so_does_the_old_session() {
    let lab = chain_to_mock("");
    let (mock, _nodes) = (lab.mock(50), lab.up());
    let mut client = lab.connect(10);
    client.say("TO:X\nTO:Y\nDATA\nfor X.\n");
    mock.accept_session().hear(&["VIA:B", "TO:Y"]);
    let mut far = mock.accept();
    far.hear(&["VIA:B", "TO:Y"]);
    far.ask("100\n301\n", &["VIA:B", "TO:X"]);
    far.ask("100\n101\n", &["DATA", "for X."]);
    far.say("101\n");
    client.hear(&["100", "301", "100"]);
}

#[test]
fn a_peer_that_does_not_know_via_gets_quit_and_a_new_connection_for_a_new_to() {
    let lab = chain_to_mock("");
    let (mock, _nodes) = (lab.mock(50), lab.up());
    let mut client = lab.connect(10);
    client.say("TO:X\nTO:Y\n");
    let accept = |to| {
        let mut far = mock.accept();
        far.hear(&["VIA:B", to]);
        far.say("300\n101\n");
        far
    };
    let [mut first, _second] = ["TO:X", "TO:Y"].map(accept);
    first.hear(&["QUIT"]);
    client.hear(&["100", "100"]);
}

#[test]
fn a_reply_does_not_wait_for_a_later_one_that_is_slow() {
    let lab = chain_to_mock("");
    let (mock, _nodes) = (lab.mock(50), lab.up());
    let mut client = lab.connect(10);
    client.ask("VIA:\nTO:X\nDATA\nunanswered.\n", &["100"]);
    let _far = mock.accept_session();
    client.hear(&["100 B:2"]);
}

#[test]
fn a_plain_link_gets_three_commands_on_one_connection_and_need_not_answer() {
    let lab = chain_to_mock("nodes.B.ports.2.plain = true");
    let (mock, _nodes) = (lab.mock(50), lab.up());
    let mut client = lab.connect(10);
    client.ask("TO:X\nDATA\n1.\nTO:Y\n", &["100", "100", "100"]);
    let mut far = mock.accept();
    far.say("any talk is dropped\n");
    client.ask("DATA\n2.\nQUIT\n", &["100", "200"]);
    assert_eq!(far.rest(), "TO:X\nDATA\n1.\nQUIT\nTO:Y\nDATA\n2.\nQUIT\n");
    lab.connect(12).ask("VIA:\n", &["300"]);
}

#[test]
fn a_plain_link_is_waited_for_even_if_only_an_earlier_session_on_the_connection_had_a_body() {
    let lab = chain_to_mock("nodes.B.ports.2.plain = true\nlimits.answer_timeout = '2s'");
    let (_never_closes, nodes) = (lab.mock(50), lab.up());
    lab.connect(10).ask("TO:X\nDATA\n1.\nTO:Y\nQUIT\nTO:X\n", &["100", "100", "100", "200", "100"]);
    nodes.log.wait_for("the plain peer has not closed a session that has ended");
}

#[test]
fn a_failed_link_tells_what_cannot_have_arrived_from_what_may_have() {
    let lab = chain_to_mock("");
    let (mock, _nodes) = (lab.mock(50), lab.up());
    let mut client = lab.connect(0);
    client.say("VIA:\nTO:X\nDATA\nwhole.\nDATA\nhalf\n");
    mock.accept_session().hear(&["DATA", "whole.", "DATA", "half"]);
    client.hear(&["100", "100 A:2 B:2", "401 A:2 B:2 -- *", "400 A:2 B:2 -- *"]);

    client.say("QUIT\n.\nDATA\nagain.\n");
    let mut far = mock.accept_session();
    far.hear(&["DATA", "again."]);
    far.say("101\n");
    client.hear(&["100"]);
}

#[test]
fn a_body_cut_short_gets_no_terminator_and_earlier_ones_are_answered() {
    let lab = chain_to_mock("");
    let (mock, _nodes) = (lab.mock(50), lab.up());
    let mut client = lab.connect(0);
    client.say("TO:X\nDATA\nwhole.\nDATA\ncut.");
    client.half_close();
    let mut far = mock.accept_session();
    assert_eq!(far.rest(), "DATA\nwhole.\nDATA\ncut");
    far.say("101\n");
    assert_eq!(client.rest(), "100\n100\n");
}

#[test]
fn an_outage_cannot_send_a_pipelined_body_to_the_old_name() {
    let lab = chain_to_mock("nodes.B.app.inbox = \"in\"");
    let _nodes = lab.up();
    lab.connect(0).ask(
        "TO:B\nTO:Z\nDATA\nfor B.\nTO:X\nDATA\nfor X.\n",
        &["100", "301", "100", "400", "302"],
    );
    assert_eq!(lab.inbox("in"), ["for B"]);
}

#[test]
fn the_node_beside_a_silent_peer_is_the_one_that_reports_it() {
    let lab = chain_to_mock("limits.answer_timeout = \"6s\"");
    let (_silent, _nodes) = (lab.mock(50), lab.up());
    lab.connect(0).ask("VIA:\nTO:X\n", &["100", "400 A:2 B:2 -- no answer*"]);
}

#[test]
fn forty_sessions_share_a_link_while_another_sits_in_mid_body() {
    let each = |line: &dyn Fn(usize) -> String| (0..40).map(line).collect::<String>();
    let lab = Lab::with(&format!(
        "links = [[\"A:1\", \"B:1\"], {}]\nnodes.A.address = \"@0\"\nnodes.B.address = \"@2\"\n{}",
        each(&|n| format!("[\"B:{}\", \"N{n}:1\"],", n + 2)),
        // The block has too few ports for 40 more, so port 0 goes on another loopback host.
        each(&|n| format!(
            "nodes.N{n} = {{ address = \"@{}\", app.inbox = \"in{n}\", ports.0.listen = \"127.0.0.2:%{n}\" }}\n",
            n + 50
        )),
    ));
    let _nodes = lab.up();
    let mut slow = lab.session(0, "N0");
    slow.say("DATA\nslow ");
    let mut clients: Vec<_> = (0..40).map(|n| lab.session(0, &format!("N{n}"))).collect();
    clients.iter_mut().enumerate().for_each(|(n, client)| client.say(format!("DATA\nfor {n}")));
    clients.iter_mut().rev().for_each(|client| client.ask(".\n", &["100"]));
    (0..40).for_each(|n| assert_eq!(lab.inbox(&format!("in{n}")), [format!("for {n}")]));
    slow.ask("one.\n", &["100"]);
    assert_eq!(lab.inbox("in0"), ["for 0", "slow one"]);
}

#[test]
fn a_via_too_long_for_the_next_hop_is_403_and_no_fault_of_the_link() {
    let lab = Lab::chain(2, "");
    lab.write("small.toml", lab.fill(&chain(2, "limits.line = 100")));
    let _nodes = [
        lab.start("exec outernet up net.toml --node A --admin @80"),
        lab.start("exec outernet up small.toml --node B"),
    ];
    for length in [8187, 200] {
        let refusal = "403 A:2 -- the VIA line is too long for the next hop";
        lab.connect(0).ask(format!("VIA:{}\nTO:B\n", "x".repeat(length)), &["100", refusal]);
    }
    assert_eq!(lab.metric(r#"dial_failures_total{node="A",port="2"}"#), 0);
    assert!(!lab.get("/api/state").contains(r#""failure":""#));
}

#[test]
fn a_stale_idle_connection_does_not_shift_the_blame_for_a_silent_peer() {
    let limits = "limits = { answer_timeout = '6s', connect_timeout = '2s' }";
    let routes = "routes = [{ to = 'B', port = 2 }, { to = 'X', port = 2 }]";
    let outside = format!("nodes.A = {{ address = '@0', ports.2.peer = '@60', {routes} }}");
    for is_in_the_file in [true, false] {
        let lab = chain_to_mock(&format!("nodes.A.ports.2.peer = '@60'\n{limits}"));
        let own_file =
            if is_in_the_file { lab.read("net.toml") } else { format!("{outside}\n{limits}") };
        lab.write("a.toml", lab.fill(&own_file));
        let (_silent, path) = (lab.mock(50), lab.forwarder(60, 11));
        let _nodes = [lab.up_node("B"), lab.start("exec outernet up a.toml --node A --admin @80")];
        // A greeting that is frozen would take the whole link down.
        eventually("it is up", || {
            !is_in_the_file || lab.metric(r#"link_up{node="A",port="2"}"#) == 1
        });
        let mut client = lab.connect(0);
        // A refused offer leaves its connection idle at once.
        client.ask("VIA:B\nTO:B\n", &["100", "304 A:2 B"]);
        path.freeze_open_connections();
        client.ask("TO:X\n", &["400 A:2 B:2 -- no answer*"]);
    }
}

#[test]
fn bulk_between_bare_sockets_is_spliced() {
    let lab = chain_to_mock("");
    let (mock, node) = (lab.mock(50), lab.up_node("B"));
    let mut client = lab.connect(10);
    client.say("TO:X\nDATA\n");
    let mut far = mock.accept_session();
    // A node makes a pipe only to splice through it.
    let (before, piece) = (node.pipes(), vec![b'x'; 1 << 20]);
    far.0.skip_until(b'\n').unwrap();
    let spliced = (0..2000).any(|_| {
        thread::scope(|scope| {
            scope.spawn(|| client.say(&piece));
            let mut heard = vec![0; piece.len()];
            far.0.read_exact(&mut heard).unwrap();
            assert!(heard == piece);
        });
        node.pipes() > before
    });
    assert!(spliced);
}
