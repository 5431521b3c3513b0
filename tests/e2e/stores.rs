//! A store that is locked, older, newer or full, and the keys that ask for one.

use std::fs;

use rusqlite::Connection;

use crate::support::{Lab, Process, chain, eventually, in_repository};

const STORES: &str = "nodes.A.store = 'a'\nnodes.B.store = 'b'\nnodes.B.app.inbox = 'in'";

#[test]
fn a_store_that_cannot_be_used_is_named_and_left_as_it_is() {
    let lab = Lab::chain(2, STORES);
    let node = lab.up_node("A");
    lab.run("echo kept | outernet send --queue B").exits(0);
    lab.write("twin.toml", lab.fill("nodes.A = { address = '@40', store = 'a' }"));
    lab.run("outernet up twin.toml").fails(1, &["/a: another process has it open"]);
    node.stop().exits(0);
    lab.write("other.toml", lab.fill("nodes.Z = { address = '@40', store = 'a' }"));
    lab.run("outernet up other.toml").fails(1, &["/a: it belongs to the node A"]);

    // The operator's connection is the last, and moves the log into the database as it closes.
    assert_eq!(lab.queue("A").len(), 1);
    let sound = fs::read(lab.path("a/store.db")).unwrap();
    let changed =
        |at: usize, bytes: &[u8]| [&sound[..at], bytes, &sound[at + bytes.len()..]].concat();
    let newer = changed(60, &3u32.to_be_bytes());
    let cause = "it has format version 3, which only a newer outernet can read";
    lab.write("a/store.db", &newer);
    lab.run("outernet up net.toml --node A").fails(1, &["cannot use the store", cause]);
    lab.run("outernet queue net.toml A").fails(2, &[cause]);
    assert!(fs::read(lab.path("a/store.db")).unwrap() == newer);
    for (database, cause) in [
        (changed(0, b"garbage"), "store.db is damaged"),
        (changed(100, &[0xff; 500]), "store.db is damaged"),
        (sound[..5000].into(), "store.db is damaged"),
        (Vec::new(), "store.db is damaged: it is missing or empty"),
    ] {
        lab.write("a/store.db", &database);
        lab.run("outernet queue net.toml A").fails(2, &[cause]);
        assert!(fs::read(lab.path("a/store.db")).unwrap() == database);
    }
    lab.write("a/store.db", sound);
    let _nodes = lab.up();
    eventually("it arrives", || lab.inbox("in") == ["kept\n"]);
}

#[test]
fn a_damaged_body_is_named_and_set_aside_and_the_rest_go_on() {
    let lab = Lab::chain(2, STORES);
    let node = lab.up_node("A");
    let large = "x".repeat(100_000);
    let wire = format!(
        "DATA id=file\n{large}.\nDATA id=row\nin the database.\nDATA id=key\n.\nDATA id=sound\nsound.\n"
    );
    lab.session_with(0, "hold", "B").ask(wire, &["102"; 4]);
    node.stop().exits(0);
    assert_eq!(lab.queue("A").len(), 4);
    let body = format!("bodies/{}", lab.list("a/bodies")[0]);
    lab.write(&format!("a/{body}"), large.replacen('x', "y", 1));
    lab.write("a/bodies/1-0000000000000000", "left by a crash");
    let mut database = fs::read(lab.path("a/store.db")).unwrap();
    let at = database.windows(15).position(|bytes| bytes == b"in the database").unwrap();
    database[at] ^= 1;
    // In its row, the name of the first store follows the id.
    let at = database.windows(4).position(|bytes| bytes == b"keyA").unwrap();
    database[at + 3] = b'!';
    lab.write("a/store.db", database);

    let _nodes = lab.up();
    eventually("only the damaged ones are left", || {
        lab.queue("A").len() == 3 && lab.list("a/bodies").len() == 1
    });
    assert_eq!(lab.inbox("in"), ["sound"]);
    for (entry, file) in lab.queue("A").iter().zip([&body, "store.db", "store.db"]) {
        let verdict = entry["verdict"].as_str().unwrap();
        assert!(verdict.starts_with(&format!("damaged at A: {file} is damaged")), "{verdict}");
    }
    lab.run("outernet queue net.toml A --save row").fails(1, &["store.db is damaged"]);
}

