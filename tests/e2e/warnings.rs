//! What `status` and the log say of twins, certificates, refused reloads and unknown devices.

use serde_json::{Value, json};

use crate::{
    expiry::{DAY, authority_until, in_seconds, reissue},
    security::{TLS, certified},
    support::{Lab, chain, eventually},
};

const DEVICE: &str = "nodes.B.outbound = true";

/// What A, the first node, reports of itself.
fn own_status(lab: &Lab) -> Value {
    let all: Value = serde_json::from_str(&lab.run("outernet status --json").out).unwrap();
    all["nodes"][0].clone()
}

fn wait_for_link(lab: &Lab) {
    eventually("the link is up", || own_status(lab)["links"][0]["up"] == true);
}

#[test]
fn two_processes_that_run_as_one_outbound_node_are_named_by_its_neighbour() {
    let lab = Lab::chain(2, DEVICE);
    lab.write("copy.toml", lab.read("net.toml").replace(&lab.fill("@10"), &lab.fill("@20")));
    let (relay, _device) = (lab.up_node("A"), lab.up_node("B"));
    let _copy = lab.start("exec outernet up copy.toml --node B");
    relay.log.wait_for("two processes run as B");
    let text = lab.run("outernet status").out;
    assert!(text.contains("\nwarning from A: two processes run as B"), "{text}");
}

#[test]
fn a_device_that_restarts_reloads_or_loses_its_connection_is_no_twin() {
    let lab = Lab::chain(2, DEVICE);
    let file = |heartbeat: usize| {
        chain(
            2,
            &format!("{DEVICE}\nnodes.B.ports.1.peer = '@40'\nlimits.heartbeat = '{heartbeat}ms'"),
        )
    };
    let (relay, path) = (lab.up_node("A"), lab.forwarder(40, 2));
    for _restart in 0..2 {
        lab.set_network(&file(200));
        let device = lab.up_node("B");
        for round in 1..=3 {
            wait_for_link(&lab);
            path.cut_after(1);
            let cut = path.carried();
            eventually("it has dialled again", || path.carried() > cut + 100);
            lab.set_network(&file(200 + round));
            device.reload(round);
        }
    }
    assert_eq!(own_status(&lab)["warnings"], json!([]));
    assert!(!relay.stop().log.contains("two processes"));
}

#[test]
fn status_warns_of_a_coming_expiry_and_of_a_refused_reload_until_one_succeeds() {
    let lab = certified(2, TLS);
    reissue(&lab, "B", in_seconds(3 * DAY));
    let nodes = lab.up();
    wait_for_link(&lab);
    let text = lab.run("outernet status").out;
    assert!(text.contains("\nwarning from B: its certificate expires on "), "{text}");
    assert_eq!(own_status(&lab)["warnings"], json!([]));

    let good = lab.read("net.toml");
    lab.write("net.toml", "junk");
    nodes.try_reload(1).unwrap_err();
    let text = lab.run("outernet status").exits(0);
    assert!(text.contains("\nwarning from A: its last reload was refused"), "{text}");

    lab.write("net.toml", good);
    lab.write("certs/outernet-ca.crt", authority_until(&lab, in_seconds(10 * DAY)));
    nodes.reload(2);
    let warnings = own_status(&lab)["warnings"].to_string();
    assert!(warnings.contains("its authority expires on") && !warnings.contains("reload"));
}

#[test]
fn an_expired_certificate_is_the_reason_that_a_device_stays_down() {
    let lab = certified(2, &format!("{TLS}\n{DEVICE}"));
    let (_relay, device) = (lab.up_node("A"), lab.up_node("B"));
    wait_for_link(&lab);
    device.stop().exits(0);
    reissue(&lab, "B", in_seconds(-DAY));
    let _device = lab.up_node("B");
    let due = "A refused B's certificate, which expired on";
    eventually("the reason is new", || {
        own_status(&lab)["links"][0]["reason"].to_string().contains(due)
    });
    lab.run("outernet send B").fails(1, &[due]);
}

#[test]
fn a_certificate_that_expires_under_an_open_link_is_named_when_no_spare_comes() {
    let lab = certified(2, &format!("{TLS}\n{DEVICE}\nlimits.answer_timeout = '2s'"));
    reissue(&lab, "B", in_seconds(6));
    let (_relay, device) = (lab.up_node("A"), lab.up_node("B"));
    device.log.wait_for("neighbours will refuse this node");
    eventually("the spares are used up", || {
        lab.run("outernet status").out.contains("A refused B's certificate, which expired on")
    });
}

#[test]
fn a_device_that_its_relay_does_not_know_is_told_so() {
    let lab = Lab::with(
        "links = [['A:2', 'B:1'], ['A:3', 'C:1']]\ntls.dir = 'certs'\n\
         nodes.A = { address = '@0', single_port = true }\n\
         nodes.B = { address = '@10', outbound = true }\n\
         nodes.C = { address = '@20', outbound = true }",
    );
    lab.run("outernet certs net.toml").exits(0);
    lab.write("old.toml", lab.read("net.toml").replace("'A:3'", "'A:4'"));
    let _relay = lab.start("exec outernet up old.toml --node A");
    lab.up_node("C")
        .log
        .wait_for("refused the link before TLS: A has no link 3 on its shared port");
}
