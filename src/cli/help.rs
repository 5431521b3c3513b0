//! What `--help` adds to the definition: commands grouped by task, and for each its details and an example.

use std::fmt::Write;

use clap::Command;

/// Each heading with its commands, and each command with the arguments of its example.
const GROUPS: [(&str, &[(&str, &str)]); 6] = [
    (
        "Run a network",
        &[
            ("up", "net.toml --node HQ --admin 127.0.0.1:7080"),
            ("certs", "net.toml --days 365"),
            ("deploy", "net.toml --to compose --out deployment"),
        ],
    ),
    (
        "Run a fleet",
        &[
            ("init", "--relay R1=r1.example --relay R2=r2.example"),
            ("invite", "R1 R2 edge-01 edge-02"),
            ("join", "TOKEN"),
            ("apply", "--dry-run"),
            ("remove", "edge-02"),
        ],
    ),
    (
        "Send through it",
        &[
            ("send", "--queue -r LAB/files photos"),
            ("push", "site @devices/conf --delete --queue"),
            ("pull", "@devices/logs logs"),
            ("call", "LAB/report request.json"),
            ("connect", "LAB/ssh"),
            ("queue", "net.toml HQ --retry all"),
        ],
    ),
    (
        "Find a fault",
        &[
            ("check", "net.toml"),
            ("trace", "--times LAB"),
            ("status", "--json"),
            ("routes", "net.toml HQ"),
            ("graph", "net.toml --format mermaid"),
            ("health", "--admin 127.0.0.1:7080"),
        ],
    ),
    (
        "Learn or teach the protocol",
        &[
            ("replay", "config/samples/mta.in --diagram mta.svg"),
            ("test", "-- python3 solution.py"),
            ("convert", "config/samples/mta.in"),
        ],
    ),
    ("Set up a shell", &[("completions", "bash"), ("man", "")]),
];

/// The rules of each command, under its name. `help COMMAND` and the man page show them.
const DETAILS: &str = include_str!("details.txt");

fn sections() -> impl Iterator<Item = (&'static str, &'static str)> {
    DETAILS.split("## ").filter_map(|section| section.trim_end().split_once('\n'))
}

fn details(command: &str) -> Option<&'static str> {
    sections().find(|(name, _)| *name == command).map(|(_, details)| details)
}

pub(super) fn with_groups_and_examples(mut top: Command) -> Command {
    let (header, literal) = (*top.get_styles().get_header(), *top.get_styles().get_literal());
    // clap has headings for options only, so the list of commands goes into its template.
    let mut list = String::new();
    for (heading, commands) in GROUPS {
        _ = writeln!(list, "{header}{heading}:{header:#}");
        for (name, arguments) in commands {
            // A Cargo feature may have left it out.
            let Some(about) = top.find_subcommand(name).and_then(Command::get_about) else {
                continue;
            };
            _ = writeln!(list, "  {literal}{name:11}{literal:#}  {about}");
            let example = format!("{header}Example:{header:#}\n  outernet {name} {arguments}");
            let short = example.trim_end();
            let long = match details(name) {
                Some(details) => format!("{details}\n\n{short}"),
                None => short.into(),
            };
            top = top.mut_subcommand(name, |command| {
                command.after_help(short.to_owned()).after_long_help(long)
            });
        }
        list.push('\n');
    }
    top.help_template(format!(
        "{{about-with-newline}}\n{{usage-heading}} {{usage}}\n\n{list}{header}Options:{header:#}\n{{options}}{{after-help}}"
    ))
}

#[cfg(test)]
mod tests {
    use crate::cli::definition;

    #[test]
    fn every_command_is_listed_once_and_takes_its_example() {
        let help = definition().render_help().to_string();
        for command in definition().get_subcommands() {
            let name = command.get_name();
            assert_eq!(help.matches(&format!("\n  {name} ")).count(), 1, "{name}");
            let example = command.get_after_help().unwrap().to_string();
            let words = example.split_whitespace().skip(1);
            let parsed = definition().try_get_matches_from(words).unwrap();
            assert_eq!(parsed.subcommand_name(), Some(name));
        }
    }

    #[test]
    fn all_details_are_shown_and_name_only_flags_that_exist() {
        for (name, details) in super::sections() {
            let command = definition().find_subcommand(name).expect(name).clone();
            assert!(command.get_after_long_help().unwrap().to_string().starts_with(details));
            let words = details.split(|c: char| !c.is_ascii_lowercase() && c != '-');
            for flag in
                words.filter_map(|word| word.strip_prefix("--").filter(|flag| !flag.is_empty()))
            {
                let exists = command.get_arguments().any(|it| it.get_long() == Some(flag));
                assert!(exists, "{name} --{flag}");
            }
        }
    }
}
