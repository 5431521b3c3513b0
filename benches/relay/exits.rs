//! SOCKS through an exit beside `ssh -J -D`, and what an idle device sends and receives.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use crate::{
    client::{self, RUN, random_bytes, runtime},
    sink,
    store::Bastion,
    support::{Fleet, Lab, Process, eventually},
    table::{self, interleave_present},
    work::{MIB, confirmed},
};

const NETWORK: &str =
    "tls.sealed = true\nnodes.C.apps.lan = { reach = ['127.0.0.1'], from = ['A'] }\n";
const NAMES: [&str; 2] = ["`connect --socks`, sealed", "`ssh -J -D`"];
const PAGE: usize = 4096;

pub(crate) fn all() {
    compare("Bulk through SOCKS, MiB/s", Duration::ZERO, bulk);
    let web = serve_pages();
    let work = "200 fetches of 4 KiB through SOCKS, six at a time, at 40 ms, per second";
    compare(work, Duration::from_millis(40), |server| fetches(server, web));
}

/// Each round has a new SOCKS server, which is timed from when it listens.
fn compare(work: &str, round_trip: Duration, measure: impl Fn(SocketAddr) -> f64) {
    let bastion = Bastion::with(round_trip, NETWORK);
    let lab = &bastion.lab;
    let ssh = bastion.has_rsync().then_some("exec ssh -F ssh/config -J bastion -N -D @70 target");
    let results =
        interleave_present(&[Some("exec outernet connect --socks @70 C/lan"), ssh], |script| {
            let _server = Process::spawn(lab.shell((*script)?));
            eventually("it listens", || TcpStream::connect(lab.address(70)).is_ok());
            Some(measure(lab.address(70)))
        });
    table::print(work, &NAMES, &results, NAMES[1]);
}

/// A connection to a port on loopback.
fn through(server: SocketAddr, port: u16) -> TcpStream {
    let (mut stream, mut reply) = (TcpStream::connect(server).unwrap(), [0; 10]);
    stream.set_nodelay(true).unwrap();
    stream.write_all(&[5, 1, 0]).unwrap();
    stream.read_exact(&mut reply[..2]).unwrap();
    stream.write_all(&[&[5, 1, 0, 1, 127, 0, 0, 1][..], &port.to_be_bytes()].concat()).unwrap();
    stream.read_exact(&mut reply).unwrap();
    assert_eq!(reply[1], 0);
    stream
}

fn bulk(server: SocketAddr) -> f64 {
    let mut stream = through(server, sink::address().port());
    stream.write_all(b"TO:SINK\n").unwrap();
    stream.read_exact(&mut [0; 4]).unwrap();
    stream.set_nonblocking(true).unwrap();
    let load = confirmed(random_bytes(MIB), 1, 64);
    let (mib, seconds) = runtime().block_on(async {
        let session = tokio::net::TcpStream::from_std(stream).unwrap().into_split();
        client::run_for(RUN, &load, vec![session]).await
    });
    mib / seconds
}

/// Gives the port of a server that answers one request on each connection.
fn serve_pages() -> u16 {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            thread::spawn(move || {
                stream.read_exact(&mut [0; 100]).and_then(|()| stream.write_all(&[0; PAGE]))
            });
        }
    });
    port
}

fn fetches(server: SocketAddr, web: u16) -> f64 {
    const FETCHES: usize = 200;
    let (begun, start) = (AtomicUsize::new(0), Instant::now());
    let fetch = || {
        while begun.fetch_add(1, Relaxed) < FETCHES {
            let mut stream = through(server, web);
            stream.write_all(&[0; 100]).unwrap();
            stream.read_exact(&mut [0; PAGE]).unwrap();
        }
    };
    thread::scope(|scope| (0..6).for_each(|_| _ = scope.spawn(fetch)));
    FETCHES as f64 / start.elapsed().as_secs_f64()
}

/// Three fleets at once, since each takes a quarter of an hour and next to no CPU.
pub(crate) fn metered() {
    let names = ["all is up", "the owner is off", "one relay is off"];
    let results = thread::scope(|scope| {
        [0, 1, 2]
            .map(|case| scope.spawn(move || idle_month(case)))
            .map(|run| vec![run.join().unwrap().into()])
    });
    table::print("An idle device with two relays, MB in 30 days", &names, &results, "");
}

fn idle_month(case: u8) -> f64 {
    const TO_SETTLE: Duration = Duration::from_secs(240);
    const COUNTED: Duration = Duration::from_secs(600);
    let lab = Lab::new();
    let fleet = Fleet::behind_nat(&lab);
    let (core, _device) = (fleet.with_relays(""), fleet.add("edge"));
    fleet.settle();
    match case {
        1 => _ = core.hq.stop(),
        2 => _ = core.r2.stop(),
        _ => {}
    }
    let count = || {
        let counters =
            "cat /sys/class/net/lan/statistics/rx_bytes /sys/class/net/lan/statistics/tx_bytes";
        let counts = fleet.run("edge", counters).exits(0);
        counts.lines().map(|count| count.parse::<f64>().unwrap()).sum::<f64>()
    };
    sleep(TO_SETTLE);
    let before = count();
    sleep(COUNTED);
    (count() - before) / COUNTED.as_secs_f64() * 30.0 * 86_400.0 / 1e6
}
