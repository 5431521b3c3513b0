//! A relay that holds its real key and its view, and uses them against its fleet.

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
};

use data_encoding::BASE32_DNSSEC;
use serde_json::{Value, json};

use crate::support::{Core, Fleet, TIMEOUT, eventually};

const FLEET_APPLICATION: &str =
    "talk-between-the-owner-of-a-fleet-and-one-of-its-members-version-01";

fn content_of_view(fleet: &Fleet<'_>, machine: &str) -> Value {
    let view = fleet.lab.read(&format!("{machine}/view"));
    serde_json::from_str(view.split_once("\n\n").unwrap().1).unwrap()
}

/// `token` with another one-use secret.
fn with_seed(token: &str, seed: &[u8]) -> String {
    let mut bytes = BASE32_DNSSEC.decode(&token.as_bytes()["outernet1_".len()..]).unwrap();
    bytes.truncate(bytes.len() - 4);
    bytes[..32].copy_from_slice(seed);
    bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
    format!("outernet1_{}", BASE32_DNSSEC.encode(&bytes))
}

/// Makes R1's home into `R1.owner`, where R1 owns a fleet with the same members, keys and addresses.
fn usurp(fleet: &Fleet<'_>) {
    let mut content = content_of_view(fleet, "R1");
    let members = json!({
        "version": 1,
        "serial": 1_000_000,
        "members": content["members"].take(),
        "invitations": content["invitations"].take(),
    });
    let (lab, key) = (fleet.lab, &members["members"]["R1"]["key"]);
    lab.run("cp -r R1 R1.owner").exits(0);
    lab.write("R1.owner/members.toml", toml::to_string(&members).unwrap());
    lab.write("R1.owner/node.toml", format!("version = 1\nname = 'R1'\nowner = {key}"));
    let file = lab.read("HQ/network.toml").replace("owner = \"HQ\"", "owner = 'R1'");
    lab.write("R1.owner/network.toml", file + "apps.shell = { exec = ['sh'], answer = true }");
}

pub(super) fn a_relay_can_neither_join_nor_pass_for_the_owner(fleet: &Fleet<'_>) {
    let (_hq, relay) = (fleet.found(""), fleet.add("R1"));
    let token = fleet.token("a");
    fleet.settle();

    // Its view has the public half of the token, and its own key gets it as far as the owner.
    let content = content_of_view(fleet, "R1");
    let (public, _) = content["invitations"]
        .as_object()
        .unwrap()
        .iter()
        .find(|(_, it)| it["name"] == "a")
        .unwrap();
    let guess = fleet.start_joining(
        "guess",
        &with_seed(&token, &BASE32_DNSSEC.decode(public.as_bytes()).unwrap()),
    );
    guess.log.wait_for("does not know this key");
    let own = pem::parse(fleet.lab.read("R1/key")).unwrap();
    fleet
        .start_joining("own", &with_seed(&token, &own.contents()[16..]))
        .wait()
        .fails(1, &["does not know this token"]);
    assert!(fleet.status_of("a").is_null());

    relay.stop().exits(0);
    usurp(fleet);
    let usurper = fleet.up("R1.owner");
    let device = fleet.start_joining("a", &token);
    device.log.wait_for("does not lead to HQ (TLS: a does not know the key that HQ showed)");
    drop(usurper);
    let _relay = fleet.up("R1");
    fleet.wait_until_it_answers("a/true");
}

pub(super) fn a_relay_can_neither_alter_a_view_nor_replay_one(fleet: &Fleet<'_>) {
    let lab = fleet.lab;
    let (_hq, relay) =
        (fleet.found("apps.old = { exec = ['true'], answer = true }"), fleet.add("R1"));
    let device = fleet.add("a");
    let old = lab.read("a/view");
    fleet.edit(|file| file.replace("apps.old", "apps.new"));
    fleet.at_hq("apply").exits(0);
    let newest = lab.read("a/view");

    // It says what the owner would, through a real seal of its own.
    let altered = newest
        .replace("number ", "number 9")
        .replace("apps = { ", "apps = { shell.exec = ['sh'], ");
    for view in [&old, &altered] {
        let mut wire = format!("WITH:stream\nTO:a/{FLEET_APPLICATION}\n").into_bytes();
        for value in [json!("Owner"), json!({ "Take": view })].map(|value| value.to_string()) {
            wire.extend((value.len() as u32).to_be_bytes());
            wire.extend(value.bytes());
        }
        let (mut socket, mut heard) =
            (UnixStream::connect(lab.path("R1/socket")).unwrap(), Vec::new());
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket.write_all(&wire).unwrap();
        _ = socket.read_to_end(&mut heard);
        assert_eq!(String::from_utf8_lossy(&heard), "100\n100\n");
        assert_eq!(lab.read("a/view"), newest);
    }

    // It signs views of its own, with a higher number.
    relay.stop().exits(0);
    usurp(fleet);
    let usurper = fleet.up("R1.owner");
    eventually("the device has dialled it", || {
        fleet.run("R1.owner", "outernet trace a").status == Some(0)
    });
    let applied = fleet.run("R1.owner", "outernet apply --force").exits(0);
    assert!(!applied.contains("applied by"), "{applied}");
    fleet.run("R1.owner", "outernet call -n a/shell").fails(255, &["it has no application shell"]);
    fleet.run("R1.owner", "outernet call -n a/new").fails(255, &["takes nothing from R1"]);
    assert_eq!(lab.read("a/view"), newest);
    drop((usurper, device));

    lab.write("a/view", altered);
    fleet.run("a", "outernet up").fails(2, &["its signature is not the owner's"]);
}

pub(super) fn a_relay_with_an_old_view_brings_no_removed_key_back(fleet: &Fleet<'_>) {
    let Core { hq, r1, r2: _r2 } = fleet.with_relays("");
    let _stolen = fleet.add("stolen");
    fleet.settle();
    drop((hq, r1));
    fleet.lab.run("cp -a R1 R1.old && cp -a HQ backup").exits(0);
    let mut hq = fleet.up("HQ");
    let removed = fleet.at_hq("remove stolen").exits(0);
    assert!(removed.ends_with("yet to hear, and will when they are back: R1\n"), "{removed}");

    // It can store no newer view, and it forgets every removal when it restarts.
    fleet.lab.run("mkdir R1.old/.view.new R1.old/.node.toml.new").exits(0);
    fleet.lab.write("note", "hello");
    for is_restored in [false, true] {
        drop(hq);
        if is_restored {
            fleet.lab.run("rm -r HQ && mv backup HQ").exits(0);
        }
        let relay = fleet.up("R1.old");
        eventually("the thief has a link", || {
            fleet.run("stolen", "outernet trace R1").status == Some(0)
        });
        hq = fleet.up("HQ");
        relay.log.wait_for("keeps its last view");
        assert!(fleet.status_of("stolen").is_null());
        fleet.run("stolen", "outernet send HQ/files note").exits(1);
        assert_eq!(fleet.lab.inbox("HQ/files"), [""; 0]);
    }
}
