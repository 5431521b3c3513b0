//! The node as a process: its programs, signals, output and inbox folder.

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::TcpStream,
    os::unix::net::UnixDatagram,
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::{
    applications::exec,
    signals::in_mid_body,
    support::{Lab, Mounted, Process, TIMEOUT, eventually},
};

const INBOX: &str = "nodes.B.app.inbox = \"in\"";
/// Shell for waiting until the test has made the file `go`, or has ended.
const UNTIL_GO: &str = "until [ -e go ] || [ ! -e job ]; do sleep 0.02; done";

fn wait_for_text(lab: &Lab, file: &str, text: &str) {
    let holds = || fs::read_to_string(lab.path(file)).is_ok_and(|all| all.contains(text));
    eventually(&format!("{file} has {text:?}"), holds);
}

#[test]
fn a_replacement_sweeps_dead_files_and_leaves_that_of_a_draining_node() {
    let lab = Lab::chain(2, &format!("{INBOX}\nlimits.drain_timeout = \"1h\""));
    let old = lab.up();
    let mut client = in_mid_body(&lab);
    old.signal(Signal::TERM);
    eventually("the ports are free", || {
        [0, 2, 10, 11].iter().all(|&port| TcpStream::connect(lab.address(port)).is_err())
    });
    for dead in ["in/.outernet-B-dead.part", "in/.outernet.claim.part"] {
        lab.write(dead, "");
    }
    let _new = lab.up();
    client.ask(".\n", &["100"]);
    old.wait().exits(0);
    assert_eq!((lab.list("in").len(), lab.inbox("in")), (1, vec!["x".repeat(100_000)]));
}

#[test]
fn an_inbox_that_cannot_be_written_stops_the_start_and_a_full_one_warns() {
    let lab = Lab::chain(2, INBOX);
    let unprivileged = "$([ $(id -u) = 0 ] && echo setpriv --bounding-set=-dac_override)";
    lab.run(&format!("mkdir -m 555 in; {unprivileged} outernet up net.toml"))
        .fails(1, &["B: cannot use", "in as an inbox: permission denied"]);
    let full = lab.start("chmod 755 in; ulimit -f 0; exec outernet up net.toml");
    full.log.wait_for("takes no message for now: file too large");
    assert_eq!(lab.list("in"), [""; 0]);
}

/// Thaws when dropped, since not even SIGKILL ends a process that waits for a frozen disk.
struct Frozen<'a>(&'a Mounted<'a>);

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        self.0.fsfreeze("--unfreeze");
    }
}

#[test]
#[ignore = "needs root or sudo, exfat-fuse and exfatprogs; run with --ignored"]
fn an_inbox_works_with_no_hard_links() {
    let lab = Lab::chain(2, INBOX);
    let _disk = Mounted::new(&lab, "mkfs.exfat $1 > /dev/null", "mount.exfat-fuse $1 in");
    lab.run("touch in/a; ! ln in/a in/b && rm in/a").exits(0);
    let _nodes = lab.up();
    in_mid_body(&lab).ask(".\nDATA\nsmall.\n", &["100", "100"]);
    assert_eq!(lab.inbox("in"), ["x".repeat(100_000), "small".into()]);
    assert_eq!(lab.list("in").len(), 2);
}

#[test]
#[ignore = "needs root or sudo, to freeze a file system of its own; run with --ignored"]
fn a_frozen_inbox_holds_up_only_its_own_senders() {
    let lab = Lab::new();
    let network = |wait| {
        format!(
            "links = [[\"A:2\", \"B:1\"], [\"A:3\", \"C:1\"]]\nnodes.A.address = \"@0\"\n{INBOX}\n\
             nodes.B.address = \"@10\"\nnodes.C.address = \"localhost:%20\"\n\
             nodes.C.app.inbox = \"other\"\nlimits.delivery_timeout = \"{wait}\""
        )
    };
    lab.set_network(&network("1h"));
    let disk =
        Mounted::new(&lab, "mkfs.ext4 -q $1", "mount $1 in; rmdir in/lost+found; chmod 777 in");
    let nodes = lab.start("exec outernet up net.toml --admin @80");
    // Each of these leaves a file to be removed, and there are more of them than runtime threads.
    let cores = std::thread::available_parallelism().unwrap().get();
    let quitters: Vec<_> = (0..cores * 2).map(|_| in_mid_body(&lab)).collect();
    eventually("all have files", || lab.list("in").len() == quitters.len());
    let frozen = Frozen(&disk);
    assert!(disk.fsfreeze("--freeze"));
    drop(quitters);
    let mut senders: Vec<_> = (0..520).map(|_| lab.session(10, "B")).collect();
    senders.iter_mut().for_each(|sender| sender.say("DATA\nwaits.\n"));
    let series = r#"commands_total{command="DATA",node="B",port="0"}"#;
    eventually("all have been read", || lab.metric(series) == senders.len());

    lab.session(0, "A").ask("DATA\nprinted.\n", &["101"]);
    lab.session(0, "C").ask("DATA\ndialled by name.\n", &["100"]);
    lab.set_network(&network("1s"));
    nodes.reload(1);
    lab.session(10, "B").ask("DATA\nnever.\n", &["402 B:0 -- the disk is not answering"]);

    drop(frozen);
    senders.iter_mut().for_each(|sender| sender.hear(&["101"]));
    eventually("no unfinished file is left", || lab.list("in").len() == senders.len());
    assert_eq!(lab.inbox("in"), ["waits"; 520]);
}

