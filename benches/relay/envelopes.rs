//! A sender and a receiver that are never up together: envelopes beside unsealed stores and NNCP.

use std::{
    io::BufRead,
    net::{Ipv4Addr, SocketAddr},
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{
    client::random_bytes,
    store::{is, pipeline, with_id},
    support::{Fleet, Forwarder, Lab, Process, TIMEOUT, eventually},
    table::{self, Sample, interleave, interleave_present},
    work::MIB,
};

const MESSAGES: usize = 100_000;

/// NNCP takes a process for each.
const NNCP_MESSAGES: usize = 1000;

const LARGE: usize = 512 * MIB;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Load {
    Small,
    Large,
}

pub(crate) fn all() {
    let file = Lab::new();
    file.write("file", random_bytes(LARGE));
    let names = ["Outernet, envelopes", "Outernet, unsealed with TLS", "NNCP"];
    for (load, work) in [
        (Load::Small, "100-byte messages through a relay's store, per second"),
        (Load::Large, "512 MiB through a relay's store, MiB/s"),
    ] {
        let mut peaks = Vec::new();
        let results = interleave_present(&[0, 1, 2], |entrant| {
            let lab = Lab::new();
            lab.run(&format!("ln {} file && sync", file.path("file").display())).exits(0);
            let (seconds, messages) = match entrant {
                0 => (in_envelopes(&lab, load, &mut peaks), MESSAGES),
                1 => (unsealed(&lab, load), MESSAGES),
                _ => (nncp(&lab, load)?, NNCP_MESSAGES),
            };
            if load == Load::Large {
                lab.run("cmp file \"$(find C/in -type f)\"").exits(0);
            }
            Some(if load == Load::Small { messages } else { LARGE / MIB } as f64 / seconds)
        });
        table::print(work, &names, &results, names[1]);
        table::print("The same, peak MiB of either end", &names[..1], &[peaks], "");
    }
    cut_transfer(&file);
}

/// The numbers of the `queue` line in the report of the node at `offset`.
fn queue_at(lab: &Lab, offset: u16) -> Vec<usize> {
    let report = lab.session_with(offset, "status", "").0.lines().map(Result::unwrap);
    let line = report.filter_map(|line| line.strip_prefix("queue ").map(String::from)).next();
    line.unwrap_or_default().split_whitespace().map(|number| number.parse().unwrap()).collect()
}

/// Looks seldom enough to leave the cores to the nodes. The pause is fixed, since it is timed too.
fn until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT, "the leg never ended");
        sleep(Duration::from_millis(20));
    }
}

/// Queues the load at `@0` for C, and gives the number of messages.
fn send(lab: &Lab, load: Load) -> usize {
    if load == Load::Large {
        lab.run("outernet send --queue C/files file").exits(0);
        return 1;
    }
    let mut peer = lab.session_with(0, "hold", "C/sink");
    pipeline(&mut peer, 4000, with_id, is("102"), |count, _| count < MESSAGES);
    MESSAGES
}

/// HQ and R1, with a device C that has joined and is off.
fn found(fleet: &Fleet<'_>, relay_keys: &str) -> (Process, Process) {
    let hq = fleet.found("apps.sink = 'discard'\napps.files.inbox = 'in'");
    fleet.edit(|file| {
        let file = file.replace("[nodes.HQ]", "[nodes.HQ]\naddress = '@0'");
        file.replace("[nodes.R1]", &format!("[nodes.R1]\n{relay_keys}"))
    });
    fleet.at_hq("apply").exits(0);
    let (relay, device) = (fleet.add("R1"), fleet.add("C"));
    fleet.settle();
    device.stop().exits(0);
    (hq, relay)
}

/// The seconds of three legs: to the relay, to the device, and the receipts' way to HQ.
fn in_envelopes(lab: &Lab, load: Load, peaks: &mut Vec<Sample>) -> f64 {
    let fleet = Fleet::on_loopback(lab);
    let (hq, _relay) = found(&fleet, "");
    let start = Instant::now();
    let count = send(lab, load);
    until(|| queue_at(lab, 0).get(5) == Some(&count));
    let (to_relay, peak) = (start.elapsed(), hq.memory("VmHWM"));
    drop(hq);

    let envelopes = fleet.queue("R1").len();
    let start = Instant::now();
    let device = fleet.up("C");
    until(|| fleet.queue("R1").iter().filter(|entry| entry["origin"] == "C").count() == envelopes);
    let to_device = start.elapsed();
    peaks.push(peak.max(device.memory("VmHWM")).into());
    drop(device);

    let start = Instant::now();
    let _hq = fleet.up("HQ");
    until(|| queue_at(lab, 0).get(6) == Some(&count));
    (to_relay + to_device + start.elapsed()).as_secs_f64()
}

