//! `apply` and `remove`, and an owner that comes back from a backup.

use std::fs;

use crate::support::{Core, Fleet, Lab, Process, eventually};

const ECHO: &str = "apps.echo = { exec = ['cat'], answer = true }\n";

/// A tunnel from HQ to a program on `device` that counts, once a few numbers have come.
fn count_through_tunnel(fleet: &Fleet<'_>, device: &str) -> [Process; 2] {
    let program = "n=0; while n=$((n+1)); do echo n$n; sleep 0.01; done";
    let server = format!(
        "nodes.S = {{ address = '@50', app = {{ exec = ['sh', '-c', '{program}'], answer = true }} }}"
    );
    fleet.lab.set_network(&server);
    let server = fleet.spawn(device, "outernet up net.toml");
    server.log.wait_for("listening: ");
    fleet.lab.write("request", "WITH:answer\nTO:S\nDATA\n.\n");
    let tunnel = fleet.spawn("HQ", &format!("outernet connect {device}/count < request"));
    tunnel.out.wait_for("\nn5\n");
    [server, tunnel]
}

pub(super) fn a_removed_relay_spares_a_tunnel_and_a_removed_device_loses_it(fleet: &Fleet<'_>) {
    let Core { hq: _hq, r1, r2 } = fleet.with_relays(&format!("apps.count.tcp = '@50'\n{ECHO}"));
    let device = fleet.add("a");
    fleet.settle();
    let is_through_r1 = fleet.at_hq("trace a").exits(0).contains(" R1 ");
    let (used, relay, other) = if is_through_r1 { ("R1", &r1, "R2") } else { ("R2", &r2, "R1") };
    let [server, tunnel] = count_through_tunnel(fleet, "a");

    assert_eq!(
        fleet.at_hq(&format!("remove {used}")).exits(0),
        format!("{used} is removed. Every node that knew of it has heard.\n")
    );
    relay.log.wait_for("the link to a is down");
    tunnel.out.wait_for_nth(tunnel.out.so_far().matches("\nn").count() + 50, "\nn");
    fleet.at_hq(&format!("remove {other}")).fails(1, &["would strand a", "--force"]);

    fleet.at_hq("remove a").exits(0);
    let cut = tunnel.wait();
    assert!(cut.log.contains("the stream was cut"), "{}", cut.log);
    let counted = cut.exits(255);
    let numbers = counted.lines().filter_map(|line| line.strip_prefix('n'));
    assert!(numbers.zip(1..).all(|(text, number)| text == number.to_string()), "{counted}");
    device.log.wait_for(&format!("{other} does not know the key of a"));
    fleet.at_hq("remove a").fails(1, &["a is no member"]);
    drop(server);

    // What waits for a member that is removed will never arrive.
    drop(fleet.add("b"));
    fleet.at_hq("send --queue b/echo request").exits(0);
    fleet.at_hq("remove b").exits(0);
    eventually("it is given up", || {
        fleet.at_hq("queue").out.contains("0 waiting, 1 undeliverable")
    });
}

pub(super) fn a_device_that_is_off_gets_a_change_when_it_is_back(fleet: &Fleet<'_>) {
    let Core { hq, r1: _r1, r2: _r2 } = fleet.with_relays("");
    let (_on, off) = (fleet.add("on"), fleet.add("off"));
    fleet.settle();
    off.stop().exits(0);

    // No other command applies half an edit.
    fleet.edit(|file| file + "apps.echo = {");
    let _late = fleet.add("late");
    fleet.at_hq("apply").fails(2, &["network.toml:"]);
    fleet.edit(|file| file.replace("apps.echo = {", ECHO));
    let dry = fleet.at_hq("apply --dry-run").exits(0);
    assert!(dry.starts_with("late, off, on: apps.echo is added\nNothing was applied."), "{dry}");
    assert!(!fleet.answers("on/echo"));

    let applied = fleet.at_hq("apply").exits(0);
    assert!(
        applied.ends_with("applied by late, on\noff, and will get it when they are back: off\n"),
        "{applied}"
    );
    assert!(fleet.answers("on/echo"));
    assert_eq!(
        [&fleet.status_of("on")["applied"], &fleet.status_of("off")["applied"]],
        [true, false]
    );
    assert!(fleet.at_hq("status").exits(1).starts_with("off   down  "));

    // The owner starts from what was applied.
    drop(hq);
    fleet.edit(|_| "broken".into());
    let _running = [fleet.up("HQ"), fleet.up("off")];
    fleet.wait_until_it_answers("off/echo");
    fleet.settle();
}

