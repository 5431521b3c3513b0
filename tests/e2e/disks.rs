//! Stores and inboxes on disks that are full, missing or choosy.

use std::fs;

use fastrand::Rng;

use crate::support::{Lab, Mounted, eventually};

const STORES: &str = "nodes.A.store = 'a'\nnodes.B.store = 'b'\n\
                      nodes.B.app = { inbox = 'in', keep_names = true }\nnodes.B.apps.x.discard = {}";
const FILL: &str = "cat /dev/zero >> a/filler";

fn waiting(lab: &Lab) -> u64 {
    let report: serde_json::Value =
        serde_json::from_str(&lab.run("outernet status --json").out).unwrap();
    report["nodes"][0]["queue"]["waiting"].as_u64().unwrap()
}

/// Queues lines of `size` bytes until the disk is full, and gives how many were confirmed.
fn fill_with_messages(lab: &Lab, size: usize, disk: usize) -> u64 {
    lab.write("lines", format!("{}\n", "x".repeat(size)).repeat(disk / (size + 50)));
    let sent = lab.json_lines("outernet send --queue --retry 1s --lines --json B/x < lines", 1);
    sent.iter().filter(|message| message["outcome"] == "queued").count() as u64
}

#[test]
#[ignore = "needs root or sudo, to mount a small tmpfs; run with --ignored"]
fn a_store_on_a_full_disk_starts_relays_lists_drops_and_sends() {
    for seed in 0..12 {
        let mut random = Rng::with_seed(seed);
        let (size, megabytes) = match seed {
            0 => (2100, 32),
            _ => (random.usize(1..=4) << (6 + seed) | random.usize(..200), random.usize(3..12)),
        };
        let case = format!("seed {seed}: {size} bytes on {megabytes} MiB");
        let lab = Lab::chain(2, STORES);
        let _disk = Mounted::on(&lab, "a", &format!("-t tmpfs -o size={megabytes}m none"));
        let node = lab.up_node("A");
        lab.run("echo | outernet send --queue --id first B/x").exits(0);
        let queued = fill_with_messages(&lab, size, megabytes << 20);
        assert!(queued > 0, "{case}");
        if size < 60_000 {
            eventually(&case, || {
                lab.run("outernet status").out.contains("its store's disk is full")
            });
        }

        // Another program takes every byte that comes free.
        lab.run(FILL).exits(1);
        if random.bool() {
            drop(node)
        } else {
            drop(node.stop().exits(0))
        }
        lab.run(FILL).exits(1);
        assert_eq!(lab.queue("A").len() as u64, queued + 1, "{case}");
        lab.run(FILL).exits(1);
        let _node = lab.up_node("A");
        lab.run(FILL).exits(1);
        assert_eq!(lab.run("outernet queue net.toml A --drop first").exits(0), "dropped 1\n");
        lab.run(FILL).exits(1);
        lab.run("echo | outernet send --queue B/x").fails(1, &["no space left on device"]);
        assert_eq!(waiting(&lab), queued, "{case}");

        if seed % 3 == 1 {
            let dropped = lab.run("outernet queue net.toml A --drop all").exits(0);
            assert!(dropped.starts_with(&format!("dropped {queued}\n")), "{case}: {dropped}");
        }
        let receiver = lab.start("exec outernet up net.toml --node B --admin @80");
        eventually(&format!("{case}: it relays"), || {
            lab.run("echo | outernet send B").status == Some(0)
        });
        eventually(&format!("{case}: the queue runs empty"), || waiting(&lab) == 0);
        assert!(lab.queue("A").is_empty(), "{case}");
        receiver.stop().exits(0);
        fs::remove_file(lab.path("a/filler")).unwrap();
        lab.run("echo | outernet send --queue --retry 30s B/x").exits(0);
    }
}

#[test]
#[ignore = "needs root or sudo, to mount a small tmpfs; run with --ignored"]
fn a_store_with_no_room_for_its_salvage_sends_until_it_has() {
    let lab = Lab::chain(2, STORES);
    let _disk = Mounted::on(&lab, "a", "-t tmpfs -o size=8m none");
    let node = lab.up_node("A");
    lab.session_with(0, "hold", "B/x").ask("DATA id=marked\n.\n", &["102"]);
    let queued = fill_with_messages(&lab, 2100, 8 << 20);
    node.stop().exits(0);
    assert_eq!(lab.queue("A").len() as u64, queued + 1);
    let mut database = fs::read(lab.path("a/store.db")).unwrap();
    let at = database.windows(7).rposition(|bytes| bytes == b"markedA").unwrap();
    database[at] ^= 1;
    lab.write("a/store.db", database);

    let node = lab.up_node("A");
    let failure = "its salvage has failed: no space left on device";
    eventually("it says so", || lab.run("outernet status").out.contains(failure));
    let _receiver = lab.up_node("B");
    node.reload(1);
    node.log.wait_for("By the store's own count it has lost 1 message,");
    eventually("the rest is sent", || waiting(&lab) == 0);
    assert_eq!(lab.queue("A").len(), 1);
}