/// The same with no seal, where the relay's store takes the messages over and no receipt follows.
fn unsealed(lab: &Lab, load: Load) -> f64 {
    lab.set_network(&crate::support::chain(
        3,
        "tls.dir = 'certs'\nnodes.A.store = 'a'\nnodes.B.store = 'b'\nnodes.C.store = 'c'\n\
         nodes.A.outbound = true\nnodes.C.outbound = true\n\
         nodes.C.apps = { sink = 'discard', files.inbox = 'C/in' }",
    ));
    lab.run("outernet certs net.toml").exits(0);
    let (_relay, sender) = (lab.up_node("B"), lab.up_node("A"));
    eventually("B can be reached", || lab.run("outernet trace B").status == Some(0));
    let start = Instant::now();
    send(lab, load);
    until(|| queue_at(lab, 0).first() == Some(&0));
    let to_relay = start.elapsed();
    drop(sender);

    let start = Instant::now();
    let _receiver = lab.up_node("C");
    until(|| queue_at(lab, 10).first() == Some(&0));
    (to_relay + start.elapsed()).as_secs_f64()
}

/// A sends to C by way of B, whose daemon both call. `None` if NNCP is not installed.
fn nncp(lab: &Lab, load: Load) -> Option<f64> {
    lab.run("nncp-cfgnew -version").status.filter(|status| *status == 0)?;
    configure_nncp(lab);
    let _daemon = Process::spawn(lab.shell("exec nncp-daemon -cfg B.hjson -quiet -bind @1"));
    eventually("it listens", || std::net::TcpStream::connect(lab.address(1)).is_ok());
    let queue = match load {
        Load::Large => "nncp-file -cfg A.hjson -quiet file C:".into(),
        Load::Small => {
            lab.write("small", "x".repeat(100));
            format!(
                "for n in $(seq {NNCP_MESSAGES}); do nncp-file -cfg A.hjson -quiet small C:$n; done"
            )
        }
    };
    let start = Instant::now();
    lab.run(&queue).exits(0);
    // A call stays open after its last packet, so it is ended once the sender's spool is empty.
    let is_sent =
        |spool: &str| lab.run(&format!("find {spool} -path '*/tx/*' -type f")).out.is_empty();
    for (caller, sender, tosser) in [("A", "A", "B"), ("C", "B", "C")] {
        let _call =
            Process::spawn(lab.shell(&format!("exec nncp-call -cfg {caller}.hjson -quiet B")));
        until(|| is_sent(sender));
        lab.run(&format!("nncp-toss -cfg {tosser}.hjson -quiet")).exits(0);
    }
    let seconds = start.elapsed().as_secs_f64();
    assert_eq!(lab.list("C/in").len(), if load == Load::Small { NNCP_MESSAGES } else { 1 });
    Some(seconds)
}

fn configure_nncp(lab: &Lab) {
    let keys = ["A", "B", "C"].map(|_| {
        let text = lab.run("nncp-cfgnew -nocomments").exits(0);
        let fields = text.lines().filter_map(|line| line.trim().split_once(": "));
        let keys =
            fields.filter(|(key, _)| *key == "id" || key.ends_with("pub") || key.ends_with("prv"));
        keys.map(|(key, value)| (key.to_owned(), Value::from(value)))
            .collect::<serde_json::Map<_, _>>()
    });
    let public = |node: usize| {
        Value::from_iter(keys[node].clone().into_iter().filter(|(key, _)| !key.ends_with("prv")))
    };
    for (own, name) in ["A", "B", "C"].into_iter().enumerate() {
        let mut neighbours =
            json!({ "self": public(own), "A": public(0), "B": public(1), "C": public(2) });
        neighbours["A"]["incoming"] = json!(lab.path("C/in"));
        neighbours["B"]["addrs"] = json!({ "main": lab.fill("@1") });
        if name == "A" {
            neighbours["C"]["via"] = json!(["B"]);
        }
        neighbours.as_object_mut().unwrap().remove(name);
        let file = json!({
            "spool": lab.path(name),
            "log": lab.path(&format!("{name}.log")),
            "self": keys[own],
            "neigh": neighbours,
        });
        lab.write(&format!("{name}.hjson"), file.to_string());
    }
    lab.run("mkdir -p A B C/in").exits(0);
}

fn cut_transfer(file: &Lab) {
    let results = interleave(&[()], |()| {
        let lab = Lab::new();
        let behind = SocketAddr::from((Ipv4Addr::new(127, 0, 0, 2), lab.address(1).port()));
        let link = Forwarder::start(lab.address(1), behind);
        let fleet = Fleet::on_loopback(&lab);
        let (hq, _relay) = found(&fleet, "bind = '127.0.0.2'");
        let before = link.carried();
        link.cut_after(LARGE / 4 * 3);
        fleet.at_hq(&format!("send --queue C/files {}", file.path("file").display())).exits(0);
        until(|| queue_at(&lab, 0).get(5) == Some(&1));
        drop(hq);
        let to_relay = link.carried() - before;
        Sample::from(to_relay as f64 / LARGE as f64)
    });
    let work =
        "Bytes carried for an envelope of 512 MiB that is cut at three quarters, to its size";
    table::print(work, &["Outernet"], &results, "");
}
