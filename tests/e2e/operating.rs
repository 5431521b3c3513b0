//! What an operator needs: health, JSON logs, completions and the man page.

use std::fs;

use serde_json::Value;

use crate::support::{Lab, Process, in_repository};

#[test]
fn healthy_means_listening_whatever_the_neighbours_do() {
    let lab = Lab::chain(2, "");
    lab.run("outernet health --admin @80").fails(1, &["is not healthy", "refused"]);
    let node = lab.start("exec outernet up net.toml --node A --admin @80");
    assert_eq!(lab.run("outernet health --admin @80").exits(0), "ok\n");
    lab.connect(80).ask("POST /healthz HTTP/1.1\r\n\r\n", &["HTTP/1.1 405*"]);
    lab.connect(80).ask("\x00nonsense\r\n\r\n", &["HTTP/1.1 400*"]);
    lab.run("outernet health --admin @0").fails(1, &["it answered `300"]);
    lab.run("outernet up net.toml --node B --admin @80")
        .fails(1, &["--admin cannot listen", "in use"]);
    node.stop().exits(0);
}

#[test]
fn json_logs_have_one_object_for_each_line() {
    let lab = Lab::chain(2, "");
    let node = lab.start("exec outernet up net.toml --node A --log-format json");
    lab.connect(0).ask("TO:B\n", &["400"]);
    let lines: Vec<Value> =
        node.stop().log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let warning = lines.iter().find(|line| line["level"] == "WARN").unwrap();
    assert_eq!((&warning["node"], &warning["port"]), (&"A".into(), &2.into()));
}

#[test]
fn completions_and_the_man_page_know_the_subcommands() {
    let lab = Lab::new();
    let complete = "outernet completions bash > c; bash -c '. ./c; COMP_WORDS=(outernet tr); COMP_CWORD=1; _outernet outernet tr outernet; echo $COMPREPLY'";
    assert_eq!(lab.run(complete).exits(0), "trace\n");
    let page = lab.run("outernet man").exits(0);
    assert!(
        [".TH outernet 1", ".SS replay", "\\-\\-offline"].iter().all(|part| page.contains(part)),
        "{page}"
    );
}

#[test]
fn an_empty_variable_counts_as_unset() {
    let lab = Lab::chain(1, "");
    let _node = lab.start("OUTERNET_ADMIN= OUTERNET_LOG_FORMAT= exec outernet up net.toml");
    // Parsing gets as far as the next argument, and nothing is dialled.
    for command in ["OUTERNET_VIA= outernet trace", "OUTERNET_VIA= outernet send"] {
        lab.run(command).fails(2, &["required arguments were not provided"]);
    }
    lab.run("OUTERNET_LOG_FORMAT=xml outernet up net.toml").fails(2, &["invalid value 'xml'"]);
}

#[test]
fn only_a_level_in_rust_log_makes_the_log_quieter() {
    let lab = Lab::chain(1, "");
    let log = |value| {
        let node =
            Process::spawn(lab.shell(&format!("RUST_LOG='{value}' exec outernet up net.toml")));
        node.out.wait_for("Try:");
        lab.session(0, "A");
        let log = node.stop().log;
        ["in RUST_LOG means nothing", "listening", "TO:A"].map(|text| log.contains(text))
    };
    for (value, shown) in [
        ("verbose", [true, true, false]),
        ("outernet=loud", [true, true, false]),
        ("verbose, DEBUG", [true, true, true]),
        ("", [false, true, false]),
        ("another_program=debug", [false, true, false]),
        ("outernet::node", [false, true, true]),
        ("warn", [false, false, false]),
        ("off", [false, false, false]),
    ] {
        assert_eq!(log(value), shown, "{value}");
    }
}

#[test]
fn the_unit_waits_for_readiness_and_lets_programs_compile_code() {
    let unit = fs::read_to_string(in_repository("packaging/outernet@.service")).unwrap();
    let sets = |key| unit.lines().any(|line| line.starts_with(key));
    assert!(sets("Type=notify") && !sets("MemoryDenyWriteExecute") && !sets("ProcSubset"));
}
