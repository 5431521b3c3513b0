//! What `check`, `routes` and the map say about a mesh, and the longer names.

use crate::support::Lab;

/// The nodes in a row, as [`Lab::chain`] has them.
fn row(names: &[&str], more: &str) -> Lab {
    let link = |pair: &[&str]| format!("['{}:2', '{}:1'],", pair[0], pair[1]);
    let node = |(name, number)| format!("nodes.{name}.address = '@{}'\n", number * 10);
    let links: String = names.windows(2).map(link).collect();
    let nodes: String = names.iter().zip(0..).map(node).collect();
    Lab::with(&format!("links = [{links}]\n{nodes}{more}\n"))
}

#[test]
fn long_names_with_hyphens_and_underscores_work_over_tls_and_in_an_inbox() {
    let (first, last) = (format!("e{}1", "-".repeat(61)), format!("7{}", "-_".repeat(31)));
    let more = format!("nodes.{last}.app.inbox = 'in'\ntls.dir = 'certs'");
    let lab = row(&[&first, "a_b", "a-b", "a-", &last], &more);
    lab.run("outernet certs net.toml").exits(0);
    assert!(lab.run("outernet check net.toml").exits(0).contains("0 errors, 0 warnings"));
    let nodes = lab.up();
    nodes.out.wait_for(&format!("Try: printf 'TO:{last}\\n"));

    let path = format!("100 {first}:2 a_b:2 a-b:2 a-:2 {last}:0");
    lab.connect(0).ask(format!("VIA:my-laptop\nTO:{last}\n"), &["100", &path]);
    lab.run(&format!("echo hello | outernet send {last}")).exits(0);
    let stored = format!("Z-{}-{}", first.replace('-', "_"), last.replace('-', "_"));
    assert!(matches!(&lab.list("in")[..], [only] if only.ends_with(&stored)));
    for (to, hint) in [("A-B", "did you mean a-b?"), ("-a", "starts with a letter or a digit")] {
        assert!(lab.run(&format!("outernet trace -- {to}")).exits(1).contains(hint), "{to}");
    }
    for (format, part) in [
        ("svg", format!(">{first}</text>")),
        ("dot", "\"a-b\" -- \"a-\"".into()),
        ("mermaid", format!("a-:2 - 7{}:1", "-#95;".repeat(31))),
    ] {
        let drawing = lab.run(&format!("outernet graph net.toml --format {format}")).exits(0);
        assert!(drawing.contains(&part), "{drawing}");
    }
}

#[test]
fn no_certificate_passes_for_that_of_a_like_name() {
    let names = ["a", "a-", "a_", "a--", "a-1"];
    let lab = row(&names, "tls.dir = 'certs'");
    lab.run("outernet certs net.toml && cp -r certs own").exits(0);
    for name in names {
        for other in names.iter().filter(|other| **other != name) {
            let swap =
                format!("for kind in crt key; do cp own/{other}.$kind certs/{name}.$kind; done");
            let report =
                lab.run(&format!("{swap}; outernet check net.toml --node {name}")).exits(1);
            assert!(report.contains("is for another node's name"), "{report}");
        }
    }
}
