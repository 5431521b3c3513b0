//! Stores and recordings that the last release has written. Only commands look at them.

use serde_json::Value;

use super::{LAST_RELEASE, up_with};
use crate::support::{Lab, Process, eventually};

const STORES: &str = "
    nodes.A.store = 'a'
    nodes.B.store = 'b'
    nodes.C.store = 'c'
    nodes.C.app = { inbox = 'in', keep_names = true }
    nodes.C.apps.run.exec = ['sh', '-c', 'test -e ready && cat >> ran']";

/// A node that is killed leaves its last commits in the database's log.
const ENDINGS: [fn(Process); 2] = [drop, |node| _ = node.stop().exits(0)];

fn up_old(lab: &Lab, node: &str) -> Process {
    up_with(lab, &LAST_RELEASE, &format!("--node {node}"))
}

fn old_queue(lab: &Lab, node: &str) -> Vec<Value> {
    lab.json_lines(&format!("{} queue net.toml {node} --json", *LAST_RELEASE), 0)
}

/// Today's `queue` lists the same entries, with these `fields` as they were.
#[track_caller]
fn still_holds(lab: &Lab, node: &str, before: &[Value], fields: &[&str]) {
    let pick = |entries: &[Value]| -> Vec<Vec<Value>> {
        let of_entry = |entry: &Value| fields.iter().map(|field| entry[field].clone()).collect();
        entries.iter().map(of_entry).collect()
    };
    assert_eq!(pick(&lab.queue(node)), pick(before), "{fields:?} at {node}");
}

/// What no further try changes.
const LASTING: [&str; 8] =
    ["id", "state", "name", "origin", "destination", "size", "queued", "expires"];

#[test]
#[ignore = "needs the git history; run with --ignored"]
fn waiting_messages_are_listed_saved_and_delivered_in_order() {
    for end in ENDINGS {
        let lab = Lab::chain(3, &format!("{STORES}\nnodes.C.apps.log.inbox = 'log'"));
        let (old, node) = (&*LAST_RELEASE, up_old(&lab, "A"));
        lab.write("files/empty", "");
        lab.write("files/blåbær 100%", b"\xff\0.\n");
        lab.run("head -c 1000000 /dev/urandom > files/large").exits(0);
        lab.run(&format!("{old} send --queue -r --id KEY C files")).exits(0);
        lab.run(&format!("seq 300 | {old} send --queue --lines C/log")).exits(0);
        let before = old_queue(&lab, "A");
        assert_eq!(before.len(), 303);
        end(node);

        still_holds(&lab, "A", &before, &LASTING);
        lab.run("outernet queue net.toml A --save KEY/files/large | cmp - files/large").exits(0);
        let sender = lab.up_node("A");
        still_holds(&lab, "A", &before, &LASTING);
        let _others = (lab.up_node("C"), lab.up_node("B"));
        eventually("all are delivered", || lab.queue("A").is_empty() && lab.queue("B").is_empty());
        lab.run("diff -r files in/A/files").exits(0);
        assert_eq!(lab.inbox("log"), (1..=300).map(|line| line.to_string()).collect::<Vec<_>>());
        eventually("no store reports a loss", || lab.run("outernet status").status == Some(0));
        sender.stop().exits(0);
    }
}

#[test]
#[ignore = "needs the git history; run with --ignored"]
fn undeliverable_messages_and_reports_keep_their_verdicts_and_can_be_retried() {
    for end in ENDINGS {
        let lab = Lab::chain(3, STORES);
        let [sender, relay] = ["A", "B"].map(|node| up_old(&lab, node));
        lab.session_with(0, "hold", "C/run").ask("DATA id=x name=n\none\n.\n", &["102"]);
        eventually("B has taken it over", || old_queue(&lab, "A").is_empty());
        let receiver = up_old(&lab, "C");
        eventually("only the message and its report are left", || {
            old_queue(&lab, "A").len() == 1 && old_queue(&lab, "B").len() == 1
        });
        let before = ["A", "B"].map(|node| (node, old_queue(&lab, node)));
        assert_eq!(
            [&before[0].1[0]["state"], &before[1].1[0]["state"]],
            ["report", "undeliverable"]
        );
        [sender, relay, receiver].into_iter().for_each(end);

        let _nodes = lab.up();
        for (node, entries) in &before {
            still_holds(&lab, node, entries, &LASTING);
            still_holds(&lab, node, entries, &["verdict", "may_have_arrived"]);
        }
        lab.write("ready", "");
        lab.run("outernet queue net.toml B --retry x").exits(0);
        eventually("it is delivered", || lab.queue("B").is_empty());
        assert_eq!(lab.read("ran"), "one\n");
        assert_eq!(lab.run("outernet queue net.toml A --drop x").exits(0), "dropped 1\n");
    }
}

#[test]
#[ignore = "needs the git history; run with --ignored"]
fn ids_are_remembered_and_a_part_is_resumed() {
    for end in ENDINGS {
        let lab = Lab::chain(3, STORES);
        let node = up_old(&lab, "C");
        let delivered = "DATA id=a name=a\nfirst.\n";
        lab.session_with(20, "once", "C").ask(delivered, &["101"]);
        let large = "0123456789".repeat(200_000);
        let words = format!("DATA id=p name=p hash={}", blake3::hash(large.as_bytes()));
        let mut cut = lab.session_with(20, "once", "C");
        cut.say(format!("{words}\n{}", &large[..1_500_000]));
        cut.half_close();
        cut.rest();
        let arrived = || -> usize {
            let mut client = lab.session_with(20, "once", "C");
            client.say(format!("{words} ask\n.\n"));
            client.line().split_once("offset=").expect("it has a part").1.parse().unwrap()
        };
        let offset = arrived();
        end(node);

        lab.run("rm in/C/a").exits(0);
        let _node = lab.up_node("C");
        assert_eq!(arrived(), offset);
        let mut client = lab.session_with(20, "once", "C");
        client.ask(format!("{words} offset={offset}\n{}.\n", &large[offset..]), &["101"]);
        client.ask(delivered, &["101"]);
        client.ask("DATA id=a name=a\nother.\n", &["402 C:0 failure=final*"]);
        assert_eq!(lab.list("in/C"), ["p"]);
        assert!(lab.read("in/C/p") == large);
    }
}

#[test]
#[ignore = "needs the git history; run with --ignored"]
fn a_recording_replays_with_every_reply() {
    let more = "nodes.A.terminals = [4]\nnodes.C.apps.cat = { exec = ['cat'], answer = true }";
    let lab = Lab::chain(3, &format!("{STORES}\n{more}"));
    let (old, nodes) = (&*LAST_RELEASE, up_with(&lab, &LAST_RELEASE, "--record out.jsonl"));
    lab.connect(4).ask(
        b"TO:C\nDATA\nbytes \\. \xff\n.\nwhat\nTO:NOBODY\nQUIT\n",
        &["100", "100", "300", "301", "200"],
    );
    lab.write("large", "large\n".repeat(30_000));
    for command in ["send C", "send --id x C", "send --queue C", "call C/cat"] {
        lab.run(&format!("{old} {command} large")).exits(0);
    }
    nodes.stop().exits(0);

    let replay = |program| lab.run(&format!("{program} replay out.jsonl --network net.toml"));
    let summary = replay("outernet").exits(0);
    assert!(summary.starts_with("the replay matches out.jsonl, in "), "{summary}");
    assert_eq!(summary, replay(old).exits(0));
}
