//! `push` and `pull`.

mod crashes;
mod fleet;
mod random;

use std::{
    collections::BTreeMap,
    fs,
    os::unix::{ffi::OsStringExt, fs::MetadataExt},
    path::PathBuf,
};

use walkdir::WalkDir;

use crate::support::{Lab, Process, eventually};

/// The last node of a chain of three has a writable folder, and the same one to read.
pub(crate) const FOLDERS: &str = "nodes.C.apps.conf = { folder = 'conf', writable = true, from = ['A'] }\n\
    nodes.C.apps.read = { folder = 'conf', from = ['A'] }\n";

/// By path: the mode, the time, and the bytes of a file or the target of a link.
type Tree = BTreeMap<PathBuf, (u32, (i64, i64), Vec<u8>)>;

fn tree(lab: &Lab, folder: &str) -> Tree {
    let root = lab.path(folder);
    let read = |path: PathBuf| {
        let details = path.symlink_metadata().ok()?;
        let content = match fs::read_link(&path) {
            Ok(target) => target.into_os_string().into_vec(),
            Err(_) if details.is_file() => fs::read(&path).ok()?,
            Err(_) => Vec::new(),
        };
        let time = (details.mtime(), details.mtime_nsec());
        Some((path.strip_prefix(&root).unwrap().into(), (details.mode(), time, content)))
    };
    WalkDir::new(&root)
        .min_depth(1)
        .into_iter()
        .flatten()
        .filter_map(|it| read(it.into_path()))
        .collect()
}

#[track_caller]
fn assert_same(lab: &Lab, one: &str, other: &str) {
    let [one, other] = [one, other].map(|folder| tree(lab, folder));
    let differing: Vec<_> =
        one.keys().chain(other.keys()).filter(|path| one.get(*path) != other.get(*path)).collect();
    assert!(!one.is_empty() && differing.is_empty(), "{differing:?}");
}

#[test]
fn a_second_push_updates_in_place_and_keeps_modes() {
    let lab = Lab::chain(3, FOLDERS);
    let _nodes = lab.up();
    lab.run("mkdir -p site/empty && cd site && echo 1 > app.conf && echo k > key && chmod 600 key && ln -s key link").exits(0);
    assert_eq!(
        lab.run("outernet push site C/conf").exits(0),
        "C/conf: 4 changed, 0 deleted, 0 unchanged, 4 B sent\n"
    );
    assert_same(&lab, "site", "conf");

    lab.run("echo 22 > site/app.conf && rm site/link && echo own > conf/own.log").exits(0);
    let push =
        |flags: &str| lab.run(&format!("outernet push site/ C/conf --exclude '*.log' {flags}"));
    assert_eq!(
        push("--delete --dry-run").exits(0),
        "update app.conf\ndelete link\nC/conf: 1 would change, and 1 would be deleted\n"
    );
    assert_eq!(push("").exits(0), "C/conf: 1 changed, 0 deleted, 2 unchanged, 3 B sent\n");
    let lines = lab.json_lines("outernet push site C/conf --exclude '*.log' --delete --json", 0);
    assert!(lines[0]["deleted"] == 1 && lines[0]["ok"] == true, "{lines:?}");
    assert_eq!(lab.list("conf"), ["app.conf", "empty", "key", "own.log"]);

    // Only the content tells these two apart.
    lab.run("echo 33 > conf/app.conf && touch -r site/app.conf conf/app.conf").exits(0);
    assert!(push("").exits(0).contains(" 0 changed"));
    assert!(push("--checksum").exits(0).contains(" 1 changed"));
    assert_eq!(lab.read("conf/app.conf"), "22\n");

    lab.run("chmod 6755 site/key && outernet push site/key C/conf/bin/ && outernet push site/key C/conf/new").exits(0);
    assert_eq!(lab.run("stat -c %a conf/bin/key conf/new").exits(0), "755\n755\n");
    lab.run("outernet pull C/read/bin/key . && outernet pull C/read/new copy && cmp key copy")
        .exits(0);
    lab.run("outernet pull C/read back && outernet trace C/conf").exits(0);
    assert_same(&lab, "conf", "back");

    let sent = lab.run("outernet send -r C site");
    assert_eq!(
        sent.log.matches("carries no file modes; `outernet push` does").count(),
        1,
        "{sent:?}"
    );
}

