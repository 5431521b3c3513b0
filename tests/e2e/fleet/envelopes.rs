//! Two members that are never up together, and the relay that carries their envelopes.

use memchr::memmem;
use rusqlite::{Connection, OpenFlags};
use serde_json::Value;

use crate::{
    clocks::{set_clock, start_with_clock},
    manual::blocks,
    support::{Fleet, Lab, Process, eventually, in_repository},
};

const APPS: &str = "apps.files = { inbox = 'in', keep_names = true, from = ['HQ', '@devices'] }
    apps.conf = { folder = 'conf', writable = true }
    apps.run = { exec = ['sh', '-c', 'echo >> runs; cat; echo SECRET error >&2; exit 3'], answer = true }
    apps.flood = { exec = ['head', '-c', '1100000', '/dev/zero'], answer = true }";

/// HQ and R1, with `devices` that have joined and are off.
fn with_devices_off(fleet: &Fleet<'_>, devices: &[&str]) -> (Process, Process) {
    let (hq, relay) = (fleet.found(APPS), fleet.add("R1"));
    let running: Vec<_> = devices.iter().map(|name| fleet.add(name)).collect();
    fleet.settle();
    for device in running {
        device.stop().exits(0);
    }
    (hq, relay)
}

fn held_from(fleet: &Fleet<'_>, origin: &str) -> usize {
    fleet.queue("R1").iter().filter(|entry| entry["origin"] == origin).count()
}

fn wait_until_carried(fleet: &Fleet<'_>, machine: &str) {
    eventually("R1 carries all", || {
        let queue = fleet.queue(machine);
        queue.iter().all(|entry| entry["carrier"] == "R1" || entry["state"] != "waiting")
    });
}

/// The `device` comes up, takes what R1 has from HQ, leaves its receipts and answers, and goes.
fn visit(fleet: &Fleet<'_>, device: &str) {
    let running = fleet.up(device);
    eventually("it has taken all", || held_from(fleet, "HQ") == 0);
    wait_until_carried(fleet, device);
    eventually("its receipts have left", || !has_receipts(fleet, device));
    running.stop().exits(0);
}

/// For what no command lists.
fn database(fleet: &Fleet<'_>, machine: &str) -> Connection {
    let path = fleet.lab.path(&format!("{machine}/store/store.db"));
    Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY).unwrap()
}

fn has_receipts(fleet: &Fleet<'_>, machine: &str) -> bool {
    let query = "SELECT count(*) > 0 FROM queues WHERE kind = 6";
    database(fleet, machine).query_row(query, (), |row| row.get(0)).unwrap()
}

fn states(fleet: &Fleet<'_>, machine: &str) -> Vec<Value> {
    fleet.queue(machine).iter().map(|entry| entry["state"].clone()).collect()
}

