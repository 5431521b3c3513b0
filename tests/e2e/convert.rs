//! `outernet convert`: a case's network answers netcat as the case's transcript does.

use crate::{
    examples::relocated,
    support::{Lab, Peer, in_repository},
};

/// A lab whose network is made from a sample. Its nodes move from their fixed ports to free ones.
fn converted(format: &str) -> (Lab, Vec<String>) {
    let lab = Lab::new();
    let sample = in_repository(&format!("config/samples/{format}.in"));
    for command in ["up", "check", "graph"] {
        lab.run(&format!("outernet {command} '{}'", sample.display()))
            .fails(2, &[".in:1: this is a batch file", "outernet convert"]);
    }
    let file = lab.run(&format!("outernet convert '{}'", sample.display())).exits(0);
    lab.set_network(&relocated(&file));
    let examples = lab
        .read("net.toml")
        .lines()
        .filter_map(|line| line.strip_prefix("#   ").map(String::from))
        .collect();
    (lab, examples)
}

/// The last reply to an example of the form `printf ... | nc -N HOST PORT`.
fn last_reply(lab: &Lab, example: &str) -> String {
    let (printf, address) = example.split_once(" | nc -N ").unwrap();
    let mut peer = Peer::connect(address.replace(' ', ":").parse().unwrap());
    peer.say(lab.run(printf).exits(0));
    peer.half_close();
    peer.rest().lines().last().unwrap().into()
}

#[test]
fn the_outernet_sample_gives_its_codes_at_its_ports() {
    let (lab, examples) = converted("outernet");
    let nodes = lab.up();
    assert_eq!(last_reply(&lab, &examples[0]), "200");
    nodes.out.wait_for("for GREEN, by way of RED GREEN\nHELLO\n");
    lab.connect(4).ask("TO:WHITE\nTO:RED\nTO:ORANGE\n", &["100", "101", "301"]);
    lab.connect(2).ask("TO:GREEN\nQUIT\n", &["303", "302"]);
}

#[test]
fn the_mta_and_portal_samples_end_where_their_transcripts_say() {
    for (format, due) in [
        (
            "mta",
            &["301 HOUSTON", "100 HOUSTON:0", "100 NAULINS:0", "301 NAULINS", "304 DALLAS"][..],
        ),
        ("portal", &["100 hop-2-128-213-244:0", "101 PORTAL:0", "100 hop-222-14-232-70:0"]),
    ] {
        let (lab, examples) = converted(format);
        let _nodes = lab.up();
        let ends = examples.iter().map(|example| last_reply(&lab, example));
        let ends: Vec<_> = ends
            .map(|reply| format!("{} {}", &reply[..3], reply.rsplit(' ').next().unwrap()))
            .collect();
        assert_eq!(ends, due);
    }
}

#[test]
fn a_case_can_be_chosen_and_a_broken_file_or_a_difference_names_its_place() {
    let lab = Lab::new();
    let batch = "1\nA 1\n#2\nTO:A\n#-1\n1\nB 32767\n#100\nTO:B\nQUIT\n#-1\n0\n";
    lab.write("in", batch);
    let second =
        lab.run("outernet convert in --case 2 | tee net.toml && outernet check net.toml").exits(0);
    assert!(
        second.contains("[\"the-proxy:32767\", \"B:1\"]") && second.contains("terminals = [100]"),
        "{second}"
    );
    lab.run("outernet convert in --case 3").fails(2, &["has 2 cases"]);
    lab.run("outernet replay in | sed s/200/201/ | outernet replay in --expect - > /dev/null")
        .fails(1, &["first in case 2, at input line 10"]);
    lab.run("(outernet replay in; echo more) | outernet replay in --expect - > /dev/null")
        .fails(1, &["goes on after the last case"]);
    lab.write("in", batch.replace("B 32767", "B 32768"));
    lab.run("outernet convert in").fails(2, &["in:7:", "no port"]);
}

#[test]
fn the_line_to_try_never_enters_on_its_own_route() {
    let lab = Lab::new();
    lab.write("batch", "2\nA 1\nB 1\n#1\nTO:A\n#-1\n0\n");
    let file = lab.run("outernet convert batch").exits(0);
    assert!(file.contains("QUIT\\n' | nc -N 127.0.0.1 7100\n"), "{file}");
}
