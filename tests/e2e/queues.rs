//! `hold`: from store to store, the undeliverable queue, reports, and `outernet queue`.

use std::{
    collections::HashSet,
    env, fs,
    io::Write,
    process::Stdio,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    thread,
};

use fastrand::Rng;
use serde_json::Value;

use crate::support::{Lab, Peer, chain, eventually};

const STORES: &str =
    "nodes.A.store = 'a'\nnodes.B.store = 'b'\nnodes.C.store = 'c'\nnodes.C.app.inbox = 'in'";

fn lab(more: &str) -> Lab {
    Lab::chain(3, &format!("{STORES}\n{more}"))
}

fn states(entries: &[Value]) -> Vec<String> {
    entries
        .iter()
        .map(|entry| {
            format!("{} {}", entry["id"].as_str().unwrap(), entry["state"].as_str().unwrap())
        })
        .collect()
}

#[track_caller]
fn comes_to_hold(lab: &Lab, node: &str, due: &[&str]) -> Vec<Value> {
    let mut held = Vec::new();
    eventually(&format!("{node} holds {due:?}"), || {
        held = lab.queue(node);
        states(&held) == due
    });
    held
}

#[test]
fn a_message_arrives_although_sender_and_receiver_are_never_up_together() {
    let lab = lab("");
    let large = "large.\n".repeat(100_000);
    lab.write("large", &large);
    let sender = lab.up_node("A");
    lab.connect(0)
        .ask("WITH:hold\nTO:C\nDATA id=1\nfirst.\nDATA\nno id.\n", &["100", "100", "102", "102"]);
    assert_eq!(lab.run("outernet send --queue C large").exits(0), "large: 683.6 KiB queued at A\n");
    // A store keeps what it has answered 102, also through a kill.
    drop(sender);
    assert_eq!(lab.queue("A").len(), 3);

    let (sender, relay) = (lab.up_node("A"), lab.up_node("B"));
    comes_to_hold(&lab, "A", &[]);
    sender.stop().exits(0);
    assert_eq!(lab.queue("B").len(), 3);
    let _receiver = lab.up_node("C");
    comes_to_hold(&lab, "B", &[]);
    assert_eq!(lab.inbox("in"), ["first", "no id", &large]);
    assert!(lab.list("in").iter().all(|name| name.ends_with("Z-A-C")));
    relay.stop().exits(0);
    assert_eq!([lab.list("a/bodies").len(), lab.list("b/bodies").len()], [0, 0]);
}

#[test]
fn a_later_store_takes_nothing_while_another_path_leads_to_the_end() {
    let lab = Lab::with(
        "links = [['A:1', 'B:1'], ['B:2', 'D:1'], ['A:2', 'C:1'], ['C:2', 'D:2']]\n\
         nodes.A = { address = '@0', store = 'a' }\n\
         nodes.B = { address = '@10', store = 'b', ports.2.peer = '@60' }\n\
         nodes.C.address = '@20'\n\
         nodes.D = { address = '@30', store = 'd' }",
    );
    let nodes = lab.up();
    lab.run("echo round | outernet send --queue D").exits(0);
    nodes.out.wait_for("for D, by way of A C D\nround\n");
    assert!(lab.queue("B").is_empty());
}

#[test]
fn one_dead_destination_holds_up_no_other_and_cannot_take_the_whole_queue() {
    let lab = lab("limits.queue = '100KiB'\nnodes.B.app.inbox = 'near'");
    let sender = lab.up_node("A");
    let mut client = lab.session_with(0, "hold", "C");
    let message = format!("DATA\n{}.\n", "x".repeat(10_000));
    client.ask(message.repeat(7), &["102"; 7]);
    client.ask(
        message.repeat(2),
        &["403 A:2 failure=temporary -- this destination's share of the queue*", "302*"],
    );
    lab.session_with(0, "hold", "B").ask(&message, &["102"]);
    lab.session_with(0, "hold", "B").ask(format!("DATA\n{}", "x".repeat(200_000)), &["403*"]);

    lab.session_with(0, "hold", "B")
        .ask(format!("DATA\n{}.\n", "x".repeat(80_000)), &["403 A:2 failure=final*"]);

    let _relay = lab.up_node("B");
    eventually("B has its message", || lab.inbox("near").len() == 1);
    lab.set_network(&chain(3, &format!("{STORES}\nlimits.queue = 0")));
    sender.reload(1);
    lab.run("echo | outernet send --queue C").fails(1, &["over a limit at A", "403"]);
}

