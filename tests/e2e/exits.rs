//! Exits, and the ports and SOCKS servers of `connect`.

use std::{
    fs,
    io::{ErrorKind, Read},
    net::IpAddr,
};

use crate::{
    manual::blocks,
    support::{Fleet, Lab, Namespace, Peer, Process, in_repository},
};

/// Asks the SOCKS server at `@60` to do `command` with the `host`, in its wire form, and a port of
/// the lab. Gives the reply's code.
fn ask_socks(lab: &Lab, command: u8, host: &[u8], offset: u16) -> (u8, Peer) {
    let (mut client, mut replies) = (lab.connect(60), [0; 12]);
    client.say([5, 1, 0]);
    client.0.read_exact(&mut replies[..2]).unwrap();
    client.say([&[5, command, 0], host, &lab.address(offset).port().to_be_bytes()].concat());
    client.0.read_exact(&mut replies[2..]).unwrap();
    (replies[3], client)
}

fn socks(lab: &Lab, host: &str, offset: u16) -> (u8, Peer) {
    let host = match host.parse() {
        Ok(IpAddr::V4(address)) => [&[1][..], &address.octets()].concat(),
        Ok(IpAddr::V6(address)) => [&[4][..], &address.octets()].concat(),
        Err(_) => [&[3, host.len() as u8], host.as_bytes()].concat(),
    };
    ask_socks(lab, 1, &host, offset)
}

/// Bytes pass both ways, and each direction ends by itself.
fn assert_joined(mut near: Peer, mut far: Peer) {
    far.say("first\n");
    near.hear(&["first"]);
    near.say("request");
    near.half_close();
    assert_eq!(far.rest(), "request");
    far.say("answer");
    drop(far);
    assert_eq!(near.rest(), "answer");
}

#[test]
fn an_exit_joins_standard_input_a_port_and_socks_to_what_the_caller_names() {
    let apps = "nodes.C.apps.lan = { reach = ['127.0.0.0/8'], from = ['A'] }\nnodes.C.apps.one.tcp = '@50'";
    let lab = Lab::chain(3, apps);
    let (_nodes, target) = (lab.up(), lab.mock(50));
    let once = Process::spawn(lab.shell("echo request | outernet connect C/lan @50"));
    let mut far = target.accept();
    assert_eq!(far.rest(), "request\n");
    far.say("answer");
    drop(far);
    assert_eq!(once.wait().exits(0), "answer");

    for arguments in ["C/lan @50", "C/one"] {
        let _port = lab.start(&format!("exec outernet connect --listen %60 {arguments}"));
        for _ in 0..5 {
            assert_joined(lab.connect(60), target.accept());
        }
        lab.run("outernet connect --listen %60 C/one").fails(1, &["cannot listen on"]);
    }
    let _server = lab.start("exec outernet connect --socks %60 C/lan");
    for host in ["127.0.0.1", "localhost", "::ffff:127.0.0.1"] {
        let (code, near) = socks(&lab, host, 50);
        assert_eq!(code, 0, "{host}");
        assert_joined(near, target.accept());
    }
}

#[test]
fn each_refusal_has_its_socks_code_and_its_reason() {
    let apps =
        "nodes.B.apps.lan = { reach = ['127.0.0.1'], ports = [%10, %11, %50, %80], from = ['A'] }
        nodes.B.apps.wide = { reach = ['0.0.0.0/0', '::/0'], from = ['A'] }
        nodes.B.apps.shut = { reach = ['127.0.0.1'], from = ['B'] }";
    let lab = Lab::chain(2, apps);
    let _nodes = lab.start("exec outernet up net.toml --admin @80");
    let server = lab.start("exec outernet connect --socks %60 B/lan");
    for (host, offset, code, reason) in [
        ("127.0.0.1", 50, 5, "cannot reach"),
        ("127.0.0.1", 51, 2, "outside its `reach` or `ports`"),
        ("127.0.0.2", 50, 2, "127.0.0.2"),
        ("127.0.0.1", 10, 2, "a port of the node itself"),
        ("localhost", 11, 2, "localhost"),
        ("::ffff:127.0.0.1", 80, 2, "%80 is a port"),
    ] {
        assert_eq!(socks(&lab, host, offset).0, code, "{host} {offset}");
        server.log.wait_for(&lab.fill(reason));
    }
    assert_eq!(ask_socks(&lab, 2, &[1, 127, 0, 0, 1], 50).0, 7);
    assert_eq!(socks(&lab, "two\nlines", 50).0, 4);
    drop(server);

    let _target = lab.mock(50);
    for (exit, code) in [("B/wide", 2), ("B/shut", 2), ("B/none", 3)] {
        let _server = lab.start(&format!("exec outernet connect --socks %60 {exit}"));
        for host in ["127.0.0.1", "0.0.0.0", "::1", "::ffff:127.0.0.1", "localhost"] {
            assert_eq!(socks(&lab, host, 50).0, code, "{exit} {host}");
        }
    }
    lab.run("outernet connect B/wide @50").fails(255, &["refused by B/wide", "outside"]);
}

