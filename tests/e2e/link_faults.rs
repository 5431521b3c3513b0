//! `faults`: links that are slowed or broken on purpose. Times here are only lower bounds.

use std::{
    io::{ErrorKind, Read},
    time::{Duration, Instant},
};

use crate::support::{Lab, chain, eventually};

const FAST: &str = "limits.heartbeat = '200ms'\nnodes.C.app.inbox = 'in'";

fn set_fault(lab: &Lab, fault: &str) {
    lab.set_network(&chain(
        3,
        &format!("faults = [{fault}]\n{FAST}\nnodes.C.apps.tcp.tcp = '@50'"),
    ));
}

fn time(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

#[test]
fn a_delay_covers_both_directions_whichever_end_names_it_and_trace_shows_where() {
    for end in ["B:2", "C:1"] {
        let lab = Lab::chain(
            3,
            &format!("faults = [{{ link = '{end}', delay = '150ms', jitter = '10ms' }}]"),
        );
        let nodes = lab.up();
        nodes.out.wait_for(", with a fault: delay 150ms, jitter 10ms\n");
        assert!(time(|| _ = lab.session(20, "A")) >= Duration::from_millis(280));
        let trace = lab.run("outernet trace --times C").exits(0);
        let times: Vec<f64> = trace
            .lines()
            .filter_map(|line| line.strip_suffix(" ms")?.rsplit(' ').next()?.parse().ok())
            .collect();
        assert!(times.len() == 3 && times[2] >= 280.0 && times[1] < times[2], "{trace}");
        let report = lab.run("outernet check net.toml").exits(0);
        assert!(report.contains(&format!("net.toml:5: note: the link from {end} to ")), "{report}");
    }
}

#[test]
fn a_reload_adds_and_lifts_a_fault_on_open_connections() {
    let lab = Lab::new();
    set_fault(&lab, "");
    let (nodes, target) = (lab.up(), lab.mock(50));
    let (mut session, mut stream) = (lab.session(0, "C"), lab.session_with(0, "stream", "C/tcp"));
    let mut far = target.accept();

    set_fault(&lab, "{ link = 'B:2', delay = '100ms' }");
    nodes.reload(1);
    assert!(time(|| session.ask("DATA\ndelayed.\n", &["100"])) >= Duration::from_millis(200));
    stream.say("one\n");
    far.hear(&["one"]);

    set_fault(&lab, "{ link = 'B:2', silent = true }");
    nodes.reload(2);
    stream.say("held\n");
    nodes.log.wait_for("the link to C is down");
    lab.run("outernet trace C").exits(1);
    set_fault(&lab, "{ link = 'B:2', silent = false }");
    nodes.reload(3);
    far.hear(&["held"]);
    eventually("the link is back", || lab.run("outernet trace C").status == Some(0));

    set_fault(&lab, "{ link = 'C:1', cut = true }");
    nodes.reload(4);
    for end in [&mut stream, &mut far] {
        assert_eq!(end.0.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
    assert!(
        lab.run("outernet trace --via @20 A").exits(1).ends_with("the link is cut by a fault\n")
    );
    lab.run("outernet trace C").exits(1);
    assert_eq!(lab.inbox("in"), ["delayed"]);
}

#[test]
fn a_rate_slows_a_file_and_a_link_that_breaks_is_crossed_by_resuming() {
    let lab = Lab::new();
    let network = |fault| {
        chain(
            3,
            &format!(
                "faults = [{{ link = 'A:2', {fault} }}]\nnodes.C.store = 'c'\nnodes.C.app.inbox = 'in'"
            ),
        )
    };
    lab.set_network(&network("rate = '2MB'"));
    let (nodes, content) = (lab.up(), "0123456789".repeat(100_000));
    lab.write("file", &content);
    assert!(time(|| _ = lab.run("outernet send C file").exits(0)) >= Duration::from_millis(490));

    lab.set_network(&network("break_after = '300KB'"));
    nodes.reload(1);
    lab.run("outernet send C file").exits(1);
    lab.run("outernet send --retry 1m C file").exits(0);
    assert!(lab.inbox("in") == [content.clone(), content]);
}

#[test]
fn a_bad_fault_is_refused_with_its_line() {
    for (fault, cause) in [
        ("{ link = 'Z:1', cut = true }", "there is no [nodes.Z]"),
        ("{ link = 'A:0', cut = true }", "A:0 is no link"),
        ("{ link = 'A:7', cut = true }", "A:7 is no link"),
        ("{ link = 'A:2', cut = true }, { link = 'B:1', delay = '1s' }", "has a fault already"),
        ("{ link = 'A:2', cut = true, silent = true }", "both `cut` and `silent`"),
        ("{ link = 'A:2', delay = 200 }", "such as \"200ms\""),
        ("{ link = 'A:2', rate = 0 }", "at least 1 byte"),
        ("{ link = 'A:2', drop = 1 }", "unknown key `drop`"),
        ("{ delay = '1s' }", "missing key `link`"),
    ] {
        Lab::chain(2, &format!("faults = [{fault}]"))
            .run("outernet check net.toml")
            .fails(2, &["net.toml:4:", cause]);
    }
}

#[test]
fn a_process_says_when_a_fault_is_for_another_to_apply() {
    let lab = Lab::chain(2, "faults = [{ link = 'B:1', cut = true }]");
    lab.up_node("A").log.wait_for("cut; only B applies it, and that does not run here");
}

#[test]
fn a_lossy_link_stalls_and_loses_nothing_and_a_rate_may_be_in_bits() {
    let lab = Lab::chain(2, "nodes.B.app.inbox = 'in'");
    let sound = lab.read("net.toml");
    let check = |keys: &str| {
        lab.write("net.toml", format!("faults = [{{ link = 'A:2', {keys} }}]\n{sound}"));
        let checked = lab.run("outernet check net.toml");
        checked.out + &checked.log
    };
    assert!(check("rate = '1Mb'").contains("read as 1000000 bytes a second"));
    assert!(check("loss = 0.02").contains("such as \"2%\""));
    let said = check("rate = '800Mbit/s', loss = '50%'");
    assert!(said.contains("rate 95.4 MiB/s, loss 50%") && !said.contains("read as"), "{said}");
    let _nodes = lab.up();
    lab.write("file", "x".repeat(100_000));
    assert!(time(|| _ = lab.run("outernet send B file").exits(0)) >= Duration::from_millis(600));
    assert!(lab.inbox("in") == [lab.read("file")]);
}
