//! A store whose files are damaged or deleted: nothing altered is delivered, and no loss is silent.

use std::{
    collections::BTreeMap,
    env, fs,
    io::{self, Write},
    thread,
};

use fastrand::Rng;
use serde_json::Value;

use crate::support::{Lab, Process, eventually};

const STORES: &str = "nodes.A.store = 'a'\nnodes.B.store = 'b'\nnodes.B.app.inbox = 'in'";

fn body(number: usize) -> String {
    let repeats =
        [1, 3, 10, 40, 200, 2, 600][number % 7] + if number % 30 == 29 { 8000 } else { 0 };
    format!("body {number:03};").repeat(repeats)
}

fn send(lab: &Lab, mode: &str, numbers: std::ops::Range<usize>) {
    let mut session = lab.session_with(0, mode, "B");
    for number in numbers {
        session.ask(format!("DATA id=m{number}\n{}.\n", body(number)), &["10*"]);
    }
}

fn flip(lab: &Lab, file: &str, text: &str) {
    let mut bytes = fs::read(lab.path(file)).unwrap();
    let at = bytes.windows(text.len()).rposition(|bytes| bytes == text.as_bytes()).unwrap();
    bytes[at + 1] ^= 1;
    lab.write(file, bytes);
}

/// Leaves A stopped, with all of its queue in `store.db`.
fn queue_and_stop(lab: &Lab, count: usize) {
    let node = lab.up_node("A");
    send(lab, "hold", 0..count);
    node.stop().exits(0);
    assert_eq!(lab.queue("A").len(), count);
    assert!(!lab.path("a/store.db-wal").exists());
}

/// What each node says of itself.
fn status(lab: &Lab) -> Vec<Value> {
    let report: Value = serde_json::from_str(&lab.run("outernet status --json").out).unwrap();
    report["nodes"].as_array().unwrap().clone()
}

fn has_alarm(node: &Value) -> bool {
    node["alarms"].as_array().is_some_and(|alarms| !alarms.is_empty())
}

#[test]
fn damage_in_the_log_loses_only_its_own_message_and_shows_until_it_is_cleared() {
    let lab = Lab::chain(2, STORES);
    let node = lab.up_node("A");
    send(&lab, "hold", 0..20);
    drop(node);
    let mut log = fs::read(lab.path("a/store.db-wal")).unwrap();
    let at = log.windows(9).position(|bytes| bytes == b"body 007;").unwrap();
    log[at] ^= 1;
    lab.write("a/store.db-wal", &log);
    lab.run("outernet queue net.toml A").fails(2, &["its log breaks off", "its node salvages"]);

    let nodes = lab.start("exec outernet up net.toml --admin @80");
    nodes.log.wait_for("store.db was damaged: its log breaks off after");
    eventually("the queue has run empty", || status(&lab)[0]["queue"]["waiting"] == 0);
    // A later frame may have a sound copy of that page.
    let others =
        |all: Vec<String>| all.into_iter().filter(|got| *got != body(7)).collect::<Vec<_>>();
    assert_eq!(others(lab.inbox("in")), others((0..20).map(body).collect()));
    assert_eq!(lab.inbox("in").len() + lab.queue("A").len(), 20);
    assert!(fs::read(lab.path("a/damaged-1/store.db-wal")).unwrap() == log);

    nodes.stop().exits(0);
    let _nodes = lab.start("exec outernet up net.toml --admin @80");
    assert!(lab.run("outernet status").exits(1).contains("alarm at A: its store was damaged"));
    assert!(lab.run("outernet queue net.toml A").exits(0).contains("The salvage has 20 messages"));
    let metric = || lab.get("/metrics").contains("outernet_store_alarms{node=\"A\"} 0");
    assert!(lab.get("/metrics").contains("outernet_store_alarms{node=\"A\"}"));
    assert!(!metric());

    lab.run("rm -r a/damaged-1 && outernet queue net.toml A --drop all").exits(0);
    eventually("it is cleared", || lab.run("outernet status").status == Some(0) && metric());
}

#[test]
fn a_write_that_a_crash_has_cut_short_is_no_damage() {
    let lab = Lab::chain(2, STORES);
    let node = lab.up_node("A");
    send(&lab, "hold", 0..5);
    node.signal(rustix::process::Signal::STOP);
    let before = ["a/store.db-wal", "a/commits"].map(|file| fs::read(lab.path(file)).unwrap());
    node.signal(rustix::process::Signal::CONT);
    send(&lab, "hold", 5..6);
    drop(node);
    let log = fs::read(lab.path("a/store.db-wal")).unwrap();
    lab.write("a/store.db-wal", &log[..before[0].len() + 2000]);
    lab.write("a/commits", &before[1]);

    let _nodes = lab.up();
    eventually("all five arrive", || lab.inbox("in") == (0..5).map(body).collect::<Vec<_>>());
    lab.run("outernet status").exits(0);
}