#[test]
fn an_address_picks_the_narrowest_exit_that_its_node_may_use() {
    let apps =
        "nodes.B.apps.lan = { reach = ['127.0.0.0/8', '127.0.0.3'], ports = [1], from = ['A'] }
        nodes.B.apps.other = { reach = ['127.0.0.1'], from = ['C'] }
        nodes.C.apps.lan = { reach = ['127.0.0.1/255.0.0.255', '127.0.0.3'], from = ['A'] }";
    let lab = Lab::chain(3, apps);
    let (_nodes, target) = (lab.up(), lab.mock(50));
    let server = lab.start("exec outernet connect --socks %60");
    assert_joined(socks(&lab, "127.0.0.1", 50).1, target.accept());
    for (host, code, reason) in [
        ("127.0.0.2", 2, "refused by B/lan"),
        ("127.0.0.3", 3, "both B/lan and C/lan reach 127.0.0.3"),
        ("::1", 3, "no exit that this node may use"),
        ("localhost", 2, "for a name, give DEST"),
    ] {
        assert_eq!(socks(&lab, host, 50).0, code, "{host}");
        server.log.wait_for(reason);
    }
}

#[test]
fn a_reload_that_narrows_an_exit_resets_what_it_no_longer_reaches() {
    let lab = Lab::chain(2, "nodes.B.apps.lan = { reach = ['127.0.0.1'], from = ['A'] }");
    let (nodes, targets) = (lab.up(), [50, 51].map(|offset| lab.mock(offset)));
    let _server = lab.start("exec outernet connect --socks %60 B/lan");
    let [(_, kept), (_, mut cut)] = [50, 51].map(|offset| socks(&lab, "127.0.0.1", offset));
    let [far, _far] = targets.each_ref().map(|target| target.accept());
    lab.set_network(&lab.read("net.toml").replace("from =", "ports = [%50], from ="));
    nodes.reload(1);
    assert_eq!(cut.0.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_joined(kept, far);
    // The streams that were opened ahead of need follow the new file too.
    assert_eq!(socks(&lab, "127.0.0.1", 51).0, 2);
}

#[test]
fn socks_answers_when_a_sealed_exit_has_died_while_streams_to_it_are_ready() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let _core = fleet.with_relays("apps.lan.reach = ['127.0.0.1']");
    let (device, target) = (fleet.add("edge"), lab.mock(50));
    let server = fleet.spawn("HQ", "outernet connect --socks %60 edge/lan");
    server.log.wait_for("listening: ");
    for _ in 0..5 {
        assert_joined(socks(&lab, "127.0.0.1", 50).1, target.accept());
    }
    drop(device);
    assert_eq!(socks(&lab, "127.0.0.1", 50).0, 3);
}

#[test]
fn a_mistake_in_an_exit_is_named() {
    for (app, cause) in [
        ("reach = ['10.0.0.0/8']", "needs `from`"),
        ("reach = [], from = ['A']", "could dial nothing"),
        ("reach = ['fd00::1/64'], from = ['A']", "did you mean fd00::/64"),
        ("reach = ['10.0.0.1:80'], from = ['A']", "ports go in `ports`"),
        ("tcp = '@50', ports = [80]", "only an exit"),
    ] {
        let lab = Lab::chain(2, &format!("nodes.B.apps.lan = {{ {app} }}"));
        lab.run("outernet check net.toml").fails(2, &["net.toml", cause]);
    }
}

/// A web server whose page is the address that was dialled, and a name server in which `flip.test`
/// is allowed at every other question.
const SERVERS: &str = r#"
import http.server, socket, threading

class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"page of {self.connection.getsockname()[0]}\n".encode())

web = http.server.ThreadingHTTPServer(("", 80), Page)
threading.Thread(target=web.serve_forever, daemon=True).start()
names, flips = socket.socket(type=socket.SOCK_DGRAM), 0
names.bind(("", 53))
print("ready", flush=True)
while True:
    question, asker = names.recvfrom(512)
    found = []
    if question.endswith(b"\0\1\0\1"):
        flips += b"flip" in question
        known = {b"printer": [50], b"both": [99, 50], b"flip": [[99, 50][flips % 2]]}
        found = known.get(question[13:13 + question[12]], [])
    records = b"".join(bytes([192, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 10, 7, 0, last]) for last in found)
    names.sendto(question[:2] + bytes([129, 128, 0, 1, 0, len(found), 0, 0, 0, 0]) + question[12:] + records, asker)
