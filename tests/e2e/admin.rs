//! Metrics and JSON at the admin address, and the drawings.

use serde_json::{Value, json};

use crate::{
    signals::in_mid_body,
    support::{Lab, Process, chain, eventually, in_repository, request},
};

fn observed(more: &str) -> (Lab, Process) {
    let lab = Lab::chain(3, more);
    let nodes = lab.start("exec outernet up net.toml --node A --node B --admin @80");
    (lab, nodes)
}

fn get_json(lab: &Lab, path: &str) -> Value {
    serde_json::from_str(&lab.get(path)).unwrap()
}

#[test]
fn metrics_count_exactly_survive_a_reload_and_take_no_label_from_the_wire() {
    let (lab, nodes) = observed("");
    let wire = format!("TO:B\n{}TO:WIRE\nnonsense\n", "DATA\nsecret.\n".repeat(100));
    let mut client = lab.connect(0);
    client.ask(&wire, &[&["100"; 101][..], &["301", "300"]].concat());
    lab.connect(10).ask("TO:C\n", &["400"]);
    nodes.reload(1);
    for (series, due) in [
        (r#"commands_total{command="DATA",node="A",port="0"}"#, 100),
        (r#"commands_total{command="TO",node="A",port="0"}"#, 2),
        (r#"commands_total{command="other",node="A",port="0"}"#, 1),
        (r#"replies_total{code="100",node="A",port="0"}"#, 101),
        (r#"replies_total{code="101",node="B",port="1"}"#, 101),
        (r#"confirmed_messages_total{node="A",port="2"}"#, 100),
        (r#"confirmed_messages_total{node="B",port="0"}"#, 100),
        (r#"received_bytes_total{node="A",port="0"}"#, wire.len()),
        (r#"open_sessions{node="A",port="0"}"#, 1),
        (r#"dial_failures_total{node="B",port="2"}"#, 1),
        (r#"reply_latency_seconds_count{node="B",port="0"}"#, 1),
    ] {
        assert_eq!(lab.metric(series), due, "{series}");
    }
    assert!(!lab.get("/metrics").contains("WIRE") && !lab.get("/api/state").contains("secret"));
    client.ask("QUIT\n", &["200"]);
    assert_eq!(lab.metric(r#"open_sessions{node="A",port="0"}"#), 0);
}

#[test]
fn metrics_of_removed_nodes_and_ports_go_at_the_reload_even_while_they_drain() {
    let more = "nodes.B.app.inbox = \"in\"\nlimits.drain_timeout = \"1h\"";
    let lab = Lab::chain(1, "");
    let nodes = lab.start("exec outernet up net.toml --admin @80");
    let series = || -> Vec<String> {
        let page = lab.get("/metrics");
        page.lines().map(|line| line.rsplit_once(' ').unwrap().0.into()).collect()
    };
    let alone = series();
    lab.set_network(&chain(2, more));
    nodes.reload(1);
    let mut client = in_mid_body(&lab);
    assert_eq!(lab.metric(r#"open_sessions{node="B",port="1"}"#), 1);

    lab.set_network(&chain(1, ""));
    nodes.reload(2);
    assert_eq!(series(), alone);
    client.ask(".\n", &["*"]);
    drop(client);
    eventually("B has drained", || get_json(&lab, "/api/state")["open_sessions"] == 0);
    assert_eq!(series(), alone);

    lab.set_network(&chain(2, more));
    nodes.reload(3);
    let _open = lab.session(0, "B");
    assert_eq!(lab.metric(r#"open_sessions{node="B",port="1"}"#), 1);
}

#[test]
fn idle_connections_give_way_to_health_and_requests_give_way_to_nobody() {
    let (lab, _nodes) = observed("");
    for start in ["", "GET /metrics HTTP/1.1\r\n"] {
        let mut idle: Vec<_> = (0..256).map(|_| lab.connect(80)).collect();
        idle.iter_mut().for_each(|connection| connection.say(start));
        lab.run("outernet health --admin @80").exits(0);
    }
    let ask = |_| {
        let mut connection = lab.connect(80);
        connection.say("GET /metrics HTTP/1.1\r\n\r\n");
        connection
    };
    for mut connection in (0..256).map(ask).collect::<Vec<_>>() {
        assert!(connection.rest().contains("outernet_tasks"));
    }
}

#[test]
#[ignore = "needs promtool; run with --ignored"]
fn promtool_accepts_the_metrics() {
    let (lab, _nodes) = observed("");
    lab.session(0, "B");
    lab.write("metrics", lab.get("/metrics"));
    lab.run("promtool check metrics < metrics").exits(0);
}

#[test]
fn json_gives_sessions_events_routes_and_the_winning_route_at_each_hop() {
    let (lab, _nodes) = observed("nodes.A.routes = [{ to = \"O=*\", port = 2 }]");
    let _open = lab.session(0, "B");
    let state = get_json(&lab, "/api/state");
    assert_eq!(
        (&state["open_sessions"], &state["sessions"][0]["destination"]),
        (&json!(2), &json!("B"))
    );
    assert_eq!(state["events"][0]["text"], "TO:B → 100 sent on");
    assert_eq!([&state["nodes"][1]["here"], &state["nodes"][2]["here"]], [true, false]);
    assert_eq!(get_json(&lab, "/api/routes?node=A")["total"], 4);

    let route = json!({ "to": "C=*;A=*;P=*;O=*", "port": 2, "leads_to": "B", "origin": "line 5" });
    let hops = json!([{ "node": "A", "route": route }, { "node": "B", "route": null }]);
    let path = json!({ "hops": hops, "arrives": false, "verdict": "unable to route at B" });
    assert_eq!(get_json(&lab, "/api/path?node=A&to=O%3Dx"), path);
    for (path, status) in [("/api/path?node=A", 400), ("/api/routes?node=%ff", 404), ("/x", 404)] {
        assert_eq!(request(lab.address(80), "GET", path, "").0, status);
    }
    lab.connect(80)
        .ask("GET /api/state HTTP/1.1\r\nHost: site.example\r\n\r\n", &["HTTP/1.1 403*"]);
}

#[test]
fn an_idle_link_is_seen_to_fail_and_to_recover() {
    let (lab, _nodes) = observed("");
    let failure = || get_json(&lab, "/api/state")["nodes"][1]["ports"][2]["failure"].clone();
    eventually("the link is down", || failure() == "connection refused");
    let far = lab.up_node("C");
    eventually("the link is up", || failure().is_null());
    lab.set_network(&(lab.read("net.toml") + "nodes.C.allow = []"));
    far.reload(1);
    eventually("a peer that only accepts counts as down", || failure().is_string());
}

#[test]
fn a_diagram_has_the_files_answers_the_winning_routes_and_its_ports_in_order() {
    let lab = Lab::new();
    let texts = |format: &str| {
        let sample = in_repository(&format!("config/samples/{format}.in"));
        lab.run(&format!("outernet replay --offline '{}' --diagram a.svg", sample.display()))
            .exits(0);
        lab.read("a.svg")
            .lines()
            .filter_map(|line| line.strip_suffix("</text>")?.rsplit('>').next())
            .collect::<Vec<_>>()
            .join("|")
    };
    assert!(texts("outernet").starts_with("the node|port 1|port 2|port 3|port 4|Case 1|"));
    assert!(texts("portal").contains("|TO:156.0.0.83|TO:156.0.0.83|100 sent on|2 128 213 244|"));
    let there = "|Message 2|TO:C=US;A=BUS;P=UH;O=UHDT|entry 3: C=US;A=BUS;P=*;O=*|entry 2: C=US;A=BUS;P=UH;O=*";
    let back = "|101 delivered by entry 1: C=US;A=*;P=UH;O=UHDT|100 sent on|100 delivered to HOUSTON|2 -- delivered to HOUSTON|";
    assert!(texts("mta").contains(&format!("{there}{back}")), "{}", texts("mta"));
}

#[test]
fn events_show_messages_and_refusals() {
    let (lab, _nodes) = observed("limits.message = 5\nnodes.A.app = 'discard'");
    lab.session(0, "A")
        .ask("DATA\n.\nDATA\ntoo long.\nwhat\nTO:X\n", &["101", "403*", "300", "301*"]);
    let state = get_json(&lab, "/api/state");
    let texts: Vec<_> = state["events"]
        .as_array()
        .unwrap()
        .iter()
        .map(|event| event["text"].as_str().unwrap())
        .filter(|text| text.contains('→'))
        .collect();
    let due = [
        "TO:X → 301 no route",
        "a line → 300 unknown command",
        "a message for A → 403 over a limit",
        "1 message for A → 101 delivered here",
        "TO:A → 101 delivered here",
    ];
    assert_eq!(texts, due);
}

#[test]
fn a_diagram_is_the_same_over_sockets_and_offline_and_explains_replies() {
    let lab = Lab::new();
    for (format, words) in [
        ("outernet", [">port 4<", ">DATA HELLO<", ">301 no route<"]),
        (
            "mta",
            [
                ">OKLAHOMA<",
                ">TO:C=US;A=AIR;P=UT;O=UTSA<",
                ">304 circular routing detected by DALLAS<",
            ],
        ),
        ("portal", [">port 2<", ">TO:156.0.0.83<", ">101 delivered here<"]),
    ] {
        let sample = in_repository(&format!("config/samples/{format}.in"));
        let replay = format!("outernet replay '{}'", sample.display());
        lab.run(&format!(
            "{replay} --diagram a.svg && {replay} --offline --diagram b.svg && cmp a.svg b.svg"
        ))
        .exits(0);
        assert!(words.iter().all(|word| lab.read("a.svg").contains(word)), "{format}");
        let onto_input =
            format!("cp '{0}' in; outernet replay in --diagram ./in", sample.display());
        lab.run(&onto_input).fails(2, &["would overwrite"]);
        lab.run(&format!("{replay} --diagram absent/a.svg"))
            .fails(2, &["absent/a.svg: cannot be written"]);
    }
}

#[test]
fn graph_draws_in_each_format() {
    let lab = Lab::chain(2, "");
    for (flag, part) in [
        ("", "data-a=\"A:2\" data-b=\"B:1\""),
        ("--format dot", "\"A\" -- \"B\""),
        ("--format mermaid", "A:2 - B:1"),
    ] {
        assert!(lab.run(&format!("outernet graph net.toml {flag}")).exits(0).contains(part));
    }
}
