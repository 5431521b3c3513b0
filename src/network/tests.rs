use std::net::ToSocketAddrs;

use super::*;
use crate::{
    engine::{Verdict, walk},
    protocol::{Endpoint, Port},
    routing::Destination,
};

const A: &str = "[nodes.A]\naddress = \"127.0.0.1:7100\"\n";
const B: &str = "[nodes.B]\naddress = \"127.0.0.1:7200\"\n";

#[test]
fn a_bad_file_gives_the_line_and_the_cause() {
    for (file, line, cause) in [
        (String::new(), 1, "there is no node"),
        (format!("{A}colour = 1"), 3, "unknown key `colour`"),
        (format!("{A}faults = []"), 3, "`faults` must stand above the file's first [table]"),
        (
            format!("{A}routes = [\n{{ to = \"X\", port = 2 }}]"),
            4,
            "uses port 2, which A does not have",
        ),
        (format!("{A}routes = [{{ to = \"10.0.0.1/8\", port = 0 }}]"), 3, "bits outside its mask"),
        (format!("{A}terminals = [100]\n{B}"), 5, "would both listen on 127.0.0.1:7200"),
        (format!("{A}terminals = [32768]"), 3, "ports run from 0 to 32767"),
        ("[nodes.A]\naddress = \"h:65000\"\nterminals = [600]".into(), 2, "past 65535"),
        (format!("links = [[\"A:1\", \"C:1\"]]\n{A}"), 1, "there is no [nodes.C]"),
        (format!("links = [[\"A:1\", \"B:1\"],\n[\"A:1\", \"B:2\"]]\n{A}{B}"), 2, "in two links"),
        (format!("{A}ports.1.plain = true"), 3, "give it a `peer`"),
        (format!("{A}app = {{ exec = [] }}"), 3, "needs a program"),
        (format!("{A}[limits]\nmessage = \"big\""), 4, "a size"),
        (format!("{A}[limits]\nstall_timeout = 5"), 4, "a time"),
        (format!("{A}{A}"), 3, "duplicate"),
        (format!("{A}allow = [\"lab\"]"), 3, "no IP address"),
        (format!("{A}{}[tls]\ndir = \"c\"", B.replace('B', "a")), 4, "could pass for A"),
        (format!("tls.dir = \"c\"\n{}", A.replace('A', "Outernet-CA")), 3, "the authority's key"),
        (A.replace('A', "-A"), 1, "starts with a letter or a digit"),
        (A.replace('A', &"A".repeat(64)), 1, "1 to 63"),
        (
            format!("links = [[\"A:1\", \"B:1\"]]\ntls.dir = \"c\"\n{A}ports.1.plain = true\n{B}"),
            5,
            "cannot be `plain`",
        ),
    ] {
        let error = Network::parse(&file).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(error.line(), Some(line), "{error}");
    }
}

#[test]
fn limits_that_a_file_leaves_out_keep_their_defaults() {
    let limits: Limits = toml::from_str("hops = 3").unwrap();
    assert_eq!(limits, Limits { hops: 3, ..Limits::default() });
}

#[test]
fn only_links_listen_beyond_loopback() {
    let file = format!(
        "links = [[\"A:1\", \"G:1\"]]\n{A}[nodes.G]\naddress = \"g:7200\"\nbind = \"0.0.0.0\"\nterminals = [2]"
    );
    let network = Network::parse(&file).unwrap();
    let listens: Vec<_> =
        network.nodes[1].ports.values().map(|port| port.listen.to_string()).collect();
    assert_eq!(listens, ["127.0.0.1:7200", "0.0.0.0:7201", "127.0.0.1:7202"]);
    assert_eq!(network.nodes[0].peer(Port::new(1).unwrap()).unwrap().address.to_string(), "g:7201");
}

#[test]
fn a_zone_stays_with_its_address_and_resolves_to_a_scope_id() {
    let endpoint: Endpoint = "[FE80::02%lo]:7100".parse().unwrap();
    assert_eq!(endpoint.to_string(), "[fe80::2%lo]:7100");
    let found = (endpoint.host.to_string(), endpoint.port).to_socket_addrs().unwrap().next();
    assert_eq!(found, Some("[fe80::2%1]:7100".parse().unwrap()));
    for bad in ["[fe80::2%]:1", "[fe80::2%a b]:1", "[1.2.3.4%lo]:1", "fe80::2%lo:1"] {
        assert!(bad.parse::<Endpoint>().is_err(), "{bad}");
    }
}

