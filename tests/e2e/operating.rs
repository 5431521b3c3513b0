//! What an operator needs: health, JSON logs, completions and the man page.

use serde_json::Value;

use crate::support::Lab;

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