#[test]
fn a_message_a_push_a_call_and_a_view_arrive_once_and_unread_and_hq_learns_of_it() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let (hq, relay) = with_devices_off(&fleet, &["a"]);
    let large = "SECRET large body. ".repeat(30_000);
    lab.write("SECRET-small", "SECRET small body");
    lab.write("SECRET-large", &large);
    lab.write("site/SECRET-pushed", "SECRET setting");
    fleet.at_hq("send --queue --id SECRET-id a/files SECRET-small SECRET-large").exits(0);
    fleet.at_hq("push --queue site a/conf").exits(0);
    let call = lab.json_lines(
        "echo SECRET input | outernet call --via HQ/socket --queue --json @devices/run",
        0,
    );
    let id = call[0]["queued"].as_str().unwrap();
    fleet.edit(|file| file + "apps.SECRET = 'discard'\n");
    wait_until_carried(&fleet, "HQ");
    assert!(fleet.at_hq("apply").exits(0).ends_with("will get it when they are back: a\n"));
    assert_eq!(held_from(&fleet, "HQ"), 5, "the view is carried too");
    fleet.at_hq(&format!("queue --save {id}")).fails(1, &["has no answer, and is waiting"]);
    let listed = fleet.at_hq("queue").exits(0);
    assert!(listed.contains("R1 carries it, and a has yet to confirm it"), "{listed}");
    assert!(listed.ends_with("HQ: 4 waiting, 0 undeliverable, 0 reports, 0 answers; 4 with a relay, 0 confirmed so far\n"), "{listed}");
    let status = fleet.at_hq("status").out;
    assert!(
        status.contains("4 queued, 4 of them with a relay")
            && status.contains("yet to apply a change: a\n"),
        "{status}"
    );
    hq.stop().exits(0);

    visit(&fleet, "a");
    assert_eq!(lab.list("a/in/HQ"), ["SECRET-large", "SECRET-small"]);
    assert!(lab.read("a/in/HQ/SECRET-large") == large);
    assert_eq!(lab.read("a/conf/SECRET-pushed"), "SECRET setting");
    assert!(lab.read("a/view").contains("SECRET"));

    let home = lab.shell("find R1 -type f -exec cat {} +").output().unwrap().stdout;
    for place in [home, relay.dump()] {
        let has = |text: &[u8]| memmem::find(&place, text).is_some();
        assert!(has(b"outernet envelope 1\n"), "the search finds nothing");
        for secret in ["SECRET", "a/files", "a/conf", "a/run"] {
            assert!(!has(secret.as_bytes()), "{secret}");
        }
        assert!(!has(blake3::hash(large.as_bytes()).as_bytes()));
    }

    let hq = fleet.up("HQ");
    eventually("all is confirmed", || states(&fleet, "HQ") == ["answer"]);
    eventually("HQ knows of the view", || fleet.status_of("a")["applied"] == true);
    assert_eq!(fleet.queue("HQ")[0]["status"], 3);
    assert_eq!(fleet.status_of("HQ")["queue"]["confirmed"], 4);
    let saved = fleet.at_hq(&format!("queue --save {id}"));
    assert_eq!((saved.out.as_str(), saved.log.as_str()), ("SECRET input\n", "SECRET error\n"));
    assert_eq!(lab.read("a/runs"), "\n");
    eventually("no envelope is left", || lab.list("HQ/store/bodies").is_empty());

    // HQ remembers what the device runs, and the device learns that its answer has arrived.
    eventually("it is on disk", || lab.read("HQ/members.toml").matches("runs =").count() == 2);
    eventually("the receipt has left", || !has_receipts(&fleet, "HQ"));
    hq.stop().exits(0);
    visit(&fleet, "a");
    assert!(fleet.queue("a").is_empty() && fleet.queue("R1").is_empty());
    let _hq = fleet.up("HQ");
    assert_eq!(fleet.status_of("a")["applied"], true);
}

#[test]
fn what_the_owner_queues_after_a_change_waits_for_its_view() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let (hq, relay) = with_devices_off(&fleet, &["a"]);
    fleet.edit(|file| file.replace("inbox = 'in'", "inbox = 'new'"));
    fleet.at_hq("apply").exits(0);
    lab.write("note", "text");
    fleet.at_hq("send --queue a/files note").exits(0);
    wait_until_carried(&fleet, "HQ");
    hq.stop().exits(0);

    // The relay loses the view, whose envelope it has had first.
    let view = fleet.queue("R1")[0]["id"].as_str().unwrap().to_owned();
    lab.run(&format!("outernet queue --home R1 --drop {view}")).exits(0);
    let device = fleet.up("a");
    device.log.wait_for("must come first");
    device.stop().exits(0);
    assert!(!lab.path("a/in/HQ/note").exists());

    let hq = fleet.up("HQ");
    eventually("the view is carried again", || held_from(&fleet, "HQ") == 2);
    hq.stop().exits(0);
    visit(&fleet, "a");
    assert_eq!(lab.read("a/new/HQ/note"), "text");

    let _hq = fleet.up("HQ");
    fleet.at_hq("apply").exits(0);
    relay.stop().exits(0);
    fleet.edit(|file| file + "apps.more = 'discard'\n");
    let applied = fleet.at_hq("apply").exits(0);
    assert!(applied.ends_with("so leave this node running for: a\n"), "{applied}");
}