pub(super) fn a_change_that_would_strand_a_device_is_refused_and_even_forced_does_not(
    fleet: &Fleet<'_>,
) {
    let Core { hq, r1, r2 } = fleet.with_relays("");
    let device = fleet.add("a");
    fleet.settle();
    let good = fleet.lab.read("HQ/network.toml");
    let has_former = |machine: &str| {
        fleet.lab.read(&format!("{machine}/node.toml")).contains("[[former.dials]]")
    };

    // Nothing answers at either new address, though the relays listen as before.
    fleet.edit(|file| {
        let relays = fleet.relays.iter();
        relays.fold(file, |file, address| match address.strip_prefix("127.0.0.1") {
            Some(port) => file.replace(
                &format!("{address}\""),
                &format!("127.0.0.9{port}\"\nbind = '127.0.0.1'"),
            ),
            None => file.replace(address, &address.replace(".2:", ".9:")),
        })
    });
    fleet.at_hq("apply").fails(1, &["would strand a", "--force"]);
    assert!(!has_former("a"));
    fleet.at_hq("apply --force").exits(0);
    fleet.settle();
    assert!(has_former("a") && fleet.answers("a/true"));
    drop((device, hq));
    let _running = [fleet.up("HQ"), fleet.up("a")];
    fleet.wait_until_it_answers("a/true");

    fleet.edit(|_| good.clone());
    fleet.at_hq("apply").exits(0);
    fleet.settle();
    assert!(fleet.answers("a/true"));

    // A relay that moves keeps its old port until everybody has seen the new one work.
    let (host, _) = fleet.relays[0].rsplit_once(':').unwrap();
    fleet.edit(|file| file.replace(&fleet.relays[0], &format!("{host}:%3")));
    fleet.at_hq("apply").exits(0);
    let knows_old =
        |machine: &str| fleet.lab.read(&format!("{machine}/node.toml")).contains(&fleet.relays[0]);
    eventually("the old address is dropped", || !knows_old("a") && !knows_old("HQ"));
    eventually("the old port is closed", || {
        fleet.lab.read("R1/node.toml").contains("listens = []")
    });
    drop((r1, r2));
    let _r1 = fleet.up("R1");
    fleet.wait_until_it_answers("a/true");
}

pub(super) fn an_owner_from_a_backup_learns_what_it_has_missed(fleet: &Fleet<'_>) {
    let Core { hq, r1, r2 } = fleet.with_relays("");
    let (_kept, _gone) = (fleet.add("kept"), fleet.add("gone"));
    let used = fleet.token("new");
    hq.stop().exits(0);
    fleet.lab.run("cp -a HQ backup").exits(0);
    let hq = fleet.up("HQ");
    let _new = fleet.join("new", &used);
    fleet.at_hq("remove gone").exits(0);
    // No relay hears of this, so only the devices have its number.
    fleet.edit(|file| file + ECHO);
    fleet.at_hq("apply").exits(0);
    fleet.at_hq("apply").exits(0);
    drop((hq, r1, r2));

    fleet.lab.run("rm -r HQ && mv backup HQ").exits(0);
    let _hq = fleet.up("HQ");
    fleet
        .at_hq("invite other")
        .fails(1, &["HQ signs nothing until a relay has told it", "--force"]);
    let _r2 = fleet.up("R2");
    fleet.wait_until_it_answers("new/true");
    assert!(fleet.status_of("gone").is_null());
    fleet.start_joining("new.thief", &used).wait().fails(1, &["used by another machine"]);
    let _r1 = fleet.up("R1");
    fleet.settle();
    assert!(!fleet.answers("kept/echo"));
    fleet.edit(|file| file + ECHO);
    fleet.at_hq("apply").exits(0);
    assert!(fleet.answers("@devices/echo"));
}

