//! Allow lists and mutual TLS.

use std::{
    fs,
    io::{Read, Write},
    os::unix::fs::PermissionsExt,
    sync::Arc,
};

use rcgen::{CertificateParams, Issuer, KeyPair, date_time_ymd};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, pem::PemObject},
};

use crate::{
    kill::{INBOXES, survives_kills},
    signals::in_mid_body,
    support::{Lab, Peer, chain, in_repository},
    terminals::hub,
};

pub(crate) const TLS: &str = "tls.dir = \"certs\"\nnodes.B.app.inbox = \"in\"";

pub(crate) fn certified(length: u8, more: &str) -> Lab {
    let lab = Lab::chain(length, more);
    lab.run("outernet certs net.toml").exits(0);
    lab
}

/// It is closed without a reply to what it says.
#[track_caller]
fn is_turned_away(mut stranger: Peer) {
    _ = stranger.stream().write_all(b"TO:B\nDATA\nlet me in.\n");
    let mut heard = Vec::new();
    _ = stranger.0.read_to_end(&mut heard);
    assert!(!heard.contains(&b'\n') || !heard[0].is_ascii_digit(), "{heard:?}");
}

#[test]
fn allow_covers_every_port_but_port_0_on_loopback() {
    let more = |allow| {
        format!(
            "nodes.B = {{ address = \"@10\", allow = {allow}, terminals = [3], ports.3.listen = \"[::]:%13\" }}"
        )
    };
    let network =
        |allow| format!("links = [[\"A:2\", \"B:1\"]]\nnodes.A.address = \"@0\"\n{}", more(allow));
    let lab = Lab::with(&network(r#"["127.0.0.0/8"]"#));
    let nodes = lab.up();
    let over_ipv6 = || Peer::connect(lab.fill("[::1]:%13").parse().unwrap());
    let mut admitted = lab.session(13, "B");
    lab.session(0, "B");
    is_turned_away(over_ipv6());

    lab.set_network(&network(r#"["10.0.0.0/8", "::1"]"#));
    nodes.reload(1);
    assert_eq!(admitted.rest(), "");
    over_ipv6().ask("TO:B\n", &["101"]);
    lab.session(10, "B");
    lab.connect(0).ask("TO:B\n", &["400"]);
    (0..200).for_each(|_| is_turned_away(lab.connect(11)));
    let refusals = nodes.stop().log.matches("it is not in the allow list").count();
    assert!((1..50).contains(&refusals), "{refusals} lines");
}

#[test]
fn an_open_port_beyond_loopback_gets_a_warning() {
    let warning = "B port 1 listens on 0.0.0.0";
    for (guard, warned) in
        [("", true), ("nodes.B.allow = [\"127.0.0.1\"]", false), ("tls.dir = \"certs\"", false)]
    {
        let lab = Lab::chain(2, &format!("nodes.B.bind = \"0.0.0.0\"\n{guard}"));
        lab.run("outernet certs net.toml");
        assert_eq!(lab.run("outernet check net.toml").exits(0).contains(warning), warned);
        assert_eq!(lab.up().stop().log.contains(warning), warned);
    }
}

#[test]
fn certs_adds_only_what_is_missing_and_a_node_needs_only_its_own_key() {
    let lab = Lab::chain(2, TLS);
    lab.run("outernet up net.toml").fails(2, &["outernet-ca.crt", "`outernet certs` makes"]);
    assert_eq!(lab.run("outernet certs net.toml").exits(0).lines().count(), 6);
    for key in ["A", "B", "outernet-ca"] {
        assert_eq!(
            fs::metadata(lab.path(&format!("certs/{key}.key"))).unwrap().permissions().mode()
                & 0o777,
            0o600
        );
    }
    lab.set_network(&chain(3, TLS));
    lab.run("cksum certs/* > before; outernet certs net.toml && cksum certs/[ABo]* | cmp - before")
        .exits(0);

    lab.run(
        "mkdir -p c/certs; cp net.toml c; cp certs/outernet-ca.crt c/certs; mv certs/C.* c/certs",
    )
    .exits(0);
    let _nodes = [
        lab.start("exec outernet up net.toml --node A --node B"),
        lab.start("exec outernet up c/net.toml --node C"),
    ];
    lab.session(0, "C").ask("DATA\nover two TLS links.\n", &["100"]);
    lab.run("outernet certs c/net.toml").fails(2, &["outernet-ca.key", "missing"]);
    lab.run("cp certs/A.key certs/B.key; outernet certs net.toml")
        .log
        .find("does not fit B.crt")
        .unwrap();
}

/// Gives `node` a certificate with one flaw.
pub(crate) fn spoil(lab: &Lab, node: &str, flaw: &str) {
    let replace_with = |source: &str| {
        lab.run(&format!("cp {source}.crt certs/{node}.crt; cp {source}.key certs/{node}.key"))
            .exits(0)
    };
    match flaw {
        "another node" => _ = replace_with("certs/C"),
        "another authority" => {
            lab.run("mkdir -p other; cp net.toml other; outernet certs other/net.toml").exits(0);
            replace_with(&format!("other/certs/{node}"));
        }
        _ => {
            let key =
                |owner: &str| KeyPair::from_pem(&lab.read(&format!("certs/{owner}.key"))).unwrap();
            let issuer =
                Issuer::from_ca_cert_pem(&lab.read("certs/outernet-ca.crt"), key("outernet-ca"))
                    .unwrap();
            let mut params = CertificateParams::new([format!("{node}.outernet")]).unwrap();
            params.not_after = date_time_ymd(2020, 1, 1);
            lab.write(
                &format!("certs/{node}.crt"),
                params.signed_by(&key(node), &issuer).unwrap().pem(),
            );
        }
    }
}

#[test]
fn a_flawed_certificate_at_either_end_is_refused_until_it_is_renewed() {
    for flaw in ["another node", "another authority", "expired"] {
        for flawed in [0, 1] {
            let (lab, name) = (certified(3, TLS), ["A", "B"][flawed]);
            spoil(&lab, name, flaw);
            let nodes = ["A", "B"].map(|node| lab.up_node(node));
            nodes[flawed].log.wait_for("neighbours will refuse this node");
            lab.connect(0).ask("VIA:\nTO:B\nDATA\nsecret.\n", &["100", "400 A:2 -- *", "302 A"]);
            nodes[1 - flawed].log.wait_for(flaw);

            lab.run(&format!("rm certs/{name}.*; outernet certs net.toml")).exits(0);
            nodes[flawed].reload(1);
            lab.session(0, "B").ask("DATA\nrenewed.\n", &["100"]);
            assert_eq!(lab.inbox("in"), ["renewed"]);
        }
    }
}

#[test]
fn plain_text_and_a_missing_certificate_are_refused() {
    let lab = certified(2, TLS);
    let node = lab.up_node("B");
    is_turned_away(lab.connect(11));
    node.log.wait_for("it spoke plain text");

    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(lab.path("certs/outernet-ca.crt")).unwrap()).unwrap();
    let config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let anonymous =
        ClientConnection::new(Arc::new(config), "B.outernet".try_into().unwrap()).unwrap();
    let mut stream = StreamOwned::new(anonymous, lab.connect(11).0.into_inner());
    assert!(
        stream.write_all(b"TO:B\nDATA\nhi.\n").and_then(|()| stream.read_exact(&mut [0])).is_err()
    );
    node.log.wait_for("it showed no certificate");

    lab.write("plain.toml", lab.fill(&chain(2, "")));
    let _without_tls = lab.start("exec outernet up plain.toml --node A");
    lab.connect(0).ask("TO:B\nDATA\nhi.\n", &["400", "302"]);
    assert_eq!(lab.list("in"), [""; 0]);
}

#[test]
fn a_stalled_handshake_holds_a_seat_until_it_times_out() {
    let lab =
        certified(2, &format!("{TLS}\nlimits = {{ connections = 1, connect_timeout = \"2s\" }}"));
    let node = lab.up_node("B");
    let (mut stalled, mut next) = (lab.connect(11), lab.connect(11));
    assert_eq!((next.rest(), stalled.rest()), ("403\n".into(), String::new()));
    node.log.wait_for("no TLS handshake within 2.0s");
}

#[test]
fn turning_tls_on_by_a_reload_leaves_no_plain_link_open() {
    let lab = certified(2, TLS);
    lab.set_network(&chain(2, ""));
    let nodes = lab.up();
    let (mut direct, mut relayed) = (lab.session(11, "B"), lab.session(0, "B"));
    lab.set_network(&chain(2, TLS));
    nodes.reload(1);
    assert_eq!(direct.rest(), "");
    relayed.ask("DATA\nnow secured.\n", &["100"]);
}

#[test]
fn nothing_confirmed_is_lost_when_nodes_are_killed_over_tls() {
    survives_kills(&certified(4, &format!("tls.dir = \"certs\"\n{INBOXES}")));
}

#[test]
fn the_manuals_fleet_does_what_the_manual_says() {
    let page = fs::read_to_string(in_repository("docs/security.md")).unwrap();
    let file = page.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    let hosts = [
        ("relay.example:7100", "@10"),
        ("[nodes.HQ]", "[nodes.HQ]\naddress = '@0'"),
        ("[nodes.edge-01]", "[nodes.edge-01]\naddress = '@20'"),
        ("127.0.0.1:22", "@50"),
        (r#"["uptime"]"#, "['echo', 'up']"),
    ];
    let lab = Lab::with(
        &hosts.iter().fold(file.to_owned(), |file, (host, local)| file.replace(host, local)),
    );
    lab.run("outernet certs net.toml && outernet check net.toml").exits(0);
    let (_sshd, _nodes) = (lab.mock(50), ["relay", "HQ", "edge-01"].map(|node| lab.up_node(node)));
    lab.run("outernet status && outernet trace edge-01/ssh").exits(0);
    assert_eq!(lab.run("outernet call edge-01/uptime").exits(0), "up\n");
    lab.run("echo line | outernet send --via @20 HQ").exits(0);
    assert_eq!(lab.inbox("logs"), ["line\n"]);
    lab.run("outernet connect --via @10 edge-01/ssh").fails(255, &["nothing from relay"]);
}

#[test]
fn a_reload_turns_out_a_receiver_and_a_sender_that_it_no_longer_allows() {
    let lab = hub("");
    let node = lab.up();
    let (mut receiver, mut outsider, mut local) =
        (lab.receiver(2), lab.session(1, "R"), lab.session(0, "R"));
    [&mut outsider, &mut local]
        .into_iter()
        .for_each(|sender| sender.ask("DATA\n.\nDATA\nsecret", &["100"]));
    lab.set_network(&(lab.read("net.toml") + "nodes.A.allow = []"));
    node.reload(1);
    assert!(!receiver.rest().contains("secret"));
    assert!(outsider.rest().starts_with("400 A:2 -- a reload"));
    local.ask(".\n", &["400*"]);
}

#[test]
fn a_new_authority_ends_the_sessions_that_the_old_one_vouched_for() {
    let lab = certified(2, TLS);
    let (_near, far) = (lab.up_node("A"), lab.up_node("B"));
    let mut client = in_mid_body(&lab);
    lab.run("rm -r certs; outernet certs net.toml").exits(0);
    far.reload(1);
    client.hear(&["400 A:2 B:0 -- a reload*"]);
}
