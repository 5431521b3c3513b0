//! A spare connection that is reset while its relay writes to it.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
    time::Duration,
};

use socket2::SockRef;

use crate::{
    security::certified,
    support::{Lab, TIMEOUT, eventually},
};

/// More than a handshake or an offer has.
const BULK: usize = 4096;

/// Carries the device's connections from `@40` to the relay, and resets each at its first bulk
/// from there.
fn start_resetting_router(lab: &Lab) {
    let (listener, relay) = (TcpListener::bind(lab.address(40)).unwrap(), lab.address(2));
    SockRef::from(&listener).set_read_timeout(Some(TIMEOUT)).unwrap();
    thread::spawn(move || {
        while let Ok((mut device, _)) = listener.accept() {
            let Ok(mut relay) = TcpStream::connect(relay) else { continue };
            SockRef::from(&relay).set_linger(Some(Duration::ZERO)).unwrap();
            let [mut from, mut to] = [&device, &relay].map(|end| end.try_clone().unwrap());
            thread::spawn(move || io::copy(&mut from, &mut to));
            thread::spawn(move || {
                let mut buffer = [0; BULK];
                while let Ok(length @ 1..BULK) = relay.read(&mut buffer) {
                    _ = device.write_all(&buffer[..length]);
                }
                // This ends the other thread, and the last close then resets.
                _ = device.shutdown(Shutdown::Both);
            });
        }
    });
}

/// One TLS write is several socket writes, and the reset falls between two of them in some rounds.
#[test]
fn a_message_that_left_on_an_accepted_tls_spare_before_its_reset_gets_401() {
    let device = "nodes.B.outbound = true\nnodes.B.ports.1.peer = '@40'\nnodes.B.app = 'discard'";
    let lab = certified(2, &format!("tls.dir = 'certs'\n{device}"));
    start_resetting_router(&lab);
    let _nodes = lab.up();
    eventually("B can be reached", || lab.run("outernet trace B").status == Some(0));
    let messages = format!("DATA\n{:1000}.\n", "").repeat(500);
    for round in 0..100 {
        let mut client = lab.session(0, "B");
        client.say(&messages);
        let mut reply = client.line();
        while reply == "100" {
            reply = client.line();
        }
        assert!(reply.starts_with("401"), "round {round}: {reply}");
    }
}
