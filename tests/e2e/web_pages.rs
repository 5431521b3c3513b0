//! What a web page can make a browser send to a node's ports.

use std::io::Write;

use crate::support::{Lab, Peer, Process};

/// A has port 0, a link at `@2`, a plain link at `@3` and a terminal at `@4`. B's link is `@11`.
fn with_every_port(more: &str) -> Lab {
    let lab = Lab::with(&format!(
        "links = [['A:2', 'B:1']]\n{more}\n\
         nodes.A = {{ address = '@0', app.inbox = 'in', terminals = [4], \
         ports.3 = {{ peer = '@50', plain = true }} }}\n\
         nodes.B = {{ address = '@10', single_port = true, app.inbox = 'in' }}"
    ));
    if more.contains("tls") {
        lab.run("outernet certs net.toml").exits(0);
    }
    lab
}

fn post(path_length: usize) -> String {
    let path = "a".repeat(path_length);
    format!("POST /{path} HTTP/1.1\r\nHost: localhost\r\n\r\nTO:A\nDATA\nfrom a page.\n")
}

#[track_caller]
fn gets_one_300(mut browser: Peer, request: impl AsRef<[u8]>) {
    // The node need not read it all.
    _ = browser.stream().write_all(request.as_ref());
    browser.hear(&["300"]);
    assert_eq!(browser.rest(), "");
}

fn logged(nodes: &Process, count: usize, protocol: &str) {
    nodes.log.wait_for_nth(count, &format!("it started as {protocol}"));
}

#[test]
fn an_http_request_of_any_length_is_closed_after_one_300_on_every_port() {
    for more in ["", "tls.dir = 'certs'", "limits.line = 16"] {
        for path_length in [0, 100_000] {
            let lab = with_every_port(more);
            let nodes = lab.up();
            for port in [0, 2, 3, 4, 11] {
                gets_one_300(lab.connect(port), post(path_length));
            }
            logged(&nodes, 5, "an HTTP request");
            assert_eq!(lab.inbox("in"), [""; 0]);
        }
    }
}

#[test]
fn a_tls_handshake_is_closed_after_one_300_though_it_has_no_line_end() {
    for hello in [&b"\x16\x03\x01\x02\x00\x01\x00"[..], b"\x16\x03\x01\x02\nTO:A\nDATA\nticket.\n"]
    {
        let lab = with_every_port("");
        let nodes = lab.up();
        for port in [0, 2, 3, 4, 11] {
            gets_one_300(lab.connect(port), hello);
        }
        logged(&nodes, 5, "TLS");
        assert_eq!(lab.inbox("in"), [""; 0]);
    }
}

#[test]
fn only_the_start_of_a_connection_is_judged() {
    let lab = with_every_port("");
    let _nodes = lab.up();
    lab.connect(0).ask("TO:A\nGET / HTTP/1.1\nDATA\nGET / HTTP/1.1\n.\n", &["101", "300", "101"]);
    assert_eq!(lab.inbox("in"), ["GET / HTTP/1.1\n"]);
}

#[test]
fn a_forward_carries_http_and_tls() {
    let lab = Lab::chain(
        2,
        "nodes.B.apps.web.tcp = '@50'\nnodes.A.forwards = [{ listen = '@60', to = 'B/web' }]",
    );
    let (target, _nodes) = (lab.mock(50), lab.up());
    for request in [&post(0), "\x16\x03\x01\x02\x00"] {
        let mut browser = lab.connect(60);
        browser.say(request);
        browser.half_close();
        assert_eq!(target.accept().rest(), request);
    }
}

#[test]
fn replay_answers_a_request_line_as_any_other_that_is_no_command() {
    let lab = Lab::new();
    let transcript = |line: &str, flags: &str| {
        lab.write("in", format!("2\nRED 0\nBLUE 2\n#1\n{line}\nTO:BLUE\nQUIT\n#-1\n0\n"));
        lab.run(&format!("outernet replay in {flags}")).exits(0)
    };
    let due = transcript("HELLO", "");
    assert!(due.contains("300") && due.contains("200"), "{due}");
    for flags in ["", "--offline"] {
        assert_eq!(transcript("POST / HTTP/1.1", flags), due);
    }
}
