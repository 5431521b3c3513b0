//! Tokens, and the ways in which a join can go.

use std::fs;

use crate::support::{Fleet, Lab, Process, eventually};

pub(super) fn machines_join_in_any_order_and_say_what_they_wait_for(fleet: &Fleet<'_>) {
    let hq = fleet.found("");
    let tokens = fleet.tokens("R1 R2 early late");
    hq.log.wait_for(&format!("waiting for R1 to join at {}", fleet.relays[0]));
    hq.stop().exits(0);

    let early = fleet.start_joining("early", &tokens[2]);
    early.log.wait_for(&format!(
        "R2 at {} cannot be reached (connection refused): it is not up yet",
        fleet.relays[1]
    ));
    let r2 = fleet.start_joining("R2", &tokens[1]);
    r2.log.wait_for("waiting for HQ to dial in");
    early.log.wait_for("has yet to join");
    let hq = fleet.up("HQ");
    fleet.wait_until_it_answers("early/true");
    assert!(fleet.at_hq("status").out.contains("invited, and yet to join: R1, late\n"));

    let _r1 = fleet.join("R1", &tokens[0]);
    fleet.settle();
    hq.stop().exits(0);
    let late = fleet.start_joining("late", &tokens[3]);
    late.log.wait_for(&format!("R1 at {} has no path to HQ", fleet.relays[0]));
    // A member starts while the owner is off, and the same token only runs it.
    early.stop().exits(0);
    let _early = fleet.join("early", &tokens[2]);
    let _hq = fleet.up("HQ");
    late.log.wait_for("listening: ");
    drop(r2);
    fleet.wait_until_it_answers("@devices/true");

    let key = fleet.lab.read("early/key");
    let copies = fleet.lab.run(&format!("grep -rlF -- {} .", key.lines().nth(1).unwrap()));
    assert_eq!(copies.exits(0), "./early/key\n");
}

pub(super) fn one_token_that_is_used_twice_at_once_makes_one_member(fleet: &Fleet<'_>) {
    let _core = fleet.with_relays("");
    let token = fleet.token("twin");
    let mut twins =
        vec![fleet.start_joining("twin.a", &token), fleet.start_joining("twin.b", &token)];
    eventually("one gives up", || twins.iter_mut().any(Process::has_ended));
    let loser = twins.iter_mut().position(Process::has_ended).unwrap();
    twins
        .remove(loser)
        .wait()
        .fails(1, &["used by another machine", "outernet invite --replace twin"]);
    twins[0].log.wait_for("listening: ");
    fleet.wait_until_it_answers("twin/true");
}

/// Kills each party before the first of its `calls` in a join, then before the second, and so on,
/// until a join no longer has so many.
pub(super) fn crash_each_party(fleet: &Fleet<'_>, calls: &str) {
    let lab = fleet.lab;
    lab.write("crash.c", include_str!("crash.c"));
    lab.run("cc -shared -fPIC -o crash.so crash.c").exits(0);
    let doomed = |machine: &str, step: usize, command: &str| {
        let crash = format!("CRASH_CALLS='{calls}' CRASH_STEP={step} CRASH_ARMED=$PWD/armed");
        fleet.spawn(machine, &format!("env LD_PRELOAD=$PWD/crash.so {crash} outernet {command}"))
    };
    // With one relay, no join can go round the one that crashes. Heartbeats would count as steps.
    let mut running = [fleet.found("[limits]\nheartbeat = '1m'"), fleet.add("R1")].map(Some);
    for (party, index) in [("device", None), ("R2", None), ("HQ", Some(0)), ("R1", Some(1))] {
        let joiner = if party == "R2" { "R2" } else { "device" };
        let mut crashes = 0;
        for step in 1.. {
            let mut victim = index.map(|index: usize| {
                running[index] = None;
                let victim = doomed(party, step, "up");
                victim.log.wait_for("listening: ");
                victim
            });
            // Every other join is into a home that has a node already.
            if step % 2 == 0 {
                fs::remove_dir_all(lab.path(joiner)).unwrap();
            }
            let token = fleet.token(&format!("--replace {joiner}"));
            fleet.settle();
            lab.write("armed", "");
            let mut joining = victim.is_some().then(|| fleet.start_joining(joiner, &token));
            let mut victim =
                victim.take().unwrap_or_else(|| doomed(joiner, step, &format!("join {token}")));
            eventually("it joins, or the party dies", || {
                victim.has_ended()
                    || joining.as_ref().unwrap_or(&victim).log.so_far().contains("listening: ")
            });
            fs::remove_file(lab.path("armed")).unwrap();
            let has_crashed = victim.has_ended();
            drop(victim);
            match index {
                Some(index) => running[index] = Some(fleet.up(party)),
                None => joining = Some(fleet.start_joining(joiner, &token)),
            }
            joining.as_ref().unwrap().log.wait_for("listening: ");
            fleet.settle();
            assert_eq!(fleet.status_of(joiner)["up"], true, "{party}, step {step}");
            if !has_crashed {
                break;
            }
            crashes += 1;
        }
        assert!(crashes > 0, "{party} never crashed");
        fleet.at_hq(&format!("remove {joiner}")).exits(0);
    }
}

