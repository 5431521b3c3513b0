//! Inboxes and queues beside a loop of syncs, JetStream and rsync.

use std::{
    fs::{self, File},
    io::{BufRead, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use crate::{
    client::{RUN, random_bytes},
    contenders::RELEASED,
    support::{Lab, Peer, Process, Sshd, chain, eventually},
    table::{self, Sample, interleave, interleave_present},
    work::MIB,
};

const STORES: &str = "nodes.A.store = 'a'\nnodes.B.store = 'b'";

pub(crate) fn all() {
    small_messages();
    small_files();
    cut_transfer();
    drain();
    million();
}

fn body() -> String {
    "x".repeat(100)
}

pub(crate) fn with_id(number: usize) -> String {
    format!("DATA id={number}\n{}.\n", body())
}

/// Keeps `window` messages in flight while `goes_on`, and gives how many were confirmed in a second.
/// `confirms` checks a line, and says whether it is the end of a reply.
pub(crate) fn pipeline(
    peer: &mut Peer,
    window: usize,
    message: impl Fn(usize) -> String + Send,
    confirms: impl Fn(&str) -> bool,
    goes_on: impl Fn(usize, Duration) -> bool + Send,
) -> f64 {
    const GROUP: usize = 100;
    let (mut writer, start) = (peer.stream().try_clone().unwrap(), Instant::now());
    let (written, groups) = mpsc::sync_channel(window / GROUP);
    thread::scope(|scope| {
        scope.spawn(move || {
            for first in (0..).step_by(GROUP).take_while(|&count| goes_on(count, start.elapsed())) {
                written.send(()).unwrap();
                writer
                    .write_all((first..first + GROUP).map(&message).collect::<String>().as_bytes())
                    .unwrap();
            }
        });
        let mut replies = (&mut peer.0).lines().filter(|line| confirms(line.as_ref().unwrap()));
        let confirmed: usize = groups.iter().map(|()| replies.by_ref().take(GROUP).count()).sum();
        confirmed as f64 / start.elapsed().as_secs_f64()
    })
}

/// For [`pipeline`], where each reply is this code.
pub(crate) fn is(code: &str) -> impl Fn(&str) -> bool {
    move |line| {
        assert_eq!(line, code);
        true
    }
}

fn for_a_run(_: usize, elapsed: Duration) -> bool {
    elapsed < RUN
}

fn the_loop(lab: &Lab) -> f64 {
    let (mut file, body, start) =
        (File::create_new(lab.path("log")).unwrap(), body(), Instant::now());
    let mut count = 0.0;
    while start.elapsed() < RUN {
        file.write_all(body.as_bytes()).and_then(|()| file.sync_all()).unwrap();
        count += 1.0;
    }
    count / start.elapsed().as_secs_f64()
}

/// `None` without nats-server 2.10 or later, the first that can sync before each acknowledgement.
fn jetstream(lab: &Lab) -> Option<f64> {
    lab.write(
        "nats.conf",
        lab.fill("listen: @0\njetstream { store_dir: js, sync_interval: always }\n"),
    );
    lab.run("nats-server -t -c nats.conf").status.filter(|status| *status == 0)?;
    let server = Process::spawn(lab.shell("exec nats-server -c nats.conf"));
    server.log.wait_for("Server is ready");
    let (mut peer, stream) = (lab.connect(0), r#"{"name":"S","subjects":["s"],"storage":"file"}"#);
    let create = format!("PUB $JS.API.STREAM.CREATE.S r {}\r\n{stream}\r\n", stream.len());
    peer.ask(format!("CONNECT {{\"verbose\":false}}\r\nSUB r 1\r\n{create}"), &["INFO*", "MSG*"]);
    assert!(!peer.line().contains("\"error\""));
    let confirms = |line: &str| {
        assert!(!line.contains("error"), "{line}");
        line.starts_with("{\"stream\"")
    };
    Some(pipeline(
        &mut peer,
        4000,
        |_| format!("PUB s r 100\r\n{}\r\n", body()),
        confirms,
        for_a_run,
    ))
}

fn small_messages() {
    let inbox = |lab: &Lab, program: &str| {
        let _node = lab.start(&format!("exec {program} up net.toml --node A"));
        pipeline(
            &mut lab.session(0, "A"),
            1000,
            |_| format!("DATA\n{}.\n", body()),
            is("101"),
            for_a_run,
        )
    };
    let with_store = |lab: &Lab, program: &str, destination, window, code| {
        lab.set_network(&chain(2, &format!("{STORES}\nnodes.A.app.inbox = 'in'")));
        let _node = lab.start(&format!("exec {program} up net.toml --node A"));
        pipeline(
            &mut lab.session_with(0, "hold", destination),
            window,
            with_id,
            is(code),
            for_a_run,
        )
    };
    let names = [
        "an inbox",
        "the same, last release",
        "an inbox, with ids",
        "the same, last release",
        "a queue, with ids",
        "the same, last release",
        "JetStream",
        "write and sync",
    ];
    let results = interleave_present(&[0, 1, 2, 3, 4, 5, 6, 7], |entrant| {
        let lab = Lab::chain(1, "nodes.A.app.inbox = 'in'");
        // The round before has left many files to remove.
        rustix::fs::sync();
        Some(match entrant {
            0 => inbox(&lab, "outernet"),
            1 => inbox(&lab, RELEASED.as_ref()?),
            2 => with_store(&lab, "outernet", "A", 1000, "101"),
            3 => with_store(&lab, RELEASED.as_ref()?, "A", 1000, "101"),
            4 => with_store(&lab, "outernet", "B", 4000, "102"),
            5 => with_store(&lab, RELEASED.as_ref()?, "B", 4000, "102"),
            6 => jetstream(&lab)?,
            _ => the_loop(&lab),
        })
    });
    table::print("100-byte messages, pipelined and synced, per second", &names, &results, names[7]);
}

/// Joins each connection at `address` to `target`, with `delay` each way, until the process ends.
fn delay_link(address: SocketAddr, target: SocketAddr, delay: Duration) {
    let carry = move |mut from: TcpStream, mut to: TcpStream| {
        let (sender, in_flight) = mpsc::sync_channel::<(Instant, Vec<u8>)>(4096);
        to.set_nodelay(true).unwrap();
        thread::spawn(move || {
            let mut buffer = vec![0; 65_536];
            while let Ok(length @ 1..) = from.read(&mut buffer) {
                _ = sender.send((Instant::now() + delay, buffer[..length].into()));
            }
        });
        thread::spawn(move || {
            _ = in_flight.iter().try_for_each(|(due, bytes)| {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                to.write_all(&bytes)
            });
            _ = to.shutdown(Shutdown::Write);
        });
    };
    let listener = TcpListener::bind(address).unwrap();
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(target) else { continue };
            carry(near.try_clone().unwrap(), far.try_clone().unwrap());
            carry(far, near);
        }
    });
}

