//! One folder for many devices, some of which are off.

use std::fs;

use super::{assert_same, tree};
use crate::{
    manual::blocks,
    support::{Fleet, Lab, eventually, in_repository},
};

#[test]
fn twenty_devices_end_up_like_the_source_though_two_were_off() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let _core = [fleet.found("apps.conf = { folder = 'conf', writable = true }"), fleet.add("R1")];
    let names: Vec<_> = (0..20).map(|number| format!("d{number}")).collect();
    let mut devices: Vec<_> = names.iter().map(|name| fleet.add(name)).collect();
    fleet.settle();
    devices.truncate(18);
    lab.run(
        "mkdir -p site/sub && head -c 500000 /dev/urandom > site/sub/big && echo x > site/gone",
    )
    .exits(0);
    fleet.at_hq("push site @devices/conf").exits(1);
    for version in ["a", "bb", "a"] {
        lab.write("site/app.conf", version);
        let pushed = fleet.at_hq("push site @devices/conf --delete --queue").exits(0);
        assert_eq!(pushed.matches("queued").count(), 2, "{pushed}");
        assert!(fleet.at_hq("queue").exits(0).contains("HQ: 2 waiting, 0 undeliverable"));
        _ = fs::remove_file(lab.path("site/gone"));
        assert_eq!(lab.read("d0/conf/app.conf"), version);
    }

    let _back = [fleet.up("d18"), fleet.up("d19")];
    eventually("the queue is empty", || {
        fleet.at_hq("queue").out.contains("0 waiting, 0 undeliverable")
    });
    names.iter().for_each(|name| assert_same(&lab, "site", &format!("{name}/conf")));
}

#[test]
fn the_lines_of_the_manual_work_and_a_home_keeps_its_secrets() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let page = fs::read_to_string(in_repository("docs/folders.md")).unwrap();
    let block = |wanted| blocks(&page).find(|(language, _)| *language == wanted).unwrap().1;
    let apps = block("toml").replace("[groups.devices]", "").replace("\"/", "\"");
    let all = "apps.all = { folder = '.', writable = true }";
    let _running = [fleet.found(&format!("{apps}{all}")), fleet.add("R1"), fleet.add("edge-01")];
    lab.write("site/app.conf", "new");
    lab.write("edge-01/var/log/app/today.log", "fine");
    for line in block("sh").lines() {
        fleet.run("HQ", line).exits(0);
    }
    assert_same(&lab, "site", "edge-01/etc/site");
    assert_eq!([lab.read("logs/edge-01/today.log"), lab.read("today.log")], ["fine"; 2]);

    fleet.at_hq("pull edge-01/all home").exits(0);
    assert!(
        tree(&lab, "home").keys().all(|path| path.starts_with("etc") || path.starts_with("var")),
        "{:?}",
        lab.list("home")
    );
    let key = fs::read(lab.path("edge-01/key")).unwrap();
    fleet.at_hq("push today.log edge-01/all/key").exits(1);
    fleet.at_hq("push site edge-01/all --delete").exits(0);
    assert_eq!(fs::read(lab.path("edge-01/key")).unwrap(), key);
    assert!(fleet.answers("edge-01/true"));
}
