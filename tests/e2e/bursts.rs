//! Many tunnels that are opened at once, and the keys that their handshakes use.

use std::{
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::Duration,
};

use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256, PKCS_ECDSA_P384_SHA384};
use socket2::SockRef;

use crate::{
    security::{TLS, certified},
    support::{Lab, TIMEOUT, eventually},
};

/// A forwards `@60` through the relay B to `@50`, behind C. Both ends only dial out.
fn fleet(more: &str) -> Lab {
    Lab::chain(
        3,
        &format!(
            "tls.dir = 'certs'\nnodes.A.outbound = true\nnodes.C.outbound = true\n\
             nodes.A.forwards = [{{ listen = '@60', to = 'C/svc' }}]\n\
             nodes.C.apps.svc.tcp = '@50'\n{more}"
        ),
    )
}

/// Opens `count` tunnels at once, and gives how many of them reach the target.
fn open_at_once(lab: &Lab, count: usize) -> usize {
    let target = TcpListener::bind(lab.address(50)).unwrap();
    SockRef::from(&target).listen(4096).unwrap();
    SockRef::from(&target).set_read_timeout(Some(TIMEOUT)).unwrap();
    // It may be dialled more than `count` times, since an offer on a silent spare is made again.
    thread::spawn(move || {
        while let Ok((mut stream, _)) = target.accept() {
            _ = stream.write_all(b"!");
        }
    });
    eventually("the links are up", || lab.run("outernet status").status == Some(0));
    let tunnels: Vec<_> = (0..count).flat_map(|_| TcpStream::connect(lab.address(60))).collect();
    let is_open = |&(mut tunnel): &&TcpStream| {
        tunnel.set_read_timeout(Some(TIMEOUT)).unwrap();
        tunnel.read_exact(&mut [0]).is_ok()
    };
    tunnels.iter().filter(is_open).count()
}

#[test]
fn new_keys_are_p256() {
    let lab = certified(2, TLS);
    for owner in ["A", "outernet-ca"] {
        let key = KeyPair::from_pem(&lab.read(&format!("certs/{owner}.key"))).unwrap();
        assert_eq!(key.algorithm(), &PKCS_ECDSA_P256_SHA256);
    }
}

#[test]
fn two_thousand_tls_tunnels_open_at_once_also_with_p384_keys() {
    let lab = fleet("");
    for owner in ["outernet-ca", "B", "C"] {
        let key = KeyPair::generate_for(&PKCS_ECDSA_P384_SHA384).unwrap();
        lab.write(&format!("certs/{owner}.key"), key.serialize_pem());
    }
    lab.run("outernet certs net.toml").exits(0);
    let nodes = lab.up();
    assert_eq!(open_at_once(&lab, 2000), 2000, "{}", nodes.log.so_far());
}

/// Passes 20 new connections a second from `@40` to `to`. The others wait in its backlog.
fn start_slow_router(lab: &Lab, to: u16) {
    let (listener, to) = (TcpListener::bind(lab.address(40)).unwrap(), lab.address(to));
    SockRef::from(&listener).listen(4096).unwrap();
    SockRef::from(&listener).set_read_timeout(Some(TIMEOUT)).unwrap();
    thread::spawn(move || {
        while let Ok((near, _)) = listener.accept() {
            let Ok(far) = TcpStream::connect(to) else { continue };
            for (from, to) in [(&near, &far), (&far, &near)] {
                let [mut from, mut to] = [from, to].map(|end| end.try_clone().unwrap());
                thread::spawn(move || {
                    _ = io::copy(&mut from, &mut to);
                    _ = to.shutdown(std::net::Shutdown::Write);
                });
            }
            // The rate is what is tested.
            thread::sleep(Duration::from_millis(50));
        }
    });
}

#[test]
fn a_hundred_tunnels_pass_a_router_that_makes_new_connections_wait() {
    for (behind_router, relay) in [("C.ports.1", 12), ("A.ports.2", 11)] {
        let lab = fleet(&format!("nodes.{behind_router}.peer = '@40'"));
        lab.run("outernet certs net.toml").exits(0);
        start_slow_router(&lab, relay);
        let nodes = lab.up();
        assert_eq!(open_at_once(&lab, 100), 100, "{behind_router}: {}", nodes.log.so_far());
    }
}
