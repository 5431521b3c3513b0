//! The flags of `send` that bring ids, names and pipelining, and the library's form of them.

use std::{fs, io::Write, os::unix::fs::symlink, process::Stdio, time::Duration};

use outernet::{Client, Code, Daemon, Message, Network, SendOptions};
use serde_json::json;

use crate::support::{Lab, Process, eventually};

const FILES: &str = "nodes.B.store = 'b'\nnodes.B.app = { inbox = 'in', keep_names = true }";

fn random_file(lab: &Lab, name: &str, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(size as u64).fill(&mut bytes);
    lab.write(name, &bytes);
    bytes
}

#[test]
fn a_folder_keeps_its_names_and_running_it_again_delivers_nothing_twice() {
    let lab = Lab::chain(2, FILES);
    let _nodes = lab.up();
    lab.write("photos/a/1 ä.jpg", "one");
    lab.write("photos/empty", "");
    let large = random_file(&lab, "photos/large", 5_000_000);
    symlink("/etc/passwd", lab.path("photos/link")).unwrap();
    let first = lab.run("cd photos && outernet send -r --id KEY B .");
    assert!(first.log.contains("./link: left out"), "{}", first.log);
    assert_eq!(first.exits(0).lines().count(), 3);
    let again = lab.json_lines("outernet send -r --id KEY --json B photos/", 0);
    assert_eq!(
        again[0],
        json!({
            "outcome": "delivered", "code": 100, "path": ["A:2", "B:0"], "reason": null,
            "id": "KEY/photos/a/1 ä.jpg", "name": "photos/a/1 ä.jpg", "safe_to_retry": true,
        })
    );
    assert_eq!(lab.list("in/A/photos"), ["a", "empty", "large"]);
    assert_eq!(
        (lab.list("in/A/photos/a").len(), lab.read("in/A/photos/a/1 ä.jpg")),
        (1, "one".into())
    );
    assert!(fs::read(lab.path("in/A/photos/large")).unwrap() == large);

    lab.run("outernet send --id KEY B photos/empty ./photos/empty")
        .fails(2, &["have the same name"]);

    // One file that is refused for good does not stop the others.
    lab.write("photos/empty", "changed");
    lab.write("photos/new", "new");
    let third = lab.json_lines("outernet send -r --id KEY --json B photos", 1);
    let outcomes: Vec<_> =
        third.iter().map(|message| message["outcome"].as_str().unwrap()).collect();
    assert_eq!(outcomes, ["delivered", "refused", "delivered", "delivered"]);
}

#[test]
fn a_transfer_that_is_cut_goes_on_and_a_changed_source_starts_again() {
    const SIZE: usize = 100_000_000;
    let lab = Lab::chain(2, &format!("{FILES}\nnodes.A.ports.2.peer = '@50'"));
    let (link, _nodes) = (lab.forwarder(50, 11), lab.up());
    let mut bytes = random_file(&lab, "file", SIZE);
    link.cut_after(SIZE / 4 * 3);
    let sent = lab.run("cat file | outernet send --retry 1m B");
    assert!(sent.log.contains("trying again"), "{}", sent.log);
    sent.exits(0);
    assert!(link.carried() < SIZE / 10 * 11, "{} bytes were carried", link.carried());
    assert!(fs::read(lab.path("in").join(&lab.list("in")[0])).unwrap() == bytes);

    // More must be left than sockets can buffer, or A may hand over the body's end and answer 401.
    bytes.truncate(SIZE / 2);
    lab.write("file", &bytes);
    link.cut_after(SIZE / 20);
    lab.run("outernet send --id x B file").fails(1, &["(400)"]);
    bytes[0] ^= 1;
    lab.write("file", &bytes);
    lab.run("outernet send --id x B file").exits(0);
    assert!(fs::read(lab.path("in/A/file")).unwrap() == bytes);
    assert_eq!(lab.list("b/parts"), [""; 0]);
}

/// Sends 1 KB lines to a shell. Each `nth` runs `failure`, in which `$N` is its number.
fn failures_cost_under_three_times_the_size(flags: &str, nth: usize, failure: &str) {
    const LINES: usize = 120;
    let lab = Lab::chain(
        2,
        "nodes.A.store = 'a'\nnodes.A.ports.2.peer = '@50'\n\
         nodes.B.store = 'b'\nnodes.B.app.exec = ['sh']",
    );
    let link = lab.forwarder(50, 11);
    let _nodes = lab.up();
    let mut lines = String::new();
    for number in 1..=LINES {
        let rest = if number % nth == 0 { failure } else { "" };
        lines += &format!("{:<1000}\n", format!("N={number}; echo $N >> ran; {rest}"));
    }
    lab.write("lines", lines + "touch end\n");
    lab.run(&format!("outernet send --lines {flags} B lines"));
    eventually("the last line has run", || lab.path("end").exists());
    let mut ran: Vec<usize> = lab.read("ran").lines().map(|line| line.parse().unwrap()).collect();
    ran.dedup();
    assert_eq!(ran, Vec::from_iter(1..=LINES));
    let carried = link.carried();
    assert!(carried < 3 * LINES * 1000, "{carried} bytes with {flags}, {nth}, {failure}");
}

