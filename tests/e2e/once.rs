//! Sessions with ids: exactly once, names, and the kinds of failure.

use std::{fs, os::unix::fs::symlink, thread};

use crate::support::{Lab, eventually};

/// A to C by way of B, where only C has a store.
fn lab(more: &str) -> Lab {
    Lab::chain(3, &format!("nodes.C.store = 'store'\nnodes.C.app.inbox = 'in'\n{more}"))
}

#[test]
fn a_copy_is_confirmed_and_not_delivered_whatever_has_happened_since() {
    let lab = lab("");
    let nodes = lab.up();
    let first = "DATA id=a\nfirst\n.\n";
    lab.session_with(0, "once", "C")
        .ask(format!("{first}{first}DATA id=b\nsecond\n.\n"), &["100"; 3]);
    assert_eq!(lab.inbox("in"), ["first\n", "second\n"]);

    fs::remove_dir_all(lab.path("in")).unwrap();
    drop(nodes);
    let _nodes = lab.up();
    let mut client = lab.session_with(0, "once", "C");
    client.ask(first, &["100"]);
    client.ask(
        "DATA id=a\nother\n.\nDATA id=c\nbehind it\n.\n",
        &["402 A:2 B:2 C:0 failure=final -- this id was used for other content", "302*"],
    );
    assert_eq!(lab.list("in"), [""; 0]);
    // An id belongs to its origin.
    lab.session_with(10, "once", "C").ask(first, &["100"]);
    assert_eq!(lab.inbox("in"), ["first\n"]);
}

#[test]
fn copies_that_arrive_together_are_delivered_once() {
    let lab = lab(
        "nodes.C.apps.run.exec = ['sh', '-c', 'cat >> ran; echo \"$OUTERNET_ID $OUTERNET_NAME\" >> ran']",
    );
    let _nodes = lab.up();
    let large = "x".repeat(300_000);
    let mut wire: String = (0..50).map(|id| format!("DATA id={id}\n{id}.\n")).collect();
    wire += &format!("DATA id=large\n{large}.\n");
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| lab.session_with(0, "once", "C").ask(&wire, &["100"; 51]));
            scope.spawn(|| {
                lab.session_with(0, "once", "C/run")
                    .ask("DATA id=a%20b name=$(x)\nbody\n.\n", &["100"])
            });
        }
    });
    assert_eq!(
        lab.inbox("in"),
        (0..50).map(|id| id.to_string()).chain([large]).collect::<Vec<_>>()
    );
    assert_eq!(lab.list("in").len(), 51);
    assert_eq!(lab.read("ran"), "body\na b $(x)\n");
}

#[test]
fn a_session_with_ids_needs_a_store_at_its_end_and_others_see_nothing_new() {
    let lab = lab(
        "nodes.B.terminals = [5]\nnodes.B.routes = [{ to = 'T', port = 5 }]\nnodes.C.apps.tcp.tcp = '@50'",
    );
    let _nodes = lab.up();
    for mode in ["once", "hold"] {
        let ask = |to: &str, reply| {
            lab.connect(0).ask(
                format!("VIA:\nWITH:{mode}\nTO:{to}\nDATA id=a\nQUIT\n.\n"),
                &["100", "100", reply, "302*"],
            );
        };
        ask("B", "404 A:2 B:0 failure=final -- B has no store*");
        ask("T", "404 A:2 B:5 failure=final -- ids need an application*");
        ask("C/tcp", "404 A:2 B:2 C:0 failure=final -- a `tcp` application*");
        ask("C/none", "301 A:2 B:2 C:0 failure=final*");
        ask("NOBODY", "301 A failure=final*");
    }
    lab.connect(0).ask("TO:C\nDATA id=a\nQUIT\n", &["100", "300", "200"]);
    lab.connect(0)
        .ask("WITH:\nTO:C\nDATA id=a\nQUIT\n.\nDATA\nplain.\n", &["100", "100", "404*", "100"]);
    lab.connect(0).ask(
        "WITH:hold=soon\nTO:C\n",
        &["404 -- A needs a time such as 3d in `hold=soon`", "404*"],
    );
    lab.connect(0).ask(
        "WITH:hold=18446744073709551615s1000ms\nTO:C\n",
        &["404 -- A needs a time such as 3d in *", "404*"],
    );
    assert_eq!(lab.inbox("in"), ["plain"]);
}

