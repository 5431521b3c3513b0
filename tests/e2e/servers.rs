//! Servers that the tester starts: its verdict on each, beside what each does between real nodes.

use std::{fs, thread};

use serde_json::Value;

use crate::{
    examples::example,
    manual::blocks,
    support::{Lab, Process, in_repository},
    tester::{python, write_changed},
};

const THREADS: &str = "tests/data/servers/threads.py";

const TEST: &str = "outernet test net.toml --node MINE";

/// A text of `threads.py`, what takes its place, and the start of the rule that this breaks. Where a
/// race decides which comes first, that is empty.
const FAULTS: [(&str, &str, &str); 42] = [
    ("session = Session()", "session = SHARED.setdefault(port, Session())", ""),
    ("session = Session()", "session = SHARED.setdefault(0, Session())", ""),
    (
        "threading.Thread(target=serve, args=(server.accept()[0], port)).start()",
        "serve(server.accept()[0], port)",
        "a client that is idle",
    ),
    (
        "threading.Thread(target=serve, args=(server.accept()[0], port)).start()",
        "SHARED.setdefault(0, __import__('concurrent.futures').futures.ThreadPoolExecutor(8)).submit(serve, server.accept()[0], port)",
        "many clients",
    ),
    ("client.sendall(b\"%d\\n\" % answer", "with LOCK: client.sendall(b\"%d\\n\" % answer", ""),
    ("code = self.hop.ask(b\"DATA", "with LOCK: code = self.hop.ask(b\"DATA", "a silent next hop"),
    ("session = Session()", "session = Session(); client.settimeout(0.2)", ""),
    ("+ body)", "+ body.decode().encode())", "a body may hold any"),
    ("+ body)", "+ body.decode(errors='replace').encode())", "a body may hold any"),
    ("+ body)", "+ body.decode('latin-1').encode())", "a body may hold any"),
    ("+ body)", "+ body.replace(b'\\r\\n', b'\\n'))", "a body may hold any"),
    ("+ body)", "+ body.replace(b'\\0', b''))", "a body may hold any"),
    ("+ body)", "+ body.replace(b'\\n\\n', b'\\n'))", "a body may hold what"),
    (
        "+ body)",
        "+ body.replace(b' \\t\\n', b'\\n').replace(b' \\n', b'\\n'))",
        "a body may hold any",
    ),
    ("+ body)", "+ body.replace(b'\\\\\\\\', b'/'))", "escapes"),
    (
        "+ body)",
        "+ body[:-2][:1 << 20].rstrip(b'\\\\') + body[:-2][len(body[:-2].rstrip(b'\\\\')):] + b'.\\n')",
        "a body may have",
    ),
    ("+ body)", "+ (body if body[-3:-2] in b'\\n' else body[:-2] + b'\\n.\\n'))", "a body ends at"),
    ("body.append(line)", "body.append(line if len(line) < 65536 else 1 / 0)", "a body may have"),
    ("re.sub(rb\"\\\\.\", b\"x\", line).endswith", "line.endswith", "escapes"),
    ("re.sub(rb\"\\\\.\", b\"x\", line).endswith(b\".\\n\")", "line == b'.\\n'", "a body ends at"),
    ("raise EOFError", "return b''.join(body) + b'.\\n'", "a body that is cut"),
    ("raise EOFError", "os._exit(1)", "a body that is cut"),
    (
        "except OSError:\n            return 400",
        "except OSError:\n            os._exit(1)",
        "a next hop may be down",
    ),
    (
        "except OSError:\n            return 400",
        "except OSError:\n            raise",
        "a next hop may be down",
    ),
    (
        "except OSError:\n            return 400",
        "except OSError:\n            self.is_open = True\n            return 100",
        "a next hop may be down",
    ),
    (
        "except OSError:\n            return 400",
        "except OSError:\n            del ROUTES[name]\n            return 400",
        "a next hop may be down",
    ),
    (
        "        self.end()\n        if port == 0:",
        "        if port and socket.socket().connect_ex(PEERS[port]): return 400\n        self.end()\n        if port == 0:",
        "a next hop may be down",
    ),
    ("int(reply[:3] or 401)", "int(reply[:3] or 100)", "a next hop may be down"),
    ("int(reply[:3] or 401)", "int(reply[:3] or os._exit(1))", "a next hop may be down"),
    (
        "return 100 if code < 200 else code",
        "return 100 if code != 401 else code",
        "what the next hop",
    ),
    (
        "return 100 if code < 200 else code",
        "return 100 if code < 200 else self.hop.ask(b'DATA\\n' + body)",
        "what the next hop",
    ),
    (
        "return 100 if code < 200 else code",
        "return 100 if code == 100 else 400",
        "DATA is passed on",
    ),
    ("    if session.hop: session.hop.close()", "    SHARED[session] = 0", "many clients"),
    (
        "    return 300",
        "    return 100 if line.startswith((b'VIA:', b'WITH:')) else 300",
        "a line of the nodes",
    ),
    ("    return 300", "    return 300 if line.decode() else 0", "a line of the nodes"),
    ("    return 300", "    return 300 if line.split()[0] else 0", "a line of the nodes"),
    ("    return 300", "    session.end()\n    return 300", "an unknown command"),
    (
        "    return 300",
        "    return 200 if line.startswith(b'VIA:') else 300",
        "a line of the nodes",
    ),
    (
        "reply = self.replies.readline()",
        "reply = self.replies.readline() if command[0] != 68 or __import__('select').select([self.socket], [], [], 1)[0] else b'100'",
        "",
    ),
    ("ROUTES.get(name)", "ROUTES.get(name.upper())", "a name must match"),
    ("return 101 if self.is_open else 302", "return 101", "DATA with no session"),
    ("        session.end()\n        return code", "        return code", "a TO goes out"),
];

