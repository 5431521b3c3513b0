//! Network files and batch files, as people write, paste and grow them.

use std::{fs, net::Ipv4Addr};

use crate::support::{Lab, in_repository};

const NODE: &str = "[nodes.A]\naddress = \"@0\"\n";

fn each(count: usize, item: impl FnMut(usize) -> String) -> String {
    (0..count).map(item).collect()
}

/// Every one is different, and has too many bits for most addresses to match.
fn odd_mask(number: usize) -> Ipv4Addr {
    (0xff00_00ff | (number as u32) << 8).into()
}

#[test]
fn a_pasted_character_is_named_wherever_it_stands() {
    let lab = Lab::new();
    let demo = fs::read_to_string(in_repository("config/demo.toml")).unwrap();
    for (typed, pasted, named) in [
        ("address = ", "address =\u{a0}", "column 10 has an invisible character (U+00A0)"),
        ("  [\"RED:1\"", "\u{202f} [\"RED:1\"", "column 1 has an invisible character (U+202F)"),
        ("\"RED:1\"", "“RED:1”", "a character that is not ASCII (U+201C)"),
        ("7200\"", "7200”", "(U+201D)"),
        ("RED:2", "RED\u{200b}:2", "an invisible character (U+200B)"),
        ("[nodes.BLUE]", "\u{feff}[nodes.BLUE]", "an invisible character (U+FEFF)"),
        ("127.0.0.1:7300", "my–lab:7300", "(U+2013)"),
        ("# Five", "```toml\n# Five", "line 1 | ```toml"),
        ("[nodes.RED]", "\x1b[32m[nodes.RED]", "column 1 has an invisible character (U+001B)"),
        ("terminals", "termi\u{ad}nals", "an invisible character (U+00AD)"),
        ("BLUE:2", "BLUE：2", "(U+FF1A)"),
        ("to = \"RED\"", "to = \"R\u{415}D\"", "a character that is not ASCII (U+0415)"),
    ] {
        lab.write("net.toml", demo.replacen(typed, pasted, 1));
        lab.run("outernet check net.toml").fails(2, &[named]);
    }
    lab.write("net.toml", b"[nodes.A]\naddress = \x93h:1\x94\n");
    lab.run("outernet check net.toml").fails(2, &["net.toml:2:", "as UTF-8", "(0x93)"]);

    lab.set_network(&format!("{NODE}colour = \"#1\" # a comment — with a dash\n"));
    let log = lab.run("outernet check net.toml").log;
    assert!(log.contains("unknown key `colour`") && !log.contains("U+"), "{log}");
}

#[test]
fn each_example_gives_the_clean_result_or_its_cause_however_it_is_saved() {
    let lab = Lab::new();
    let files = fs::read_dir(in_repository("config")).unwrap().map(|entry| entry.unwrap().path());
    for path in files.filter(|path| path.is_file()) {
        let text = fs::read_to_string(&path).unwrap();
        let check = |saved: Vec<u8>| {
            lab.write("net.toml", saved);
            lab.run("outernet check net.toml")
        };
        let clean = check(text.clone().into());
        let notepad = format!("\u{feff}{}", text.trim_end().replace('\n', "\r\n"));
        for saved in [
            notepad.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            notepad.into(),
            text.replace('\n', " \n    ").into(),
        ] {
            let run = check(saved);
            assert_eq!((run.status, &run.out), (clean.status, &clean.out), "{path:?}");
        }
        for (saved, cause) in [
            (text.replace(' ', "\u{a0}"), "(U+00A0)"),
            (text.replace('"', "”"), "(U+201D)"),
            (text.replace('"', "&quot;"), "&quot;"),
            (text.replace(' ', "&nbsp;"), "&nbsp;"),
            (text.replace('\n', "\u{b}"), "(U+000B)"),
            (format!("{text}\u{1a}"), "(U+001A)"),
            (format!("{{\\rtf1\\ansi\n{text}}}"), "line 1 | {\\rtf1"),
            (format!("PK\x03\x04{text}"), "(U+0003)"),
            (format!("%PDF-1.7\n{text}"), "line 1 | %PDF-1.7"),
            (format!("\n<!DOCTYPE html>\n<pre>{text}</pre>"), "line 2 | <!DOCTYPE html>"),
        ] {
            check(saved.into()).fails(2, &[cause]);
        }
    }
}

