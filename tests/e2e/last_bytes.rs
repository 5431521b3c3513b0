//! What an end of a tunnel has sent before its reset still reaches the other end.

use std::{
    io::{ErrorKind, Read, Write},
    thread,
    time::Duration,
};

use socket2::SockRef;

use crate::{
    calls::LINKS,
    streams::{joined, tunnelled},
    support::{Peer, eventually},
};

/// All that can still be read, and how that ends.
fn read_all(peer: &mut Peer) -> (Vec<u8>, Result<(), ErrorKind>) {
    let mut heard = Vec::new();
    let end = peer.0.read_to_end(&mut heard);
    (heard, end.map(drop).map_err(|error| error.kind()))
}

/// Waits until the other side has acknowledged all that `peer` has said, and resets.
fn reset_after_sending(peer: Peer) {
    let [own, far] = [peer.stream().local_addr(), peer.stream().peer_addr()];
    let row =
        format!(":{:04X} 0100007F:{:04X} 01 00000000:", own.unwrap().port(), far.unwrap().port());
    eventually("all is sent", || std::fs::read_to_string("/proc/net/tcp").unwrap().contains(&row));
    SockRef::from(peer.stream()).set_linger(Some(Duration::ZERO)).unwrap();
}

#[test]
fn an_answer_arrives_from_a_server_that_closes_during_an_upload() {
    for links in LINKS {
        let lab = tunnelled(links);
        let (target, _nodes) = (lab.mock(50), lab.up());
        for round in 0..50 {
            let mut ends = joined(&lab, &target);
            ends.swap(0, round % 2);
            let [mut client, mut server] = ends;
            let serving = thread::spawn(move || {
                server.0.read_exact(&mut [0; 100_000]).unwrap();
                server.say("413 too large\n");
            });
            _ = client.stream().write_all(&vec![0; 3_000_000]);
            assert_eq!(read_all(&mut client).0, b"413 too large\n", "round {round}");
            serving.join().unwrap();
        }
    }
}

#[test]
fn a_long_answer_reaches_a_client_that_reads_only_after_its_upload_and_then_comes_the_reset() {
    const ANSWER: usize = 1_000_000;
    for links in LINKS {
        let lab = tunnelled(links);
        let (target, _nodes) = (lab.mock(50), lab.up());
        let [mut client, mut server] = joined(&lab, &target);
        let serving = thread::spawn(move || {
            server.say(vec![b'x'; ANSWER]);
            reset_after_sending(server);
        });
        client.say(vec![0; 50_000_000]);
        let (heard, end) = read_all(&mut client);
        assert_eq!((heard.len(), end), (ANSWER, Err(ErrorKind::ConnectionReset)));
        serving.join().unwrap();
    }
}

#[test]
fn an_end_that_never_reads_the_last_bytes_is_reset_all_the_same() {
    let lab = tunnelled("");
    let (target, _nodes) = (lab.mock(50), lab.up());
    let [client, mut server] = joined(&lab, &target);
    server.say(vec![b'x'; 1_000_000]);
    reset_after_sending(server);
    eventually("the client is reset", || client.stream().peer_addr().is_err());
}