#[test]
fn an_undeliverable_message_is_kept_and_reported_and_can_be_saved_retried_and_dropped() {
    let lab = lab("nodes.C.apps.run.exec = ['sh', '-c', 'test -e ready && cat >> ran']");
    let _near = lab.start("exec outernet up net.toml --node A --node B");
    lab.session_with(0, "hold", "C/run")
        .ask("DATA id=x name=n\none\n.\nDATA id=y\ntwo\n.\n", &["102"; 2]);
    eventually("B alone has both", || {
        let held = lab.queue("B");
        held.len() == 2 && held.iter().all(|entry| entry["may_have_arrived"] == false)
    });
    let _far = lab.up_node("C");
    let reports = comes_to_hold(&lab, "A", &["x report", "y report"]);
    let held = comes_to_hold(&lab, "B", &["x undeliverable", "y undeliverable"]);
    for entry in [&reports[0], &held[0]] {
        assert_eq!(entry["verdict"], "the application failed at C: sh exited with status 1");
        assert_eq!((&entry["name"], &entry["may_have_arrived"]), (&"n".into(), &false.into()));
    }
    let listing = lab.run("outernet queue net.toml B").exits(0);
    assert!(
        listing.ends_with(
            "it arrived, and was not accepted\nB: 0 waiting, 2 undeliverable, 0 reports\n"
        ),
        "{listing}"
    );

    assert_eq!(lab.run("outernet queue net.toml B --save y").exits(0), "two\n");
    lab.run("outernet queue net.toml A --retry x").fails(1, &["only a report"]);
    lab.run("outernet queue net.toml B --drop z").fails(1, &["B holds no message with the id `z`"]);
    lab.write("ready", "");
    lab.run("outernet queue net.toml B --drop x && outernet queue net.toml B --retry all").exits(0);
    comes_to_hold(&lab, "B", &[]);
    assert_eq!(lab.read("ran"), "two\n");
    assert_eq!(lab.run("outernet queue net.toml A --drop all").exits(0), "dropped 2\n");
}

#[test]
fn a_message_expires_at_its_own_time_and_one_with_no_route_says_where() {
    let lab = lab("nodes.C.routes = [{ to = 'X', port = 0 }]");
    let sender = lab.up_node("A");
    lab.session_with(0, "hold", "X").ask("DATA id=long\n.\n", &["102"]);
    lab.session_with(0, "hold=50ms", "X")
        .ask("DATA id=short held=A,0,99999999999999\n.\n", &["102"]);
    let held = comes_to_hold(&lab, "A", &["long waiting", "short undeliverable"]);
    assert!(held[1]["verdict"].as_str().unwrap().starts_with("expired at A"), "{held:?}");
    sender.log.wait_for("the message `short` for `X` is undeliverable: expired");

    lab.write("other.toml", lab.fill(&chain(3, STORES)));
    let _relay = lab.start("exec outernet up other.toml --node B");
    let held = comes_to_hold(&lab, "A", &["long undeliverable", "short undeliverable"]);
    assert!(held[0]["verdict"].as_str().unwrap().starts_with("unable to route at B"), "{held:?}");
}