#[test]
fn a_pasted_character_is_named_in_batch_files_and_expected_transcripts() {
    let lab = Lab::new();
    for (file, status, named) in [
        ("1\nA\u{a0}2\n#1\n#-1\n", 2, "in:2: "),
        ("1\nA 2\n#1\n#\u{2011}1\n", 2, "in:4: "),
        ("1\nA 2\n#1\nTO:A\u{a0}\n#-1\n", 0, "in:4: "),
        ("1\nA\u{200b} 1\nA a b c d\n0\n", 2, "in:2: "),
        ("1\nA 1\nA a \u{2217} c d\n0\n", 0, "in:3: "),
        ("1\n1 0 0 0 255 0 0 0\n0\n1\n1 2\u{2009}3 4\n", 2, "in:5: "),
    ] {
        lab.write("in", file);
        let number = u32::from(file.chars().find(|c| !c.is_ascii()).unwrap());
        let run = lab.run("outernet replay in");
        assert!(
            run.log.contains(named) && run.log.contains(&format!("(U+{number:04X})")),
            "{run:?}"
        );
        run.exits(status);
    }
    lab.write("in", "1\nA 2\n#1\nTO:A\nDATA\n“a body” \n.\n#-1\n");
    assert_eq!(lab.run("outernet replay in").log, "");

    lab.write("in", "1 1 0 0 0 255 0 0 0 0 1 1 2 3 4");
    lab.write("out", "direct delivery\u{a0}\n");
    let diff = lab.run("outernet replay in --expect out").exits(1);
    assert!(
        diff.contains("\\u{a0}") && diff.contains("out:1: this line has an invisible"),
        "{diff}"
    );
}

#[test]
fn a_value_of_the_wrong_shape_says_what_to_write() {
    let lab = Lab::new();
    for (line, cause) in [
        (
            "app = { inbox = \"in\", mode = 1 }",
            "unknown key `mode`, expected one of `inbox`, `exec`",
        ),
        (
            "app = { inbox = \"in\", exec = [\"cat\"] }",
            "one `app`, and this has `inbox` and `exec`",
        ),
        ("app = {}", "`app` is empty"),
        ("app = \"inbox\"", "{ inbox = \"DIR\" }"),
        ("app = [\"cat\"]", "found a list, expected \"print\", \"discard\""),
        ("app.print = true", "takes no value"),
        ("app.exec = \"wc -c\"", "expected a list in [brackets]"),
        ("app.inbox = 5", "expected a path in quotes"),
        ("terminals = 4", "found the number `4`, expected a list"),
        ("limits.hops = 3", "unknown key `limits`"),
    ] {
        lab.set_network(&format!("{NODE}{line}\n"));
        lab.run("outernet check net.toml").fails(2, &["net.toml:3: ", cause]);
    }
    for line in ["app.print = {}", "app = { discard = [] }", "[nodes.A.app]\ninbox = \"in\""] {
        lab.set_network(&format!("{NODE}{line}\n"));
        lab.run("outernet check net.toml").exits(0);
    }
}

#[test]
fn a_tilde_is_the_home_folder_unless_a_folder_has_that_name() {
    let lab = Lab::chain(
        2,
        "nodes.A.app.inbox = \"~/in\"\nnodes.B.app.exec = [\"~/keep\"]\ntls.dir = \"~/keys\"",
    );
    lab.write("home/keep", "#!/bin/sh\ncat > kept\n");
    let home = "export HOME=$PWD/home";
    lab.run(&format!("{home}; chmod +x home/keep; outernet certs net.toml")).exits(0);
    assert!(lab.path("home/keys/A.crt").exists());
    let nodes = lab.start(&format!("{home}; exec outernet up net.toml"));
    lab.run("echo one | outernet send A && echo two | outernet send B").exits(0);
    assert_eq!((lab.inbox("home/in"), lab.read("kept")), (vec!["one\n".into()], "two\n".into()));
    assert!(!nodes.stop().log.contains("WARN") && !lab.path("~").exists());

    lab.set_network(&format!("{NODE}app.inbox = \"~/in\"\n"));
    lab.write("~/in/old", "old\n");
    let nodes = lab.start(&format!("{home}; exec outernet up net.toml"));
    lab.run("echo three | outernet send A").exits(0);
    assert_eq!(lab.inbox("~/in"), ["three\n", "old\n"]);
    nodes.log.wait_for("because a folder called ~ is there");
}

