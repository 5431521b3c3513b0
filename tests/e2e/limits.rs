//! Each limit gives a clear refusal and a log line. The `exec_` limits are with the applications.

use std::net::TcpStream;

use socket2::{Domain, Socket, Type};

use crate::{
    links::chain_to_mock,
    support::{Lab, chain, eventually},
    terminals::hub,
};

#[test]
fn line() {
    let lab = Lab::chain(1, "limits.line = 16");
    let node = lab.up();
    lab.connect(0).ask("TO:4567890123456\nTO:45678901234567\nTO:A\n", &["301", "403", "101"]);
    node.log.wait_for("over the line limit of 16 B");
}

#[test]
fn message_counts_unescaped_bytes_and_an_oversize_body_is_never_read_as_commands() {
    let lab = Lab::chain(3, "nodes.C.app.inbox = \"in\"");
    lab.write("small.toml", lab.fill(&chain(3, "limits.message = 100")));
    let (_ends, middle) = (
        lab.start("exec outernet up net.toml --node A --node C"),
        lab.start("exec outernet up small.toml --node B"),
    );
    let mut client = lab.session(0, "C");
    client.ask(format!("DATA\n{}.\n", "\\.".repeat(100)), &["100"]);
    client.ask(
        format!("DATA\n{}", "x".repeat(101)),
        &["403 A:2 B:2 -- larger than the message limit of 100 B"],
    );
    client.ask(
        format!("{}.\nDATA\nnext.\nQUIT\n", "\nQUIT\nTO:A\nDATA\nx\\.\n".repeat(50_000)),
        &["100", "200"],
    );
    assert_eq!(lab.inbox("in"), [".".repeat(100), "next".into()]);
    middle.log.wait_for("refused a body: larger than the message limit");
}

#[test]
fn held_message_and_held_total() {
    let lab = hub("limits = { held_message = 100, held_total = 150 }");
    let node = lab.up();
    let _receiver = lab.receiver(2);
    let body = |size| format!("DATA\n{}.\n", "x".repeat(size));
    let [mut printed, mut holder] = ["A", "R"].map(|name| lab.session(0, name));
    printed.ask(body(101), &["403 A:0 -- larger than the held_message limit of 100 B"]);
    // The reply to the first body shows that the same write's second one has been read.
    holder.ask(format!("{}DATA\n{}", body(1), "x".repeat(100)), &["100"]);
    printed.ask(body(51), &["403 A:0 -- the node holds its held_total of 150 B"]);
    holder.ask(".\n", &["100"]);
    printed.ask(body(100), &["101"]);
    node.log.wait_for("held_total");
}

#[test]
fn connections() {
    let lab = Lab::chain(2, "limits.connections = 2");
    let nodes = lab.up();
    let seated = [(); 2].map(|()| lab.session(10, "B"));
    assert_eq!(lab.connect(10).rest(), "403\n");
    lab.connect(0).ask("VIA:\nTO:B\n", &["100", "400 A:2 -- the peer is over a limit"]);
    nodes.log.wait_for("over the limit of 2 connections");
    drop(seated);
    eventually("a seat is free", || lab.run("outernet trace B").status == Some(0));
}

#[test]
fn hops() {
    let lab = Lab::chain(4, "limits.hops = 2");
    let nodes = lab.up();
    lab.session(0, "C").ask("TO:D\n", &["304 A:2 B:2 C:2 D -- over the limit of 2 hops"]);
    nodes.log.wait_for("over the limit of 2 hops");
}

#[test]
fn connect_timeout() {
    let lab = chain_to_mock("limits.connect_timeout = \"300ms\"");
    // Linux ignores a dial to a listener whose backlog is full.
    let full = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    full.set_reuse_address(true)
        .and(full.bind(&lab.address(50).into()))
        .and(full.listen(0))
        .unwrap();
    let (_queued, nodes) = (TcpStream::connect(lab.address(50)).unwrap(), lab.up());
    lab.connect(10).ask("VIA:\nTO:X\n", &["100", "400 B:2 -- no connection within 300.0ms"]);
    nodes.log.wait_for("no connection within");
}

#[test]
fn delivery_timeout() {
    let lab = chain_to_mock("limits.delivery_timeout = \"300ms\"");
    let (mock, nodes) = (lab.mock(50), lab.up());
    let mut client = lab.connect(10);
    client.say("VIA:\nTO:X\nDATA\nhi.\n");
    let mut far = mock.accept_session();
    client.hear(&["100", "100 B:2", "401 B:2 -- the peer gave no answer for 300.0ms"]);
    assert_eq!(far.rest(), "DATA\nhi.\n");
    nodes.log.wait_for("gave no answer");
}

#[test]
fn stall_timeout_ends_a_stalled_body_and_spares_an_idle_session() {
    let lab = Lab::chain(1, "nodes.A.app = \"discard\"\nlimits.stall_timeout = \"300ms\"");
    let node = lab.up();
    let [mut idle, mut stalled] = [(); 2].map(|()| lab.session(0, "A"));
    stalled.say("DATA\nhalf");
    assert_eq!(stalled.rest(), "403 A:0 -- the body stalled for 300.0ms\n");
    idle.ask("DATA\nstill here.\n", &["101"]);
    node.log.wait_for("stall_timeout");
}

#[test]
fn reloaded_limits_reach_an_open_session_at_a_terminal() {
    let lab = hub("limits.held_message = 100");
    let node = lab.up();
    let (_receiver, mut client) = (lab.receiver(2), lab.session(0, "R"));
    lab.write("net.toml", lab.read("net.toml").replace("held_message = 100", "held_message = 4"));
    node.reload(1);
    client.ask("DATA\nfive!.\n", &["403 A:2 -- larger than the held_message limit of 4 B"]);
}
