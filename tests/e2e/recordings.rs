//! `up --record`, and playing a recording again.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::Value;

use crate::support::{Lab, in_repository};

/// Two ways from A to D, of which the routes take the one by B.
const DIAMOND: &str = "
    links = [['A:1', 'B:1'], ['A:2', 'C:1'], ['B:2', 'D:1'], ['C:2', 'D:2']]
    limits.message = 200000
    nodes.A = { address = '@0', store = 'a', terminals = [4], routes = [{ to = 'D', port = 1 }] }
    nodes.B = { address = '@10', terminals = [4], routes = [{ to = 'SCREEN', port = 4 }] }
    nodes.C = { address = '@20', outbound = [2] }
    nodes.D = { address = '@30', store = 'd', app.inbox = 'in', apps.run = { exec = ['cat'], answer = true } }";

const REPLAY: &str = "outernet replay out.jsonl --network net.toml";

#[test]
fn a_recording_replays_clean_and_fails_on_a_changed_route() {
    let lab = Lab::with(DIAMOND);
    let nodes = lab.start("exec outernet up net.toml --record out.jsonl");
    let mut person = lab.connect(4);
    person.ask(
        b"TO:D\nDATA\nsecret \\. \xff\n.\nwhat\nTO:NOBODY\nQUIT\n",
        &["100", "100", "300", "301", "200"],
    );
    person.ask(format!("{}\n", "x".repeat(9000)), &["403"]);
    let mut screen = lab.receiver(14);
    lab.connect(11).ask("TO:SCREEN\nDATA\nshown.\nTO:A\n", &["100", "100", "303"]);
    screen.hear(&["TO:SCREEN", "DATA", "shown."]);
    lab.write("large", "large\n".repeat(30_000));
    lab.run("outernet send --queue D large && outernet send D large && outernet call D/run large")
        .exits(0);
    lab.run("cat large large | outernet send D").exits(1);
    nodes.stop().exits(0);

    assert_eq!(fs::metadata(lab.path("out.jsonl")).unwrap().permissions().mode() & 0o777, 0o600);
    let lines: Vec<Value> =
        lab.read("out.jsonl").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!((&lines[0]["version"], &lines[0]["body_limit"]), (&1.into(), &65536.into()));
    let secrets = lines.iter().filter(|line| line["body"]["hex"] == "736563726574202e20ff0a");
    assert_eq!(
        secrets
            .map(|line| format!("{}:{}", line["node"].as_str().unwrap(), line["port"]))
            .collect::<Vec<_>>(),
        ["A:4", "B:1", "D:1"]
    );
    assert!(lines.iter().any(|line| line["truncated"] == true && line["size"] == 180_000));

    let stored = lab.list("in");
    let replayed = lab.run(&format!("{REPLAY} --diagram hops.svg"));
    assert!(replayed.log.contains("went on with a stream, a call"), "{}", replayed.log);
    assert!(replayed.exits(0).starts_with("the replay matches out.jsonl"));
    assert_eq!(lab.list("in"), stored);
    assert!(lab.read("hops.svg").matches(">TO:D<").count() >= 3);

    // The person has sent no VIA, and would still hear 100.
    lab.set_network(&DIAMOND.replace("to = 'D', port = 1", "to = 'D', port = 2"));
    lab.run(REPLAY).fails(
        1,
        &[
            "out.jsonl:",
            "A:4 to TO:D differs",
            "recorded: 100, by way of A:1 B:2 D:0",
            "replayed: 100, by way of A:2 C:2 D:0",
        ],
    );
}

#[test]
fn one_nodes_recording_plays_its_neighbours_side_and_dials_no_real_peer() {
    let lab =
        Lab::chain(2, "nodes.B.ports.5.peer = '@50'\nnodes.B.routes = [{ to = 'OUT', port = 5 }]");
    let (near, far) =
        (lab.up_node("A"), lab.start("exec outernet up net.toml --node B --record out.jsonl"));
    let (outside, mut client) = (lab.mock(50), lab.connect(0));
    client.say("TO:OUT\nDATA\nHi.\n");
    let mut peer = outside.accept_session();
    peer.hear(&["DATA", "Hi."]);
    peer.say("101\n");
    client.hear(&["100", "100"]);
    far.stop().exits(0);
    drop((near, outside));
    assert_eq!(lab.run(REPLAY).exits(0), "the replay matches out.jsonl, in 4 reply lines\n");
}

#[test]
fn a_recording_on_the_terminal_is_readable_and_stays_text() {
    let lab = Lab::chain(1, "nodes.A.app = 'discard'");
    let node = lab.start("exec outernet up net.toml --record -");
    lab.connect(0).ask("TO:A\nDATA\n\x1b[2J\n.\n", &["101", "101"]);
    let shown = node.out.wait_for("is closed\n");
    let lines: Vec<_> =
        shown.lines().filter_map(|line| Some(line.split_once(" A:0 #1 ")?.1)).collect();
    assert_eq!(
        lines,
        ["<- TO:A", "-> 101", "<- DATA (5 bytes) \\u{1b}[2J\\n", "-> 101", "is closed"]
    );
}

