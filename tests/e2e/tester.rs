//! `outernet test`: right programs and servers pass, and each wrong one gets a short counterexample.

use std::fs;

use serde_json::Value;

use crate::{
    examples::example,
    support::{Lab, in_repository},
};

/// Without the `site` module, and past any wrapper on the path, Python starts many times sooner.
pub(crate) fn python(lab: &Lab) -> String {
    format!("{} -S", lab.run("python3 -c 'import sys; print(sys.executable)'").exits(0).trim())
}

/// Writes the file at `path` to the lab as `changed.py`, with one `right` text made `wrong`.
pub(crate) fn write_changed(lab: &Lab, path: &str, right: &str, wrong: &str) {
    let text = fs::read_to_string(in_repository(path)).unwrap();
    assert!(right.is_empty() || text.matches(right).count() == 1, "{right}");
    lab.write("changed.py", text.replacen(right, wrong, 1));
}

/// The failure that `command` reports, in which at most `lines` were sent.
#[track_caller]
fn counterexample(lab: &Lab, command: &str, lines: usize) -> Value {
    let failure = lab.json_lines(command, 1).remove(0)["failure"].take();
    assert!(failure["sent"].as_str().unwrap().lines().count() <= lines, "{failure:#}");
    failure
}

#[test]
fn our_own_replay_passes_in_each_format() {
    let lab = Lab::new();
    for format in ["outernet", "mta", "portal"] {
        let report = lab.run(&format!("outernet test --format {format} --cases 30 -- outernet replay --offline --format {format}")).exits(0);
        assert!(
            report.starts_with("ok      a")
                && report.ends_with(" and 30 random cases, with seed 1\n"),
            "{report}"
        );
    }
    // What the statement leaves open is accepted.
    lab.run("outernet test --cases 5 -- sh -c 'outernet replay --offline | head -n -1'").exits(0);
    lab.run("outernet test --cases 5 --format portal -- sh -c 'outernet replay --offline --format portal | xargs'").exits(0);
}

#[test]
fn a_program_that_hangs_crashes_or_floods_is_called_that() {
    let lab = Lab::new();
    for (script, kind) in [
        ("sleep 99", "hang"),
        ("echo why >&2; exit 3", "crash"),
        ("kill -SEGV $$", "crash"),
        ("yes", "flood"),
        ("yes >&2", "flood"),
    ] {
        let timeout = if kind == "hang" { "100ms" } else { "1m" };
        let failure = counterexample(
            &lab,
            &format!("outernet test --json --timeout {timeout} -- sh -c '{script}'"),
            6,
        );
        assert_eq!(failure["kind"], kind);
    }
    let report = lab.run(r"outernet test -- sh -c 'printf \\033 >&2; exit 3'").exits(1);
    assert!(
        report.contains("crash: the program exited with status 3\n")
            && report.ends_with("error:\n    \\u{1b}\n"),
        "{report}"
    );
    lab.run(
        "outernet test --cases 1 --timeout 1m -- sh -c 'sleep 99 & exec outernet replay --offline'",
    )
    .exits(0);
    lab.run("outernet test ./solution").fails(2, &["put `--` before it"]);
    lab.run("outernet test -- ./absent").fails(2, &["cannot run ./absent"]);
}

#[test]
fn a_heading_names_a_slip_that_has_nothing_to_do_with_a_rule() {
    let lab = Lab::new();
    for (script, heading) in [
        ("exit 1", "it crashes"),
        ("echo start; outernet replay --offline", "the program prints lines of its own"),
        ("outernet replay --offline | tr -d \\\\n", "a line end is missing"),
        ("true", "the program prints nothing"),
        (
            "outernet replay --offline --format mta",
            "the program solves another problem; add --format mta",
        ),
    ] {
        let report = lab.run(&format!("outernet test -- sh -c '{script}'")).exits(1);
        assert!(report.starts_with(&format!("FAILED  {heading}")), "{report}");
    }
}

