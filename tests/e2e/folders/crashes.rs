//! A transfer that is killed at any step, or meets a full disk.

use std::path::Path;

use super::{FOLDERS, Tree, assert_same, tree};
use crate::support::{Lab, Mounted, Process, eventually};

/// Two versions of a tree, with each kind of change between them.
const VERSIONS: &str = "mkdir -p old/to-file old/gone new/to-folder new/made &&
    head -c 600000 /dev/urandom > old/big && (echo front; cat old/big) > new/big &&
    head -c 1500000 /dev/urandom > new/made/fresh && chmod 600 new/made/fresh &&
    echo 1 | tee old/small old/to-folder old/gone/file old/to-file/file old/to-link > /dev/null &&
    echo 22 | tee new/small new/to-folder/file new/to-file > /dev/null && ln -s small new/to-link";

/// Each file is of one version, and nothing that both have is missing.
fn assert_whole(lab: &Lab, target: &str, case: &str) {
    let [old, new, now] = ["old", "new", target].map(|folder| tree(lab, folder));
    for (path, (mode, _, content)) in
        now.iter().filter(|(path, _)| !path.starts_with(".outernet-staging"))
    {
        let has = |version: &Tree| {
            version.get(path).is_some_and(|(old_mode, _, old)| (old_mode, old) == (mode, content))
        };
        let is_folder = mode & 0o170_000 == 0o040_000;
        assert!(is_folder || has(&old) || has(&new), "{case}: {path:?}");
    }
    assert!(
        ["big", "small", "to-link"].iter().all(|name| now.contains_key(Path::new(name))),
        "{case}"
    );
}

/// Kills `victim` at its first such system call, then at its second, and so on.
fn crash(victim: &str, calls: &[&str], command: &str) {
    let (source, target) =
        if command.starts_with("push") { ("site", "conf") } else { ("conf", "site") };
    let lab = Lab::chain(3, FOLDERS);
    lab.run(&format!("{VERSIONS} && cp -a new {source}")).exits(0);
    let _others: Vec<_> = ["A", "B", "C"]
        .iter()
        .filter(|name| **name != victim)
        .map(|name| lab.up_node(name))
        .collect();
    let command = format!("outernet {command} --delete");
    for call in calls {
        let mut crashes = 0;
        for step in 1.. {
            let case = format!("{victim} at {call} {step} of {command}");
            lab.run(&format!("rm -rf {target} && cp -a old {target}")).exits(0);
            let doomed = |command: &str| {
                let inject = format!("-e trace={call} -e inject={call}:signal=KILL:when={step}");
                Process::spawn(
                    lab.shell(&format!("exec strace -D -f -o /dev/null {inject} {command}")),
                )
            };
            let status = if victim == "client" {
                doomed(&command).wait().status
            } else {
                let mut node = doomed(&format!("outernet up net.toml --node {victim}"));
                eventually(&case, || {
                    node.has_ended() || lab.run("outernet trace C").status == Some(0)
                });
                lab.run(&command).status
            };
            assert_whole(&lab, target, &case);
            let _node = (victim != "client").then(|| lab.up_node(victim));
            eventually(&case, || lab.run("outernet trace C").status == Some(0));
            lab.run(&command).exits(0);
            assert_same(&lab, source, target);
            if status == Some(0) {
                break;
            }
            crashes += 1;
        }
        assert!(crashes > 0, "{victim} never made the call {call}");
    }
}

const OF_A_RECEIVER: [&str; 7] =
    ["pwrite64", "symlinkat", "syncfs", "/^renameat", "mkdirat", "unlinkat", "fchmod"];

#[test]
#[ignore = "needs strace; run with --ignored"]
fn a_node_that_is_killed_at_any_step_of_a_push_leaves_whole_files() {
    crash("C", &OF_A_RECEIVER, "push site C/conf");
}

#[test]
#[ignore = "needs strace; run with --ignored"]
fn a_client_that_is_killed_at_any_step_of_a_pull_leaves_whole_files() {
    crash("client", &OF_A_RECEIVER, "pull C/read site");
}

#[test]
#[ignore = "needs strace; run with --ignored"]
fn a_sender_or_a_relay_that_is_killed_at_any_step_leaves_whole_files() {
    crash("client", &["sendto"], "push site C/conf");
    crash("C", &["pread64"], "pull C/read site");
    crash("B", &["sendto"], "push site C/conf");
}

#[test]
#[ignore = "needs root or sudo, to mount a small disk; run with --ignored"]
fn a_full_disk_leaves_the_old_files_and_gives_its_room_back() {
    let lab = Lab::chain(3, FOLDERS);
    let disk = Mounted::on(&lab, "conf", "-t tmpfs -o size=700k,mode=777 none");
    lab.run(&format!("{VERSIONS} && cp -a old/* conf")).exits(0);
    let _nodes = lab.up();
    for size in ["700k", "1500k", "2400k"] {
        assert!(disk.as_root(&format!("mount -o remount,size={size} conf")));
        lab.run("outernet push new C/conf --delete").fails(1, &["no space left"]);
        assert_same(&lab, "old", "conf");
    }
    assert!(disk.as_root("mount -o remount,size=4m conf"));
    lab.run("outernet push new C/conf --delete").exits(0);
    assert_same(&lab, "new", "conf");
}
