//! `push` beside `rsync -a --fsync` over `ssh -J`.

use std::{
    fs,
    time::{Duration, Instant},
};

use crate::{
    store::Bastion,
    support::{Fleet, Lab, eventually},
    table::{self, Sample, interleave_present},
};

const NETWORK: &str = "tls.sealed = true\nnodes.A.store = 'a'\n\
    nodes.C.apps.conf = { folder = 'in', writable = true, from = ['A'] }\n";
const RSYNC: &str = "rsync -a --fsync -e 'ssh -F ssh/config -J bastion'";
const NAMES: [&str; 2] = ["`push`", "rsync"];

/// Real files, which every machine has.
const TREE: &str = "mkdir site && (cd /usr && find include share -type f -readable -size -1024k | sort | \
    head -n 20000 | tar -c --hard-dereference --verbatim-files-from -T -) | tar -C site -x";

pub(crate) fn trees() {
    for milliseconds in [0, 40] {
        tree(milliseconds);
    }
}

pub(crate) fn others() {
    large_file();
    twenty_devices();
    many_files();
}

fn seconds(lab: &Lab, script: &str) -> f64 {
    let (mut command, start) = (lab.shell(&format!("({script}) > /dev/null")), Instant::now());
    assert!(command.status().unwrap().success(), "{script}");
    start.elapsed().as_secs_f64()
}

/// Times each tool after `prepare`.
fn compare(bastion: &Bastion, work: &str, prepare: &str) {
    let lab = &bastion.lab;
    let rsync = bastion.has_rsync().then(|| format!("{RSYNC} site/ target:$PWD/in/"));
    let results =
        interleave_present(&[Some("outernet push site C/conf".into()), rsync], |script| {
            lab.run(&format!("{prepare} && sync")).exits(0);
            let seconds = seconds(lab, script.as_ref()?);
            lab.run("diff -r site in").exits(0);
            Some(seconds)
        });
    table::print(work, &NAMES, &results, NAMES[0]);
}

/// The bytes that cross the first link in both directions, for one push after `prepare`.
fn on_the_wire(bastion: &Bastion, prepare: &str) -> f64 {
    let lab = &bastion.lab;
    let count = || {
        let metrics = lab.get("/metrics");
        let is_of_link =
            |line: &&str| line.contains("_bytes_total{") && line.contains("port=\"2\"");
        let values = metrics.lines().filter(is_of_link).filter_map(|line| line.rsplit_once(' '));
        values.map(|(_, value)| value.parse::<f64>().unwrap()).sum::<f64>()
    };
    lab.run(prepare).exits(0);
    let before = count();
    seconds(lab, "outernet push site C/conf");
    let bytes = count() - before;
    assert!(bytes > 0.0);
    bytes
}

fn print_one(work: &str, value: f64) {
    table::print(work, &NAMES[..1], &[vec![value.into()]], "");
}

fn tree(milliseconds: u64) {
    let bastion = Bastion::with(Duration::from_millis(milliseconds), NETWORK);
    bastion.lab.run(TREE).exits(0);
    let files: f64 = bastion.lab.run("find site -type f | wc -l").exits(0).trim().parse().unwrap();
    compare(
        &bastion,
        &format!("A first push of {files} files at {milliseconds} ms, s"),
        "rm -rf in/*",
    );
    compare(&bastion, "The same with nothing changed, s", "true");
    if milliseconds == 0 {
        print_one("Its bytes on the wire, for each file", on_the_wire(&bastion, "true") / files);
    }
}

fn large_file() {
    let bastion = Bastion::with(Duration::ZERO, NETWORK);
    let lab = &bastion.lab;
    lab.run("mkdir site && head -c 1G /dev/urandom > old && touch -d 2001-01-01 old && head -c 1M /dev/urandom > more").exits(0);
    for (change, script) in [
        ("inserted into", "(head -c 500000000 old; cat more; tail -c +500000001 old)"),
        ("appended to", "cat old more"),
    ] {
        lab.run(&format!("{script} > site/file")).exits(0);
        let reset = "ln -f old in/file";
        compare(&bastion, &format!("1 MiB {change} a file of 1 GiB, s"), reset);
        print_one("Its MiB on the wire", on_the_wire(&bastion, reset) / f64::from(1 << 20));
    }
}

fn twenty_devices() {
    let bastion = Bastion::with(Duration::ZERO, "");
    let lab = Lab::new();
    let fleet = Fleet::on_loopback(&lab);
    let _core = [fleet.found("apps.conf = { folder = 'conf', writable = true }"), fleet.add("R1")];
    let _devices: Vec<_> = (1..=20).map(|number| fleet.add(&format!("d{number}"))).collect();
    lab.run(&TREE.replace("20000", "200")).exits(0);
    let folder = lab.path("").display().to_string();
    let rsync =
        format!("seq 20 | xargs -P 20 -I {{}} {RSYNC} {folder}site/ target:{folder}d{{}}/conf/");
    let push =
        format!("OUTERNET_VIA= outernet push --home {folder}HQ {folder}site @devices/conf 2>&1");
    let results =
        interleave_present(&[Some(push), bastion.has_rsync().then_some(rsync)], |script| {
            lab.run("rm -rf d*/conf/* && sync").exits(0);
            let seconds = seconds(&bastion.lab, script.as_ref()?);
            lab.run("for copy in d*/conf; do diff -r site $copy || exit; done").exits(0);
            Some(seconds)
        });
    table::print("200 files to each of 20 devices, s", &NAMES, &results, NAMES[0]);
}

/// Empty files, a thousand to a folder. It takes minutes, so each size is run once.
fn many_files() {
    let results = [100_000, 1_000_000].map(|files: usize| {
        let lab = Lab::chain(3, &format!("tls.dir = 'certs'\n{NETWORK}"));
        lab.run("outernet certs net.toml").exits(0);
        let nodes = ["A", "B", "C"].map(|name| lab.up_node(name));
        eventually("C can be reached", || lab.run("outernet trace C").status == Some(0));
        for folder in 0..files / 1000 {
            let folder = lab.path(&format!("site/{folder}"));
            fs::create_dir_all(&folder).unwrap();
            (0..1000).for_each(|file| fs::write(folder.join(file.to_string()), "").unwrap());
        }
        lab.run("sync").exits(0);
        let seconds =
            seconds(&lab, "/usr/bin/time -f %M -o peak outernet push site C/conf --delete");
        let client = lab.read("peak").trim().parse::<f64>().unwrap() / 1024.0;
        [seconds, client, nodes[2].memory("VmHWM")]
    });
    let works =
        ["A first push of empty files, s", "The client's peak MiB", "The last node's peak MiB"];
    for (index, work) in works.into_iter().enumerate() {
        let columns = results.map(|result| vec![Sample::from(result[index])]);
        table::print(work, &["100,000", "1,000,000"], &columns, "100,000");
    }
}