/// A job for `send` and for rsync, over TLS or ssh through a bastion, into the folder `in`.
pub(crate) struct Bastion {
    _nodes: [Process; 3],
    servers: Option<[Sshd; 2]>,
    pub(crate) lab: Lab,
}

impl Bastion {
    /// The round trip is between the sender and the bastion.
    fn sealed(round_trip: Duration) -> Self {
        let inbox = "tls.sealed = true\nnodes.C.app = { inbox = 'in', keep_names = true }\n";
        Self::with(round_trip, inbox)
    }

    pub(crate) fn has_rsync(&self) -> bool {
        self.servers.is_some()
    }

    /// `more` is lines of the network file.
    pub(crate) fn with(round_trip: Duration, more: &str) -> Self {
        let is_far = !round_trip.is_zero();
        let lab = Lab::chain(
            3,
            &format!(
                "tls.dir = 'certs'\nnodes.C.store = 'c'\n{more}{}",
                if is_far { "nodes.A.ports.2.peer = '@50'" } else { "" }
            ),
        );
        let servers = Sshd::start(&lab, "bastion", 60).zip(Sshd::start(&lab, "target", 61));
        let servers = servers
            .map(Into::into)
            .filter(|_| lab.run("rsync --fsync --version").status == Some(0));
        if is_far {
            delay_link(lab.address(50), lab.address(11), round_trip / 2);
            delay_link(lab.address(51), lab.address(60), round_trip / 2);
        }
        if is_far && servers.is_some() {
            lab.write(
                "ssh/config",
                lab.read("ssh/config").replace(&lab.fill("Port %60"), &lab.fill("Port %51")),
            );
        }
        lab.run("outernet certs net.toml").exits(0);
        let first = lab.start("exec outernet up net.toml --node A --admin @80");
        let _nodes = [first, lab.up_node("B"), lab.up_node("C")];
        eventually("C can be reached", || lab.run("outernet trace C").status == Some(0));
        Self { _nodes, servers, lab }
    }

    /// Prints `amount` for each second that the job takes. `check` must succeed after it.
    pub(crate) fn compare(&self, work: &str, amount: f64, [send, rsync]: [&str; 2], check: &str) {
        let lab = &self.lab;
        let rsync =
            format!("rsync --fsync -e 'ssh -F ssh/config -J bastion' {rsync} target:$PWD/in/A/");
        let scripts = [Some(format!("outernet send {send}")), self.servers.as_ref().map(|_| rsync)];
        let results = interleave_present(&scripts, |script| {
            lab.run("rm -rf in/* && mkdir in/A && sync").exits(0);
            let (mut command, start) =
                (lab.shell(&format!("exec {} > /dev/null", script.as_ref()?)), Instant::now());
            assert!(command.status().unwrap().success());
            let seconds = start.elapsed().as_secs_f64();
            lab.run(check).exits(0);
            Some(amount / seconds)
        });
        let names = ["Outernet, sealed", "`rsync --fsync`, `ssh -J`"];
        table::print(work, &names, &results, names[1]);
    }
}