#[test]
fn a_bad_data_line_is_refused_with_its_cause_and_its_body_is_never_read_as_commands() {
    let lab = lab("limits.message = 20");
    let _nodes = lab.up();
    for (line, body, reply) in [
        ("DATA".into(), "", "402 A:2 B:2 C:0 failure=final -- with `once`, a message needs an id*"),
        (
            "DATA id=100%".into(),
            "",
            "402 A:2 B:2 C:0 failure=final -- cannot read `id=100%` after DATA",
        ),
        (
            "DATA id=a\rb".into(),
            "",
            "402 A failure=final -- the DATA line holds a control character*",
        ),
        (
            format!("DATA id={}", "a".repeat(2000)),
            "",
            "402 A:2 B:2 C:0 failure=final -- the id must have*",
        ),
        (
            format!("DATA id={}", "a".repeat(20_000)),
            "",
            "403 A failure=final -- the DATA line is too long",
        ),
        (
            format!("DATA id=a hash={}", "0".repeat(64)),
            "",
            "402 A:2 B:2 C:0 failure=final -- the body does not match*",
        ),
        (
            "DATA id=a".into(),
            "more than twenty bytes",
            "403 A:2 failure=final -- larger than the message limit*",
        ),
    ] {
        let wire = format!("{line}\nTO:A\n{body}.\nDATA id=next\nx.\nQUIT\n");
        let mut client = lab.session_with(0, "once", "C");
        client.ask(wire, &[reply, "302*"]);
        assert!(matches!(&client.line()[..3], "200" | "302"));
    }
    assert_eq!(lab.list("in"), [""; 0]);
}

#[test]
fn keep_names_replaces_nothing_and_stays_inside_its_folder() {
    let lab = lab("nodes.C.apps.files = { inbox = 'files', keep_names = true }");
    let _nodes = lab.up();
    lab.session_with(0, "once", "C/files").ask(
        "DATA id=1 name=a/b%20c.txt\none.\nDATA id=2 name=a/b%20c.txt\ntwo.\nDATA id=3\nnameless.\n",
        &["100"; 3],
    );
    assert_eq!([lab.read("files/A/a/b c.txt"), lab.read("files/A/a/b c.txt.1")], ["one", "two"]);
    assert!(lab.list("files")[0].ends_with("Z-A-C_files"));

    fs::create_dir(lab.path("outside")).unwrap();
    symlink(lab.path("outside"), lab.path("files/A/link")).unwrap();
    symlink(lab.path("outside/target"), lab.path("files/A/dangling")).unwrap();
    let outside = lab.path("outside/x");
    for name in [
        "../x",
        "a/../../x",
        outside.to_str().unwrap(),
        "link/x",
        "a/b%20c.txt/x",
        &"n".repeat(256),
    ] {
        let wire = format!("DATA id=4 name={name}\nbad.\n");
        lab.session_with(0, "once", "C/files").ask(wire, &["402 A:2 B:2 C:0 failure=final*"]);
    }
    lab.session_with(0, "once", "C/files").ask("DATA id=4 name=dangling\nfour.\n", &["100"]);
    assert_eq!(lab.read("files/A/dangling.1"), "four");
    assert_eq!((lab.list("outside").len(), lab.list("files").len()), (0, 2));
}

#[test]
fn a_program_runs_again_only_after_a_failure_that_was_noted() {
    let lab = lab("nodes.C.apps.run.exec = ['sh', '-c', 'echo $OUTERNET_ID >> ran; . ./script']");
    let (_near, far) = (lab.start("exec outernet up net.toml --node A --node B"), lab.up_node("C"));
    let send = |id: &str, reply| {
        lab.session_with(0, "once", "C/run").ask(format!("DATA id={id}\n.\n"), &[reply])
    };
    for (script, reply) in [
        ("exit 75", "402 A:2 B:2 C:0 failure=temporary -- sh exited with status 75"),
        ("exit 1", "402 A:2 B:2 C:0 failure=final -- sh exited with status 1"),
        ("exit 0", "100"),
        ("exit 1", "100"),
    ] {
        lab.write("script", script);
        send("a", reply);
    }
    lab.write("script", "kill -KILL $PPID");
    send("b", "401 A:2 B:2 failure=temporary*");
    far.wait();
    let _far = lab.up_node("C");
    send("b", "401 A:2 B:2 C:0 failure=unknown -- an earlier copy was started*");
    assert_eq!(lab.read("ran"), "a\na\na\nb\n");
}

#[test]
fn an_id_and_a_part_are_forgotten_after_remember() {
    let lab = lab("limits.hold = '100ms'\nlimits.remember = '2s'");
    let _nodes = lab.up();
    let mut cut = lab.session_with(20, "once", "C");
    cut.say(format!("DATA id=cut\n{}", "x".repeat(100_000)));
    eventually("a part is written", || lab.list("store/parts").len() == 1);
    drop(cut);
    eventually("the id is new again", || {
        lab.session_with(0, "once", "C").ask("DATA id=a\n.\n", &["100"]);
        lab.inbox("in").len() == 2
    });
    eventually("the part is gone", || lab.list("store/parts").is_empty());
}

#[test]
fn pipelined_messages_share_their_syncs_and_keep_their_order() {
    let lab = lab("");
    let _nodes = lab.up();
    let wire: String = (0..1000).map(|number| format!("DATA\n{number}.\n")).collect();
    lab.session(0, "C").ask(wire, &["100"; 1000]);
    assert_eq!(lab.inbox("in"), (0..1000).map(|number| number.to_string()).collect::<Vec<_>>());
}
