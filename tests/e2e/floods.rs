//! More traffic than someone takes: the sender is slowed, and the node's memory stays flat.

use std::{
    io::{ErrorKind, Read, Write},
    thread,
    time::Duration,
};

use socket2::SockRef;

use crate::{
    links::chain_to_mock,
    support::{Lab, Peer, Process, eventually},
    terminals::hub,
};

/// Writes `piece` again and again, until the node has stopped taking it.
#[track_caller]
fn flood(client: &Peer, piece: &str) {
    let piece = piece.repeat(1 + 65_536 / piece.len());
    client.stream().set_write_timeout(Some(Duration::from_secs(1))).unwrap();
    let refused = (0..4000).find_map(|_| client.stream().write_all(piece.as_bytes()).err());
    assert_eq!(refused.expect("the sender was never slowed").kind(), ErrorKind::WouldBlock);
}

#[track_caller]
fn is_well(lab: &Lab, nodes: &Process) {
    lab.session(0, "A").ask("DATA\nstill flowing.\n", &["101"]);
    assert!(nodes.memory("VmHWM") < 64.0);
}

#[test]
fn a_peer_that_never_reads() {
    let lab = chain_to_mock("");
    let (mock, nodes) = (lab.mock(50), lab.up());
    let mut client = lab.connect(0);
    client.say("TO:X\nDATA\n");
    let _deaf = mock.accept_session();
    flood(&client, "x");
    lab.session(0, "B").ask("DATA\non the same link.\n", &["100"]);
    is_well(&lab, &nodes);
}

#[test]
fn a_client_that_never_reads_its_replies() {
    let lab = Lab::chain(2, "nodes.B.app = \"discard\"");
    let nodes = lab.up();
    for commands in ["DATA\n.\n", "?\n", "DATA\n.\n?\n"] {
        let client = lab.session(0, "B");
        flood(&client, commands);
        is_well(&lab, &nodes);
    }
}

#[test]
fn a_terminal_that_stops_reading() {
    let lab = hub("");
    let node = lab.up();
    let (_deaf, client) = (lab.receiver(2), lab.session(0, "R"));
    flood(&client, &format!("DATA\n{}.\n", "x".repeat(60_000)));
    is_well(&lab, &node);
}

#[test]
fn many_senders_that_wait_share_the_memory() {
    let lab = chain_to_mock("limits.answer_timeout = \"1h\"");
    let (mock, nodes) = (lab.mock(50), lab.up());
    let piece = format!("TO:X\nDATA\n{}", "x".repeat(256 * 1024));
    let wait = |_| {
        let client = lab.connect(10);
        client.stream().set_nonblocking(true).unwrap();
        assert!(client.stream().write(piece.as_bytes()).unwrap() > 0);
        (client, mock.accept())
    };
    let _waiting: Vec<_> = (0..400).map(wait).collect();
    is_well(&lab, &nodes);
}

#[test]
fn two_nodes_flood_each_other_and_both_finish() {
    let lab = Lab::chain(2, "nodes.A.app = \"discard\"\nnodes.B.app = \"discard\"");
    let _nodes = [lab.up_node("A"), lab.up_node("B")];
    let load = format!("DATA\n{}.\n{}", "x".repeat(1 << 20), "DATA\n.\n".repeat(20_000));
    thread::scope(|scope| {
        for mut client in [lab.session(0, "B"), lab.session(10, "A")] {
            let (mut writer, load) = (Peer::new(client.stream().try_clone().unwrap()), &load);
            scope.spawn(move || {
                (0..30).for_each(|_| writer.say(load));
                writer.half_close();
            });
            scope.spawn(move || assert!(client.rest() == "100\n".repeat(30 * 20_001)));
        }
    });
}

#[test]
fn a_hundred_thousand_connections_leave_nothing_behind() {
    let lab = Lab::chain(2, "nodes.B.app = \"discard\"");
    let nodes = lab.start("exec outernet up net.toml --admin @80");
    let come_and_go = |count| {
        for number in 0..count {
            let mut client = lab.connect(0);
            match number % 20 {
                0 => client.ask("TO:B\nDATA\nleft in mid-bo", &["100"]),
                1 => client.ask("TO:A\nDATA\nleft in mid-bo", &["101"]),
                2..6 => client.ask("TO:B\nDATA\nwhole.\n", &["100", "100"]),
                _ => client.ask("QUIT\n", &["302"]),
            }
            if number % 3 > 0 {
                SockRef::from(client.stream()).set_linger(Some(Duration::ZERO)).unwrap();
            }
        }
    };
    nodes.out.wait_for("Try");
    // The control connections stay, so they belong to the baseline.
    let links_up = || {
        lab.get("/metrics")
            .lines()
            .filter(|line| line.starts_with("outernet_link_up") && line.ends_with(" 1"))
            .count()
    };
    eventually("both directions are up", || links_up() == 2);
    let (descriptors, tasks) = (nodes.descriptors(), lab.metric("tasks"));
    come_and_go(2000);
    let memory = nodes.memory("RssAnon");
    thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| come_and_go(25_000))));
    eventually("the descriptors are back", || nodes.descriptors() <= descriptors);
    eventually("the tasks are back", || lab.metric("tasks") <= tasks);
    let growth = nodes.memory("RssAnon") - memory;
    assert!(growth < 4.0, "it grew by {growth} MiB");
}

#[test]
fn bulk_arrives_exactly_with_other_commands_between_and_a_reader_that_lags() {
    let lab = chain_to_mock("");
    let (mock, _nodes) = (lab.mock(50), lab.up());
    let mut random = fastrand::Rng::with_seed(1);
    let text: String = (0..2_000_000)
        .map(|_| random.choice(["a", "b", "c", "\n", "\\.", "\\\\"]).unwrap())
        .collect();
    let (mut wire, mut onward) = (String::from("TO:X\n"), String::new());
    for number in 0..60 {
        let body = &text[..random.usize(..text.len())];
        let end = if number % 7 == 0 { "\r\n" } else { "\n" };
        wire += &format!(
            "DATA{end}{number}{body}x.{end}{}",
            if number % 3 == 0 { "nonsense\n" } else { "" }
        );
        onward += &format!("DATA\n{number}{body}x.\n");
    }
    let mut client = lab.connect(0);
    thread::scope(|scope| {
        scope.spawn(|| client.say(&wire));
        let mut far = mock.accept_session();
        let mut heard = vec![0; onward.len()];
        heard.chunks_mut(100).for_each(|piece| far.0.read_exact(piece).unwrap());
        assert!(heard == onward.as_bytes());
    });
}