/// A lab whose LAB refuses one message, and whose nodes have room for few connections.
fn lab_with(path: &str, right: &str, wrong: &str) -> Lab {
    let lab = example("own-proxy");
    let store = "cat > LAB/.$$; [ $(wc -c < LAB/.$$) = 6 ] && grep -q refuse LAB/.$$ && echo >> refused && exit 1; mv LAB/.$$ LAB/$$";
    let file = lab.read("net.toml").replace("links =", "limits.connections = 50\nlinks =");
    let file =
        file.replace("[nodes.LAB]", &format!("[nodes.LAB]\napp.exec = ['sh', '-c', '{store}']"));
    lab.write(
        "net.toml",
        file.replace("[nodes.SHOP]", "[nodes.SHOP]\napp.inbox = 'SHOP'\nstore = 'store'"),
    );
    write_changed(&lab, path, right, wrong);
    lab
}

fn harm(lab: &Lab, seconds: u8, server: &str) -> String {
    let live = in_repository("tests/data/servers/live.py");
    lab.run(&format!("{} {} {seconds} %0 %14 {server}", python(lab), live.display())).exits(0)
}

#[test]
#[ignore = "needs Python 3.11 and Perl; run with --ignored"]
fn right_servers_of_three_styles_pass_and_do_no_harm() {
    for path in ["examples/proxy.py", THREADS, "tests/data/servers/forks.pl"] {
        let lab = lab_with(path, "", "");
        let server = format!(
            "{} changed.py",
            if path.ends_with(".pl") { "perl".into() } else { python(&lab) }
        );
        let report = lab.run(&format!("{TEST} --timeout 1m -- {server}")).exits(0);
        assert_eq!(report.contains("warning lines may end in CRLF"), path != THREADS, "{report}");
        assert_eq!(harm(&lab, 60, &server), "", "{path}");
    }
}

#[test]
#[ignore = "needs Python 3.11; run with --ignored"]
fn over_forty_servers_that_do_harm_between_real_nodes_each_fail_the_rule_that_they_break() {
    let try_one = |&(right, wrong, rule): &(&str, &str, &str)| {
        let lab = lab_with(THREADS, right, wrong);
        let server = format!("{} changed.py", python(&lab));
        let verdict = lab.run(&format!("{TEST} --json --timeout 3s -- {server}")).out;
        let failure = serde_json::from_str::<Value>(&verdict).unwrap()["failure"].take();
        let (broken, harm) = (failure["rule"].as_str().unwrap_or_default(), harm(&lab, 3, &server));
        (harm.is_empty() || broken.is_empty() || !broken.starts_with(rule))
            .then(|| format!("{wrong}: broke {broken:?} ({}), and did {harm:?}", failure["detail"]))
    };
    let surprises: Vec<_> = thread::scope(|scope| {
        let shares = FAULTS
            .chunks(10)
            .map(|share| scope.spawn(|| share.iter().filter_map(try_one).collect::<Vec<_>>()));
        shares.collect::<Vec<_>>().into_iter().flat_map(|share| share.join().unwrap()).collect()
    });
    assert!(surprises.is_empty(), "{surprises:#?}");
}

#[test]
#[ignore = "needs Python 3.11; run with --ignored"]
fn thirty_are_tested_at_once_from_one_file() {
    let lab = lab_with(THREADS, "", "");
    let command = format!("exec {TEST} --cases 5 --timeout 1m -- {} changed.py", python(&lab));
    let testers: Vec<_> = (0..30).map(|_| Process::spawn(lab.shell(&command))).collect();
    for tester in testers {
        assert!(
            tester.wait().exits(0).ends_with("passed 37 rules and 5 random cases, with seed 1\n")
        );
    }
}