#[test]
fn a_recording_of_the_first_format_plays_and_a_broken_one_names_its_line() {
    let lab = Lab::with(DIAMOND);
    let sound = fs::read_to_string(in_repository("tests/data/recording-1.jsonl")).unwrap();
    for saved in [sound.clone(), format!("\u{feff}{}", sound.replace('\n', "\r\n\r\n"))] {
        lab.write("out.jsonl", saved);
        assert_eq!(lab.run(REPLAY).exits(0), "the replay matches out.jsonl, in 2 reply lines\n");
    }
    lab.run("outernet replay out.jsonl").fails(2, &["--network"]);
    for (right, wrong, cause) in [
        ("\"version\":1", "\"version\":2", ":1: this recording has format version 2"),
        ("\"format\"", "\"other\"", ":1: this is not the first line of a recording"),
        ("\"port\":4", "\"port\":40000", ":2: `port` needs a number"),
        ("\"port\":4", "\"port\":\"4\"", ":2: invalid type"),
        ("\"reply\":\"100\"", "\"reply\":\"OK\"", ":3: a `reply` starts with three digits"),
        ("\"body\":\"Hi\"", "\"body\":{\"hex\":\"f\"}", ":4: `hex` needs pairs"),
        ("\"event\":\"closed\"", "\"left_out\":7", ":6: 7 records were left out"),
        ("\"end\"}", "\"e", ":7: this line is cut off"),
    ] {
        lab.write("out.jsonl", sound.replacen(right, wrong, 1));
        lab.run(REPLAY).fails(2, &[&format!("out.jsonl{cause}")]);
    }
    let replies: String =
        sound.split_inclusive('\n').filter(|line| !line.contains("command")).collect();
    lab.write("out.jsonl", replies);
    lab.run(REPLAY).fails(2, &["out.jsonl:3: this reply has no command"]);
    lab.write("out.jsonl", sound.replace("\"size\":2", &format!("\"size\":{}", u64::MAX)));
    lab.run(REPLAY).fails(1, &["out.jsonl:5:", "replayed: 403"]);
    lab.run("outernet up net.toml --record net.toml").fails(2, &["it is the network file"]);
}

#[test]
fn a_recorded_path_may_end_early_only_at_a_node_that_was_not_recorded() {
    let lab = Lab::with(DIAMOND);
    let sound = fs::read_to_string(in_repository("tests/data/recording-1.jsonl")).unwrap();
    let cut_short = sound.replace("A:1 B:2 D:0", "A:1");
    lab.write("out.jsonl", &cut_short);
    lab.run(REPLAY).fails(1, &["out.jsonl:3:"]);
    lab.write("out.jsonl", cut_short.replace("\"B\",", ""));
    lab.run(REPLAY).exits(0);
}

#[test]
fn a_recording_shows_what_a_node_says_to_an_outside_peer_and_what_that_answers() {
    for target in ["-", "out.jsonl"] {
        let lab = Lab::chain(2, "");
        let node = lab.start(&format!("exec outernet up net.toml --node A --record {target}"));
        let (outside, mut person) = (lab.mock(11), lab.connect(0));
        person.say("TO:B\nDATA\nhello.\n");
        let mut peer = loop {
            let mut peer = outside.accept();
            match peer.line().starts_with("VIA:") {
                true => break peer,
                false => peer.say("300\n"),
            }
        };
        peer.say("300\n");
        loop {
            match peer.line().as_str() {
                "TO:B" => break peer.ask("100 why not\n", &["DATA", "hello."]),
                _ => peer.say("300\n"),
            }
        }
        peer.say("100\n");
        person.hear(&["100", "100"]);
        drop((person, peer));
        let shown = node.stop().exits(0);
        if target == "-" {
            for line in ["A:2 out #1 => TO:B", "<= 100 why not", "=> DATA (5 bytes) hello"] {
                assert!(shown.contains(line), "{shown}");
            }
        } else {
            assert!(lab.read(target).contains(r#""outgoing":true,"reply":"100 why not""#));
            assert!(lab.run(REPLAY).exits(0).contains("in 2 reply lines"));
        }
    }
}

#[test]
fn a_recording_that_spans_reloads_of_faults_plays_and_one_of_nothing_is_no_match() {
    let lab = Lab::chain(3, "nodes.C.app = 'discard'");
    let (sound, nodes) =
        (lab.read("net.toml"), lab.start("exec outernet up net.toml --record out.jsonl"));
    let cut = format!("faults = [{{ link = 'B:2', cut = true }}]\n{sound}");
    lab.connect(0).ask("TO:C\nDATA\nhello.\n", &["100", "100"]);
    for (nth, (file, code)) in (1..).zip([(&cut, "400"), (&sound, "100"), (&cut, "400")]) {
        lab.write("net.toml", file);
        nodes.reload(nth);
        lab.connect(0).ask("TO:C\n", &[code]);
    }
    nodes.stop().exits(0);
    assert!(lab.run(&format!("{REPLAY} --diagram hops.svg")).exits(0).contains("in 5 reply lines"));
    let width: u32 = lab
        .read("hops.svg")
        .split("width=\"")
        .nth(1)
        .unwrap()
        .split('"')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert!(width < 900, "{width}");

    lab.run(&format!("sed -i 1q out.jsonl; {REPLAY}")).fails(1, &["has recorded nothing"]);
}
