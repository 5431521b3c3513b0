//! The other commands in a fleet, and those for a whole group.

use std::{
    io::{Read, Write},
    os::unix::{fs::PermissionsExt, net::UnixStream},
};

use serde_json::{Value, json};
use socket2::SockRef;

use crate::support::{Fleet, Lab, eventually};

/// A network with no owner, whose last worker is never started.
const WORKERS: &str = "
links = [['A:1', 'w1:1'], ['A:2', 'w2:1'], ['A:3', 'w3:1']]
nodes.A = { address = '@0', groups = ['bosses'] }
nodes.w1 = { address = '@10', groups = ['workers'] }
nodes.w2 = { address = '@20', groups = ['workers'], apps.run = { exec = ['sh', '-c', 'cat; printf \"a\\rb\" >&2; exit 3'], answer = true } }
nodes.w3 = { address = '@30', groups = ['workers'] }
[groups]
bosses = {}
nobody = {}
workers.apps.run = { exec = ['cat'], answer = true, from = ['@bosses'] }
workers.apps.in = { exec = ['sh', '-c', 'cat >> got'] }
";

#[test]
fn a_command_for_a_group_reaches_each_member_and_names_those_that_fail() {
    let lab = Lab::with(WORKERS);
    let _nodes = lab.start("exec outernet up net.toml --node A --node w1 --node w2");
    let called = lab.run("printf 'one\\ntwo' | outernet call --parallel 1 @workers/run");
    assert!(
        called.log.starts_with("w2: a\\rb\nw2: exit status 3\nw3: error: A cannot reach w3"),
        "{}",
        called.log
    );
    assert!(
        called.log.ends_with("1 of 3 nodes succeeded; these failed: w2, w3\n"),
        "{}",
        called.log
    );
    assert_eq!(called.exits(1), "w1: one\nw1: two\nw2: one\nw2: two\n");

    let mut objects = lab.json_lines("echo unread | outernet call -n --json @workers/run", 1);
    objects.sort_by_key(|object| object["node"].to_string());
    assert_eq!(
        objects[1],
        json!({ "node": "w2", "status": 3, "stdout": "", "stderr": "a\rb", "reason": null })
    );
    assert!(
        objects[0]["status"] == 0
            && objects[2]["status"].is_null()
            && objects[2]["reason"].is_string()
    );

    for (flags, size) in [("", 2), ("--lines", 2), ("--retry 1ms", 300_000)] {
        lab.write("got", "");
        let script = format!(
            "head -c {size} /dev/zero | tr '\\0' x | outernet send {flags} --json @workers/in"
        );
        let sent = lab.json_lines(&script, 1);
        let is_delivered =
            |object: &&Value| object["outcome"] == "delivered" && object["node"] != "w3";
        assert_eq!(
            (sent.iter().filter(is_delivered).count(), lab.read("got").len()),
            (2, 2 * size),
            "{flags}"
        );
    }
    lab.run("outernet call @nobody/run").fails(1, &["the group `nobody` has no members"]);
    lab.run("outernet send @other").fails(1, &["its groups are bosses, nobody, workers"]);
    lab.run("mkfifo pipe; outernet send @workers/in pipe").fails(2, &["can be read only once"]);
    lab.run("outernet call -n --via @20 w1/run").fails(255, &["takes nothing from w2"]);
}

#[test]
fn a_slow_member_delays_no_other() {
    let lab =
        Lab::with(&WORKERS.replace("cat; printf", "until [ -e go ]; do sleep 0.01; done; printf"));
    let _nodes = lab.up();
    let call = crate::support::Process::spawn(lab.shell("echo hi | outernet call @workers/run"));
    call.out.wait_for_nth(2, ": hi");
    lab.write("go", "");
    call.wait().exits(1);
}

#[test]
fn mistakes_in_groups_and_in_a_fleets_file_name_their_line() {
    const FLEET: &str = "owner = 'HQ'\nnodes.HQ.dials = ['R']\nnodes.R.public = 'r:1'\n";
    const PLAIN: &str = "\n\nnodes.A.address = '@0'\n";
    let lab = Lab::new();
    for (start, mistake, cause) in [
        (PLAIN, "nodes.A.groups = ['g']", "there is no [groups.g]"),
        (PLAIN, "nodes.A.app = { print = {}, from = ['@g'] }", "there is no [groups.g]"),
        (
            PLAIN,
            "groups = { g.app = 'print', h.app = 'discard' }\nnodes.A.groups = ['g', 'h']",
            "g and h, which disagree on `app`",
        ),
        (PLAIN, "nodes.A.public = 'a:1'", "`public` needs an `owner`"),
        (FLEET, "groups.g.dials = ['HQ']", "no [nodes.HQ] has `public`"),
        (FLEET, "groups.g.public = 'g:1'", "not for a group"),
        (FLEET, "groups.unused.apps.a.exec = []", "`exec` needs a program"),
        (FLEET, "nodes.absent.terminals = [101]", "the ports from 101 on lead to members"),
        (FLEET, "links = [['HQ:1', 'R:1']]", "`public` and `dials` make its links"),
        (FLEET, "nodes.HQ.store = 's'", "each home has one"),
    ] {
        lab.set_network(&format!("{start}{mistake}"));
        lab.run("outernet check net.toml").fails(2, &["net.toml:4:", cause]);
    }
    lab.set_network(FLEET);
    lab.run("outernet up net.toml").fails(2, &["its nodes run from their homes"]);
    lab.write("members.toml", "version = 2");
    lab.run("outernet check net.toml").fails(2, &["members.toml:1:", "this is format 2"]);
}