#[test]
fn check_and_up_give_the_same_warnings_about_a_file_that_loads() {
    let lab = Lab::new();
    for (line, warning) in [
        ("allow = [\"127.9.9.9/8\"]", "127.9.9.9/8 in `allow` admits all of 127.0.0.0/8"),
        ("allow = [\"::ffff:127.0.0.0/8\"]", "admits all of ::/8"),
        ("app.inbox = \"$HOME/in\"", "only a leading ~/ is expanded"),
        ("app.inbox = \"in\u{200b}\"", "a string has an invisible character (U+200B)"),
    ] {
        lab.set_network(&format!("{NODE}{line}\n"));
        for said in [lab.run("outernet check net.toml").exits(0), lab.up().stop().log] {
            let is_it = |line: &str| line.contains("net.toml:3: ") && line.contains(warning);
            assert!(said.lines().any(is_it), "{said}");
        }
    }
}

#[test]
fn a_path_that_is_not_expanded_gets_its_warning_wherever_it_is_used() {
    for folder in ["$HOME/keys", "~user/keys"] {
        let lab = Lab::chain(2, &format!("tls.dir = '{folder}'"));
        for (command, status) in
            [("up net.toml", 2), ("certs net.toml", 0), ("deploy net.toml --to compose --out x", 0)]
        {
            let run = lab.run(&format!("outernet {command}"));
            let is_it = |line: &&str| {
                line.contains("net.toml:4: ") && line.contains("only a leading ~/ is expanded")
            };
            assert_eq!(run.log.lines().filter(is_it).count(), 1, "{command}: {}", run.log);
            run.exits(status);
        }
    }
}

#[test]
fn check_finds_two_nodes_on_one_machine_with_one_store() {
    let lab = Lab::new();
    lab.run("mkdir real && ln -s real link").exits(0);
    let check = |[a, b]: [&str; 2], store: &str| {
        lab.set_network(&format!(
            "links = [['A:1', 'B:1']]\nnodes.A = {{ address = '{a}', store = 'real/s' }}\n\
             nodes.B = {{ address = '{b}', store = '{store}' }}"
        ));
        lab.run("outernet check net.toml")
    };
    for addresses in [["@0", "@10"], ["one.example:7100", "one.example:7200"]] {
        for store in ["real/s", "./real/s/", "link/s", "real/../real/s"] {
            let report = check(addresses, store).exits(1);
            assert!(report.contains("net.toml:3: error: shared store: A and B both"), "{report}");
        }
        assert!(!check(addresses, "real/t").exits(0).contains("shared store"));
    }
    let report = check(["one.example:7100", "two.example:7100"], "real/s").exits(0);
    assert!(!report.contains("shared store"), "{report}");

    lab.set_network(
        "links = [['A:1', 'R:1'], ['B:1', 'R:2']]\nnodes.R.address = 'relay.example:7100'\n\
         nodes.A = { address = '@0', outbound = true, store = 's' }\n\
         nodes.B = { address = '@10', outbound = true, store = 's' }",
    );
    let report = lab.run("outernet check net.toml").exits(0);
    assert!(report.contains("net.toml:4: warning: shared store: A and B both"), "{report}");
}

#[test]
fn an_ipv4_mapped_range_admits_its_ipv4_addresses_and_no_others() {
    for (range, status) in [("::ffff:127.0.0.0/104", 0), ("::ffff:10.0.0.0/104", 1), ("::/0", 1)] {
        let lab = Lab::with(&format!("{NODE}terminals = [1]\nallow = [\"{range}\"]\n"));
        let _node = lab.up();
        lab.run("outernet trace --via @1 A").exits(status);
    }
}