const FAILURES: [(usize, &str); 4] =
    [(1, "exit 1"), (2, "exit 1"), (9, "exit 1"), (9, "test -e $N || { touch $N; exit 75; }")];

#[test]
fn a_sender_does_not_send_all_the_rest_again_after_each_failure() {
    for (nth, failure) in FAILURES {
        failures_cost_under_three_times_the_size("--id x --retry 1m", nth, failure);
    }
}

#[test]
fn a_store_does_not_send_all_the_rest_again_after_each_failure() {
    for (nth, failure) in FAILURES {
        failures_cost_under_three_times_the_size("--queue", nth, failure);
    }
}

#[test]
fn a_file_that_changes_while_it_is_sent_is_not_delivered() {
    let lab = Lab::new();
    random_file(&lab, "file", 60_000_000);
    let node = lab.mock(0);
    let sender = Process::spawn(lab.shell("exec outernet send --id x B file"));
    let mut peer = node.accept();
    for (heard, reply) in [
        ("VIA:", "100"),
        ("WITH:once", "100"),
        ("TO:B", "101"),
        ("DATA id=x*", ""),
        (".", "103"),
        ("DATA id=x name=file", ""),
    ] {
        peer.hear(&[heard]);
        peer.say(if reply.is_empty() { String::new() } else { format!("{reply}\n") });
    }
    fs::OpenOptions::new().append(true).open(lab.path("file")).unwrap().write_all(b"more").unwrap();
    let mut rest = Vec::new();
    std::io::Read::read_to_end(&mut peer.0, &mut rest).unwrap();
    assert!(!rest.ends_with(b"more.\n"));
    sender
        .wait()
        .fails(2, &["file: cannot read the message: the file changed while it was being sent"]);
}

#[test]
fn lines_go_as_they_come_and_outlast_a_restart() {
    let lab = Lab::chain(2, FILES);
    let nodes = lab.up();
    let mut command = lab.shell("exec outernet send --lines --retry 1m --id log B > out");
    let mut sender = command.stdin(Stdio::piped()).spawn().unwrap();
    let mut input = sender.stdin.take().unwrap();
    input.write_all(b"first.\r\n\n").unwrap();
    eventually("two have arrived", || lab.inbox("in") == ["first.", ""]);
    drop(nodes);
    input.write_all(b"last").unwrap();
    drop(input);
    let _nodes = lab.up();
    assert!(sender.wait().unwrap().success());
    assert_eq!(lab.inbox("in"), ["first.", "", "last"]);
    assert!(lab.read("out").ends_with("standard input, line 3: 4 B delivered to B\n"));
}

#[test]
fn a_retry_tells_its_age_and_is_refused_past_remember() {
    let lab = Lab::chain(2, &format!("{FILES}\nlimits = {{ hold = '1s', remember = '2s' }}"));
    let node = lab.mock(50);
    let sender = Process::spawn(lab.shell("echo x | outernet send --via @50 --retry 1m --id a B"));
    for (line, reply) in [("DATA id=a", ""), ("DATA id=a age=*", "101\n")] {
        let mut peer = node.accept();
        peer.hear(&["VIA:"]);
        peer.ask("100\n", &["WITH:once"]);
        peer.ask("100\n", &["TO:B"]);
        peer.ask("101\n", &[line, "x", "."]);
        peer.say(reply);
    }
    sender.wait().exits(0);
    let _nodes = lab.up();
    let wire = "DATA id=a age=1900 again\n.\nDATA id=b age=2100 again\n.\n";
    lab.session_with(0, "once", "B").ask(wire, &["100", "401 A:2 B:0 failure=unknown*"]);
}

#[test]
fn without_a_store_only_what_is_safe_is_retried() {
    let lab = Lab::chain(
        2,
        "nodes.B.app.exec = ['sh', '-c', 'cat >> ran; test ! -e fatal || kill -KILL $PPID']",
    );
    let _near = lab.up_node("A");
    let sender = Process::spawn(lab.shell("echo one | outernet send --retry 1m B"));
    sender.log.wait_for("without ids or names, and retrying only what is safe");
    sender.log.wait_for("trying again");
    let _far = lab.up_node("B");
    sender.wait().exits(0);
    lab.run("echo | outernet send --id x B").fails(1, &["B has no store"]);

    lab.write("fatal", "");
    let unsure = lab.json_lines("echo two | outernet send --retry 1m --json B", 1).remove(0);
    assert_eq!(
        (&unsure["outcome"], &unsure["safe_to_retry"], &unsure["id"]),
        (&json!("unknown"), &json!(false), &json!(null))
    );
    assert_eq!(lab.read("ran"), "one\ntwo\n");
    lab.run("echo | outernet send --retry 100ms B")
        .fails(1, &["cannot reach B", "safe to send again"]);
}

