//! Links through an HTTP or SOCKS5 proxy.

use std::io::Read;

use crate::support::{Fleet, Lab, Namespace, Peer, Process, eventually};

const NETWORK: &str = "links = [['A:1', 'B:1']]
    nodes.A = { address = '@0', outbound = true }
    nodes.B.address = 'relay.invalid:7000'";

/// Node A, which logs all that it can, with a proxy at `@50`.
fn behind_proxy(lab: &Lab, scheme: &str) -> Process {
    let mut command = lab.shell("RUST_LOG=trace exec outernet up net.toml --node A");
    command.env("OUTERNET_PROXY", format!("{scheme}://user:SECRET%21@{}", lab.address(50)));
    Process::spawn(command)
}

fn take(peer: &mut Peer, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    peer.0.read_exact(&mut bytes).unwrap();
    bytes
}

#[test]
fn an_http_proxy_gets_the_name_and_the_password_and_its_refusal_is_shown_as_its_own() {
    let lab = Lab::with(NETWORK);
    let (proxy, node) = (lab.mock(50), behind_proxy(&lab, "http"));
    let asked = || {
        let mut dial = proxy.accept();
        let login = "Proxy-Authorization: Basic dXNlcjpTRUNSRVQh*";
        dial.hear(&["CONNECT relay.invalid:7001 HTTP/1.1*", "Host: *", login, "*"]);
        dial
    };
    asked().say("HTTP/1.1 407 Who are you\r\n\r\n");
    node.log.wait_for("refused by the proxy: it answered 407 Who are you");
    asked().ask("HTTP/1.0 200 OK\r\nVia: test\r\n\r\n", &["LINK:A:1 *"]);
    let log = node.stop().log;
    assert!(!log.contains("SECRET") && !log.contains("dXNlcj"), "{log}");
}

#[test]
fn a_socks_proxy_gets_the_name_and_the_password() {
    let lab = Lab::with(NETWORK);
    let (proxy, node) = (lab.mock(50), behind_proxy(&lab, "socks5"));
    let logs_in = |status: u8| {
        let mut dial = proxy.accept();
        let methods = take(&mut dial, 2)[1];
        assert!(take(&mut dial, methods.into()).contains(&2));
        dial.say([5, 2]);
        assert_eq!(take(&mut dial, 14), b"\x01\x04user\x07SECRET!");
        dial.say([1, status]);
        dial
    };
    let _refused = logs_in(1);
    node.log.wait_for("refused by the proxy: it wants another user or password");
    let mut dial = logs_in(0);
    assert_eq!(take(&mut dial, 20), b"\x05\x01\x00\x03\x0drelay.invalid\x1b\x59");
    dial.ask([5, 0, 0, 1, 0, 0, 0, 0, 0, 0], &["LINK:A:1 *"]);
    let log = node.stop().log;
    assert!(!log.contains("SECRET") && !log.contains("83, 69, 67"), "{log}");
}

#[test]
fn a_bad_proxy_is_named_without_its_password() {
    let lab = Lab::with(NETWORK);
    for url in ["ftp://user:SECRET@localhost", "http://localhost:%50/SECRET@localhost"] {
        let refused = lab.run(&format!("outernet up net.toml --node A --proxy {url}"));
        assert!(!refused.log.contains("SECRET"));
        refused.fails(2, &["--proxy names no proxy"]);
    }
    lab.run("outernet init --home HQ --public @1").exits(0);
    let node = lab.start("HTTPS_PROXY=https://user:SECRET@localhost exec outernet up --home HQ");
    let log = node.stop().log;
    assert!(log.contains("links are dialled directly") && !log.contains("SECRET"), "{log}");
}

#[test]
#[ignore = "needs root, nftables, Python and tinyproxy; run with --ignored"]
fn a_device_with_no_other_way_out_joins_and_carries_a_tunnel_through_tinyproxy() {
    let lab = Lab::new();
    let (fleet, cell) = (Fleet::behind_nat(&lab), Namespace::new(&lab));
    let gate = fleet.host("gate").unwrap();
    gate.wire(&cell, "cell", ["10.9.0.1", "10.9.0.2"]);
    lab.write("proxy.conf", "Listen 10.9.0.1\nPort 3128\nConnectPort 443\nBasicAuth user SECRET\n");
    let _proxy = gate.spawn("tinyproxy -d -c proxy.conf");
    let _core = fleet.with_relays("apps.echo.tcp = '127.0.0.1:7'");
    let _echo = cell.spawn(
        "python3 -c 'import socket\nserver = socket.create_server((\"\", 7))\n\
         while True:\n with server.accept()[0] as peer: peer.sendall(peer.makefile(\"rb\").read())'",
    );
    let in_cell =
        |command: &str| cell.spawn(&format!("env OUTERNET_VIA= OUTERNET_HOME=edge {command}"));
    let join = format!("outernet join {}", fleet.token("edge"));
    // The quotes keep the lab from reading `@10` as one of its ports.
    let url = "http://user:SECRET@''10.9.0.1:3128";
    let wrong = url.replace("SECRET", "WRONG");
    in_cell(&format!("HTTPS_PROXY={url} NO_PROXY=198.18.0.0/16 {join}"))
        .log
        .wait_for("unreachable");
    in_cell(&format!("HTTPS_PROXY={wrong} {join}"))
        .log
        .wait_for("refused by the proxy: it answered 40");

    lab.run("head -c 3000000 /dev/urandom > sent").exits(0);
    // The second time, the home has remembered it.
    for command in [format!("{join} --proxy {url}"), "outernet up".into()] {
        let device = in_cell(&command);
        let tunnel = "sh -c 'outernet connect edge/echo < sent | cmp - sent'";
        fleet.wait_until_it_answers("edge/true");
        eventually("the tunnel works", || fleet.run("HQ", tunnel).status == Some(0));
        assert!(!device.stop().log.contains("SECRET"));
    }
    assert_eq!(
        lab.run("grep -rl SECRET edge HQ R1; stat -c %a edge/proxy").out,
        "edge/proxy\n600\n"
    );
    in_cell("outernet up --proxy none").log.wait_for("unreachable");
    assert!(!lab.path("edge/proxy").exists());
}
