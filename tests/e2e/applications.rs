//! `inbox` and `exec`: 101 only for work that is done, and nothing left behind otherwise.

use std::{fs, path::Path};

use crate::support::{Lab, eventually};

pub(crate) fn exec(script: &str, more: &str) -> Lab {
    let lab = Lab::chain(2, &format!("nodes.B.app.exec = [\"sh\", \"job\"]\n{more}"));
    lab.write("job", script);
    lab
}

#[test]
fn any_bytes_cross_four_nodes_into_an_inbox_in_flat_memory() {
    let lab = Lab::chain(4, "nodes.D.app.inbox = \"in\"");
    let nodes = lab.up();
    lab.run("head -c 100000000 /dev/urandom > big; printf '\\\\.\\n.\\r\\n\\\\' > odd; : > empty")
        .exits(0);
    assert_eq!(
        lab.run("outernet send D big odd empty").exits(0).matches("delivered to D\n").count(),
        3
    );
    let stored = lab.list("in");
    assert_eq!(stored.len(), 3);
    for (name, original) in stored.iter().zip(["big", "odd", "empty"]) {
        assert!(name.ends_with("Z-A-D"), "{name}");
        lab.run(&format!("cmp {original} in/{name}")).exits(0);
    }
    assert!(nodes.memory("VmHWM") < 64.0);
}

#[test]
fn tar_rebuilds_a_folder_at_the_far_end() {
    let lab = Lab::chain(2, r#"nodes.B.app.exec = ["tar", "-x", "-C", "out"]"#);
    lab.write("tree/deep/a.txt", "a.\n");
    lab.write("tree/b", [0, 255, b'\\']);
    fs::create_dir(lab.path("out")).unwrap();
    let _nodes = lab.up();
    lab.run("tar c tree | outernet send B && diff -r tree out/tree").exits(0);
}

#[test]
fn a_program_gets_the_envelope_as_text_and_its_failure_is_402() {
    let routes = "nodes.A.routes = [{ to = \"O=*\", port = 2 }]\nnodes.B.routes = [{ to = \"O=*\", port = 0 }]";
    let lab =
        exec("echo \"$OUTERNET_TO|$OUTERNET_NODE|$OUTERNET_PATH\" > seen; exit $(cat)", routes);
    let _nodes = lab.up();
    lab.session(0, "O=$(false) x")
        .ask("DATA\n3.\nDATA\n0.\n", &["402 A:2 B:0 -- sh exited with status 3", "100"]);
    assert_eq!(lab.read("seen"), "O=$(false) x|B|A B\n");
}

#[test]
fn a_missing_program_is_402_with_the_reason() {
    let lab = Lab::chain(1, r#"nodes.A.app.exec = ["./absent"]"#);
    let _node = lab.up();
    lab.run("echo | outernet send A")
        .fails(1, &["failed at A: cannot start ./absent: no such file", "402"]);
}

#[test]
fn a_program_that_hangs_is_killed_with_its_children() {
    let lab = exec("sleep 600 & echo $! > pid; wait", "limits.exec_timeout = \"2s\"");
    let _nodes = lab.up();
    lab.session(0, "B").ask("DATA\n.\n", &["402 A:2 B:0 -- sh timed out*"]);
    let status = format!("/proc/{}/status", lab.read("pid").trim());
    eventually("its child is gone", || {
        fs::read_to_string(&status).map_or(true, |status| status.contains("zombie"))
    });
}

#[test]
fn no_more_programs_run_at_once_than_exec_concurrency() {
    let script =
        "mkdir lock || exit 1; cat >> all; head -c 5000000 /dev/zero | cksum > sum; rmdir lock";
    let lab = exec(script, "limits.exec_concurrency = 1");
    let _nodes = lab.up();
    let mut clients: Vec<_> = (0..8).map(|_| lab.session(0, "B")).collect();
    clients.iter_mut().for_each(|client| client.say("DATA\nx.\n"));
    clients.iter_mut().for_each(|client| client.hear(&["100"]));
    assert_eq!(lab.read("all"), "xxxxxxxx");
}

#[test]
fn a_write_that_fails_is_402_and_leaves_no_file() {
    let lab = Lab::chain(1, "nodes.A.app.inbox = \"in\"");
    let _node = lab.start("ulimit -f 100; exec outernet up net.toml");
    let mut client = lab.session(0, "A");
    client.ask(
        format!("DATA\n{}.\n", "x".repeat(500_000)),
        &["402 A:0 -- cannot store the message: file too large"],
    );
    client.ask("DATA\nsmall.\n", &["101"]);
    assert_eq!((lab.list("in").len(), lab.inbox("in")), (1, vec!["small".into()]));
}

#[test]
fn paths_start_at_the_folder_of_the_network_file() {
    let lab = Lab::chain(1, "nodes.A.app.inbox = \"in\"");
    let _node = lab.start("mkdir elsewhere; cd elsewhere; exec outernet up ../net.toml");
    lab.session(0, "A").ask("DATA\nhere.\n", &["101"]);
    assert_eq!(lab.inbox("in"), ["here"]);
    assert!(!Path::exists(&lab.path("elsewhere/in")));
}

#[test]
fn a_full_disk_is_reported_in_mid_body_to_a_client_that_can_take_that() {
    let lab = Lab::chain(3, "nodes.C.app.inbox = \"in\"");
    let nodes = lab.start("ulimit -f 100; exec outernet up net.toml");
    lab.run("outernet send C < /dev/zero").fails(1, &["at C: cannot store", "(402)"]);

    let mut netcat = lab.connect(0);
    netcat.ask(format!("TO:C\nDATA\n{}", "x".repeat(500_000)), &["100"]);
    nodes.log.wait_for_nth(2, "answered 402");
    netcat.ask(".\nDATA\nsmall.\n", &["402", "100"]);
}

#[test]
fn a_program_has_its_status_though_the_node_inherits_an_ignored_sigchld() {
    let lab = Lab::chain(1, "nodes.A.app.exec = ['sh']");
    let _node = lab.start("exec env --ignore-signal=CHLD outernet up net.toml");
    let replies = ["101*", "402 A:0 -- sh exited with status 3"];
    lab.session(0, "A").ask("DATA\ntrue.\nDATA\nexit 3.\n", &replies);
}

#[test]
fn a_short_message_for_a_program_needs_no_temporary_folder() {
    let lab = Lab::chain(1, "nodes.A.app.exec = ['sh', '-c', 'cat > got']");
    let _node = lab.start("TMPDIR=$PWD/missing exec outernet up net.toml");
    lab.run("echo a | outernet send A").exits(0);
    assert_eq!(lab.read("got"), "a\n");
    lab.run("head -c 1000000 /dev/zero | outernet send A").fails(1, &["no spool in $TMPDIR"]);
}