#[test]
fn an_ipv6_address_may_have_a_zone() {
    // Interface 1 is loopback. The lab would take its % for a port.
    let lab = Lab::chain(2, "");
    let zoned = format!("[::1%1]:{}", lab.address(10).port());
    lab.write("net.toml", lab.read("net.toml").replace(&lab.fill("@10"), &zoned));
    let nodes = lab.up();
    lab.run("outernet trace B").exits(0);
    nodes.out.wait_for(&format!("link to B:1 at [::1%1]:{}", lab.address(11).port()));
}

#[test]
fn a_name_that_is_loopback_here_shows_its_address_and_asks_for_bind() {
    // The resolver reads this name as 127.0.1.1, so the test needs no hosts file.
    let name = "0x7f000101";
    let links = "links = [[\"A:1\", \"B:1\"]]";
    let lab = Lab::with(&format!("{links}\n{NODE}[nodes.B]\naddress = \"{name}:%10\"\n"));
    let nodes = lab.up();
    nodes.out.wait_for(&lab.fill(&format!("{name}:%11 (127.0.1.1)")));
    let log = nodes.stop().log;
    assert!(log.contains(&lab.fill("B port 1 listens on 127.0.1.1:%11, which other")), "{log}");
    assert!(log.contains("set `bind`") && !log.contains("anyone"), "{log}");
}

#[test]
fn a_whole_x400_address_reaches_the_application() {
    let lab = Lab::chain(
        2,
        "nodes.A.routes = [{ to = \"C=NO; A=x\", port = 2 }]\n\
         nodes.B.routes = [{ to = \"O=lab\", port = 0 }]\n\
         nodes.B.app.exec = [\"sh\", \"-c\", \"printenv OUTERNET_TO > to\"]",
    );
    let _nodes = lab.up();
    let address = "G=Ann; S=Test; O=lab; OU1=net; A=x; C=NO";
    lab.run(&format!("echo hello | outernet send '{address}'")).exits(0);
    assert_eq!(lab.read("to"), format!("{address}\n"));
}

#[test]
fn the_expected_transcript_may_come_on_standard_input() {
    let lab = Lab::new();
    lab.write("in", "1 1 0 0 0 255 0 0 0 0 1 9 9 9 9");
    lab.run("echo null | outernet replay in --expect -").exits(0);
    assert!(lab.run("echo x | outernet replay in --expect -").exits(1).contains("-x\n+null\n"));
    lab.run("outernet replay --expect - < in").fails(2, &["cannot both be standard input"]);
}

#[test]
fn the_report_on_a_ring_grows_with_its_routes_and_not_with_routes_times_nodes() {
    let (nodes, routes) = (500, 1000);
    let links = each(nodes, |node| format!("['N{node}:1', 'N{}:2'],", (node + 1) % nodes));
    let node = |node| {
        let more = each(if node == 0 { routes } else { 0 }, |n| {
            format!("{{ to = 'O={n}', port = 1 }},\n")
        });
        format!(
            "[nodes.N{node}]\naddress = 'n{node}:1'\nroutes = [{more}{{ to = 'C=*', port = 1 }}]\n"
        )
    };
    let lab = Lab::new();
    lab.write("net.toml", format!("links = [{links}]\nauto_routes = false\n{}", each(nodes, node)));
    let report = lab.run("outernet check net.toml").exits(1);
    assert_eq!(report.matches("error: loop: ").count(), routes + 1);
    assert!(report.contains("N499 -> N0\n") && report.contains("through N0 and 499 more"));
    assert!(report.lines().count() < 13_000);
}

