//! Peers, outputs and disks that misbehave.

use std::{fs::File, io::Read};

use crate::{
    links::chain_to_mock,
    signals::in_mid_body,
    support::{Lab, Process, eventually},
};

#[test]
fn localhost_reaches_an_ipv4_listener_and_ipv6_works() {
    let lab = Lab::with(
        r#"links = [["A:1", "B:1"], ["B:2", "C:1"]]
        nodes.A.address = "@0"
        nodes.B = { address = "localhost:%10", bind = "127.0.0.1" }
        nodes.C.address = "[::1]:%20""#,
    );
    let _nodes = lab.up();
    assert!(lab.run("outernet trace C").exits(0).ends_with("delivered to C\n"));
    assert!(lab.run("outernet trace --via [::1]:%20 A").exits(0).ends_with("delivered to A\n"));
}

#[test]
fn a_peer_that_restarts_is_reached_by_open_sessions_and_past_the_pool() {
    let lab = Lab::chain(2, "");
    let (_near, far) = (lab.up_node("A"), lab.up_node("B"));
    let mut open = lab.session(0, "B");
    lab.run("outernet trace B").exits(0);
    drop(far);
    lab.connect(0).ask("TO:B\n", &["400"]);
    let _far = lab.up_node("B");
    open.ask("DATA\nagain.\n", &["100"]);
    lab.session(0, "B");
}

#[test]
fn garbage_from_a_peer_is_never_taken_for_a_confirmation() {
    let lab = chain_to_mock("");
    let (mock, _nodes) = (lab.mock(50), lab.up());
    let endless = format!("100 {}", "A".repeat(20_000));
    for garbage in
        ["HTTP/1.1 400 Bad Request\r\n", "\x16\x03\x01", "1000\n", "100x\n", "200\n", &endless]
    {
        let mut client = lab.connect(10);
        client.say("TO:X\n");
        let mut far = mock.accept();
        far.say(garbage);
        client.ask("TO:X\nDATA\nhi.\n", &["400"]);
        let mut far = mock.accept_session();
        far.hear(&["DATA", "hi."]);
        far.say(garbage);
        client.hear(&["100", "401"]);
    }

    let mut client = lab.connect(10);
    client.say("TO:X\nDATA\nnot finished\n");
    let mut far = mock.accept_session();
    far.hear(&["DATA", "not finished"]);
    far.say("100\n");
    client.hear(&["100", "400"]);
}

#[test]
fn a_node_out_of_descriptors_backs_off_and_recovers() {
    let lab = Lab::chain(1, "");
    let node = lab.start("ulimit -n 64; exec outernet up net.toml");
    let clients: Vec<_> = (0..100).map(|_| lab.connect(0)).collect();
    node.log.wait_for("raise ulimit -n");
    clients.into_iter().for_each(|mut client| client.ask("TO:A\n", &["101"]));
    lab.session(0, "A").ask("DATA\nwell again.\n", &["101"]);
    assert!(node.stop().log.lines().count() < 20);
}

#[test]
fn print_does_not_claim_what_a_closed_or_blocked_output_did_not_take() {
    let more = "nodes.B.app = \"discard\"\nlimits.stall_timeout = \"1s\"";
    let lab = Lab::chain(2, more);
    lab.run("mkfifo pipe").exits(0);
    let process = Process::spawn(lab.shell("exec outernet up net.toml > pipe"));
    let reader = File::open(lab.path("pipe")).unwrap();
    process.log.wait_for("listening");
    let mut client = lab.session(0, "A");
    client.ask(
        format!("DATA\n{}.\n", "x".repeat(2_000_000)),
        &["401 A:0 -- standard output is blocked"],
    );
    client.ask("DATA\nnext.\n", &["402 A:0 -- standard output is blocked"]);
    lab.session(0, "B").ask("DATA\nrouted.\n", &["100"]);
    drop(reader);
    client.ask("DATA\nclosed.\n", &["402 A:0 -- cannot write to standard output: broken pipe"]);
    process.stop().exits(0);
}

#[test]
fn routing_and_stopping_go_on_while_the_log_is_blocked_or_closed() {
    for close in [false, true] {
        let lab = Lab::chain(2, "");
        lab.run("mkfifo pipe").exits(0);
        let nodes = Process::spawn(lab.shell("RUST_LOG=debug exec outernet up net.toml 2> pipe"));
        let mut reader = File::open(lab.path("pipe")).unwrap();
        reader.read_exact(&mut [0]).unwrap();
        let _never_read = (!close).then_some(reader);
        lab.connect(0).ask("TO:B\n".repeat(3000), &["100"; 3000]);
        nodes.stop().exits(0);
    }
}

#[test]
fn a_restart_removes_half_written_files_and_keeps_stored_ones() {
    let lab = Lab::chain(2, "nodes.B.app.inbox = \"in\"");
    // As if the clock had been set back since.
    lab.write("in/29990101T000000.000000Z-A-B", "stored");
    lab.write("in/.notes", "not ours");
    let nodes = lab.up();
    let _client = in_mid_body(&lab);
    eventually("the body has a file", || lab.list("in").len() == 3);
    drop(nodes);
    let _nodes = lab.up();
    lab.session(0, "B").ask("DATA\nnew.\n", &["100"]);
    assert_eq!((lab.list("in").len(), lab.inbox("in")), (3, vec!["stored".into(), "new".into()]));
}

#[test]
fn an_inbox_that_was_removed_is_made_again() {
    let lab = Lab::chain(1, "nodes.A.app.inbox = \"in\"");
    let _node = lab.up();
    lab.run("rmdir in; echo hi | outernet send A").exits(0);
    assert_eq!(lab.inbox("in"), ["hi\n"]);
    lab.run("rm -r in; : > in; echo hi | outernet send A")
        .fails(1, &["the message: not a directory (402)"]);
}

#[test]
fn a_slow_plain_peer_gets_all_that_was_confirmed() {
    let lab = chain_to_mock("nodes.B.ports.2.plain = true");
    let (mock, _nodes) = (lab.mock(50), lab.up());
    lab.connect(10).ask("TO:X\nDATA\n1.\nQUIT\n", &["100", "100", "200"]);
    // The peer's slowness is what is tested: it starts to answer well after the session ended.
    let mut far = mock.accept();
    for _ in 0..3 {
        std::thread::sleep(std::time::Duration::from_millis(800));
        far.say("100\n");
    }
    assert_eq!(far.rest(), "TO:X\nDATA\n1.\nQUIT\n");
}