#[test]
fn a_mistake_is_named_and_deletes_nothing() {
    let lab = Lab::chain(3, &format!("{FOLDERS}nodes.C.apps.web.tcp = '@50'"));
    let _nodes = lab.up();
    lab.run("mkdir -p site empty conf/full && touch site/full conf/full/file && mkfifo site/pipe conf/fifo && mkdir pipes && mkfifo pipes/one && ln -s full conf/current")
        .exits(0);
    let before = tree(&lab, "conf");
    for (arguments, status, wanted) in [
        ("push empty C/conf --delete", 1, "the source is empty; give --force"),
        ("push site C/conf", 1, "only --delete replaces that"),
        ("push site C/conf", 1, "pipe: left out"),
        ("push pipes C/conf --delete", 1, "the source is empty"),
        ("push site C/conf --delete --exclude full/", 1, "what is there is excluded"),
        ("push site C/conf/current/", 1, "a link is never followed"),
        ("push site/full C/conf/fifo", 1, "fifo is a device, a socket or a pipe"),
        ("push missing C/conf", 2, "missing: cannot be read"),
        ("push site C/conf/../up", 2, "cannot have"),
        ("push site C/conf --exclude '{a'", 2, "--exclude"),
        ("push site C/read", 1, "no `writable = true`"),
        ("push site C/conf --queue", 1, "store"),
        ("push site C/conf --via @10", 1, "takes nothing from B"),
        ("pull C/read/missing back", 1, "no such file or folder"),
        ("send C/conf net.toml", 1, "takes only `outernet push`"),
    ] {
        let run = lab.run(&format!("outernet {arguments}"));
        assert!(run.status == Some(status) && run.log.contains(wanted), "{arguments}: {run:?}");
        assert!(tree(&lab, "conf") == before, "{arguments}");
    }
    let (web, push) = (lab.mock(50), Process::spawn(lab.shell("outernet push site C/web")));
    let mut other = web.accept();
    other.say("SSH-2.0\n");
    push.wait().fails(1, &["is no `folder`"]);

    // What is too deep cannot be read, even by root.
    lab.run(&format!("mkdir -p deep/{} && touch deep/file", "a/".repeat(130))).exits(0);
    let run = lab.run("outernet push deep C/conf --delete");
    assert!(run.status == Some(1) && run.log.contains("nothing is deleted"), "{run:?}");
    assert_eq!(lab.list("conf"), ["a", "current", "fifo", "file", "full"]);
    lab.run("outernet push empty C/conf --delete --force").exits(0);
    assert!(tree(&lab, "conf").is_empty());

    lab.set_network("nodes.A = { address = '@0', apps.conf.folder = 'conf' }");
    lab.run("outernet check net.toml").fails(2, &["net.toml:1", "`folder` needs `from`"]);
}

#[test]
fn a_nodes_own_files_are_neither_served_nor_replaced() {
    let more = "tls.dir = 'certs'\nnodes.B.store = 'store'\nnodes.B.app = { folder = '.', writable = true, from = ['A'] }";
    let (lab, client) = (Lab::chain(2, more), Lab::new());
    lab.run("outernet certs net.toml && echo hello > plain").exits(0);
    let _nodes = lab.up();
    eventually("A reaches B", || lab.run("outernet trace B").status == Some(0));
    let run =
        |arguments: &str| client.run(&format!("outernet {arguments} --via {}", lab.address(0)));
    run("pull B all").exits(0);
    assert_eq!(client.list("all"), ["plain"]);
    run("pull B//net.toml .").fails(1, &["own files"]);
    let network = lab.read("net.toml");
    // The client leaves those of its own node alone too.
    lab.run("outernet push . B//copy --exclude copy").exits(0);
    assert_eq!(lab.list("copy"), ["plain"]);
    lab.run("outernet pull B//copy . --delete --exclude copy && rm -r copy").exits(0);
    client.write("all/net.toml", "broken");
    assert_eq!(run("push all B --delete").status, Some(1));
    client.run("rm all/net.toml").exits(0);
    run("push all B --delete").exits(0);
    assert!(
        lab.read("net.toml") == network && lab.list(".") == ["certs", "net.toml", "plain", "store"]
    );
}

