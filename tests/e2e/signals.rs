//! Draining and reloading.

use std::net::TcpStream;

use rustix::process::Signal;

use crate::support::{Lab, Peer, chain, eventually};

const INBOX: &str = "nodes.B.app.inbox = \"in\"";

/// A client whose body has begun to reach the inbox `in`.
pub(crate) fn in_mid_body(lab: &Lab) -> Peer {
    let mut client = lab.session(0, "B");
    client.say(format!("DATA\n{}", "x".repeat(100_000)));
    eventually("the body is being stored", || {
        lab.list("in").iter().any(|name| name.starts_with('.'))
    });
    client
}

#[test]
fn a_drain_finishes_the_body_in_flight_and_waits_for_no_idle_client() {
    let lab = Lab::chain(2, &format!("{INBOX}\nlimits.drain_timeout = \"1h\""));
    let nodes = lab.up();
    let (mut idle, mut busy) = (lab.session(0, "B"), in_mid_body(&lab));
    nodes.signal(Signal::TERM);
    assert_eq!(idle.rest(), "");
    assert!(TcpStream::connect(lab.address(0)).is_err());
    busy.ask(".\nDATA\ntoo late.\n", &["100", "400 A:2 -- shutting down"]);
    nodes.wait().exits(0);
    assert_eq!(lab.inbox("in"), ["x".repeat(100_000)]);
}

#[test]
fn a_drain_ends_at_its_timeout_or_at_a_second_signal() {
    for (timeout, second_signal) in [("300ms", false), ("1h", true)] {
        let lab = Lab::chain(2, &format!("{INBOX}\nlimits.drain_timeout = \"{timeout}\""));
        let nodes = lab.up();
        let mut stuck = in_mid_body(&lab);
        nodes.signal(Signal::TERM);
        if second_signal {
            nodes.log.wait_for("stopping");
            nodes.signal(Signal::INT);
        } else {
            stuck.hear(&["400*"]);
        }
        nodes.wait().exits(0);
        assert_eq!(lab.inbox("in"), [""; 0]);
    }
}

#[test]
fn a_reload_brings_new_nodes_links_apps_and_limits_and_breaks_no_session() {
    let lab = Lab::chain(2, INBOX);
    let nodes = lab.up();
    let (mut idle, mut busy) = (lab.session(0, "B"), in_mid_body(&lab));
    lab.set_network(&chain(3, "nodes.B.app.inbox = \"new\"\nlimits.line = 20"));
    assert!(nodes.reload(1).contains("reloaded: 3 nodes"));
    busy.ask(".\n", &["100"]);
    idle.ask(
        "DATA\nafter.\nTO:C\na line that is over the new limit\n",
        &["100", "100 A:2 B:2 C:0", "403"],
    );
    assert_eq!((lab.inbox("in").len(), lab.inbox("new")), (1, vec!["after".into()]));

    lab.set_network(&chain(2, INBOX));
    nodes.reload(2);
    idle.ask("DATA\nnowhere.\n", &["400 A -- no route"]);
    assert!(TcpStream::connect(lab.address(12)).is_err());
}

#[test]
fn an_open_session_follows_a_changed_route() {
    let network = |port| {
        chain(
            2,
            &format!(
                "{INBOX}\nnodes.A.app.inbox = \"home\"\nnodes.A.routes = [{{ to = \"B\", port = {port} }}]"
            ),
        )
    };
    let lab = Lab::with(&network(2));
    let nodes = lab.up();
    let mut client = lab.session(0, "B");
    lab.set_network(&network(0));
    nodes.reload(1);
    client.ask("DATA\nrerouted.\n", &["101"]);
    assert_eq!(lab.inbox("home"), ["rerouted"]);
}

#[test]
fn a_bad_file_or_a_taken_port_keeps_the_old_network() {
    let lab = Lab::chain(2, "");
    let (_taken, nodes) = (lab.mock(5), lab.up());
    let mut client = lab.session(0, "B");
    for (nth, (more, why)) in (1..).zip([
        ("oops = 1", "net.toml:4: unknown key"),
        ("nodes.A.terminals = [4, 5]", "A port 5 cannot listen"),
    ]) {
        lab.set_network(&chain(2, more));
        assert!(nodes.try_reload(nth).unwrap_err().contains(why));
        client.ask("DATA\nstill.\n", &["100"]);
        lab.session(0, "B");
    }
    assert!(TcpStream::connect(lab.address(4)).is_err());
}