#[test]
#[ignore = "needs Python 3.11; run with --ignored"]
fn each_wrong_program_is_caught_with_a_few_commands() {
    let lab = Lab::new();
    let python = python(&lab);
    let command = |format: &str| {
        format!("outernet test --json --format {format} -- {python} changed.py {format}")
    };
    write_changed(&lab, "tests/data/solutions.py", "", "");
    for format in ["outernet", "mta", "portal"] {
        lab.run(&command(format)).exits(0);
    }
    let body_end = r#"re.sub(r"\\.", "x", body[-1]).endswith(".")"#;
    for (format, right, wrong, rule) in [
        (
            "outernet",
            "put(source, 301)",
            "put(source, 301); sessions.pop(key, 0)",
            "a failed TO keeps the session",
        ),
        (
            "outernet",
            "put(source, 303)",
            "put(source, 303); sessions.pop(key, 0)",
            "a TO that is answered 303 keeps",
        ),
        ("outernet", "target == source:", "False:", "a route back out"),
        (
            "outernet",
            r#"put(sessions.get(key, 0), "QUIT")"#,
            "pass",
            "a new TO ends the old session",
        ),
        (
            "outernet",
            r#"put(sessions.get(key, 0), "QUIT")"#,
            r#"sessions.get(key) == target or put(sessions.get(key, 0), "QUIT")"#,
            "so does a new TO",
        ),
        ("outernet", "101 if target == 0 else 100", "100", "the proxy's own name"),
        ("outernet", "key = source", "key = 0", "each port has its own session"),
        (
            "outernet",
            "routes.get(line[3:])",
            "routes.get(line[3:].upper())",
            "a name must match exactly",
        ),
        ("outernet", r#"line == "QUIT""#, r#"line.upper() == "QUIT""#, "commands are whole words"),
        ("outernet", r#"line == "QUIT""#, r#"line[:4] == "QUIT""#, "commands are whole words"),
        ("outernet", body_end, r#"body[-1] == ".""#, "a body ends at a dot"),
        ("outernet", body_end, r#"body[-1].endswith(".")"#, "escapes are passed on"),
        ("outernet", body_end, r#"re.search(r"(?<!\\)\.$", body[-1])"#, "escapes are passed on"),
        (
            "outernet",
            "join([line, *body]))",
            r#"join([line, *body]).replace("\\\\", "\\"))"#,
            "escapes are passed on",
        ),
        (
            "outernet",
            "join([line, *body]))",
            "join([line, *filter(None, body)]))",
            "a body may hold",
        ),
        ("outernet", "sessions.pop(key, None) is", "sessions.get(key) is", "QUIT ends the session"),
        ("outernet", "header[0] == port", "False", "the proxy's own name"),
        (
            "outernet",
            "routes, sessions, header = {}, {}, [None]",
            "routes, sessions, header = {}, locals().get('sessions', {}), [None]",
            "each case starts afresh",
        ),
        (
            "outernet",
            "routes[name] = int(port)",
            "routes[name] = int(port) % 32767",
            "a table may have",
        ),
        // No rule has a name of one character.
        ("outernet", "routes[name] = int(port)", "routes[name.rjust(2)] = int(port)", ""),
        ("mta", "in tables[here] if", "in tables[here][::-1] if", "the first entry"),
        ("mta", "x == y for", "y.startswith(x) for", "a value must match whole"),
        ("mta", "zip(row[1:], address)", "zip(row[1:4], address)", "all four values"),
        (
            "mta",
            "verdict, here)",
            "verdict, passed[-1] if here in passed else here)",
            "a loop is reported",
        ),
        ("mta", "        print()\n", "", "each scenario has"),
        ("portal", "address, row)] + special", "address, row)]", "the special row takes"),
        ("portal", "found = [", "found = special + [", "the special row comes last"),
        (
            "portal",
            "if within(address, own) else",
            "if within(address, own) and not found else",
            "the portal's own net",
        ),
        ("portal", "zip(address, row[:4]", "zip(address[:3], row[:4]", "a mask may have"),
    ] {
        write_changed(&lab, "tests/data/solutions.py", right, wrong);
        let failure = counterexample(&lab, &command(format), 12);
        assert!(
            failure["rule"].as_str().unwrap_or_default().starts_with(rule),
            "{wrong}: {failure:#}"
        );
        assert_eq!(failure["rule"].is_null(), rule.is_empty(), "{wrong}: {failure:#}");
    }
}

#[test]
fn our_own_node_passes_as_a_server_with_full_and_with_plain_links() {
    for more in ["", "ports = { 1.plain = true, 2.plain = true, 3.plain = true }\n"] {
        let lab = example("own-proxy");
        lab.write(
            "net.toml",
            lab.read("net.toml").replace("terminals = [4]\n", &format!("terminals = [4]\n{more}")),
        );
        lab.run("outernet test net.toml --node MINE").fails(1, &["no server takes connections at"]);
        let (_node, rules) = (lab.up_node("MINE"), if more.is_empty() { 37 } else { 36 });
        let report = lab.run("outernet test net.toml --node MINE --timeout 1m").exits(0);
        assert!(
            report.ends_with(&format!("passed {rules} rules and 100 random cases, with seed 1\n")),
            "{report}"
        );
        let _neighbour = lab.up_node("LAB");
        lab.run("outernet test net.toml --node MINE")
            .fails(1, &["as the neighbour on port 2", "stop that node"]);
    }
}

#[test]
#[ignore = "needs Python 3.11; run with --ignored"]
fn each_wrong_server_is_caught_with_a_few_commands() {
    let lab = example("own-proxy");
    let start = |right, wrong| {
        write_changed(&lab, "examples/proxy.py", right, wrong);
        lab.start(&format!("exec {} changed.py net.toml MINE", python(&lab)))
    };
    let right = start("", "");
    lab.run("outernet test net.toml --node MINE").exits(0);
    drop(right);
    for (right, wrong, rule, kind) in [
        (
            "line + body)",
            r#"line + body.replace(b"\\\\", b"/"))"#,
            "escapes are passed on",
            "wrong output",
        ),
        (
            "            return \"301\"",
            "            self.is_open, self.link = False, None\n            return \"301\"",
            "a failed TO keeps",
            "wrong output",
        ),
        ("await ask(link, b\"QUIT\\n\")", "pass", "a TO goes out", "wrong output"),
        ("if port == self.port:", "if False:", "a route back out", "wrong output"),
        ("return \"300\"", "await asyncio.sleep(99)", "an unknown command", "hang"),
        ("return \"300\"", "raise OSError()", "an unknown command", "crash"),
        ("return \"300\"", "return \"300\\n\" * 9999", "an unknown command", "flood"),
    ] {
        let _server = start(right, wrong);
        let failure =
            counterexample(&lab, "outernet test net.toml --node MINE --json --timeout 2s", 6);
        assert!(
            failure["rule"].as_str().unwrap().starts_with(rule) && failure["kind"] == kind,
            "{wrong}: {failure:#}"
        );
    }
}
