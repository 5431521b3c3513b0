//! Sealed sessions: what goes through them, what waits for them, and what they outlive.

use std::{
    fs,
    io::{Read, Write},
    thread,
};

use rustix::process::Signal;

use crate::{
    streams::{is_reset, joined},
    support::{Lab, Peer, Process, eventually, in_repository},
};

/// A and the device C dial out to the relays R1 and R2. A forwards `@60` to `@50` at C.
pub(crate) const NETWORK: &str = "
links = [['A:1', 'R1:1'], ['A:2', 'R2:1'], ['C:1', 'R1:2'], ['C:2', 'R2:2']]
tls = { dir = 'certs', sealed = true }
nodes.R1.address = '@10'
nodes.R1.single_port = true
nodes.R2 = { address = '@20', single_port = true }
nodes.A.address = '@0'
nodes.A.outbound = true
nodes.A.transit = false
nodes.A.forwards = [{ listen = '@60', to = 'C/svc' }]
nodes.C.address = '@30'
nodes.C.outbound = true
nodes.C.transit = false
nodes.C.app = { inbox = 'in', from = ['A'] }
nodes.C.apps.svc = { tcp = '@50', from = ['A'] }
nodes.C.apps.run = { exec = ['sh'], answer = true }
";

const STORES: &str = "nodes.A.store = 'A'\nnodes.R1.store = 'R1'\nnodes.C.store = 'C'";

pub(crate) fn sealed(more: &str) -> Lab {
    let lab = Lab::with(&format!("{NETWORK}{more}"));
    lab.run("outernet certs net.toml").exits(0);
    lab
}

fn unsealed(more: &str) -> String {
    format!("{}{more}", NETWORK.replace(", sealed = true", ""))
}

/// Waits until A and C both reach `relay`.
pub(crate) fn wait_for_links(lab: &Lab, relay: &str) {
    eventually("the relay has its links", || {
        let at = if relay == "R1" { "@10" } else { "@20" };
        let status = lab.run(&format!("outernet status --via {at} --json --timeout 2s")).out;
        let status: serde_json::Value = serde_json::from_str(&status).unwrap_or_default();
        let nodes = status["nodes"].as_array().cloned().unwrap_or_default();
        let own = nodes.iter().find(|node| node["name"] == relay);
        own.is_some_and(|own| own["links"][0]["up"] == true && own["links"][1]["up"] == true)
    });
}

/// R1, A with `--admin`, and C.
fn up_with_one_relay(lab: &Lab) -> [Process; 3] {
    let nodes = ["R1", "A --admin @80", "C"].map(|name| lab.up_node(name));
    wait_for_links(lab, "R1");
    nodes
}