#[test]
fn only_the_chunks_that_are_lacking_cross_the_link() {
    let lab = Lab::chain(3, &format!("{FOLDERS}nodes.A.ports.2.peer = '@50'"));
    let (link, _nodes) = (lab.forwarder(50, 11), lab.up());
    lab.run("mkdir site && head -c 8000000 /dev/urandom > site/big && truncate -s 1G sparse && echo end >> sparse").exits(0);
    let carried = |script: &str| {
        let before = link.carried();
        lab.run(script).exits(0);
        link.carried() - before
    };
    link.cut_after(6_000_000);
    lab.run("outernet push site C/conf").fails(1, &["was cut"]);
    assert!(!lab.path("conf/big").exists());
    // What was on its way at the cut is lost.
    assert!(carried("outernet push site C/conf") < 7_000_000);

    let insert = "(head -c 3000000 conf/big; echo new; tail -c +3000001 conf/big) > site/big";
    assert!(carried(&format!("{insert}; outernet push site C/conf")) < 500_000);
    assert!(carried("echo more >> site/big; outernet push site C/conf") < 500_000);
    assert_same(&lab, "site", "conf");
    assert!(carried("outernet push sparse C/conf") < 100_000);
    let details = lab.path("conf/sparse").metadata().unwrap();
    assert!(details.len() == (1 << 30) + 4 && details.blocks() < 1000);
}

#[test]
fn parts_of_a_file_that_move_or_repeat_are_taken_from_its_old_version() {
    const MB: usize = 1_000_000;
    let lab = Lab::chain(3, &format!("{FOLDERS}nodes.A.ports.2.peer = '@50'"));
    let (link, _nodes) = (lab.forwarder(50, 11), lab.up());
    let mut old = vec![0; 9 * MB];
    fastrand::Rng::with_seed(1).fill(&mut old);
    lab.write("conf/file", &old);
    let new = [&old[6 * MB..], b"new", &old[..3 * MB], &old[MB..5 * MB]].concat();
    lab.write("site/file", &new);
    lab.run("outernet push site C/conf").exits(0);
    assert!(fs::read(lab.path("conf/file")).unwrap() == new);
    assert!(link.carried() < MB, "{} bytes were carried", link.carried());
}

#[test]
fn pushes_to_one_folder_take_turns() {
    let lab = Lab::chain(3, FOLDERS);
    let _nodes = lab.up();
    for (source, file) in (0..4).flat_map(|source| (0..50).map(move |file| (source, file))) {
        lab.write(&format!("s{source}/{}", source * 10 + file), "x".repeat(source + 1));
    }
    lab.run("ls -d s? | xargs -P 4 -I {} outernet push {} C/conf --delete").exits(0);
    assert!((0..4).any(|source| tree(&lab, &format!("s{source}")) == tree(&lab, "conf")));
}

#[test]
#[ignore = "needs root, to be another user; run with --ignored"]
fn an_ordinary_user_resumes_a_read_only_file_and_deletes_nothing_after_a_failure() {
    let lab = Lab::chain(3, &format!("{FOLDERS}nodes.A.ports.2.peer = '@50'"));
    lab.run(
        "mkdir -p site/new site/shared conf/new conf/shared conf/old && touch site/new/f site/shared/f conf/old/f &&
         head -c 8000000 /dev/urandom > site/big && chmod 444 site/big && cp $(which outernet) . && chmod 755 . &&
         chown -R 1234:1234 conf && chown 0 conf/new && chmod 2755 conf/shared",
    )
    .exits(0);
    let last =
        "exec setpriv --reuid 1234 --regid 1234 --clear-groups ./outernet up net.toml --node C";
    let (link, _nodes) =
        (lab.forwarder(50, 11), [lab.up_node("A"), lab.up_node("B"), lab.start(last)]);
    link.cut_after(6_000_000);
    lab.run("outernet push site C/conf --delete").fails(1, &["was cut"]);
    let (before, run) = (link.carried(), lab.run("outernet push site C/conf --delete"));
    assert!(
        run.log.contains("new/f: cannot be changed") && run.log.contains("nothing is deleted"),
        "{run:?}"
    );
    assert!(link.carried() - before < 7_000_000 && lab.path("conf/old/f").exists());
    assert_eq!(
        lab.run("cmp site/big conf/big && stat -c %a conf/big conf/shared").exits(0),
        "444\n2755\n"
    );
}
