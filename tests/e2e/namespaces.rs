//! A device and a centre on either side of a real router, which translates addresses or is slow.

#![expect(clippy::print_stdout, reason = "the figures go to the log of the run")]

use std::{
    collections::BTreeSet,
    io::Write,
    thread,
    time::{Duration, Instant},
};

use crate::support::{Lab, Namespace, Peer, Process, eventually};

const NETWORK: &str = "links = [['DEVICE:1', 'CENTRE:2']]\nnodes.CENTRE.address = '192.0.2.2:7100'";
const OUTBOUND: &str = "nodes.DEVICE.outbound = true";
const ORDINARY: &str = "nodes.DEVICE.address = '10.1.0.2:7100'";
const DISCARD: &str = "nodes.DEVICE.app = 'discard'\nnodes.CENTRE.app = 'discard'";

/// The router sends no reset, which would tell a node at once that a flow is forgotten.
const NAT: &str = "table ip router {
    chain translate { type nat hook postrouting priority srcnat; oifname wan masquerade; }
    chain own { type filter hook input priority filter; iifname wan drop; }
    chain through {
        type filter hook forward priority filter; policy drop;
        ct state established accept
        iifname lan ct state new accept
    }
}\n";

const IS_DOWN: &str = " is down";

struct Site<'a> {
    lab: &'a Lab,
    device: Namespace<'a>,
    router: Namespace<'a>,
    centre: Namespace<'a>,
}

/// One entry of the router's connection tracking.
struct Flow {
    device_port: u16,
    bytes: usize,
}

impl<'a> Site<'a> {
    fn routed(lab: &'a Lab) -> Self {
        let [device, router, centre] = [(); 3].map(|()| Namespace::new(lab));
        router.wire(&device, "lan", ["10.1.0.1", "10.1.0.2"]);
        router.wire(&centre, "wan", ["192.0.2.1", "192.0.2.2"]);
        // CUBIC fills a queue, which BBR would keep short.
        device.run("ip route add default via 10.1.0.1 congctl cubic");
        centre.run("ip route add default via 192.0.2.1 congctl cubic");
        let site = Self { lab, device, router, centre };
        site.router.set("ipv4/ip_forward", "1");
        site
    }

    fn behind_nat(lab: &'a Lab) -> Self {
        let site = Self::routed(lab);
        lab.write("nat.nft", NAT);
        site.router.run("nft -f nat.nft");
        // Or else a forgotten flow would be picked up again from its next packet.
        site.router.set("netfilter/nf_conntrack_tcp_loose", "0");
        site.router.set("netfilter/nf_conntrack_acct", "1");
        site
    }

    /// Each host, and the name of the node at the other.
    fn directions(&self) -> [(&Namespace<'a>, &'static str); 2] {
        [(&self.centre, "DEVICE"), (&self.device, "CENTRE")]
    }

    /// Runs both nodes, until each has its link up.
    fn up(&self) -> [Process; 2] {
        let nodes = [(&self.centre, "CENTRE"), (&self.device, "DEVICE")].map(|(host, name)| {
            let up = format!("outernet up net.toml --node {name} --admin 127.0.0.1:7080");
            self.lab.start(&host.script(&up))
        });
        eventually("the link is up", || self.is_link_up());
        nodes
    }

    /// By the metrics of both nodes.
    fn is_link_up(&self) -> bool {
        self.directions().iter().all(|(host, _)| {
            let mut admin = host.connect(7080);
            admin.say("GET /metrics HTTP/1.1\r\nHost: 127.0.0.1:7080\r\nConnection: close\r\n\r\n");
            admin.hear(&["HTTP/1.1 200*"]);
            // Netcat ends only once both sides have.
            admin.half_close();
            let is_up = |line: &str| line.starts_with("outernet_link_up{") && line.ends_with(" 1");
            admin.rest().lines().any(is_up)
        })
    }

    fn flows(&self) -> Vec<Flow> {
        let flow = |line: &str| {
            let values = |key| line.split(' ').filter_map(move |word| word.strip_prefix(key));
            Flow {
                device_port: values("sport=").next().unwrap().parse().unwrap(),
                bytes: values("bytes=").map(|bytes| bytes.parse::<usize>().unwrap()).sum(),
            }
        };
        self.router.run("conntrack -L -p tcp --state ESTABLISHED").lines().map(flow).collect()
    }

    /// The device's ports of the flows that have carried at least `bytes`.
    fn flows_past(&self, bytes: usize) -> BTreeSet<u16> {
        let flows = self.flows().into_iter().filter(|flow| flow.bytes >= bytes);
        flows.map(|flow| flow.device_port).collect()
    }
}

#[track_caller]
fn session(host: &Namespace<'_>, destination: &str) -> Peer {
    let mut client = host.connect(7100);
    client.ask(format!("VIA:\nTO:{destination}\n"), &["100", "100 *"]);
    client
}