#[test]
#[ignore = "needs root or sudo, to mount a folder; run with --ignored"]
fn a_missing_volume_is_not_taken_for_a_consumed_file() {
    let lab = Lab::chain(2, &STORES.replace("'in'", "'volume/in'"));
    fs::create_dir(lab.path("disk")).unwrap();
    let volume = Mounted::on(&lab, "volume", "--bind disk");
    // A folder that cannot be changed stops the delivery between its commit and its rename.
    fs::create_dir_all(lab.path("disk/in/A")).unwrap();
    let frozen = Immutable::new(&volume, "disk/in/A");
    let nodes = lab.up();
    let wire = "DATA id=one name=f\nthe only copy.\n";
    lab.session_with(0, "once", "B").ask(wire, &["401*"]);
    drop((nodes, frozen));
    drop(volume);

    let nodes = lab.up();
    nodes.log.wait_for("the volume that has its file is not mounted");
    lab.session_with(0, "once", "B").ask(wire, &["401*"]);
    nodes.stop().exits(0);

    let _volume = Mounted::on(&lab, "volume", "--bind disk");
    let _nodes = lab.up();
    lab.session_with(0, "once", "B").ask(wire, &["100"]);
    assert_eq!(lab.list("disk/in"), ["A"]);
    assert_eq!(lab.inbox("disk/in/A"), ["the only copy"]);
}

/// A folder in which not even root can make a name, until this is dropped.
struct Immutable<'a>(&'a Mounted<'a>, &'a str);

impl<'a> Immutable<'a> {
    fn new(volume: &'a Mounted<'a>, folder: &'a str) -> Self {
        assert!(volume.as_root(&format!("chattr +i {folder}")));
        Self(volume, folder)
    }
}

impl Drop for Immutable<'_> {
    fn drop(&mut self) {
        self.0.as_root(&format!("chattr -i {}", self.1));
    }
}

#[test]
#[ignore = "needs root or sudo, exfat-fuse and exfatprogs; run with --ignored"]
fn a_name_that_the_file_system_refuses_fails_alone() {
    let lab = Lab::chain(2, STORES);
    let _disk = Mounted::new(&lab, "mkfs.exfat $1 > /dev/null", "mount.exfat-fuse $1 in");
    let sender = lab.up_node("A");
    let wire = "DATA id=1 name=a\n.\nDATA id=2 name=b:c\n.\nDATA id=3 name=d:e/f\n.\nDATA id=4 name=g\n.\n";
    lab.session_with(0, "hold", "B").ask(wire, &["102"; 4]);
    let _receiver = lab.up_node("B");
    sender.reload(1);
    eventually("only two are left", || waiting(&lab) == 0);
    assert_eq!(
        (lab.list("in"), lab.list("in/A")),
        (vec!["A".into()], vec!["a".into(), "g".into()])
    );
    let verdicts: Vec<_> =
        lab.queue("A").iter().map(|entry| entry["verdict"].to_string()).collect();
    assert!(verdicts[0].contains("`A/b:c` cannot be a file of the inbox"), "{verdicts:?}");
    assert!(verdicts[1].contains("`A/d:e` cannot be a folder of the inbox"), "{verdicts:?}");
    // Its id is not taken for delivered.
    lab.session_with(0, "once", "B").ask("DATA id=2 name=b\n.\n", &["100"]);
    assert_eq!(lab.list("in/A"), ["a", "b", "g"]);
}

#[test]
#[ignore = "needs root or sudo, to mount a tmpfs; run with --ignored"]
fn an_inbox_may_have_mounts_inside() {
    let lab = Lab::chain(2, STORES);
    fs::create_dir(lab.path("elsewhere")).unwrap();
    let _own = Mounted::on(&lab, "in/A/own", "-t tmpfs none");
    let _bound = Mounted::on(&lab, "in/A/bound", "--bind elsewhere");
    let _nodes = lab.up();
    let large = "x".repeat(200_000);
    let mut session = lab.session_with(0, "once", "B");
    for (name, body) in [("own/a", "a"), ("own/deep/b", &large), ("bound/c", "c"), ("d", "d")] {
        session.ask(format!("DATA id={name} name={name}\n{body}.\n"), &["100"]);
        assert!(lab.read(&format!("in/A/{name}")) == body, "{name}");
    }
    assert_eq!(lab.list("in/A/own"), ["a", "deep"]);
}