#[test]
fn what_a_relay_replays_is_not_delivered_or_run_again() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let (hq, relay) = with_devices_off(&fleet, &["a"]);
    lab.write("site/note", "pushed");
    for command in [
        "send --queue a/files site/note",
        "send --queue a/run site/note",
        "call --queue -n a/run",
        "push --queue site a/conf",
    ] {
        fleet.at_hq(command).exits(0);
    }
    wait_until_carried(&fleet, "HQ");
    drop((hq, relay));
    lab.run("cp -a R1/store kept").exits(0);
    let mut relay = fleet.up("R1");
    visit(&fleet, "a");
    lab.write("a/conf/note", "edited there");

    drop(relay);
    lab.run("rm -r R1/store && mv kept R1/store").exits(0);
    relay = fleet.up("R1");
    assert_eq!(held_from(&fleet, "HQ"), 4);
    visit(&fleet, "a");
    assert_eq!(lab.list("a/in/HQ"), ["note"]);
    assert_eq!(
        (lab.read("a/runs"), lab.read("a/conf/note")),
        ("\n\n".into(), "edited there".into())
    );

    // Each copy has brought a receipt of its own, so the loss of the first ones does no harm.
    let _hq = fleet.up("HQ");
    eventually("nothing waits", || !states(&fleet, "HQ").contains(&"waiting".into()));
    let refused =
        fleet.queue("HQ").into_iter().find(|entry| entry["state"] == "undeliverable").unwrap();
    assert!(refused["verdict"].as_str().unwrap().starts_with("the application failed at a"));

    // A retry is a new attempt.
    let _device = fleet.up("a");
    fleet.at_hq("queue --retry all").exits(0);
    eventually("it has run again", || lab.read("a/runs") == "\n\n\n");
    drop(relay);
}

#[test]
fn an_envelope_that_a_relay_loses_is_handed_over_again_unless_its_message_was_dropped() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let (hq, _relay) = with_devices_off(&fleet, &["a"]);
    for name in ["kept", "dropped"] {
        lab.write(name, name);
        fleet.at_hq(&format!("send --queue --id {name} a/files {name}")).exits(0);
    }
    wait_until_carried(&fleet, "HQ");
    fleet.at_hq("queue --drop dropped").exits(0);
    fleet.run("R1", "outernet queue --drop all").exits(0);
    eventually("R1 has it again", || held_from(&fleet, "HQ") > 0);
    hq.stop().exits(0);
    visit(&fleet, "a");
    assert_eq!(lab.list("a/in/HQ"), ["kept"]);
}

#[test]
#[ignore = "needs faketime; run with --ignored"]
fn a_message_that_has_expired_in_its_envelope_does_not_follow_a_later_one() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let (hq, _relay) = with_devices_off(&fleet, &["a"]);
    fleet.edit(|file| file.replace("[nodes.HQ]", "[nodes.HQ]\naddress = '@0'"));
    fleet.at_hq("apply").exits(0);
    for (words, name) in [("hold hold=10m", "early"), ("hold", "late")] {
        let message = format!("DATA id={name} name={name}\ntext.\n");
        lab.session_with(0, words, "a/files").ask(message, &["102"]);
    }
    wait_until_carried(&fleet, "HQ");
    hq.stop().exits(0);

    set_clock(&lab, "+1h");
    let _device = start_with_clock(&lab, "--home a");
    eventually("the later one arrives", || lab.path("a/in/HQ/late").exists());

    // By HQ's clock the first still has time, so HQ offers it again.
    let _hq = fleet.up("HQ");
    eventually("HQ gives it up", || states(&fleet, "HQ") == ["undeliverable"]);
    let verdict = fleet.queue("HQ")[0]["verdict"].to_string();
    assert!(verdict.contains("a later message has gone ahead of it"), "{verdict}");
    assert_eq!(lab.list("a/in/HQ"), ["late"]);
}

#[test]
fn no_envelope_is_made_while_a_whole_path_is_up() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let (_hq, relay) = with_devices_off(&fleet, &["a"]);
    let _device = fleet.up("a");
    fleet.settle();
    lab.write("note", "hello");
    fleet.at_hq("send --queue a/files note").exits(0);
    assert_eq!(fleet.at_hq("call --queue a/run note").exits(3), "hello");
    fleet.edit(|file| file + "apps.more = 'discard'\n");
    fleet.at_hq("apply").exits(0);
    eventually("it has arrived", || fleet.queue("HQ").is_empty());
    assert_eq!(lab.read("a/in/HQ/note"), "hello");
    let home = lab.shell("find R1 -type f -exec cat {} +").output().unwrap().stdout;
    assert!(
        memmem::find(&home, b"outernet envelope").is_none()
            && !relay.log.so_far().contains("envelope")
    );
}

#[test]
fn a_queued_call_that_finds_its_node_back_is_answered_with_the_first_mib() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let (_hq, relay) = with_devices_off(&fleet, &["a"]);
    drop(relay);
    fleet.at_hq("call --queue -n a/files").fails(255, &["only a program with `answer = true`"]);
    fleet.at_hq("call --queue -n a/flood").fails(0, &["queue --save"]);
    let _running = (fleet.up("R1"), fleet.up("a"));
    eventually("it is answered", || states(&fleet, "HQ") == ["answer"]);
    let answer = fleet.queue("HQ").remove(0);
    assert_eq!(answer["verdict"], "exit status 0, and only the first MiB of its output is kept");
    let id = answer["id"].as_str().unwrap();
    assert_eq!(fleet.at_hq(&format!("queue --save {id}")).exits(0).len(), 1 << 20);
    fleet.at_hq(&format!("queue --retry {id}")).fails(1, &["has been answered"]);
}