/// Runs the cases side by side, because they spend their time waiting.
fn each_at_once<T: Send>(cases: impl IntoIterator<Item = T>, run: impl Fn(T) + Sync) {
    thread::scope(|scope| cases.into_iter().for_each(|case| _ = scope.spawn(|| run(case))));
}

#[test]
#[ignore = "needs root, nftables, conntrack and netcat; run with --ignored"]
fn the_centre_reaches_a_device_behind_nat_also_after_that_forgets_its_flows() {
    each_at_once(["", "tls.dir = 'certs'\nnodes.CENTRE.single_port = true"], |more| {
        let lab = Lab::with(&format!(
            "{NETWORK}\n{OUTBOUND}\n{more}\nnodes.CENTRE.app.inbox = 'CENTRE'
             nodes.DEVICE.app.inbox = 'DEVICE'\nnodes.DEVICE.terminals = [9]
             nodes.DEVICE.ports.9.listen = '10.1.0.2:7109'"
        ));
        if !more.is_empty() {
            lab.run("outernet certs net.toml").exits(0);
        }
        let site = Site::behind_nat(&lab);
        let _nodes = site.up();
        let knock = |host: &Namespace<'_>| host.spawn("nc -z -w 1 10.1.0.2 7109").wait().status;
        assert_eq!([&site.router, &site.centre].map(knock), [Some(0), Some(1)]);

        let mut clients = site.directions().map(|(host, far)| session(host, far));
        clients.iter_mut().for_each(|client| client.ask("DATA\nbefore.\n", &["100"]));
        let forgotten = site.flows_past(0);
        assert!(forgotten.len() >= 3, "a control connection and two sessions: {forgotten:?}");
        site.router.run("conntrack -F");

        // No traffic prompts it.
        eventually("the device dials again", || !site.flows().is_empty() && site.is_link_up());
        clients.iter_mut().for_each(|client| client.ask("DATA\nold session.\n", &["100"]));
        for (host, far) in site.directions() {
            session(host, far).ask("DATA\nnew session.\n", &["100"]);
            assert_eq!(lab.inbox(far), ["before", "old session", "new session"]);
        }
        assert!(site.flows_past(0).is_disjoint(&forgotten));
    });
}

#[test]
#[ignore = "needs root, nftables, conntrack and netcat; run with --ignored"]
fn a_body_on_a_forgotten_flow_fails_within_the_link_timeout() {
    const LINK_TIMEOUT: Duration = Duration::from_secs(4);
    /// For a busy machine. TCP's keepalive and the other limits would take far longer.
    const SLACK: Duration = Duration::from_secs(6);
    const START: usize = 100_000;
    /// The rest of a body, and its reply. The longer one does not fit the send buffer.
    const ENDINGS: [(usize, &str); 2] = [(1, "401 *"), (1 << 20, "400 *")];

    let cases = ["", "tls.dir = 'certs'"].map(|tls| [(tls, false), (tls, true)]).concat();
    each_at_once(cases, |(tls, keeps_control)| {
        let limit = format!("limits.link_timeout = '{LINK_TIMEOUT:?}'");
        let lab = Lab::with(&format!("{NETWORK}\n{OUTBOUND}\n{DISCARD}\n{limit}\n{tls}"));
        if !tls.is_empty() {
            lab.run("outernet certs net.toml").exits(0);
        }
        let site = Site::behind_nat(&lab);
        for (host, _) in site.directions() {
            host.set("ipv4/tcp_wmem", "4096 16384 131072");
        }
        let nodes = site.up();
        let logged = nodes.each_ref().map(|node| node.log.so_far().len());
        let begin = |(host, far), ending| {
            let mut client = session(host, far);
            client.say(format!("DATA\n{}", "x".repeat(START)));
            (client, ending)
        };
        let bodies = site.directions().map(|way| ENDINGS.map(|ending| begin(way, ending)));
        eventually("four bodies are on their way", || site.flows_past(START / 2).len() == 4);

        let forgotten = site.flows_past(if keeps_control { START / 2 } else { 0 });
        let kept = &site.flows_past(0) - &forgotten;
        if keeps_control {
            for port in &forgotten {
                site.router.run(&format!("conntrack -D -p tcp --sport {port}"));
            }
        } else {
            site.router.run("conntrack -F");
        }
        let start = Instant::now();
        each_at_once(bodies.into_iter().flatten(), |(mut client, (rest, reply))| {
            client.stream().write_all(&vec![b'x'; rest]).unwrap();
            client.ask(".\n", &[reply]);
            let waited = start.elapsed();
            println!("{reply} after {waited:.1?}");
            assert!(waited < LINK_TIMEOUT + SLACK);
            eventually("the link works", || !site.flows().is_empty() && site.is_link_up());
            client.ask("DATA\nagain.\n", &["100"]);
        });

        let flows = site.flows_past(0);
        assert!(flows.is_disjoint(&forgotten));
        if keeps_control {
            assert!(!flows.is_disjoint(&kept));
            for (node, before) in nodes.iter().zip(logged) {
                let log = node.log.so_far();
                assert!(!log[before..].contains(IS_DOWN), "{log}");
            }
        }
    });
}