#[test]
fn every_kind_of_session_goes_through_and_the_relay_records_none_of_it() {
    let more = "nodes.C.terminals = [9]\nnodes.C.routes = [{ to = 'T', port = 9 }]\n\
                nodes.A.terminals = [9]";
    let lab = sealed(&format!("{STORES}\n{more}"));
    let relay = lab.up_node("R1 --record tape");
    let _ends = ["A --admin @80", "C"].map(|name| lab.up_node(name));
    wait_for_links(&lab, "R1");

    lab.connect(0).ask("TO:C\nDATA\nsecret 1.\nQUIT\n", &["100", "100", "200"]);
    lab.connect(0).ask(
        "VIA:\nTO:C\nTO:C/nope\nDATA\nsecret 2.\nTO:nowhere\nTO:A\n",
        &[
            "100",
            "100 A:1 R1:2 C:0 -- sealed",
            "301 A:1 R1:2 C:0 -- it has no application nope",
            "100",
            "301 A",
            "101 A:0",
        ],
    );
    lab.connect(9).ask(
        "VIA:\nWITH:\nTO:C\n",
        &["100", "100", "405 A:1 R1:2 C:0 -- the application takes nothing from A:9"],
    );
    for _ in 0..2 {
        lab.run("printf 'secret 3' | outernet send --id same C").exits(0);
    }
    lab.run("printf 'secret 4' | outernet send --queue C").exits(0);
    eventually("the queue is empty", || lab.inbox("in").len() == 4);
    assert_eq!(lab.inbox("in"), ["secret 1", "secret 2", "secret 3", "secret 4"]);

    let script = "echo secret $OUTERNET_FROM, $OUTERNET_PATH; exit 3";
    let call = lab.run(&format!("echo '{script}' | outernet call C/run"));
    assert_eq!(call.exits(3), "secret A, A R1 C\n");
    let mut receiver = lab.receiver(39);
    let mut sender = lab.session(0, "T");
    sender.say("DATA\nsecret 5.\n");
    receiver.hear(&["TO:T", "DATA", "secret 5."]);

    let [mut near, mut far] = joined(&lab, &lab.mock(50));
    near.say("secret 6");
    near.half_close();
    assert_eq!(far.rest(), "secret 6");
    let state: serde_json::Value = serde_json::from_str(&lab.get("/api/state")).unwrap();
    let is_it = |session: &&serde_json::Value| session["destination"] == "C/svc";
    assert_eq!(state["sessions"].as_array().unwrap().iter().find(is_it).unwrap()["sealed"], true);
    assert!(lab.metric(r#"open_seals{node="A",port="1"}"#) >= 2);
    drop(far);
    assert_eq!(near.rest(), "");

    assert!(lab.run("outernet trace C").exits(0).ends_with("delivered to C, sealed from A to C\n"));
    assert!(
        lab.run("outernet status").out.contains("every node that has reported demands the seal")
    );
    relay.stop().exits(0);
    let tape = String::from_utf8_lossy(&fs::read(lab.path("tape")).unwrap()).into_owned();
    assert!(tape.contains("TO:C/seal-of") && !tape.contains("secret"), "{tape}");
}

#[test]
fn a_second_session_takes_the_idle_seal() {
    let lab = sealed("");
    let _nodes = up_with_one_relay(&lab);
    let seals = || lab.metric(r#"open_seals{node="A",port="1"}"#);
    let mut client = lab.connect(0);
    for _ in 0..50 {
        client.ask("TO:C\nDATA\nhello.\nQUIT\n", &["100", "100", "200"]);
    }
    assert!(seals() < 20, "{}", seals());
    eventually("the idle seals are closed", || seals() == 0);
}

/// Sends numbered lines both ways while `meanwhile` runs, and checks that each arrives in its turn.
pub(crate) fn exchange_during([near, far]: &mut [Peer; 2], meanwhile: impl FnOnce() + Send) {
    let line = |number: usize| format!("{number:01000}");
    thread::scope(|scope| {
        let events = scope.spawn(meanwhile);
        let mut is_last = false;
        for number in 0.. {
            near.say(line(number) + "\n");
            far.say(line(number) + "\n");
            assert!(near.line() == line(number) && far.line() == line(number));
            if is_last {
                break;
            }
            is_last = events.is_finished();
        }
    });
}

#[test]
fn a_tunnel_outlives_a_relay_that_is_killed_stopped_or_frozen() {
    let lab = sealed("limits.heartbeat = '300ms'\nlimits.drain_timeout = '10m'");
    let [first_relay, a, _c] = up_with_one_relay(&lab);
    let mut ends = joined(&lab, &lab.mock(50));
    let moves = |port| lab.metric(&format!(r#"seal_moves_total{{node="A",port="{port}"}}"#));
    let up = |relay| {
        let process = lab.up_node(relay);
        wait_for_links(&lab, relay);
        process
    };
    let mut last_relay = None;
    exchange_during(&mut ends, || {
        let second_relay = up("R2");
        drop(first_relay);
        eventually("it moves", || moves(2) > 0);
        let first_relay = up("R1");
        // It does not wait for the `drain_timeout`.
        second_relay.stop().exits(0);
        eventually("it moves back", || moves(1) > 0);
        last_relay = Some(up("R2"));
        let before = moves(2);
        first_relay.signal(Signal::STOP);
        eventually("it moves again", || moves(2) > before);
        a.log.wait_for("a seal with C has moved to a new path");
        let status = lab.run("outernet status --timeout 2s").out;
        assert!(status.contains("the seals of A: "), "{status}");
    });
}

#[test]
fn a_call_and_a_large_message_wait_for_their_only_relay() {
    let lab = sealed("");
    let [relay, _a, _c] = up_with_one_relay(&lab);
    lab.run("mkfifo go").exits(0);
    let script = "echo ran >> runs; echo before; cat go; echo after";
    let call = Process::spawn(lab.shell(&format!("echo '{script}' | outernet call C/run")));
    call.out.wait_for("before\n");
    let mut sender = lab.session(0, "C");
    let half = "x".repeat(3_000_000);
    sender.say(format!("DATA\n{half}"));

    drop(relay);
    lab.run("echo meanwhile > go").exits(0);
    lab.connect(0).ask("TO:C\n", &["400"]);
    let _relay = lab.up_node("R1");
    sender.ask(format!("{half}.\n"), &["100"]);
    assert_eq!(call.wait().exits(0), "before\nmeanwhile\nafter\n");
    assert!(lab.read("runs") == "ran\n" && lab.inbox("in") == [half.repeat(2)]);
}

#[test]
fn with_no_path_both_ends_are_reset_and_a_whole_body_is_in_doubt() {
    let lab =
        sealed("limits = { resume_timeout = '1s', link_timeout = '2s', heartbeat = '200ms' }");
    let [relay, ..] = &up_with_one_relay(&lab);
    let ends = joined(&lab, &lab.mock(50));
    let [mut whole, mut half] = [(); 2].map(|()| lab.session(0, "C"));
    relay.signal(Signal::STOP);
    whole.say("DATA\nwhole.\n");
    half.say("DATA\nhalf");
    whole.hear(&["401 A:1 *"]);
    half.hear(&["400 A:1 *"]);
    ends.into_iter().for_each(is_reset);
}

#[test]
fn an_end_that_stops_or_restarts_resets_the_other() {
    for (end, signal) in
        [(1, Signal::KILL), (2, Signal::KILL), (1, Signal::TERM), (2, Signal::TERM)]
    {
        let lab = sealed("limits = { resume_timeout = '1h', drain_timeout = '200ms' }");
        let mut nodes = Vec::from(up_with_one_relay(&lab));
        let ends = joined(&lab, &lab.mock(50));
        nodes[end].signal(signal);
        nodes.remove(end).wait();
        if signal == Signal::KILL {
            nodes.push(lab.up_node(["", "A", "C"][end]));
            eventually("A reaches C", || lab.run("outernet trace C").status == Some(0));
        }
        ends.into_iter().for_each(is_reset);
    }
}

#[test]
fn a_reload_ends_only_the_seals_that_it_no_longer_allows() {
    let lab = sealed("");
    let [_relay, a, c] = up_with_one_relay(&lab);
    let target = lab.mock(50);
    let mut ends = joined(&lab, &target);
    exchange_during(&mut ends, || _ = [a.reload(1), c.reload(1)]);
    lab.set_network(&NETWORK.replace("'@50', from = ['A']", "'@50', from = []"));
    c.reload(2);
    ends.into_iter().for_each(is_reset);

    lab.set_network(NETWORK);
    c.reload(3);
    let [_near, far] = joined(&lab, &target);
    lab.run("rm -r certs; outernet certs net.toml").exits(0);
    c.reload(4);
    is_reset(far);
}

#[test]
fn a_seal_that_has_no_path_notices_a_reload_and_holds_up_no_stop() {
    let lab =
        sealed("limits = { drain_timeout = '1h', link_timeout = '1h', resume_timeout = '1h' }");
    let [relay, a, c] = up_with_one_relay(&lab);
    let [near, _far] = joined(&lab, &lab.mock(50));
    lab.run("echo idle | outernet send C").exits(0);
    drop(relay);
    a.log.wait_for("has lost its path");
    let without_c = lab.read("net.toml").replace(", ['C:1', 'R1:2'], ['C:2', 'R2:2']", "");
    lab.write("net.toml", without_c.replace("nodes.C.outbound = true", ""));
    a.reload(1);
    is_reset(near);
    c.stop().exits(0);
    a.stop().exits(0);
}

#[test]
fn a_tunnel_crosses_links_that_are_slow_and_keep_breaking() {
    for link in ["A:1", "R1:1", "C:1"] {
        let fault =
            format!("faults = [{{ link = '{link}', delay = '2ms', break_after = '300KiB' }}]");
        let lab = sealed(&fault);
        let _nodes = up_with_one_relay(&lab);
        let [near, mut far] = joined(&lab, &lab.mock(50));
        let (mut sent, mut arrived) = (vec![0; 2_000_000], Vec::new());
        fastrand::fill(&mut sent);
        thread::scope(|scope| {
            scope.spawn(|| {
                near.stream().write_all(&sent).unwrap();
                near.half_close();
            });
            far.0.read_to_end(&mut arrived).unwrap();
        });
        assert!(arrived == sent, "{link}");
        assert!(lab.metric(r#"seal_moves_total{node="A",port="1"}"#) >= 5, "{link}");
    }
}

#[test]
fn a_queued_message_waits_at_its_first_node_and_nowhere_else() {
    let lab = sealed(STORES);
    let _nodes = ["R1", "A"].map(|name| lab.up_node(name));
    assert!(lab.run("printf later | outernet send --queue C").exits(0).contains("queued at A"));
    eventually("it has been tried", || lab.queue("A")[0].to_string().contains("cannot reach C"));
    assert!(lab.queue("R1").is_empty());
    let _c = lab.up_node("C");
    eventually("it arrives", || lab.inbox("in") == ["later"]);

    let lab = sealed("nodes.R1.store = 'R1'\nnodes.C.store = 'C'");
    let _nodes = up_with_one_relay(&lab);
    lab.run("echo never | outernet send --queue C")
        .fails(1, &["queued only at its first node, and A has no store"]);
}

#[test]
fn a_sealed_relay_gives_up_what_it_still_holds_for_others() {
    let lab = sealed("");
    lab.set_network(&unsealed("nodes.R1.store = 'R1'\nnodes.C.store = 'C'"));
    let [relay, _a] = ["R1", "A"].map(|name| lab.up_node(name));
    eventually("A reaches R1", || lab.run("outernet trace R1").status == Some(0));
    assert!(lab.run("echo old | outernet send --queue C").exits(0).contains("queued"));
    lab.set_network(&format!("{NETWORK}nodes.R1.store = 'R1'\nnodes.C.store = 'C'"));
    relay.reload(1);
    eventually("it is undeliverable", || lab.queue("R1")[0]["state"] == "undeliverable");
    assert!(lab.queue("R1")[0].to_string().contains("forwards only its own messages"));
}

#[test]
fn the_seal_is_turned_on_in_a_running_network_as_the_manual_says() {
    let page = fs::read_to_string(in_repository("docs/sealed.md")).unwrap();
    let recipe = page.split("## Turning it on").nth(1).unwrap();
    let script = recipe.split("```sh\n").nth(1).unwrap().split("```").next().unwrap();
    let lab = sealed("");
    let tls = "\n[tls]\ndir = \"certs\"\n";
    lab.set_network(&(unsealed(STORES).replace("tls = { dir = 'certs' }", "") + tls));
    let [relay, a, c] = up_with_one_relay(&lab);
    let old_tunnel = joined(&lab, &lab.mock(50));
    lab.run(&script.replace("relay", "R1")).exits(0);

    // The worst order: the last node first.
    c.reload(1);
    old_tunnel.into_iter().for_each(is_reset);
    lab.run("echo no | outernet send C")
        .fails(1, &["it takes only sealed sessions", "not delivered"]);
    let status = lab.run("outernet status --via @30").out;
    assert!(status.contains("do not demand the seal: R1, A\n"), "{status}");
    lab.run("printf kept | outernet send --queue C").exits(0);
    eventually("it is refused", || lab.queue("A")[0].to_string().contains("only sealed sessions"));
    assert!(lab.queue("R1").is_empty());
    relay.reload(1);
    a.reload(1);
    eventually("it arrives", || lab.inbox("in") == ["kept"]);
}

#[test]
fn a_first_node_never_falls_back_and_any_node_with_tls_takes_a_seal() {
    let lab = sealed("");
    let _a = lab.up_node("A");
    lab.set_network(&unsealed(""));
    let _others = ["R1", "C"].map(|name| lab.up_node(name));
    eventually("A reaches C", || lab.run("outernet trace C").out.contains("sealed from A to C"));
}

#[test]
fn check_says_what_is_not_sealed() {
    let lab = sealed("");
    let checked = lab.run("outernet check net.toml").exits(0);
    assert!(!checked.contains("seal"), "{checked}");
    lab.set_network(&unsealed(""));
    let warning = "C uses `from` without `sealed = true` in [tls], so the relay R1 can pass for";
    assert!(lab.run("outernet check net.toml").exits(0).contains(warning));

    lab.set_network(&format!("{NETWORK}nodes.C.ports.7.peer = '@70'"));
    let checked = lab.run("outernet check net.toml").exits(0);
    assert!(checked.contains("not sealed: C:7 leads out of this file"), "{checked}");

    let by_address = "tls = { dir = 'certs', sealed = true }\nauto_routes = false\n\
        nodes.A.routes = [{ to = '10.0.0.0/8', port = 2 }]\nnodes.B.subnet = '10.0.0.0/8'";
    let lab = Lab::chain(2, by_address);
    lab.run("outernet certs net.toml").exits(0);
    let checked = lab.run("outernet check net.toml").exits(1);
    assert!(checked.contains("from A to B, and the name B does not lead from there"), "{checked}");
    let _nodes = lab.up();
    lab.run("outernet trace 10.1.1.1").exits(1).find("a seal needs a route to the name B").unwrap();
}

#[test]
fn a_deployment_keeps_the_seal() {
    let lab = Lab::chain(3, "tls = { dir = 'certs', sealed = true }");
    lab.run("outernet certs net.toml").exits(0);
    for target in ["compose", "kubernetes"] {
        lab.run(&format!("outernet deploy net.toml --to {target} --out {target}")).exits(0);
        lab.run(&format!("grep -r 'sealed = true' {target}")).exits(0);
    }
}