fn small_files() {
    const FILES: usize = 2000;
    let bastion = Bastion::sealed(Duration::from_millis(40));
    for (number, bytes) in random_bytes(FILES * 4096).chunks(4096).enumerate() {
        bastion.lab.write(&format!("files/{}/{number}", number % 20), bytes);
    }
    let work = "2,000 files of 4 KiB through a bastion at 40 ms, per second";
    bastion.compare(work, FILES as f64, ["-r C files", "-r files"], "diff -r files in/A/files");
}

pub(crate) fn large_file() {
    let bastion = Bastion::sealed(Duration::ZERO);
    bastion.lab.write("file", random_bytes(512 * MIB));
    let work = "512 MiB through a bastion into an inbox, MiB/s";
    bastion.compare(work, 512.0, ["C file", "file"], "cmp file \"$(find in -type f)\"");
}

fn cut_transfer() {
    const SIZE: usize = 500 * MIB;
    let lab =
        Lab::chain(2, &format!("{STORES}\nnodes.B.app.inbox = 'in'\nnodes.A.ports.2.peer = '@50'"));
    let (link, _nodes) = (lab.forwarder(50, 11), lab.up());
    lab.write("file", random_bytes(SIZE));
    let results = interleave(&["--retry 1m", "--queue"], |flag| {
        let before = link.carried();
        link.cut_after(SIZE / 4 * 3);
        lab.run(&format!("outernet send {flag} B file")).exits(0);
        eventually("it has arrived", || lab.run("cmp file in/* && rm in/*").status == Some(0));
        Sample::from((link.carried() - before) as f64 / SIZE as f64)
    });
    let work = "Bytes carried for 500 MiB that is cut at three quarters, to its size";
    table::print(work, &["`send --retry`", "`send --queue`"], &results, "");
}

/// A full queue runs empty into a store's `discard`.
fn drain() {
    let entrants = [10_000, 100_000];
    let results = interleave(&entrants, |&messages| {
        let lab = Lab::chain(2, &format!("{STORES}\nnodes.B.app = 'discard'"));
        let sender = lab.up_node("A");
        let mut peer = lab.session_with(0, "hold", "B");
        pipeline(&mut peer, 4000, with_id, is("102"), |count, _| count < messages);
        let (written, start) = (sender.bytes_written(), Instant::now());
        let _receiver = lab.up_node("B");
        sender.reload(1);
        eventually("the queue is empty", || {
            lab.run("outernet status").out.contains("the queue of A is empty")
        });
        [start.elapsed().as_secs_f64(), (sender.bytes_written() - written) / MIB as f64]
    });
    let works =
        ["A queue of 100-byte messages runs empty, s", "The same, MiB that its store writes"];
    for (index, work) in works.into_iter().enumerate() {
        let column =
            |rounds: &Vec<[f64; 2]>| rounds.iter().map(|round| round[index].into()).collect();
        let columns: Vec<_> = results.iter().map(column).collect();
        table::print(work, &["10,000", "100,000"], &columns, "10,000");
    }
}

/// Each store is filled once, and its node is killed and started in every round.
fn million() {
    const MESSAGES: usize = 1_000_000;
    let start_node =
        |lab: &Lab, program: &str| lab.start(&format!("exec {program} up net.toml --node A"));
    let programs = [(Some("outernet"), ""), (RELEASED.as_deref(), ", last release")];
    let mut names = Vec::new();
    let mut labs = Vec::new();
    for (state, destination, code) in [("queued", "B", "102"), ("remembered", "A", "101")] {
        for (program, suffix) in programs {
            let Some(program) = program else { continue };
            let lab = Lab::chain(2, &format!("{STORES}\nnodes.A.app = 'discard'"));
            let node = start_node(&lab, program);
            let mut peer = lab.session_with(0, "hold", destination);
            pipeline(&mut peer, 4000, with_id, is(code), |count, _| count < MESSAGES);
            names.push(format!("{state}{suffix}"));
            labs.push((lab, program, destination, code, node.memory("VmHWM")));
        }
    }
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let results = interleave(&labs, |(lab, program, destination, code, while_filling)| {
        let start = Instant::now();
        let node = start_node(lab, program);
        lab.session_with(0, "hold", destination).ask(with_id(0), &[code]);
        let seconds = start.elapsed().as_secs_f64();
        assert!(fs::metadata(lab.path("a/store.db")).unwrap().len() > 50 * MESSAGES as u64);
        [seconds * 1e3, node.memory("VmHWM").max(*while_filling)]
    });
    for (index, work) in [
        "A million messages: from the start to the first reply, ms",
        "The same, peak MiB, also while it fills",
    ]
    .into_iter()
    .enumerate()
    {
        let column =
            |rounds: &Vec<[f64; 2]>| rounds.iter().map(|round| round[index].into()).collect();
        table::print(work, &names, &results.iter().map(column).collect::<Vec<_>>(), "");
    }
}