"#;

#[test]
#[ignore = "needs root, nftables, curl, Python and Chromium; run with --ignored"]
fn curl_and_chromium_reach_a_lan_by_the_manual_and_nothing_gets_past_reach() {
    let lab = Lab::new();
    let (fleet, lan) = (Fleet::behind_nat(&lab), Namespace::new(&lab));
    let [office, device] = ["HQ", "edge-01"].map(|machine| fleet.host(machine).unwrap());
    device.wire(&lan, "inside", ["10.7.0.1", "10.7.0.50"]);
    lan.run("ip address add 10.7.0.99/24 dev inside");
    lab.write("servers.py", SERVERS);
    let servers = [&lan, device].map(|host| host.spawn("python3 servers.py"));
    servers.iter().for_each(|server| _ = server.out.wait_for("ready"));

    let page = fs::read_to_string(in_repository("docs/exits.md")).unwrap();
    let page = page.replace("192.168.1.0/24", "10.7.0.48/28").replace("192.168.1.", "10.7.0.");
    let [(_, table), (_, commands)] = blocks(&page).collect::<Vec<_>>()[..] else { panic!() };
    let wide = "apps.wide.reach = ['0.0.0.0/0', '::/0']";
    let _core = fleet.with_relays(&format!("{}{wide}", table.split_once('\n').unwrap().1));
    lab.write("resolv.conf", "nameserver 10.7.0.50\n");
    let join = format!("outernet join {}", fleet.token("edge-01"));
    let _device = fleet.spawn(
        "edge-01",
        &format!(
            "unshare --mount sh -c 'mount --bind resolv.conf /etc/resolv.conf && exec {join}'"
        ),
    );
    fleet.wait_until_it_answers("edge-01/true");

    lab.write("request", "GET /\r\n\r\n");
    let (once, listeners) = commands.split_once('\n').unwrap();
    let asked = fleet.run("HQ", &once.replace(" #", " < request #"));
    assert_eq!(asked.exits(0), "page of 10.7.0.50\n");
    let listeners = listeners.lines().chain(["outernet connect --socks 1082 edge-01/wide"]);
    let listeners: Vec<_> = listeners.map(|command| fleet.spawn("HQ", command)).collect();
    listeners.iter().for_each(|listener| _ = listener.log.wait_for("listening: "));
    let curl = |arguments: &str| office.spawn(&format!("curl -sS {arguments}")).wait();
    assert_ne!(curl("-m 1 10.7.0.50").status, Some(0), "only the device reaches it");
    for arguments in [
        "127.0.0.1:8080",
        "-x socks5h://127.0.0.1:1080 printer.test",
        "-x socks5h://127.0.0.1:1080 both.test",
        "-x socks5://127.0.0.1:1081 10.7.0.50",
    ] {
        assert_eq!(curl(arguments).exits(0), "page of 10.7.0.50\n", "{arguments}");
    }
    let shown = office.run(
        "chromium --headless --no-sandbox --user-data-dir=profile \
         --proxy-server=socks5://127.0.0.1:1080 --dump-dom http://printer.test/",
    );
    assert!(shown.contains("page of 10.7.0.50"), "{shown}");

    let flips = [(); 4].map(|()| curl("-x socks5h://127.0.0.1:1080 flip.test").out);
    assert_eq!(flips, ["page of 10.7.0.50\n", "", "page of 10.7.0.50\n", ""]);
    // curl would tidy these, so they are given to `connect`.
    let outside = "10.7.0.99 168231011 0xa070063 012.7.0.99 10.7.99 10.7.0.99. [::ffff:10.7.0.99] \
        [::ffff:a07:63] [64:ff9b::a07:63] 10.7.0.1";
    let own = "127.0.0.1 127.1 2130706433 0x7f.1 0177.0.0.1 0 0.0.0.0 localhost LOCALHOST. [::] \
        [::1] [::ffff:127.0.0.1] [::ffff:0.0.0.0] [::127.0.0.1]";
    for (exit, hosts) in [("lan", outside), ("lan", own), ("wide", own)] {
        for host in hosts.split_whitespace() {
            let refused = fleet.at_hq(&format!("connect edge-01/{exit} '{host}:80' < request"));
            assert!(refused.status != Some(0) && refused.out.is_empty(), "{host}: {refused:?}");
        }
    }
    assert_eq!(curl("-x socks5://127.0.0.1:1082 10.7.0.99").exits(0), "page of 10.7.0.99\n");
    assert!(!servers[1].log.so_far().contains("GET"));
}
