//! `up`, `send`, `trace`, `routes` and `check`, as a person or a script sees them.

use std::fmt::Write;

use fastrand::Rng;
use outernet::Client;
use rustix::process::Signal;

use crate::{links::chain_to_mock, support::Lab};

#[test]
fn up_says_where_it_listens_and_stops_cleanly_on_either_signal() {
    let lab = Lab::chain(3, "");
    for signal in [Signal::INT, Signal::TERM] {
        let nodes = lab.up();
        let banner = nodes.out.wait_for("Try: ");
        assert!(
            banner.contains(&lab.fill("link to B:1 at @11")) && banner.contains("TO:C"),
            "{banner}"
        );
        nodes.out.wait_for("With ncat or BusyBox's nc, leave out -N.");
        nodes.signal(signal);
        nodes.wait().exits(0);
    }
}

#[test]
fn up_names_what_keeps_it_from_starting() {
    let lab = Lab::chain(2, "");
    lab.run("outernet up net.toml --node Z").fails(2, &["no node `Z`", "A, B"]);
    lab.run("outernet up absent.toml").fails(2, &["absent.toml: cannot be read"]);
    let _taken = lab.mock(11);
    lab.run("outernet up net.toml")
        .fails(1, &[&lab.fill("B port 1 cannot listen on @11"), "in use"]);
    lab.set_network("[nodes.A]\nadress = 1");
    lab.run("outernet up net.toml").fails(2, &["net.toml:2", "unknown key `adress`"]);
}

#[test]
fn rust_log_sets_the_level() {
    let lab = Lab::chain(1, "");
    let node = lab.start("RUST_LOG=debug exec outernet up net.toml");
    lab.session(0, "A");
    assert!(!node.log.wait_for("TO:A is answered 101").contains('\x1b'));
}

#[test]
fn at_debug_each_line_of_a_session_says_which_it_is() {
    let lab = Lab::chain(2, "nodes.B.app.exec = ['false']");
    let node = lab.start("RUST_LOG=debug exec outernet up net.toml");
    lab.session(0, "B").ask("DATA\n.\n", &["402*"]);
    let log = node.stop().log;
    let failure = log.lines().find(|line| line.contains("answered 402")).unwrap();
    assert!(failure.contains("session{node=B connection=1 to=\"B\" origin=A}"), "{failure}");
}

#[test]
fn send_says_what_failed_where_and_whether_to_send_again() {
    let lab = chain_to_mock("limits.message = 1000");
    lab.run("echo | outernet send B").fails(1, &["no connection to a node", "safe to send again"]);
    let _nodes = lab.up();
    lab.run("echo | outernet send Z").fails(1, &["unable to route at A", "No route leads to `Z`"]);
    lab.run("echo | outernet send X")
        .fails(1, &["B cannot reach its port 2", "refused", "safe to send again"]);
    lab.run("outernet send B < /dev/zero").fails(1, &["over a limit at A", "403"]);
    lab.run("outernet send B net.toml absent").fails(2, &["absent: cannot be read"]);
    lab.run("echo | outernet send 'B\nQUIT'").fails(2, &["holds a line end"]);

    let mock = lab.mock(50);
    let far = std::thread::spawn(move || mock.accept_session().hear(&["DATA", "hi", "."]));
    lab.run("echo hi | outernet send X")
        .fails(1, &["B got no confirmation", "may have been delivered"]);
    far.join().unwrap();
}

#[test]
fn trace_and_routes_show_the_way() {
    let lab = Lab::chain(3, "nodes.B.routes = [{ to = \"10.0.0.0/8\", port = 2 }]");
    let _nodes = lab.up();
    assert_eq!(
        lab.run("outernet trace C").exits(0),
        " 1  A  port 2\n 2  B  port 2\n 3  C  port 0\ndelivered to C\n"
    );
    assert_eq!(
        lab.run("outernet trace --via @10 10.1.1.1").exits(1),
        " 1  B  port 2\n 2  C\nunable to route at C\n"
    );
    let table = "B
  destination  port  leads to     from
  10.0.0.0/8      2  C            line 5
  B               0  application  own name
  A               1  A            automatic
  C               2  C            automatic
";
    assert_eq!(lab.run("outernet routes net.toml B").exits(0), table);
    assert!(
        lab.run("outernet check net.toml")
            .exits(1)
            .starts_with("net.toml:5: error: dead end: B sends 10.0.0.0")
    );
}