#[test]
#[ignore = "needs Python 3.11; run with --ignored"]
fn a_grader_gets_a_score_as_words_json_and_junit() {
    let lab = lab_with(THREADS, "+ body)", "+ body.replace(b'\\0', b'<&'))");
    let server = format!("{} changed.py", python(&lab));
    let report = lab.run(&format!("{TEST} --all --junit out.xml -- {server}")).exits(1);
    assert!(report.contains("differs at offset 0, with 255 bytes where 254 were due"), "{report}");
    assert!(
        report.ends_with("passed 36 of 37 rules and 0 random cases, with seed 1\n"),
        "{report}"
    );
    let failed = "python3 -c \"import xml.etree.ElementTree as xml
print([case.get('name') for case in xml.parse('out.xml').getroot() if case.find('failure') is not None])\"";
    assert_eq!(lab.run(failed).exits(0), "['a body may hold any bytes']\n");

    write_changed(
        &lab,
        THREADS,
        "def answer(session, line, lines, port):",
        "def answer(session, line, lines, port):\n    time.sleep(99)",
    );
    let hung =
        lab.json_lines(&format!("{TEST} --all --json --timeout 2s -- {server}"), 1).remove(0);
    let results: Vec<_> =
        hung["score"].as_array().unwrap().iter().map(|rule| &rule["result"]).collect();
    assert_eq!(results[2..4], ["failed", "skipped"]);
    assert_eq!(hung["failure"]["heading"], "it hangs");
}

#[test]
fn a_server_that_does_not_start_is_reported_in_every_form() {
    let lab = example("own-proxy");
    let report = lab.run(&format!("{TEST} -- sh -c 'grep -c route; exit 3'")).exits(1);
    assert!(report.starts_with("FAILED  the server does not listen on each port"), "{report}");
    assert!(report.contains("exited with status 3") && report.ends_with("    4\n"), "{report}");
    for (arguments, status, cause) in [("", 1, "no server takes"), ("-- ./absent", 2, "cannot run")]
    {
        let verdict =
            lab.json_lines(&format!("{TEST} --json --junit out.xml {arguments}"), status).remove(0);
        assert!(verdict["ok"] == false && verdict["error"].as_str().unwrap().starts_with(cause));
        assert!(lab.read("out.xml").contains(&format!("<error message=\"{cause}")));
    }
    let table = lab.run(&format!("{TEST} --table")).exits(0);
    for line in
        ["name MINE\n", "listen 4 127.0.0.1 %14\n", "peer 2 127.0.0.1 %21\n", "route LAB 2\n"]
    {
        assert!(table.contains(&lab.fill(line)), "{table}");
    }
}

#[test]
#[ignore = "needs netcat and Python 3.11; run with --ignored"]
fn each_exercises_check_passes_a_right_answer_and_fails_a_wrong_one() {
    let lab = example("demo");
    let _demo = lab.up();
    let python = python(&lab);
    lab.write("config/own-proxy.toml", fs::read(in_repository("config/own-proxy.toml")).unwrap());
    let script = |path: &str, more: &str, right: &str, wrong: &str| {
        let text = fs::read_to_string(in_repository(path)).unwrap().replace("sys.argv[1]", more);
        assert!(text.contains(right), "{right}");
        [text.clone(), text.replacen(right, wrong, 1)].map(|text| format!("#!{python}\n{text}"))
    };
    let solution = |format: &str, right, wrong| {
        script("tests/data/solutions.py", &format!("'{format}'"), right, wrong)
    };
    let square = "links = [['A:1', 'B:1'], ['B:2', 'D:1'], ['A:2', 'C:1'], ['C:2', 'D:2']]\n\
        nodes = { A.address = '@50', B.address = '@60', C.address = '@70', D.address = '@80' }\n";
    let detour = square.replace("B.address", "A.routes = [{ to = 'D', port = 2 }], B.address");
    let answers = [
        (
            "session.txt",
            [
                "TO:NOBODY\nTO:WHITE\nDATA\nOne\\.\nTwo\\.\n.\nQUIT\n".into(),
                "TO:NOBODY\nTO:WHITE\nDATA\nOne.\nTwo.\n.\nQUIT\n".into(),
            ],
        ),
        ("square.toml", [lab.fill(&detour), lab.fill(square)]),
        ("outernet-solution", solution("outernet", "key = source", "key = 0")),
        ("mta-solution", solution("mta", "x == y for", "y.startswith(x) for")),
        ("portal-solution", solution("portal", "found = [", "found = special + [")),
        ("server", script(THREADS, "", FAULTS[0].0, FAULTS[0].1)),
        ("server", script(THREADS, "", FAULTS[22].0, FAULTS[22].1)),
    ];
    let page = fs::read_to_string(in_repository("docs/exercises.md")).unwrap();
    let checks: Vec<_> = blocks(&page).map(|(_, check)| check.replace("7104", "%4")).collect();
    assert_eq!(checks.len(), answers.len());
    for (check, (file, [right, wrong])) in checks.iter().zip(answers) {
        for (answer, status) in [(right, 0), (wrong, 1)] {
            // Written by the shell, since another test's fork could hold a file of ours open for writing.
            lab.write("answer", answer);
            let checked = lab.run(&format!("install answer {file}; {check}"));
            assert_eq!(checked.status, Some(status), "{check}: {checked:?}");
        }
    }
}
