//! `outernet test`: somebody else's program or server, against the engine.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use serde_json::json;

use super::{Failure, output, signals::Signals};
use crate::{
    Network,
    lab::tester::{Counterexample, Outcome, Server, Settings, test_program},
    replay::Format,
    text::{counted, describe, for_terminal},
};

#[derive(clap::Args)]
#[command(
    override_usage = "outernet test [OPTIONS] -- <PROGRAM>...\n       outernet test [OPTIONS] <FILE> --node <NAME>"
)]
pub(super) struct Test {
    /// A network file, for testing a running server
    #[arg(required_unless_present = "program", conflicts_with_all = ["program", "format"])]
    file: Option<PathBuf>,
    /// The node of the file whose place the server takes
    #[arg(long, value_name = "NAME", requires = "file")]
    node: Option<String>,
    /// The problem that the program solves [default: outernet]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// Fixes the random cases
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// The number of random cases
    #[arg(long, value_name = "N", default_value_t = 100)]
    cases: usize,
    /// The longest wait for one run of a program, or for one command of a server
    #[arg(long, value_name = "TIME", default_value = "5s")]
    timeout: humantime::Duration,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// A contest solution and its arguments
    #[arg(last = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
}

impl Test {
    pub(super) async fn run(self) -> Result<(), Failure> {
        // A program that hangs is in a group of its own, and must not outlive this.
        let signals = Signals::catch()?;
        let outcome = tokio::select! {
            outcome = self.test() => outcome?,
            () = signals.stop() => return Err(Failure::negative("stopped before the end")),
        };
        output::result(if self.json { self.to_json(&outcome) } else { self.in_words(&outcome) })?;
        outcome.failure.map_or(Ok(()), |_| Err(Failure::Reported))
    }

    async fn test(&self) -> Result<Outcome, Failure> {
        let timeout = Duration::from(self.timeout).min(Duration::from_secs(24 * 3600));
        let settings = Settings { seed: self.seed, cases: self.cases, timeout };
        let passed = |rule: &str| {
            if !self.json {
                _ = output::result(format!("ok      {rule}\n"));
            }
        };
        if let Some(file) = &self.file {
            let advice = "to test a program, put `--` before it; to test a server, add --node NAME";
            let node = self.node.as_ref().ok_or_else(|| Failure::BadInput(advice.into()))?;
            let network = Network::load(file)?;
            return Ok(Server::at(&network, network.node(node)?)?.test(settings, passed).await?);
        }
        test_program(self.format.unwrap_or(Format::Outernet), &self.program, settings, passed)
            .await
            .map_err(|error| {
                Failure::BadInput(format!(
                    "cannot run {}: {}",
                    self.program[0].display(),
                    describe(&error)
                ))
            })
    }

    fn in_words(&self, Outcome { rules, random_cases, failure }: &Outcome) -> String {
        let Some((rule, Counterexample { symptom, detail, sent, expected, got, stderr })) = failure
        else {
            return format!(
                "passed {} and {}, with seed {}\n",
                counted(rules.len(), "rule"),
                counted(*random_cases, "random case"),
                self.seed
            );
        };
        let case = rule.map_or_else(
            || format!("random case {} of seed {}", random_cases + 1, self.seed),
            String::from,
        );
        let errors =
            if stderr.is_empty() { String::new() } else { block("its standard error", stderr) };
        let blocks = [
            block("sent, after shrinking", sent),
            block("expected", expected),
            block("got", got),
            errors,
        ]
        .concat();
        format!("FAILED  {case}\n\n{}: {detail}\n{blocks}", symptom.name())
    }

    fn to_json(&self, Outcome { rules, random_cases, failure }: &Outcome) -> String {
        const LONGEST: usize = 1 << 20;
        let text =
            |bytes: &[u8]| String::from_utf8_lossy(&bytes[..bytes.len().min(LONGEST)]).into_owned();
        let failure = failure.as_ref().map(|(rule, found)| {
            json!({
                "rule": rule,
                "kind": found.symptom.name(),
                "detail": found.detail,
                "sent": text(&found.sent),
                "expected": text(&found.expected),
                "got": text(&found.got),
                "stderr": text(&found.stderr),
            })
        });
        let object = json!({ "ok": failure.is_none(), "seed": self.seed, "rules": rules, "random_cases": random_cases, "failure": failure });
        format!("{object}\n")
    }
}

/// The start of `text`, set in under its `title`.
fn block(title: &str, text: &[u8]) -> String {
    const MOST_LINES: usize = 40;
    const LONGEST_LINE: usize = 200;
    let lines = || {
        text.split_inclusive(|&byte| byte == b'\n')
            .map(|line| line.strip_suffix(b"\n").unwrap_or(line))
    };
    let shown = |line: &[u8]| {
        let cut = if line.len() > LONGEST_LINE { "…" } else { "" };
        format!("    {}{cut}\n", for_terminal(&line[..line.len().min(LONGEST_LINE)]))
    };
    let rest = match lines().count() {
        0 => "    (nothing)\n".into(),
        1..=MOST_LINES => String::new(),
        count => format!("    (and {})\n", counted(count - MOST_LINES, "more line")),
    };
    format!("\n{title}:\n{}{rest}", lines().take(MOST_LINES).map(shown).collect::<String>())
}