#[test]
fn a_token_that_cannot_be_used_says_why() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let _running = [fleet.found(""), fleet.add("R1")];
    let join = |machine, token: &str| fleet.start_joining(machine, token).wait();
    let token = fleet.token("a");
    join("a", &token[..token.len() - 5]).fails(2, &["truncated"]);
    join("a", &format!("{} {}", &token[..80], &token[80..])).fails(2, &["wrapped"]);
    join("a", "hello").fails(2, &["no token"]);
    join("HQ.copy", &fleet.token("--expires 0s b"))
        .fails(1, &["HQ refused b: this token has expired"]);
    for name in ["c", "R2"] {
        let withdrawn = fleet.token(name);
        fleet.at_hq(&format!("remove {name}")).exits(0);
        join(name, &withdrawn).fails(1, &["withdrawn"]);
    }

    // As an editor on Windows saves it.
    lab.write("token", format!("\u{feff}{token}\r\n"));
    let a = fleet.spawn("a", "outernet join - < token");
    a.log.wait_for("listening: ");
    join("a", &token).fails(1, &["another outernet is running"]);
    a.stop().exits(0);
    join("a", &fleet.token("d")).fails(2, &["is the home of a, and this token is for d"]);
    let a = fleet.spawn("a", &format!("env OUTERNET_INVITE={token} outernet join"));
    fleet.wait_until_it_answers("a/true");
    fleet.at_hq("invite a").fails(2, &["a is a member; --replace"]);
    fleet.at_hq("invite HQ").fails(2, &["HQ is the owner"]);
    fleet.at_hq("invite --group other e").fails(2, &["there is no [groups.other]"]);
    fleet.run("a", "outernet invite e").fails(2, &["not the owner"]);
    drop(a);
}

#[test]
fn a_name_that_is_invited_again_keeps_its_store_and_its_old_key_ends() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let (hq, _relay) = (fleet.found(""), fleet.add("R1"));
    let device = fleet.add("a");
    lab.run("cp -r a a.stolen").exits(0);
    let token = fleet.token("--replace a");
    device.log.wait_for("R1 does not know the key of a");
    lab.write("note", "kept");
    fleet.run("a", "outernet send --queue HQ/files note").exits(0);
    device.stop().exits(0);

    let _device = fleet.join("a", &token);
    eventually("the note arrives", || lab.path("HQ/files/a/note").exists());
    let _thief = fleet.up("a.stolen");
    fleet.run("a.stolen", "outernet send HQ/files note").fails(1, &["does not know the key of a"]);
    drop(hq);
}

#[test]
fn a_device_learns_the_new_key_of_its_only_relay() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let (_hq, relay) = (fleet.found(""), fleet.add("R1"));
    let _device = fleet.add("a");
    drop(relay);
    fs::remove_dir_all(lab.path("R1")).unwrap();
    let _relay = fleet.join("R1", &fleet.token("--replace R1"));
    fleet.wait_until_it_answers("a/true");
}

#[test]
fn an_owner_that_is_public_needs_no_relay() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    fleet.at_hq("init").fails(2, &["--relay", "--public"]);
    fleet.at_hq("init --name centre --public @1").exits(0);
    let file = lab.read("HQ/network.toml");
    fleet.at_hq("init --public @2").fails(2, &["nothing is overwritten"]);
    assert_eq!(lab.read("HQ/network.toml"), file);
    let _running = [fleet.up("HQ"), fleet.add("a"), fleet.add("b")];
    lab.write("note", "hello");
    fleet.run("a", "outernet send --id 1 centre/files note").exits(0);
    assert_eq!(lab.read("HQ/files/a/note"), "hello");
    assert!(!fleet.run("a", "outernet status --json").exits(0).contains("\"b\""));
}

#[test]
#[ignore = "needs faketime; run with --ignored"]
fn a_device_whose_clock_says_1970_joins_and_works() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let _running = [fleet.found(""), fleet.add("R1")];
    let clock =
        "LD_PRELOAD=$(ls /usr/lib/*/faketime/libfaketimeMT.so.1) FAKETIME_DONT_FAKE_MONOTONIC=1";
    lab.write("clock", "@1970-01-01 12:00:00");
    let join = format!(
        "env {clock} FAKETIME_TIMESTAMP_FILE=$PWD/clock outernet join {}",
        fleet.token("a")
    );
    let device = fleet.spawn("a", &join);
    assert!(device.log.wait_for("listening: ").starts_with("1970-"));
    fleet.wait_until_it_answers("a/true");
}

#[test]
fn a_device_that_joins_right_after_its_invitation_is_refused_by_no_relay() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let _core = fleet.with_relays("");
    fleet.settle();
    for name in ["a", "b", "c"] {
        let device = fleet.add(name);
        fleet.settle();
        let log = device.stop().log;
        assert!(log.contains("has joined") && !log.contains("does not know"), "{log}");
        fleet.at_hq(&format!("remove {name}")).exits(0);
    }
}
