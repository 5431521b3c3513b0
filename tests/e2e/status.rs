//! What `status`, `check`, `routes`, the log and the map say about nodes and their applications.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    calls::{LINKS, with_shell},
    support::{Lab, eventually},
};

fn status(lab: &Lab) -> (Option<i32>, Value) {
    let finished = lab.run("outernet status --json");
    (finished.status, serde_json::from_str(&finished.out).unwrap())
}

#[test]
fn status_shows_each_node_its_file_its_links_and_its_certificate() {
    for links in LINKS {
        let lab = with_shell(links);
        lab.write("other.toml", lab.read("net.toml") + "limits.hops = 9");
        let _near = lab.start("exec outernet up net.toml --node A --node B");
        let far = lab.start("exec outernet up other.toml --node C");
        eventually("all is well", || {
            status(&lab).0 == Some(0) && status(&lab).1["nodes"][2]["links"][0]["up"] == true
        });
        let (_, all) = status(&lab);
        let [b, c] = [1, 2].map(|index| &all["nodes"][index]);
        assert_eq!(
            [&b["same_file"], &c["same_file"], &c["hops"]],
            [&json!(true), &json!(false), &json!(2)]
        );
        assert_eq!(c["version"], env!("CARGO_PKG_VERSION"));
        assert_eq!(c["certificate_expires"].is_string(), !links.is_empty());
        assert!(lab.run("outernet status").exits(0).contains("differs     1 of 1"));

        drop(far);
        eventually("B knows", || status(&lab).1["nodes"][1]["links"][1]["up"] == false);
        let text = lab.run("outernet status").exits(1);
        for words in [
            "\nC     down   B cannot reach C on port 2",
            "\nthe link from B:2 to C is down: ",
            "\nfrom A: 1 of 3 nodes down, and 1 link down\n",
        ] {
            assert!(text.contains(words), "{text}");
        }
    }
}

#[test]
fn a_node_behind_a_plain_link_is_unknown_until_that_link_fails() {
    let lab = Lab::chain(2, "nodes.A.ports.2.plain = true\nnodes.B.ports.1.plain = true");
    let (_near, far) = (lab.up_node("A"), lab.up_node("B"));
    let text = lab.run("outernet status").exits(0);
    assert!(text.contains("\nB     ?      handed over by A on port 2"), "{text}");
    assert_eq!(status(&lab).1["nodes"][1].get("up"), Some(&Value::Null));
    drop(far);
    eventually("B is down", || status(&lab).1["nodes"][1]["up"] == false);
}

#[test]
fn status_of_two_hundred_nodes_names_exactly_the_dead_and_the_silent() {
    // A ring with chords, which the loss of these nodes does not split. Each has its own address.
    let (dead, silent) = ([3, 57, 58, 120, 199], [10, 77, 150]);
    let link = |node: usize, step, port: u8| {
        format!("['N{node}:{port}', 'N{}:{}'],", (node + step) % 200, port + 1)
    };
    let links: String = (0..200).map(|node| link(node, 1, 1) + &link(node, 13, 3)).collect();
    let nodes: String = (0..200)
        .map(|node| format!("nodes.N{node}.address = '127.0.0.{}:%0'\n", node + 1))
        .collect();
    let lab = Lab::with(&format!("links = [{links}]\n{nodes}"));
    let up = |nodes: &mut dyn Iterator<Item = usize>| {
        lab.start(&nodes.fold("exec outernet up net.toml".to_owned(), |line, node| {
            format!("{line} --node N{node}")
        }))
    };
    let frozen = up(&mut silent.into_iter());
    let _rest = up(&mut (0..200).filter(|node| !dead.contains(node) && !silent.contains(node)));
    frozen.signal(Signal::STOP);

    let (code, all) = status(&lab);
    let nodes = all["nodes"].as_array().unwrap();
    let down: Vec<_> = (0..nodes.len()).filter(|&node| nodes[node]["up"] == false).collect();
    assert_eq!((code, nodes.len(), down), (Some(1), 200, vec![3, 10, 57, 58, 77, 120, 150, 199]));
}

#[test]
fn the_map_knows_of_nodes_and_links_in_other_processes() {
    let lab = Lab::chain(4, "nodes.B.apps.logs = 'discard'");
    let _here = lab.start("exec outernet up net.toml --node A --admin @80");
    let _there = lab.start("exec outernet up net.toml --node B --node C");
    let get = |path: &str| serde_json::from_str::<Value>(&lab.get(path)).unwrap();
    eventually("C has reported", || get("/api/status")["nodes"][1]["links"][1]["up"] == false);
    assert_eq!(get("/api/status")["nodes"][2]["up"], false);
    for (to, verdict) in [
        ("D", "C cannot reach D on port 2: connection refused"),
        ("B/logs", "delivered to B"),
        ("B/nope", "unable to route at B: it has no application nope"),
    ] {
        assert_eq!(get(&format!("/api/path?node=A&to={to}"))["verdict"], verdict);
    }
    assert_eq!(
        get("/api/state")["nodes"][1]["apps"],
        json!([{ "name": "logs", "does": "discard" }])
    );
}

