//! What `check`, `routes` and the map say about a mesh, and the longer names.

use serde_json::{Value, json};

use crate::{
    examples::example,
    support::{Lab, eventually},
};

/// The nodes in a row, as [`Lab::chain`] has them.
fn row(names: &[&str], more: &str) -> Lab {
    let link = |pair: &[&str]| format!("['{}:2', '{}:1'],", pair[0], pair[1]);
    let node = |(name, number)| format!("nodes.{name}.address = '@{}'\n", number * 10);
    let links: String = names.windows(2).map(link).collect();
    let nodes: String = names.iter().zip(0..).map(node).collect();
    Lab::with(&format!("links = [{links}]\n{nodes}{more}\n"))
}

#[test]
fn long_names_with_hyphens_and_underscores_work_over_tls_and_in_an_inbox() {
    let (first, last) = (format!("e{}1", "-".repeat(61)), format!("7{}", "-_".repeat(31)));
    let more = format!("nodes.{last}.app.inbox = 'in'\ntls.dir = 'certs'");
    let lab = row(&[&first, "a_b", "a-b", "a-", &last], &more);
    lab.run("outernet certs net.toml").exits(0);
    assert!(lab.run("outernet check net.toml").exits(0).contains("0 errors, 0 warnings"));
    let nodes = lab.up();
    nodes.out.wait_for(&format!("Try: printf 'TO:{last}\\n"));

    let path = format!("100 {first}:2 a_b:2 a-b:2 a-:2 {last}:0");
    lab.connect(0).ask(format!("VIA:my-laptop\nTO:{last}\n"), &["100", &path]);
    lab.run(&format!("echo hello | outernet send {last}")).exits(0);
    let stored = format!("Z-{}-{}", first.replace('-', "_"), last.replace('-', "_"));
    assert!(matches!(&lab.list("in")[..], [only] if only.ends_with(&stored)));
    for (to, hint) in [("A-B", "did you mean a-b?"), ("-a", "starts with a letter or a digit")] {
        assert!(lab.run(&format!("outernet trace -- {to}")).exits(1).contains(hint), "{to}");
    }
    for (format, part) in [
        ("svg", format!(">{first}</text>")),
        ("dot", "\"a-b\" -- \"a-\"".into()),
        ("mermaid", format!("a-:2 - 7{}:1", "-#95;".repeat(31))),
    ] {
        let drawing = lab.run(&format!("outernet graph net.toml --format {format}")).exits(0);
        assert!(drawing.contains(&part), "{drawing}");
    }
}

#[test]
fn no_certificate_passes_for_that_of_a_like_name() {
    let names = ["a", "a-", "a_", "a--", "a-1"];
    let lab = row(&names, "tls.dir = 'certs'");
    lab.run("outernet certs net.toml && cp -r certs own").exits(0);
    for name in names {
        for other in names.iter().filter(|other| **other != name) {
            let swap =
                format!("for kind in crt key; do cp own/{other}.$kind certs/{name}.$kind; done");
            let report =
                lab.run(&format!("{swap}; outernet check net.toml --node {name}")).exits(1);
            assert!(report.contains("is for another node's name"), "{report}");
        }
    }
}

#[test]
fn a_chain_gets_one_note_and_the_relays_none_and_neither_fails() {
    assert_eq!(
        example("demo").run("outernet check net.toml").exits(0),
        "net.toml: note: single points of failure: losing any one would split the network\n    \
         2 nodes: RED, BLUE\n    \
         4 links: RED:1 - YELLOW:1, RED:2 - GREEN:1, RED:3 - BLUE:1, BLUE:2 - WHITE:1\n\
         net.toml: followed 5 destinations from 5 nodes: 0 errors, 0 warnings\n"
    );
    assert_eq!(
        example("relays").run("outernet check net.toml").exits(0),
        "net.toml: followed 4 destinations from 4 nodes: 0 errors, 0 warnings\n"
    );
    let report = Lab::chain(3, "nodes.B.transit = false").run("outernet check net.toml").exits(0);
    assert!(report.contains("warning: partition: no path of links leads from C to A"), "{report}");
}

#[test]
fn two_relays_that_cannot_reach_each_other_are_one_warning_and_no_single_points() {
    let (mut links, mut nodes) = (String::new(), String::new());
    for n in 1..=21 {
        links += &format!("['E{n}:1', 'R1:{n}'], ['E{n}:2', 'R2:{n}'], ");
        nodes += &format!("nodes.E{n} = {{ outbound = true, transit = false }}\n");
    }
    let check = |links: &str| {
        let relays = "nodes.R1.address = '@0'\nnodes.R2.address = '@30'";
        let lab = Lab::with(&format!("links = [{links}]\n{relays}\n{nodes}"));
        lab.run("outernet check net.toml").exits(0)
    };
    let report = check(&links);
    assert!(report.contains("partition: no path of links leads from R2 to R1"), "{report}");
    assert!(!report.contains("single points"), "{report}");

    // Now every device needs R1 to reach E21.
    let report = check(&links.replace("['E21:2', 'R2:21'], ", ""));
    assert!(report.contains("1 node: R1\n    21 links: R1:1 - E1:1,"), "{report}");
}

