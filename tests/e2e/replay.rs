//! `outernet replay`, from the command line.

use crate::support::{Lab, in_repository};

fn with_samples() -> Lab {
    let lab = Lab::new();
    std::os::unix::fs::symlink(in_repository("config/samples"), lab.path("samples")).unwrap();
    lab
}

#[test]
fn the_samples_replay_byte_for_byte_however_they_are_saved_or_given() {
    let lab = with_samples();
    for format in ["outernet", "mta", "portal"] {
        let (clean, due) =
            (lab.read(&format!("samples/{format}.in")), lab.read(&format!("samples/{format}.out")));
        let notepad = format!("\u{feff}{}", clean.trim_end().replace('\n', "\r\n"));
        lab.write("notepad", &notepad);
        lab.write("utf16", notepad.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
        for how in [
            &format!("samples/{format}.in"),
            "--offline notepad",
            &format!("--format {format} < utf16"),
        ] {
            assert_eq!(lab.run(&format!("outernet replay {how}")).exits(0), due, "{format} {how}");
        }
    }
}

#[test]
fn expect_shows_a_diff_and_a_broken_file_gives_no_transcript() {
    let lab = with_samples();
    lab.run("outernet replay samples/mta.in --expect samples/mta.out").exits(0);
    let diff = lab
        .run("sed s/DALLAS/AUSTIN/ samples/mta.out > e; outernet replay samples/mta.in --expect e")
        .exits(1);
    assert!(diff.contains("\n-5 -- circular routing detected by AUSTIN\n+5 -- circular routing detected by DALLAS\n"), "{diff}");

    lab.write("broken", "1\nA 2\n#1\nTO:A\n#-1\n1\nA x\n");
    lab.run("outernet replay broken").fails(2, &["broken:7: `x` is no port"]);
    lab.run("outernet replay").fails(2, &["standard input: is empty"]);
    lab.write("blank", "1\nA 2\n#1\nTO:A \n#-1\n");
    assert!(lab.run("outernet replay blank").log.contains("blank:4: this line ends in a blank"));
}

#[test]
fn a_long_transcript_is_written_whole_or_not_at_all() {
    let (lab, body) = (Lab::new(), format!("DATA\n{}.\n", "words\n".repeat(30)));
    let commands = format!("1\nA 2\n#1\nTO:A\n{}", body.repeat(60_000));
    lab.write("sound", format!("{commands}#-1\n"));
    let due = format!("#2\nTO:A\n#1\n100\n{}#-1\n", format!("#2\n{body}#1\n100\n").repeat(60_000));
    assert!(lab.run("outernet replay --offline sound").exits(0) == due);
    lab.run("outernet replay --offline sound > /dev/full")
        .fails(1, &["cannot write to standard output"]);

    lab.write("broken", commands);
    lab.run("outernet replay --offline broken > out").fails(2, &["before the #-1"]);
    assert_eq!(lab.read("out"), "");
}

#[test]
fn every_port_in_turn_needs_few_descriptors() {
    let each = |line: &dyn Fn(u32) -> String| (1..=32767).map(line).collect::<String>();
    let next = |port| port % 32767 + 1;
    let lab = Lab::new();
    let routes = each(&|port| format!("N{port} {port}\n"));
    lab.write(
        "in",
        format!(
            "32768\nN0 0\n{routes}{}#-1\n0\n",
            each(&|port| format!("#{port}\nTO:N{}\nQUIT\n", next(port)))
        ),
    );
    let due = each(&|port| {
        format!("#{0}\nTO:N{0}\n#{port}\n100\n#{0}\nQUIT\n#{port}\n200\n", next(port))
    }) + "#-1\n";
    assert!(lab.run("ulimit -n 1024; outernet replay in").exits(0) == due);
}

#[test]
fn fewer_messages_go_at_once_where_descriptors_are_few() {
    let lab = Lab::new();
    let tables: String = (0..20).map(|n| format!("M{n} 1\nM{} * * * *\n", 19.min(n + 1))).collect();
    let messages: String = (0..120).map(|n| format!("M{} w x y z\n", n % 20)).collect();
    lab.write("in", format!("20\n{tables}120\n{messages}"));
    let transcript = lab.run("ulimit -n 128; outernet replay in").exits(0);
    assert_eq!(transcript.matches("delivered to M19").count(), 120);
}

#[test]
fn running_out_of_descriptors_names_the_way_out() {
    let lab = Lab::new();
    lab.write(
        "in",
        format!(
            "1\nA 1\n{}#-1\n",
            (2..200).map(|port| format!("#{port}\nTO:A\n")).collect::<String>()
        ),
    );
    for limit in 61..65 {
        lab.run(&format!("ulimit -n {limit}; outernet replay in"))
            .fails(1, &["file descriptors", "--offline"]);
    }
    lab.run("ulimit -S -n 64; outernet replay in").exits(0);
}