/// Six nodes, with random links and random routes of every kind.
fn random_network(random: &mut Rng) -> String {
    let patterns = [
        "N0",
        "N3",
        "Q",
        "C=a",
        "O=b",
        "C=a;O=c",
        "C=*",
        "0.0.0.0/0",
        "10.0.0.0/8",
        "0.0.1.0/0.0.1.0",
    ];
    let pairs = (0..6).flat_map(|far| (0..far).map(move |near| (near, far)));
    let links: Vec<(usize, usize)> = pairs.filter(|_| random.bool()).collect();
    let link = |(a, b): &(usize, usize)| format!("[\"N{a}:{}\", \"N{b}:{}\"],", b + 1, a + 1);
    let mut file = format!(
        "links = [{}]\nauto_routes = {}\n",
        links.iter().map(link).collect::<String>(),
        random.bool()
    );
    writeln!(file, "limits.hops = {}", random.usize(2..8)).unwrap();
    for node in 0..6 {
        let far = |&(a, b): &(usize, usize)| {
            (a == node).then_some(b + 1).or((b == node).then_some(a + 1))
        };
        let ports: Vec<_> = links.iter().filter_map(far).chain([0]).collect();
        let route = |_| {
            format!(
                "{{ to = \"{}\", port = {} }},",
                random.choice(patterns).unwrap(),
                random.choice(&ports).unwrap()
            )
        };
        let routes: String = (0..6).map(route).collect();
        writeln!(file, "nodes.N{node} = {{ address = \"@{}\", routes = [{routes}] }}", node * 10)
            .unwrap();
    }
    file
}

#[tokio::test]
async fn check_gives_the_verdict_of_a_live_trace_on_random_networks() {
    let mut kinds = std::collections::BTreeSet::new();
    for seed in 0..25 {
        let lab = Lab::with(&random_network(&mut Rng::with_seed(seed)));
        let _nodes = lab.up();
        let report = lab.run("outernet check --all net.toml").out;
        let mut loops = false;
        for (start, rest) in
            report.lines().filter_map(|line| line.strip_prefix('N')?.split_once(" -> "))
        {
            let (destination, verdict) = rest.split_once(": ").unwrap();
            let mut client = Client::connect(&lab.fill(&format!("@{start}0"))).await.unwrap();
            let reply = client.trace(destination).await.unwrap();
            let words = match reply.code().number() {
                100 | 101 => "delivered to",
                301 => "unable to route at",
                304 => "circular routing detected by",
                _ => panic!("{reply}"),
            };
            let reason = reply.reason().map(|reason| format!(": {reason}")).unwrap_or_default();
            assert_eq!(
                verdict,
                format!("{words} {}{reason}", reply.path().last().unwrap().node()),
                "seed {seed}"
            );
            loops |= words.starts_with("circular") && reason.is_empty();
            kinds.insert(words);
        }
        assert!(!loops || report.contains("error: loop"), "seed {seed}");
    }
    assert_eq!(kinds.len(), 3);
}

#[test]
fn a_failure_names_the_neighbour_the_likely_name_or_what_is_malformed() {
    let lab = Lab::chain(3, "");
    let _nodes = lab.start("exec outernet up net.toml --node A --node B");
    for (destination, words) in [
        ("C", "B cannot reach C on port 2: connection refused (400)"),
        ("b", "unable to route at A: did you mean B? (301)"),
        ("10.0.0.256", "an IPv4 address is four numbers"),
    ] {
        lab.run(&format!("echo | outernet send {destination}")).fails(1, &[words]);
    }
    lab.connect(0).ask("TO:b\nVIA:\nTO:Z\n", &["301", "100", "301 A"]);
}

#[test]
fn a_timeout_beyond_the_node_is_not_blamed_on_the_node() {
    let lab = crate::links::chain_to_mock("");
    let (_silent, _nodes) = (lab.mock(50), lab.up());
    let failed = lab.run("echo | outernet send --timeout 2s X");
    assert!(!failed.log.contains("no connection"), "{}", failed.log);
    failed.fails(1, &["the path beyond it gave no answer for 2.0s", "safe to send again"]);
}

#[test]
#[ignore = "needs root, for a network namespace in which port 7100 is free"]
fn send_finds_a_node_on_the_ipv6_loopback() {
    let lab = Lab::with("nodes.A = { address = '[::1]:7100', app.inbox = 'in' }");
    lab.write(
        "inside",
        "ip link set lo up; unset OUTERNET_VIA; mkfifo log\n\
         outernet up net.toml 2> log & grep -q listening < log\n\
         echo hi | outernet send A; status=$?; kill $!; exit $status",
    );
    lab.run("unshare --net sh inside").exits(0);
    assert_eq!(lab.inbox("in"), ["hi\n"]);
}

#[test]
fn a_learners_slips_are_named_or_simply_work() {
    let lab = Lab::chain(2, "nodes.A.store = 'a'");
    for command in ["replay", "convert"] {
        lab.run(&format!("outernet {command} net.toml")).fails(2, &["net.toml is a network file"]);
    }
    lab.up().stop().exits(0);
    for command in ["queue", "routes"] {
        let run = |node: &str| lab.run(&format!("outernet {command} net.toml {node}")).exits(0);
        assert_eq!(run("--node A"), run("A"));
    }
    lab.write("bare.toml", "[nodes.A]\naddress = 127.0.0.1:7000\n");
    lab.run("outernet check bare.toml")
        .fails(2, &["bare.toml:2", "needs quotes: \"127.0.0.1:7000\""]);
}
