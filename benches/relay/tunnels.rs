//! Tunnels and calls through a middle node, beside HAProxy and OpenSSH.

use std::{
    env,
    fs::File,
    io::{self, Read},
    net::{SocketAddr, TcpStream},
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use crate::{
    client::{self, RUN, connect, random_bytes, runtime},
    contenders::{Kind, RELEASED, Relay},
    sink,
    support::{Lab, Process, Sshd, eventually},
    table::{self, Sample, interleave, percentile},
    work::{MIB, confirmed, rate},
};

const TLS: &str = "tls.dir = 'certs'";
const SSH: &str = "exec ssh -F ssh/config -J bastion";

pub(crate) fn all() {
    plain();
    encrypted();
    call();
    memory();
}

/// Nodes A, B and C in a row, each a process. A forwards `@60` to the sink, by way of C.
struct Nodes {
    processes: [Process; 3],
    lab: Lab,
}

impl Nodes {
    fn start(more: &str) -> Self {
        Self::of("outernet", more)
    }

    fn released(more: &str) -> Option<Self> {
        Some(Self::of(RELEASED.as_ref()?, more))
    }

    fn of(program: &str, more: &str) -> Self {
        let sink = sink::address();
        let network = format!(
            "nodes.A.forwards = [{{ listen = '@60', to = 'C/sink' }}]\n\
             nodes.C.apps.sink.tcp = '{sink}'\n{more}"
        );
        let lab = Lab::chain(3, &network);
        if more.contains(TLS) {
            lab.run("outernet certs net.toml").exits(0);
        }
        let processes = ["A", "B", "C"]
            .map(|name| lab.start(&format!("exec {program} up net.toml --node {name}")));
        eventually("C can be reached", || lab.run("outernet trace C").status == Some(0));
        Self { processes, lab }
    }

    fn bulk(&self) -> Sample {
        let cpu_seconds = || self.processes.iter().map(Process::cpu_seconds).sum::<f64>();
        let before = cpu_seconds();
        let (mib, seconds) = push(self.lab.address(60), RUN);
        Sample { value: mib / seconds, cpu_per_gib: Some((cpu_seconds() - before) * 1024.0 / mib) }
    }
}

/// The servers `bastion` and `target`.
struct OpenSsh {
    _servers: [Sshd; 2],
    lab: Lab,
}

impl OpenSsh {
    /// `None` if it is not installed.
    fn start() -> Option<Self> {
        let lab = Lab::new();
        let _servers = [Sshd::start(&lab, "bastion", 10)?, Sshd::start(&lab, "target", 20)?];
        Some(Self { _servers, lab })
    }

    /// With no CPU time, which is spread over children of the client and of both servers.
    fn bulk(&self) -> Sample {
        let (entrance, sink) = (self.lab.address(60), sink::address());
        let _client = Process::spawn(self.lab.shell(&format!("{SSH} -N -L @60:{sink} target")));
        eventually("ssh listens", || TcpStream::connect(entrance).is_ok());
        let (mib, seconds) = push(entrance, RUN);
        (mib / seconds).into()
    }
}

/// Sends the `bulk` load down a tunnel to the sink. Gives the MiB confirmed, and the seconds.
pub(crate) fn push(entrance: SocketAddr, time: Duration) -> (f64, f64) {
    let load = confirmed(random_bytes(MIB), 1, 64);
    runtime().block_on(async {
        let session = connect(entrance, "TO:SINK\n", "100\n").await.into_split();
        client::run_for(time, &load, vec![session]).await
    })
}

/// A name, and its measurement, which is `None` if the program is not installed.
type Entrant<'a> = (&'a str, &'a dyn Fn() -> Option<Sample>);

/// Ratios are to the last entrant.
fn compare(work: &str, entrants: &[Entrant<'_>]) {
    let results = interleave(entrants, |(_, measure)| measure());
    let results: Vec<_> =
        results.into_iter().map(|rounds| rounds.into_iter().flatten().collect()).collect();
    let names: Vec<_> = entrants.iter().map(|(name, _)| *name).collect();
    table::print(work, &names, &results, names[names.len() - 1]);
}

fn plain() {
    let (nodes, load) = (Nodes::start(""), confirmed(random_bytes(MIB), 1, 64));
    let released = Nodes::released("");
    let [direct, haproxy] = [Kind::Direct, Kind::Haproxy].map(|kind| Relay::start(kind, 3));
    compare(
        "A plain tunnel through three, MiB/s",
        &[
            (Kind::Direct.name(), &|| Some(rate(direct.as_ref()?, &load, 1, MIB))),
            (Kind::Outernet.name(), &|| Some(nodes.bulk())),
            (Kind::Released.name(), &|| Some(released.as_ref()?.bulk())),
            (Kind::Haproxy.name(), &|| Some(rate(haproxy.as_ref()?, &load, 1, MIB))),
        ],
    );
}

fn encrypted() {
    let (nodes, ssh) = (Nodes::start(TLS), OpenSsh::start());
    let sealed = Nodes::start(&format!("{TLS}\ntls.sealed = true"));
    let released = Nodes::released(TLS);
    compare(
        "An encrypted tunnel through a bastion, MiB/s",
        &[
            ("Outernet, sealed", &|| Some(sealed.bulk())),
            (Kind::OuternetWithTls.name(), &|| Some(nodes.bulk())),
            (Kind::ReleasedWithTls.name(), &|| Some(released.as_ref()?.bulk())),
            ("`ssh -J -L`", &|| Some(ssh.as_ref()?.bulk())),
        ],
    );
}

/// The median milliseconds from the start of `script` to its exit.
fn time_of(lab: &Lab, script: &str) -> Option<Sample> {
    let (start, mut times) = (Instant::now(), Vec::new());
    while start.elapsed() < RUN {
        let (mut command, begun) = (lab.shell(script), Instant::now());
        let status = command.stdin(Stdio::null()).status().unwrap();
        times.push(begun.elapsed().as_secs_f64() * 1e3);
        assert!(status.success(), "`{script}` ended with {status}");
    }
    percentile(times, 0.5).map(Sample::from)
}

fn call() {
    let app = "nodes.C.apps.true = { exec = ['true'], answer = true }";
    let (nodes, ssh) = (Nodes::start(&format!("{TLS}\n{app}")), OpenSsh::start());
    let released = Nodes::released(&format!("{TLS}\n{app}"));
    compare(
        "Running `true` through a bastion, ms",
        &[
            ("`outernet call`, TLS", &|| time_of(&nodes.lab, "exec outernet call C/true")),
            (Kind::ReleasedWithTls.name(), &|| {
                let script = format!("exec {} call C/true", RELEASED.as_ref()?);
                time_of(&released.as_ref()?.lab, &script)
            }),
            ("`ssh -J`", &|| time_of(&ssh.as_ref()?.lab, &format!("{SSH} target true"))),
        ],
    );
}

/// Reads `mib` MiB. It stalls first, so that every buffer fills, and then keeps a slow pace.
fn read_slowly(pipe: &File, mib: u64) {
    const MIB_IN_A_SECOND: u32 = 128;
    thread::sleep(RUN);
    let mut due = Instant::now();
    for _ in 0..mib {
        assert_eq!(io::copy(&mut pipe.take(MIB as u64), &mut io::sink()).unwrap(), MIB as u64);
        due += Duration::from_secs(1) / MIB_IN_A_SECOND;
        thread::sleep(due.saturating_duration_since(Instant::now()));
    }
}

/// The peak MiB of fresh nodes and of `outernet COMMAND`, while that prints `mib` MiB.
/// It runs over TLS, where the bytes lie in the processes and not in the kernel's pipes.
fn peaks(command: &str, mib: u64) -> [f64; 4] {
    /// More than a pipe holds, so that the command is still there to be measured.
    const TAIL_MIB: u64 = 2;
    let size = mib * MIB as u64;
    let Nodes { processes: [first, relay, last], lab } = &Nodes::start(&format!(
        "{TLS}\nlimits.exec_timeout = '10m'\nnodes.C.apps.stream.tcp = '@50'\n\
         nodes.C.apps.answer = {{ exec = ['head', '-c', '{size}', '/dev/zero'], answer = true }}"
    ));
    lab.run("mkfifo pipe").exits(0);
    let source = lab.mock(50);
    let process = Process::spawn(lab.shell(&format!("exec outernet {command} > pipe")));
    let mut pipe = File::open(lab.path("pipe")).unwrap();
    if command.starts_with("connect") {
        let peer = source.accept();
        thread::spawn(move || io::copy(&mut io::repeat(0).take(size), &mut peer.stream()));
    }
    read_slowly(&pipe, mib - TAIL_MIB);
    let of_command = process.memory("VmHWM");
    assert_eq!(io::copy(&mut pipe, &mut io::sink()).unwrap(), TAIL_MIB * MIB as u64);
    process.wait().exits(0);
    let [first, relay, last] = [first, relay, last].map(|node| node.memory("VmHWM"));
    [of_command, first, relay, last]
}

fn memory() {
    let mib = env::var("OUTERNET_SLOW_MIB").map_or(1024, |mib| mib.parse().unwrap());
    let works = [("answer", "call"), ("stream", "connect")];
    let results = interleave(&works, |(app, command)| peaks(&format!("{command} C/{app}"), mib));
    for ((app, command), rounds) in works.into_iter().zip(results) {
        let column = |index: usize| rounds.iter().map(|peaks| peaks[index].into()).collect();
        table::print(
            &format!("Peak memory for a {mib} MiB {app} with a slow reader, MiB"),
            &[&format!("`outernet {command}`"), "first node", "relay", "last node"],
            &[0, 1, 2, 3].map(column),
            "",
        );
    }
}
