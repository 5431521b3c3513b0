//! A slow party harms nobody else.

use std::{
    io::{Read, Write},
    net::UdpSocket,
    thread,
    time::Duration,
};

use socket2::SockRef;

use crate::{
    links::chain_to_mock,
    support::{Lab, Peer, eventually},
    terminals::hub,
};

fn body(size: usize) -> String {
    format!("DATA\n{}.\n", "x".repeat(size))
}

#[test]
fn bodies_that_wait_for_one_terminal_leave_room_for_other_receivers() {
    const MIB: usize = 1 << 20;
    let lab = hub("");
    let _node = lab.up();
    let (mut reading, _not_reading) = (lab.receiver(1), lab.receiver(2));
    let mut senders = [(); 3].map(|()| lab.session(0, "R"));
    // The refusal of the third shows that the other two are waiting, with all of `held_total`.
    let (refused, refusal) = std::sync::mpsc::channel();
    for sender in &mut senders {
        sender.say(body(16 * MIB));
        let (mut reader, refused) =
            (Peer::new(sender.stream().try_clone().unwrap()), refused.clone());
        thread::spawn(move || {
            let mut code = [0; 3];
            _ = reader.0.read_exact(&mut code).map(|()| refused.send(code));
        });
    }
    assert_eq!(&refusal.recv().unwrap(), b"403");
    lab.session(0, "A").ask(body(2) + &body(MIB), &["101", "101"]);
    lab.session(0, "L").ask("DATA\nhi.\n", &["100"]);
    reading.hear(&["TO:L", "DATA", "hi."]);
}

#[test]
fn senders_that_stall_in_mid_body_do_not_shut_out_short_messages() {
    let lab = Lab::chain(1, "limits.held_total = 10240");
    let _node = lab.up();
    let [mut stalled, mut other] = [(); 2].map(|()| lab.session(0, "A"));
    stalled.say(format!("DATA\n{}", "x".repeat(10_240)));
    eventually("the node holds its total", || {
        let mut code = [0; 3];
        let mut probe = lab.session(0, "A");
        probe.say(body(21));
        probe.0.read_exact(&mut code).unwrap();
        // A probe that came first has had the stalled body refused instead.
        stalled.stream().set_nonblocking(true).unwrap();
        if stalled.stream().peek(&mut [0]).is_ok() {
            stalled = lab.session(0, "A");
            stalled.say(format!("DATA\n{}", "x".repeat(10_240)));
        }
        &code == b"403"
    });
    other.ask(body(20), &["101"]);
}

/// Reads at 200 KB/s for longer than `stall_timeout`, and then the rest at once.
fn read_slowly(peer: &mut Peer, length: usize) {
    let mut wire = vec![0; length];
    let (slowly, rest) = wire.split_at_mut(1_600_000);
    for piece in slowly.chunks_mut(10_000) {
        peer.0.read_exact(piece).unwrap();
        thread::sleep(Duration::from_millis(50));
    }
    peer.0.read_exact(rest).unwrap();
    assert!(wire.ends_with(b"x.\n"));
}

#[test]
fn a_peer_that_reads_slowly_and_steadily_is_not_cut_off_at_any_hop() {
    let lab = chain_to_mock("limits.stall_timeout = '3s'");
    let (mock, _nodes) = (lab.mock(50), lab.up());
    let (mut client, body) = (lab.connect(0), body(12 << 20));
    thread::scope(|scope| {
        scope.spawn(|| client.ask(format!("TO:X\n{body}"), &["100", "100"]));
        let mut far = mock.accept_session();
        read_slowly(&mut far, body.len());
        far.say("101\n");
    });
}

#[test]
fn a_terminal_that_reads_slowly_and_steadily_is_not_closed() {
    let lab = hub("limits.stall_timeout = '3s'");
    let _node = lab.up();
    let (mut receiver, mut client, body) = (lab.receiver(2), lab.session(0, "R"), body(12 << 20));
    receiver.hear(&["TO:R"]);
    client.say(&body);
    read_slowly(&mut receiver, body.len());
    client.hear(&["100"]);
}

#[test]
fn a_large_body_may_wait_behind_a_program_that_outlasts_the_stall_timeout() {
    let program = "['sh', '-c', 'test -e slept || { : > slept; sleep 4; }']";
    let lab = Lab::chain(3, &format!("nodes.C.app.exec = {program}\nlimits.stall_timeout = '2s'"));
    let _nodes = lab.up();
    lab.session(0, "C").ask(body(1) + &body(40 << 20), &["100", "100"]);
}

