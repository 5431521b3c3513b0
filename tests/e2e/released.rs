//! Today's build beside the released ones, which `.ci/released` builds from git history.

mod mixed;
mod stored;

use std::{collections::BTreeSet, path::Path, sync::LazyLock};

use crate::{
    folders::FOLDERS,
    sealed::{self, exchange_during, wait_for_links},
    streams::joined,
    support::{LAST_COMMIT, Lab, Process, build_released, chain, eventually},
};

/// The binary of the release that has only ordinary messages.
pub(crate) static FIRST_RELEASE: LazyLock<String> =
    LazyLock::new(|| build_released("2730e12", &[]).unwrap());

static LAST_RELEASE: LazyLock<String> = LazyLock::new(|| build_released(LAST_COMMIT, &[]).unwrap());

fn releases() -> [&'static str; 2] {
    [&FIRST_RELEASE, &LAST_RELEASE]
}

pub(crate) fn up_with(lab: &Lab, program: &str, arguments: &str) -> Process {
    lab.start(&format!("exec {program} up net.toml {arguments}"))
}

#[test]
#[ignore = "needs the git history; run with --ignored"]
fn old_and_new_nodes_share_a_chain_and_old_certificates() {
    let transports = |released| ["", "tls.dir = 'certs'"].map(|tls| (released, tls));
    for (released, tls) in releases().into_iter().flat_map(transports) {
        for [old, new] in [["A C", "B D"], ["B D", "A C"], ["C D", "A B"]] {
            let lab = Lab::chain(4, &format!("nodes.D.app.inbox = 'in'\n{tls}"));
            if !tls.is_empty() {
                lab.run(&format!("{released} certs net.toml")).exits(0);
            }
            let flags = |names: &str| format!("--node {}", names.replace(' ', " --node "));
            let _nodes = [
                up_with(&lab, released, &flags(old)),
                lab.start(&format!("exec outernet up net.toml {}", flags(new))),
            ];
            lab.connect(0).ask(
                "VIA:\nTO:D\nDATA\none.\nDATA\ntwo.\nTO:Z\nTO:C\nQUIT\n",
                &["100", "100 A:2 B:2 C:2 D:0", "100", "100", "301 A", "100 A:2 B:2 C:0", "200"],
            );
            assert_eq!(lab.inbox("in"), ["one", "two"]);
            lab.run("head -c 3000000 /dev/urandom > big").exits(0);
            for sender in ["outernet", released] {
                assert!(lab.run(&format!("{sender} send D big")).exits(0).contains("to D"));
                lab.run("cmp big in/$(ls in | tail -1)").exits(0);
            }
            assert_eq!(lab.list("in").len(), 4);
        }
    }
}

#[test]
#[ignore = "needs the git history; run with --ignored"]
fn the_old_send_understands_a_new_nodes_refusals() {
    for released in releases() {
        let lab = Lab::chain(3, "nodes.B.app.exec = ['false']\nlimits.message = 100");
        let _nodes = lab.start("exec outernet up net.toml --node A --node B");
        for (rest, words) in [
            ("Z < /dev/null", "(301)"),
            ("C < /dev/null", "(400)"),
            ("B < /dev/null", "(402)"),
            ("B < /dev/zero", "(403)"),
        ] {
            lab.run(&format!("{released} send {rest}")).fails(1, &[words]);
        }
    }
}

#[test]
#[ignore = "needs the git history; run with --ignored"]
fn an_old_inbox_is_kept_and_continued() {
    for released in releases() {
        let lab = Lab::chain(2, "nodes.B.app.inbox = 'in'");
        let old = up_with(&lab, released, "");
        lab.session(0, "B").ask("DATA\nold.\n", &["100"]);
        let _unfinished = crate::signals::in_mid_body(&lab);
        drop(old);
        let _new = lab.up();
        lab.session(0, "B").ask("DATA\nnew.\n", &["100"]);
        assert_eq!(lab.inbox("in"), ["old", "new"]);
        let shape = |name: &String| name.replace(|c: char| c.is_ascii_digit(), "0");
        let shapes: Vec<_> = lab.list("in").iter().map(shape).collect();
        assert_eq!(shapes, ["00000000T000000.000000Z-A-B"; 2]);
    }
}

#[test]
#[ignore = "needs the git history; run with --ignored"]
fn old_network_files_give_the_same_routes_and_exit_status() {
    let lab = Lab::new();
    for (old, count) in releases().into_iter().zip([7, 10]) {
        let files = std::fs::read_dir(Path::new(old).with_file_name("../tree/config")).unwrap();
        let files: Vec<_> = (files.map(|entry| entry.unwrap().path()))
            .filter(|path| path.extension().is_some_and(|extension| extension == "toml"))
            .collect();
        assert_eq!(files.len(), count);
        for file in files {
            let run = |program: &str, command| lab.run(&format!("{program} {command} {file:?}"));
            assert_eq!(run("outernet", "routes").exits(0), run(old, "routes").exits(0));
            assert_eq!(run("outernet", "check").status, run(old, "check").status, "{file:?}");
        }
    }
}