#[test]
fn plain_send_opens_one_session_and_has_an_object_for_each_file() {
    let lab = Lab::new();
    ["a", "b", "c"].iter().for_each(|name| lab.write(name, name));
    let node = lab.mock(0);
    let sender = Process::spawn(lab.shell("exec outernet send --json T a b c"));
    let mut peer = node.accept();
    for (heard, reply) in [
        (&["VIA:"][..], "100\n"),
        (&["TO:T"], "100 A:5\n"),
        (&["DATA", "a."], "100\n"),
        (&["DATA", "b."], "401 A:5\n"),
    ] {
        peer.hear(heard);
        peer.say(reply);
    }
    let objects: Vec<serde_json::Value> =
        sender.wait().exits(1).lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let facts: Vec<_> = objects
        .iter()
        .map(|o| json!([o["name"], o["outcome"], o["code"], o["safe_to_retry"]]))
        .collect();
    assert_eq!(
        facts,
        [
            json!(["a", "written", 100, false]),
            json!(["b", "unknown", 401, false]),
            json!(["c", "refused", null, true])
        ]
    );
}

#[tokio::test]
async fn the_library_queues_and_a_mailbox_gets_each_id_once() {
    let lab = Lab::chain(2, "nodes.A.store = 'a'\nnodes.B.store = 'b'");
    lab.write("file", "from a file");
    let network = || Network::load(lab.path("net.toml")).unwrap();
    let _near = Daemon::builder(network()).node("A").start().await.unwrap();
    let mut client = Client::connect(&lab.address(0).to_string()).await.unwrap();
    let first = Message::new("first").with_id("1").with_name("a name");
    let messages =
        [first.clone(), first, Message::file(lab.path("missing")), Message::file(lab.path("file"))];
    let options = SendOptions::default().queue().retry_for(Duration::from_secs(60));
    let receipts = client.send_all("B", messages, options).await;
    let codes: Vec<_> =
        receipts.iter().map(|receipt| receipt.outcome().ok().map(|reply| reply.code())).collect();
    assert_eq!(codes, [Some(Code::Queued), Some(Code::Queued), None, Some(Code::Queued)]);

    let mut builder = Daemon::builder(network()).node("B");
    let mut mailbox = builder.mailbox("B");
    let _far = builder.start().await.unwrap();
    let delivery = mailbox.recv().await.unwrap();
    assert_eq!((delivery.id(), delivery.name()), (Some(&b"1"[..]), Some(&b"a name"[..])));
    assert_eq!(delivery.accept(), b"first");
    let delivery = mailbox.recv().await.unwrap();
    assert_eq!(delivery.id(), Some(receipts[3].id()));
    assert_eq!(delivery.accept(), b"from a file");
}

#[test]
fn json_has_the_exact_name_and_nothing_that_a_terminal_would_obey() {
    const NAME: &str = "é\u{1b}\u{7f}\u{9b}2J\u{202e}\u{2066}\u{200f}\u{2028}";
    let lab = Lab::chain(2, "nodes.B.store = 'b'\nnodes.B.app = 'discard'");
    let _nodes = lab.up();
    lab.write(&format!("files/{NAME}"), "x");
    for flags in ["", "--id x"] {
        let line = lab.run(&format!("outernet send --json {flags} B files/*")).exits(0);
        assert!(line.contains(r"é\u001b\u007f\u009b2J\u202e\u2066\u200f\u2028"), "{line:?}");
        assert_eq!(serde_json::from_str::<serde_json::Value>(&line).unwrap()["name"], NAME);
    }
}

#[test]
fn a_recording_and_a_json_log_have_nothing_that_a_terminal_would_obey() {
    let lab = Lab::chain(1, "nodes.A.app.exec = ['sh', '-c', 'cat >&2']");
    let node = lab.start("exec outernet up net.toml --log-format json --record out.jsonl");
    lab.session(0, "A").ask("DATA\n<\u{9b}\u{202e}>.\n", &["101*"]);
    for json in [node.stop().log, lab.read("out.jsonl")] {
        assert!(json.contains(r"<\u009b\u202e>") && json.is_ascii(), "{json:?}");
    }
}
