//! How soon traffic goes round a failure, and what links that only dial out cost.

use std::{
    thread,
    time::{Duration, Instant},
};

use rustix::process::Signal;

use crate::{
    client::random_bytes,
    contenders::{Kind, RELEASED},
    growth::{each, loopback_host, start_with},
    support::{BINARY, Lab, Peer, TIMEOUT, eventually},
    table::{self, Sample, interleave, interleave_present, percentile},
    work::{MIB, compare, confirmed, rate, round_trips},
};

pub(crate) fn all() {
    failover();
    against_the_dial();
    idle_hub();
    start();
}

/// Sends a new `TO` and a message. Gives the path, if the message was confirmed.
fn try_message(client: &mut Peer, destination: &str) -> Option<String> {
    client.say(format!("TO:{destination}\n"));
    let path = client.line().strip_prefix("100 ")?.to_owned();
    client.say("DATA\nhello.\n");
    (client.line() == "100").then_some(path)
}

fn client_with_paths(lab: &Lab) -> Peer {
    let mut client = lab.connect(0);
    client.ask("VIA:\n", &["100"]);
    client
}

/// The milliseconds from `signal` to the preferred relay until a message is confirmed by the other.
fn time_to_go_round(signal: Signal, heartbeat: Duration) -> f64 {
    let lab = Lab::with(&format!(
        "links = [['A:1', 'R1:1'], ['A:2', 'R2:1'], ['R1:2', 'Z:1'], ['R2:2', 'Z:2']]
         limits.heartbeat = '{heartbeat:?}'\nnodes.A.address = '@0'\nnodes.R1.address = '@10'
         nodes.R2.address = '@20'\nnodes.Z = {{ address = '@30', app = 'discard' }}"
    ));
    let [_z, _spare, preferred, _a] = ["Z", "R2", "R1", "A"].map(|name| lab.up_node(name));
    let mut client = client_with_paths(&lab);
    let mut is_confirmed_by =
        |relay| try_message(&mut client, "Z").is_some_and(|path| path.contains(relay));
    eventually("the first relay carries messages", || is_confirmed_by("R1"));
    // The fault falls at a random phase of the heartbeat.
    thread::sleep(heartbeat.mul_f64(1.0 + fastrand::f64()));

    let start = Instant::now();
    preferred.signal(signal);
    while !is_confirmed_by("R2") {
        assert!(start.elapsed() < TIMEOUT, "no message went round");
    }
    start.elapsed().as_secs_f64() * 1e3
}

/// The end of each row's range is its worst round.
fn failover() {
    let (usual, fast) = (Duration::from_secs(1), Duration::from_millis(200));
    let faults = [(Signal::KILL, usual), (Signal::STOP, usual), (Signal::STOP, fast)];
    let times =
        interleave(&faults, |&(signal, heartbeat)| time_to_go_round(signal, heartbeat).into());
    let names = ["killed", "silent", "silent, 200 ms heartbeat"];
    table::print("First confirmed message after a relay fails, ms", &names, &times, "");
}

fn against_the_dial() {
    let load = confirmed(random_bytes(MIB), 1, 64);
    let tables = [
        ("Two nodes", [Kind::Outernet, Kind::Outbound]),
        ("Two nodes with TLS", [Kind::OuternetWithTls, Kind::OutboundWithTls]),
    ];
    for (nodes, kinds) in tables {
        let [bulk, trip] =
            ["1 MiB bodies, MiB/s", "round trip, p50, µs"].map(|work| format!("{nodes}, {work}"));
        compare([&bulk, &trip], &kinds, 2, kinds[0], |relay| {
            let mut client = Peer::connect(relay.entrance);
            client.ask("TO:SINK\n", &["100"]);
            let trip = percentile(round_trips(&mut client), 0.5).unwrap();
            [rate(relay, &load, 1, MIB), trip.into()]
        });
    }
}

fn idle_hub() {
    /// A debug build is too slow for a thousand handshakes at once.
    const DEVICES: usize = if cfg!(debug_assertions) { 50 } else { 1000 };
    const WATCH: Duration = Duration::from_secs(20);
    /// The connections that the first messages used are closed by then.
    const SETTLING: Duration = Duration::from_secs(12);

    let links = each(DEVICES, |device| format!("['HUB:{}', 'D{device}:1'],\n", device + 1));
    let devices = each(DEVICES, |device| {
        let host = loopback_host(device);
        format!(
            "nodes.D{device} = {{ address = '{host}:%10', outbound = true, app = 'discard' }}\n"
        )
    });
    let lab = Lab::with(&format!(
        "links = [{links}]\ntls.dir = 'certs'\n\
         nodes.HUB = {{ address = '@0', single_port = true }}\n{devices}"
    ));
    lab.run("outernet certs net.toml").exits(0);
    let hub = lab.up_node("HUB");
    let flags = each(DEVICES, |device| format!(" --node D{device}"));
    let _devices = lab.start(&format!("exec outernet up net.toml{flags}"));
    let reach_all = || {
        let mut client = client_with_paths(&lab);
        for name in (0..DEVICES).map(|device| format!("D{device}")) {
            eventually("the device has dialled in", || try_message(&mut client, &name).is_some());
        }
    };
    reach_all();
    thread::sleep(SETTLING);

    let logged = hub.log.so_far().len();
    let watch = |_| {
        let (start, before) = (Instant::now(), hub.cpu_seconds());
        thread::sleep(WATCH);
        [hub.memory("VmRSS"), (hub.cpu_seconds() - before) / start.elapsed().as_secs_f64() * 100.0]
    };
    let rounds: Vec<_> = (0..table::rounds().min(3)).map(watch).collect();
    assert_eq!(&hub.log.so_far()[logged..], "", "the hub was not idle");
    reach_all();
    let memory = format!("An idle hub with {DEVICES} outbound TLS neighbours, MiB");
    let works = [&memory, "The same, % of a core"];
    for (index, work) in works.into_iter().enumerate() {
        let samples = rounds.iter().map(|round| Sample::from(round[index])).collect();
        table::print(work, &["Outernet"], &[samples], "");
    }
}

fn start() {
    let times = interleave_present(&[Some(BINARY), RELEASED.as_deref()], |program| {
        Some(start_with((*program)?, 1000)[0] * 1e3)
    });
    let names = ["Outernet", "last release"];
    table::print("`up` on 1,000 nodes, until it listens, ms", &names, &times, names[1]);
}
