//! How a program is stopped, with all that it has started.

use std::fs;

use rustix::process::Signal;

use crate::{
    calls::with_shell,
    support::{Lab, Process, eventually},
};

/// Waits for the end of the process whose id is in `file`. An orphan may stay as a zombie.
#[track_caller]
fn wait_until_gone(lab: &Lab, file: &str) {
    let stat = format!("/proc/{}/stat", lab.read(file).trim());
    eventually(&format!("{file} has gone"), || {
        fs::read_to_string(&stat).ok().is_none_or(|stat| stat.contains(") Z "))
    });
}

#[test]
fn ctrl_c_on_call_lets_every_trap_run_and_then_kills_what_is_left() {
    let lab = with_shell("limits.exec_timeout = '1h'");
    let _nodes = lab.up();
    lab.write(
        "tidy",
        "trap 'echo bye; : > $1.tidied; exit' TERM; echo $$ > $1; echo ready; sleep 600 & wait",
    );
    lab.write("deaf", "trap '' TERM; echo $$ > $1; echo ready; exec sleep 600");
    lab.write(
        "script",
        "sh tidy child & setsid sh tidy detached & sh deaf stubborn & setsid sh deaf hidden &\n\
         exec sh tidy main",
    );
    let call = "exec env --default-signal=INT outernet call C/run script";
    let call = Process::spawn(lab.shell(call));
    call.out.wait_for_nth(5, "ready");
    call.signal(Signal::INT);
    for name in ["main", "child", "detached"] {
        wait_until_gone(&lab, name);
        assert!(lab.path(&format!("{name}.tidied")).exists(), "the trap of {name} did not run");
    }
    wait_until_gone(&lab, "stubborn");
    wait_until_gone(&lab, "hidden");
}

#[test]
fn a_process_that_holds_a_calls_output_open_is_named_as_the_cause() {
    let lab = with_shell("limits.exec_timeout = '2s'");
    let _nodes = lab.up();
    lab.write("script", "sleep 600 & echo $! > sleeper");
    let cause = "sh exited with status 0, but a process that it started still held its output open";
    lab.run("outernet call C/run script").fails(255, &[cause]);
    wait_until_gone(&lab, "sleeper");
}