#[test]
fn messages_wait_for_a_program_on_disk() {
    let lab = exec(&format!("{UNTIL_GO}; wc -c >> sizes"), "");
    let nodes = lab.up();
    let (before, message) = (nodes.descriptors(), format!("DATA\n{}.\n", "x".repeat(12_000)));
    let mut senders: Vec<_> = (0..100).map(|_| lab.session(10, "B")).collect();
    senders.iter_mut().for_each(|sender| sender.say(&message));
    eventually("each has a socket and a file", || nodes.descriptors() >= before + 200);
    lab.write("go", "");
    senders.iter_mut().for_each(|sender| sender.hear(&["101"]));
    assert_eq!(lab.read("sizes"), "12000\n".repeat(100));
}

#[test]
fn large_messages_that_wait_for_a_program_take_little_memory() {
    let lab = exec(UNTIL_GO, "");
    let nodes = lab.start("exec outernet up net.toml --admin @80");
    let (before, message) = (nodes.memory("VmRSS"), format!("DATA\n{}.\n", "x".repeat(400 << 10)));
    let mut senders: Vec<_> = (0..400).map(|_| lab.session(10, "B")).collect();
    senders.iter_mut().for_each(|sender| sender.say(&message));
    let series = r#"received_bytes_total{node="B",port="0"}"#;
    eventually("all have been read", || lab.metric(series) >= senders.len() * message.len());
    lab.write("go", "");
    senders.iter_mut().for_each(|sender| sender.hear(&["101"]));
    let grown = nodes.memory("VmHWM") - before;
    assert!(grown < 32.0, "{grown} MiB");
}

#[test]
fn signals_are_caught_during_the_first_load() {
    let lab = Lab::chain(1, "");
    let loading = || {
        lab.run("rm -f slow.toml; mkfifo slow.toml").exits(0);
        let node = Process::spawn(lab.shell("exec outernet up slow.toml"));
        // This opens once the node has begun to read.
        (node, File::options().write(true).open(lab.path("slow.toml")).unwrap())
    };
    let (node, _never_written) = loading();
    node.stop().exits(0);

    let (node, mut file) = loading();
    node.signal(Signal::HUP);
    lab.run("cp net.toml new; mv new slow.toml").exits(0);
    file.write_all(lab.read("net.toml").as_bytes()).unwrap();
    drop(file);
    node.log.wait_for("reloaded: 1 node");

    // Nor does a reload that hangs keep it from stopping.
    lab.run("rm slow.toml; mkfifo slow.toml").exits(0);
    node.signal(Signal::HUP);
    let _never_written = File::options().write(true).open(lab.path("slow.toml")).unwrap();
    node.stop().exits(0);
}

/// A node on a terminal of its own, logging to the file `log`.
struct OnTerminal {
    terminal: Option<Process>,
    node: Pid,
}

impl OnTerminal {
    /// `line` is what is typed there, with `sh node` for the node.
    fn start(lab: &Lab, line: &str) -> Self {
        lab.write("node", "echo $$ > pid; exec outernet up net.toml 2> log");
        // The terminal must not inherit the ignored SIGHUP of `nohup cargo test`.
        let script =
            format!("SHELL=/bin/sh exec env --default-signal=HUP script -qec '{line}' /dev/null");
        let terminal = Some(Process::spawn(lab.shell(&script)));
        wait_for_text(lab, "log", "listening");
        Self { terminal, node: Pid::from_raw(lab.read("pid").trim().parse().unwrap()).unwrap() }
    }

    fn close_terminal(&mut self) {
        self.terminal = None;
    }
}