#[test]
fn a_node_that_cannot_use_its_view_keeps_the_last_and_still_drops_a_removed_key() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let Core { hq: _hq, r1, r2: _r2 } = fleet.with_relays("");
    let _device = fleet.add("a");
    fleet.settle();
    lab.write("a/in", "a file is in the folder's way");
    fleet.edit(|file| file + "apps.in.inbox = 'in'\n");
    let refused = fleet.at_hq("apply").exits(1);
    assert!(refused.contains("refused by a: ") && refused.contains("a/in"), "{refused}");
    let status = fleet.at_hq("status").exits(1);
    assert!(
        status.starts_with("a ")
            && status.lines().next().unwrap().contains("it keeps its last view"),
        "{status}"
    );
    assert!(fleet.answers("a/true"));

    // Taking the edit back ends the alarm.
    fleet.edit(|file| file.replace("apps.in.inbox = 'in'\n", ""));
    fleet.at_hq("apply").exits(0);
    fleet.at_hq("status").exits(0);
    fleet.edit(|file| file + "apps.in.inbox = 'in'\n");
    fleet.at_hq("apply").exits(1);

    // Its refusal of the new application is only for now.
    lab.write("note", "hello");
    fleet.at_hq("send --queue a/in note").exits(0);
    eventually("it was tried", || {
        fleet.at_hq("queue").out.contains("a change has yet to reach it")
    });
    fleet.at_hq("remove R1").exits(0);
    r1.log.wait_for("the link to a is down");

    fs::remove_file(lab.path("a/in")).unwrap();
    fleet.at_hq("apply").exits(0);
    eventually("the note arrives", || lab.inbox("a/in") == ["hello"]);
}

#[test]
fn a_device_keeps_its_old_relay_until_the_new_one_has_led_to_the_owner() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let Core { hq: _hq, r1, r2 } =
        fleet.with_relays("[nodes.a]\ngroups = ['devices']\ndials = ['R1']");
    let _device = fleet.add("a");
    drop(r2);
    fleet.edit(|file| file.replace("dials = ['R1']", "dials = ['R2']"));
    fleet.at_hq("apply").exits(0);
    assert!(fleet.answers("a/true") && lab.read("a/node.toml").contains("R1"));
    let _r2 = fleet.up("R2");
    eventually("the old link is dropped", || !lab.read("a/node.toml").contains("R1"));
    drop(r1);
    fleet.wait_until_it_answers("a/true");
}

#[test]
fn a_new_device_wakes_no_other_and_a_cloned_one_is_named() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let (_hq, relay) = (fleet.found(""), fleet.add("R1"));
    let first = fleet.add("first");
    fleet.settle();
    let view = lab.read("first/view");
    let _second = fleet.add("second");
    fleet.at_hq("remove second").exits(0);
    let _third = fleet.add("third");
    fleet.settle();
    assert_eq!(lab.read("first/view"), view);
    let seen = fleet.run("first", "outernet status --json").exits(0);
    assert!(seen.contains("R1") && !seen.contains("third"), "{seen}");
    fleet.run("first", "outernet call -n third/true").fails(255, &["unable to route at first"]);
    assert!(!first.log.so_far().contains("is down"));

    lab.run("cp -r first first.clone").exits(0);
    let _clone = fleet.up("first.clone");
    relay.log.wait_for("two processes run as first");
    eventually("status names it", || {
        fleet.at_hq("status").out.contains("two processes run as first")
    });
}

#[test]
fn a_backup_from_before_any_relay_joined_recovers_the_fleet() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    fleet.found("").stop().exits(0);
    lab.run("cp -a HQ backup").exits(0);
    let hq = fleet.up("HQ");
    let _members = ["R1", "R2", "a", "gone"].map(|name| fleet.add(name));
    fleet.at_hq("remove gone").exits(0);
    drop(hq);

    lab.run("rm -r HQ && mv backup HQ").exits(0);
    let _hq = fleet.up("HQ");
    fleet.wait_until_it_answers("a/true");
    fleet.at_hq("invite a").fails(2, &["a is a member"]);
    assert!(fleet.status_of("gone").is_null());
    let warns = || fleet.at_hq("status").out.contains("this home is from a backup");
    assert!(warns());
    fleet.at_hq("apply").exits(0);
    assert!(!warns());
}

