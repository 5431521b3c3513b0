//! Sealed sessions through one relay to an outbound device, beside TLS on each link.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use rustix::process::Signal;
use socket2::SockRef;

use crate::{
    client::{self, RUN, connect, random_bytes, runtime},
    sink,
    support::{Lab, Peer, Process, eventually},
    table::{self, Sample, interleave, percentile},
    tunnels::push,
    work::{confirmed, round_trips},
};

const NAMES: [&str; 2] = ["sealed", "TLS on each link"];

pub(crate) fn all() {
    speed();
    long_round_trip();
    pauses();
    idle();
}

/// A, the relay R and the device C, each a process. The file has a second relay, which is not started.
struct Nodes {
    first: Process,
    relay: Process,
    last: Process,
    lab: Lab,
}

impl Nodes {
    fn start(is_sealed: bool, more: &str) -> Self {
        let sink = sink::address();
        let lab = Lab::with(&format!(
            "links = [['A:1', 'R:1'], ['R:2', 'C:1'], ['A:2', 'SPARE:1'], ['SPARE:2', 'C:2']]
             tls = {{ dir = 'certs', sealed = {is_sealed} }}
             nodes.A.address = '@0'
             nodes.A.forwards = [{{ listen = '@60', to = 'C/sink' }}, {{ listen = '@61', to = 'C/mock' }}]
             nodes.R.address = '@10'
             nodes.SPARE.address = '@20'
             nodes.C.address = '@30'
             nodes.C.outbound = true
             nodes.C.app = 'discard'
             nodes.C.apps = {{ sink.tcp = '{sink}', mock.tcp = '@50', files.inbox = 'in' }}
             {more}"
        ));
        lab.run("outernet certs net.toml").exits(0);
        let [relay, last, first] = ["R", "C", "A"].map(|name| lab.up_node(name));
        eventually("C can be reached", || lab.run("outernet trace C").status == Some(0));
        Self { first, relay, last, lab }
    }

    /// MiB for each second, and the relay's CPU seconds for each GiB.
    fn tunnel(&self, time: Duration) -> [f64; 2] {
        let before = self.relay.cpu_seconds();
        let (mib, seconds) = push(self.lab.address(60), time);
        [mib / seconds, (self.relay.cpu_seconds() - before) * 1024.0 / mib]
    }

    fn file(&self) -> f64 {
        let start = Instant::now();
        self.lab.run("outernet send C/files big").exits(0);
        let seconds = start.elapsed().as_secs_f64();
        for name in self.lab.list("in").iter().filter(|name| !name.starts_with('.')) {
            fs::remove_file(self.lab.path("in").join(name)).unwrap();
        }
        512.0 / seconds
    }

    fn small_messages(&self) -> f64 {
        let load = confirmed(random_bytes(64), 2048, 65_536);
        let (messages, seconds) = runtime().block_on(async {
            let session = connect(self.lab.address(0), "TO:C\n", "100\n").await.into_split();
            client::run(&load, vec![session]).await
        });
        messages / seconds
    }

    fn round_trip(&self) -> f64 {
        let mut client = self.lab.connect(0);
        client.ask("TO:C\n", &["100"]);
        percentile(round_trips(&mut client), 0.5).unwrap()
    }
}

fn print<const N: usize>(works: [&str; N], results: &[Vec<[f64; N]>]) {
    for (index, work) in works.into_iter().enumerate() {
        let column = |rounds: &Vec<[f64; N]>| rounds.iter().map(|all| all[index].into()).collect();
        table::print(work, &NAMES, &results.iter().map(column).collect::<Vec<_>>(), NAMES[1]);
    }
}

fn speed() {
    let both = [true, false].map(|is_sealed| Nodes::start(is_sealed, ""));
    for nodes in &both {
        nodes.lab.run("head -c 512M /dev/urandom > big; sync big").exits(0);
    }
    let works = [
        "A tunnel to a device, MiB/s",
        "The relay's CPU for it, s/GiB",
        "512 MiB into the device's inbox, MiB/s",
        "64-byte messages to the device, pipelined, per second",
        "Round trip to the device, p50, µs",
    ];
    let results = interleave(&both, |nodes| {
        let [rate, cpu] = nodes.tunnel(RUN);
        [rate, cpu, nodes.file(), nodes.small_messages(), nodes.round_trip()]
    });
    print(works, &results);
}

fn long_round_trip() {
    let fault = "faults = [{ link = 'A:1', delay = '50ms' }]";
    let both = [true, false].map(|is_sealed| Nodes::start(is_sealed, fault));
    let results = interleave(&both, |nodes| [RUN, 5 * RUN].map(|time| nodes.tunnel(time)[0]));
    print(["A new tunnel at a 100 ms round trip, for 1 s, MiB/s", "The same, for 5 s"], &results);
}

/// The longest wait for a line, in milliseconds, while the relay gets `signal`.
fn pause(signal: Signal, heartbeat: &str) -> Sample {
    let nodes = Nodes::start(true, &format!("limits.heartbeat = '{heartbeat}'"));
    let (lab, target) = (&nodes.lab, nodes.lab.mock(50));
    let (mut near, mut far) = (lab.connect(61), target.accept());
    let _spare = lab.up_node("SPARE");
    eventually("all links are up", || lab.run("outernet status").status == Some(0));
    let longest = thread::scope(|scope| {
        let signalling = scope.spawn(|| {
            thread::sleep(Duration::from_millis(100));
            nodes.relay.signal(signal);
            thread::sleep(Duration::from_millis(200));
        });
        let mut longest = Duration::ZERO;
        while !signalling.is_finished() {
            let start = Instant::now();
            near.say("there\n");
            far.hear(&["there"]);
            far.say("back\n");
            near.hear(&["back"]);
            longest = longest.max(start.elapsed());
        }
        longest
    });
    nodes.first.log.wait_for("has moved to a new path");
    (longest.as_secs_f64() * 1e3).into()
}

fn pauses() {
    let cases = [
        ("killed", Signal::KILL, "1s"),
        ("stopped for an upgrade", Signal::TERM, "1s"),
        ("frozen", Signal::STOP, "1s"),
        ("frozen, with a 250 ms heartbeat", Signal::STOP, "250ms"),
    ];
    let results = interleave(&cases, |&(_, signal, heartbeat)| pause(signal, heartbeat));
    let work = "The pause in a sealed tunnel when its relay is lost, ms";
    table::print(work, &cases.map(|(name, ..)| name), &results, "");
}

fn idle() {
    const TUNNELS: usize = 1000;
    let results = interleave(&[true, false], |&is_sealed| {
        let Nodes { first, relay, last, lab } = &Nodes::start(is_sealed, "");
        let target = lab.mock(50);
        let open = |_| {
            let mut ends: [Peer; 2] = [lab.connect(61), target.accept()];
            SockRef::from(ends[0].stream()).set_linger(Some(Duration::ZERO)).unwrap();
            for end in &mut ends {
                end.say("hello\n");
            }
            for end in &mut ends {
                end.hear(&["hello"]);
            }
            ends
        };
        let memory = || [first, relay, last].map(|node| node.memory("RssAnon"));
        let _warm: Vec<_> = (0..10).map(open).collect();
        let before = memory();
        let _tunnels: Vec<_> = (0..TUNNELS).map(open).collect();
        let after = memory();
        [0, 1, 2].map(|node| (after[node] - before[node]) * 1024.0 / TUNNELS as f64)
    });
    let works = [
        "Each of 1,000 idle tunnels at the first node, KiB",
        "The same at the relay",
        "The same at the last node",
    ];
    print(works, &results);
}