#[test]
fn a_call_is_not_queued_without_the_seal() {
    let lab = Lab::chain(
        2,
        "nodes.A.store = 'a'\nnodes.B.store = 'b'\nnodes.B.app = { exec = ['true'], answer = true }",
    );
    let _node = lab.up_node("A");
    lab.run("outernet call --queue -n B").fails(255, &["only in a fleet, or in a sealed network"]);
}

#[test]
fn an_envelope_of_a_member_that_has_been_removed_is_refused() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let (hq, relay) = with_devices_off(&fleet, &["a"]);
    hq.stop().exits(0);
    let stolen = fleet.up("a");
    lab.write("note", "hello");
    fleet.run("a", "outernet send --queue HQ/files note").exits(0);
    wait_until_carried(&fleet, "a");
    drop((stolen, relay));
    lab.run("cp -a R1/store kept").exits(0);
    let _hq = fleet.up("HQ");
    fleet.at_hq("remove --force a").exits(0);
    let relay = fleet.up("R1");
    relay.log.wait_for("dropped an envelope from a for HQ: its origin has been removed");

    // A relay that keeps it until the name has a new key gains nothing.
    let _new = fleet.join("a.new", &fleet.token("a"));
    fleet.settle();
    drop(relay);
    lab.run("rm -r R1/store && mv kept R1/store").exits(0);
    fleet.up("R1").log.wait_for("its origin has not signed it");
    assert_eq!(lab.inbox("HQ/files"), [""; 0]);
}

#[test]
fn a_message_for_a_key_that_is_replaced_is_sealed_again_or_reported() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let (hq, _relay) = with_devices_off(&fleet, &["a", "b"]);
    lab.write("note", "hello");
    let sender = fleet.up("b");
    for machine in ["HQ", "b"] {
        fleet.run(machine, "outernet send --queue a/files note").exits(0);
        wait_until_carried(&fleet, machine);
    }
    sender.stop().exits(0);

    // HQ sees the name without a key, and b sees only the new key.
    let token = fleet.token("--replace a");
    eventually("HQ reports it", || states(&fleet, "HQ") == ["undeliverable"]);
    let new = fleet.join("a.new", &token);
    fleet.wait_until_it_answers("a/true");
    new.stop().exits(0);
    eventually("R1 has both views for b", || held_from(&fleet, "HQ") == 2);
    fleet.run("R1", "outernet queue --drop all").exits(0);
    fleet.at_hq("queue --retry all").exits(0);
    wait_until_carried(&fleet, "HQ");
    let sender = fleet.up("b");
    eventually("b has sealed it for the new key", || {
        let query = "SELECT recipient FROM envelopes WHERE carrier = 'R1'";
        let key = database(&fleet, "b").query_row(query, (), |row| row.get::<_, Vec<u8>>(0));
        let key = key.map(|key| format!("\"{}\"", data_encoding::BASE32_DNSSEC.encode(&key)));
        key.is_ok_and(|key| lab.read("a.new/view").contains(&key))
    });
    drop((hq, sender));
    let _new = fleet.up("a.new");
    eventually("both arrive", || {
        ["HQ", "b"].iter().all(|from| lab.path(&format!("a.new/in/{from}/note")).exists())
    });
}

#[test]
fn the_lines_of_the_manual_reach_a_device_that_is_off() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let (hq, _relay) = with_devices_off(&fleet, &["edge-01"]);
    let page = std::fs::read_to_string(in_repository("docs/envelopes.md")).unwrap();
    lab.write("notes.txt", "hello");
    lab.write("site/index.html", "hello");
    let (_, lines) = blocks(&page).find(|(language, _)| *language == "sh").unwrap();
    lab.write("lines", lines.replace("uptime", "true"));
    fleet.run("HQ", "bash -e lines").exits(0);
    wait_until_carried(&fleet, "HQ");
    hq.stop().exits(0);
    visit(&fleet, "edge-01");
    let _hq = fleet.up("HQ");
    eventually("all is confirmed", || states(&fleet, "HQ") == ["answer"]);
    assert_eq!(lab.read("edge-01/in/HQ/notes.txt"), lab.read("edge-01/conf/index.html"));
}