#[test]
#[ignore = "needs root, tc and netcat; run with --ignored"]
fn a_slow_link_that_is_full_of_data_is_never_down() {
    /// The first loss shows at the far end after about 20 seconds.
    const RUN: Duration = Duration::from_secs(25);
    const BYTES_IN_A_SECOND: usize = 50_000;
    /// Packets, as in a bloated modem: a heartbeat waits five seconds in it, or is lost.
    /// After a loss, nothing can be read for as long.
    const QUEUE: usize = 170;

    let cases = [ORDINARY, OUTBOUND].map(|kind| [(kind, 0, "lan"), (kind, 1, "wan")]).concat();
    each_at_once(cases, |(kind, direction, full_interface)| {
        let lab = Lab::with(&format!("{NETWORK}\n{kind}\n{DISCARD}"));
        let site = Site::routed(&lab);
        for (host, interface) in [(&site.device, "lan"), (&site.centre, "wan")] {
            // One segment to a packet, as on a wire.
            host.run(&format!("ip link set dev {interface} gso_max_segs 1"));
            let add = |qdisc| site.router.run(&format!("tc qdisc add dev {interface} {qdisc}"));
            add(format!("root handle 1: tbf rate {BYTES_IN_A_SECOND}bps burst 4000 limit 1"));
            add(format!("parent 1:1 pfifo limit {QUEUE}"));
        }
        let queue = |key: &str| -> usize {
            let json = site.router.run(&format!("tc -s -j qdisc show dev {full_interface}"));
            let (_, value) = json.split_once(&format!("\"{key}\":")).expect(&json);
            value.split([',', '}']).next().unwrap().parse().unwrap()
        };
        let nodes = site.up();
        let logged = nodes.each_ref().map(|node| node.log.so_far().len());
        let (host, far) = site.directions()[direction];
        let case = format!("to {far}, with {kind}");

        // One connection takes longer than the run to fill the queue.
        let senders = [(); 2]
            .map(|()| host.spawn(&format!("outernet send --via 127.0.0.1:7100 {far} < /dev/zero")));
        let (start, mut deepest, mut stayed_up) = (Instant::now(), 0, true);
        while start.elapsed() < RUN {
            stayed_up &= site.is_link_up();
            deepest = deepest.max(queue("backlog"));
            thread::sleep(Duration::from_millis(500));
        }

        for (node, before) in nodes.iter().zip(logged) {
            let log = node.log.so_far();
            assert!(!log[before..].contains(IS_DOWN), "{case}:\n{log}");
        }
        assert!(stayed_up, "{case}");
        senders.iter().for_each(|sender| assert_eq!(sender.log.so_far(), "", "{case}"));
        let carried = queue("bytes");
        println!("{case}: {carried} bytes carried, and up to {deepest} queued");
        assert!(deepest > 3 * BYTES_IN_A_SECOND, "{case}: no heartbeat was late enough");
        assert!(queue("drops") > 0, "{case}: the queue never overflowed");
        assert!(carried > 10 * BYTES_IN_A_SECOND, "{case}: the link was not full");
    });
}

#[test]
#[ignore = "needs root, nftables and netcat; run with --ignored"]
fn a_hundred_tunnels_pass_a_router_that_lets_twenty_new_connections_a_second_through() {
    let cases = [(5, "drop"), (20, "drop"), (5, "reject with tcp reset")];
    each_at_once(cases, |(burst, verdict)| {
        let lab = Lab::with(&format!(
            "{NETWORK}\n{OUTBOUND}\ntls.dir = 'certs'\nnodes.DEVICE.app.tcp = '127.0.0.1:7080'"
        ));
        lab.run("outernet certs net.toml").exits(0);
        let site = Site::routed(&lab);
        lab.write(
            "limit.nft",
            format!(
                "table ip router {{ chain through {{
                    type filter hook forward priority filter;
                    tcp flags == syn limit rate over 20/second burst {burst} packets {verdict}
                }}\n}}\n"
            ),
        );
        site.router.run("nft -f limit.nft");
        let _nodes = site.up();
        let mut tunnels: Vec<_> = (0..100).map(|_| site.centre.connect(7100)).collect();
        tunnels.iter_mut().for_each(|tunnel| tunnel.ask("WITH:stream\n", &["100"]));
        let start = Instant::now();
        tunnels.iter_mut().for_each(|tunnel| tunnel.say("TO:DEVICE\n"));
        let open = tunnels.iter_mut().map(Peer::line).filter(|reply| reply == "100").count();
        println!("burst {burst}, {verdict}: {open} tunnels in {:.1?}", start.elapsed());
        assert_eq!(open, 100);
    });
}