#[test]
fn what_may_have_arrived_is_retried_past_remember_only_by_force() {
    let more = "nodes.A.store = 'a'\nnodes.B.store = 'b'\nnodes.B.app.exec = ['sh', '-c', 'kill -KILL $PPID']\n\
                limits = { hold = '3s', remember = '3001ms' }";
    let lab = Lab::chain(2, more);
    let (_receiver, _sender) = (lab.up_node("B"), lab.up_node("A"));
    lab.run("outernet send --queue --id x B < /dev/null").exits(0);
    assert_eq!(comes_to_hold(&lab, "A", &["x undeliverable"])[0]["may_have_arrived"], true);
    eventually("it is past `remember`", || {
        let retry = lab.run("outernet queue net.toml A --retry x");
        retry.status == Some(1) && retry.log.contains("add --force")
    });
    assert_eq!(
        lab.run("outernet queue net.toml A --retry x --force").exits(0),
        "1 message will be tried again\n"
    );
}

#[test]
fn the_queue_shows_in_metrics_status_and_the_maps_data() {
    let lab = lab("");
    let _sender = lab.start("exec outernet up net.toml --node A --admin @80");
    lab.session_with(0, "hold", "C").ask("DATA id=a\n12345.\nDATA id=b\n.\n", &["102"; 2]);
    eventually("the oldest has an age", || lab.metric(r#"queue_age_seconds{node="A"}"#) > 0);
    assert_eq!(lab.metric(r#"queue_messages{node="A",state="waiting"}"#), 2);
    assert_eq!(lab.metric(r#"queue_bytes{node="A"}"#), 5 + 2 * (1 + 256));
    let status = lab.run("outernet status").exits(1);
    assert!(status.contains("the queue of A has 2 waiting (the oldest for "), "{status}");
    assert_eq!(lab.json_lines("outernet status --json", 1)[0]["nodes"][0]["queue"]["waiting"], 2);
    let map: Value = serde_json::from_str(&lab.get("/api/state")).unwrap();
    assert_eq!(map["nodes"][0]["queue"]["waiting"], 2);
}

/// Kills a random node each time that a consumer has taken some more messages.
#[test]
#[expect(clippy::print_stdout, reason = "the figures of a long run are its result")]
fn nothing_queued_is_lost_or_doubled_when_nodes_are_killed() {
    const NODES: [&str; 3] = ["A", "B", "C"];
    const AHEAD: usize = 150;
    let kills = env::var("OUTERNET_KILLS").map_or(36, |kills| kills.parse().unwrap());
    let lab = lab("");
    let mut nodes = NODES.map(|name| Some(lab.up_node(name)));
    let (written, consumed, is_over) =
        (AtomicUsize::new(0), AtomicUsize::new(0), AtomicBool::new(false));
    let mut seen = HashSet::new();
    let mut consume = || {
        for name in lab.list("in").into_iter().filter(|name| !name.starts_with('.')) {
            let path = lab.path("in").join(name);
            let message = fs::read_to_string(&path).unwrap();
            let (number, rest) = message.split_once(' ').unwrap();
            let (length, text) = rest.split_once(' ').unwrap();
            assert_eq!(text, "\\.".repeat(length.parse().unwrap()), "{number} is not whole");
            assert!(seen.insert(number.to_owned()), "{number} has arrived twice");
            fs::remove_file(path).unwrap();
        }
        consumed.store(seen.len(), SeqCst);
        seen.len()
    };
    let send = |flag: &str| {
        let mut command = lab.shell(&format!("exec outernet send --lines --retry 2m {flag} C"));
        let mut sender = command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let (mut input, mut random) =
            (sender.stdin.take().unwrap(), Rng::with_seed(flag.len() as u64));
        while !is_over.load(SeqCst) {
            let length =
                if random.u8(..40) == 0 { random.usize(..200_000) } else { random.usize(..100) };
            writeln!(input, "{} {length} {}", written.fetch_add(1, SeqCst), "\\.".repeat(length))
                .unwrap();
            eventually("the consumer keeps up", || {
                is_over.load(SeqCst) || written.load(SeqCst) < consumed.load(SeqCst) + AHEAD
            });
        }
        drop(input);
        assert!(sender.wait().unwrap().success());
    };
    thread::scope(|scope| {
        for flag in ["--queue", "--queue --id own", ""] {
            scope.spawn(move || send(flag));
        }
        let mut random = Rng::with_seed(0);
        for _ in 0..kills {
            let due = consume() + random.usize(1..60);
            eventually("more messages arrive", || consume() >= due);
            let victim = random.usize(..NODES.len());
            nodes[victim] = None;
            nodes[victim] = Some(lab.up_node(NODES[victim]));
        }
        is_over.store(true, SeqCst);
    });
    NODES.into_iter().for_each(|node| _ = comes_to_hold(&lab, node, &[]));
    nodes.into_iter().flatten().for_each(|node| _ = node.stop().exits(0));
    assert_eq!(consume(), written.load(SeqCst));
    assert_eq!(lab.list("in"), [""; 0]);
    println!("{kills} kills; {} messages, each delivered once", written.load(SeqCst));
}

#[test]
fn a_message_with_the_id_all_is_dropped_without_the_others() {
    let lab = lab("");
    let _node = lab.up_node("A");
    lab.session_with(0, "hold", "C").ask("DATA id=all\n.\nDATA id=other\n.\n", &["102"; 2]);
    let dropping = lab.run("outernet queue net.toml A --drop all");
    assert!(dropping.log.contains("drop the other 1"), "{dropping:?}");
    assert_eq!(dropping.exits(1), "dropped 1\n");
    assert_eq!(states(&lab.queue("A")), ["other waiting"]);
    assert_eq!(lab.run("outernet queue net.toml A --drop all").exits(0), "dropped 1\n");
}

/// A session on A's link, as B would open it for its reports.
fn reports_from_b(lab: &Lab) -> Peer {
    let mut peer = lab.connect(2);
    peer.ask("VIA:B\nWITH:once end=A holder=B for=store from=B\nTO:A\n", &["100", "100", "101*"]);
    peer
}

fn report(number: usize, id: &str, destination: &str) -> String {
    format!(
        "DATA id=r{number}\nid {id}\nto {destination}\nfrom A\nend C\nsince 0\nverdict no\nmay_have_arrived false\n.\n"
    )
}

#[test]
fn a_store_takes_reports_only_on_what_it_has_handed_on() {
    let lab = lab("");
    let _near = lab.start("exec outernet up net.toml --node A --node B");
    lab.session_with(0, "hold", "C").ask("DATA id=x\n.\n", &["102"]);
    comes_to_hold(&lab, "A", &[]);
    let refusal = "402 A:0 failure=final -- this store expects no report on that message";
    reports_from_b(&lab).ask(report(0, "y", "C"), &[refusal]);
    reports_from_b(&lab).ask(report(0, "x", "C/other"), &[refusal]);
    let mut peer = reports_from_b(&lab);
    for number in 0..16 {
        peer.ask(report(number, "x", "C"), &["101"]);
    }
    peer.ask(report(16, "x", "C"), &[refusal]);
    assert_eq!(states(&lab.queue("A")), ["x report"; 16]);
}

#[test]
fn one_origin_cannot_take_all_the_queues_of_a_relay() {
    let apps: Vec<_> =
        (0..200).map(|app| format!("nodes.C.apps.app{app}.discard = {{}}")).collect();
    let lab = lab(&apps.join("\n"));
    let _relay = lab.up_node("B");
    let from_a = |number: usize, reply: &str| {
        let wire = format!("VIA:A\nWITH:hold from=A\nTO:C/app{number}\nDATA\n.\n");
        lab.connect(11).ask(wire, &["100", "100", "10*", reply]);
    };
    (0..192).for_each(|number| from_a(number, "102"));
    from_a(192, "403*");
    lab.session_with(10, "hold", "C").ask("DATA\n.\n", &["102"]);
}

#[test]
fn the_json_listing_has_no_raw_controls() {
    let lab = lab("");
    let _node = lab.up_node("A");
    lab.session_with(0, "hold", "C").ask("DATA id=%C2%9B%E2%80%AE\n.\n", &["102"]);
    assert!(lab.run("outernet queue net.toml A --json").exits(0).is_ascii());
    assert_eq!(lab.queue("A")[0]["id"], "\u{9b}\u{202e}");
}