/// The sample holds two messages from A to B that have expired.
#[test]
fn a_store_of_the_first_format_opens_whole() {
    let lab = Lab::chain(2, STORES);
    let sample = in_repository("tests/data/store-1");
    lab.run(&format!("cp -r {} a", sample.display())).exits(0);
    let states: Vec<_> = lab.queue("A").iter().map(|entry| entry["state"].clone()).collect();
    assert_eq!(states, ["undeliverable"; 2]);
    let _nodes = lab.up();
    lab.run("outernet queue net.toml A --retry all").exits(0);
    eventually("both arrive", || lab.inbox("in") == ["small\n".into(), "large\n".repeat(12_000)]);
}

/// The sample, with so many more messages that its migration takes a while.
fn long_store_of_the_first_format(lab: &Lab) -> usize {
    let sample = in_repository("tests/data/store-1");
    lab.run(&format!("rm -rf a && cp -r {} a", sample.display())).exits(0);
    let db = Connection::open(lab.path("a/store.db")).unwrap();
    let copy = "INSERT INTO messages SELECT NULL, queue, state, id, name, via, first_store, since, expires,
                is_repeat, handover, verdict, cost, size, hash, file, body FROM messages WHERE file IS NULL";
    2 + (0..15).map(|_| db.execute(copy, ()).unwrap()).sum::<usize>()
}

fn format_version(lab: &Lab) -> i64 {
    let db = Connection::open(lab.path("a/store.db")).unwrap();
    db.pragma_query_value(None, "user_version", |row| row.get(0)).unwrap()
}

#[test]
fn a_migration_that_is_killed_leaves_the_first_format_whole() {
    let lab = Lab::chain(2, STORES);
    let count = long_store_of_the_first_format(&lab);
    let listing = || lab.run("outernet queue net.toml A --json | cksum").exits(0);
    let before = listing();
    let node = Process::spawn(lab.shell("exec outernet up net.toml --node A"));
    eventually("it has begun", || {
        fs::metadata(lab.path("a/store.db-wal")).is_ok_and(|log| log.len() > 100_000)
    });
    drop(node);
    assert_eq!((format_version(&lab), listing()), (1, before));

    let node = lab.up_node("A");
    eventually("it has migrated", || {
        lab.run("outernet status").out.contains(&format!("{count} undeliverable"))
    });
    node.stop().exits(0);
    assert_eq!((format_version(&lab), lab.queue("A").len()), (2, count));
}

#[test]
fn a_damaged_store_of_the_first_format_is_left_as_it_is_and_its_node_relays() {
    let lab = Lab::chain(2, STORES);
    lab.run(&format!("cp -r {} a", in_repository("tests/data/store-1").display())).exits(0);
    let database = fs::read(lab.path("a/store.db")).unwrap()[..5000].to_vec();
    lab.write("a/store.db", &database);
    let _nodes = lab.up();
    lab.run("echo | outernet send B").exits(0);
    lab.run("echo | outernet send --queue B").fails(1, &["store.db is damaged"]);
    assert!(lab.run("outernet status").exits(1).contains("its store takes and sends no messages"));
    lab.run("outernet queue net.toml A").fails(2, &["restore the folder, or move it aside"]);
    assert!(fs::read(lab.path("a/store.db")).unwrap() == database);
}