impl Drop for OnTerminal {
    fn drop(&mut self) {
        _ = kill_process(self.node, Signal::KILL);
    }
}

#[test]
fn sighup_reloads_until_the_terminal_closes_on_a_foreground_node() {
    for line in ["exec sh node", "sh node; true", "set -m; sh node; true"] {
        let lab = Lab::chain(1, "");
        let mut up = OnTerminal::start(&lab, line);
        kill_process(up.node, Signal::HUP).unwrap();
        wait_for_text(&lab, "log", "reloaded");
        lab.session(0, "A");
        up.close_terminal();
        wait_for_text(&lab, "log", "stopped");
        assert!(TcpStream::connect(lab.address(0)).is_err());
    }
}

#[test]
fn a_node_under_nohup_or_in_the_background_outlives_its_terminal() {
    for line in ["exec nohup sh node", "set -m; sh node & wait", "setsid -w sh node; true"] {
        let lab = Lab::chain(1, "");
        let mut up = OnTerminal::start(&lab, line);
        up.close_terminal();
        kill_process(up.node, Signal::HUP).unwrap();
        wait_for_text(&lab, "log", "reloaded");
        lab.session(0, "A");
    }
}

#[test]
fn a_program_has_no_terminal_and_the_usual_limit_on_open_files() {
    let lab = exec("ulimit -S -n > limit; read answer < /dev/tty || exit 7", "");
    let _up = OnTerminal::start(&lab, "ulimit -S -n 321; exec sh node");
    lab.session(10, "B").ask("DATA\n.\n", &["402 B:0 -- sh exited with status 7"]);
    assert_eq!(lab.read("limit"), "321\n");
}

#[test]
fn a_line_of_a_program_is_not_split_by_a_message_or_by_the_log() {
    let lab = exec(
        &format!("printf o; printf e >&2; echo > began; {UNTIL_GO}; printf ut; printf rr >&2"),
        "",
    );
    let nodes = lab.up();
    let mut client = lab.session(0, "B");
    client.say("DATA\n.\n");
    wait_for_text(&lab, "began", "\n");
    lab.session(0, "A").ask("DATA\nfirst.\n", &["101"]);
    nodes.reload(1);
    lab.write("go", "");
    client.hear(&["100"]);
    lab.session(0, "A").ask("DATA\nlast.\n", &["101"]);
    let finished = nodes.stop();
    assert!(finished.log.contains("\nerr\n"), "{}", finished.log);
    assert!(finished.out.contains("\nfirst\nout\n--- A got 4 bytes"), "{}", finished.out);
}

#[test]
fn a_long_message_is_not_torn_by_programs_or_the_log_in_the_same_pipe() {
    let lab = exec("echo > began; seq 50000; seq 1000 >&2", "");
    lab.run("mkfifo pipe").exits(0);
    let nodes = Process::spawn(lab.shell("RUST_LOG=debug exec outernet up net.toml > pipe 2>&1"));
    let (mut pipe, mut all) = (File::open(lab.path("pipe")).unwrap(), String::new());
    let mut read_until = |text| {
        while !all.contains(text) {
            assert_eq!((&mut pipe).take(1).read_to_string(&mut all).unwrap(), 1, "{all}");
        }
    };
    read_until("listening");
    let (mut printed, body) = (lab.session(0, "A"), "x".repeat(2_000_000));
    printed.say(format!("DATA\n{body}.\n"));
    read_until("--- A got");
    let mut program = lab.session(0, "B");
    program.say("DATA\n.\n");
    wait_for_text(&lab, "began", "\n");
    let reader = std::thread::spawn(move || pipe.read_to_string(&mut all).map(|_| all).unwrap());
    printed.hear(&["101"]);
    program.hear(&["100"]);
    nodes.stop().exits(0);
    let all = reader.join().unwrap();
    assert!(all.lines().any(|line| line == body), "the message is torn");
    let last_lines = all.lines().filter_map(|line| line.parse().ok()).filter(|&n: &u32| n > 1000);
    assert!(last_lines.eq(1001..=50_000), "the program's lines are torn");
}

