//! A fleet of HQ, two relays and 1,000 devices, each a process.

use std::{collections::VecDeque, time::Instant};

use crate::{
    support::{Fleet, Lab, Process},
    table::{self, Sample, rounds},
};

const DEVICES: usize = 1000;

/// So many machines join at a time, between the first and the last few.
const AT_ONCE: usize = 8;

pub(crate) fn all() {
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let core = fleet.with_relays("");
    let mut devices = vec![
        fleet.spawn("watched", &format!("outernet join --admin @80 {}", fleet.token("watched"))),
    ];
    fleet.wait_until_it_answers("watched/true");

    let start = Instant::now();
    let (first, small) = join_singly(&fleet, &mut devices);
    let received_before = bytes_received(&lab);
    join_many(&fleet, &mut devices, DEVICES - rounds());
    let (last, large) = join_singly(&fleet, &mut devices);
    let all_joined = start.elapsed().as_secs_f64();
    let received = bytes_received(&lab) - received_before;
    table::print(
        "From `join` to the first answered call, ms",
        &["the first", "the last of 1,000"],
        &[first, last],
        "the first",
    );
    print_one("1,000 devices join, s", vec![all_joined]);
    print_one("Bytes of sessions that reach a device meanwhile", vec![received]);
    table::print(
        "A new device's memory, MiB",
        &["among the first", "among 1,000"],
        &[small, large],
        "among the first",
    );

    let timed = |command: &str, wanted: &str| {
        let start = Instant::now();
        let done = fleet.at_hq(command);
        assert!(format!("{}{}", done.out, done.log).contains(wanted), "{done:?}");
        start.elapsed().as_secs_f64()
    };
    let apply = |round: usize| {
        fleet.edit(|file| format!("{file}apps.a{round} = 'discard'\n"));
        timed("apply", "applied by @devices (1000)")
    };
    print_one("`apply`, until 1,000 run it, s", (0..rounds()).map(apply).collect());
    let call = |_| timed("call -n @devices/true", "1000 of 1000 nodes succeeded");
    print_one("`call @devices/true`, s", (0..rounds()).map(call).collect());
    print_one(
        "`status`, s",
        (0..rounds()).map(|_| timed("status", "0 of 1003 nodes down")).collect(),
    );
    let peaks = [&core.hq, &core.r1].map(|node| vec![node.memory("VmHWM").into()]);
    table::print("Peak memory after all that, MiB", &["the owner", "a relay"], &peaks, "");
    print_one(
        "`remove` of a relay, until 1,000 have heard, s",
        vec![timed("remove R1", "Every node that knew")],
    );
}

fn print_one(work: &str, values: Vec<f64>) {
    table::print(work, &["Outernet"], &[values.into_iter().map(Sample::from).collect()], "");
}

/// For each round: the milliseconds until a new device has answered, and then its memory.
fn join_singly(fleet: &Fleet<'_>, devices: &mut Vec<Process>) -> (Vec<Sample>, Vec<Sample>) {
    let join = |_| {
        let name = format!("d{}", devices.len());
        let token = fleet.token(&name);
        let start = Instant::now();
        let device = fleet.join(&name, &token);
        fleet.wait_until_it_answers(&format!("{name}/true"));
        let figures = (
            Sample::from(start.elapsed().as_secs_f64() * 1e3),
            Sample::from(device.memory("VmRSS")),
        );
        devices.push(device);
        figures
    };
    (0..rounds()).map(join).unzip()
}

fn join_many(fleet: &Fleet<'_>, devices: &mut Vec<Process>, total: usize) {
    let names: Vec<_> = (devices.len()..total).map(|number| format!("d{number}")).collect();
    let mut joining = VecDeque::<Process>::new();
    let mut finish = |device: Process| {
        device.log.wait_for("listening: ");
        devices.push(device);
    };
    for (name, token) in names.iter().zip(fleet.tokens(&names.join(" "))) {
        if joining.len() == AT_ONCE {
            finish(joining.pop_front().unwrap());
        }
        joining.push_back(fleet.start_joining(name, &token));
    }
    joining.into_iter().for_each(finish);
}

/// By the device whose admin address the lab has. Heartbeats are not counted.
fn bytes_received(lab: &Lab) -> f64 {
    let metrics = lab.get("/metrics");
    let series = metrics.lines().filter(|line| line.starts_with("outernet_received_bytes_total"));
    let total: f64 =
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum();
    assert!(total > 0.0, "{metrics}");
    total
}
