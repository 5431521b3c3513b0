//! Hosts that are not as usual: an emulated kernel, and a name server that fails.

use std::{
    net::{Ipv4Addr, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::SeqCst},
    },
    thread,
};

use crate::support::{BINARY, Lab, eventually};

#[test]
#[ignore = "needs qemu-user; run with --ignored"]
fn nodes_run_where_the_kernel_says_little_about_a_socket() {
    let lab = Lab::chain(2, "nodes.B.app.inbox = 'in'\nlimits.stall_timeout = '2s'");
    let qemu = format!("qemu-{}", std::env::consts::ARCH);
    let nodes = lab.start(&format!("exec {qemu} {BINARY} up net.toml"));
    // A node asks the kernel about a connection before it calls that stalled.
    lab.session(10, "B").ask("DATA\nunfinished", &["403*"]);
    lab.session(0, "B").ask("DATA\nwhole.\n", &["100"]);
    assert_eq!(lab.inbox("in"), ["whole"]);
    nodes.stop().exits(0);
}

// The codes of a DNS answer.
const NOERROR: u8 = 0;
const SERVFAIL: u8 = 2;
const NXDOMAIN: u8 = 3;
const REFUSED: u8 = 5;
/// No code, but no answer at all.
const SILENCE: u8 = 255;

/// Answers every question with `code`. With `NOERROR`, each name is 127.0.0.1.
fn serve_names(socket: &UdpSocket, code: &AtomicU8) {
    let mut packet = [0; 512];
    while let Ok((length, from)) = socket.recv_from(&mut packet) {
        let code = code.load(SeqCst);
        let mut answer = packet[..length].to_vec();
        let has_address = code == NOERROR && answer.ends_with(&[0, 1, 0, 1]);
        answer[2..8].copy_from_slice(&[0x81, 0x80 | code, 0, 1, 0, has_address.into()]);
        if has_address {
            answer.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 127, 0, 0, 1]);
        }
        if code != SILENCE {
            socket.send_to(&answer, from).unwrap();
        }
    }
}

#[test]
#[ignore = "needs root, for a mount namespace and port 53 on loopback"]
fn a_name_keeps_its_address_while_the_name_server_fails_and_not_once_it_is_gone() {
    let lab = Lab::with("nodes.A = { address = '@0', apps.web.tcp = 'web.test:%50' }");
    let [high, low] = lab.address(0).port().to_be_bytes();
    let server = Ipv4Addr::new(127, 55, high, low);
    let socket = UdpSocket::bind((server, 53)).unwrap();
    let code = Arc::new(AtomicU8::new(SERVFAIL));
    let served = code.clone();
    thread::spawn(move || serve_names(&socket, &served));
    lab.write("resolv.conf", format!("nameserver {server}\noptions timeout:1 attempts:1\n"));
    let _node = lab.start(
        "exec unshare --mount sh -c \
         'mount --bind resolv.conf /etc/resolv.conf && exec outernet up net.toml'",
    );
    // Each stream is a new dial, and so a new lookup.
    let web = lab.mock(50);
    let dial = || {
        let mut client = lab.connect(0);
        client.ask("VIA:\nWITH:stream\nTO:A/web\n", &["100", "100"]);
        let reply = client.line();
        if reply.starts_with("101") {
            web.accept();
        }
        reply
    };
    let first = dial();
    code.store(NOERROR, SeqCst);
    assert_eq!(dial(), "101 A:0");

    // Twelve waits of 250 ms outlast a silent lookup.
    for failure in [SERVFAIL, REFUSED, SILENCE] {
        code.store(failure, SeqCst);
        for _ in 0..12 {
            assert_eq!(dial(), "101 A:0", "with the code {failure}");
        }
    }
    code.store(NXDOMAIN, SeqCst);
    eventually("the name is gone", || dial().ends_with("the name web.test does not resolve"));
    assert!(
        first.ends_with("the lookup of web.test failed: no name server could answer"),
        "{first}"
    );
}