#[test]
fn a_reader_of_the_database_holds_nobody_up() {
    let lab = Lab::chain(2, &format!("{STORES}\nlimits.stall_timeout = '10s'"));
    let _node = lab.up_node("A");
    lab.run("yes $(seq -s, 300) | head -n 2000 | outernet send --queue --lines B").exits(0);
    let reader = Connection::open(lab.path("a/store.db")).unwrap();
    reader.execute_batch("BEGIN; SELECT count(*) FROM messages").unwrap();
    // The node then shrinks the database, and tries to empty the log.
    lab.run("outernet queue net.toml A --drop all").exits(0);
    let other = Connection::open(lab.path("a/store.db")).unwrap();
    let pages =
        || other.pragma_query_value(None, "page_count", |row| row.get::<_, i64>(0)).unwrap();
    eventually("it has shrunk", || pages() < 200);
    lab.run("echo | outernet send --queue B").exits(0);
}

#[test]
fn a_part_is_listed_and_can_be_dropped() {
    let lab = Lab::chain(2, STORES);
    let _nodes = lab.up();
    let mut session = lab.session_with(0, "once", "B");
    session.say(format!("DATA id=cut\n{}", "x".repeat(300_000)));
    eventually("it arrives", || lab.list("b/parts").len() == 1);
    drop(session);
    eventually("it counts", || !lab.run("outernet status").out.contains("the queue of B is empty"));
    assert!(lab.run("outernet queue net.toml B").exits(0).starts_with("part "));
    assert_eq!(
        lab.run("outernet queue net.toml B --drop all").exits(0),
        "dropped 0\ndropped 1 part\n"
    );
    eventually("it is gone", || lab.run("outernet status").out.contains("the queue of B is empty"));
}

#[test]
#[ignore = "needs root, to mount a small tmpfs; run with --ignored"]
fn a_full_disk_confirms_nothing_more_and_its_queue_still_runs_empty() {
    let lab = Lab::chain(2, STORES);
    let mount = "mkdir a && mount -t tmpfs -o size=3m none a";
    let node = lab.start(&format!(
        "exec unshare --mount sh -c '{mount} && exec outernet up net.toml --node A'"
    ));
    lab.write("large", "x".repeat(4_000_000));
    lab.run("outernet send --queue B large")
        .fails(1, &["over a limit at A", "no space left on device"]);
    let sent = lab.json_lines(
        "yes $(seq -s, 150) | head -n 100000 | outernet send --queue --lines --json B",
        1,
    );
    let queued = sent.iter().take_while(|message| message["outcome"] == "queued").count();
    assert!(
        queued > 100 && sent[queued..].iter().all(|message| message["outcome"] == "refused"),
        "{queued}"
    );
    assert!(sent[queued]["reason"].as_str().unwrap().contains("no space left on device"));

    let _receiver = lab.up_node("B");
    eventually("the queue is empty", || {
        lab.run("outernet status").out.contains("the queue of A is empty")
    });
    assert_eq!(lab.inbox("in").len(), queued);
    lab.run("echo more | outernet send --queue --retry 1m B").exits(0);
    node.stop().exits(0);
}

#[test]
fn a_store_can_come_with_a_reload_and_its_keys_are_checked() {
    let lab = Lab::chain(2, "nodes.B.app.inbox = 'in'");
    let nodes = lab.up();
    lab.run("outernet queue net.toml A").fails(2, &["A has no `store`"]);
    lab.set_network(&chain(2, STORES));
    assert_eq!(
        lab.run("outernet queue net.toml A").exits(0),
        "A: 0 waiting, 0 undeliverable, 0 reports\n"
    );
    nodes.reload(1);
    nodes.reload(2);
    lab.run("echo new | outernet send --queue B").exits(0);
    eventually("it arrives", || lab.inbox("in") == ["new\n"]);

    for (keys, cause) in [
        ("nodes.A.store = ''", "`store` needs a folder"),
        ("nodes.A.app = { inbox = 'in', keep_names = true }", "`keep_names` needs a store"),
        ("nodes.A.app = { exec = ['cat'], keep_names = true }", "only `inbox` makes files"),
        ("limits.hold = '14d'", "`remember` (14days) must be longer than `hold` (14days)"),
    ] {
        lab.set_network(&chain(2, keys));
        lab.run("outernet check net.toml").fails(2, &["net.toml:4:", cause]);
    }
}