#[test]
fn check_and_up_warn_of_an_outbound_link_beyond_loopback_without_tls() {
    let lab = Lab::chain(
        2,
        "nodes.A.outbound = true\nnodes.B.bind = '0.0.0.0'\nnodes.B.allow = ['127.0.0.1']",
    );
    let warning = "B has outbound links from A:2 beyond loopback without [tls]";
    assert!(lab.run("outernet check net.toml").exits(0).contains(warning));
    lab.up_node("B").log.wait_for(warning);
    lab.up_node("A").log.wait_for("A has outbound links to B:1 beyond loopback");
}

#[test]
fn routes_and_drawings_show_port_lists_and_outbound_links() {
    let more = "nodes.A.outbound = true\nnodes.C.outbound = true\nnodes.B.terminals = [3]\n\
                nodes.B.routes = [{ to = 'X', port = [2, 3] }]";
    let lab = Lab::chain(3, more);
    for (command, part) in [
        ("routes net.toml B", "  X            2, 3  C (dials in), terminal  line 8\n"),
        ("routes net.toml A", "2  B (outbound)  automatic\n"),
        ("graph net.toml", ">terminal 3; routes [2, 3]<"),
        ("graph net.toml", "<path class=\"outbound\""),
        ("graph net.toml --format dot", "\"B\" [label=\"B\\nterminal 3; routes [2, 3]\"]"),
        ("graph net.toml --format dot", "dir=forward];\n  \"B\" -- \"C\""),
        ("graph net.toml --format dot", "dir=back];\n}"),
        (
            "graph net.toml --format mermaid",
            "n0 -->|\"A:2 - B:1\"| n1\n  n2 -->|\"C:1 - B:2\"| n1\n",
        ),
    ] {
        let out = lab.run(&format!("outernet {command}")).exits(0);
        assert!(out.contains(part), "{out}");
    }
    let _nodes = lab.start("exec outernet up net.toml --admin @80");
    let routes: Value = serde_json::from_str(&lab.get("/api/routes?node=B")).unwrap();
    let ports = json!([{ "port": 2, "label": "C (dials in)" }, { "port": 3, "label": "terminal" }]);
    let due = json!({ "to": "X", "port": 2, "leads_to": "C", "origin": "line 8", "ports": ports });
    assert_eq!(routes["routes"][0], due);
}

/// The map's answer, once its hops and verdict start as `due` does.
#[track_caller]
fn path_becomes(lab: &Lab, from: &str, to: &str, due: &str) -> Value {
    let mut path = Value::Null;
    eventually(due, || {
        path = serde_json::from_str(&lab.get(&format!("/api/path?node={from}&to={to}"))).unwrap();
        let hop =
            |hop: &Value| format!("{}:{} ", hop["node"].as_str().unwrap(), hop["route"]["port"]);
        let hops: String = path["hops"].as_array().unwrap().iter().map(hop).collect();
        (hops + path["verdict"].as_str().unwrap()).starts_with(due)
    });
    path
}

#[test]
fn the_map_gives_the_path_that_a_session_would_take_now() {
    let lab = example("relays");
    let (first, second) = (lab.up_node("R1"), lab.up_node("R2"));
    let _ends = lab.start("exec outernet up net.toml --node HQ --node edge-01 --admin @80");
    let path = |due| path_becomes(&lab, "HQ", "edge-01", due);
    assert_eq!(path("HQ:1 R1:2 edge-01:0 delivered to edge-01")["unseen"], json!(["R1"]));

    first.stop().exits(0);
    let round = path("HQ:2 R2:2 edge-01:0 delivered to edge-01");
    assert_eq!([&round["arrives"], &round["hops"][0]["route"]["detour"]], [true, true]);
    // Neither R2 nor R1 runs here, and so nothing here watches the link between them.
    let unwatched = "R2:3 R2 cannot reach R1 on port 3: every link from this process to R1 is down";
    assert_eq!(path_becomes(&lab, "R2", "R1", unwatched)["arrives"], false);
    for to in ["HQ", "R1"] {
        assert_eq!(path_becomes(&lab, "R1", to, "R1:null stopped at R1")["arrives"], false);
    }

    second.stop().exits(0);
    let stopped = path("HQ:1 HQ cannot reach R1 on port 1");
    assert_eq!((&stopped["arrives"], &stopped["unseen"]), (&json!(false), &Value::Null));
    let _first = lab.up_node("R1");
    path("HQ:1 R1:2 edge-01:0 delivered to edge-01");
}
