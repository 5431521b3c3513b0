//! Stores on machines whose clocks are set while they run, or are wrong.

use std::fs;

use crate::support::{Lab, Process, eventually};

const STORES: &str =
    "nodes.A.store = 'a'\nnodes.B.store = 'b'\nnodes.C.store = 'c'\nnodes.C.app.inbox = 'in'";
const LONG_AGO: &str = "-50y";

/// Sets the clock of the nodes that [`start_with_clock`] has started, to this far from the real one.
pub(crate) fn set_clock(lab: &Lab, offset: &str) {
    lab.write("clock.new", offset);
    fs::rename(lab.path("clock.new"), lab.path("clock")).unwrap();
}

/// Runs `outernet up` with these `arguments`.
pub(crate) fn start_with_clock(lab: &Lab, arguments: &str) -> Process {
    lab.start(&format!(
        "export LD_PRELOAD=$(ls /usr/lib/*/faketime/libfaketimeMT.so.1) FAKETIME_TIMESTAMP_FILE=$PWD/clock \
         FAKETIME_NO_CACHE=1 FAKETIME_DONT_FAKE_MONOTONIC=1; exec outernet up {arguments}"
    ))
}

fn up_with_clock(lab: &Lab, node: &str) -> Process {
    start_with_clock(lab, &format!("net.toml --node {node}"))
}

/// Waits until the store has noted its clocks again, which it does at its first chore after a step.
fn step_clock(lab: &Lab, store: &str, offset: &str) {
    let commits = || fs::read(lab.path(&format!("{store}/commits"))).unwrap();
    let before = commits();
    set_clock(lab, offset);
    eventually("the store has noticed", || commits() != before);
}

#[test]
#[ignore = "needs faketime; run with --ignored"]
fn a_step_of_the_clock_forgets_no_id() {
    let lab = Lab::chain(3, STORES);
    set_clock(&lab, LONG_AGO);
    let send = || lab.session_with(20, "once", "C").ask("DATA id=x\nonce.\n", &["101"]);
    let node = up_with_clock(&lab, "C");
    send();
    for offset in ["+0", "+30d", LONG_AGO] {
        step_clock(&lab, "c", offset);
        send();
    }
    drop(node);
    set_clock(&lab, "+0");
    let _node = up_with_clock(&lab, "C");
    step_clock(&lab, "c", "+1d");
    step_clock(&lab, "c", "+2d");
    send();
    assert_eq!(lab.inbox("in"), ["once"]);
}

#[test]
#[ignore = "needs faketime; run with --ignored"]
fn a_step_of_the_clock_expires_nothing_here_or_at_a_later_store() {
    let lab = Lab::chain(3, STORES);
    set_clock(&lab, LONG_AGO);
    let node = up_with_clock(&lab, "A");
    lab.session_with(0, "hold", "C").ask("DATA id=x\nkept.\n", &["102"]);
    for offset in ["+0", "+30d", LONG_AGO] {
        step_clock(&lab, "a", offset);
    }
    let _relay = lab.up_node("B");
    node.reload(1);
    eventually("B has it", || lab.queue("A").is_empty());
    let _end = lab.up_node("C");
    eventually("it arrives", || lab.inbox("in") == ["kept"]);
}