#[test]
fn a_changed_record_is_never_sent_and_not_even_a_retry_sends_it() {
    let lab = Lab::chain(2, STORES);
    queue_and_stop(&lab, 20);
    flip(&lab, "a/store.db", "m12A");
    assert!(lab.run("outernet queue net.toml A").status == Some(1));

    let nodes = lab.up();
    nodes.log.wait_for("19 messages and 0 ids. By the store's own count it has lost 1 message,");
    eventually("the rest arrive", || lab.inbox("in").len() == 19);
    lab.run("outernet queue net.toml A --retry all --force").exits(0);
    eventually(
        "it is set aside again",
        || matches!(&lab.queue("A")[..], [entry] if entry["state"] == "undeliverable"),
    );
    assert_eq!(
        lab.inbox("in"),
        (0..20).filter(|number| *number != 12).map(body).collect::<Vec<_>>()
    );
    assert_eq!(lab.run("outernet queue net.toml A --save m02").exits(0), body(12));
}

#[test]
fn any_one_page_can_be_zeroed() {
    let lab = Lab::chain(2, STORES);
    queue_and_stop(&lab, 20);
    lab.run("rm a/reserve && mv a sound").exits(0);
    let sound = fs::read(lab.path("sound/store.db")).unwrap();
    for page in 0..sound.len() / 4096 {
        lab.run("rm -rf a b in && cp -r sound a").exits(0);
        let mut database = sound.clone();
        database[4096 * page..][..4096].fill(0);
        lab.write("a/store.db", database);
        let lost =
            judge(&lab, &(0..20).map(body).collect::<Vec<_>>(), &format!("page {page}")).lost;
        assert!(lost <= 7, "page {page} took {lost} messages with it");
    }
}

#[test]
fn a_store_whose_file_is_deleted_refuses_and_says_why() {
    for file in ["store.db", "store.db-wal", "store.db-shm", "lock"] {
        let lab = Lab::chain(2, STORES);
        let node = lab.up_node("A");
        send(&lab, "hold", 0..1);
        fs::remove_file(lab.path(&format!("a/{file}"))).unwrap();
        let cause = format!("{file} has been deleted or replaced while the node was running");
        lab.run("echo | outernet send --queue B").fails(1, &[&cause]);
        node.log.wait_for(&cause);
        if file != "lock" {
            lab.run("outernet queue net.toml A --drop all").fails(2, &[&cause]);
        }

        let _receiver = lab.up_node("B");
        eventually("what it had arrives", || lab.inbox("in") == [body(0)]);
        assert!(lab.run("outernet status").exits(1).contains(&cause));
        node.stop().exits(0);
        let _node = lab.up_node("A");
        lab.run("echo | outernet send --queue B").exits(0);
    }
}

#[test]
fn a_log_that_is_gone_is_not_reported_as_harmless_even_if_its_witness_was_deleted() {
    let lab = Lab::chain(2, STORES);
    lab.up_node("A").stop().exits(0);
    lab.queue("A");
    let node = lab.up_node("A");
    fs::remove_file(lab.path("a/commits")).unwrap();
    send(&lab, "hold", 0..20);
    drop(node);
    fs::remove_file(lab.path("a/store.db-wal")).unwrap();
    lab.up_node("A").log.wait_for("of its commits are lost, with any number of messages");
}

#[test]
fn a_check_does_not_cost_a_node_its_deleted_database() {
    let lab = Lab::chain(2, STORES);
    let node = lab.up_node("A");
    send(&lab, "hold", 0..5);
    // A record that does not match its checksum makes a check due, once it is read.
    let db = rusqlite::Connection::open(lab.path("a/store.db")).unwrap();
    db.query_row("SELECT count(*) FROM queues", (), |_| Ok(())).unwrap();
    fs::remove_file(lab.path("a/store.db")).unwrap();
    db.execute("UPDATE queues SET checksum = ~checksum", ()).unwrap();
    node.log.wait_for_nth(4, "a record does not match its checksum");
    db.execute("UPDATE queues SET checksum = ~checksum", ()).unwrap();
    let _receiver = lab.up_node("B");
    node.reload(1);
    eventually("all five arrive", || lab.inbox("in") == (0..5).map(body).collect::<Vec<_>>());
}

struct Outcome {
    is_reported: bool,
    lost: usize,
}