#[test]
fn clients_that_have_reset_free_their_permits_at_every_hop_while_the_peer_stalls() {
    let lab = chain_to_mock("limits.connections = 2");
    let (mock, nodes) = (lab.mock(50), lab.up());
    let stall = |()| {
        let mut client = lab.connect(0);
        client.say("TO:X\nDATA\n");
        let far = mock.accept_session();
        client.stream().set_write_timeout(Some(Duration::from_secs(1))).unwrap();
        while client.stream().write_all(&[b'x'; 65_536]).is_ok() {}
        SockRef::from(client.stream()).set_linger(Some(Duration::ZERO)).unwrap();
        far
    };
    let _stalled = [(); 2].map(stall);
    eventually("both nodes have room", || lab.run("outernet trace B").status == Some(0));
    nodes.log.wait_for("dropped the input of a client that has reset");
}

#[test]
fn what_a_client_sent_before_it_reset_still_reaches_a_slow_program() {
    let program = "['sh', '-c', 'until test -e go; do sleep 0.05; done; cat >> got']";
    let lab = Lab::chain(1, &format!("nodes.A.app.exec = {program}\nlimits.connections = 1"));
    let _node = lab.up();
    let mut client = lab.connect(0);
    client.ask("TO:A\nDATA\none .\nDATA\ntwo.\n", &["101"]);
    SockRef::from(client.stream()).set_linger(Some(Duration::ZERO)).unwrap();
    drop(client);
    eventually("the permit is free", || lab.run("outernet trace A").status == Some(0));
    lab.write("got", "");
    lab.write("go", "");
    eventually("both have arrived", || lab.read("got") == "one two");
}

#[test]
fn urgent_data_is_part_of_its_body() {
    let lab = Lab::chain(2, "nodes.B.app.inbox = 'in'");
    let _nodes = (lab.up_node("B"), lab.up_node("A"));
    let mut client = lab.session(0, "B");
    // All three parts must be waiting when the node reads.
    _nodes.1.signal(rustix::process::Signal::STOP);
    client.say("DATA\nbefore ");
    SockRef::from(client.stream()).send_out_of_band(b"!").unwrap();
    client.say(" after.\n");
    _nodes.1.signal(rustix::process::Signal::CONT);
    client.hear(&["100"]);
    assert_eq!(lab.inbox("in"), ["before ! after"]);
}

/// Answers each question for an IPv4 address of a name that starts with `live`, and no other name.
fn serve_names(socket: UdpSocket) {
    let mut packet = [0; 512];
    while let Ok((length, from)) = socket.recv_from(&mut packet) {
        let mut answer = packet[..length].to_vec();
        let wants_ipv4 = answer.ends_with(&[0, 1, 0, 1]);
        answer[2..8].copy_from_slice(&[0x81, 0x80, 0, 1, 0, wants_ipv4.into()]);
        if wants_ipv4 {
            answer.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 127, 0, 0, 1]);
        }
        if packet[13..].starts_with(b"live") {
            socket.send_to(&answer, from).unwrap();
        }
    }
}

#[test]
#[ignore = "needs root, for a mount namespace and port 53 on loopback"]
fn a_silent_name_server_and_a_dead_name_fail_no_dial_to_another() {
    let lab = Lab::with(
        "nodes.A = { address = '@0', ports = { 1.peer = 'live.test:%20', 2.peer = 'dead.test:1' }, \
         routes = [{ to = 'B', port = 1 }, { to = 'DEAD', port = 2 }] }\n\
         nodes.B.address = '@20'",
    );
    let [high, low] = lab.address(0).port().to_be_bytes();
    let [silent, live] = [53, 54].map(|net| std::net::Ipv4Addr::new(127, net, high, low));
    let _silent = UdpSocket::bind((silent, 53)).unwrap();
    let server = UdpSocket::bind((live, 53)).unwrap();
    thread::spawn(move || serve_names(server));
    lab.write("resolv.conf", format!("nameserver {silent}\nnameserver {live}\n"));
    let _nodes = lab.start(
        "exec unshare --mount sh -c \
         'mount --bind resolv.conf /etc/resolv.conf && exec outernet up net.toml'",
    );
    let mut waiting: Vec<_> = (0..200).map(|_| lab.connect(0)).collect();
    waiting.iter_mut().for_each(|client| client.ask("VIA:\nTO:DEAD\n", &["100"]));
    lab.session(0, "B");
    waiting[0].hear(&["400 A:2 -- the lookup of dead.test got no answer*"]);
}