#[test]
fn marks_in_strings_and_comments_do_not_count_towards_a_list() {
    let list = format!("[{}]", "1,".repeat(40_000));
    for quotes in ["'", "\"", "'''", "\"\"\""] {
        let words = format!("\"\\\"\", '\\', \"\"\"a\"\"\"\", {quotes}{list}{quotes}");
        Network::parse(&format!("{A}app.exec = [{words}] # {list}")).unwrap();
    }
}

/// A square, A-B-D-C-A, with more keys for some of its nodes.
fn square(extra: &str) -> Network {
    let links = r#"links = [["A:5", "B:1"], ["A:3", "C:1"], ["B:2", "D:1"], ["C:2", "D:2"]]"#;
    let node = |name: char| format!("nodes.{name}.address = \"127.0.0.{}:7100\"\n", name as u8);
    Network::parse(&format!("{links}\n{}{extra}", ['A', 'B', 'C', 'D'].map(node).concat())).unwrap()
}

#[test]
fn automatic_routes_are_shortest_and_the_lowest_port_breaks_a_tie() {
    let path = |network: &Network, to| walk(network, 0, Destination::parse(to)).to_string();
    let network = square("nodes.B.terminals = [9]\nnodes.B.routes = [{ to = \"PAT\", port = 9 }]");
    assert_eq!(path(&network, "D"), "100 A:3 C:2 D:0");
    assert_eq!(path(&network, "PAT"), "100 A:5 B:9");
    assert_eq!(
        path(&square("nodes.A.routes = [{ to = \"D\", port = 5 }]"), "D"),
        "100 A:5 B:2 D:0"
    );
    let reply = walk(&square("auto_routes = false"), 0, Destination::parse("D"));
    assert_eq!(Verdict(&reply).to_string(), "unable to route at A");
}

fn findings(extra: &str) -> Vec<String> {
    let line = |finding: &check::Finding| {
        format!("{} {:?} {}", finding.severity, finding.line, finding.message)
    };
    check(&square(extra)).findings.iter().map(line).collect()
}

#[test]
fn check_finds_a_loop_that_only_an_overlap_of_patterns_falls_into() {
    for [wide, narrow, overlap] in
        [["C=US", "O=UT", "C=US;A=*;P=*;O=UT"], ["10.0.0.0/8", "0.0.7.0/0.0.255.0", "10.0.7.0"]]
    {
        let found = findings(&format!(
            "nodes.A.routes = [{{ to = \"{wide}\", port = 5 }}, {{ to = \"C=*\", port = 0 }}, {{ to = \"0.0.0.0/0\", port = 0 }}]\n\
             nodes.B.routes = [{{ to = \"{narrow}\", port = 1 }}, {{ to = \"{wide}\", port = 0 }}]"
        ));
        let due = format!(
            "error Some(6) loop: {overlap} is caught in circular routing, A -> B -> A\n    \
             A sends it out of port 5 by the route on line 6\n    B sends it out of port 1 by the route on line 7"
        );
        assert_eq!(found, [due]);
    }
}

#[test]
fn check_tells_dead_ends_hidden_routes_and_long_paths() {
    assert_eq!(findings(""), [""; 0]);
    assert_eq!(
        findings("nodes.A.routes = [{ to = \"X\", port = 5 }]"),
        ["error Some(6) dead end: A sends X out of port 5, and it is unable to route at B"]
    );
    let default = findings(
        "nodes.A.routes = [{ to = \"0.0.0.0/0\", port = 5 }]\nnodes.B.subnet = \"10.0.0.0/8\"",
    );
    assert!(
        matches!(&default[..], [only] if only.starts_with("warning Some(6) dead end")),
        "{default:?}"
    );
    let hidden = findings(
        "nodes.A.routes = [{ to = \"C=US\", port = 0 },\n{ to = \"C=US;O=UT\", port = 0 }]",
    );
    assert!(
        matches!(&hidden[..], [only] if only.starts_with("warning Some(7) hidden") && only.contains("line 6")),
        "{hidden:?}"
    );
    assert!(findings("limits.hops = 1")[0].contains("2 hops from"));
}