#[test]
fn check_routes_and_trace_know_applications_and_forwards() {
    let lab = Lab::chain(
        2,
        "nodes.B.apps = { svc = { tcp = '@50', from = ['A'] }, own = { tcp = '@50', from = ['B'] }, box = 'print' }\n\
         nodes.B.terminals = [3]\nnodes.B.routes = [{ to = 'DESK', port = 3 }]\nnodes.A.forwards = [\n\
         { listen = '@60', to = 'B/svc' }, { listen = '@61', to = 'B/own' }, { listen = '@62', to = 'B/box' },\n\
         { listen = '@63', to = 'B/nope' }, { listen = '@64', to = 'Z' }, { listen = '@65', to = 'DESK' }]",
    );
    let report = lab.run("outernet check --all net.toml").exits(1);
    for words in [
        "A -> B/svc: delivered to B\n",
        "to B/own, refused by B: the application takes nothing from A\n",
        "to B/box, not supported at B: only a `tcp` application takes a stream\n",
        "to B/nope, unable to route at B: it has no application nope\n",
        "to Z, unable to route at A\n",
        "to DESK, port 3 of B carries only messages\n",
        "warning: B uses `from` without [tls]",
        "5 errors, 1 warning",
    ] {
        assert!(report.contains(words), "{words} is not in:\n{report}");
    }
    assert!(
        lab.run("outernet routes net.toml B").exits(0).contains(&lab.fill("0  tcp @50, from A"))
    );
    let (_target, _nodes) = (lab.mock(50), lab.up());
    assert!(lab.run("outernet trace B/svc").exits(0).ends_with("delivered to B\n"));
    assert!(lab.run("outernet trace B/nope").exits(1).ends_with("it has no application nope\n"));
}

#[test]
fn mistakes_in_applications_and_forwards_are_named() {
    for (more, words) in [
        ("app = { inbox = 'in', answer = true }", "only `exec` has output"),
        ("app = { inbox = 'in', from = ['NOBODY'] }", "there is no [nodes.NOBODY]"),
        ("app = { inbox = 'in', from = ['B:1'] }", "B:1 is no origin"),
        ("app = { inbox = 'in', from = ['a b'] }", "is no origin: write NODE"),
        ("app = { from = ['B'] }", "`app` is empty"),
        ("app.tcp = 'nowhere'", "is no address"),
        ("apps.'a/b' = 'print'", "is no name"),
        (
            "forwards = [{ listen = '@2', to = 'B' }]",
            "forward to B of A and port 2 of A would both listen",
        ),
        ("forwards = [{ listen = '@60', to = 'B C' }]", "this forward leads nowhere"),
    ] {
        Lab::chain(2, &format!("nodes.A.{more}"))
            .run("outernet check net.toml")
            .fails(2, &["net.toml:4", words]);
    }
}

#[test]
fn deliveries_are_logged_only_when_asked_for() {
    for (flag, lines) in [("", 0), ("--log-deliveries", 3)] {
        let lab = Lab::chain(2, "nodes.B.apps = { no.exec = ['false'], svc.tcp = '@50' }");
        let (target, nodes) =
            (lab.mock(50), lab.start(&format!("exec outernet up net.toml {flag}")));
        let mut client = lab.connect(0);
        client.ask(
            "TO:B\nDATA\nsecret.\nTO:B/no\nDATA\n.\nWITH:stream\nTO:B/svc\nabc",
            &["100", "100", "100", "402", "100", "100"],
        );
        client.half_close();
        assert_eq!(target.accept().rest(), "abc");
        assert_eq!(client.rest(), "");
        let log = nodes.stop().log;
        let logged = [
            r#"delivered node=B origin="A" destination="B" bytes=6"#,
            r#"402 -- false exited with status 1 node=B origin="A" destination="B/no" bytes=0"#,
            r#"stream ended node=B origin="A" destination="B/svc" bytes=3"#,
        ];
        assert_eq!(logged.iter().filter(|line| log.contains(*line)).count(), lines, "{log}");
        assert!(log.matches("DEBUG").count() == lines && !log.contains("secret"), "{log}");
    }
}
