//! Tunnels: `tcp` applications, `connect` and forwards.

use std::{
    fs,
    io::{self, ErrorKind, Read, Write},
    net::{Shutdown, TcpStream},
    os::{fd::OwnedFd, unix::net::UnixStream},
    thread,
    time::Duration,
};

use rustix::process::Signal;
use socket2::SockRef;

use crate::{
    calls::{LINKS, with_shell},
    support::{Lab, Mock, Peer, Process, TIMEOUT, eventually},
};

/// C's `apps.svc` leads to `@50`, and A forwards `@60` to it.
pub(crate) fn tunnelled(more: &str) -> Lab {
    let forward = "nodes.A.forwards = [{ listen = '@60', to = 'C/svc' }]";
    with_shell(&format!("nodes.C.apps.svc.tcp = '@50'\n{forward}\n{more}"))
}

/// The two ends of a stream through the forward.
pub(crate) fn joined(lab: &Lab, target: &Mock) -> [Peer; 2] {
    let (mut near, mut far) = (lab.connect(60), target.accept());
    far.say("hello\n");
    near.hear(&["hello"]);
    [near, far]
}

#[track_caller]
pub(crate) fn is_reset(mut peer: Peer) {
    let error = io::copy(&mut peer.0, &mut io::sink()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
}

/// The reset may come before `connect` returns.
#[track_caller]
fn is_refused(lab: &Lab, forward: u16) {
    let read = TcpStream::connect(lab.address(forward)).and_then(|mut socket| {
        socket.set_read_timeout(Some(Duration::from_secs(60)))?;
        socket.read(&mut [0])
    });
    assert_eq!(read.map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
}

#[test]
fn any_bytes_pass_both_ways_at_once_and_a_half_close_passes_through() {
    for links in LINKS {
        let lab = tunnelled(links);
        let (target, _nodes) = (lab.mock(50), lab.up());
        lab.run("head -c 30000000 /dev/urandom > big").exits(0);
        let call = Process::spawn(lab.shell("outernet connect C/svc < big > back && cmp big back"));
        let echo = target.accept();
        io::copy(&mut echo.stream(), &mut echo.stream()).unwrap();
        drop(echo);
        call.wait().exits(0);

        for first in 0..2 {
            let mut ends = joined(&lab, &target);
            ends.swap(0, first);
            let [closing, other] = &mut ends;
            closing.say("DATA\n.\nQUIT\n");
            closing.half_close();
            assert_eq!(other.rest(), "DATA\n.\nQUIT\n");
            other.say("still open");
            other.half_close();
            assert_eq!(closing.rest(), "still open");
        }
    }
}

#[test]
fn connect_sends_all_its_input_after_the_far_end_has_finished_talking() {
    let lab = tunnelled("");
    let (target, _nodes) = (lab.mock(50), lab.up());
    let upload = Process::spawn(lab.shell("head -c 30000000 /dev/zero | outernet connect C/svc"));
    let mut far = target.accept();
    far.half_close();
    assert_eq!(far.rest().len(), 30_000_000);
    upload.wait().exits(0);
}

#[test]
fn connect_passes_the_far_ends_close_on_when_one_socket_is_its_input_and_output() {
    let lab = tunnelled("");
    let (target, _nodes) = (lab.mock(50), lab.up());
    let (mut own, given) = UnixStream::pair().unwrap();
    own.set_read_timeout(Some(TIMEOUT)).unwrap();
    let mut connect = lab
        .shell("exec outernet connect C/svc")
        .stdin(OwnedFd::from(given.try_clone().unwrap()))
        .stdout(OwnedFd::from(given))
        .spawn()
        .unwrap();
    let mut far = target.accept();
    far.say("all");
    far.half_close();
    assert_eq!(io::read_to_string(&own).unwrap(), "all");
    own.write_all(b"still open").unwrap();
    drop(own);
    assert_eq!(far.rest(), "still open");
    assert!(connect.wait().unwrap().success());
}

#[test]
fn a_reset_or_a_killed_relay_is_a_reset_at_the_ends() {
    for links in LINKS {
        let lab = tunnelled(links);
        let (target, relay) = (lab.mock(50), lab.up_node("B"));
        let _ends = lab.start("exec outernet up net.toml --node A --node C");
        for first in 0..2 {
            let mut ends = Vec::from(joined(&lab, &target));
            SockRef::from(ends.remove(first).stream()).set_linger(Some(Duration::ZERO)).unwrap();
            is_reset(ends.remove(0));
        }
        let (ends, connect) =
            (joined(&lab, &target), Process::spawn(lab.shell("outernet connect C/svc")));
        let mut connected = target.accept();
        assert_eq!(connected.rest(), "");
        drop(relay);
        ends.into_iter().for_each(is_reset);
        connect.wait().fails(255, &["the stream was cut"]);
    }
}

#[test]
fn a_reset_after_a_half_close_ends_the_stream() {
    for links in LINKS {
        let lab = tunnelled(&format!("limits.stall_timeout = '2s'\n{links}"));
        let (target, _nodes) = (lab.mock(50), lab.up());
        let [near, mut far] = joined(&lab, &target);
        near.half_close();
        assert_eq!(far.rest(), "");
        SockRef::from(near.stream()).set_linger(Some(Duration::ZERO)).unwrap();
        drop(near);
        eventually("the far end is reset", || far.stream().peer_addr().is_err());
    }
}

fn is_in_fin_wait_2(socket: &TcpStream) -> bool {
    let [own, far] = [socket.local_addr(), socket.peer_addr()].map(|end| end.unwrap().port());
    let row = format!(":{own:04X} 0100007F:{far:04X} 05 ");
    fs::read_to_string("/proc/net/tcp").unwrap().contains(&row)
}

#[test]
fn a_slow_reader_gets_all_from_a_target_that_has_closed() {
    const SIZE: usize = 40_000_000;
    let lab = tunnelled("limits = { heartbeat = '1s', link_timeout = '3s' }");
    let (target, _nodes) = (lab.mock(50), lab.up());
    let [mut near, mut far] = joined(&lab, &target);
    let sending = thread::spawn(move || {
        far.say(vec![b'x'; SIZE]);
        // A lingering close would return too early while another test's fork has a copy of the socket.
        far.stream().shutdown(Shutdown::Write).unwrap();
        eventually("the node has acknowledged the end", || is_in_fin_wait_2(far.stream()));
    });
    let (mut piece, mut total) = ([0; 32 * 1024], 0);
    while !sending.is_finished() {
        total += near.0.read(&mut piece).unwrap();
        thread::sleep(Duration::from_millis(1));
    }
    // The closed socket answers this with a reset, as it would a keepalive probe a minute later.
    near.say("?");
    // The reader's pause is what is tested.
    thread::sleep(Duration::from_millis(1500));
    assert_eq!(total + near.rest().len(), SIZE);
}

#[test]
fn an_idle_stream_lives_until_its_link_is_silent() {
    let lab = tunnelled(
        "limits = { heartbeat = '400ms', link_timeout = '1500ms', stall_timeout = '1s' }",
    );
    let (target, relay) = (lab.mock(50), lab.up_node("B"));
    let ends = lab.start("exec outernet up net.toml --node A --node C");
    let [mut near, mut far] = joined(&lab, &target);
    // The idleness is what is tested.
    thread::sleep(Duration::from_secs(3));
    near.say("awake\n");
    far.hear(&["awake"]);
    relay.signal(Signal::STOP);
    [near, far].into_iter().for_each(is_reset);
    ends.log.wait_for("has been silent for the link_timeout");
}

#[test]
fn a_refused_stream_names_its_cause_and_its_payload_is_never_commands() {
    let lab = tunnelled("nodes.A.app.inbox = 'in'\nnodes.C.apps.box.inbox = 'box'");
    let nodes = lab.up();
    let refused = lab.fill("402 A:2 B:2 C:0 -- cannot reach @50: connection refused");
    for (with, to, replies) in [
        ("stream", "C/svc", ["100", &refused]),
        ("stream", "C/box", ["100", "404 A:2 B:2 C:0 -- only a `tcp` application takes a stream"]),
        ("stream", "NOWHERE", ["100", "301 A"]),
        ("stream what", "C/svc", ["404 -- A does not know*", "404 A -- A does not know*"]),
        ("stream", &"x".repeat(9000), ["100", "403 A -- the TO line is too long"]),
    ] {
        let mut client = lab.connect(0);
        client.ask(format!("VIA:\nWITH:{with}\nTO:{to}\nTO:A\nDATA\npayload.\n"), &["100"]);
        client.hear(&replies);
        assert_eq!(client.rest(), "");
    }
    assert!(lab.inbox("in").is_empty());
    lab.run("outernet send C/svc").fails(1, &["at C: a `tcp` application takes streams"]);
    lab.run("outernet connect C/svc").fails(255, &["at C: cannot reach"]);
    is_refused(&lab, 60);
    nodes.log.wait_for("the forward to C/svc failed: the application failed at C: cannot reach");
}

#[test]
fn streams_count_as_connections_and_get_the_drain_timeout() {
    let lab = tunnelled("limits = { connections = 2, drain_timeout = '3s' }");
    let (target, nodes) = (lab.mock(50), lab.start("exec outernet up net.toml --admin @80"));
    let ([mut near, mut far], lasting) = (joined(&lab, &target), joined(&lab, &target));
    assert_eq!(lab.connect(0).rest(), "403\n");
    is_refused(&lab, 60);
    assert_eq!(lab.metric(r#"open_streams{node="B",port="1"}"#), 2);
    assert_eq!(lab.metric(r#"sent_bytes_total{node="A",port="0"}"#), 2 * "hello\n".len());
    nodes.signal(Signal::TERM);
    eventually("the forward is closed", || TcpStream::connect(lab.address(60)).is_err());
    near.say("last words\n");
    far.hear(&["last words"]);
    nodes.wait().exits(0);
    lasting.into_iter().for_each(is_reset);
}

#[test]
fn a_reload_adds_and_removes_forwards_and_cuts_only_what_it_forbids() {
    let lab = tunnelled("");
    let (target, nodes) = (lab.mock(50), lab.up());
    let [mut near, mut far] = joined(&lab, &target);
    let moved = lab.read("net.toml").replace(&lab.fill("@60"), &lab.fill("@61"));
    lab.write("net.toml", &moved);
    nodes.reload(1);
    assert!(TcpStream::connect(lab.address(60)).is_err());
    let _new = (lab.connect(61), target.accept());
    near.say("still here\n");
    far.hear(&["still here"]);

    lab.write("net.toml", moved + "nodes.A.allow = ['10.0.0.0/8']");
    nodes.reload(2);
    [near, far].into_iter().for_each(is_reset);
    is_refused(&lab, 61);
    nodes.log.wait_for("it is not in the allow list");
}

#[test]
fn a_stream_goes_round_a_dead_relay() {
    let lab = Lab::with(
        "links = [['A:1', 'R:1'], ['A:2', 'S:1'], ['R:2', 'Z:1'], ['S:2', 'Z:2']]\n\
         nodes = { A.address = '@0', R.address = '@10', S.address = '@20', \
         Z = { address = '@30', app = { tcp = '@50', from = ['A'] } } }",
    );
    let (target, _nodes) =
        (lab.mock(50), lab.start("exec outernet up net.toml --node A --node S --node Z"));
    lab.connect(0).ask("VIA:\nWITH:stream\nTO:Z\nearly\n", &["100", "100", "100 A:2 S:2 Z:0"]);
    target.accept().hear(&["early"]);
}