#[test]
fn a_backup_that_has_a_relays_old_key_recovers_the_fleet() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let (hq, old) = (fleet.found(""), fleet.add("R1"));
    hq.stop().exits(0);
    lab.run("cp -a HQ backup").exits(0);
    let hq = fleet.up("HQ");
    fleet.settle();
    drop(old);
    let _running = [fleet.join("R1", &fleet.token("--replace R1")), fleet.add("a")];
    drop(hq);

    lab.run("rm -r HQ && mv backup HQ").exits(0);
    let _hq = fleet.up("HQ");
    fleet.wait_until_it_answers("a/true");
}

#[test]
fn a_relay_refuses_to_shut_the_owner_out() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let _running = [fleet.found(""), fleet.add("R1"), fleet.add("a")];
    fleet.edit(|file| file.replace("[nodes.R1]", "[nodes.R1]\nallow = ['10.0.0.0/8']"));
    let refused = fleet.at_hq("apply").exits(1);
    assert!(refused.contains("would shut out HQ, which dials it from 127.0.0.1"), "{refused}");
    fleet.edit(|file| file.replace("10.0.0.0/8", "127.0.0.0/8"));
    fleet.at_hq("apply").exits(0);
    assert!(fleet.answers("a/true"));
}

#[test]
fn a_removed_relay_that_still_runs_does_not_hold_a_device() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let Core { hq: _hq, r1: _removed, r2 } = fleet.with_relays("");
    let device = fleet.add("a");
    fleet.settle();
    drop((device, r2));
    let _r2 = fleet.join("R2", &fleet.token("--replace R2"));
    fleet.at_hq("remove R1").exits(0);
    let _device = fleet.up("a");
    fleet.wait_until_it_answers("a/true");
}

#[test]
fn a_member_that_cannot_start_on_its_view_is_mended_from_either_end() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let _core = [fleet.found("apps.in.inbox = 'in'"), fleet.add("R1")];
    let _devices = ["a", "b"].map(|name| {
        drop(fleet.add(name));
        lab.run(&format!("rm -r {name}/in && touch {name}/in")).exits(0);
        fleet.up(name)
    });
    eventually("status says why", || {
        ["a", "b"]
            .iter()
            .all(|name| fleet.status_of(name).to_string().contains("runs only its links"))
    });
    assert!(!fleet.answers("a/true"));

    fs::remove_file(lab.path("a/in")).unwrap();
    fleet.wait_until_it_answers("a/true");
    fleet.edit(|file| file.replace("apps.in.inbox = 'in'", ""));
    fleet.at_hq("apply").exits(0);
    assert!(fleet.answers("b/true"));
    fleet.settle();
}

#[test]
fn a_devices_own_address_is_no_part_of_its_links() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let [_hq, relay, _device] =
        [fleet.found("apps.count.tcp = '@50'"), fleet.add("R1"), fleet.add("a")];
    let [_server, tunnel] = count_through_tunnel(&fleet, "a");
    fleet.edit(|file| file + "address = '@5'\n");
    assert!(fleet.at_hq("apply").exits(0).ends_with("applied by R1, a\n"));
    tunnel.out.wait_for_nth(tunnel.out.so_far().matches("\nn").count() + 20, "\nn");
    assert!(!relay.log.so_far().contains("no longer allows"));
}

#[test]
fn a_name_that_is_invited_again_keeps_its_port_and_groups() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let _core = [fleet.found("[groups.lab]\ndials = ['R1']"), fleet.add("R1")];
    fleet.token("--group lab first");
    drop(fleet.join("a", &fleet.token("--group lab a")));
    fleet.at_hq("remove first").exits(0);
    let place = || {
        let members: toml::Table = lab.read("HQ/members.toml").parse().unwrap();
        ["port", "groups"].map(|key| members["members"]["a"][key].clone())
    };
    let before = place();
    fleet.token("--replace a");
    let _device = fleet.join("a", &fleet.token("--replace a"));
    assert_eq!(place(), before);

    fleet.edit(|file| file.replace("groups.lab", "groups.other"));
    fleet.at_hq("apply").fails(1, &["would strand a", "[groups.lab]"]);
    fleet.edit(|file| file.replace(&fleet.relays[1], &fleet.relays[0]));
    fleet.at_hq("apply").fails(2, &["R1 has this `public` address too"]);
}