#[test]
fn a_home_that_is_named_and_empty_is_an_error() {
    let lab = Lab::new();
    for command in [
        "up",
        "check",
        "routes",
        "graph",
        "queue",
        "status",
        "trace A",
        "send A",
        "call A",
        "connect A",
        "apply",
    ] {
        Fleet::on_loopback(&lab).at_hq(command).fails(2, &["HQ has no node", "outernet init"]);
    }
}

#[test]
fn the_socket_in_a_home_is_port_0_and_tells_a_cut_tunnel_from_a_whole_one() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let _running =
        [fleet.found("app.inbox = 'in'\napps.mock.tcp = '@50'"), fleet.add("R1"), fleet.add("a")];
    assert_eq!(lab.path("HQ").metadata().unwrap().permissions().mode() & 0o777, 0o700);
    let mut socket = UnixStream::connect(lab.path("HQ/socket")).unwrap();
    socket.write_all(b"TO:a\nDATA\nhello.\nQUIT\n").unwrap();
    socket.shutdown(std::net::Shutdown::Write).unwrap();
    let mut replies = String::new();
    socket.read_to_string(&mut replies).unwrap();
    assert_eq!((&*replies, lab.inbox("a/in")), ("100\n100\n200\n", vec!["hello".into()]));
    lab.run("outernet trace --via HQ/socket a").exits(0);

    let target = lab.mock(50);
    for is_cut in [false, true] {
        let client = fleet.spawn("HQ", "outernet connect a/mock");
        let mut far = target.accept();
        assert_eq!(far.rest(), "");
        far.say("last words");
        client.out.wait_for("last words");
        SockRef::from(far.stream())
            .set_linger(is_cut.then_some(std::time::Duration::ZERO))
            .unwrap();
        drop(far);
        client.wait().exits(if is_cut { 255 } else { 0 });
    }
    lab.run("mkfifo input").exits(0);
    let client = fleet.spawn("HQ", "outernet connect a/mock <> input");
    let mut far = target.accept();
    far.say("hello");
    client.out.wait_for("hello");
    drop(client);
    assert_eq!(
        far.stream().read(&mut [0]).unwrap_err().kind(),
        std::io::ErrorKind::ConnectionReset
    );
}

#[test]
fn a_large_group_is_one_line_and_one_box() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    fleet.found("").stop().exits(0);
    let hq = fleet.spawn("HQ", "outernet up --admin @80");
    let _relay = fleet.add("R1");
    let names: Vec<_> = (1..=34).map(|number| format!("d{number:02}")).collect();
    let tokens = fleet.tokens(&names.join(" "));
    let mut devices: Vec<_> =
        names.iter().zip(tokens).map(|(name, token)| fleet.start_joining(name, &token)).collect();
    hq.log.wait_for_nth(35, "has joined");
    fleet.settle();
    devices.pop().unwrap().stop().exits(0);

    let status = fleet.at_hq("status").exits(1);
    let starts: Vec<_> = status
        .lines()
        .map(|line| line.split_whitespace().take(2).collect::<Vec<_>>().join(" "))
        .collect();
    assert_eq!(starts, ["d34 down", "HQ up", "R1 up", "@devices up", "from HQ:"], "{status}");
    assert!(status.contains("33 of 34 members"), "{status}");
    assert!(
        fleet
            .at_hq("graph --format mermaid")
            .exits(0)
            .contains("n2[\"@devices<br>34 members\"]\n  n0")
    );
    let routes = fleet.at_hq("routes").exits(0);
    assert!(routes.contains("@devices (34)") && !routes.contains("d02"), "{routes}");
    assert!(fleet.at_hq("check --all").exits(0).lines().count() < 40);

    let state: Value = serde_json::from_str(&lab.get("/api/state")).unwrap();
    assert_eq!(state["nodes"].as_array().unwrap().len(), 3);
    assert_eq!(state["nodes"][1]["ports"][2]["leads_to"], "@devices");
    assert!(lab.get("/map.svg").contains("data-name=\"@devices\""));
    let path: Value = serde_json::from_str(&lab.get("/api/path?node=HQ&to=d02")).unwrap();
    assert_eq!((&path["hops"][2]["node"], &path["arrives"]), (&json!("@devices"), &json!(true)));
    assert!(lab.get("/api/routes?node=%40devices").contains("automatic"));
    eventually("the map has asked the relay", || lab.get("/api/status").contains("\"R1\""));
}
