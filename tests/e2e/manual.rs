//! The commands in the README and the guides, run as written but for their port numbers.

use std::{
    fs, mem,
    path::{Path, PathBuf},
};

use crate::{
    examples::relocated,
    support::{Lab, Process, eventually, in_repository},
};

/// A command, and its output if the page shows that.
type Step<'a> = (&'a str, Option<String>);

/// The language and the text of each code block.
pub(crate) fn blocks(page: &str) -> impl Iterator<Item = (&str, &str)> {
    page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap())
}

fn steps<'a>(language: &str, block: &'a str) -> Vec<Step<'a>> {
    let mut steps = Vec::<Step<'_>>::new();
    for line in block.lines() {
        match (language, line.strip_prefix("$ "), steps.last_mut()) {
            ("sh", ..) => steps.push((line, None)),
            ("console", Some(command), _) => steps.push((command, Some(String::new()))),
            ("console", None, Some((_, Some(output)))) => *output += &format!("{line}\n"),
            _ => {}
        }
    }
    steps
}

/// Gives the number of commands that it ran, and what the daemons printed.
fn follow(page: &str) -> (usize, String) {
    let lab = Lab::new();
    for name in [
        "demo.toml",
        "relays.toml",
        "ring.toml",
        "own-proxy.toml",
        "queue.toml",
        "samples/outernet.in",
        "samples/mta.in",
        "samples/mta.out",
        "samples/portal.out",
    ] {
        let path = format!("config/{name}");
        lab.write(&path, lab.fill(&relocated(&fs::read_to_string(in_repository(&path)).unwrap())));
    }
    lab.write("examples/proxy.py", fs::read(in_repository("examples/proxy.py")).unwrap());
    let (mut jobs, mut printed, mut count) = (Vec::<Process>::new(), String::new(), 0);
    let mut has_dialled = false;
    for (language, block) in blocks(&fs::read_to_string(in_repository(page)).unwrap()) {
        if language == "toml" {
            lab.set_network(&relocated(block));
        }
        for (command, output) in steps(language, block) {
            let command = command
                .split("  #")
                .next()
                .unwrap()
                .trim()
                .replace("cargo run --release --", "outernet");
            let command = command.replace("7080", "%80");
            let daemon = command.trim_end_matches(" &").strip_prefix("outernet up");
            match (daemon, command.as_str()) {
                // `.ci/run` runs these.
                _ if command.starts_with("cargo") => continue,
                (Some(""), _) => jobs.push(lab.start("exec outernet up config/demo.toml")),
                (Some(arguments), _) => {
                    jobs.push(lab.start(&format!("exec outernet up{arguments}")))
                }
                // A reader gives the device a moment to dial in.
                (None, "echo Hello | outernet send edge-01") => {
                    eventually("the device has dialled", || Some(lab.run(&command).out) == output)
                }
                (None, job) if job.ends_with(" &") => {
                    jobs.push(lab.start(&format!("exec {}", job.trim_end_matches(" &"))))
                }
                (_, "kill %%") => drop(jobs.pop()),
                (_, "kill %%; wait %%") => printed += &jobs.pop().unwrap().stop().exits(0),
                _ => {
                    let run = || lab.run(&format!("exec 2>&1; {}", relocated(&command)));
                    // A reader gives the device a moment to dial a relay that has just started.
                    if command == "outernet trace edge-01" && !mem::replace(&mut has_dialled, true)
                    {
                        eventually("the device has dialled", || Some(run().out) == output);
                    }
                    if command == "cat inbox/*" || command.starts_with("diff -r") {
                        eventually("the queue has delivered", || Some(run().out) == output);
                    }
                    let ran = run();
                    match output {
                        Some(output) => {
                            assert_eq!(ran.out, lab.fill(&relocated(&output)), "{command}")
                        }
                        None => _ = ran.exits(0),
                    }
                }
            }
            count += 1;
        }
    }
    (count, jobs.into_iter().fold(printed, |printed, job| printed + &job.stop().exits(0)))
}

#[test]
#[ignore = "needs netcat and Python 3.11; run with --ignored"]
fn the_readme_works() {
    let (count, printed) = follow("README.md");
    assert!(count == 3 && printed.contains("by way of RED BLUE WHITE\nHELLO\n"), "{printed}");
}

/// The guide's own test runs them.
#[test]
fn the_fleet_of_the_readme_is_that_of_the_guide() {
    let [readme, guide] = ["README.md", "docs/first-fleet.md"]
        .map(|page| fs::read_to_string(in_repository(page)).unwrap());
    let (_, lines) = blocks(&readme).find(|(language, _)| *language == "text").unwrap();
    for line in lines.lines() {
        let command = line.split('#').next().unwrap().trim();
        assert!(guide.lines().any(|line| line == command), "{command}");
    }
}

#[test]
fn a_device_that_dials_out_is_reached() {
    let (count, printed) = follow("docs/mesh.md");
    assert!(count == 3 && printed.contains(" edge-01\nHello\n"), "{printed}");
}

#[test]
fn a_folder_waits_for_a_host_that_is_off() {
    assert_eq!(follow("docs/queues.md").0, 6);
}

#[test]
#[ignore = "needs netcat; run with --ignored"]
fn the_tutorial_works() {
    let (count, printed) = follow("docs/tutorial.md");
    assert!(count >= 15 && printed.contains("for HOME, by way of HOME\nHello\n"), "{printed}");
    assert!(printed.contains("by way of HQ R2 edge-01\nStill there?\n"), "{printed}");
}

#[test]
#[ignore = "needs netcat and Python 3.11; run with --ignored"]
fn bringing_your_own_proxy_works() {
    let (count, printed) = follow("docs/own-proxy.md");
    assert!(count == 8 && printed.contains("for LAB, by way of LAB\nHello\n"), "{printed}");
}

/// The README, and the pages in `docs`.
fn pages() -> impl Iterator<Item = PathBuf> {
    let files = fs::read_dir(in_repository("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = files.filter(|file| file.extension().is_some_and(|kind| kind == "md"));
    pages.chain([in_repository("README.md")])
}

fn has_anchor(page: &Path, anchor: &str) -> bool {
    let text = fs::read_to_string(page).unwrap().to_lowercase().replace([',', '\'', '`'], "");
    let mut headings = text.lines().filter_map(|line| line.strip_prefix('#'));
    headings.any(|heading| {
        heading.trim_matches(['#', ' ']).replace('.', "").replace(' ', "-") == anchor
    })
}

#[test]
fn every_link_in_the_manual_leads_to_a_file_and_its_heading() {
    for page in pages().chain([in_repository("CONTRIBUTING.md")]) {
        for rest in fs::read_to_string(&page).unwrap().split("](").skip(1) {
            let link = rest.split(')').next().unwrap();
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target =
                if file.is_empty() { page.clone() } else { page.parent().unwrap().join(file) };
            assert!(target.exists(), "{link} in {page:?}");
            assert!(anchor.is_empty() || has_anchor(&target, anchor), "{link} in {page:?}");
        }
    }
}

#[test]
fn the_manual_stays_short() {
    let words = |page| fs::read_to_string(page).unwrap().split_whitespace().count();
    assert!(pages().map(words).sum::<usize>() <= 20_000);
    assert!(words(in_repository("docs/first-fleet.md")) < 800);
}