#[test]
#[ignore = "needs the git history; run with --ignored"]
fn every_released_metric_series_and_flag_is_still_there() {
    let series = |program: &str, more: &str| -> BTreeSet<String> {
        let lab = Lab::chain(2, more);
        if more.contains("tls") {
            lab.run("outernet certs net.toml").exits(0);
        }
        let _nodes = lab.start(&format!("exec {program} up net.toml --admin @80"));
        let name = |line: &str| match line.starts_with("# TYPE") {
            true => Some(line.into()),
            false => (!line.starts_with('#')).then(|| line.rsplit_once(' ').unwrap().0.into()),
        };
        lab.get("/metrics").lines().filter_map(name).collect()
    };
    let flags = |program: &str| -> BTreeSet<String> {
        let script = Lab::new().run(&format!("{program} completions fish")).exits(0);
        let flag = |line: &str| {
            let command = line.split("using_subcommand ").nth(1)?.split(['"', ';']).next()?;
            Some(format!("{command} --{}", line.split(" -l ").nth(1)?.split(' ').next()?))
        };
        script.lines().filter_map(flag).collect()
    };
    let with_stores = "nodes.A.store = 'a'\nnodes.B.outbound = true\ntls.dir = 'certs'";
    for [old, new] in [
        [&FIRST_RELEASE, "outernet"].map(|program| series(program, "")),
        [&LAST_RELEASE, "outernet"].map(|program| series(program, with_stores)),
        [&FIRST_RELEASE, "outernet"].map(flags),
        [&LAST_RELEASE, "outernet"].map(flags),
    ] {
        assert!(old.len() > 20, "{old:?}");
        assert_eq!(old.difference(&new).collect::<Vec<_>>(), [&""; 0]);
    }
}

#[test]
#[ignore = "needs the git history; run with --ignored"]
fn an_old_relay_gets_a_new_nodes_402_at_the_end_of_the_body() {
    let lab = Lab::chain(3, "nodes.C.app.inbox = 'in'");
    let _nodes = [
        up_with(&lab, &FIRST_RELEASE, "--node A"),
        lab.start("ulimit -f 100; exec outernet up net.toml --node B --node C"),
    ];
    lab.run("head -c 30000000 /dev/zero | outernet send C").fails(1, &["at C", "(402)"]);
}

#[test]
#[ignore = "needs the git history; run with --ignored"]
fn a_relay_of_the_last_release_carries_seals_and_cannot_end_one() {
    let lab = sealed::sealed("");
    let _ends = ["A", "C"].map(|name| lab.up_node(name));
    lab.set_network(&sealed::NETWORK.replace(", sealed = true", ""));
    let [first, _second] = ["R1", "R2"].map(|name| {
        let relay = up_with(&lab, &LAST_RELEASE, &format!("--node {name}"));
        wait_for_links(&lab, name);
        relay
    });
    eventually("A reaches C", || lab.run("outernet trace C").out.contains(" R1 "));
    lab.run("head -c 3000000 /dev/urandom > big; outernet send C big && cmp big in/*").exits(0);
    assert_eq!(lab.run("echo 'echo $OUTERNET_FROM' | outernet call C/run").exits(0), "A\n");
    lab.run("echo no | outernet send R1").fails(1, &["it cannot open a seal; upgrade it", "(400)"]);
    exchange_during(&mut joined(&lab, &lab.mock(50)), || drop(first));
}

#[test]
#[ignore = "needs the git history; run with --ignored"]
fn a_relay_of_the_last_release_carries_pushes_and_pulls() {
    let stores = "nodes.A.store = 'a'\nnodes.C.store = 'c'";
    let lab = Lab::chain(3, stores);
    let _relay = up_with(&lab, &LAST_RELEASE, "--node B");
    lab.set_network(&chain(3, &format!("{FOLDERS}{stores}")));
    let _first = lab.up_node("A");
    lab.run("mkdir site && head -c 3000000 /dev/urandom > site/big").exits(0);
    assert!(lab.run("outernet push site C/conf --queue").exits(0).contains("queued"));
    let _last = lab.up_node("C");
    eventually("it arrives", || lab.run("diff -r site conf").status == Some(0));
    lab.run("echo more >> site/big && outernet push site C/conf && outernet pull C/read back")
        .exits(0);
    lab.run("diff -r site back").exits(0);
}
