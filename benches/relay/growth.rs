//! The speed of replay, and how time and memory grow with ten times the work.

use std::{
    fs::{self, File},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use crate::{
    client::random_bytes,
    contenders::{Kind, RELEASED, Relay},
    support::{BINARY, Lab},
    table::{self, figure, interleave_present, percentile},
    work::{MIB, confirmed, rate, round_trips},
};

/// Seconds, and peak MiB.
type Cost = [f64; 2];
type CostAtSize<'a> = &'a dyn Fn(usize) -> Cost;

pub(crate) fn each(count: usize, line: impl FnMut(usize) -> String) -> String {
    (0..count).map(line).collect()
}

/// Runs `outernet` on `file`, and watches its peak memory until it exits.
fn cost_of(command: &[&str], file: &str) -> Cost {
    cost_with(BINARY, command, file)
}

fn cost_with(program: &str, command: &[&str], file: &str) -> Cost {
    let lab = Lab::new();
    lab.write("file", file);
    let (output, start) = (File::options().write(true).open("/dev/null").unwrap(), Instant::now());
    let mut child = Command::new(program)
        .args(command)
        .arg(lab.path("file"))
        .stdin(Stdio::null())
        .stdout(output)
        .spawn()
        .unwrap();
    let mut peak = 0.0;
    while child.try_wait().unwrap().is_none() {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let kib = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
        peak = kib.map_or(peak, |kib| kib.parse::<f64>().unwrap() / 1024.0);
        thread::sleep(Duration::from_millis(1));
    }
    assert!(child.wait().unwrap().success());
    [start.elapsed().as_secs_f64(), peak]
}

/// Each session is a header, `TO`, a 100-byte `DATA` and `QUIT`.
fn outernet_batch(routes: usize, sessions: usize) -> String {
    let table = each(routes, |route| format!("N{route} {}\n", 1 + route % 20));
    let body = "The quick brown fox jumps over the lazy dog\\.\n".repeat(2) + "Thanks";
    let session = |number| {
        format!("#{}\nTO:N{}\nDATA\n{body}\n.\nQUIT\n", 21 + number % 9, number * 7919 % routes)
    };
    format!("{routes}\n{table}{}#-1\n0\n", each(sessions, session))
}

/// Ten MTAs with nine entries each, in the columns of the problem's own files.
fn mta_batch(messages: usize) -> String {
    let mut random = fastrand::Rng::with_seed(1);
    let mut row = |values: &[&str]| {
        format!(
            "MTA{:<11}{}\n",
            random.u8(..10),
            each(4, |_| format!("{:<15}", random.choice(values).unwrap())).trim_end()
        )
    };
    let tables =
        each(10, |mta| format!("MTA{mta} 9\n{}", each(9, |_| row(&["ALPHA", "BETA", "*", "*"]))));
    format!("10\n{tables}{messages}\n{}", each(messages, |_| row(&["ALPHA", "BETA"])))
}

fn portal_batch(queries: usize) -> String {
    let rows = each(100, |row| {
        format!("{row} 0 0 0 255 {} 0 0 9 9 9 {row}\n", [0, 128, 192, 240][row % 4])
    });
    let addresses = each(queries, |query| format!("{} {} 100 200\n", query % 128, query % 255));
    format!("1\n200 0 0 0 252 0 0 0\n100\n{rows}{queries}\n{addresses}")
}

pub(crate) fn replay() {
    let compare = |work: String, command: &[&str], file: &str, amount: f64| {
        let speeds = interleave_present(&[Some(BINARY), RELEASED.as_deref()], |program| {
            Some(amount / cost_with((*program)?, command, file)[0])
        });
        table::print(&work, &["Outernet", "last release"], &speeds, "last release");
    };
    let formats = ["outernet", "mta", "portal"];
    let large = [outernet_batch(1000, 800_000), mta_batch(1_550_000), portal_batch(6_800_000)];
    for (format, file) in formats.into_iter().zip(large) {
        let work = format!("`replay --offline`, 100 MB of {format}, MB/s");
        compare(work, &["replay", "--offline"], &file, file.len() as f64 / 1e6);
    }
    let small = [
        (outernet_batch(1000, 4000), 12_000.0),
        (mta_batch(5000), 5000.0),
        (portal_batch(10_000), 10_000.0),
    ];
    for (format, (file, commands)) in formats.into_iter().zip(small) {
        compare(
            format!("`replay` over sockets, {format}, commands/s"),
            &["replay"],
            &file,
            commands,
        );
    }
}

pub(crate) fn loopback_host(node: usize) -> String {
    format!("127.0.{}.{}", node / 250, 1 + node % 250)
}

/// `nodes` nodes, each on a loopback address of its own, with node `n` linked to `parent(n)`.
fn network(lab: &Lab, nodes: usize, parent: fn(usize) -> (usize, usize)) -> String {
    let links = each(nodes - 1, |far| {
        format!("['N{}:{}', 'N{}:1'],\n", parent(far + 1).0, parent(far + 1).1, far + 1)
    });
    let nodes = each(nodes, |node| {
        format!("nodes.N{node} = {{ address = '{}:%0', app = 'discard' }}\n", loopback_host(node))
    });
    lab.fill(&format!("links = [{links}]\n{nodes}"))
}

fn tree(lab: &Lab, nodes: usize) -> String {
    network(lab, nodes, |node| ((node - 1) / 3, 2 + (node - 1) % 3))
}

pub(crate) fn start_with(program: &str, nodes: usize) -> Cost {
    let lab = Lab::new();
    lab.write("net.toml", tree(&lab, nodes));
    let (start, process) = (Instant::now(), lab.start(&format!("exec {program} up net.toml")));
    [start.elapsed().as_secs_f64(), process.memory("VmHWM")]
}

fn trip_over(hops: usize) -> Cost {
    let lab = Lab::new();
    lab.write("net.toml", network(&lab, hops + 1, |node| (node - 1, 2)));
    let process = lab.up();
    [
        percentile(round_trips(&mut lab.session(0, &format!("N{hops}"))), 0.5).unwrap() / 1e6,
        process.memory("VmHWM"),
    ]
}

/// The node's own CPU time, because the sink is the slower of the two on odd bodies.
fn body_of(piece: &[u8], size: usize) -> Cost {
    let relay = Relay::start(Kind::Outernet, 1).unwrap();
    let load = confirmed(piece.repeat(size / piece.len()), 1, 1);
    let gib = size as f64 / (1024 * MIB) as f64;
    [rate(&relay, &load, 1, size).cpu_per_gib.unwrap() * gib, relay.memory_mib("VmHWM")]
}

pub(crate) fn tenfold() {
    println!(
        "\n| Work | Size | ms | MiB | At ten times: ms | MiB | Time grows by |\n|---|--:|--:|--:|--:|--:|--:|"
    );
    let offline =
        |routes, sessions| cost_of(&["replay", "--offline"], &outernet_batch(routes, sessions));
    let random = random_bytes(MIB);
    let works: [(&str, usize, CostAtSize<'_>); 9] = [
        ("Routes in a batch, each used once", 30_000, &|routes| offline(routes, routes)),
        ("Sessions in a batch", 80_000, &|sessions| offline(1000, sessions)),
        ("Nodes for `check` (100 times the work)", 100, &|nodes| {
            cost_of(&["check"], &tree(&Lab::new(), nodes))
        }),
        ("Nodes for `up` (100 times the routes)", 100, &|nodes| start_with(BINARY, nodes)),
        ("Hops of a round trip", 4, &trip_over),
        ("MiB in a random body", 10, &|mib| body_of(&random, mib * MIB)),
        ("MiB of backslashes", 10, &|mib| body_of(b"\\", mib * MIB)),
        ("MiB of dots", 10, &|mib| body_of(b".", mib * MIB)),
        ("MiB of escaped terminators", 10, &|mib| body_of(b".\n", mib * MIB)),
    ];
    for (work, size, cost) in works {
        let rounds: Vec<_> = (0..3).map(|_| [cost(size), cost(size * 10)]).collect();
        let median = |size: usize, part: usize| {
            percentile(rounds.iter().map(|round| round[size][part]), 0.5).unwrap()
        };
        let (before, after) = (median(0, 0), median(1, 0));
        let cells = [before * 1e3, median(0, 1), after * 1e3, median(1, 1), after / before];
        println!("| {work} | {size} | {} |", cells.map(figure).join(" | "));
    }
}
