//! The loads that relays are compared on.

use std::{
    fs::File,
    io::{Read, Write},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use socket2::SockRef;

use crate::{
    client::{self, Load, RUN, connect, message, random_bytes, runtime},
    contenders::{Kind, RELEASED, Relay},
    support::{Lab, Peer},
    table::{self, Sample, interleave, interleave_present, percentile},
};

pub(crate) const MIB: usize = 1 << 20;
const RELAYS: [Kind; 5] =
    [Kind::Direct, Kind::Outernet, Kind::OuternetWithAdmin, Kind::Released, Kind::Haproxy];

/// Starts each kind of relay, and prints one figure of its measurements for each of `works`.
pub(crate) fn compare<const N: usize>(
    works: [&str; N],
    kinds: &[Kind],
    hops: u8,
    baseline: Kind,
    measure: impl Fn(&Relay) -> [Sample; N],
) {
    let relays: Vec<_> = kinds.iter().map(|&kind| Relay::start(kind, hops)).collect();
    let results = interleave(&relays, |relay| relay.as_ref().map(&measure));
    let names: Vec<_> = kinds.iter().map(|kind| kind.name()).collect();
    for (index, work) in works.into_iter().enumerate() {
        let column = |rounds: &Vec<Option<[Sample; N]>>| {
            rounds.iter().flatten().map(|samples| samples[index]).collect()
        };
        table::print(
            work,
            &names,
            &results.iter().map(column).collect::<Vec<_>>(),
            baseline.name(),
        );
    }
}

/// Messages of `size` bytes for each second.
pub(crate) fn rate(relay: &Relay, load: &Arc<Load>, connections: usize, size: usize) -> Sample {
    runtime().block_on(async {
        let mut sessions = Vec::new();
        for _ in 0..connections {
            sessions.push(relay.session().await);
        }
        let before = relay.cpu_seconds();
        let (messages, seconds) = client::run(load, sessions).await;
        let cpu = (relay.cpu_seconds() - before) / (messages * size as f64 / (1024 * MIB) as f64);
        Sample {
            value: messages / seconds,
            cpu_per_gib: (relay.kind != Kind::Direct).then_some(cpu),
        }
    })
}

pub(crate) fn confirmed(plain: Vec<u8>, in_a_batch: usize, window: usize) -> Arc<Load> {
    Arc::new(Load::new(&message(plain), in_a_batch, window, b"100\n"))
}

pub(crate) fn bulk() {
    let load = confirmed(random_bytes(MIB), 1, 64);
    compare(["1 MiB random bodies, MiB/s"], &RELAYS, 1, Kind::Haproxy, |relay| {
        [rate(relay, &load, 1, MIB)]
    });
}

pub(crate) fn small() {
    const BATCH: usize = 2048;
    const WINDOW: usize = 32 * BATCH;
    let load = confirmed(random_bytes(64), BATCH, WINDOW);
    let [publish, deliver] = ["PUB s 64", "MSG s 1 64"]
        .map(|head| [head.as_bytes(), b"\r\n", &random_bytes(64), b"\r\n"].concat());
    let nats = Arc::new(Load::new(&publish, BATCH, WINDOW, &deliver).unchecked());
    let kinds = [&RELAYS[..], &[Kind::Nats]].concat();
    compare(["64-byte messages, pipelined, per second"], &kinds, 1, Kind::Nats, |relay| {
        [rate(relay, if relay.kind == Kind::Nats { &nats } else { &load }, 1, 64)]
    });
}

/// The microseconds of each round trip of one small message.
pub(crate) fn round_trips(client: &mut Peer) -> Vec<f64> {
    let (wire, start, mut times) = (message(random_bytes(64)), Instant::now(), Vec::new());
    while start.elapsed() < RUN {
        let (sent, mut reply) = (Instant::now(), [0; 4]);
        client.say(&wire);
        client.0.read_exact(&mut reply).unwrap();
        times.push(sent.elapsed().as_secs_f64() * 1e6);
        assert_eq!(&reply, b"100\n");
    }
    times
}

pub(crate) fn round_trip() {
    let works = ["Round trip through three, p50, µs", "The same, p99, µs"];
    compare(works, &RELAYS, 3, Kind::Haproxy, |relay| {
        let mut client = Peer::connect(relay.entrance);
        client.ask("TO:SINK\n", &["100"]);
        let times = round_trips(&mut client);
        [0.5, 0.99].map(|share| percentile(times.iter().copied(), share).unwrap().into())
    });
}

pub(crate) fn busy() {
    let loads = [confirmed(random_bytes(4096), 1, 1), confirmed(random_bytes(4096), 16, 32)];
    let works =
        ["256 connections, 4 KiB, one at a time, per second", "The same, 32 in flight on each"];
    compare(works, &RELAYS, 1, Kind::Haproxy, |relay| {
        loads.each_ref().map(|load| rate(relay, load, 256, 4096))
    });
}

pub(crate) fn idle() {
    const SESSIONS: usize = 5000;
    let wire = message(random_bytes(64));
    let open = |relay: &Relay| {
        let mut client = Peer::connect(relay.entrance);
        SockRef::from(client.stream()).set_linger(Some(Duration::ZERO)).unwrap();
        client.ask([b"TO:SINK\n", &wire[..]].concat(), &["100", "100"]);
        client
    };
    compare(
        ["Memory for each of 5,000 idle sessions, KiB"],
        &RELAYS[1..],
        1,
        Kind::Haproxy,
        |running| {
            // A fresh process, because a used one has freed memory to spare.
            let relay = Relay::start(running.kind, 1).unwrap();
            let _warm: Vec<_> = (0..10).map(|_| open(&relay)).collect();
            let before = relay.memory_mib("RssAnon");
            let _sessions: Vec<_> = (0..SESSIONS).map(|_| open(&relay)).collect();
            [((relay.memory_mib("RssAnon") - before) * 1024.0 / SESSIONS as f64).into()]
        },
    );
}

pub(crate) fn churn() {
    let wire = [b"TO:SINK\n", &message(random_bytes(64))[..]].concat();
    let load = Arc::new(Load::new(&wire, 1, 1, b"100\n100\n"));
    let works = [
        "A new `TO` for each message, per second",
        "A new connection for each message, per second",
    ];
    compare(works, &RELAYS, 1, Kind::Haproxy, |relay| {
        let (start, mut count) = (Instant::now(), 0.0);
        while start.elapsed() < RUN / 2 {
            Peer::connect(relay.entrance).ask(&wire, &["100", "100"]);
            count += 1.0;
        }
        let connections = count / start.elapsed().as_secs_f64();
        [rate(relay, &load, 1, 64).value.into(), connections.into()]
    });
}

pub(crate) fn tls() {
    let (bulk, small) =
        (confirmed(random_bytes(MIB), 1, 64), confirmed(random_bytes(64), 2048, 65_536));
    let works = ["Two nodes, 1 MiB bodies, MiB/s", "Two nodes, 64-byte messages, per second"];
    let kinds = [
        Kind::Outernet,
        Kind::Released,
        Kind::OuternetWithTls,
        Kind::ReleasedWithTls,
        Kind::HaproxyWithTls,
    ];
    compare(works, &kinds, 2, Kind::HaproxyWithTls, |relay| {
        [rate(relay, &bulk, 1, MIB), rate(relay, &small, 1, 64)]
    });
}

pub(crate) fn inbox() {
    const SENDERS: usize = 32;
    let load = Arc::new(Load::new(&message(random_bytes(64)), 1, 1, b"101\n"));
    let through_node = |lab: &Lab, program: &str| {
        let _node = lab.start(&format!("exec {program} up net.toml"));
        runtime().block_on(async {
            let mut sessions = Vec::new();
            for _ in 0..SENDERS {
                sessions.push(connect(lab.address(0), "TO:A\n", "101\n").await.into_split());
            }
            let (messages, seconds) = client::run(&load, sessions).await;
            messages / seconds
        })
    };
    let bare = |lab: &Lab, threads: usize| {
        let start = Instant::now();
        let store = |name: String| {
            let mut file = File::create_new(lab.path(&name)).unwrap();
            file.write_all(&[0; 64]).and_then(|()| file.sync_all()).unwrap();
            File::open(lab.path("")).unwrap().sync_all().unwrap();
        };
        let work = |thread| {
            (0..)
                .take_while(|_| start.elapsed() < RUN)
                .map(|number| store(format!("{thread}-{number}")))
                .fold(0.0, |count, ()| count + 1.0)
        };
        let stored: f64 = thread::scope(|scope| {
            let threads: Vec<_> =
                (0..threads).map(|thread| scope.spawn(move || work(thread))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        stored / start.elapsed().as_secs_f64()
    };
    let names = ["Outernet", "last release", "write and sync", "the same, 32 threads"];
    let results = interleave_present(&[0, 1, 2, 3], |entrant| {
        let lab = Lab::chain(1, "nodes.A.app.inbox = 'in'");
        Some(match entrant {
            0 => through_node(&lab, "outernet"),
            1 => through_node(&lab, RELEASED.as_ref()?),
            2 => bare(&lab, 1),
            _ => bare(&lab, SENDERS),
        })
    });
    table::print("Synced inbox, 32 senders, per second", &names, &results, names[2]);
}