#[test]
fn check_refuses_more_lookups_than_its_limit() {
    let lab = Lab::new();
    let nodes = each(10_000, |node| format!("nodes.N{node}.address = 'n{node}:1'\n"));
    let routes = each(40_001, |route| format!("{{ to = 'R{route}', port = 0 }},"));
    lab.write("net.toml", format!("auto_routes = false\n{nodes}nodes.N0.routes = [{routes}]"));
    let report = lab.run("outernet check net.toml").exits(1);
    assert!(report.contains("500010000 lookups, over the limit of 500000000"), "{report}");
}

#[test]
fn a_file_that_would_exhaust_memory_is_refused_with_the_reason() {
    let lab = Lab::new();
    for (file, cause) in [
        (format!("a=[{}]", "1,".repeat(15 << 20)), "over the limit of 32767 items"),
        (format!("a=[{}]", "{ }, ".repeat(1 << 20)), "over the limit of 32767 items"),
        ("\n".repeat(30 << 20), "of memory"),
        (format!("a=[{}]", "[[1]],".repeat(1 << 20)), "of memory"),
        (each(400_000, |key| format!("k{key}.a.a.a.a.a.a.a=1\n")), "of memory"),
    ] {
        lab.write("net.toml", file);
        lab.run("ulimit -v 1000000; outernet check net.toml").fails(2, &[cause]);
    }
    let terminals = each(32_767, |port| format!("{},", port + 1));
    let allow = "'::1',".repeat(40_000);
    lab.write(
        "net.toml",
        format!("nodes.A = {{ address = 'a:1', terminals = [{terminals}], allow = [{allow}] }}"),
    );
    lab.run("ulimit -v 1000000; outernet check net.toml").exits(0);
}

#[test]
fn the_largest_tree_is_drawn() {
    let link = |n: usize| format!("['N{}:{}', 'N{}:1'],", n / 2, 2 + n % 2, n + 1);
    let nodes = each(10_000, |node| format!("nodes.N{node}.address = 'n{node}:1'\n"));
    let lab = Lab::new();
    lab.write("net.toml", format!("auto_routes = false\nlinks = [{}]\n{nodes}", each(9999, link)));
    let svg = lab.run("outernet graph net.toml").exits(0);
    assert_eq!(svg.matches("class=\"port\"").count(), 2 * 9999);
}

#[test]
fn tables_with_a_mask_for_each_row_are_replayed_and_checked() {
    const ROWS: usize = 32_767;
    let hop = |row: usize| format!("9 9 {} {}\n", row / 256, row % 256);
    let rows = each(ROWS, |row| format!("{0} {0} {1}", odd_mask(row), hop(row)));
    let queries = each(ROWS, |row| format!("{}\n", odd_mask(row)));
    let lab = Lab::new();
    lab.write("in", format!("1 1.0.0.0 255.0.0.0 {ROWS}\n{rows}{ROWS}\n{queries}"));
    assert!(lab.run("outernet replay --offline in").exits(0) == each(ROWS, hop));

    let routes = each(ROWS, |row| format!("{{ to = '{0}/{0}', port = 0 }},\n", odd_mask(row)));
    lab.set_network(&format!("{NODE}routes = [{routes}]"));
    assert!(lab.run("outernet check net.toml").exits(0).contains("followed 32768 destinations"));
}

#[test]
fn the_longest_chain_of_mtas_is_replayed() {
    const MTAS: usize = 32_767;
    let last = MTAS - 1;
    let mta = |n: usize| {
        format!(
            "M{n} 2\nM{} a * * *\nM{} * * * *\n",
            last.min(n + 1),
            if n == last { 20 } else { n + 1 }
        )
    };
    let lab = Lab::new();
    lab.write(
        "in",
        format!("{MTAS}\n{}3\nM32760 a b c d\nM0 a b c d\nM0 z b c d\n", each(MTAS, mta)),
    );
    let due = "Scenario # 1\n1 -- delivered to M32766\n2 -- delivered to M32766\n\
               3 -- circular routing detected by M20\n\n";
    assert_eq!(lab.run("outernet replay --offline in").exits(0), due);
    let live = lab.run("outernet replay in");
    assert!(live.log.contains("in:98305: this message passes over 1000 MTAs"), "{}", live.log);
    assert_eq!(live.exits(0), due);
}