#[test]
fn output_passes_unchanged_in_flat_memory_and_its_loss_is_not_confirmed() {
    let lab = Lab::chain(1, r#"nodes.A.app.exec = ["cat"]"#);
    let node = lab.start("exec outernet up net.toml > out");
    wait_for_text(&lab, "out", "Try:");
    lab.run("head -c 80000000 /dev/urandom > big; outernet send A big").exits(0);
    lab.run("tail -c 80000000 out | cmp - big").exits(0);
    assert!(node.memory("VmHWM") < 64.0);
    drop(node);

    let _node = lab.start("exec outernet up net.toml > /dev/full");
    let lost = "401 A:0 -- cat succeeded, but its output may be lost: cannot write to standard*";
    lab.session(0, "A").ask("DATA\nlost.\n", &[lost]);
}

#[test]
fn a_blocked_standard_error_holds_up_no_program() {
    let lab = exec("head -c 10000000 /dev/zero >&2", "");
    lab.run("mkfifo pipe").exits(0);
    let nodes = Process::spawn(lab.shell("exec outernet up net.toml 2> pipe"));
    let _never_read = File::open(lab.path("pipe")).unwrap();
    nodes.out.wait_for("Try:");
    lab.session(0, "B").ask("DATA\n.\nDATA\n.\n", &["100", "100"]);
    nodes.stop().exits(0);
}

#[test]
fn in_a_json_log_each_line_of_a_program_is_an_event() {
    let lab = exec(r#"printf 'say "hi"\n\377 cut' >&2; echo result; exit 1"#, "");
    let nodes = lab.start("exec outernet up net.toml --log-format json");
    lab.session(0, "B").ask("DATA\n.\n", &["402*"]);
    let finished = nodes.stop();
    let events = finished.log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let of_program = events.filter(|event| event["program"] == "sh" && event["node"] == "B");
    let said: Vec<_> = of_program.map(|event| event["message"].clone()).collect();
    assert_eq!(said, ["say \"hi\"", "\u{fffd} cut"]);
    assert!(finished.out.contains("\nresult\n"), "{}", finished.out);
}

#[test]
fn what_a_program_leaves_running_holds_no_reply_and_is_still_heard() {
    let lab = exec(&format!("({UNTIL_GO}; echo later) & echo now"), "");
    let nodes = lab.up();
    lab.session(0, "B").ask("DATA\n.\n", &["100"]);
    nodes.out.wait_for("now\n");
    lab.write("go", "");
    nodes.out.wait_for("later\n");
}

#[test]
#[ignore = "needs user namespaces; run with --ignored"]
fn as_pid_1_it_reaps_orphans_and_keeps_statuses_and_signals() {
    const AS_PID_1: &str = "exec unshare -Urpf --mount-proc --kill-child outernet up";
    // The orphan's entry in /proc goes only when it is reaped.
    let job =
        "orphan=$(sh -c 'sleep 0.05 & echo $!'); while [ -e /proc/$orphan ]; do sleep 0.02; done
               code=$(cat); case $code in HUP|TERM) kill -$code 1;; *) exit $code;; esac";
    let lab = exec(job, "limits.exec_timeout = \"60s\"");
    let nodes = lab.start(&format!("{AS_PID_1} net.toml"));
    let mut client = lab.session(10, "B");
    for _ in 0..10 {
        client.ask("DATA\n0.\nDATA\n3.\n", &["101", "402 B:0 -- sh exited with status 3"]);
    }
    client.ask("DATA\nHUP.\n", &["101"]);
    nodes.log.wait_for("reloaded");
    client.ask("DATA\nTERM.\n", &["101"]);
    assert!(nodes.log.wait_for("stopped").ends_with("stopped\n"));
    nodes.wait().exits(0);
    lab.run(&format!("{AS_PID_1} absent.toml")).fails(2, &["absent.toml"]);
}

#[test]
fn a_service_manager_hears_of_each_state_from_the_node_alone() {
    let lab = exec("[ -z \"$NOTIFY_SOCKET\" ]", "");
    let manager = UnixDatagram::bind(lab.path("manager")).unwrap();
    manager.set_read_timeout(Some(TIMEOUT)).unwrap();
    let hear = || {
        let mut state = [0; 100];
        let length = manager.recv(&mut state).unwrap();
        String::from_utf8_lossy(&state[..length]).into_owned()
    };
    let nodes = Process::spawn(lab.shell("NOTIFY_SOCKET=$PWD/manager exec outernet up net.toml"));
    assert_eq!(hear(), "READY=1\n");
    lab.session(0, "B").ask("DATA\n.\n", &["100"]);
    for _good_then_bad in 0..2 {
        nodes.signal(Signal::HUP);
        assert!(hear().starts_with("RELOADING=1\nMONOTONIC_USEC="));
        assert_eq!(hear(), "READY=1\n");
        lab.set_network("oops");
    }
    nodes.stop().exits(0);
    assert_eq!(hear(), "STOPPING=1\n");
}
