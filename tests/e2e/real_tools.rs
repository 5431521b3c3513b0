//! Real ssh and curl, over TLS and through two relays, to a node that only dials out.

use std::{
    io::{BufRead, Read},
    net::TcpStream,
};

use crate::support::{Lab, Mock, Peer, Process, Sshd, eventually};

const SIZE: usize = 8_000_000;

/// A, the relays B and C, and D, whose `apps.svc` leads to `@50`. A forwards `@60` to it.
fn behind_nat() -> (Lab, Vec<Process>) {
    let lab = Lab::chain(
        4,
        "tls.dir = 'certs'\nnodes.D.outbound = true\nnodes.D.transit = false\n\
         nodes.D.apps.svc = { tcp = '@50', from = ['A'] }\n\
         nodes.A.forwards = [{ listen = '@60', to = 'D/svc' }]",
    );
    lab.run("outernet certs net.toml").exits(0);
    let nodes = ["A", "B", "C", "D"].map(|name| lab.up_node(name));
    eventually("D can be reached", || lab.run("outernet trace D").status == Some(0));
    assert!(TcpStream::connect(lab.address(31)).is_err(), "D listens for its link");
    (lab, nodes.into())
}

fn random_file(lab: &Lab, name: &str) -> Vec<u8> {
    let mut bytes = vec![0; SIZE];
    fastrand::fill(&mut bytes);
    lab.write(name, &bytes);
    bytes
}

const SSH: &str = "ssh -F ssh/config -o 'ProxyCommand outernet connect %n/svc' D";

#[test]
#[ignore = "needs OpenSSH's client and server; run with --ignored"]
fn ssh_logs_in_with_connect_as_its_proxy_command() {
    let (lab, mut nodes) = behind_nat();
    let sshd = Sshd::start(&lab, "D", 50).expect("openssh-server is installed");

    let login = lab.run(&format!("{SSH} 'echo out; echo err >&2; exit 7'"));
    // `connect` shares ssh's standard error, and must add nothing to it at a normal end.
    assert_eq!(login.log, "err\n");
    assert_eq!(login.exits(7), "out\n");

    random_file(&lab, "big");
    let echoed = lab.run(&format!("{SSH} 'tee ~/there' < big > back"));
    assert_eq!(echoed.log, "");
    echoed.exits(0);
    lab.run("cmp big there && cmp big back").exits(0);

    let endless = "'while echo in; do sleep 0.1; done'";
    let session = Process::spawn(lab.shell(&format!("exec {SSH} {endless}")));
    session.out.wait_for("in\n");
    // The open session is a process of its own, which outlives the listener.
    drop(sshd);
    lab.run(SSH).fails(255, &["at D: cannot reach", "connection refused"]);
    drop(nodes.remove(2));
    let cut = session.wait();
    assert!(cut.log.contains("the stream was cut"), "{}", cut.log);
    cut.exits(255);
}

/// Reads the head of a request, which must start with `line`.
#[track_caller]
fn hear_request(client: &mut Peer, line: &str) {
    let lines = (&mut client.0).lines().map(Result::unwrap);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    assert_eq!(head[0], line);
}

/// Starts curl, and gives the connection that it makes to `server`.
fn curl(lab: &Lab, server: &Mock, arguments: &str) -> (Process, Peer) {
    let command = format!("exec curl -q -sS --fail --noproxy '*' {arguments}");
    (Process::spawn(lab.shell(&command)), server.accept())
}

#[test]
#[ignore = "needs curl; run with --ignored"]
fn curl_fetches_through_a_forward() {
    let (lab, mut nodes) = behind_nat();
    let (server, big) = (lab.mock(50), random_file(&lab, "big"));

    // Two requests on one connection: an upload, and then a download.
    let both = "-H Expect: -T big http://@60/up -o one http://@60/down -o two";
    let (fetch, mut client) = curl(&lab, &server, both);
    hear_request(&mut client, "PUT /up HTTP/1.1");
    let mut uploaded = vec![0; SIZE];
    client.0.read_exact(&mut uploaded).unwrap();
    assert!(uploaded == big);
    client.say("HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nstored");
    hear_request(&mut client, "GET /down HTTP/1.1");
    client.say(format!("HTTP/1.1 200 OK\r\nContent-Length: {SIZE}\r\n\r\n"));
    client.say(&big);
    fetch.wait().exits(0);
    assert_eq!([lab.read("one"), client.rest()], ["stored", ""]);
    lab.run("cmp big two").exits(0);

    // With no length, only the way that the connection ends tells a whole body from a part.
    let unsized_body = || {
        let (fetch, mut client) = curl(&lab, &server, "--no-buffer http://@60/");
        hear_request(&mut client, "GET / HTTP/1.1");
        client.say("HTTP/1.0 200 OK\r\n\r\nsome text");
        fetch.out.wait_for("some text");
        (fetch, client)
    };
    let (fetch, client) = unsized_body();
    drop(client);
    assert_eq!(fetch.wait().exits(0), "some text");

    const FAILED_TO_RECEIVE: i32 = 56;
    let (fetch, _client) = unsized_body();
    drop(nodes.remove(2));
    fetch.wait().exits(FAILED_TO_RECEIVE);
}