/// Starts both nodes. All that is `expected` arrives once, or else a node says what is wrong.
fn judge(lab: &Lab, expected: &[String], case: &str) -> Outcome {
    let nodes = Process::spawn(lab.shell("exec outernet up net.toml"));
    let mut has_started = false;
    eventually(&format!("{case}: the nodes start"), || {
        has_started = nodes.log.so_far().contains("listening: ");
        has_started || nodes.log.so_far().contains("only a newer outernet can read")
    });
    if !has_started {
        return Outcome { is_reported: true, lost: 0 };
    }
    let mut is_reported = false;
    eventually(&format!("{case}: all has arrived, or the damage is reported"), || {
        let nodes = status(lab);
        is_reported = nodes.iter().any(has_alarm);
        let is_done = nodes[0]["queue"]["waiting"] == 0;
        is_done && (is_reported || lab.inbox("in") == expected)
    });
    let arrived = lab.inbox("in");
    let sent: Vec<_> = (0..60).map(body).collect();
    assert!(arrived.iter().all(|message| sent.contains(message)), "{case}: a message was altered");
    let lost = expected.iter().filter(|message| !arrived.contains(message)).count();
    Outcome { is_reported, lost }
}

/// Leaves 60 messages in A's queue, of which B has delivered 20. Each store has half in its log.
fn fill_both_stores(lab: &Lab) {
    let nodes = lab.up();
    send(lab, "once", 0..10);
    nodes.stop().exits(0);
    lab.queue("B");
    let nodes = lab.up();
    send(lab, "once", 10..20);
    drop(nodes);
    queue_and_stop(lab, 30);
    let node = lab.up_node("A");
    send(lab, "hold", 30..60);
    drop(node);
    lab.run("mkdir sound && rm -r a/reserve b/reserve in && mv a b sound").exits(0);
}

/// Each seed flips one bit. Gives how often each number of lost messages was reported.
fn flip_bits(seeds: impl Iterator<Item = u64>) -> BTreeMap<Option<usize>, usize> {
    let lab = Lab::chain(2, STORES);
    fill_both_stores(&lab);
    let bodies = lab.list("sound/a/bodies");
    let expected: Vec<_> = (20..60).map(body).collect();
    let mut outcomes = BTreeMap::new();
    for seed in seeds {
        let mut random = Rng::with_seed(seed);
        let body = format!("a/bodies/{}", random.choice(&bodies).unwrap());
        let (queue, log) = ("a/store.db", "a/store.db-wal");
        let files =
            [queue, queue, queue, log, log, &body, "b/store.db", "b/store.db", "b/store.db-wal"];
        let file = random.choice(files).unwrap();
        lab.run("rm -rf a b in && cp -r sound/a sound/b .").exits(0);
        let mut bytes = fs::read(lab.path(file)).unwrap();
        // Most of a small database is empty space, so two flips in three look for a byte in use.
        let any = (0..).map(|_| random.usize(..bytes.len()));
        let at = { any }.find(|at| seed % 3 == 0 || bytes[*at] != 0).unwrap();
        let bit = random.u8(..8);
        bytes[at] ^= 1 << bit;
        lab.write(file, bytes);
        let outcome =
            judge(&lab, &expected, &format!("seed {seed}, bit {bit} of byte {at} of {file}"));
        *outcomes.entry(outcome.is_reported.then_some(outcome.lost)).or_default() += 1;
    }
    outcomes
}

#[test]
fn a_flipped_bit_alters_nothing_and_loses_nothing_in_silence() {
    let outcomes = flip_bits(0..40);
    assert!(outcomes.keys().any(Option::is_some), "no flip was noticed");
}

#[test]
#[ignore = "takes minutes; run with --ignored"]
fn two_thousand_flipped_bits_alter_nothing_and_lose_nothing_in_silence() {
    const THREADS: u64 = 4;
    let first: u64 = env::var("OUTERNET_SEED").map_or(40, |seed| seed.parse().unwrap());
    let mut outcomes = BTreeMap::<_, usize>::new();
    thread::scope(|scope| {
        let seeds = |thread| (first + thread..first + 2000).step_by(THREADS as usize);
        let threads: Vec<_> =
            (0..THREADS).map(|thread| scope.spawn(move || flip_bits(seeds(thread)))).collect();
        for (lost, count) in threads.into_iter().flat_map(|thread| thread.join().unwrap()) {
            *outcomes.entry(lost).or_default() += count;
        }
    });
    writeln!(
        io::stderr(),
        "flips by the messages reported lost, with None for no effect: {outcomes:?}"
    )
    .unwrap();
    assert_eq!(outcomes.values().sum::<usize>(), 2000);
}
