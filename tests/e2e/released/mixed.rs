//! Calls, tunnels, ids and queues, where some nodes are of the last release and some are today's.

use std::io;

use super::{LAST_RELEASE, up_with};
use crate::{
    calls::LINKS,
    support::{Lab, Process, eventually},
};

const APPLICATIONS: &str = "
    nodes.A.store = 'a'
    nodes.A.forwards = [{ listen = '@60', to = 'C/echo' }]
    nodes.B.store = 'b'
    nodes.C.store = 'c'
    nodes.C.app = { inbox = 'in', keep_names = true }
    nodes.C.apps.run = { exec = ['sh'], answer = true, from = ['A'] }
    nodes.C.apps.echo.tcp = '@50'";

/// The chain A, B, C.
struct Mix {
    lab: Lab,
    /// The names of the nodes that are of the last release.
    old: &'static str,
}

impl Mix {
    /// Every mix of the two builds, over plain links and over TLS to an outbound node.
    fn all() -> impl Iterator<Item = Self> {
        let mixes = LINKS.into_iter().flat_map(|links| {
            ["A", "B", "C", "AB", "AC", "BC"].into_iter().map(move |old| (links, old))
        });
        mixes.map(|(links, old)| Self::new(links, old))
    }

    #[expect(clippy::print_stdout, reason = "a failure then shows its mix")]
    fn new(links: &str, old: &'static str) -> Self {
        println!("released nodes: {old}; links: {links:?}");
        let mix = Self { lab: Lab::chain(3, &format!("{APPLICATIONS}\n{links}")), old };
        if links.contains("tls") {
            mix.lab.run(&format!("{} certs net.toml", mix.program("A"))).exits(0);
        }
        mix
    }

    fn program(&self, node: &str) -> &'static str {
        if self.old.contains(node) { &LAST_RELEASE } else { "outernet" }
    }

    fn up(&self, node: &str) -> Process {
        up_with(&self.lab, self.program(node), &format!("--node {node}"))
    }

    fn up_all(&self) -> [Process; 3] {
        let nodes = ["B", "C", "A"].map(|node| self.up(node));
        for client in clients() {
            eventually("every link is up", || {
                self.lab.run(&format!("{client} status")).status == Some(0)
            });
        }
        nodes
    }

    /// The id and state of all that the store of `node` holds, as its own build lists them.
    fn held(&self, node: &str) -> Vec<String> {
        let list = format!("{} queue net.toml {node} --json", self.program(node));
        let entries = self.lab.json_lines(&list, 0);
        let words = |entry: &serde_json::Value| format!("{} {}", entry["id"], entry["state"]);
        entries.iter().map(|entry| words(entry).replace('"', "")).collect()
    }
}

fn clients() -> [&'static str; 2] {
    [&LAST_RELEASE, "outernet"]
}

#[test]
#[ignore = "needs the git history; run with --ignored"]
fn calls_bring_back_their_output_and_status_and_keep_their_origin() {
    for mix in Mix::all() {
        let (lab, _nodes) = (&mix.lab, mix.up_all());
        lab.write("script", "echo $OUTERNET_FROM.; echo err >&2; exit 7");
        for client in clients() {
            let called = lab.run(&format!("{client} call C/run script"));
            assert_eq!(called.log, "err\n");
            assert_eq!(called.exits(7), "A.\n");
            lab.run(&format!("{client} call --via @10 C/run script")).fails(255, &["(405)"]);
        }
    }
}

#[test]
#[ignore = "needs the git history; run with --ignored"]
fn tunnels_carry_any_bytes_and_a_half_close() {
    for mix in Mix::all() {
        let (lab, _nodes) = (&mix.lab, mix.up_all());
        let target = lab.mock(50);
        lab.run("head -c 1000000 /dev/urandom > sent").exits(0);
        for client in clients() {
            let script = format!("{client} connect C/echo < sent > back && cmp sent back");
            let connect = Process::spawn(lab.shell(&script));
            let echo = target.accept();
            io::copy(&mut echo.stream(), &mut echo.stream()).unwrap();
            drop(echo);
            connect.wait().exits(0);
        }

        // More at once than an outbound node has spare connections.
        let streams: Vec<_> = (0..8).map(|_| (lab.connect(60), target.accept())).collect();
        for (mut near, mut far) in streams {
            near.say("DATA\n.\nQUIT\n");
            near.half_close();
            assert_eq!(far.rest(), "DATA\n.\nQUIT\n");
            far.say("still open");
            far.half_close();
            assert_eq!(near.rest(), "still open");
        }
    }
}

#[test]
#[ignore = "needs the git history; run with --ignored"]
fn an_id_is_delivered_once_whichever_build_sends_it_again() {
    for mix in Mix::all() {
        let (lab, _nodes) = (&mix.lab, mix.up_all());
        lab.write("files/small", "small.\n");
        lab.write("files/large", "large.\n".repeat(50_000));
        for client in clients() {
            lab.run(&format!("{client} send -r --id KEY C files && diff -r files in/A/files"))
                .exits(0);
        }
        for client in clients() {
            lab.run(&format!("echo other | {client} send --id KEY/files/small C"))
                .fails(1, &["this id was used for other content"]);
        }
    }
}

#[test]
#[ignore = "needs the git history; run with --ignored"]
fn a_queue_goes_from_store_to_store_and_a_report_comes_back() {
    for mix in Mix::all() {
        let lab = &mix.lab;
        lab.write("files/small", "small.\n");
        lab.write("files/large", "large.\n".repeat(50_000));
        let sender = mix.up("A");
        let [old, new] = clients();
        lab.run(&format!("{old} send --queue -r C files")).exits(0);
        lab.run(&format!("echo exit 3 | {new} send --queue --id bad C/run")).exits(0);

        let _relay = mix.up("B");
        eventually("B has taken all over", || mix.held("A").is_empty());
        sender.stop().exits(0);
        assert_eq!(mix.held("B").len(), 3);

        let (_receiver, _sender) = (mix.up("C"), mix.up("A"));
        eventually("the report is back, and the rest is delivered", || {
            mix.held("A") == ["bad report"] && mix.held("B") == ["bad undeliverable"]
        });
        lab.run("diff -r files in/A/files").exits(0);
    }
}

#[test]
#[ignore = "needs the git history; run with --ignored"]
fn either_end_of_an_outbound_link_can_be_upgraded_under_the_other() {
    for links in ["nodes.B.outbound = true", "nodes.B.outbound = true\ntls.dir = 'certs'"] {
        for order in [[0, 1], [1, 0]] {
            let lab = Lab::chain(2, &format!("nodes.B.app.inbox = 'in'\n{links}"));
            if links.contains("tls") {
                lab.run(&format!("{} certs net.toml", *LAST_RELEASE)).exits(0);
            }
            let names = ["A", "B"];
            let up_old = |name| Some(up_with(&lab, &LAST_RELEASE, &format!("--node {name}")));
            let mut nodes = names.map(up_old);
            for upgraded in order {
                nodes[upgraded].take().unwrap().stop().exits(0);
                nodes[upgraded] = Some(lab.up_node(names[upgraded]));
                eventually("the link is up", || lab.run("outernet status").status == Some(0));
                lab.session(0, "B").ask("DATA\nagainst the dial.\n", &["100"]);
                lab.session(10, "A").ask("DATA\nwith the dial.\n", &["100"]);
            }
            assert_eq!(lab.inbox("in"), ["against the dial"; 2]);
        }
    }
}
